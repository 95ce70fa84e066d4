# Makes NumPy allocate large arrays in the pool during `execute` (NEP 49), so that outputs can be
# sent without a copy.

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

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.string cimport strcpy

# Smaller arrays are mostly temporaries, which the heap serves faster.
cdef size_t SMALLEST_POOLED_ARRAY = 64 * 1024

cdef WorkerMemory* memory = NULL  # never freed, since arrays may last until exit
cdef bint writes_inputs = True
cdef bint is_executing = False  # what a model allocates at other times is not an output
cdef PyDataMemAllocator heap
cdef PyDataMem_Handler pool_handler


cdef void* pool_malloc(void* ctx, size_t size) noexcept nogil:
    cdef void* address = NULL
    if is_executing and size >= SMALLEST_POOLED_ARRAY:
        address = memory.allocate_array(size)
    return address if address != NULL else heap.malloc(ctx, size)


cdef void* pool_realloc(void* ctx, void* old, size_t size) noexcept nogil:
    if not memory.owns(old):
        return heap.realloc(ctx, old, size)
    cdef void* address = pool_malloc(ctx, size)
    if address != NULL:
        memcpy(address, old, min(size, memory.array_size(old)))
        memory.free_array(old)
    return address


cdef void pool_free(void* ctx, void* address, size_t size) noexcept nogil:
    if memory.owns(address):
        memory.free_array(address)
    else:
        heap.free(ctx, address, size)


cdef void before_fork() noexcept nogil:
    memory.before_fork()


cdef void after_fork_in_parent() noexcept nogil:
    memory.after_fork_in_parent()


cdef void after_fork_in_child() noexcept nogil:
    memory.after_fork_in_child()


cdef install_pool_allocator(WorkerMemory* own):
    global memory, heap
    memory = own
    handler = PyDataMem_GetHandler()
    heap = (<PyDataMem_Handler*>PyCapsule_GetPointer(handler, "mem_handler")).allocator
    strcpy(pool_handler.name, "pyruntime_pool")
    pool_handler.version = 1
    pool_handler.allocator = heap  # calloc stays: the heap's untouched zeros cost nothing
    pool_handler.allocator.malloc = pool_malloc
    pool_handler.allocator.realloc = pool_realloc
    pool_handler.allocator.free = pool_free
    PyDataMem_SetHandler(PyCapsule_New(&pool_handler, "mem_handler", NULL))
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)


@cython.final
@cython.internal
cdef class PoolInput:
    """The base of an input array that views the pool. It keeps that memory until it is freed."""

    cdef PoolBlock* block

    def __dealloc__(self):
        if self.block != NULL:
            memory.release(self.block)


def count_copy(size_t byte_count):
    if memory != NULL:
        memory.count_copy(byte_count)
