"""Makes CuPy allocate from the device pool during `execute`, so that outputs need no copy.

The same cannot be done for PyTorch, whose allocator keeps any memory that it is given.
"""

from __future__ import annotations

import sys
from typing import Any

from pyruntime._worker import pool_bytes


def install() -> None:
    """Does nothing unless the model has imported CuPy, and has left it its default allocator."""
    if (cupy := sys.modules.get("cupy")) is None:
        return
    cuda = cupy.cuda
    own_allocator = cuda.get_allocator()
    if getattr(own_allocator, "__self__", None) is not cupy.get_default_memory_pool():
        return

    def allocate(size: int) -> Any:
        # The pool may wait for the GPU, which would spoil the capture of a CUDA graph.
        if size and not cuda.get_current_stream().is_capturing():
            device = cuda.runtime.getDevice()
            if (block := pool_bytes(device, size)) is not None:
                return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)
        return own_allocator(size)

    cuda.set_allocator(allocate)
