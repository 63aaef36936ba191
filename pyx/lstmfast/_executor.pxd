from kernels cimport lf_sequences

from ._memory cimport Block


# The free axes of a buffer or a job, as in graph/values.py.
cdef enum Rows:
    SHARED, PER_SEQUENCE, PER_STEP

# What the jobs know of the call that they are part of.
cdef struct Call:
    Py_ssize_t batch, steps
    # Where each buffer's first row is, and how far it is to the next sequence's and step's.
    lf_sequences *slots
    # Every job may use it, as much as it asked for.
    char *scratch
    # Flips at each call, so that products can start with the weights that were read last.
    bint is_odd
    # A job that meets a number that it cannot take puts itself and the number here.
    void *failed_job
    double failed_number

cdef struct Needs:
    double cycles
    int threads
    Py_ssize_t scratch_bytes


cdef class Job:
    cdef public object description
    cdef Job for_workspace(self)
    cdef Needs prepare(self, const Call *call) except *
    cdef void run(self, Call *call, const Needs *needs) noexcept nogil


cdef struct Entry:
    void *job
    Needs needs

cdef struct Slot:
    Rows rows
    # A constant's data. Otherwise the buffer lies in the arena, unless its offset is negative.
    char *data
    Py_ssize_t offset, row_bytes


cdef class Workspace:
    cdef Call call
    cdef list jobs
    cdef Entry *entries
    cdef Block table, arena
    # Room that the caller asked for, such as for a stream's next state.
    cdef char *spare
    cdef Py_ssize_t spare_bytes
    cdef long settings
    cdef double cycles
    cdef Workspace next_idle


cdef class Plan:
    cdef readonly tuple jobs
    cdef readonly object dtype
    cdef tuple constants, backends
    cdef Block table
    cdef Slot *slots
    cdef Py_ssize_t slot_count
    # The bytes of the arena for each sequence, and for each step.
    cdef Py_ssize_t arena_bytes[3]
    cdef Workspace first_idle
    cdef int idle_count

    cdef Workspace borrow(self, Py_ssize_t batch, Py_ssize_t steps, Py_ssize_t spare_bytes)
    cdef int fit(self, Workspace workspace) except -1
    cdef int run(self, Workspace workspace) except -1
    cdef void give_back(self, Workspace workspace) noexcept


cdef inline char *row_in(
    const Call *call, Py_ssize_t slot, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    cdef const lf_sequences *rows = &call.slots[slot]
    return rows.data + sequence * rows.sequence_stride + step * rows.time_stride
