"""Follows a README, or a page of the manual, as its reader would: block by block, in order.

- A block with a title, such as ```python title="client.py", is written to that file.
- The commands of `sh` and `console` blocks are run, and what a `console` block shows must be what
  is printed. Any other block, such as `bash`, is only shown.

They run in a copy of the examples. The environment is this one, so `pip install` only checks that
it has the packages asked for, and `make` runs a target's own commands but builds nothing.
`pyruntime serve` starts in the background, in place of any earlier server. Free ports stand for
its usual ones, in the commands and the files that follow it.
"""

import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
from harness import ROOT, free_ports, launch_command, serving
from packaging.requirements import Requirement
from programs import program

_PORTS = {"8000": "http", "8001": "grpc", "8002": "metrics"}
_PLACEHOLDERS = {
    "/path/to/models": "examples/early-exit/models",
    "/path/to/manifests": "examples/early-exit/pipeline.yaml",
}
_NOT_RUN = ("ci/install-nghttp2", "espeak-ng", "perf_analyzer")  # no part of this environment
_TARGETS_RUN = ("demo", "serve")
# What the examples' commands make, which a checkout may already have.
_MADE = shutil.ignore_patterns("*.onnx", "*.pt2", "__pycache__")
_NUMBER = re.compile(r"-?\d+\.\d+")
_BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)
_CURL_SETTINGS = "silent\nshow-error\nnoproxy = *\n"


class Command(NamedTuple):
    text: str
    shown: str  # its output, if the page has it


class File(NamedTuple):
    path: str
    text: str


def steps_of(page):
    for kind, title, block in _BLOCK.findall(page.read_text("utf-8")):
        if title:
            yield File(title, block)
        elif kind in ("sh", "console"):
            lines = block.replace("\\\n", " ")
            pieces = lines.splitlines() if kind == "sh" else re.split(r"^\$ ", lines, flags=re.M)
            for piece in pieces:
                text, _, shown = piece.partition("\n")
                if text := re.sub(r"(^|\s+)# .*", "", text):
                    yield Command(text, shown)


def assert_reads_as(printed, shown):
    """The same words, and nearly the same numbers."""
    assert _NUMBER.sub(" ", printed).split() == _NUMBER.sub(" ", shown).split(), printed
    found, expected = (list(map(float, _NUMBER.findall(one))) for one in (printed, shown))
    assert found == pytest.approx(expected, rel=0.03, abs=0.05), printed


@contextlib.contextmanager
def following(path, scratch, env=None, lacks=()):
    """A reader who has followed the page at `path`, or the README of that folder."""
    page = ROOT / path / "README.md" if (ROOT / path).is_dir() else ROOT / path
    with contextlib.ExitStack() as servers:
        reader = Reader(scratch, servers, env, lacks)
        for step in steps_of(page):
            reader.follow(step)
        assert reader.printed, f"{page} has no commands"
        yield reader


class Reader:
    """A shell at the root of a copy of the project. `server` is the last one that it started."""

    def __init__(self, root, servers, env, lacks):
        """`lacks` names packages that may be missing, because `env` has stand-ins for them."""
        self.root = root
        self.server = None
        self.printed = {}  # by command
        self._folder = root
        self._lacks = lacks
        self._serving = servers
        self._addresses = {}  # of the server, by the port that each stands for
        path = f"{root}/.venv/bin{os.pathsep}{os.environ['PATH']}"
        self._env = {"PATH": path, "CURL_HOME": str(root), "MAKEFLAGS": ""} | (env or {})
        self._site = root / ".venv/site"  # for an example that is a package
        inherited = (os.environ | self._env).get("PYTHONPATH")
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self._site), inherited]))

        shutil.copytree(ROOT / "examples", root / "examples", ignore=_MADE, dirs_exist_ok=True)
        shutil.copy(ROOT / "Makefile", root)
        (root / "deploy").symlink_to(ROOT / "deploy")
        (root / ".venv/bin").mkdir(parents=True)
        for name, arguments in (("python", ""), ("pyruntime", "-m pyruntime")):
            script = root / ".venv/bin" / name
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            script.chmod(0o755)

    def follow(self, step):
        match step:
            case File(path, text):
                (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / path).write_text(self._readdressed(text), "utf-8")
            case Command(text, shown):
                self.printed[text] = self.run(text, allows_http_error=bool(shown))
                if shown:
                    printed = self.printed[text].replace(str(self.root), "/path/to/clone")
                    assert_reads_as(printed, shown)

    def run(self, command, allows_http_error=False):
        (self.root / ".curlrc").write_text(_CURL_SETTINGS + ("" if allows_http_error else "fail"))
        for placeholder, path in _PLACEHOLDERS.items():
            command = command.replace(placeholder, path)
        match shlex.split(command.removeprefix(".venv/bin/")):
            case ["cd", folder]:
                self._folder /= folder
            case [".", ".venv/bin/activate"]:
                assert self._folder == self.root
            case ["pip", "install", "."] if self._folder != self.root:
                offline = "--no-index --no-deps --no-build-isolation"
                self._call(f"python -m pip install {offline} --target {self._site} .")
            case ["pip", "install", *wanted]:
                self._check_installed(wanted)
            case ["make", target]:
                return self._make(target)
            case ["pyruntime", "serve", *_] | ["python", "-m", "pyruntime.serve", *_]:
                self._serve(command)
            case ["curl" as name, *_] | ["helm" as name, "template", *_]:
                program(name)
                return self._call(command)
            case ["cat" | "cp" | "grep" | "mkdir", *_]:
                return self._call(command)
            case ["pyruntime" | "python", *arguments]:
                assert "verify" not in arguments or "--url" in arguments, "it would call port 8000"
                return self._call(command)
            case [name, *_]:
                assert name in _NOT_RUN, f"say in {__name__} whether to run {command!r}"
        return ""

    def _make(self, target):
        # Every target's set-up is taken as done.
        done = ["build", ".venv/test.installed", ".venv/lint.installed"]
        recipe = self._call(f"make --silent --dry-run -o {' -o '.join(done)} {target}")
        return "".join(map(self.run, recipe.splitlines())) if target in _TARGETS_RUN else ""

    def _serve(self, command):
        self._serving.close()
        flags = []
        if "--allow-sagemaker" in command:
            (port,) = free_ports(1)
            flags.append(f"--sagemaker-port={port}")
            self._addresses["8080"] = f"127.0.0.1:{port}"
        script = f'cd {shlex.quote(str(self._folder))} && exec {command} "$@"'
        launching = launch_command(["bash", "-c", script, "bash"], *flags, env=self._env)
        self.server = self._serving.enter_context(serving(launching))
        self._addresses |= {port: getattr(self.server, name) for port, name in _PORTS.items()}
        for client in self.root.glob("examples/*/client.py"):
            client.write_text(self._readdressed((ROOT / client.relative_to(self.root)).read_text()))

    def _readdressed(self, text):
        address = r"(?:localhost|127\.0\.0\.1):(800[012]|8080)\b"
        # A KeyError means that the page calls a port before it has started a server there.
        return re.sub(address, lambda found: self._addresses[found[1]], text)

    def _call(self, command):
        assert self.server or not re.search("curl|client.py", command), "nothing is serving"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", self._readdressed(command)],
            cwd=self._folder,
            env=os.environ | self._env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _check_installed(self, wanted):
        match wanted:
            case ["-r", file]:
                needs = map(Requirement, (self._folder / file).read_text().splitlines())
            case [project]:
                assert self._folder == self.root and project.startswith(".")
                needs = _needs_of_extras(Requirement("pyruntime" + project[1:]).extras)
            case _:
                pytest.fail(f"say in {__name__} how to check pip install {wanted}")
        for need in needs:
            if need.name not in self._lacks:
                assert need.specifier.contains(importlib.metadata.version(need.name), True)


def _needs_of_extras(extras):
    metadata = importlib.metadata.metadata("pyruntime")
    assert extras <= set(metadata.get_all("Provides-Extra"))
    for need in map(Requirement, metadata.get_all("Requires-Dist")):
        if need.marker and any(need.marker.evaluate({"extra": one}) for one in extras):
            yield need
