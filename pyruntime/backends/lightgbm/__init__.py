"""The `lightgbm` backend."""

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("LightGBM models", "lightgbm", "lightgbm")
