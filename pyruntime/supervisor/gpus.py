"""Finds the machine's GPUs, opens the memory pool on them, and keeps the copy worker running.

The server never calls CUDA, so the copy worker (`pyruntime.worker.copy_worker`) does the finding.
"""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from pyruntime import _core
from pyruntime.common.tasks import spawn
from pyruntime.ipc import control
from pyruntime.options.fields import GpuOptions
from pyruntime.supervisor.launch import WorkerError
from pyruntime.supervisor.restarts import Health, keep_alive
from pyruntime.supervisor.runtime import Runtime
from pyruntime.supervisor.worker import Worker

log = logging.getLogger("pyruntime")

_NAME = "gpu-mover"
_START = control.Start(
    backend="pyruntime.worker.copy_worker:CopyWorker",
    model_name=_NAME,
    version=1,
    model_folder="/",
    instance_name=_NAME,
    default_max_batch_size=0,
    device=None,
)
_CONFIG: dict[str, Any] = {"input": [], "output": [], "model_warmup": []}
_LONGEST_SEARCH_S = 60  # a driver in trouble may never answer
_DEFAULT_SHARE = 4  # the pool may take one part in this many of a GPU's memory


async def open_gpus(runtime: Runtime, options: GpuOptions) -> None:
    """Sets the runtime's `gpu_count`, or else its `gpu_absence`."""
    if not _core.has_cuda_driver():
        runtime.gpu_absence = "NVIDIA's driver (libcuda.so.1) is not installed"
        return
    schemaless = _core.Signature(0, [], [], False, True)
    scheduler = _core.Scheduler(runtime.engine, _NAME, 1, schemaless, None)
    scheduler.take_device_tensors()
    worker = None
    try:
        worker = await Worker.start(runtime, _START, "")
        found = await asyncio.wait_for(worker.complete(_CONFIG), _LONGEST_SEARCH_S)
        await worker.load(_CONFIG, scheduler)
    except (WorkerError, asyncio.TimeoutError) as error:
        if worker:
            worker.kill()
        runtime.gpu_absence = str(error) or f"the driver gave no answer in {_LONGEST_SEARCH_S} s"
        log.info("no GPU can be used: %s", runtime.gpu_absence)
        return

    sizes: list[int] = found["gpu_memory_sizes"]
    limits = [options.pool_bytes.get(gpu, size // _DEFAULT_SHARE) for gpu, size in enumerate(sizes)]
    _core.open_devices(runtime.engine, scheduler, limits, options.pinned_bytes)
    runtime.gpu_count = len(sizes)
    for gpu, limit in enumerate(limits):
        log.info("GPU %d: tensors may take %d of its %d bytes", gpu, limit, sizes[gpu])
    for gpu in sorted(options.pool_bytes.keys() - range(len(sizes))):
        log.warning("--cuda-memory-pool-byte-size names GPU %d, which this machine lacks", gpu)

    async def restart() -> Worker:
        replacement = await Worker.start(runtime, _START, "")
        await replacement.load(_CONFIG, scheduler)
        return replacement

    def give_up(_reason: str) -> None:
        scheduler.give_up("its worker did not restart")
        runtime.engine.run_pass()

    spawn(keep_alive(_NAME, worker, Health(), restart, give_up), runtime.restarters)
