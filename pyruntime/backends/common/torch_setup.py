"""PyTorch's process-wide settings, for the PyTorch and Hugging Face backends: GPU and threads."""

import torch

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.parameters import default_threads


def use_gpu(device: int) -> None:
    """Checks the GPU first, as PyTorch's own error would come late and not say what to do."""
    if not torch.cuda.is_available():
        why = "cannot use this driver" if torch.version.cuda else "was built without CUDA"
        raise LoadError(
            f"this instance is for GPU {device}, but torch {torch.__version__} {why}; "
            "install a build for the driver's version of CUDA, or use KIND_CPU"
        )
    if device >= torch.cuda.device_count():
        raise LoadError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(device)


def set_threads(intra_op: int, inter_op: int, config: Config) -> None:
    """A count of zero means PyTorch's default, up to this instance's share."""
    limit = default_threads(config)
    torch.set_num_threads(intra_op or min(torch.get_num_threads(), limit))
    torch.set_num_interop_threads(inter_op or min(torch.get_num_interop_threads(), limit))
