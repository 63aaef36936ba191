from libc.stdint cimport int64_t

from kernels cimport lf_kernels, lf_watch


cdef extern from "team.h" nogil:
    ctypedef void (*lf_task)(void *job, int member, int members) noexcept nogil
    ctypedef void (*waiting_task "lf_waiting_task")(void *job) noexcept nogil

cdef extern from "processor.h" nogil:
    int64_t nanoseconds "lf_nanoseconds"()

cdef extern from "barrier.h" nogil:
    ctypedef struct lf_barrier:
        pass

    ctypedef struct lf_seat:
        lf_barrier *barrier
        int member, members
        long round
        int64_t started

    long count_arrival "lf_count_arrival"(lf_barrier *barrier)
    void wait_for_arrivals "lf_wait_for_arrivals"(lf_seat *seat, long arrivals)
    bint is_dismissed "lf_is_dismissed"(const lf_seat *seat)
    void meet "lf_meet"(lf_seat *seat)
    void fix_last_round "lf_fix_last_round"(lf_barrier *barrier, long round)
    void disband "lf_disband"(lf_seat *seat)

cdef extern from "watch.h" nogil:
    ctypedef struct lf_watcher:
        pass

cdef extern from "paths.h" nogil:
    ctypedef enum lf_path:
        LF_RANGES, LF_LANES, LF_SLICES, LF_DISBANDING, LF_RERUN, LF_OVERLAP, LF_UNIT_BLOCKS
        LF_FUSED, LF_TURNS, LF_READ_IN_PLACE, LF_WRITTEN_IN_PLACE
        LF_BLAS_BLOCKS, LF_BLAS_ROWS, LF_LOOK_UP, LF_MIXED, LF_MINIMAL_FILTERING


# Handles the items [first, last) of a job.
ctypedef void (*range_task)(void *job, Py_ssize_t first, Py_ssize_t last) noexcept nogil

cdef enum:
    CYCLES_WORTH_INTERRUPTING = 20_000_000

cdef enum Split:
    PLANNED, BY_ROWS, BY_UNITS

cdef const lf_kernels *kernels_for(Py_ssize_t itemsize, str isa=*) except NULL
cdef bint has_dot(const lf_kernels *kernels) noexcept nogil

cdef int thread_limit() noexcept nogil
cdef Split forced_split() noexcept nogil
cdef long forced_disbanding() noexcept nogil
cdef void record_path(lf_path path) noexcept nogil
cdef void run_team(
    lf_task task, void *job, int wanted, double cycles, waiting_task while_waiting
) noexcept nogil
cdef int threads_for(Py_ssize_t count, double cycles) noexcept nogil
cdef void run_ranges(range_task task, void *job, Py_ssize_t count, double cycles) noexcept nogil
cdef void run_watched_ranges(
    range_task task, void *job, Py_ssize_t count, double cycles, lf_watch *watch
) noexcept nogil


cdef class Interruption:
    cdef lf_watcher watcher
    cdef object error
    cdef lf_watch *watch(self, double cycles, double step_cycles) except? NULL
    cdef int check(self) except -1
