"""The native core, as Python sees it. Only the loop's thread may call it, except where noted."""

import enum
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar, type_check_only

from typing_extensions import Never

@type_check_only
class _NativeType(type): ...

@type_check_only
class _Native(metaclass=_NativeType):
    """A pybind11 class. Python cannot construct one that declares no `__init__` of its own."""

    def __init__(self, *args: Never, **kwargs: Never) -> None: ...

class Code(enum.Enum):
    OK = ...
    UNKNOWN = ...
    INTERNAL = ...
    NOT_FOUND = ...
    INVALID_ARGUMENT = ...
    UNAVAILABLE = ...
    UNSUPPORTED = ...
    ALREADY_EXISTS = ...
    CANCELLED = ...
    DEADLINE_EXCEEDED = ...
    STEP_FAILED = ...

class Error(Exception):
    """A request that cannot be served. Its `args` are the code and the message."""

    def __init__(self, code: Code, message: str) -> None: ...

class DurationCounter(_Native):
    @property
    def count(self) -> int: ...
    @property
    def ns(self) -> int: ...

class Latency(DurationCounter):
    def keep_quantiles(self, keeps: bool, /) -> None: ...
    def quantile_ns(self, fraction: float, /) -> int | None:
        """Over the last minute. None if that had no request, or quantiles are not kept."""

class Histogram(_Native):
    @property
    def bounds(self) -> list[float]: ...
    @property
    def counts(self) -> list[int]: ...  # for each bound, and then beyond them all
    @property
    def sum(self) -> float: ...

class BatchStatistics(_Native):
    @property
    def compute_input(self) -> DurationCounter: ...
    @property
    def compute_infer(self) -> DurationCounter: ...
    @property
    def compute_output(self) -> DurationCounter: ...

class ResponseStatistics(_Native):
    @property
    def success(self) -> DurationCounter: ...
    @property
    def fail(self) -> DurationCounter: ...
    @property
    def empty_response(self) -> DurationCounter: ...
    @property
    def cancel(self) -> DurationCounter: ...

class Statistics(_Native):
    @property
    def fail(self) -> DurationCounter: ...
    @property
    def success(self) -> Latency: ...
    @property
    def queue(self) -> Latency: ...
    @property
    def compute_input(self) -> Latency: ...
    @property
    def compute_infer(self) -> Latency: ...
    @property
    def compute_output(self) -> Latency: ...
    @property
    def cache_hit(self) -> Latency: ...
    @property
    def cache_miss(self) -> Latency: ...
    @property
    def inference_count(self) -> int: ...
    @property
    def execution_count(self) -> int: ...
    @property
    def last_inference_ns(self) -> int:
        """On the clock of `time.monotonic_ns`; zero before the first."""
    @property
    def failures(self) -> dict[Code, int]: ...
    @property
    def last_error(self) -> str: ...
    @property
    def batches(self) -> dict[int, BatchStatistics]: ...
    @property
    def copied_bytes(self) -> int:
        """Tensor bytes copied on their way into or out of this model's workers."""
    @property
    def responses(self) -> list[ResponseStatistics]: ...  # by their position in a stream
    @property
    def first_response_ms(self) -> Histogram | None: ...
    def keep_quantiles(self) -> None: ...
    def keep_histogram(self, bounds: Sequence[float], /) -> None: ...

class Tracer(_Native):
    """An empty model name stands for every model that has no setting of its own."""

    @property
    def dropped(self) -> int: ...
    def configure(
        self,
        model: str,
        timestamps: bool,
        tensors: bool,
        spans: bool,
        rate: int,
        count: int,
        log_frequency: int,
    ) -> None: ...
    def set_watched(self, is_watched: bool, /) -> None:
        """While it is, every request is timed for `slow_request`. The settings are unaffected."""

    def slow_request(self, model: str, version: int, /) -> bytes | None:
        """The model's slowest recent request, as `take` would print its spans."""

    def forget(self, model: str, /) -> None: ...
    def remaining(self, model: str, /) -> int: ...
    def take(self, as_spans: bool, /) -> list[tuple[bytes, int, int, bool, bool]]:
        """Waits for finished traces, on another thread. Returns none once it is closed and drained.

        Each is a text, in Triton's format or as a line for otlp.py, and then the fields of its
        `TraceSeries` (csrc/trace/export_queue.h). An empty text ends the series.
        """

    def close(self) -> None: ...

class TensorSpec(_Native):
    def __init__(
        self,
        name: str,
        datatype: int,
        dims: Sequence[int],
        reshape: Sequence[int] | None,
        optional: bool = False,
        ragged: bool = False,
    ) -> None: ...

class Signature(_Native):
    takes_loose_elements: bool
    def __init__(
        self,
        max_batch_size: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        is_decoupled: bool,
        is_schemaless: bool = False,
    ) -> None: ...

def keep_one_heap() -> None:
    """Has the process's later threads share its heap, so that all of that can be trimmed."""

class ModelQuota(_Native):
    """A model's share of the memory limit. See csrc/core/memory_limiter.h."""

    @property
    def bytes(self) -> int: ...
    @property
    def refusals(self) -> int: ...

class Reservation(_Native):
    """Bytes that count against the memory limit until it is released, dropped or taken over.

    See csrc/frontend/admission.h.
    """

    def __init__(self) -> None: ...  # of nothing
    def release(self) -> None: ...

class ConnectionQuota(_Native):
    """See csrc/core/connection_quota.h."""

    def __init__(self, engine: Engine, /) -> None: ...

class UnreadResponse(_Native):
    """A response that counts against the memory limit until it is released or dropped."""

    def __init__(self, engine: Engine, model: str, version: str, size: int, /) -> None: ...
    def release(self) -> None: ...

BULK_READ_BYTES: int

_Connection = TypeVar("_Connection")

class ReadFairness(_Native, Generic[_Connection]):
    """See csrc/frontend/read_fairness.h."""

    def __init__(self, is_encrypted: bool, /) -> None: ...
    @property
    def is_in_round(self) -> bool: ...
    def on_accept(self) -> None: ...
    def may_go_on(self, connection: _Connection, nbytes: int, /) -> bool: ...
    def end_round(self) -> list[_Connection]: ...

class Model(_Native):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def is_ready(self) -> bool: ...  # some instance is up; for a graph, every step's model is ready
    @property
    def is_decoupled(self) -> bool: ...
    @property
    def is_stateful(self) -> bool: ...  # it keeps state for sequences, or calls a model that does
    @property
    def open_calls(self) -> int: ...  # requests that have started and not ended
    @property
    def backlog(self) -> int:
        """Sequences and side steps, which a replaced version must still finish."""
    @property
    def takes_packets(self) -> bool:
        """Whole, with their bodies; any other model takes only their tensors."""
    @property
    def waiting(self) -> int: ...  # requests that are not yet with a worker
    @property
    def model_quota(self) -> ModelQuota: ...
    @property
    def statistics(self) -> Statistics: ...  # a live view
    def share_statistics(self, replaced: Model, /) -> None:
        """Before its first call, and before `statistics` is read."""

    def abandon_all(self) -> None:
        """Its open sequences cannot go on, so nothing should wait for them."""

    def set_labels(self, output: str, labels: Sequence[bytes], /) -> None: ...
    def take_device_tensors(self) -> None:
        """From now on, an input that is on a GPU stays there."""
    def enable_cache(self) -> None: ...

Value = bool | int | float | str

class Context(_Native):
    """The part of a request that every step sees. It never changes."""

    @property
    def id(self) -> str: ...
    @property
    def parameters(self) -> dict[str, Value]: ...
    @property
    def headers(self) -> list[tuple[bytes, bytes]]: ...  # names are in lower case
    @property
    def key(self) -> bytes: ...  # a Kafka record's
    @property
    def server_id(self) -> str:
        """Of a request to a pipeline: a secret that only its caller is told."""
    @property
    def is_from_shared_batch(self) -> bool:
        """The data comes from a batch of several callers' rows."""
    @property
    def tracker(self) -> CompletionTracker | None:
        """Set if the source must know when all is done."""
    @property
    def sequence_id(self) -> int | str: ...  # zero is none
    def __init__(self) -> None: ...
    def replace(
        self,
        *,
        id: str = ...,
        parameters: dict[str, Value] = ...,
        headers: Sequence[tuple[bytes, bytes]] = ...,
        key: bytes = ...,
        tracker: CompletionTracker = ...,
    ) -> Context: ...

class Tensor(_Native):
    """Its bytes are shared, and never written. A BYTES element follows its 4-byte length."""

    @property
    def name(self) -> str: ...
    @property
    def datatype(self) -> str: ...  # as the protocol names it: "FP32", "BYTES"
    @property
    def shape(self) -> list[int]: ...
    @property
    def data(self) -> memoryview: ...
    @property
    def parameters(self) -> dict[str, Value]: ...
    def __init__(
        self,
        name: str,
        datatype: str,
        shape: Sequence[int],
        data: bytes,
        parameters: dict[str, Value] = ...,
    ) -> None: ...
    def renamed(self, name: str, /) -> Tensor: ...

class Packet(_Native):
    """What an edge of a graph carries; see csrc/core/packet.h. It never changes."""

    @property
    def engine(self) -> Engine: ...
    @property
    def context(self) -> Context: ...
    @property
    def tensors(self) -> list[Tensor]: ...  # with those of its parts, as KEY.NAME
    @property
    def parameters(self) -> dict[str, Value]: ...  # a response's
    @property
    def outputs(self) -> list[str]: ...  # those that a request asks for
    @property
    def model(self) -> str: ...  # whose response this is; empty in a request
    @property
    def version(self) -> int: ...
    @property
    def is_v1(self) -> bool: ...  # as JSON it is "instances" or "predictions"
    @property
    def code(self) -> Code: ...
    @property
    def message(self) -> str: ...
    @property
    def body(self) -> bytes | None: ...
    @property
    def http_status(self) -> int: ...  # that came with the body; zero if none did
    @property
    def parts(self) -> list[tuple[str, Packet]]: ...
    @property
    def is_plain(self) -> bool:
        """Only tensors, all the way down: no failure, no body and not V1."""
    @property
    def nbytes(self) -> int: ...
    def __init__(self, engine: Engine, context: Context) -> None: ...
    def replace(
        self,
        *,
        context: Context = ...,
        tensors: Sequence[Tensor] = ...,  # its own; those of its parts are apart
        parameters: dict[str, Value] = ...,
        outputs: Sequence[str] = ...,
        model: str = ...,
        is_v1: bool = ...,
        code: Code = ...,
        message: str = ...,
        body: bytes | None = ...,
        http_status: int = ...,
        parts: Sequence[tuple[str, Packet]] = ...,
    ) -> Packet: ...

class Transcript(_Native):
    """The calls under one PacketCall, with copies of their tensors."""

    def take(
        self, engine: Engine
    ) -> list[tuple[int, int, int | None, str, int, Packet, Packet | None, int]]:
        """Each call's id, parent, node, model, version, request, response and nanoseconds."""

class PacketCall(_Native):
    """Calls a model or a graph with a packet. `pyruntime.graphs.calls.call` awaits one."""

    def __init__(
        self,
        model: str,
        version: str,
        packet: Packet,
        on_done: Callable[[Packet], None],
        http_trace: tuple[bytes, bytes] | None,
        transcript: Transcript | None,
        reservation: Reservation | None,
        /,
    ) -> None: ...
    def cancel(self) -> None: ...

class Scheduler(Model):
    def __init__(
        self,
        engine: Engine,
        name: str,
        version: int,
        signature: Signature,
        batching: object,  # the configuration's `dynamic_batching`, or None
        padding: object = None,  # a `pyruntime.common.padding.Padding`
    ) -> None: ...
    def give_up(self, reason: str) -> None: ...
    def when_backlogged(self, callback: Callable[[], None] | None, /) -> None:
        """Calls back once, in a pass that leaves calls waiting and no instance idle."""

class CallbackModel(Model):
    """A model that Python answers. `on_cancel` may name a call that `on_start` never saw."""

    def __init__(
        self,
        engine: Engine,
        label: str,
        on_start: Callable[[CallbackModel, int, Packet, float | None], None],
        on_cancel: Callable[[int], None],
    ) -> None: ...
    def finish(self, call: int, port: int, packet: Packet, /) -> None: ...
    def fail(self, call: int, code: Code, message: str, /) -> None: ...

class SequenceOptions(_Native):
    def __init__(self, batching: object, slots: int, joins_states: bool) -> None: ...
    def add_control(self, kind: int, name: str, datatype: int, no: bytes, yes: bytes) -> None: ...
    def add_state(
        self,
        input: str,
        output: str,
        datatype: int,
        dims: Sequence[int],
        initial_dims: Sequence[int],
        initial: bytes | None,
        is_in_place: bool,
    ) -> None:
        """With no `initial`, zeros. Raises ValueError if it does not fit `initial_dims`."""

def sequence_scheduler(
    engine: Engine, name: str, version: int, signature: Signature, options: SequenceOptions
) -> Scheduler:
    """Uses up `options`."""

class CompletionTracker(_Native):
    """See csrc/core/completion_tracker.h. `on_change` is called when it may have changed."""

    @property
    def is_busy(self) -> bool: ...
    @property
    def is_working(self) -> bool: ...
    @property
    def is_incomplete(self) -> bool: ...
    @property
    def is_awaited(self) -> bool: ...
    @property
    def nbytes(self) -> int: ...
    def __init__(self, engine: Engine, subject: str, on_change: Callable[[], None], /) -> None:
        """`subject` begins the warning "SUBJECT wait for 'MODEL', and will be tried again"."""
    def mark_incomplete(self) -> None: ...
    def close(self) -> None: ...

class NodeStatistics(_Native):
    @property
    def success(self) -> Latency: ...
    @property
    def failure(self) -> DurationCounter: ...
    @property
    def cancels(self) -> int: ...  # among the failures
    @property
    def last_error(self) -> str: ...

class GraphScheduler(Model):
    @property
    def outlives_answer(self) -> bool: ...
    @property
    def dropped(self) -> int:
        """Joins that no caller waited for, and that gave up at the end of their window."""
    @property
    def refused(self) -> int: ...  # requests, because of a full backlog
    # For each node that has a `metric`: that, its successes, its failures and their nanoseconds.
    @property
    def step_statistics(self) -> list[tuple[str, str, int, int, int]]: ...
    def __init__(
        self,
        engine: Engine,
        name: str,
        version: int,
        signature: Signature,
        graph: object,  # a pyruntime.graphs.ir.Graph
        make_callback_model: Callable[..., CallbackModel],  # for each of its callback nodes
        seed: int,
    ) -> None: ...
    def node_statistics(self, node: int, /) -> NodeStatistics: ...
    def open_calls_of(self, node: int, /) -> int: ...
    def bind_steps(self) -> None:
        """Until this, the steps' models are looked up for each call."""

    def retire(self) -> None:
        """Sends the batches that wait, and holds no more. A pass must follow."""
    def feed(self, entry: int, packet: Packet, /) -> None:
        """Delivers a packet to an entry node, in the fed execution for its origin or key."""

def start_bulk_call(function: Callable[[], None], /) -> bool:
    """Calls it on a bulk thread. False if there is no thread and none can be started."""

def wait_for_bulk_calls() -> None: ...
def exit_after(seconds: int) -> None:
    """Ends the process with status 1 by SIGALRM, in place of any earlier such order."""

class WorkerLink(_Native):
    @property
    def silent_seconds(self) -> float:
        """For how long it has had a batch, and sent nothing for it."""
    def seconds_abandoned(self) -> float:
        """See `Scheduler::time_abandoned`."""
    def take_worker_fds(self) -> list[int]: ...
    def serve(self, scheduler: Scheduler, pid: int, on_corrupt: Callable[[str], None]) -> None: ...
    def report_core_demand(self) -> None: ...
    def stop(self) -> None: ...

class Phase(enum.Enum):
    STARTING = ...  # clients' requests are refused
    SERVING = ...
    LEAVING = ...  # it serves on, but is not ready
    STOPPING = ...  # likewise, and no sequence may begin

class Engine(_Native):
    phase: Phase
    @property
    def doorbell_fd(self) -> int: ...
    @property
    def bulk_fd(self) -> int: ...
    def on_bulk_done(self) -> None: ...
    @property
    def timer_fd(self) -> int: ...
    @property
    def tracer(self) -> Tracer: ...
    @property
    def has_cache(self) -> bool: ...
    @property
    def host_pool(self) -> tuple[int, int, int]:
        """The pool's limit, what it holds (warm free blocks too), and what is leased."""
    max_waiting_bytes: int  # set it before anything waits
    @property
    def waiting_bytes(self) -> int: ...
    @property
    def common_quota(self) -> ModelQuota: ...  # of the requests whose model is not known
    def __init__(self, pool_bytes: int, warn: Callable[[str], None]) -> None: ...
    def trim_heap_too(self) -> None: ...
    def find(self, name: str, version: str) -> Model: ...
    def publish(self, name: str, versions: Sequence[Model]) -> None: ...
    def explain_absence(self, name: str, code: Code, why: str) -> None: ...
    def when_drained(self, model: Model, counts_calls: bool, done: Callable[[], object], /) -> None:
        """Calls `done` once, when a pass of the engine leaves the model with no backlog and, if
        `counts_calls`, no open call."""

    def open_cache(self, capacity_bytes: int, /) -> None: ...
    def run_pass(self) -> None: ...
    def defer_with(self, defer: Callable[[], object] | None) -> None: ...
    def on_deferred(self) -> None: ...
    def allow_polling(self) -> None: ...
    def on_doorbell(self) -> None: ...
    def on_timer(self) -> None: ...
    def open_link(self) -> WorkerLink: ...
    def close_link(self, link: WorkerLink, cause: str) -> None: ...

SHARED_MEMORY_IS_OFF: str  # the refusal

class SharedRegions(_Native):
    """The shared memory that one user's clients have registered."""

    def for_client(
        self, client: tuple[str, int], server: tuple[str, int], trusts_unknown: bool, /
    ) -> SharedRegions: ...
    def add(self, name: str, key: str, offset: int, byte_size: int, /) -> None: ...
    def check_name(self, name: str, /) -> None: ...
    def add_cuda(self, name: str, handle: str, device: int, byte_size: int, /) -> None: ...
    def remove(self, name: str, /) -> None: ...
    def describe(self) -> list[tuple[str, str, int, int]]: ...  # as given to `add`
    def describe_cuda(self) -> list[tuple[str, int, int, str]]: ...  # name, device, size, handle

def has_cuda_driver() -> bool: ...
def open_devices(engine: Engine, copy_worker: Model, limits: Sequence[int], pinned: int, /) -> None:
    """Let workers keep this many bytes on each GPU, and pin this many."""

def device_pools(engine: Engine, /) -> list[tuple[int, int, int]]:
    """For each GPU: the pool's limit, what it holds, and what is leased."""

def pinned_pool(engine: Engine, /) -> tuple[int, int]:
    """Its limit, and what is pinned."""

def visit_cuda_memory(
    engine: Engine,
    handle: str,
    device: int,
    byte_size: int,
    is_registered: bool,
    on_done: Callable[[str], None],
    /,
) -> None:
    """Has the copy worker open or close a client's memory. `on_done` gets the error, if any.

    `handle` is in hexadecimal. `on_done` runs inside the core, so it must not call the engine.
    """

class HttpEndpoint(_Native):
    """What the sessions of one port share. See csrc/frontend/http/session.h."""

    def __init__(
        self,
        *,
        max_body_bytes: int,
        is_encrypted: bool,
        serves_inference: bool,
        forwards_headers: bool,
        checks_origin: bool,
        secret_names: Sequence[bytes],
        restricts_inference: bool,
        phrases: dict[int, str],
    ) -> None: ...

class HttpSession(_Native):
    """See csrc/frontend/http/session.h. Before `open` and after `close`, it does nothing."""

    def __init__(self, engine: Engine, endpoint: HttpEndpoint, /) -> None: ...
    def open(
        self,
        connection: object,
        regions: SharedRegions | None,
        read_limit_s: float | None,
        idle_limit_s: float | None,
        /,
    ) -> None: ...
    def close(self) -> None: ...
    def get_buffer(self, size_hint: int, /) -> memoryview: ...
    def buffer_updated(self, count: int, /) -> None: ...
    def on_eof(self, cannot_wait: bool, /) -> bool: ...
    def respond(self, reply: object, has_more: bool, url: bytes, /) -> bool:
        """Whether the client is behind, so that a stream should wait."""
    def set_socket_full(self, is_full: bool, /) -> None: ...
    def resume(self) -> None: ...
    def drain(self) -> None: ...

class HttpInfer(_Native):
    """See csrc/frontend/http/infer_call.h. It takes over the request's reservation."""

    def __init__(self, engine: Engine, request: object, model: str, version: str, /) -> None: ...
    def start(self, on_reply: Callable[[int, bytes | memoryview, bytes, bytes], None], /) -> None:
        """`on_reply` gets the status, body and headers, and any coding that is still to be done."""
    def cancel(self) -> None: ...

def admit_http_body(engine: Engine, reservation: Reservation, url: bytes, size: int, /) -> None:
    """Makes the reservation cover a body, or raises Error."""

def http_status(code: Code, /) -> int: ...
def json_size_of(header: bytes | None, body_size: int, /) -> int | None:
    """Reads Inference-Header-Content-Length, or raises Error."""

def preferred_coding(accept_encoding: bytes, /) -> bytes: ...  # empty for none
def choose_model(seldon_model: bytes | str, name: str, /) -> str: ...

_GetHeaders = Callable[[], Sequence[tuple[bytes, bytes]]]  # asked only if the model reads headers

SMALLEST_POOLED_TENSOR: int  # in bytes

# A name, the datatype's number, a shape, row-major bytes, and parameters.
_LocalInput = tuple[str, int, tuple[int, ...], bytes | memoryview, dict[str, Value]]

class Inference(_Native):
    """One call, from its decoded request to its encoded reply. Any step may raise Error.

    With `is_off_loop`, a method may be called on another thread, and works without the GIL.
    """

    @staticmethod
    def from_generate(
        engine: Engine,
        model: str,
        version: str,
        body: bytes | bytearray | memoryview,
        is_off_loop: bool,
        /,
    ) -> Inference: ...
    @staticmethod
    def from_local(
        engine: Engine,
        model: str,
        version: str,
        request_id: str,
        parameters: dict[str, Value],
        inputs: list[_LocalInput],
        outputs: list[str],
        /,
    ) -> Inference:
        """Copies the inputs. Any thread may call it."""
    def take_over(self, reservation: Reservation, /) -> None: ...
    def has_blocked_others(self) -> bool: ...
    def join_trace(self, traceparent: bytes | str, tracestate: bytes | str, /) -> None: ...
    def forward_headers(self, headers: Sequence[tuple[str | bytes, str | bytes]], /) -> None:
        """Before the start: each name and value becomes a request parameter."""
    def start(
        self, on_done: Callable[[], None], timeout_us: int | None, headers: _GetHeaders, /
    ) -> None:
        """For one response, so it refuses a decoupled model."""
    def start_stream(
        self,
        on_responses: Callable[[], None],
        timeout_us: int | None,
        headers: _GetHeaders,
        /,
    ) -> None: ...
    def next_response(self) -> bool:
        """Makes a stream's next response, if one has come, the one that the methods below use."""
    @property
    def is_final(self) -> bool: ...
    @property
    def is_empty(self) -> bool: ...  # it says only that the call has ended
    def printed_bytes(self) -> int: ...  # of its outputs
    def generate_reply(self, is_off_loop: bool, /) -> bytes: ...
    def take_reply(self) -> Packet: ...  # the current response, as it is
    def pause(self) -> None: ...  # the model's sender blocks after a few more responses
    def resume(self) -> None: ...
    def cancel(self) -> None: ...  # keeps the current response, which a thread may be reading
    def close(self) -> None: ...  # cancels the call, or lets its outputs go

class Encoding(enum.Enum):
    JSON = ...
    PROTO = ...

# See csrc/codec/packet_codec.h. `pyruntime.graphs.codecs` picks the thread for these four.
def decode_request(
    like: Packet,
    message: bytes | bytearray,
    encoding: Encoding,
    json_size: int | None,
    is_off_loop: bool,
    /,
) -> Packet: ...
def decode_response(
    like: Packet,
    message: bytes | bytearray,
    encoding: Encoding,
    json_size: int | None,
    is_off_loop: bool,
    /,
) -> Packet: ...
def encode_request(
    packet: Packet, encoding: Encoding, model: str, version: str, is_off_loop: bool, /
) -> bytes: ...
def encode_binary_request(packet: Packet, is_off_loop: bool, /) -> tuple[bytes, int]:
    """A body that sends and asks for binary tensors, and the size of its JSON part."""

def encode_response(packet: Packet, encoding: Encoding, is_off_loop: bool, /) -> bytes: ...

class Outline(_Native):
    """See csrc/codec/kserve_v1.h, for this and the four functions after it."""

    @property
    def is_object(self) -> bool: ...
    @property
    def is_v2(self) -> bool: ...
    @property
    def members(self) -> dict[str, tuple[int, int]]: ...

def outline_json(body: bytes, is_off_loop: bool, /) -> Outline: ...
def decode_v1(
    like: Packet,
    body: bytes,
    key: str,
    specs: Sequence[TensorSpec],
    sole_name: str,
    is_off_loop: bool,
    /,
) -> Packet: ...
def encode_v1(packet: Packet, key: str, is_off_loop: bool, /) -> bytes: ...
def cast_v1(packet: Packet, specs: Sequence[TensorSpec], is_off_loop: bool, /) -> Packet: ...
def forward_headers(packet: Packet, headers: Sequence[tuple[bytes, bytes]], /) -> Packet:
    """Each name and value becomes a request parameter."""

MAX_GRPC_MESSAGE_BYTES: int

def grpc_status(code: Code, message: str, /) -> tuple[int, str]: ...

@type_check_only
class _Session(_Native):
    def read(self, stream: int, /) -> None: ...
    def write(self, stream: int, message: bytes, /) -> None: ...
    def end(self, stream: int, code: Code, message: str, /) -> None: ...
    def drain(self) -> None: ...
    def close(self) -> None: ...

class GrpcioSession(_Session):
    """See csrc/frontend/grpc/grpcio_session.h. `transport` is a GrpcTransport with `on_change`."""

    def __init__(self, engine: Engine, transport: object, quota: ConnectionQuota, /) -> None: ...
    def start(self, headers: Sequence[tuple[str, str]], /) -> None: ...
    def wants_message(self) -> bool: ...
    def receive(self, message: bytes | None, is_last: bool, /) -> None: ...
    def next_message(self) -> bytes | None: ...
    def on_written(self) -> None: ...
    def reply_headers(self) -> list[tuple[bytes, bytes]]: ...
    def status(self) -> tuple[int, str] | None: ...  # as from `grpc_status`, once it has ended

class GrpcSession(_Session):
    """See csrc/frontend/grpc/session.h. Absent from a build without libnghttp2."""

    def __init__(
        self,
        engine: Engine,
        transport: object,
        compresses: bool,
        is_encrypted: bool,
        keepalive: object,
        /,
    ) -> None: ...
    def read_buffer(self) -> memoryview: ...
    def receive(self, count: int, /) -> bool:
        """Whether `read_buffer` may now differ from the one that a new session gives."""
    def on_inflated(self, stream: int, message: bytes, /) -> None: ...
    def on_deflated(self, stream: int, message: bytes, /) -> None: ...
    def awaits_bulk_turn(self) -> bool: ...
    def resume_bulk(self) -> None: ...
    def pause_writing(self) -> None: ...
    def resume_writing(self) -> None: ...
