"""Whether cost grows faster than the work."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import long_requests
from compare import Figures, Plan, in_turns, load
from report import Figure, Table
from servers import PYRUNTIME, Contestant, Server
from workloads import TENSORS, Floats, Workload, write_chains, write_expression

TITLE = "Scaling"
_HOPS = 8
_ONE = Workload("", "add0", answer=lambda x: x + 1)
_CROWDS = {
    "gRPC connections": replace(_ONE, connections=sys.maxsize),
    "HTTP connections": replace(_ONE, protocol="http"),
    "queued": _ONE,
}


def scaling(plan: Plan) -> Iterator[Table]:
    """Steps, loaded models, connections, queue depth, tensor size, responses and calls."""
    table = Table(TITLE, "cost")

    def add_row(title: str, small: partial[Figures], large: partial[Figures]) -> None:
        results = in_turns({"small": small, "large": large}, plan.rounds)
        row = table.rows[title] = {}
        for key, name in ("time", "time"), ("cpu", "CPU"):
            row |= {f"{name}, {size}": Figure(one[key], "µs") for size, one in results.items()}
            costs = [one[key] for one in results.values()]  # a hop's is a difference
            row[f"{name} growth"] = Figure.ratio(
                costs[1] / costs[0] if min(costs) > 0 else math.nan
            )

    def cost(server: Server, work: Workload, units: int = 1) -> partial[Figures]:
        return partial(_cost, server, work, plan.seconds, units)

    steps, models, crowds = ((n, n * plan.factor) for n in (3, 10, 100))
    with (
        _serving(partial(_write_adders, models[0], ())) as few,
        _serving(partial(_write_adders, models[1], steps)) as many,
    ):
        # Both chains are in one server, so that only their lengths differ.
        chains = [cost(many, Workload("", f"steps{n}", answer=partial(_plus, n)), n) for n in steps]
        add_row("A step, of {:,} and of {:,}".format(*steps), *chains)
        title = "A request, with {:,} and {:,} models".format(*models)
        add_row(title, cost(few, _ONE), cost(many, _ONE))
        for noun, work in _CROWDS.items():
            title = "A request, with {:,} and {:,} {}".format(*crowds, noun)
            add_row(title, *(cost(few, replace(work, in_flight=n)) for n in crowds))
    with _serving(_write_hops) as server:
        hops = [partial(_hop_cost, server, size, plan.seconds) for size in ("1KB", "64MB")]
        add_row("A hop, of 1 KB and of 64 MB", *hops)
    instances, counts = ((n, n * plan.factor) for n in (3, 1000))
    with _serving(partial(long_requests.write_models, instances)) as server:
        each = partial(long_requests.cost, server, seconds=plan.seconds)
        for title, model in long_requests.COUNTED.items():
            add_row(title.format(*counts), *(partial(each, model, n) for n in counts))
        title = "A model's call to itself, through {:,} and {:,} instances".format(*instances)
        add_row(title, *(partial(each, f"recurse{n}", n) for n in instances))
    yield table


def _serving(write: Callable[[Path], Path]) -> contextlib.AbstractContextManager[Server]:
    return Contestant("pyruntime", PYRUNTIME, write).serving()


def _plus(number: int, x: Floats) -> Floats:
    return x + number


def _cost(server: Server, work: Workload, seconds: float, units: int = 1) -> Figures:
    """Microseconds for each unit of work. Under load, a request's time is one over the rate."""
    figures = load(server, work, seconds)
    time = figures["p50"] if work.in_flight == 1 else 1e6 / figures["rate"]
    return {"time": time / units, "cpu": figures["cpu"] / units}


def _hop_cost(server: Server, size: str, seconds: float) -> Figures:
    """What further steps add, each of which passes the tensor on."""
    short, long = (
        _cost(server, Workload("", f"{length}{size}", answer=lambda x: x), seconds / 2)
        for length in ("short", "long")
    )
    return {key: (long[key] - short[key]) / _HOPS for key in long}


def _write_adders(count: int, lengths: Sequence[int], root: Path) -> Path:
    names = [f"add{i}" for i in range(count)]
    for name in names:
        write_expression(root, name, "x + 1")
    write_chains(root, {f"steps{n}": names[:n] for n in lengths}, TENSORS)
    return root


def _write_hops(root: Path) -> Path:
    passers = [f"pass{i}" for i in range(_HOPS)]
    for name in passers:
        write_expression(root, name, "x")
    write_expression(root, "narrow", "x[:16].copy()")
    for size, floats in ("1KB", 2**8), ("64MB", 2**24):
        # Filling all of 64 MB would take so long that the hops were lost in its noise.
        widen = f"(y := np.empty({floats}, np.float32), np.copyto(y[:16], x))[0]"
        write_expression(root, size, widen)
        chains = {f"short{size}": [size, "narrow"], f"long{size}": [size, *passers, "narrow"]}
        write_chains(root, chains, TENSORS)
    return root
