"""The compiled part of lstmfast.torch. Nothing is built against PyTorch: `bind` hands it over."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset, strcmp

from kernels cimport (
    LF_LINEAR, lf_activation, lf_block, lf_equation, lf_kernels, lf_matrix, lf_op, lf_product,
    lf_rows, lf_sequences, lf_strips,
)

from ._memory cimport Block, take_block
from ._runtime cimport kernels_for, range_task, run_ranges, threads_for

from ._runtime import cap_own_threads

cnp.import_array()

include "dropin/tensors.pxi"
include "dropin/copies.pxi"
include "dropin/cells.pxi"
include "dropin/forward.pxi"
include "dropin/backward.pxi"
