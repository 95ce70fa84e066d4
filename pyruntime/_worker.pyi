"""The compiled part of a worker: its batch loop, and the request, response and tensor objects.

The source is in pyruntime/worker/native.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, final

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self, disjoint_base

from pyruntime.backends.common.failures import NameCheck
from pyruntime.ipc.control import StepPlan

class TritonModelException(Exception):
    def message(self) -> str: ...

@disjoint_base
class TritonError:
    UNKNOWN: ClassVar[int]
    INTERNAL: ClassVar[int]
    NOT_FOUND: ClassVar[int]
    INVALID_ARG: ClassVar[int]
    UNAVAILABLE: ClassVar[int]
    UNSUPPORTED: ClassVar[int]
    ALREADY_EXISTS: ClassVar[int]
    CANCELLED: ClassVar[int]
    def __new__(cls, message: str, code: int = ...) -> Self: ...
    def message(self) -> str: ...
    def code(self) -> int: ...

@final
class DeviceArray:
    """A row-major array on a GPU. As on the host, BF16 is its bits, as uint16.

    There are no streams to pass. Whatever here reads or writes an array first waits for all the
    work that the process has queued on that GPU, and has finished when it returns. Memory that is
    dropped is not used again, by anyone, before such a wait.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Raises TypeError. Use `device_empty`, `device_array` or `to_device`."""
    @property
    def device(self) -> int: ...
    @property
    def address(self) -> int:
        """Aligned to 512 if the array is new; an input or a slice only to its element's size."""
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack__(
        self,
        stream: object = None,
        *,
        max_version: object = None,
        dl_device: object = None,
        copy: bool | None = None,
    ) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> DeviceArray:
        """A view."""
    def view(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> DeviceArray:
        """A view of its bytes, or the first of them, with another shape or type."""
    def copy(self) -> DeviceArray: ...

def gpu_memory_sizes() -> list[int]:
    """Each GPU's bytes. Raises TritonModelException if there is no driver, or no GPU."""

def device_empty(device: int, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
    """Allocate in the pool during `execute` if it has room, and otherwise in private memory."""

def pool_bytes(device: int, size: int) -> DeviceArray | None:
    """For a framework's allocator. None if the pool is full, or outside `execute`."""

def device_array(source: object) -> DeviceArray:
    """A view of whatever has DLPack or `__cuda_array_interface__`, and is row-major."""

def device_view(
    owner: object, device: int, address: int, shape: Sequence[int], dtype: DTypeLike
) -> DeviceArray:
    """A view of memory that lives as long as `owner`."""

def to_host(array: DeviceArray) -> NDArray[Any]: ...
def to_device(array: DeviceArray | NDArray[Any], device: int) -> DeviceArray:
    """A copy on that GPU, or the array itself if it is already there."""

def gather(parts: Sequence[DeviceArray | NDArray[Any]], into: DeviceArray) -> None:
    """Concatenate the parts at the start of `into`. Those on its GPU take one kernel launch."""

def synchronize(device: int) -> None: ...
def open_cuda_region(device: int, handle: bytes) -> DeviceArray:
    """All of another process's allocation, as bytes. It is closed when its last view goes."""

@disjoint_base
class Tensor:
    def __init__(
        self,
        name: str,
        array: NDArray[Any] | DeviceArray,
        parameters: Mapping[str, bool | int | float | str] | None = None,
    ) -> None: ...
    @staticmethod
    def from_dlpack(name: str, source: object) -> Tensor: ...
    def name(self) -> str: ...
    def triton_dtype(self) -> int: ...
    def shape(self) -> list[int]: ...
    def parameters(self) -> dict[str, bool | int | float | str]: ...
    def is_cpu(self) -> bool: ...
    def as_numpy(self) -> NDArray[Any]: ...
    def to_dlpack(self) -> object: ...
    def __dlpack__(
        self,
        stream: object = None,
        *,
        max_version: object = None,
        dl_device: object = None,
        copy: bool | None = None,
    ) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

@disjoint_base
class InferenceTrace:
    def get_context(self) -> str | None: ...

@final
class ResponseIterator:
    def __iter__(self) -> ResponseIterator: ...
    def __next__(self) -> InferenceResponse: ...
    def cancel(self) -> None: ...

def begin_call(request: InferenceRequest, is_stream: bool) -> ResponseIterator:
    """As `exec`, but it does not wait for the response."""

@disjoint_base
class InferenceResponseSender:
    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None: ...
    def is_cancelled(self) -> bool: ...

@disjoint_base
class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = ...,
        requested_output_names: Iterable[str] = ...,
        model_name: str = ...,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, bool | int | float | str] | None = None,
    ) -> None: ...
    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator: ...
    def async_exec(
        self, decoupled: bool = False
    ) -> Awaitable[InferenceResponse | ResponseIterator]: ...
    def get_response_sender(self) -> InferenceResponseSender: ...
    def is_cancelled(self) -> bool: ...
    def trace(self) -> InferenceTrace: ...
    def set_flags(self, flags: int) -> None: ...
    def set_release_flags(self, flags: int) -> None: ...
    def inputs(self) -> list[Tensor]: ...
    def requested_output_names(self) -> set[str]: ...
    def request_id(self) -> str: ...
    def correlation_id(self) -> int | str: ...
    def flags(self) -> int: ...
    def timeout(self) -> int: ...
    def headers(self) -> dict[str, str]: ...
    def parameters(self) -> str: ...

@disjoint_base
class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Mapping[str, bool | int | float | str] | None = None,
    ) -> None: ...
    def output_tensors(self) -> list[Tensor]: ...
    def has_error(self) -> bool: ...
    def error(self) -> TritonError | None: ...
    def parameters(self) -> str: ...

def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None: ...
def get_output_tensor_by_name(
    inference_response: InferenceResponse, name: str
) -> Tensor | None: ...
def serialize_strings(array: NDArray[Any]) -> bytes: ...
def deserialize_strings(data: bytes) -> NDArray[np.object_]: ...

# NumPy has no BF16, so these two carry its bits as uint16.
def bf16_tensor(
    name: str, bits: NDArray[np.uint16] | DeviceArray, parameters: Mapping[str, Any] | None = None
) -> Tensor: ...
def array_of(tensor: Tensor) -> NDArray[Any]:
    """The tensor's array on the host, which is a copy if the tensor is on a GPU."""

def device_array_of(tensor: Tensor) -> DeviceArray | None:
    """None if it is on the host."""

def wants_device_outputs(request: InferenceRequest) -> bool:
    """If false, each output except a sequence's state is copied to the host as it is sent."""

def place_tensors(device: int | None, takes_device_inputs: bool, states: Sequence[str]) -> None:
    """Call before `serve`, with the instance's GPU and the state outputs, which stay on it."""

def count_copy(byte_count: int) -> None:
    """Add a backend's own copy of tensor bytes, such as a gather, to the copy metric."""

def requested_outputs(request: InferenceRequest) -> list[str]:
    """In the client's order. If the model declares no tensors, there may be none."""

def fail_request(request: InferenceRequest, message: str) -> None:
    """End a request with an error, unless it has ended."""

def allow_rescheduling() -> None:
    """Call for a model that has `iterative_sequence`."""

def refused_calls() -> int:
    """How often the model has tried to call another before it had loaded."""

@disjoint_base
class ResponseSink:
    def wait(self) -> str | None:
        """Wait until the request has ended or been dropped, and return its first error."""

def discard_responses(request: InferenceRequest, is_decoupled: bool = True) -> ResponseSink:
    """Give a warm-up request a sender that discards its responses."""

@final
class FusedStep:
    def __init__(
        self,
        plan: StepPlan,
        execute: Callable[[list[InferenceRequest]], list[InferenceResponse]],
        describe: Callable[[BaseException], str],
        warn: Callable[[str, str], None],
        check_names: NameCheck | None,
    ) -> None:
        """`warn` is given an output's name, and how it departs from the configuration."""

def execute_fused(
    steps: list[FusedStep], requests: list[InferenceRequest]
) -> list[InferenceResponse]: ...
def serve(
    fds: Sequence[int],
    execute: Callable[[list[InferenceRequest]], object],
    model_writes_inputs: bool,
    check_names: NameCheck | None,
    describe: Callable[[BaseException], str],
) -> None:
    """Run batches until the server says to stop. `describe` makes an exception's error text."""

def serve_on_thread(
    fds: Sequence[int],
    execute: Callable[[list[InferenceRequest]], object],
    model_writes_inputs: bool,
    check_names: NameCheck | None,
    describe: Callable[[BaseException], str],
) -> None:
    """As `serve`, for one of several instances. Only this thread may act for it."""

def core_share(cores: int) -> tuple[int, bool]:
    """How many of the cores the current batch may use, and whether its threads may spin."""
