"""The copy worker: an internal model that copies tensors to and from GPUs for the server.

The server never calls CUDA, so this is also the only process that opens clients' CUDA shared
memory. csrc/core/transfers.cpp makes its requests. Each input tensor is one command, whose
name is the operation and whose parameters say which region it applies to.
"""

from typing import Any, ClassVar

from numpy.typing import NDArray

from pyruntime import _worker
from pyruntime._worker import DeviceArray, InferenceRequest, InferenceResponse, TritonModelException
from pyruntime.backends.base import Config, Instance, LoadError, Tensor, TritonError
from pyruntime.backends.common.errors import RunError, bad_request


class CopyWorker:
    writes_inputs: ClassVar[bool] = False
    takes_device_inputs = True

    def __init__(self, instance: Instance) -> None:
        self._registered: dict[tuple[int, str], DeviceArray] = {}

    def complete_config(self, config: Config) -> Config:
        try:
            return config | {"gpu_memory_sizes": _worker.gpu_memory_sizes()}
        except TritonModelException as error:
            raise LoadError(str(error)) from None

    def load(self, config: Config) -> None:
        pass

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return [self._answer(request) for request in requests]

    def unload(self) -> None:
        self._registered.clear()

    def _answer(self, request: InferenceRequest) -> InferenceResponse:
        try:
            copies = [copy for command in request.inputs() for copy in self._run_command(command)]
        except RunError as error:
            return error.response()
        except TritonModelException as error:
            return InferenceResponse(error=TritonError(str(error)))
        return InferenceResponse([Tensor("copy", copy) for copy in copies])

    def _run_command(self, command: Tensor) -> list[NDArray[Any] | DeviceArray]:
        operation = command.name()
        if operation == "fetch":
            return [_worker.array_of(command)]
        where: dict[str, Any] = command.parameters()
        if operation == "visit" and not where["is_registered"]:
            self._registered.pop((where["device"], where["handle"]), None)
            return []
        region = self._range(**where)
        if operation == "write":
            source = _worker.device_array_of(command)
            _worker.gather([_worker.array_of(command) if source is None else source], region)
        elif operation == "read":
            return [region.copy()]
        elif operation == "read_to_host":
            return [_worker.to_host(region)]
        elif operation == "read_to_both":  # the two must agree, though the client may be writing
            return [copy := region.copy(), _worker.to_host(copy)]
        return []

    def _range(
        self, handle: str, device: int, is_registered: bool, offset: int, size: int
    ) -> DeviceArray:
        allocation = self._registered.get((device, handle))
        if allocation is None:
            try:
                allocation = _worker.open_cuda_region(device, bytes.fromhex(handle))
            except TritonModelException as error:
                raise bad_request(f"failed to open CUDA IPC handle: {error}") from None
        if offset + size > allocation.nbytes:
            raise bad_request(
                f"invalid args: found {offset + size} bytes; "
                f"expected at most the {allocation.nbytes} of the handle's allocation"
            )
        if is_registered:
            self._registered[device, handle] = allocation
        return allocation[offset : offset + size]
