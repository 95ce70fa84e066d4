"""A low-latency server for multi-model inference pipelines."""

import pkgutil
from typing import TYPE_CHECKING

# In a checkout this folder shadows an installed copy, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AlreadyExistsError",
    "CancelledError",
    "DeadlineExceededError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "Response",
    "Server",
    "StartError",
    "Stream",
    "Tensor",
    "UnavailableError",
    "UnsupportedError",
]

if TYPE_CHECKING:
    from pyruntime._worker import Tensor
    from pyruntime.embedded.calls import Response, Stream
    from pyruntime.embedded.errors import (
        AlreadyExistsError,
        CancelledError,
        DeadlineExceededError,
        Error,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        StartError,
        UnavailableError,
        UnsupportedError,
    )
    from pyruntime.embedded.server import Server
else:
    _HOMES = {
        "Response": "embedded.calls",
        "Server": "embedded.server",
        "Stream": "embedded.calls",
        "Tensor": "_worker",
    }

    def __getattr__(name: str) -> object:
        """Each is imported when it is first used, because every worker imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_HOMES.get(name, 'embedded.errors')}:{name}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
