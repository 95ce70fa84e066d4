# What belongs to one instance of a model. Most workers run one, which all their threads act for. In
# a worker that runs several (worker/threads.py), each instance's thread has a state of its own.

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object)

cdef extern from *:
    """
    struct InstanceState {
      // Before the link, which refers to it.
      pyruntime::DeviceMemory devices;
      std::unique_ptr<pyruntime::ServerLink> link;  // once the model has loaded
      pyruntime::WorkerMemory* memory = nullptr;    // the link's
      bool writes_inputs = true;
      bool is_executing = false;  // what a model allocates at other times is not an output
      PyDataMem_Handler allocator{};
      PyObject* owner = nullptr;  // a thread's capsule of `allocator`, which frees all this
    };

    // Never freed, since arrays may last until exit.
    static InstanceState* const process_state = new InstanceState;
    static thread_local InstanceState* thread_state = nullptr;
    static bool has_thread_states = false;  // spares other workers the thread-local look-up

    static inline InstanceState* current_state() {
      return has_thread_states && thread_state != nullptr ? thread_state : process_state;
    }
    """
    cdef cppclass InstanceState:
        DeviceMemory devices
        unique_ptr[ServerLink] link
        WorkerMemory* memory
        cbool is_executing
        PyDataMem_Handler allocator
        PyObject* owner

    InstanceState* thread_state
    cbool has_thread_states
    InstanceState* current_state() nogil

    # The other files use these as if they were globals. Each is the calling thread's.
    DeviceMemory* devices "(&current_state()->devices)"
    ServerLink* link "current_state()->link.get()"
    WorkerMemory* memory "current_state()->memory"
    cbool writes_inputs "current_state()->writes_inputs"
    cbool is_executing "current_state()->is_executing"
