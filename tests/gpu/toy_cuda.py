"""A minimal GPU framework, on the driver's API. It runs on the fake driver and on a real one.

Like a real framework it only queues its work, on a stream of its own, and never waits.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

_PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry add(.param .u64 to, .param .u64 from, .param .f32 amount, .param .u32 count) {
  .reg .pred %past; .reg .u32 %i, %a, %b; .reg .u64 %at, %p; .reg .f32 %x, %y;
  mov.u32 %i, %tid.x; mov.u32 %a, %ctaid.x; mov.u32 %b, %ntid.x; mad.lo.u32 %i, %a, %b, %i;
  ld.param.u32 %a, [count]; setp.ge.u32 %past, %i, %a; @%past ret;
  mul.wide.u32 %at, %i, 4;
  ld.param.u64 %p, [from]; add.u64 %p, %p, %at; ld.f32 %x, [%p];
  ld.param.f32 %y, [amount]; add.f32 %x, %x, %y;
  ld.param.u64 %p, [to]; add.u64 %p, %p, %at; st.f32 [%p], %x;
  ret;
}
"""


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if result := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with {result}")


def _made_by(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


@functools.cache
def _open(device):
    call("cuInit", 0)
    context = _made_by("cuDevicePrimaryCtxRetain", device)
    call("cuCtxSetCurrent", context)
    kernel = _made_by("cuModuleGetFunction", _made_by("cuModuleLoadData", _PTX), b"add")
    return context, _made_by("cuStreamCreate", 1), kernel  # a non-blocking stream


def _use(device):
    context, stream, kernel = _open(device)
    call("cuCtxSetCurrent", context)
    return stream, kernel


class Array:
    """In memory of its own, or else a view of whatever has `__cuda_array_interface__`."""

    def __init__(self, shape, dtype=np.float32, device=0, of=None):
        self.shape, self.dtype, self.device, self._base = tuple(shape), np.dtype(dtype), device, of
        self.size = int(np.prod(self.shape))
        self.nbytes = self.size * self.dtype.itemsize
        _use(device)
        if of is None:
            self.address = _made_by("cuMemAlloc_v2", c_size_t(max(self.nbytes, 1))).value
        else:
            self.address = of.__cuda_array_interface__["data"][0]

    def __del__(self):
        if self._base is None:
            self.free()

    def free(self):
        self._base = "freed"
        _use(self.device)
        call("cuCtxSynchronize")
        call("cuMemFree_v2", c_uint64(self.address))

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "stream": _use(self.device)[0].value,
        }

    def set(self, values):
        values = np.ascontiguousarray(values)
        _use(self.device)
        source, size = c_void_p(values.ctypes.data), c_size_t(values.nbytes)
        call("cuMemcpyHtoD_v2", c_uint64(self.address), source, size)
        call("cuCtxSynchronize")
        return self

    def get(self):
        values = np.empty(self.shape, self.dtype)
        call("cuStreamSynchronize", _use(self.device)[0])
        target, size = c_void_p(values.ctypes.data), c_size_t(self.nbytes)
        call("cuMemcpyDtoH_v2", target, c_uint64(self.address), size)
        return values

    def ipc_handle(self):
        handle = ctypes.create_string_buffer(64)
        _use(self.device)
        call("cuIpcGetMemHandle", handle, c_uint64(self.address))
        return handle.raw


def upload(values, device=0):
    return Array(values.shape, values.dtype, device).set(values)


def view(source):
    interface = source.__cuda_array_interface__
    return Array(interface["shape"], interface["typestr"], source.__dlpack_device__()[1], source)


def add(source, amount, out):
    """Queue `out[:] = source + amount`, for FP32."""
    stream, kernel = _use(source.device)
    values = c_uint64(out.address), c_uint64(source.address), c_float(amount), c_uint(source.size)
    arguments = (c_void_p * 4)(*map(ctypes.addressof, values))
    blocks = (source.size + 255) // 256
    call("cuLaunchKernel", kernel, blocks, 1, 1, 256, 1, 1, 0, stream, arguments, None)
    return out
