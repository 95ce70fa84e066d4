# pb_utils.Tensor, and its conversion to and from the C++ Tensor.

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject*)

# By DataType's number. BF16 is carried as its bits.
cdef int[15] NUMPY_TYPES = [
    cnp.NPY_NOTYPE, cnp.NPY_BOOL, cnp.NPY_UINT8, cnp.NPY_UINT16, cnp.NPY_UINT32, cnp.NPY_UINT64,
    cnp.NPY_INT8, cnp.NPY_INT16, cnp.NPY_INT32, cnp.NPY_INT64, cnp.NPY_FLOAT16, cnp.NPY_FLOAT32,
    cnp.NPY_FLOAT64, cnp.NPY_OBJECT, cnp.NPY_UINT16,
]


cdef int datatype_of(cnp.dtype dtype) except -1:
    cdef int kind = dtype.type_num
    if kind == cnp.NPY_LONGLONG:
        kind = cnp.NPY_INT64
    elif kind == cnp.NPY_ULONGLONG:
        kind = cnp.NPY_UINT64
    elif kind == cnp.NPY_STRING or kind == cnp.NPY_UNICODE:
        kind = cnp.NPY_OBJECT
    cdef int number
    for number in range(1, <int>DataType.bf16):
        if NUMPY_TYPES[number] == kind:
            return number
    if dtype.name == "bfloat16":  # from ml_dtypes
        return <int>DataType.bf16
    raise TritonModelException(f"NumPy's {dtype} is not a datatype that a tensor can have")


cdef cnp.ndarray plain_array(source):
    """`source` itself if it is row-major in the machine's byte order, or else such a copy."""
    cdef cnp.ndarray array = source if cnp.PyArray_CheckExact(source) else np.asarray(source)
    if cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISNOTSWAPPED(array):
        return array
    count_copy(cnp.PyArray_NBYTES(array))
    return array.astype(array.dtype.newbyteorder("="), order="C")


@cython.freelist(16)
cdef class Tensor:
    cdef str _name
    cdef DataType _type
    cdef cnp.ndarray _array
    cdef DeviceArray _on_device  # in place of `_array`
    cdef bytes _strings  # a BYTES output's elements, as they were when it was made
    cdef vector[Parameter] _parameters
    cdef bint _is_lent  # another model may be reading `_array`, which only we refer to

    cdef cnp.ndarray writable_array(self):
        """The array for the model. If another model is reading it, this takes a copy first."""
        if self._on_device is not None:
            return to_host(self._on_device)
        if self._is_lent:
            count_copy(cnp.PyArray_NBYTES(self._array))
            self._array = self._array.copy()
            self._is_lent = False
        return self._array

    cdef bint is_sole_owner(self) noexcept:
        """Whether the model has no way to the array's bytes but through this tensor."""
        if self._on_device is not None or Py_REFCNT(<PyObject*>self._array) != 1:
            return False
        cdef PyObject* base = cnp.PyArray_BASE(self._array)
        return base == NULL or (Py_REFCNT(base) == 1 and type(<object>base) is PoolInput)

    cdef contents(self):
        return self._array if self._on_device is None else self._on_device

    def __init__(self, name, array, parameters=None):
        if array is None:
            raise TypeError(f"tensor {name!r} needs a NumPy array, not NoneType")
        self._name = tensor_name(name)
        if parameters is not None:
            put_parameters(parameter_dict(parameters), self._parameters)
        if not cnp.PyArray_Check(array) and is_on_gpu(array):
            self._on_device = device_array(array)
            self._type = <DataType>datatype_of(self._on_device.dtype)
            if self._on_device is not array and self._on_device.was_bf16():
                self._type = DataType.bf16
            return
        self._array = plain_array(array)
        self._type = <DataType>datatype_of(self._array.descr)
        if self._type == DataType.bytes:
            if not isinstance(array, (cnp.ndarray, bytes, str, list, tuple)):
                raise TypeError(f"tensor {name!r} needs a NumPy array, not {type(array).__name__}")
            self._strings = serialize_strings(self._array)
        elif self._type == DataType.bf16:
            self._array = self._array.view(np.uint16)

    @staticmethod
    def from_dlpack(name, source):
        name = tensor_name(name)  # before the capsule is used up
        cdef ImportedTensor imported = ImportedTensor(source)
        make = bf16_tensor if imported.managed.code == DL_BFLOAT else Tensor
        return make(name, imported.to_array())

    def name(self):
        return self._name

    def triton_dtype(self):
        return <int>self._type

    def shape(self):
        return list(self.contents().shape)

    def parameters(self):
        return take_parameters(self._parameters)

    def is_cpu(self):
        return self._on_device is None

    def as_numpy(self):
        if self._type == DataType.bf16:
            raise TritonModelException(
                f"tensor {self._name!r} is BF16, which NumPy lacks: use to_dlpack()"
            )
        return self.writable_array()

    def to_dlpack(self):
        if self._type == DataType.bytes:
            raise TritonModelException(
                f"tensor {self._name!r} is BYTES, which DLPack lacks: use as_numpy()"
            )
        if self._on_device is not None:
            return self._on_device.export(self._type == DataType.bf16, None, False)
        return export_array(self.writable_array(), self._type == DataType.bf16)

    def __dlpack__(self, stream=None, *, max_version=None, dl_device=None, copy=None):
        if self._on_device is not None:
            return self._on_device.export(self._type == DataType.bf16, dl_device, copy)
        if dl_device is not None and tuple(dl_device) != (DL_CPU, 0):
            raise BufferError(f"tensor {self._name!r} is on the CPU, not on device {dl_device}")
        if max_version is None or self._type == DataType.bytes or self._type == DataType.bf16:
            if not copy:
                return self.to_dlpack()
            if self._type != DataType.bytes:
                return export_array(self._array.copy(), self._type == DataType.bf16)
        # NumPy 1 raises TypeError for these, which tells the consumer to ask again without them.
        return self.writable_array().__dlpack__(max_version=max_version, copy=copy)

    def __dlpack_device__(self):
        return (DL_CPU, 0) if self._on_device is None else self._on_device.__dlpack_device__()

    @property
    def __cuda_array_interface__(self):
        if self._on_device is None or self._type == DataType.bf16:
            raise AttributeError(f"tensor {self._name!r} is on the CPU, or is BF16: use DLPack")
        return self._on_device.__cuda_array_interface__

    def __reduce__(self):
        make = bf16_tensor if self._type == DataType.bf16 else Tensor
        return make, (self._name, self.writable_array(), self.parameters())

    def __repr__(self):
        return f"Tensor({self._name!r}, {self.contents()!r})"


def bf16_tensor(name, bits, parameters=None):
    cdef Tensor tensor = Tensor(name, bits, parameters)
    if tensor.contents().dtype != np.uint16:
        raise TypeError(f"BF16 tensor {name!r} needs its bits as uint16, not {bits.dtype}")
    tensor._type = DataType.bf16
    return tensor


def array_of(Tensor tensor not None):
    return tensor.writable_array()


def device_array_of(Tensor tensor not None):
    return tensor._on_device


cdef Tensor take_tensor(NativeTensor& native, bint is_batch_input, int device):
    """If the tensor is on a GPU, `device` says where the model gets it."""
    cdef Tensor tensor = Tensor.__new__(Tensor)
    tensor._name = native.name.decode()
    tensor._type = native.type
    tensor._parameters.swap(native.parameters)
    cdef int kind = NUMPY_TYPES[<int>native.type]
    cdef cnp.npy_intp* shape = <cnp.npy_intp*>native.shape.data()
    cdef PoolInput base
    cdef PoolBlock* block = NULL
    if native.data.is_on_device():
        take_from_device(tensor, native, cnp.PyArray_DescrFromType(kind), device)
        return tensor
    if native.type != DataType.bytes:
        block = memory.expose(native.data, is_batch_input)
    if block != NULL:
        base = PoolInput.__new__(PoolInput)
        base.hold(block)
        tensor._array = cnp.PyArray_New(
            cnp.ndarray, native.shape.size(), shape, kind, NULL, memory.exposed_address(block), 0,
            cnp.NPY_ARRAY_CARRAY if writes_inputs else cnp.NPY_ARRAY_CARRAY_RO, None,
        )
        cnp.set_array_base(tensor._array, base)
        return tensor

    memory.count_copy(native.data.size())
    if native.type == DataType.bytes:
        elements = strings_at(<char*>native.data.data(), native.data.size())
        tensor._array = elements.reshape(native.shape)
    else:
        tensor._array = cnp.PyArray_SimpleNew(native.shape.size(), shape, kind)
        if native.data.size():
            memcpy(cnp.PyArray_DATA(tensor._array), native.data.data(), native.data.size())
    return tensor


cdef take_from_device(Tensor tensor, NativeTensor& native, cnp.dtype dtype, int device):
    shape = tuple(native.shape)
    if device == on_host:
        tensor._array = np.empty(shape, dtype)
        devices.download(devices.bytes_of(native.data), cnp.PyArray_DATA(tensor._array))
    else:
        device = native.data.device() if device == ANY_GPU else device
        tensor._on_device = array_in(devices.expose(native.data, device), device, shape, dtype)


cdef put_from_device(Tensor tensor, NativeTensor& native, bint may_stay):
    """`synchronize_devices` must follow, before the tensor is dropped."""
    cdef DeviceArray array = tensor._on_device
    if <size_t>len(array.shape) > max_rank:
        raise TritonModelException(f"output {tensor._name!r} has over {max_rank} dimensions")
    native.shape = array.shape
    native.type = tensor._type
    native.parameters = tensor._parameters
    wait_for_gpus()
    if may_stay or tensor._name in state_outputs:
        native.data = devices.capture(array._bytes, array.dtype.itemsize)
    else:
        native.data = devices.capture_on_host(array._bytes)


cdef put_tensor(Tensor tensor, NativeTensor& native, bint may_stay_on_device):
    if tensor._on_device is not None:
        return put_from_device(tensor, native, may_stay_on_device)
    # The model has had the array since the tensor was made, and may have changed its layout.
    cdef cnp.ndarray array = plain_array(tensor._array)
    cdef size_t rank = cnp.PyArray_NDIM(array)
    if rank > max_rank:
        raise TritonModelException(f"output {tensor._name!r} has over {max_rank} dimensions")
    native.shape.assign(cnp.PyArray_DIMS(array), cnp.PyArray_DIMS(array) + rank)
    native.parameters = tensor._parameters
    cdef bytes strings
    if tensor._type == DataType.bytes:
        strings = serialize_strings(array) if tensor._strings is None else tensor._strings
        native.type = DataType.bytes
        native.data = memory.capture(<char*>strings, len(strings), 1)
    else:
        is_bf16 = tensor._type == DataType.bf16
        native.type = DataType.bf16 if is_bf16 else <DataType>datatype_of(array.descr)
        native.data = memory.capture(
            cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array), cnp.PyArray_ITEMSIZE(array)
        )
