"""The `xgboost` backend."""

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("XGBoost models", "xgboost", "xgboost", "sklearn")
