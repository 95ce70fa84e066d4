"""The `pyruntime` command. ci/check-install runs the installed script itself."""

import importlib.metadata
import subprocess
import sys

import pytest
from harness import ROOT


def pyruntime(*arguments):
    command = [sys.executable, "-m", "pyruntime", *arguments]
    return subprocess.run(command, cwd="/", capture_output=True, text=True)


@pytest.mark.parametrize("verb", ["serve", "check", "verify"])
def test_each_verb_has_its_own_help(verb):
    assert f"\n    {verb} " in pyruntime("--help").stdout
    assert pyruntime(verb, "--help").stdout.startswith(f"usage: pyruntime {verb} ")


def test_a_verbs_flags_and_exit_status_are_its_own(tmp_path):
    models = ROOT / "examples/quickstart/models"
    assert pyruntime("check", "--configs-only", "--model-repository", models).returncode == 0
    assert pyruntime("check", "--configs-only", "--model-repository", tmp_path).returncode == 1


@pytest.mark.parametrize("arguments", [[], ["sreve"], ["--model-repository", "models"]])
def test_no_verb_or_an_unknown_one_is_a_usage_error(arguments):
    done = pyruntime(*arguments)
    assert done.returncode == 2
    assert done.stderr.startswith("usage: pyruntime ")


def test_the_version_is_the_packages():
    assert pyruntime("--version").stdout == f"pyruntime {importlib.metadata.version('pyruntime')}\n"
