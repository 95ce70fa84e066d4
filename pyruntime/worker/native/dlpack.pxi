# Imports and exports tensors by DLPack. NumPy does the exporting, apart from marking BF16. We
# import by ourselves, because NumPy has no BF16 and makes imported arrays read-only.

from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_IsValid, PyCapsule_SetName

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3

cdef enum:
    DL_INT = 0
    DL_UINT = 1
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_BOOL = 6

# The layout of DLPack's unversioned DLManagedTensor, with its nested structs spelt out.
cdef struct ManagedTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; null if contiguous
    uint64_t byte_offset
    void* manager
    void (*deleter)(ManagedTensor*) noexcept

cdef dict DL_KINDS = {DL_INT: "i", DL_UINT: "u", DL_FLOAT: "f", DL_BFLOAT: "u", DL_BOOL: "b"}


cdef capsule_of(source):
    if not hasattr(source, "__dlpack__"):
        raise TritonModelException(
            f"expected a DLPack capsule or an object with __dlpack__, not {type(source).__name__}"
        )
    try:
        return source.__dlpack__()
    except BufferError:
        if not is_on_gpu(source):
            raise
    # PyTorch exports only from the current device.
    cdef GpuScope* scope = new GpuScope(<int>source.__dlpack_device__()[1])
    try:
        return source.__dlpack__()
    finally:
        del scope


@cython.final
@cython.internal
cdef class ImportedTensor:
    """Takes ownership of a DLPack capsule's tensor, and is the base of the array that views it."""

    cdef ManagedTensor* managed

    def __cinit__(self, source):
        capsule = source if PyCapsule_CheckExact(source) else capsule_of(source)
        if not PyCapsule_IsValid(capsule, "dltensor"):
            raise TritonModelException("this is not a DLPack capsule, or it has been used already")
        self.managed = <ManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")

    def __dealloc__(self):
        if self.managed != NULL and self.managed.deleter != NULL:
            self.managed.deleter(self.managed)

    cdef to_array(self):
        """A NumPy array, or a DeviceArray."""
        cdef ManagedTensor* it = self.managed
        if it.device_type not in (DL_CPU, DL_CUDA, DL_CUDA_HOST):
            raise TritonModelException(
                f"DLPack device type {it.device_type} is not supported: "
                "move the tensor to the CPU or to a CUDA device's own memory"
            )
        if it.code not in DL_KINDS or it.lanes != 1 or it.bits % 8:
            raise TritonModelException(f"DLPack type {it.code} of {it.bits} bits is not supported")
        cdef cnp.dtype dtype = np.dtype(f"{DL_KINDS[it.code]}{it.bits // 8}")
        cdef vector[cnp.npy_intp] strides
        if it.strides != NULL:
            for axis in range(it.ndim):
                strides.push_back(it.strides[axis] * (it.bits // 8))
        if it.device_type == DL_CUDA:
            shape = tuple([it.shape[axis] for axis in range(it.ndim)])
            require_row_major(shape, strides, dtype.itemsize)
            return device_view(self, it.device_id, <size_t>it.data + it.byte_offset, shape, dtype)
        cdef cnp.ndarray array = cnp.PyArray_New(
            cnp.ndarray, it.ndim, <cnp.npy_intp*>it.shape, dtype.type_num,
            strides.data() if strides.size() else NULL, it.data + it.byte_offset, 0,
            cnp.NPY_ARRAY_WRITEABLE, None,
        )
        cnp.set_array_base(array, self)
        return array


cdef export_array(cnp.ndarray array, bint is_bf16):
    # An unversioned capsule cannot say that it is read-only.
    capsule = (array if array.flags.writeable else array.copy()).__dlpack__()
    if is_bf16:
        (<ManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")).code = DL_BFLOAT
    return capsule
