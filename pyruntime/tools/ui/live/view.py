"""Builds the snapshot that the live view's page polls for.

The first poll turns on the timing of requests, which stops again once the polls do.
"""

import asyncio
from collections.abc import Iterator

from msgspec import Struct

from pyruntime import _core
from pyruntime.graphs import diagram, ir
from pyruntime.graphs.diagram import Diagram, Tensor
from pyruntime.options.fields import Options
from pyruntime.repository import diagrams
from pyruntime.repository.catalog import UNLOADED, Catalog, Entry, State, index_rows
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.manager import Repository
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.service import Service
from pyruntime.supervisor.readiness import Readiness
from pyruntime.tools.ui.live import bottleneck, waterfall
from pyruntime.tools.ui.live.bottleneck import Bottleneck
from pyruntime.tools.ui.live.meters import WINDOW_S, ModelMeter, Traffic, WorkerLoad
from pyruntime.tools.ui.live.waterfall import Waterfall

IDLE_TIMEOUT_S = 30.0
_MODELS_BETWEEN_YIELDS = 16  # to the event loop


class ModelRow(Struct):
    name: str
    version: str  # empty if the model has none that has loaded or failed
    state: str
    reason: str
    is_graph: bool
    platform: str = ""
    warnings: tuple[str, ...] = ()  # what is wrong, although it may serve
    restarts: int | None = None  # of its own workers, or those of its fused steps
    last_outage: str = ""
    traffic: Traffic | None = None
    work: WorkerLoad | None = None


class StepRow(Struct):
    row: int | None  # its model's, if that is here
    traffic: Traffic | None


class ModelDetail(Struct):
    row: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    slowest: Waterfall | None
    diagram: Diagram | None = None
    steps: dict[int, StepRow] | None = None  # by their nodes
    bottleneck: Bottleneck | None = None


class Pool(Struct):
    name: str
    limit: int
    resident: int
    leased: int


class Snapshot(Struct):
    pools: list[Pool]
    rows: list[ModelRow]
    chosen: ModelDetail | None

    def replace_errors(self, text: str) -> None:
        """Puts `text` in place of that of each request's error."""
        steps = (self.chosen and self.chosen.steps) or {}
        for traffic in (*(row.traffic for row in self.rows), *(s.traffic for s in steps.values())):
            if traffic and traffic.last_error:
                traffic.last_error = text
        if self.chosen and self.chosen.slowest:
            for bar in self.chosen.slowest.bars:
                bar.error = None if bar.error is None else text


class LiveView:
    def __init__(self, service: Service, options: Options) -> None:
        self._engine = service.engine
        self._repository = service.repository
        self._readiness = service.readiness
        self._metrics_need_quantiles = options.metrics_config.summary_latencies
        self._meters: dict[_core.Model, ModelMeter] = {}
        self._idle_timer: asyncio.TimerHandle | None = None

    async def snapshot(self, name: str, version: str) -> Snapshot:
        """Every model, and the named one in detail. An empty `version` is its latest."""
        rows = await _list_models(self._repository, self._readiness)
        self._keep_measuring()
        for count, one in enumerate(rows, 1):
            if loaded := self._loaded(one):
                self._add_figures(one, loaded)
            if count % _MODELS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        row = _find(rows, name, version)
        return Snapshot(self._pools(), rows, None if row is None else self._detail(rows, row))

    def _keep_measuring(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(IDLE_TIMEOUT_S, self._stop_measuring)
        self._engine.tracer.set_watched(True)
        entries = self._repository.catalog.values()
        served = {one.model for entry in entries for one in entry.versions.values()}
        for model in self._meters.keys() - served:
            del self._meters[model]

    def _stop_measuring(self) -> None:
        self._engine.tracer.set_watched(False)
        for meter in self._meters.values():
            meter.latency.keep_quantiles(self._metrics_need_quantiles)
            for step in meter.steps.values():
                step.latency.keep_quantiles(False)
        self._meters.clear()

    def _loaded(self, row: ModelRow) -> LoadedVersion | None:
        return _serving(self._repository.catalog, row.name, row.version) if row.version else None

    def _meter_of(self, version: LoadedVersion) -> ModelMeter:
        if version.model not in self._meters:
            self._meters[version.model] = ModelMeter(version)
        return self._meters[version.model]

    def _add_figures(self, row: ModelRow, version: LoadedVersion) -> None:
        meter, health = self._meter_of(version), version.health
        meter.read(version)
        row.platform = version.config.backend or version.config.platform
        row.last_outage = health.outage
        row.traffic, row.work = meter.traffic(), meter.work(version)
        row.restarts = health.restarts if health.instances else None
        row.warnings = tuple(_warnings(self._repository.catalog[row.name], version, row.traffic))

    def _detail(self, rows: list[ModelRow], row: int) -> ModelDetail:
        name, version = rows[row].name, self._loaded(rows[row])
        line = version and self._engine.tracer.slow_request(name, version.model.version)
        chosen = ModelDetail(
            row,
            diagram.inputs_of(version.config) if version else (),
            diagram.outputs_of(version.config) if version else (),
            waterfall.read(line) if line else None,
        )
        if spec := self._repository.lifecycle.graphs().get(name):
            drawing = diagrams.draw_served(spec, self._repository.catalog, version)
            meters = self._meter_of(version).steps if version else {}
            steps = {
                index: StepRow(
                    _find(rows, node.model, _version_of(node)),
                    None if node.place is None else meters[node.place].traffic(),
                )
                for index, node in enumerate(drawing.nodes)
                if node.is_step
            }
            loads = {
                index: bottleneck.StepLoad(one.traffic.inside, one.traffic.calls)
                for index, one in steps.items()
                if one.traffic
            }
            chosen.diagram, chosen.steps = drawing, steps
            if (traffic := rows[row].traffic) and len(loads) == len(steps):
                chosen.bottleneck = bottleneck.find(drawing, loads, traffic.calls)
        return chosen

    def _pools(self) -> list[Pool]:
        host, on_gpus = self._engine.host_pool, enumerate(_core.device_pools(self._engine))
        return [Pool("Pool", *host), *(Pool(f"GPU {gpu} pool", *sizes) for gpu, sizes in on_gpus)]


def _warnings(entry: Entry, version: LoadedVersion, traffic: Traffic) -> Iterator[str]:
    health = version.health
    if 0 < health.running < health.instances:  # with none, it is not ready
        yield f"{health.running} of {health.instances} instances are running: {health.outage}"
    if entry.refused_reload:
        yield f"Its last reload was refused, so it serves as it did before: {entry.refused_reload}"
    # A stream may rightly stay open for long.
    if traffic.stalled_s >= WINDOW_S and not version.config.model_transaction_policy.decoupled:
        yield f"No request has ended for {traffic.stalled_s:.0f} s, with {traffic.open_calls} open."


def _version_of(step: diagram.Node) -> str:
    return "" if step.version == ir.LATEST else str(step.version)


def _find(rows: list[ModelRow], name: str, version: str) -> int | None:
    """With no version, the latest that serves, or else the latest."""
    found = (i for i, row in enumerate(rows) if row.name == name and version in ("", row.version))
    return max(found, key=lambda i: (rows[i].traffic is not None, i), default=None)


async def _list_models(repository: Repository, readiness: Readiness) -> list[ModelRow]:
    """Those that are meant to serve, and why any does not. It reads no store: one may be remote."""
    asked = list({probe.model for probe in readiness.probes})
    answers = await asyncio.gather(*(readiness.check([model]) for model in asked))
    failed_probe = {model for model, answer in zip(asked, answers, strict=True) if not answer}

    catalog, graphs = repository.catalog, repository.lifecycle.graphs()
    rows = []
    for known in index_rows(repository.lifecycle.entries, listing={}):
        name, reason = known["name"], known.get("reason", "")
        row = ModelRow(name, known.get("version", ""), known["state"], reason, name in graphs)
        if row.state == State.UNLOADING.value or reason == UNLOADED:
            continue
        if version := _serving(catalog, name, row.version):
            if not version.model.is_ready:
                problems = _step_problems(graphs[name], catalog) if row.is_graph else ""
                row.reason = problems or version.health.outage or reason
            elif version.model in failed_probe:
                row.state, row.reason = State.UNAVAILABLE.value, "its is_ready() does not say yes"
        rows.append(row)
    for name in graphs.keys() - {row.name for row in rows}:
        problems = _step_problems(graphs[name], catalog)
        rows.append(ModelRow(name, "", State.UNAVAILABLE.value, problems, is_graph=True))
    return sorted(rows, key=lambda row: row.name)


def _serving(catalog: Catalog, name: str, version: str) -> LoadedVersion | None:
    """An empty `version` is the latest."""
    versions = catalog[name].versions if name in catalog else {}
    return versions.get(int(version) if version else max(versions, default=0))


def _step_problems(graph: ModelSpec, catalog: Catalog) -> str:
    problems = []
    for step in graph.steps:
        if not (versions := catalog[step].versions if step in catalog else {}):
            problems.append(f"its step {step!r} is not loaded")
        elif not all(one.model.is_ready for one in versions.values()):
            problems.append(f"its step {step!r} is not ready")
    return "; ".join(problems)
