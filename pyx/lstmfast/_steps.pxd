from kernels cimport lf_kernels, lf_rows, lf_sequences

from ._executor cimport Call, Job, Needs, Rows, length_of, lengths_in, steps_in

cdef enum:
    # A cell has three, and then up to 32 states in each direction.
    MAX_OPERANDS = 67


# `width` adjacent elements in each row of a slot. An operand that is absent has slot -1.
cdef struct Operand:
    Py_ssize_t slot, offset, width
    Rows rows


cdef class KernelJob(Job):
    cdef tuple arguments
    cdef const lf_kernels *kernels
    cdef Rows rows
    cdef bint backward
    cdef Operand inputs[MAX_OPERANDS]
    cdef Operand outputs[MAX_OPERANDS]
    cdef Operand d_inputs[MAX_OPERANDS]
    cdef Operand d_outputs[MAX_OPERANDS]
    cdef object weights_key, tape_key, gradient_key

    cdef Needs shared(self, const Call *call, double per_vector, Py_ssize_t scratch) noexcept


cdef inline lf_sequences array_of(const Call *call, Operand operand) noexcept nogil:
    """Without data where the operand is absent, which the kernels read as zeros."""
    if operand.slot < 0:
        return lf_sequences(NULL, 0, 0)
    cdef lf_sequences array = call.slots[operand.slot]
    array.data += operand.offset
    return array


cdef inline lf_rows rows_at(
    const Call *call, Operand operand, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    """A sequence's rows, from this step on."""
    cdef lf_sequences array = array_of(call, operand)
    if array.data:
        array.data += sequence * array.sequence_stride + step * array.time_stride
    return lf_rows(array.data, array.time_stride)


cdef inline double number_at(const lf_kernels *kernels, const char *data) noexcept nogil:
    return (<const float *>data)[0] if kernels.itemsize == 4 else (<const double *>data)[0]


cdef inline void set_number(const lf_kernels *kernels, char *data, double number) noexcept nogil:
    if kernels.itemsize == 4:
        (<float *>data)[0] = <float>number
    else:
        (<double *>data)[0] = number


cdef inline Py_ssize_t length_in(const Call *call, Rows rows, Py_ssize_t sequence) noexcept nogil:
    return length_of(lengths_in(call, rows), sequence, steps_in(call, rows))


cdef inline bint is_live(const lf_kernels *kernels, lf_rows mask, Py_ssize_t step) noexcept nogil:
    return mask.data == NULL or number_at(kernels, mask.data + step * mask.stride) != 0


cdef inline Py_ssize_t count_live(
    const lf_kernels *kernels, lf_rows mask, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t step, count = 0
    if mask.data == NULL:
        return length
    for step in range(length):
        count += is_live(kernels, mask, step)
    return count
