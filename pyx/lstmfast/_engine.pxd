from kernels cimport lf_sequences

from ._loop cimport Job, Sequence
from ._memory cimport Block
from ._program cimport Program
from ._weights cimport Backend

cdef enum:
    # Below this, handing the GIL over costs other threads more than it gives them.
    CYCLES_WORTH_RELEASING = 40_000


cdef class Pass:
    cdef Job job
    cdef Program program
    cdef Backend backend
    cdef tuple weights, arrays
    cdef Block schedule, tape
    cdef Py_ssize_t batch, rows

    cdef lf_sequences view(self, array, int field, int copies) except *
    cdef lf_sequences state_view(self, array, int field, int direction) except *
    cdef int bind(self, Job *job, outputs, states) except -1
    cdef int plan(self, const Py_ssize_t[::1] lengths, bint keep) except -1
    cdef void sort(self, Sequence *sequences) noexcept nogil
    cdef Py_ssize_t form_groups(self, Sequence *by_length) noexcept nogil
    cdef dict collect(self, const Job *job, int direction)


cdef Block take_scratch(Job *job)
cdef Block execute(Job *job, Backend backend)
