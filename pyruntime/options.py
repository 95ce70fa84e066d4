"""The server's command line. Flags that Triton also has are spelled as it spells them."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class Address:
    endpoint: str  # as in the flags: "http", "grpc" or "metrics"
    host: str
    port: int  # zero asks for any free port


@dataclass(frozen=True)
class Options:
    repository: Path
    server_id: str
    http: Address
    grpc: Address
    metrics: Address
    grpc_transport: str
    exits_on_error: bool
    exit_timeout_s: int
    pool_bytes: int
    hands_off: bool


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """Exits with a usage message if the flags are wrong."""
    parser = _parser()
    flags = vars(parser.parse_args(argv))
    if len(repositories := flags.pop("repository")) > 1:
        parser.error(f"--model-repository was given {len(repositories)} times; one is supported")
    for name in _DEFAULT_PORTS:
        flags[name] = Address(name, flags.pop(f"{name}_address"), flags.pop(f"{name}_port"))
    for one, other in itertools.combinations((flags[name] for name in _DEFAULT_PORTS), 2):
        if one.port != 0 and (one.host, one.port) == (other.host, other.port):
            both = f"--{one.endpoint}-port and --{other.endpoint}-port"
            parser.error(f"{both} are both {one.port}; each endpoint needs its own")
    return Options(repository=repositories[0], **flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m pyruntime.serve",
        description="Serve a Triton model repository over gRPC and HTTP.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--model-repository",
        "--model-store",
        dest="repository",
        action="append",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder that holds a folder for each model",
    )
    parser.add_argument(
        "--id",
        dest="server_id",
        default="pyruntime",
        metavar="NAME",
        help="the name in the server's metadata (default: %(default)s)",
    )
    for name, port in _DEFAULT_PORTS.items():
        parser.add_argument(
            f"--{name}-address",
            default="127.0.0.1",
            metavar="HOST",
            help="0.0.0.0 accepts other hosts (default: %(default)s)",
        )
        parser.add_argument(
            f"--{name}-port",
            type=_integer(0, 65535),
            default=port,
            metavar="PORT",
            help="0 picks a free port (default: %(default)s)",
        )
    parser.add_argument(
        "--grpc-transport",
        choices=("native", "grpcio"),
        default="native",
        help="what serves gRPC; grpcio is slower (default: %(default)s)",
    )
    parser.add_argument(
        "--exit-on-error",
        dest="exits_on_error",
        type=_boolean,
        default=True,
        metavar="BOOL",
        help="whether a model that fails to load stops the server (default: true)",
    )
    parser.add_argument(
        "--exit-timeout-secs",
        dest="exit_timeout_s",
        type=_integer(0, 2**31 - 1),
        default=30,
        metavar="SECONDS",
        help="how long shutdown waits for requests and models (default: %(default)s)",
    )
    parser.add_argument(
        "--pool-byte-size",
        dest="pool_bytes",
        type=_integer(1 << 20, 1 << 40),
        default=2 << 30,
        metavar="BYTES",
        help="the most shared memory that tensors may take (default: 2 GiB)",
    )
    parser.add_argument(
        "--cpu-handoff",
        dest="hands_off",
        type=_boolean,
        default=True,
        metavar="BOOL",
        help="whether a lone request stays on one core from step to step (default: true)",
    )
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected one of {', '.join(_BOOLEANS)}")
    return _BOOLEANS[text.lower()]


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"found {text!r}; expected a whole number from {least} to {most}"
            )
        return int(text)

    return integer
