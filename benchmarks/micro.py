"""Runs native/micro.cpp."""

import subprocess
from collections.abc import Iterator

from compare import Plan
from report import Figure, Table


def micro(plan: Plan) -> Iterator[Table]:
    """The pool, the channel, the schedulers, the router and the codecs, without Python."""
    command = [str(plan.programs / "bench_micro"), str(plan.seconds / 3)]
    core, codecs = Table("The core", "operation"), Table("Codecs", "codec")
    for line in subprocess.check_output(command, text=True).splitlines():
        name, nanoseconds = line.split("\t")
        figure = Figure(float(nanoseconds), "ns")
        if name.startswith("Codec: "):
            codec, operation = name.removeprefix("Codec: ").split(", ", 1)
            codecs.rows.setdefault(codec, {})[operation] = figure
        else:
            core.rows[name] = {"CPU": figure}
    yield from (core, codecs)
