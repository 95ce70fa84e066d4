"""The server's own model, which copies tensors to and from GPUs so that the server never has to.

It alone opens clients' CUDA memory. csrc/core/device_transfers.cpp makes its requests, in which
each tensor is bytes, and its name says what to do.
"""

from __future__ import annotations

from typing import Any, ClassVar

from numpy.typing import NDArray

from pyruntime import _worker
from pyruntime._worker import (
    DeviceArray,
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
)
from pyruntime.backends.base import Config, Instance, LoadError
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
            copies = [copy for order in request.inputs() for copy in self._obey(order)]
        except RunError as error:
            return error.response()
        except TritonModelException as error:
            return InferenceResponse(error=TritonError(str(error)))
        return InferenceResponse([Tensor("copy", copy) for copy in copies])

    def _obey(self, order: Tensor) -> list[NDArray[Any] | DeviceArray]:
        verb = order.name()
        if verb == "fetch":
            return [_worker.array_of(order)]
        where: dict[str, Any] = order.parameters()
        if verb == "visit" and not where["is_registered"]:
            self._registered.pop((where["device"], where["handle"]), None)
            return []
        region = self._range(**where)
        if verb == "write":
            source = _worker.device_array_of(order)
            _worker.gather([_worker.array_of(order) if source is None else source], region)
        elif verb == "read":
            return [region.copy()]
        elif verb == "read_to_host":
            return [_worker.to_host(region)]
        elif verb == "read_to_both":  # the two must agree, though the client may be writing
            return [copy := region.copy(), _worker.to_host(copy)]
        return []

    def _range(
        self, handle: str, device: int, is_registered: bool, offset: int, size: int
    ) -> DeviceArray:
        whole = self._registered.get((device, handle))
        if whole is None:
            try:
                whole = _worker.open_cuda_region(device, bytes.fromhex(handle))
            except TritonModelException as error:
                raise bad_request(f"failed to open CUDA IPC handle: {error}") from None
        if offset + size > whole.nbytes:
            raise bad_request(
                f"invalid args: found {offset + size} bytes; "
                f"expected at most the {whole.nbytes} of the handle's allocation"
            )
        if is_registered:
            self._registered[device, handle] = whole
        return whole[offset : offset + size]
