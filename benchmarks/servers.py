"""Starts pyruntime or Triton on free loopback ports, and asks how it is doing."""

import contextlib
import json
import resource
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
from workloads import write_manifests

PYRUNTIME = (sys.executable, "-m", "pyruntime.serve")
MIB = 1 << 20
_PATIENCE_S = 120
_DYING_S = 10  # a server that crashes may first spend a while on a stack trace
_MOST_REPEATS = 3  # of one round

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Server:
    ports: dict[str, int]
    pid: int
    ready_s: float = 0  # from its start

    def get(self, path: str, port: str = "http") -> bytes:
        url = f"http://127.0.0.1:{self.ports[port]}{path}"
        with urllib.request.urlopen(url, timeout=_PATIENCE_S) as reply:
            return bytes(reply.read())

    def successes(self, model: str) -> int:
        (counts,) = json.loads(self.get(f"/v2/models/{model}/stats"))["model_stats"]
        return int(counts["inference_stats"]["success"]["count"])

    def metric(self, name: str, model: str = "") -> float:
        """The sum of its samples, or of one model's."""
        starts = f'{name}{{model="{model}",' if model else (f"{name} ", f"{name}{{")
        lines = self.get("/metrics", "metrics").decode().splitlines()
        return sum(float(one.split()[-1]) for one in lines if one.startswith(starts))

    def footprint(self) -> int:
        """The proportional set size of the server and its workers, in bytes."""
        return sum(one.memory_full_info().pss for one in self.processes())

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def cpu_s(self) -> float:
        """So far, with its workers'."""
        return sum(cpu_s(one.pid) for one in self.processes())


def cpu_s(pid: int) -> float:
    """From the clock that clock_getcpuclockid(3) names. /proc counts only hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


@contextlib.contextmanager
def running(command: Sequence[str], repository: Path) -> Iterator[Server]:
    """For a server that takes Triton's flags."""
    ports = free_ports()
    command = [*command, *triton_flags(repository, ports)]

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            Server(ports, 0).get("/v2/health/ready")
            return True
        return False

    with started(command, repository.parent, is_ready) as (pid, ready_s):
        yield Server(ports, pid, ready_s)


def triton_flags(repository: Path, ports: Mapping[str, int]) -> list[str]:
    flags = [f"--model-repository={repository}"]
    for name, port in ports.items():
        flags += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    return flags


def install_triton() -> str:
    """The path of a program that starts it."""
    script = Path(__file__).with_name("get-triton")
    return subprocess.check_output([script, sys.executable], text=True).strip()


@dataclass(frozen=True)
class Contestant:
    """A server, and how it is given the suite's models."""

    name: str
    command: Sequence[str]
    write: Callable[[Path], Path]
    is_peer: bool = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[Server]:
        with (
            tempfile.TemporaryDirectory() as folder,
            running(self.command, self.write(Path(folder, "models"))) as server,
        ):
            yield server


def serving(write: Callable[[Path], Path], *flags: str) -> AbstractContextManager[Server]:
    """pyruntime, on the temporary repository that `write` fills."""
    return Contestant("pyruntime", [*PYRUNTIME, *flags], write).serving()


@contextlib.contextmanager
def serving_chain(write: Callable[[Path], Path], steps: Sequence[str]) -> Iterator[Server]:
    """Like `serving`, with the graphs that `write_manifests` makes of these steps."""
    with tempfile.TemporaryDirectory() as folder:
        manifests = write_manifests(Path(folder, "graphs.yaml"), steps)
        with serving(write, f"--graph={manifests}") as server:
            yield server


def allow_more_files() -> None:
    """For thousands of connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Entrant(contextlib.ExitStack):
    """A contestant's server, for many rounds.

    Triton 2.51 sometimes crashes when a client leaves with requests open, as h2load does after
    every round. So a peer that has crashed is started again. A crash of pyruntime is a failure.
    """

    def __init__(self, contestant: Contestant) -> None:
        super().__init__()
        self._contestant = contestant
        self._server = self.enter_context(contestant.serving())

    def run(self, one_round: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls it with the server and `arguments`."""
        for repeat in range(1, _MOST_REPEATS + 1):
            try:
                return one_round(self._server, *arguments)
            except (Exception, SystemExit):
                if not (self._contestant.is_peer and _ends(self._server.pid)):
                    raise
            note = f"starting it again, and repeating the round ({repeat} of {_MOST_REPEATS})"
            print(f"{self._contestant.name} crashed: {note}", file=sys.stderr)
            self.close()
            self._server = self.enter_context(self._contestant.serving())
        return one_round(self._server, *arguments)


def _ends(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        _, alive = psutil.wait_procs([psutil.Process(pid)], _DYING_S)
        return not alive
    return True


def free_ports() -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in ("http", "grpc", "metrics")
        }


@contextlib.contextmanager
def started(
    command: Sequence[str],
    folder: Path,
    is_ready: Callable[[], bool],
    environment: Mapping[str, str] | None = None,
    starting_s: float = _PATIENCE_S,
    stopping_s: float = _PATIENCE_S,
) -> Iterator[tuple[int, float]]:
    """The process's id, and how long it took to be ready. Its log is in the folder."""
    log, began = folder / "log", time.monotonic()
    workers: set[psutil.Process] = set()
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=environment) as process,
    ):
        root = psutil.Process(process.pid)
        try:
            while not is_ready():
                if process.poll() is not None or time.monotonic() - began > starting_s:
                    sys.exit(f"{' '.join(command)} did not become ready:\n{log.read_text()}")
                workers.update(root.children(recursive=True))
                time.sleep(max(0.02, (time.monotonic() - began) / 20))
            ready_s = time.monotonic() - began
            workers.update(root.children(recursive=True))
            yield process.pid, ready_s
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                workers.update(root.children(recursive=True))
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(stopping_s)
            process.kill()
            for worker in workers:  # they may outlive it
                with contextlib.suppress(psutil.NoSuchProcess):
                    # That one removes the others' semaphores, and then ends by itself.
                    if "multiprocessing.resource_tracker" not in " ".join(worker.cmdline()):
                        worker.kill()
