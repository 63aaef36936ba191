from kernels cimport lf_kernels, lf_matrix, lf_product, lf_strips

from ._program cimport MAX_PARAMETERS, Parameter, Program

ctypedef void (*multiply_function)(const lf_kernels *, const lf_product *) noexcept nogil


cdef class Backend:
    cdef multiply_function multiply
    # Whether a matrix is stored strip after strip. If not, it is row-major.
    cdef bint by_strips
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
    cdef int prepare_backward(self, bint input_gradient) except -1


cdef lf_matrix matrix_of(Program program, int index, dict arrays) except *
