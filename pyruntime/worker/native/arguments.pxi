# Checks the arguments that a model passes to pb_utils, and raises the same exceptions as Triton.

from collections.abc import Mapping
from numbers import Integral


cdef whole_number(value, str name, least, most):
    if (type(value) is not int and not isinstance(value, Integral)) or not least <= value <= most:
        raise TypeError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


cdef uint32_t flag_bits(flags) except? 0:
    return whole_number(flags, "flags", 0, 0xFFFF_FFFF)


# A name that a model takes from a BYTES input is bytes.
cdef str text_of(name):
    if type(name) is str:
        return <str>name
    if not isinstance(name, (str, bytes)):
        raise TypeError(f"expected a name, as str or bytes, not {name!r}")
    return name.decode() if isinstance(name, bytes) else str(name)


cdef str tensor_name(name):
    cdef str text = text_of(name)
    if not text:
        raise TritonModelException("a tensor's name must not be empty")
    return text


cdef list list_of(items, str kind):
    if type(items) is not list and (items is None or isinstance(items, (str, bytes, dict))):
        raise TypeError(f"expected a list of {kind}, not {type(items).__name__}")
    return list(items)


cdef dict parameter_dict(parameters):
    if type(parameters) is not dict and not isinstance(parameters, Mapping):
        raise TritonModelException(f"parameters must be a dict, not {type(parameters).__name__}")
    return dict(parameters)
