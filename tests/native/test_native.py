"""Runs the C++ tests in the folders beside it, which `make build` compiles."""

import subprocess
from pathlib import Path

import pytest
from harness import ROOT

HERE = Path(__file__).parent


@pytest.mark.parametrize("file", sorted(str(p.relative_to(HERE)) for p in HERE.rglob("*_test.cpp")))
def test_native(file):
    command = [ROOT / "build" / "native_tests", f"--source-file=*native/{file}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 passed" not in result.stdout
