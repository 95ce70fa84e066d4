"""Refuses a model whose framework is not installed, without the cost of importing that."""

from __future__ import annotations

import importlib.util

from pyruntime.backends.base import LoadError
from pyruntime.common.extras import from_extra


def require_extra(models: str, extra: str, *modules: str, note: str = "") -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise LoadError(f"{models} need {module}, {from_extra(extra)}{note}")
