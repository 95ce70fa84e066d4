# Allocates and copies GPU memory, and waits for the GPU. It wraps csrc/ipc/device_memory.h.

cdef enum:
    ANY_GPU = -2  # in place of a GPU's number or `on_host`: leave the tensor on its GPU
    MEMORY_GPU = 0  # TRITONSERVER_MEMORY_GPU

cuda_error_type = <PyObject*>TritonModelException

cdef int input_device = on_host
cdef frozenset state_outputs = frozenset()


def place_tensors(device, bint takes_device_inputs, states):
    global input_device, state_outputs
    if takes_device_inputs:
        input_device = ANY_GPU if device is None else device
    state_outputs = frozenset(states)


cdef int wait_for_gpus() except -1:
    """Waits without the GIL. `devices` also waits where it must, but would block other threads."""
    with nogil:
        synchronize_all()
    return 0


cdef synchronize_devices():
    if not devices.is_synchronized():
        wait_for_gpus()
        devices.synchronize()


def gpu_memory_sizes():
    return memory_sizes()


def synchronize(int device):
    open_gpu(device)
    wait_for_gpus()


def device_empty(int device, shape, dtype):
    cdef DeviceArray array = new_array(device, 0, shape, dtype)
    if is_executing:
        array._buffer = devices.allocate(device, array._bytes.size)
    if array._buffer.get() == NULL:
        array._buffer = allocate_private(device, array._bytes.size)
    array._bytes.address = array._buffer.get().address()
    return array


def pool_bytes(int device, size_t size):
    if not is_executing or not has_link():
        return None
    cdef shared_ptr[Buffer] buffer = devices.allocate(device, size)
    return None if buffer.get() == NULL else array_in(buffer, device, (size,), np.uint8)


def open_cuda_region(int device, bytes handle not None):
    cdef shared_ptr[Buffer] buffer = open_ipc(device, handle)
    return array_in(buffer, device, (buffer.get().size(),), np.uint8)


def to_host(DeviceArray array not None):
    cdef cnp.ndarray copy = np.empty(array.shape, array.dtype)
    wait_for_gpus()
    devices.download(array._bytes, cnp.PyArray_DATA(copy))
    return copy


def to_device(array, int device):
    if type(array) is DeviceArray and (<DeviceArray>array)._bytes.device == device:
        return array
    copy = device_empty(device, array.shape, array.dtype.newbyteorder("="))
    gather([array], copy)
    return copy


def gather(parts, DeviceArray into not None):
    cdef list arrays = [part if type(part) is DeviceArray else plain_array(part) for part in parts]
    cdef vector[DeviceBytes] sources
    cdef size_t total = 0
    for array in arrays:
        if type(array) is DeviceArray:
            sources.push_back((<DeviceArray>array)._bytes)
        elif array.dtype.hasobject:
            raise TritonModelException("a BYTES tensor cannot be on a GPU")
        else:
            address = <uint64_t>cnp.PyArray_DATA(array)
            sources.push_back(DeviceBytes(on_host, address, cnp.PyArray_NBYTES(array)))
        total += sources.back().size
    if total > into._bytes.size:
        raise ValueError(f"{total} bytes do not fit in {into!r}")
    wait_for_gpus()
    devices.gather(sources, into._bytes.device, into._bytes.address)
