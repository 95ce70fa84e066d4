"""Puts PyTorch on an instance's GPU."""

from __future__ import annotations

import torch

from pyruntime.backends.base import LoadError


def use_gpu(device: int) -> None:
    """PyTorch's own error would come later, if at all, and not say what to do."""
    if not torch.cuda.is_available():
        why = "cannot use this driver" if torch.version.cuda else "was built without CUDA"
        raise LoadError(
            f"this instance is for GPU {device}, but torch {torch.__version__} {why}; "
            "install a build for the driver's version of CUDA, or use KIND_CPU"
        )
    if device >= torch.cuda.device_count():
        raise LoadError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(device)
