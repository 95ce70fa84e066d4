# DeviceArray, an array on a GPU, and its conversion to and from other frameworks' arrays.

from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdlib cimport calloc, free

import math
import operator


@cython.final
cdef class DeviceArray:
    cdef DeviceBytes _bytes
    cdef readonly tuple shape
    cdef readonly cnp.dtype dtype
    # One of these two keeps the memory.
    cdef shared_ptr[Buffer] _buffer
    cdef object _owner

    def __init__(self):
        raise TypeError("a DeviceArray comes from device_empty, device_array or to_device")

    @property
    def device(self):
        return self._bytes.device

    @property
    def address(self):
        return self._bytes.address

    @property
    def nbytes(self):
        return self._bytes.size

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, slice rows not None):
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise IndexError(f"a slice of a DeviceArray has no step, not {step}")
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return self.part(offset, (max(stop - start, 0), *self.shape[1:]), self.dtype)

    def view(self, shape, dtype=None):
        return self.part(0, shape, self.dtype if dtype is None else dtype)

    cdef DeviceArray part(self, size_t offset, shape, dtype):
        cdef DeviceArray part = new_array(self.device, self._bytes.address + offset, shape, dtype)
        if part._bytes.size > self._bytes.size - offset:
            raise ValueError(f"{part!r} does not fit in {self!r}")
        part._buffer = self._buffer
        part._owner = self._owner
        return part

    def copy(self):
        twin = device_empty(self.device, self.shape, self.dtype)
        gather([self], twin)
        return twin

    cdef bint was_bf16(self) noexcept:
        """Whether it was imported from a BF16 tensor, although its dtype here is uint16."""
        owner = self._owner
        return type(owner) is ImportedTensor and (<ImportedTensor>owner).managed.code == DL_BFLOAT

    cdef prepare_for_reader(self):
        # Our own copies have finished, but another framework's work on its array may have not.
        if self._buffer.get() == NULL:
            wait_for_gpus()

    @property
    def __cuda_array_interface__(self):
        self.prepare_for_reader()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._bytes.address if self._bytes.size else 0, False),
            "strides": None,
            "stream": None,
        }

    def __dlpack__(self, stream=None, *, max_version=None, dl_device=None, copy=None):
        return self.export(False, dl_device, copy)

    def __dlpack_device__(self):
        return (DL_CUDA, self._bytes.device)

    cdef export(self, bint is_bf16, dl_device, bint copies):
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor is on GPU {self.device}, not on device {dl_device}")
        if copies:
            return (<DeviceArray>self.copy()).export(is_bf16, None, False)
        self.prepare_for_reader()
        cdef uint8_t code = DL_BFLOAT if is_bf16 else DL_CODES[chr(self.dtype.kind)]
        cdef int rank = len(self.shape)
        # The shape and the strides follow the struct.
        cdef ManagedTensor* it = <ManagedTensor*>calloc(1, sizeof(ManagedTensor) + 16 * rank)
        if it == NULL:
            raise MemoryError
        it.data = <char*>self._bytes.address
        it.device_type = DL_CUDA
        it.device_id = self._bytes.device
        it.ndim = rank
        it.code = code
        it.bits = 8 * self.dtype.itemsize
        it.lanes = 1
        it.shape = <int64_t*>(it + 1)
        it.strides = it.shape + rank
        cdef int64_t stride = 1
        for axis in reversed(range(rank)):
            it.shape[axis] = self.shape[axis]
            it.strides[axis] = stride
            stride *= it.shape[axis]
        Py_INCREF(self)
        it.manager = <void*>self
        it.deleter = release_export
        return PyCapsule_New(it, "dltensor", release_unused_export)

    def __repr__(self):
        return f"DeviceArray({self.dtype} {list(self.shape)} on GPU {self.device})"


cdef dict DL_CODES = {"i": DL_INT, "u": DL_UINT, "f": DL_FLOAT, "b": DL_BOOL}

cdef extern from "Python.h":
    int Py_IsInitialized() nogil


cdef void drop_reference(void* reference) noexcept with gil:
    Py_XDECREF(<PyObject*>reference)


# A framework may call this from any thread, and even once Python has ended.
cdef void release_export(ManagedTensor* it) noexcept nogil:
    if Py_IsInitialized():
        drop_reference(it.manager)
    free(it)


cdef void release_unused_export(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        release_export(<ManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))


cdef DeviceArray new_array(int device, uint64_t address, shape, dtype):
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    array.shape = tuple([operator.index(size) for size in shape])
    array.dtype = np.dtype(dtype)
    if chr(array.dtype.kind) not in DL_CODES or not array.dtype.isnative:
        raise TritonModelException(f"a tensor on a GPU cannot be of type {array.dtype}")
    if device < 0 or min(array.shape, default=0) < 0:
        raise ValueError(f"there can be no array of shape {list(array.shape)} on GPU {device}")
    array._bytes = DeviceBytes(device, address, math.prod(array.shape) * array.dtype.itemsize)
    return array


cdef DeviceArray array_in(shared_ptr[Buffer] buffer, int device, shape, dtype):
    cdef DeviceArray array = new_array(device, buffer.get().address(), shape, dtype)
    array._buffer = buffer
    return array


def device_view(owner, int device, uint64_t address, shape, dtype):
    cdef DeviceArray array = new_array(device, address, shape, dtype)
    array._owner = owner
    open_gpu(device)  # so that its work is waited for
    return array


cdef require_row_major(shape, strides, step):
    """`strides` are in bytes, or there are none."""
    if not strides or 0 in shape:
        return
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size != 1 and stride != step:
            raise TritonModelException(
                "DLPack tensor is not contiguous. A tensor on a GPU must be in C order: "
                "use cupy.ascontiguousarray() or torch.Tensor.contiguous()"
            )
        step *= size


cdef bint is_on_gpu(source) except -1:
    if type(source) is DeviceArray:
        return True
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()[0] == DL_CUDA
    return hasattr(source, "__cuda_array_interface__")


def device_array(source):
    if type(source) is DeviceArray:
        return source
    if PyCapsule_CheckExact(source) or hasattr(source, "__dlpack__"):
        array = ImportedTensor(source).to_array()
        if type(array) is not DeviceArray:
            raise TritonModelException(f"this {type(source).__name__} is not on a GPU")
        return array
    # The interface's stream can be ignored, because we wait for all of the GPU's streams.
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TritonModelException("a tensor cannot have a mask")
    shape, dtype, address = interface["shape"], np.dtype(interface["typestr"]), interface["data"][0]
    require_row_major(shape, interface.get("strides"), dtype.itemsize)
    return device_view(source, device_of(address) if address else 0, address, shape, dtype)
