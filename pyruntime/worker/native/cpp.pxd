# Declares for Cython the C++ that a worker uses. The headers document it.
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp cimport bool as cbool
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.utility cimport pair
from libcpp.vector cimport vector

cdef extern from *:
    """
    static PyObject* cuda_error_type = nullptr;
    static void raise_cuda_error() {
      try {
        throw;
      } catch (const std::exception& error) {
        PyErr_SetString(cuda_error_type, error.what());
      }
    }
    """
    PyObject* cuda_error_type
    void raise_cuda_error()

cdef extern from "ipc/server_link.h" namespace "pyruntime" nogil:
    const int on_host
    const size_t max_rank
    const size_t smallest_pooled_tensor

    cdef enum class Code(uint8_t):
        ok
        unknown
        internal
        not_found
        invalid_argument
        unavailable
        unsupported
        already_exists
        cancelled

    cdef enum class DataType(uint8_t):
        bytes
        bf16

    cdef cppclass Status:
        Code code
        string message
        cbool is_bad_output

    cdef cppclass BufferRef:
        void* data()
        size_t size()
        int device()
        cbool is_on_device()

    cdef cppclass Value:
        Value()
        Value(cbool)
        Value(int64_t)
        Value(uint64_t)
        Value(double)
        Value(string)

    cdef cppclass SequenceId:
        SequenceId()
        SequenceId(uint64_t)
        SequenceId(string)

    cdef cppclass Parameter:
        string name
        Value value

    cdef cppclass NativeTensor "pyruntime::Tensor":
        string name
        DataType type
        vector[int64_t] shape
        BufferRef data
        vector[Parameter] parameters

    cdef cppclass Context:
        string id
        vector[Parameter] parameters
        uint64_t timeout_us
        SequenceId sequence_id
        cbool sequence_start
        cbool sequence_end
        vector[pair[string, string]] headers

    cdef cppclass Request:
        shared_ptr[const Context] context
        vector[NativeTensor] inputs
        vector[string] outputs
        uint64_t parent
        cbool blocks_worker
        cbool takes_device_outputs

    cdef cppclass Response:
        Status status
        vector[NativeTensor] outputs
        vector[Parameter] parameters
        cbool is_final
        cbool is_empty

    cdef cppclass BatchItem:
        uint64_t call
        string trace_context
        Request request
        Response response
        cbool has_response
        cbool is_rescheduled

    cbool is_filler(uint64_t)

    cdef cppclass ModelCall:
        string model
        int64_t version
        cbool takes_stream
        Request request
        vector[cbool] may_lend

    cdef cppclass PoolBlock "pyruntime::WorkerMemory::PoolBlock"

    cdef cppclass WorkerMemory:
        void* allocate_array(size_t)
        cbool owns(const void*)
        size_t array_size(void*)
        void free_array(void*)
        PoolBlock* expose(const BufferRef&, cbool)
        void* exposed_address(const PoolBlock*)
        void release(PoolBlock*)
        BufferRef capture(const void*, size_t, size_t) except +
        void count_copy(size_t)
        void before_fork()
        void after_fork_in_parent()
        void after_fork_in_child()
        cbool is_in_child()

    cdef cppclass Buffer "pyruntime::cuda::Buffer":
        uint64_t address()
        size_t size()

    cdef struct DeviceBytes:
        int device
        uint64_t address
        size_t size

    cdef cppclass DeviceMemory:
        shared_ptr[Buffer] allocate(int, size_t) except +raise_cuda_error
        shared_ptr[Buffer] expose(const BufferRef&, int) except +raise_cuda_error
        DeviceBytes bytes_of(const BufferRef&) except +raise_cuda_error
        void download(const DeviceBytes&, void*) except +raise_cuda_error
        void gather(const vector[DeviceBytes]&, int, uint64_t) except +raise_cuda_error
        BufferRef capture(const DeviceBytes&, size_t) except +raise_cuda_error
        BufferRef capture_on_host(const DeviceBytes&) except +raise_cuda_error
        cbool has_pool(int)
        cbool is_synchronized()
        void synchronize() except +raise_cuda_error

    cdef cppclass SleepPlan "pyruntime::ServerLink::SleepPlan":
        pass

    cdef cppclass CoreReport:
        cbool is_contended
        uint32_t share_of(uint32_t)

    cdef cppclass ServerLink:
        ServerLink(const vector[int]&, cbool, DeviceMemory&) except +
        WorkerMemory& memory()
        cbool is_decoupled()
        CoreReport core_report()
        cbool would_block_batch()
        void pump() except +
        cbool is_flushed()
        SleepPlan prepare_sleep() except +
        void sleep(const SleepPlan&)
        void end_sleep(const SleepPlan&)
        cbool claim_batch() except +
        cbool must_stop()
        vector[BatchItem]& batch()
        void begin_compute()
        void end_compute()
        void finish_batch() except +
        void close_call(uint64_t)
        cbool is_cancelled(uint64_t)
        cbool has_credit(uint64_t)
        void send(uint64_t, const Response&) except +
        uint64_t call_model(const ModelCall&) except +
        cbool has_response_to(uint64_t)
        void watch_call(uint64_t) except +
        cbool has_ready_calls()
        vector[uint64_t] take_ready_calls()
        Response take_response_to(uint64_t)
        void cancel_model_call(uint64_t) except +
        void forget_model_call(uint64_t)

cdef extern from "cuda/memory.h" namespace "pyruntime::cuda" nogil:
    cdef cppclass GpuScope "pyruntime::cuda::Gpu::Scope":
        GpuScope(int) except +raise_cuda_error

    vector[size_t] memory_sizes() except +raise_cuda_error
    int device_of(uint64_t) except +raise_cuda_error
    void exit_if_faulted()
    void open_gpu "pyruntime::cuda::Gpu::at"(int) except +raise_cuda_error
    void synchronize_all "pyruntime::cuda::Gpu::synchronize_all"() except +raise_cuda_error
    shared_ptr[Buffer] allocate_private(int, size_t) except +raise_cuda_error
    shared_ptr[Buffer] open_ipc(int, string) except +raise_cuda_error

cdef extern from "<variant>" namespace "std" nogil:
    const T* get_if[T](const Value*)
    const T* sequence_if "std::get_if"[T](const SequenceId*)
