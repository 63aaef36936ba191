"""The jobs of a plan: for each primitive, the loops around its kernels.

graph/lowering makes them. It gives offsets and strides in bytes, and they are trusted.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from kernels cimport (
    LF_DOT, LF_FLOATS, LF_INT8, LF_INT16, LF_MAP_PLANES, LF_ROUNDED_TOGETHER,
    lf_instruction, lf_kernels, lf_map, lf_plane, lf_product, lf_rounding, lf_rows, lf_strips,
)

from ._executor cimport Call, Job, Needs, Rows, row_in, steps_in, whole_lines
from ._program cimport encode_instruction
from ._runtime cimport has_dot, kernels_for, threads_for
from ._weights cimport Backend

from math import prod

import numpy as np

from ._executor import OutlierFound

cnp.import_array()

cdef enum:
    # As in NumPy.
    MAX_AXES = 64


def vector_lanes(dtype, str isa):
    return kernels_for(dtype.itemsize, isa).lanes


def byte_offset(str isa):
    """What int8 weights are raised by (include/integers.h)."""
    return kernels_for(4, isa).byte_offset


cdef inline cnp.ndarray as_table(rows):
    return np.array(rows, np.intp)


cdef inline const Py_ssize_t *entries_of(cnp.ndarray table) noexcept:
    return <const Py_ssize_t *>cnp.PyArray_DATA(table)


# Which piece of a job a thread is at: a row of the free axes, and an index on the job's own axes.
cdef struct Piece:
    Py_ssize_t sequence, step
    int axes
    Py_ssize_t index[MAX_AXES]


cdef inline char *locate(
    const Call *call, const Py_ssize_t *operand, const Piece *piece, char *const *scratch
) noexcept nogil:
    """An operand is a slot, an offset, and a stride for each of the job's axes.

    A negative slot counts back into `scratch`.
    """
    if operand[0] < 0:
        return scratch[~operand[0]] + operand[1]
    cdef char *data = row_in(call, operand[0], piece.sequence, piece.step) + operand[1]
    cdef int axis
    for axis in range(piece.axes):
        data += piece.index[axis] * operand[2 + axis]
    return data


cdef class DividedJob(Job):
    """Work in pieces that threads can share: one for each free row and each index of `shape`."""

    cdef const lf_kernels *kernels
    cdef Rows rows
    cdef cnp.ndarray shape_table
    cdef const Py_ssize_t *shape
    cdef int axes
    cdef Py_ssize_t pieces_per_row
    cdef double cycles_per_row

    cdef int divide(self, target, Rows rows, shape, double cycles) except -1:
        if len(shape) > MAX_AXES:
            raise ValueError(f"a job has at most {MAX_AXES} axes, got {len(shape)}")
        self.kernels, self.rows = kernels_for(target.dtype.itemsize, target.isa), rows
        self.shape_table, self.axes, self.cycles_per_row = as_table(shape), len(shape), cycles
        self.shape, self.pieces_per_row = entries_of(self.shape_table), 1
        for size in shape:
            self.pieces_per_row *= size
        return 0

    cdef inline Py_ssize_t steps_of(self, const Call *call) noexcept nogil:
        return steps_in(call, self.rows)

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return call.batch * self.steps_of(call) * self.pieces_per_row

    cdef Py_ssize_t scratch_bytes(self, const Call *call) noexcept nogil:
        """For one thread, in whole cache lines."""
        return 0

    cdef Needs prepare(self, const Call *call) except *:
        cdef double cycles = self.cycles_per_row * call.batch * self.steps_of(call)
        cdef int threads = threads_for(self.count_pieces(call), cycles)
        return Needs(cycles, threads, threads * self.scratch_bytes(call))

    cdef inline Py_ssize_t find_piece(self, Piece *piece, Py_ssize_t number) noexcept nogil:
        """Set its index on the job's own axes, and return what is left for the free ones."""
        cdef int axis
        piece.axes, piece.sequence, piece.step = self.axes, 0, 0
        for axis in reversed(range(self.axes)):
            piece.index[axis] = 0
            if number:
                number, piece.index[axis] = number // self.shape[axis], number % self.shape[axis]
        return number

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Piece piece
        cdef Py_ssize_t rest = self.find_piece(&piece, first), steps = self.steps_of(call)
        if rest:
            piece.sequence, piece.step = rest // steps, rest % steps
        while first < last:
            self.run_piece(call, &piece, scratch)
            first += 1
            if not advance(piece.index, self.shape, self.axes):
                piece.step += 1
                if piece.step == steps:
                    piece.sequence, piece.step = piece.sequence + 1, 0

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        pass


cdef inline bint advance(Py_ssize_t *index, const Py_ssize_t *shape, int axes) noexcept nogil:
    """Move to the next index in C order. False once it has come round to the first."""
    cdef int axis
    for axis in reversed(range(axes)):
        index[axis] += 1
        if index[axis] < shape[axis]:
            return True
        index[axis] = 0
    return False


include "jobs/maps.pxi"
include "jobs/blocks.pxi"
include "jobs/moves.pxi"
include "jobs/outliers.pxi"
include "jobs/reductions.pxi"
