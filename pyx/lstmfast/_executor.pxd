from libc.stdint cimport uint64_t

from kernels cimport lf_sequences, lf_watch

from ._memory cimport Block


# The free axes of a buffer or a job, as in graph/axes.py. Higher numbers are further time axes.
ctypedef int Rows
cdef enum:
    SHARED, PER_SEQUENCE, PER_STEP, PER_TARGET

cdef struct Extent:
    Py_ssize_t steps
    const Py_ssize_t *lengths

# What the jobs know of the call that they are part of.
cdef struct Call:
    Py_ssize_t batch, steps
    # Each sequence's own count of steps, or NULL where none is padded.
    const Py_ssize_t *lengths
    # The same two for each time axis above PER_STEP that the plan has, by its number.
    Extent *others
    # In a search, the batch counts hypotheses, and this has the sequence whose steps each reads.
    const Py_ssize_t *owners
    # Whether time is the outer axis in memory.
    bint time_major
    # The seed of dropout, and where the steps begin if they are a window of a longer call.
    uint64_t key
    Py_ssize_t first_step
    # Where each buffer's first row is, and how far it is to the next sequence's and step's.
    lf_sequences *slots
    # A dict of weights, tapes and weights' gradients, for `Job.prepare` alone.
    void *objects
    # Every job may use it, as much as it asked for.
    char *scratch
    # Whether it has one thread, as the others are busy with other rows of the caller's.
    bint is_alone
    # Whether the products of the time loop may be taken in int16.
    bint is_mixed
    # Flips at each call, so that products can start with the weights that were read last.
    bint is_odd
    # A job that meets a number that it cannot take puts itself and the number here.
    void *failed_job
    double failed_number
    # NULL unless the call is long enough to be interrupted.
    lf_watch *watch

cdef struct Needs:
    double cycles
    int threads
    Py_ssize_t scratch_bytes


cdef class Job:
    cdef public object description
    cdef Job for_workspace(self)
    cdef Needs prepare(self, const Call *call) except *
    cdef void run(self, Call *call, const Needs *needs) noexcept nogil
    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil
    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil


cdef struct Entry:
    void *job
    Needs needs

cdef struct Slot:
    Rows rows
    # A constant's data. Otherwise the buffer lies in the arena, unless its offset is negative.
    char *data
    Py_ssize_t offset, row_bytes

# One kind of rows in a plan, and the bytes of the arena for one of them.
cdef struct Axis:
    Rows rows
    Py_ssize_t arena_bytes
    # Its `Rule`. The parent is SHARED where it has none.
    Rows parent
    Py_ssize_t offset, stride, scale

# Called after each run of a plan's jobs, which run again if it returns true.
ctypedef bint (*repeater)(void *argument) noexcept nogil

# A long call that runs a plan on a few of its rows at a time.
cdef struct Turns:
    Py_ssize_t count
    # These fill a workspace's spare room before a turn, and empty it afterwards.
    void (*load)(void *argument, Py_ssize_t turn, char *spare) noexcept nogil
    void (*unload)(void *argument, Py_ssize_t turn, char *spare) noexcept nogil
    void *argument
    bint may_be_interrupted


cdef class Workspace:
    cdef Call call
    cdef list jobs
    cdef Entry *entries
    cdef Block table, arena, lengths
    # Room that the caller asked for, such as for a stream's next state.
    cdef char *spare
    # What it was last fitted to.
    cdef Py_ssize_t batch, steps, spare_bytes, serial
    cdef long settings
    cdef double cycles
    cdef bint has_team
    cdef Workspace next_idle


cdef class Plan:
    cdef readonly tuple jobs
    cdef readonly object dtype
    cdef tuple constants, backends
    cdef Block table
    cdef Slot *slots
    cdef Py_ssize_t slot_count
    # In rising order, so each comes after its parent.
    cdef Axis *axes
    cdef Py_ssize_t axis_count
    cdef Workspace first_idle
    cdef int idle_count

    cdef Workspace borrow(self, Py_ssize_t batch, Py_ssize_t steps)
    cdef int size_axes(self, Workspace workspace, given) except -1
    cdef int fit(self, Workspace workspace, dict objects, Py_ssize_t spare_bytes) except -1
    cdef int fit_if_new(
        self, Workspace workspace, dict objects, Py_ssize_t spare_bytes, Py_ssize_t serial
    ) except -1
    cdef int run(self, Workspace workspace, repeater goes_on=*, void *argument=*) except -1
    cdef int run_turns(self, list workspaces, const Turns *turns) except -1
    cdef void give_back(self, Workspace workspace) noexcept


cdef const Py_ssize_t *lengths_of(lengths, Py_ssize_t batch) except? NULL


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept nogil:
    """Rounded up to whole cache lines."""
    return (size + 63) & ~63


cdef inline Py_ssize_t odd_lines(Py_ssize_t size) noexcept nogil:
    """Rounded up to an odd count of cache lines, which spreads rows over the cache's sets."""
    return whole_lines(size) | 64


cdef inline Py_ssize_t steps_in(const Call *call, Rows rows) noexcept nogil:
    return call.steps if rows == PER_STEP else call.others[rows].steps if rows > PER_STEP else 1


cdef inline const Py_ssize_t *lengths_in(const Call *call, Rows rows) noexcept nogil:
    if rows == PER_STEP:
        return call.lengths
    return call.others[rows].lengths if rows > PER_STEP else NULL


cdef inline Py_ssize_t length_of(
    const Py_ssize_t *lengths, Py_ssize_t sequence, Py_ssize_t steps
) noexcept nogil:
    """Clamped, since another thread could change the array after it was checked."""
    return max(0, min(lengths[sequence], steps)) if lengths else steps


cdef inline lf_sequences without_gaps(
    const Call *call, Rows rows, char *data, Py_ssize_t row_bytes
) noexcept nogil:
    if rows <= PER_SEQUENCE:
        return lf_sequences(data, row_bytes, 0)
    if call.time_major:
        return lf_sequences(data, row_bytes, call.batch * row_bytes)
    return lf_sequences(data, steps_in(call, rows) * row_bytes, row_bytes)


cdef inline char *row_in(
    const Call *call, Py_ssize_t slot, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    cdef const lf_sequences *rows = &call.slots[slot]
    return rows.data + sequence * rows.sequence_stride + step * rows.time_stride
