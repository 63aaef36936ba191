from libc.stdint cimport uint64_t

from kernels cimport lf_sequences, lf_strips, lf_watch

from ._planner cimport Plan
from ._program cimport MAX_FIELDS, MAX_PARAMETERS, MAX_STATES, Graph
from ._runtime cimport lf_barrier
from ._weights cimport Rounded, multiply_function


cdef struct Sequence:
    Py_ssize_t index, length

# Sequences that go through time together, longest first.
cdef struct Group:
    const Sequence *sequences
    Py_ssize_t size
    # Those that have any steps, and the steps of all together.
    Py_ssize_t live, rows
    # Where this group's kept fields start in a direction's tape.
    Py_ssize_t tape_offset

# In a backward job, `inputs`, `outputs` and `states` are their gradients.
cdef struct Direction:
    bint reverse
    const lf_strips *weights
    const lf_strips *transposed
    const Rounded *rounded
    lf_sequences inputs, outputs, resets, dropout_mask
    # Read at the start and overwritten as the steps go by.
    lf_sequences states[MAX_STATES]
    char *tape
    # Noise depends on this seed, on the sequence, and on the step's place in the whole call.
    uint64_t seed
    Py_ssize_t first_step

cdef struct Job:
    const Graph *graph
    multiply_function multiply
    bint by_strips, has_dot, is_mixed
    Plan plan
    int direction_count
    Direction directions[2]
    # The arrays' length, to which outputs are filled with zeros.
    Py_ssize_t steps
    # Part p has the groups [part_starts[p], part_starts[p + 1]).
    const Group *groups
    const Py_ssize_t *part_starts

    bint backward, weight_gradients
    # Each lane has `lane_bytes` of scratch, laid out by the offsets.
    char *scratch
    Py_ssize_t lane_bytes
    Py_ssize_t value_offsets[MAX_FIELDS]
    Py_ssize_t gradient_offsets[MAX_FIELDS]
    Py_ssize_t total_offsets[MAX_PARAMETERS]
    # Each slice has room of its own for a convolution's patches, and for rounded rows.
    Py_ssize_t patches_offset, words_offset, words_bytes
    # And for minimal filtering, in areas of this size (loop/bands.pxi).
    Py_ssize_t bands_offset, band_bytes
    # In mixed precision, that room has areas of this size (loop/mixed.pxi).
    Py_ssize_t rounded_bytes
    lf_barrier *barriers

    # NULL unless the job is long enough to be interrupted.
    lf_watch *watch


cdef Py_ssize_t lay_out_tape(const Graph *graph, const Group *group, Py_ssize_t *at) noexcept nogil
cdef Py_ssize_t lay_out_scratch(Job *job) noexcept nogil
cdef lf_strips gradient_totals(const Job *job, int lane, int parameter) noexcept nogil
cdef void run_alone(Job *job) noexcept nogil
cdef void run_job(Job *job) noexcept nogil
cdef void read_tape(
    Job *job, int direction, int field, Py_ssize_t gate, lf_sequences target
) noexcept nogil
