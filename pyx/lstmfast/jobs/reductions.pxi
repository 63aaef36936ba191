# Sums and maxima over one axis.

@cython.final
cdef class ReduceJob(DividedJob):
    """Each piece reduces a matrix of `terms` by `results`, one of whose axes is contiguous.

    The operands are the output, in which a piece's results are adjacent, and the input.
    """

    cdef cnp.ndarray operand_table
    cdef const Py_ssize_t *operands
    cdef bint is_maximum, is_along
    cdef Py_ssize_t terms, results, stride

    def __cinit__(
        self, target, Rows rows, shape, operands, bint is_maximum, terms, results, double cycles
    ):
        """`terms` and `results` are each a count and a stride."""
        self.divide(target, rows, shape, cycles)
        self.operand_table = as_table(operands)
        self.operands, self.is_maximum = entries_of(self.operand_table), is_maximum
        self.is_along = terms[1] == self.kernels.itemsize
        self.terms, self.results = terms[0], results[0]
        self.stride = results[1] if self.is_along else terms[1]

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef char *out = locate(call, self.operands, piece, NULL)
        cdef lf_rows x = lf_rows(
            locate(call, self.operands + 2 + self.axes, piece, NULL), self.stride
        )
        if self.is_along and self.is_maximum:
            self.kernels.maximum_along(out, x, self.results, self.terms)
        elif self.is_along:
            self.kernels.sum_along(out, x, self.results, self.terms)
        elif self.is_maximum:
            self.kernels.maximum_down(out, NULL, x, self.terms, self.results)
        else:
            self.kernels.sum_down(out, x, self.terms, self.results, 1)
