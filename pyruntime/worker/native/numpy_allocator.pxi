# Makes NumPy allocate large arrays in the pool during `execute` (NEP 49), so that outputs can be
# sent without a copy.

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.string cimport strcpy

# Smaller arrays are mostly temporaries, which the heap serves faster.
cdef size_t SMALLEST_POOLED_ARRAY = 64 * 1024

cdef PyDataMemAllocator heap


# An array keeps the allocator that made it, whichever thread frees it. `ctx` is an InstanceState.
cdef void* pool_malloc(void* ctx, size_t size) noexcept nogil:
    cdef InstanceState* state = <InstanceState*>ctx
    cdef void* address = NULL
    if state.is_executing and size >= SMALLEST_POOLED_ARRAY:
        address = state.memory.allocate_array(size)
    return address if address != NULL else heap.malloc(heap.ctx, size)


cdef void* heap_calloc(void* ctx, size_t count, size_t size) noexcept nogil:
    return heap.calloc(heap.ctx, count, size)  # the heap's untouched zeros cost nothing


cdef void* pool_realloc(void* ctx, void* old, size_t size) noexcept nogil:
    cdef WorkerMemory* pool = (<InstanceState*>ctx).memory
    if not pool.owns(old):
        return heap.realloc(heap.ctx, old, size)
    cdef void* address = pool_malloc(ctx, size)
    if address != NULL:
        memcpy(address, old, min(size, pool.array_size(old)))
        pool.free_array(old)
    return address


cdef void pool_free(void* ctx, void* address, size_t size) noexcept nogil:
    cdef WorkerMemory* pool = (<InstanceState*>ctx).memory
    if pool.owns(address):
        pool.free_array(address)
    else:
        heap.free(heap.ctx, address, size)


cdef void before_fork() noexcept nogil:
    memory.before_fork()


cdef void after_fork_in_parent() noexcept nogil:
    memory.after_fork_in_parent()


cdef void after_fork_in_child() noexcept nogil:
    memory.after_fork_in_child()


cdef void free_state(capsule) noexcept:
    cdef PyDataMem_Handler* handler
    handler = <PyDataMem_Handler*>PyCapsule_GetPointer(capsule, "mem_handler")
    cdef InstanceState* state = <InstanceState*>handler.allocator.ctx
    del state


cdef install_pool_allocator(InstanceState* state):
    """For the calling thread. If the state is that thread's, it lasts as long as its arrays do."""
    global heap
    handler = PyDataMem_GetHandler()
    heap = (<PyDataMem_Handler*>PyCapsule_GetPointer(handler, "mem_handler")).allocator
    strcpy(state.allocator.name, "pyruntime_pool")
    state.allocator.version = 1
    state.allocator.allocator = PyDataMemAllocator(
        state, pool_malloc, heap_calloc, pool_realloc, pool_free
    )
    if state == thread_state:
        handler = PyCapsule_New(&state.allocator, "mem_handler", free_state)
        state.owner = <PyObject*>handler
    else:
        handler = PyCapsule_New(&state.allocator, "mem_handler", NULL)
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
    PyDataMem_SetHandler(handler)


@cython.final
@cython.internal
cdef class PoolInput:
    """The base of an input array that views the pool. It keeps that memory until it is freed."""

    cdef PoolBlock* block
    cdef InstanceState* state

    cdef void hold(self, PoolBlock* block) noexcept:
        self.block, self.state = block, current_state()
        Py_XINCREF(self.state.owner)

    def __dealloc__(self):
        if self.block != NULL:
            self.state.memory.release(self.block)
            Py_XDECREF(self.state.owner)


def count_copy(size_t byte_count):
    if memory != NULL:
        memory.count_copy(byte_count)
