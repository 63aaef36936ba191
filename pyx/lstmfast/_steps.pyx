"""The jobs that know a call's steps and lengths, each with its backward beside its forward.

graph/steps.py builds their nodes. Padding is never read, and is written as zero. A mask has a
number for each step, which is zero where the step is to be skipped.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from kernels cimport (
    LF_ELU, LF_FLOATS, LF_GELU, LF_GELU_TANH, LF_LINEAR, LF_MAX_OF_TAPS, LF_MEAN_OF_TAPS, LF_POINTS,
    LF_POINT_OF_BIAS, LF_SIGMOID, LF_SILU, LF_SOFTPLUS, LF_SOFTSIGN, LF_TANH,
    LF_WEIGHTED_TAPS, lf_activation, lf_attention, lf_matrix, lf_norm, lf_product, lf_should_stop,
    lf_strips, lf_tiles, lf_window,
)

from ._arrays cimport new_array
from ._executor cimport odd_lines, whole_lines
from ._memory cimport Block, take_block
from ._runtime cimport LF_MINIMAL_FILTERING, kernels_for, record_path, run_team, threads_for
from ._seeds cimport mixed
from ._views cimport real
from ._weights cimport Backend

import numpy as np

cnp.import_array()

cdef lf_rows ZEROS = lf_rows(NULL, 0)


cdef int read_operands(Operand *operands, list given) except -1:
    cdef Py_ssize_t index, slot, offset, width
    if len(given) > MAX_OPERANDS:
        raise ValueError(f"a job has at most {MAX_OPERANDS} operands, got {len(given)}")
    for index in range(MAX_OPERANDS):
        slot, offset, width, rows = given[index] if index < len(given) else (-1, 0, 0, 0)
        operands[index] = Operand(slot, offset, width, rows)
    return 0


cdef char *checked_rows(cnp.ndarray array, Py_ssize_t rows, Py_ssize_t row_bytes) except NULL:
    if not cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_NBYTES(array) != rows * row_bytes:
        raise ValueError("the weights do not have the layout that their layer needs")
    return array.data


cdef class KernelJob(Job):
    """Runs a node forward, or with the gradients of its results, backward.

    `operands` lists the inputs and the outputs, and for backward then the gradients of both. `keys`
    find the weights, the tape and the weights' gradient among a call's objects, or are None.
    """

    def __cinit__(self, target, Rows rows, list operands not None, tuple keys, tuple settings):
        self.arguments = target, rows, operands, keys, settings
        self.kernels, self.rows = kernels_for(target.dtype.itemsize, target.isa), rows
        self.backward = len(operands) == 4
        self.weights_key, self.tape_key, self.gradient_key = keys
        read_operands(self.inputs, operands[0])
        read_operands(self.outputs, operands[1])
        read_operands(self.d_inputs, operands[2] if self.backward else [])
        read_operands(self.d_outputs, operands[3] if self.backward else [])

    cdef Job for_workspace(self):
        return type(self)(*self.arguments)

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return call.batch

    cdef Needs shared(self, const Call *call, double per_vector, Py_ssize_t scratch) noexcept:
        """For work on each vector of the widest row, with this much scratch for each thread."""
        cdef Py_ssize_t width = max(self.inputs[0].width, self.outputs[0].width)
        cdef double rows = <double>call.batch * steps_in(call, self.rows)
        cdef double cycles = rows * (10 + per_vector * width / self.kernels.lanes)
        cdef int threads = threads_for(self.count_pieces(call), cycles)
        return Needs(cycles, threads, threads * whole_lines(scratch))


cdef class RowJob(KernelJob):
    """Each step of each sequence is a piece."""

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return call.batch * steps_in(call, self.rows)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t steps = steps_in(call, self.rows), sequence = 0, step = 0
        cdef Operand target = self.d_inputs[0] if self.backward else self.outputs[0]
        cdef lf_rows row
        if first:
            sequence, step = first // steps, first % steps
        for _ in range(last - first):
            row = rows_at(call, target, sequence, step)
            if step < length_in(call, self.rows, sequence):
                self.write_row(call, sequence, step, row.data)
            else:
                self.kernels.copy(row, ZEROS, 1, target.width, False)
            step += 1
            if step == steps:
                sequence, step = sequence + 1, 0

    cdef void write_row(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t step, char *row
    ) noexcept nogil:
        pass


include "steps/maps.pxi"
include "steps/curves.pxi"
include "steps/moves.pxi"
include "steps/windows.pxi"
include "steps/filters.pxi"
include "steps/convolutions.pxi"
include "steps/pools.pxi"
include "steps/batch_norm.pxi"
include "steps/attention.pxi"
