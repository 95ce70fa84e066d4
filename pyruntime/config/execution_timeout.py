"""The parameter that bounds how long a worker of any backend may spend on one execution."""

import math
from collections.abc import Iterator

from pyruntime.config.errors import at
from pyruntime.config.files import ENSEMBLE
from pyruntime.config.schema import ModelConfig, parameters_of

PARAMETER = "EXECUTION_TIMEOUT_SECONDS"

_LEAST_S = 0.01
_MOST_S = 1_000_000


def seconds_in(config: ModelConfig) -> float:
    """Zero for no limit, and NaN for what is not a number."""
    try:
        return float(parameters_of(config).get(PARAMETER, 0))
    except ValueError:
        return math.nan


def problems(config: ModelConfig) -> Iterator[str]:
    if not (seconds := seconds_in(config)):
        return
    if config.platform == ENSEMBLE:
        yield at(f"an ensemble has no worker; set {PARAMETER} on its steps' models", "parameters")
    elif not _LEAST_S <= seconds <= _MOST_S:
        found = f"parameter {PARAMETER!r} is {parameters_of(config)[PARAMETER]!r}"
        allowed = f"a number from {_LEAST_S} to {_MOST_S}, or 0 for no limit"
        yield at(f"{found}; it must be {allowed}", "parameters")
