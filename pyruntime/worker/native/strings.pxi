# Converts BYTES tensors between NumPy object arrays and the protocol's length-prefixed form.

from cpython.bytes cimport PyBytes_FromStringAndSize


cpdef bytes serialize_strings(cnp.ndarray array):
    cdef string out
    cdef bytes element
    cdef uint32_t length
    for item in array.ravel().tolist():
        element = bytes(item) if isinstance(item, (bytes, bytearray)) else str(item).encode()
        length = <object>len(element)  # raises if it does not fit
        out.append(<char*>&length, sizeof(length)).append(<char*>element, length)
    return out


cdef cnp.ndarray strings_at(const char* data, size_t size):
    cdef list elements = []
    cdef size_t position = 0
    cdef uint32_t length = 0
    while position < size:
        if size - position >= sizeof(length):
            memcpy(&length, data + position, sizeof(length))
        position += sizeof(length)
        if position + length > size:
            raise TritonModelException(f"BYTES element {len(elements)} is cut short")
        elements.append(PyBytes_FromStringAndSize(data + position, length))
        position += length
    return np.array(elements, dtype=object)


def deserialize_strings(bytes data not None):
    return strings_at(data, len(data))
