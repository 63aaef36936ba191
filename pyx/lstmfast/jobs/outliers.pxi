# The guard in front of Winograd's tiles (graph/winograd.py).

@cython.final
cdef class GuardJob(DividedJob):
    """Each piece looks along one line of positions, whose channels are adjacent.

    It fails if a tile would spread a NaN, an infinity or the rounding of a far larger window.
    """

    cdef cnp.ndarray operand_table
    cdef const Py_ssize_t *operand
    cdef Py_ssize_t length, stride, channels, tile, taps
    cdef double least_size

    def __cinit__(
        self, target, Rows rows, shape, operand, line, Py_ssize_t channels, tiles, least_size
    ):
        """`line` is a count and a stride. `tiles` is a tile's inputs and a window's."""
        (self.length, self.stride), (self.tile, self.taps) = line, tiles
        self.divide(target, rows, shape, prod(shape) * self.length * (1 + channels / target.lanes))
        self.operand_table, self.channels = as_table(operand), channels
        self.operand, self.least_size = entries_of(self.operand_table), least_size

    may_fail = True

    def error(self, double number):
        return OutlierFound()

    cdef bint are_moderate(self, char *line, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
        cdef lf_rows x = lf_rows(line + start * self.stride, self.stride)
        return self.kernels.are_moderate(
            x, min(end, self.length) - start, self.channels, self.taps, 1, self.least_size
        )

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef char *line = locate(call, self.operand, piece, NULL)
        cdef Py_ssize_t start = 0
        if self.are_moderate(line, 0, self.length):
            return
        # Loud and quiet stretches do no harm unless they meet in one tile.
        while start < self.length:
            if not self.are_moderate(line, start, start + self.tile):
                call.failed_job = <void *>self
                return
            start += self.tile - self.taps + 1
