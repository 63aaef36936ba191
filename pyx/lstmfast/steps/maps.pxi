# Dropout, and the mask of the steps that differ from a value.

@cython.final
cdef class DropJob(RowJob):
    """The mask depends on the call's key and on an element's place, so backward finds it again."""

    cdef double rate
    cdef bint same_at_every_step
    cdef uint64_t salt

    def __cinit__(self, target, rows, operands, keys, settings):
        self.rate, self.same_at_every_step, self.salt = settings

    cdef Needs prepare(self, const Call *call) except *:
        return self.shared(call, 6, 0)

    cdef void write_row(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t step, char *row
    ) noexcept nogil:
        cdef Operand x = self.d_outputs[0] if self.backward else self.inputs[0]
        cdef uint64_t seed = mixed(call.key + self.salt + sequence)
        if not self.same_at_every_step:
            seed = mixed(seed + call.first_step + step)
        self.kernels.dropout(row, rows_at(call, x, sequence, step).data, x.width, seed, self.rate)


cdef inline bint any_differs(const real *x, Py_ssize_t width, real value) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(width):
        if x[index] != value:
            return True
    return False


@cython.final
cdef class MarkJob(RowJob):
    cdef double value
    cdef bint takes_tokens

    def __cinit__(self, target, rows, operands, keys, settings):
        self.value, self.takes_tokens = settings

    cdef Needs prepare(self, const Call *call) except *:
        return self.shared(call, 1, 0)

    cdef void write_row(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t step, char *row
    ) noexcept nogil:
        cdef const char *x = rows_at(call, self.inputs[0], sequence, step).data
        cdef bint differs
        if self.takes_tokens:
            differs = (<const Py_ssize_t *>x)[0] != self.value
        elif self.kernels.itemsize == 4:
            differs = any_differs[float](<const float *>x, self.inputs[0].width, <float>self.value)
        else:
            differs = any_differs[double](<const double *>x, self.inputs[0].width, self.value)
        set_number(self.kernels, row, differs)
