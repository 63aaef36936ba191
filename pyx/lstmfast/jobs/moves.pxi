# The moves that are not maps: one plain run, and those that strides cannot describe.

@cython.final
cdef class CopyJob(Job):
    """A short run of bytes, where a map's loops would take longer than the copy."""

    cdef Rows rows
    cdef Py_ssize_t slot, offset, source_slot, source_offset, size

    def __cinit__(self, Rows rows, target, source, Py_ssize_t size):
        """`target` and `source` are each a slot and an offset."""
        self.slot, self.offset = target
        self.source_slot, self.source_offset = source
        self.rows, self.size = rows, size

    cdef Needs prepare(self, const Call *call) except *:
        cdef double rows = call.batch * steps_in(call, self.rows)
        return Needs(rows * (20 + self.size / 32.0), 1, 0)

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        cdef Py_ssize_t sequence, step
        for sequence in range(call.batch):
            for step in range(steps_in(call, self.rows)):
                memcpy(
                    row_in(call, self.slot, sequence, step) + self.offset,
                    row_in(call, self.source_slot, sequence, step) + self.source_offset, self.size,
                )


cdef struct Source:
    Py_ssize_t slot, run_count, pair_count
    const int32_t *runs
    const int32_t *pairs


@cython.final
cdef class GatherJob(DividedJob):
    """Each source is a slot, with int32 tables of its runs and its single elements (rows.h)."""

    cdef Py_ssize_t slot, source_count
    cdef list tables
    cdef cnp.ndarray source_bytes
    cdef Source *sources

    def __cinit__(self, target, Rows rows, Py_ssize_t slot, list sources not None, double cycles):
        cdef cnp.ndarray runs, pairs
        self.divide(target, rows, (), cycles)
        self.slot, self.tables = slot, sources
        self.source_bytes = np.zeros(len(sources) * sizeof(Source), np.uint8)
        self.sources = <Source *>self.source_bytes.data
        for source, runs, pairs in sources:
            self.sources[self.source_count] = Source(
                source, len(runs), len(pairs), <int32_t *>runs.data, <int32_t *>pairs.data
            )
            self.source_count += 1

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef char *target = row_in(call, self.slot, piece.sequence, piece.step)
        cdef const char *data
        cdef const Source *source
        cdef Py_ssize_t index
        for index in range(self.source_count):
            source = &self.sources[index]
            data = row_in(call, source.slot, piece.sequence, piece.step)
            self.kernels.copy_runs(target, data, source.runs, source.run_count)
            self.kernels.copy_pairs(target, data, source.pairs, source.pair_count)


@cython.final
cdef class TakeJob(DividedJob):
    """For each of `outer` matrices of `count` rows, the rows that some indices name.

    The operands are the output, the matrices and the indices. All three are dense. In a scatter the
    rows go the other way: each row of the output is the sum, or the last, of those that name it.
    """

    cdef cnp.ndarray operand_table
    cdef const Py_ssize_t *operands
    cdef Py_ssize_t count, taken, row_bytes
    cdef bint scatters, adds
    # What an index out of range means, if it is more than that.
    cdef public str complaint

    def __cinit__(
        self, target, Rows rows, operands, Py_ssize_t outer, Py_ssize_t count, Py_ssize_t taken,
        Py_ssize_t row_bytes, str kind,
    ):
        self.divide(target, rows, (outer,), outer * taken * (10 + row_bytes / 16.0))
        self.operand_table = as_table(operands)
        self.operands = entries_of(self.operand_table)
        self.count, self.taken, self.row_bytes = count, taken, row_bytes
        self.scatters, self.adds = kind != "take", kind == "scatter"

    may_fail = True

    def error(self, double number):
        return ValueError(self.complaint) if self.complaint else ValueError(
            f"an index in {self.description} must be from {-self.count} to {self.count - 1}, "
            f"got {number:.0f}"
        )

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef char *out = locate(call, self.operands, piece, NULL)
        cdef const char *matrix = locate(call, self.operands + 3, piece, NULL)
        cdef const char *indices = locate(call, self.operands + 6, piece, NULL)
        cdef Py_ssize_t position, row, size = self.row_bytes
        cdef Py_ssize_t width = size // self.kernels.itemsize
        cdef double number
        if self.scatters:
            memset(out, 0, self.count * size)
        for position in range(self.taken):
            if self.kernels.itemsize == 4:
                number = (<const float *>indices)[position]
            else:
                number = (<const double *>indices)[position]
            if not -self.count <= number < self.count:
                call.failed_job, call.failed_number = <void *>self, number
                return
            row = <Py_ssize_t>number + (self.count if number <= -1 else 0)
            if self.scatters:
                self.kernels.copy(
                    lf_rows(out + size * row, 0), lf_rows(<char *>matrix + size * position, 0), 1,
                    width, self.adds,
                )
            elif size == 4:
                memcpy(out + 4 * position, matrix + 4 * row, 4)
            else:
                memcpy(out + size * position, matrix + size * row, size)
