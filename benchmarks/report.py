"""Tables of figures, as Markdown and as JSON, and the machine that they were taken on."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import platform
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil

TIMES = "\N{MULTIPLICATION SIGN}"
_PACKAGES = (
    "pyruntime",
    "numpy",
    "uvloop",
    "onnxruntime",
    "tokenizers",
    "pillow",
    "scikit-learn",
    "xgboost-cpu",
)


@dataclass(frozen=True)
class Figure:
    value: float  # infinite for a latency whose request was never answered
    unit: str
    text: str = ""  # to show in its place

    @classmethod
    def ratio(cls, value: float) -> Figure:
        return cls(value, TIMES)

    @classmethod
    def words(cls, text: str) -> Figure:
        return cls(math.nan, "", text)

    def __str__(self) -> str:
        if self.text:
            return self.text
        if math.isinf(self.value):
            return "no answer"
        if math.isnan(self.value):
            return "lost in noise"
        decimals = 0 if abs(self.value) >= 100 else 1 if abs(self.value) >= 2 else 2
        space = "" if self.unit in ("/s", "%", TIMES) else " "
        return f"{self.value:,.{decimals}f}{space}{self.unit}"

    def as_json(self) -> dict[str, object]:
        value = self.value if math.isfinite(self.value) else self.text or None
        return {"value": value, "unit": self.unit}


@dataclass(frozen=True)
class Table:
    title: str
    corner: str  # the heading of the rows' names
    rows: dict[str, dict[str, Figure]] = field(default_factory=dict)  # by row, then by column

    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def as_markdown(self) -> str:
        columns = self.columns()
        lines = [[self.corner, *columns], ["---", *["---:"] * len(columns)]]
        for name, row in self.rows.items():
            lines.append([name, *(str(row.get(column, "")) for column in columns)])
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(one)} |\n" for one in lines)

    def as_json(self) -> dict[str, object]:
        return {
            name: {column: figure.as_json() for column, figure in row.items()}
            for name, row in self.rows.items()
        }


def hardware() -> dict[str, str]:
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpus, re.MULTILINE)
    return {
        "CPU": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "virtual machine": "yes" if " hypervisor" in cpus else "not detected",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "load average at the start": f"{os.getloadavg()[0]:.2f}",
    }


def versions() -> dict[str, str]:
    found = {"Linux": platform.release(), "Python": platform.python_version()}
    with contextlib.suppress(OSError):
        found["system"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    commit = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    for name, command in ("h2load", ["h2load", "--version"]), ("commit", commit):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            printed = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
            found[name] = printed.split()[-1]
    return found
