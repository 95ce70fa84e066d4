"""The `mlserver` backend, which serves a user's subclass of `mlserver.MLModel`."""

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("MLModel classes", "mlserver", "mlserver", note=", on Python 3.12 or earlier")
