# cython: language_level=3, auto_pickle=False, autotestdict=False
"""The compiled part of a worker: its batch loop, and the request, response and tensor objects.

The included files make one module. pyruntime/_worker.pyi documents what Python can call.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp cimport bool as cbool
from libcpp.memory cimport make_shared, shared_ptr, unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from cpp cimport *

import json

import numpy as np

cnp.import_array()

include "errors.pxi"
include "arguments.pxi"
include "instance_state.pxi"
include "numpy_allocator.pxi"
include "strings.pxi"
include "dlpack.pxi"
include "device_array.pxi"
include "device_memory.pxi"
include "tensor.pxi"
include "channel.pxi"
include "request.pxi"
include "response.pxi"
include "sender.pxi"
include "rescheduling.pxi"
include "model_calls.pxi"
include "batch_loop.pxi"
include "fused.pxi"
