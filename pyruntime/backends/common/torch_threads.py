"""PyTorch's thread counts, which hold for the whole process. That is one instance's alone."""

from __future__ import annotations

import torch


def set_threads(intra_op: int, inter_op: int, most: int) -> None:
    """Zero is PyTorch's own choice, up to `most`."""
    torch.set_num_threads(intra_op or min(torch.get_num_threads(), most))
    torch.set_num_interop_threads(inter_op or min(torch.get_num_interop_threads(), most))
