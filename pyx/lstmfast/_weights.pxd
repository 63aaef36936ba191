from kernels cimport lf_kernels, lf_matrix, lf_product, lf_strips

from ._program cimport MAX_PARAMETERS, Parameter, Program

ctypedef void (*multiply_function)(const lf_kernels *, const lf_product *) noexcept nogil


cdef enum:
    # Rounding a product's left side takes time, which only so many columns and weights win back.
    MIN_ROUNDED_COLUMNS = 64
    MIN_ROUNDED_DEPTH = 32
    MIN_ROUNDED_WEIGHTS = 8192
    # A deeper sum could overflow.
    MAX_ROUNDED_DEPTH = 1 << 16

# A matrix in int16, for mixed precision. A copy without data is faster in floats, or not yet made.
cdef struct Rounded:
    lf_strips forward, transposed
    # What the inputs of `forward` are multiplied by before they are rounded.
    const char *column_scales


cdef inline bint pays_to_round(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    return (
        MIN_ROUNDED_DEPTH <= depth <= MAX_ROUNDED_DEPTH and columns >= MIN_ROUNDED_COLUMNS
        and depth * columns >= MIN_ROUNDED_WEIGHTS
    )


cdef class Backend:
    cdef multiply_function multiply
    # Whether a matrix is stored strip after strip. If not, it is row-major.
    cdef bint by_strips
    cdef lf_strips strips_for(self, Py_ssize_t depth, Py_ssize_t strips, Py_ssize_t vector) noexcept
    cdef int enter(self) except -1
    cdef int leave(self) except -1


cdef class PackedWeights:
    cdef readonly Program program
    cdef readonly Backend backend
    cdef readonly dict arrays
    cdef list blocks
    cdef lf_strips forward[MAX_PARAMETERS]
    cdef lf_strips transposed[MAX_PARAMETERS]
    cdef lf_strips pack(self, int index, bint transposed) except *
    cdef Rounded rounded[MAX_PARAMETERS]
    cdef lf_strips round(
        self, lf_strips source, Py_ssize_t depth, Py_ssize_t strips, const char *factors
    ) except *
    cdef int prepare_mixed(self) except -1
    cdef int prepare_backward(self, bint input_gradient, bint is_mixed) except -1


cdef lf_matrix matrix_of(Program program, int index, dict arrays) except *
