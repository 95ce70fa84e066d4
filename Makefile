# Every target does its own set-up. PYTHON picks the interpreter for a new .venv.
PYTHON ?= python3
BIN := .venv/bin
QUICKSTART := examples/quickstart
MISSING_TOOLS := $(foreach tool,cmake ninja,$(if $(shell command -v $(tool)),,$(tool)))

.PHONY: build demo serve bench test doctest lint docs format dist packages clean

demo: build
	$(BIN)/python $(QUICKSTART)/demo.py

serve: build
	$(BIN)/pyruntime serve --model-repository $(QUICKSTART)/models

# BENCH passes flags: make bench BENCH='--pipelines embed --servers pyruntime mosec', or BENCH=--help.
bench: .venv/bench.installed build
	ci/apt-install h2load=nghttp2-client
	$(BIN)/python benchmarks/run.py $(BENCH)

# The quick tests. `make test TESTS=all` adds those marked slow, as CI does.
test: .venv/test.installed doctest build
	$(BIN)/python -m pytest --numprocesses=auto --dist=loadfile $(if $(filter all,$(TESTS)),,-m 'not slow')

# The C++ tests are built only if this header is there.
doctest:
	echo '#include <doctest/doctest.h>' | $(CXX) -E -x c++ - >/dev/null 2>&1 || ci/apt-install doctest-dev

lint: .venv/test.installed .venv/lint.installed build
	PATH="$(CURDIR)/$(BIN):$$PATH" ci/lint

# The manual, as a site in build/site.
docs: .venv/docs.installed build
	$(BIN)/mkdocs build --strict

format: .venv/lint.installed
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	git ls-files -co --exclude-standard '*.h' '*.cpp' | xargs $(BIN)/clang-format -i

# The sdist, and a wheel that carries libnghttp2, in dist/.
dist:
	ci/install-nghttp2
	PYTHON=$(PYTHON) ci/build-dist

# All that the other targets install into .venv, without building.
packages: .venv/build.installed .venv/test.installed .venv/lint.installed

# An editable install: Python changes apply at once, and C++ or Cython changes after this.
build: .venv/build.installed
	ci/install-nghttp2
	PATH="$$PATH:$(CURDIR)/$(BIN)" $(BIN)/pip install --quiet --no-build-isolation --editable . \
		-Cbuild-dir=build -Ccmake.define.PYRUNTIME_TESTS=ON

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --group build --group $* $(MISSING_TOOLS)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

clean:
	rm -rf .venv build
