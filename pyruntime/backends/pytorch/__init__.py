"""The `pytorch` backend, for TorchScript, exported programs and source files."""

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("PyTorch models", "torch", "torch")
