from kernels cimport lf_matrix, lf_watch

from ._loop cimport Job, Sequence
from ._memory cimport Block
from ._program cimport MAX_PARAMETERS, Program
from ._weights cimport PackedWeights


# Adds up the lanes' totals of one direction's gradients.
cdef struct Reduction:
    const Job *job
    int direction
    lf_matrix gradients[MAX_PARAMETERS]


cdef class Pass:
    cdef Job job
    cdef Program program
    cdef Block schedule, tape
    # Longest first.
    cdef Sequence *sequences
    cdef Py_ssize_t batch, rows

    cdef int plan(
        self, Py_ssize_t batch, Py_ssize_t steps, const Py_ssize_t *lengths, bint keep,
        bint is_alone,
    ) except -1
    cdef void regroup(self) noexcept nogil
    cdef void sort(self) noexcept nogil
    cdef Py_ssize_t form_groups(self) noexcept nogil


cdef int use_weights(Job *job, Program program, weights) except -1
cdef Py_ssize_t scratch_bytes(Job *job) noexcept
cdef void run_loop(Job *job, char *scratch, lf_watch *watch, bint starts_team) noexcept nogil
cdef int reduction_threads(const Job *job) noexcept
cdef dict start_reduction(Reduction *reduction, Pass forward, PackedWeights packed)
cdef void reduce_lanes(Reduction *reduction, bint starts_team) noexcept nogil
