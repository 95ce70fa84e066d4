"""How each server is installed and started, and the settings that a rival is tried with."""

from __future__ import annotations

import contextlib
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
from servers import Contestant, free_ports, install_triton, started, triton_flags

from pyruntime.common.cgroups import usable_cores
from real import cache, floor, load, protocols
from real.pipelines.base import Pipeline, Tensors
from real.servers import pyruntime, triton
from real.servers.deployment import Deployment

CORES = usable_cores()
_NOT_READY = (b"400", b"404", b"503")  # any other error is left for the measurement to report
_STARTING_S = 60
_Launch = tuple[list[str], dict[str, str]]  # a command, and what to add to its environment


@dataclass(frozen=True)
class Setting:
    name: str
    workers: int
    threads: int
    batches: bool = False


DEFAULTS = Setting("defaults", 0, 0)  # pyruntime's only one
ONE_WORKER = Setting("one worker", 1, CORES)
PER_CORE = Setting("a worker per core", CORES, 1)
BATCHING = Setting("batching", CORES, 1, batches=True)


@dataclass(frozen=True)
class Work:
    """A pipeline's files and requests, and the floor's answers."""

    pipeline: Pipeline
    files: Path
    requests: Sequence[Tensors]
    answers: Sequence[Tensors]


@dataclass(frozen=True)
class Running:
    protocol: protocols.Protocol
    port: int
    pid: int
    _encoded: dict[str, list[bytes]] = field(default_factory=dict)

    def encoded(self, work: Work) -> list[bytes]:
        if (name := work.pipeline.name) not in self._encoded:
            self._encoded[name] = [self.protocol.encode(work.pipeline, r) for r in work.requests]
        return self._encoded[name]

    def send(self, work: Work, offered: load.Load) -> tuple[load.Timings, list[bytes]]:
        return load.send(self.port, self.encoded(work), offered)

    def check(self, work: Work, replies: Sequence[bytes]) -> None:
        for index, reply in {(i % len(work.answers), one) for i, one in enumerate(replies)}:
            self.protocol.check(reply, work.answers[index])

    def run(self, work: Work, offered: load.Load) -> load.Timings:
        timings, replies = self.send(work, offered)
        self.check(work, replies)
        return timings

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Or what it does when idle would slow the floor down, and raise its own share."""
        processes = _processes(self.pid)
        try:
            for one in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.suspend()
            yield
        finally:
            for one in reversed(processes):
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.resume()


@dataclass(frozen=True)
class Contender:
    name: str
    launch: Callable[[Deployment], _Launch]
    protocol: protocols.Protocol
    settings: Sequence[Setting] = (ONE_WORKER, PER_CORE, BATCHING)
    stopping_s: float = 0  # that it is given to clear up, if it has files outside its folder
    polls_for_batches: bool = False  # so an idle pipeline's workers would slow the others down

    @contextlib.contextmanager
    def serving(self, setting: Setting, works: Sequence[Work]) -> Iterator[Running]:
        with tempfile.TemporaryDirectory() as folder:
            files = {one.pipeline.name: str(one.files) for one in works}
            port = free_ports()["http"]
            deployment = Deployment(
                files, folder, port, setting.workers, setting.threads, setting.batches
            )
            command, environment = self.launch(deployment)
            if setting != DEFAULTS:
                common = {"PYTHONPATH": str(pyruntime.BENCHMARKS), "TMPDIR": folder}
                environment = common | floor.ENVIRONMENT | deployment.as_environment() | environment
            waiting = [self.protocol.encode(one.pipeline, one.requests[0]) for one in works]

            def is_ready() -> bool:
                with contextlib.suppress(OSError, load.Failure):
                    while waiting and deployment.is_loaded():
                        _, (reply,) = load.send(port, waiting[-1:], load.Load(1))
                        if reply.split()[1] in _NOT_READY:
                            break
                        waiting.pop()
                return not waiting

            environment = {**os.environ, **environment}
            patience = {"starting_s": _STARTING_S, "stopping_s": self.stopping_s}
            with started(command, Path(folder), is_ready, environment, **patience) as (pid, _):
                _check_is_private(pid)
                yield Running(self.protocol, port, pid)


def _processes(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def _check_is_private(pid: int) -> None:
    pids = {one.pid for one in _processes(pid)}
    for one in psutil.net_connections("tcp"):
        is_listening = one.pid in pids and one.status == psutil.CONN_LISTEN
        if is_listening and one.laddr.ip not in ("127.0.0.1", "::ffff:127.0.0.1", "::1"):
            raise load.Failure(f"it listens on {one.laddr.ip}, and not only on loopback")


def _flags(deployment: Deployment) -> list[str]:
    ports = free_ports() | {"http": deployment.port}
    return triton_flags(Path(deployment.folder, "models"), ports)


def _pyruntime(command: Sequence[str], deployment: Deployment) -> _Launch:
    pyruntime.write_repository(Path(deployment.folder, "models"), deployment.files)
    return [*command, *_flags(deployment)], {}


def _triton(program: str | None, deployment: Deployment) -> _Launch:
    libraries = [name for name in cache.LIBRARIES if name != "numpy"]
    base = cache.environment("triton", ["numpy<2", *cache.pinned(libraries)])  # see get-triton
    packages = sysconfig.get_path("purelib", vars={"base": str(base)})
    triton.write_repository(Path(deployment.folder, "models"), deployment, packages)
    return [program or install_triton(), *_flags(deployment), "--allow-metrics=false"], {}


def _module(name: str, requirements: Sequence[str], deployment: Deployment) -> _Launch:
    python = cache.environment(name, [*requirements, *cache.pinned()]) / "bin/python"
    return [str(python), "-m", f"real.servers.{name}"], {}


def _bentoml(deployment: Deployment) -> _Launch:
    home = cache.environment("bentoml", ["bentoml==1.4.40", *_FAST_HTTP, *cache.pinned()])
    command = [str(home / "bin/python"), "-m", "bentoml", "serve", "real.servers.bentoml:Service"]
    command += ["--host=127.0.0.1", f"--port={deployment.port}"]
    command += [f"--working-dir={pyruntime.BENCHMARKS}"]
    return command, {"BENTOML_DO_NOT_TRACK": "true", "BENTOML_HOME": f"{deployment.folder}/bentoml"}


_FAST_HTTP = ("uvloop", "httptools")  # Uvicorn uses them if they are there
_RIVALS = {
    "mosec": Contender(
        "mosec", partial(_module, "mosec", ["mosec==0.9.8", "orjson"]), protocols.PLAIN
    ),
    "litserve": Contender(
        "LitServe",
        partial(_module, "litserve", ["litserve==0.2.19", "orjson", *_FAST_HTTP]),
        protocols.PLAIN,
        polls_for_batches=True,
    ),
    "bentoml": Contender("BentoML", _bentoml, protocols.BENTOML),
    "ray": Contender(
        "Ray Serve",
        partial(_module, "ray", ["ray[serve]==2.61.0", "orjson", *_FAST_HTTP]),
        protocols.PLAIN,
    ),
}
NAMES = ("pyruntime", "triton", *_RIVALS)


def chosen(
    names: Sequence[str], ours: Sequence[Contestant], program: str | None
) -> list[Contender]:
    """`program` is a tritonserver, to use in place of the one that can be installed."""
    named: Mapping[str, list[Contender]] = {
        "pyruntime": [
            Contender(one.name, partial(_pyruntime, one.command), protocols.V2, [DEFAULTS], 10)
            for one in ours
        ],
        "triton": [Contender("Triton", partial(_triton, program), protocols.V2, stopping_s=15)],
    } | {name: [rival] for name, rival in _RIVALS.items()}
    return [one for name in names for one in named[name]]
