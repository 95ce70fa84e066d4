# The C++ that a worker uses.
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp cimport bool as cbool
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

cdef extern from "channel/server_link.h" namespace "pyruntime" nogil:
    const size_t max_rank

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

    size_t element_size(DataType)

    cdef cppclass Status:
        Code code
        string message

    cdef cppclass Lease:
        void* data()
        size_t size()

    cdef cppclass Value:
        Value()
        Value(cbool)
        Value(int64_t)
        Value(uint64_t)
        Value(double)
        Value(string)

    cdef cppclass SequenceId:
        pass

    cdef cppclass Parameter:
        string name
        Value value

    cdef cppclass NativeTensor "pyruntime::Tensor":
        string name
        DataType type
        vector[int64_t] shape
        Lease data

    cdef cppclass Context:
        string id
        vector[Parameter] parameters
        uint64_t timeout_us
        SequenceId sequence_id
        cbool sequence_start
        cbool sequence_end

    cdef cppclass Request:
        shared_ptr[const Context] context
        vector[NativeTensor] inputs
        vector[string] outputs

    cdef cppclass Response:
        Status status
        vector[NativeTensor] outputs
        vector[Parameter] parameters

    cdef cppclass Holding "pyruntime::WorkerMemory::Holding"

    cdef cppclass WorkerMemory:
        void* allocate_array(size_t)
        cbool owns(const void*)
        size_t array_size(void*)
        void free_array(void*)
        Holding* show(const Lease&)
        void release(Holding*)
        Lease capture(const void*, size_t, size_t) except +
        void count_copy(size_t)
        void before_fork()
        void after_fork_in_parent()
        void after_fork_in_child()
        cbool is_in_child()

    cdef enum class Event "pyruntime::ServerLink::Event"(uint8_t):
        none
        job
        stop

    cdef cppclass ServerLink:
        ServerLink(const vector[int]&, cbool) except +
        WorkerMemory& memory()
        Event poll() except +
        void sleep() except +
        vector[Request]& requests()
        vector[Response]& responses()
        void begin_compute()
        void end_compute()
        void finish_job() except +

cdef extern from "<variant>" namespace "std" nogil:
    const T* get_if[T](const Value*)
    const T* sequence_if "std::get_if"[T](const SequenceId*)
