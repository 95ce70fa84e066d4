"""Finds the machine's GPUs, opens the pool on them, and keeps the mover running.

Only workers call CUDA, so it is the mover (`pyruntime.worker.copy_worker`) that does the finding.
"""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from pyruntime import _core
from pyruntime.options import GpuOptions
from pyruntime.repository.runtime import Runtime
from pyruntime.supervisor.worker import Worker, WorkerError
from pyruntime.worker import control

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
_RETRY_PAUSE_S = 1.0
_DEFAULT_SHARE = 4  # the pool may take one part in this many of a GPU's memory


async def open_gpus(runtime: Runtime, options: GpuOptions) -> None:
    """Sets the runtime's `gpu_count`, or else its `gpu_absence`."""
    if not _core.has_cuda_driver():
        runtime.gpu_absence = "NVIDIA's driver (libcuda.so.1) is not installed"
        return
    is_open = _core.Signature(0, [], [], False, True)
    copy_worker = _core.Scheduler(runtime.engine, _NAME, 1, is_open, _core.SchedulerOptions())
    copy_worker.take_device_tensors()
    worker = None
    try:
        worker = await Worker.start(runtime, _START, "")
        found = await asyncio.wait_for(worker.complete(_CONFIG), _LONGEST_SEARCH_S)
        await worker.load(_CONFIG, copy_worker)
    except (WorkerError, asyncio.TimeoutError) as error:
        if worker:
            worker.kill()
        runtime.gpu_absence = str(error) or f"the driver gave no answer in {_LONGEST_SEARCH_S} s"
        log.info("no GPU can be used: %s", runtime.gpu_absence)
        return

    sizes: list[int] = found["gpu_memory_sizes"]
    limits = [options.pool_bytes.get(gpu, size // _DEFAULT_SHARE) for gpu, size in enumerate(sizes)]
    _core.open_devices(runtime.engine, copy_worker, limits, options.pinned_bytes)
    runtime.gpu_count = len(sizes)
    for gpu, limit in enumerate(limits):
        log.info("GPU %d: tensors may take %d of its %d bytes", gpu, limit, sizes[gpu])
    for gpu in sorted(options.pool_bytes.keys() - range(len(sizes))):
        log.warning("--cuda-memory-pool-byte-size names GPU %d, which this machine lacks", gpu)
    keeper = asyncio.create_task(_keep_alive(runtime, copy_worker, worker))
    runtime.keepers.add(keeper)
    keeper.add_done_callback(runtime.keepers.remove)


async def _keep_alive(runtime: Runtime, copy_worker: _core.Scheduler, worker: Worker) -> None:
    while True:
        log.error("worker %r %s; starting another", _NAME, await worker.wait())
        while True:
            try:
                worker = await Worker.start(runtime, _START, "")
                await worker.load(_CONFIG, copy_worker)
                break
            except WorkerError as error:
                log.error("worker %r did not restart: %s", _NAME, error)
                copy_worker.give_up("its worker did not restart")
                runtime.engine.run_pass()
                await asyncio.sleep(_RETRY_PAUSE_S)
