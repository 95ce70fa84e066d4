"""Whole servers on models that do almost nothing: beside Triton, and at rest."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

from compare import Figures, Plan, headline, in_turns, lead, load
from report import Figure, Table
from servers import Contestant, Entrant
from workloads import WORKLOADS


def workloads(plan: Plan) -> Iterator[Table]:
    """Models that only add 1, beside Triton: median latency or rate, p99, and CPU."""
    default, *variants = plan.ours
    main = Table("End to end", "workload")
    tables = {default.name: main} | {one.name: Table(one.name, "workload") for one in variants}
    tails, costs = Table("p99 latency", "workload"), Table("CPU for a request", "workload")
    with contextlib.ExitStack() as stack:
        contestants = [default, *plan.peers, *variants]
        entrants = {one.name: stack.enter_context(Entrant(one)) for one in contestants}
        for work in WORKLOADS:
            runs = {
                name: partial(entrant.run, load, work, plan.seconds)
                for name, entrant in entrants.items()
            }
            results = in_turns(runs, plan.rounds)
            peers = {one.name: headline(work, results[one.name]) for one in plan.peers}
            for name in tables:
                ours = headline(work, results[name])
                leads = {f"lead over {peer}": lead(ours, one) for peer, one in peers.items()}
                beside = peers if name == default.name else {}
                tables[name].rows[work.title] = {name: ours} | beside | leads
            for table, key in (tails, "p99"), (costs, "cpu"):
                table.rows[work.title] = {name: Figure(results[name][key], "µs") for name in runs}
    yield from (*tables.values(), tails, costs)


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
