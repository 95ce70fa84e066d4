"""Whole servers on models that do almost nothing: beside peers, at rest, and in each dialect."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from compare import Figures, Plan, headline, in_turns, lead, load
from report import Figure, Table
from servers import PYRUNTIME, Contestant, Entrant, serving_chain
from workloads import CHAIN, WORKLOADS, write_repository

TITLE = "End to end"
_FUSED = Contestant(
    "pyruntime, fused", [*PYRUNTIME, f"--fuse-steps={CHAIN.model}"], write_repository
)
_DIALECTS = {"ensemble": "small", "InferenceGraph": "sequence", "Pipeline": "pipeline"}
_GRAPH_WORKLOADS = (
    replace(CHAIN, title="16 floats"),
    replace(CHAIN, title="16 floats, JSON over HTTP", protocol="http"),
    replace(CHAIN, title="600 KB through every step and back", floats=150_000),
    replace(CHAIN, title="16 floats, 32 in flight", in_flight=32),
)


def workloads(plan: Plan) -> Iterator[Table]:
    """The same requests to every server: median latency or rate, p99, and CPU."""
    default, *variants = *plan.ours, _FUSED
    main = Table(TITLE, "workload")
    tables = {default.name: main} | {one.name: Table(one.name, "workload") for one in variants}
    tails, costs = Table("p99 latency", "workload"), Table("CPU for a request", "workload")
    with contextlib.ExitStack() as stack:
        contestants = [default, *plan.peers, *variants]
        entrants = {one.name: stack.enter_context(Entrant(one)) for one in contestants}
        for work in WORKLOADS:
            runs = {
                name: partial(entrant.run, load, work, plan.seconds)
                for name, entrant in entrants.items()
                if name != _FUSED.name or work.model == CHAIN.model
            }
            results = in_turns(runs, plan.rounds)
            peers = {one.name: headline(work, results[one.name]) for one in plan.peers}
            for name in tables.keys() & runs:
                ours = headline(work, results[name])
                leads = {f"lead over {peer}": lead(ours, one) for peer, one in peers.items()}
                beside = peers if name == default.name else {}
                tables[name].rows[work.title] = {name: ours} | beside | leads
            for table, key in (tails, "p99"), (costs, "cpu"):
                table.rows[work.title] = {name: Figure(results[name][key], "µs") for name in runs}
    yield from (*tables.values(), tails, costs)


def graphs(plan: Plan) -> Iterator[Table]:
    """Three steps as an ensemble, an InferenceGraph and a Pipeline."""
    table = Table("Graphs", "workload")
    with serving_chain(write_repository, ["first", "second", "third"]) as server:
        for work in _GRAPH_WORKLOADS:
            runs = {
                dialect: partial(load, server, replace(work, model=model), plan.seconds / 2)
                for dialect, model in _DIALECTS.items()
            }
            results = in_turns(runs, plan.rounds)
            table.rows[work.title] = {name: headline(work, results[name]) for name in runs}
    yield table


def at_rest(plan: Plan) -> Iterator[Table]:
    """Each server alone: time to ready, memory, and CPU when idle."""
    runs = {one.name: partial(_start, one, plan.seconds * 2) for one in plan.ours + plan.peers}
    table = Table("At rest", "server")
    for name, figures in in_turns(runs, min(plan.rounds, 3)).items():
        table.rows[name] = {
            "ready in": Figure(figures["ready"], "s"),
            "memory (PSS)": Figure(figures["pss"] / 1e6, "MB"),
            "idle CPU, of one core": Figure(figures["idle"] * 100, "%"),
        }
    yield table


def _start(contestant: Contestant, seconds: float) -> Figures:
    with contestant.serving() as server:
        time.sleep(seconds / 2)
        before = server.cpu_s()
        time.sleep(seconds)
        idle = (server.cpu_s() - before) / seconds
        return {"ready": server.ready_s, "pss": server.footprint(), "idle": idle}
