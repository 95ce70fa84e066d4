"""The `sklearn` backend, for pickled scikit-learn models."""

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("scikit-learn models", "sklearn", "sklearn")
