# The guard in front of Winograd's tiles (graph/winograd.py).

@cython.final
cdef class GuardJob(DividedJob):
    """Each piece looks along one line of positions, whose channels are adjacent.

    It fails if a tile would spread a NaN, an infinity or the rounding of a far larger input.
    """

    cdef cnp.ndarray operand_table
    cdef const Py_ssize_t *operand
    cdef Py_ssize_t length, stride, channels, tile, step, padding
    cdef double least_size

    def __cinit__(
        self, target, Rows rows, shape, operand, line, Py_ssize_t channels, tiles, least_size
    ):
        """`line` is a count and a stride. `tiles` is a size, a step and the padding before them."""
        self.least_size = least_size
        (self.length, self.stride), (self.tile, self.step, self.padding) = line, tiles
        self.divide(target, rows, shape, prod(shape) * self.length * (1 + channels / target.lanes))
        self.operand_table, self.channels = as_table(operand), channels
        self.operand = entries_of(self.operand_table)

    may_fail = True

    def error(self, double number):
        return OutlierFound()

    cdef bint are_moderate(self, char *line, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
        start, end = max(start, 0), min(end, self.length)
        cdef lf_rows x = lf_rows(line + start * self.stride, self.stride)
        return self.kernels.are_moderate(
            x, max(end - start, 0), self.channels, 1, LF_TILE_SPREAD, self.least_size
        )

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef char *line = locate(call, self.operand, piece, NULL)
        cdef Py_ssize_t start = -self.padding
        if self.are_moderate(line, 0, self.length):
            return
        # Loud and quiet stretches do no harm unless they meet in one tile.
        while start < self.length:
            if not self.are_moderate(line, start, start + self.tile):
                call.failed_job = <void *>self
                return
            start += self.step
