# cython: language_level=3, auto_pickle=False
"""A worker's native half: the objects that a model handles for each request, and the loop."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp cimport bool as cbool
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from core cimport *

import json

import numpy as np

cnp.import_array()

include "errors.pxi"
include "arguments.pxi"
include "memory.pxi"
include "strings.pxi"
include "dlpack.pxi"
include "device_array.pxi"
include "devices.pxi"
include "tensor.pxi"
include "link.pxi"
include "request.pxi"
include "response.pxi"
include "sender.pxi"
include "rescheduling.pxi"
include "calls.pxi"
include "loop.pxi"
include "fused.pxi"
