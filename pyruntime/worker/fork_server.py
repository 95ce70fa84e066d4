"""The fork server: the process from which workers are forked, so that none has to import NumPy.

`supervisor/process.py` starts it, and sends it each new worker's descriptors. It must never touch
CUDA or gRPC, which do not survive a fork.
"""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import sys
import types
from pathlib import Path

from pyruntime.worker import child_rpc, cleanup, lifetime, main

_MAX_FDS = 16


def run(server_pid: int, requests_fd: int, server_adopts: int, register_fd: int = -1) -> list[int]:
    """Fork a worker when asked. Returns only in a worker, with its descriptors."""
    own_pid = os.getpid()
    requests = socket.socket(fileno=requests_fd)
    if register_fd < 0:
        lifetime.die_with(server_pid)
    server = lifetime.Parent(server_pid)
    lifetime.leave_group()
    lifetime.leave_signals_to_server()
    lifetime.forget_inherited_signals()
    _prepare_interpreter()
    gc.freeze()  # so that a worker's collections do not dirty the pages that it shares
    while server.wait_readable(requests_fd):
        message, fds, _, _ = socket.recv_fds(requests, 32, _MAX_FDS)
        if not message:
            server.wait_readable()  # until the server has ended
            break
        if message != lifetime.FORK:
            _reap(int(message), *fds)
            continue
        if child := os.fork():
            for fd in fds:
                os.close(fd)
            if server_adopts:
                os.waitpid(child, 0)
            continue
        requests.close()
        server.close()
        if register_fd >= 0:
            os.close(register_fd)
        if server_adopts:
            lifetime.become_child_of(server_pid)
        else:
            lifetime.stay_child_of(own_pid)
        # NumPy 1 imports this with itself. Unseeded, sibling workers would draw the same numbers.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        for fd in fds:
            os.set_inheritable(fd, False)  # `recv_fds` ignores MSG_CMSG_CLOEXEC
        return fds
    if register_fd >= 0:
        cleanup.clear(register_fd)
    os._exit(0)


def _prepare_interpreter() -> None:
    """Hides from models how this process was started, and lets their children import pb_utils."""
    if sys.path[0] == str(Path.cwd()):
        del sys.path[0]  # where the server was started must not shadow a model's own modules
    sys.path.insert(0, str(Path(__file__).with_name("model_path")))
    sys.argv[:] = [""]
    sys.orig_argv[:] = [sys.executable]
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the repository is the user's
    child_rpc.forget_inherited_worker()


def _reap(pid: int, answer_fd: int) -> None:
    """Sends a worker's exit code, or nothing if it was the child of an earlier fork server."""
    with socket.socket(fileno=answer_fd) as answer, contextlib.suppress(OSError):
        answer.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    main.run(*run(*map(int, sys.argv[1:])))
