"""The time loop: the one walk over groups, chunks, steps and phases, and its reverse.

A group's sequences are sorted by length, so the rows of a step are a prefix of those of the step
before. Fields hold the rows of a chunk of steps one after the other, with no padding in time. A
state's field has room in front for the step before the chunk. A reverse direction starts from each
sequence's own end, so that only the places of its rows differ.

Where steps are frames, each has a row for every pixel. Groups and plans count whole frames, and a
chunk counts rows but has one place for each frame.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memset

from kernels cimport (
    LF_DOT, LF_FLOATS, LF_INT16, LF_POINTS, LF_POINT_OF_BIAS, LF_ROUNDED_TOGETHER,
    lf_block, lf_kernels, lf_matrix, lf_place, lf_product, lf_rounding, lf_rows, lf_sequences,
    lf_should_stop, lf_tiles,
)

from ._executor cimport odd_lines
from ._planner cimport MAX_CHUNK_ROWS
from ._program cimport (
    PREVIOUS, SEQUENCE, STATE, STEP, VECTOR, Equation, Field, Parameter, Phase, Product
)
from ._runtime cimport (
    LF_DISBANDING, LF_FUSED, LF_LANES, LF_LOOK_UP, LF_MINIMAL_FILTERING, LF_MIXED, LF_OVERLAP,
    LF_READ_IN_PLACE, LF_RERUN, LF_SLICES, LF_TURNS, LF_UNIT_BLOCKS, LF_WRITTEN_IN_PLACE,
    count_arrival, disband, fix_last_round, forced_disbanding, is_dismissed, lf_seat, meet,
    nanoseconds, record_path, run_team, wait_for_arrivals,
)
from ._seeds cimport mixed
from ._weights cimport MIN_ROUNDED_DEPTH, pays_to_round


cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void *address)

cdef enum:
    CACHE_LINE = 64
    # Rows this far apart compete for one set of the nearest cache.
    CACHE_WAY = 4096
    # A last, partial vector takes a thin pass of its own, which only wide rows win back.
    MIN_VECTORS_BEFORE_REST = 16
    # Beyond this many rows, a product has enough else to do while it waits.
    FETCHED_ROWS = 8
    # The sums of a block of units should still be near when their epilogue runs.
    BLOCK_BYTES = 32 << 10
    # In mixed precision, rounded gradients are multiplied in blocks of about this size.
    ROUNDED_BLOCK_BYTES = 128 << 10
    # A convolution unfolds this many at a time: whole tiles, and few enough to stay in cache.
    PATCHES = 96
    # Rows on their way to being rounded are floats, each as long as four rows of words.
    SPARE_ROWS = 4 * LF_ROUNDED_TOGETHER

cdef struct Chunk:
    Py_ssize_t first, steps, rows
    # The rows that come before this chunk in its group, and those of the step just before it.
    Py_ssize_t rows_before, entering
    # Ends with a zero.
    Py_ssize_t active[MAX_CHUNK_ROWS + 1]
    lf_place places[MAX_CHUNK_ROWS]

cdef struct Worker:
    Job *job
    const Graph *graph
    const Direction *direction
    const Group *group
    int lane
    char *scratch
    lf_seat seat
    bint totals_started
    # The gradient whose columns were rounded last, in this piece of this chunk.
    const char *rounded_gradient
    # The weights that loop/bands.pxi has transformed, and where it keeps them.
    const char *filters_from[2]
    const char *filters_in[2]
    # The slices that this thread does.
    int first_slice, last_slice
    Chunk chunk
    # Each field at the chunk's first row, then at the current step's.
    lf_rows chunk_values[MAX_FIELDS]
    lf_rows chunk_gradients[MAX_FIELDS]
    lf_rows values[MAX_FIELDS]
    lf_rows gradients[MAX_FIELDS]

cdef struct Span:
    Py_ssize_t first, last


include "loop/layout.pxi"
include "loop/chunks.pxi"
include "loop/moves.pxi"
include "loop/bands.pxi"
include "loop/convolution.pxi"
include "loop/mixed.pxi"
include "loop/forward.pxi"
include "loop/overlap.pxi"
include "loop/turns.pxi"
include "loop/backward.pxi"


cdef void run_lane(Worker *w) noexcept nogil:
    cdef Job *job = w.job
    cdef int part = w.lane % job.plan.parts
    cdef Py_ssize_t index
    w.direction = &job.directions[w.lane // job.plan.parts]
    w.scratch = job.scratch + w.lane * job.lane_bytes
    w.totals_started = False
    w.filters_in[0] = w.filters_in[1] = NULL
    for index in range(job.part_starts[part], job.part_starts[part + 1]):
        begin_group(w, &job.groups[index], job.backward)
        if job.backward:
            zero_padding(w, w.direction.inputs, w.graph.input)
        else:
            zero_padding(w, w.direction.outputs, w.graph.output)
        while next_chunk(w, job.backward):
            if w.first_slice == w.last_slice or is_cancelled(w):
                return
            locate_fields(w)
            if job.backward:
                backward_chunk(w)
            else:
                forward_chunk(w)


cdef void run_member(void *argument, int member, int members) noexcept nogil:
    """A crew of threads shares each of its lanes, slice by slice."""
    cdef Job *job = <Job *>argument
    cdef int crew_size = min(job.plan.slices, members), crews = members // crew_size
    cdef int crew = member // crew_size
    cdef Worker w
    w.job, w.graph = job, job.graph
    w.seat = lf_seat(NULL, member % crew_size, crew_size, 0, 0)
    if crew_size > 1:
        w.seat.barrier, w.seat.started = &job.barriers[crew], nanoseconds()
        record_path(LF_SLICES)
    if 0 < crew < crews:
        record_path(LF_LANES)
    take_slices(&w)
    w.lane = crew
    while crew < crews and w.lane < job.direction_count * job.plan.parts:
        run_lane(&w)
        w.lane += crews


cdef void run_alone(Job *job) noexcept nogil:
    """For a thread that is already running a task."""
    run_member(job, 0, 1)


cdef void run_job(Job *job) noexcept nogil:
    cdef int crew
    if job.plan.slices > 1 or job.plan.takes_turns:
        memset(job.barriers, 0, job.plan.threads * sizeof(lf_barrier))
        for crew in range(job.plan.threads if forced_disbanding() else 0):
            fix_last_round(&job.barriers[crew], forced_disbanding())
    run_team(
        take_turns if job.plan.takes_turns else run_member, job, job.plan.threads,
        job.plan.cycles * job.plan.threads, poll_caller,
    )


cdef void read_tape(
    Job *job, int direction, int field, Py_ssize_t gate, lf_sequences target
) noexcept nogil:
    """Copy one gate of a kept field to its places in `target`."""
    cdef const Graph *graph = job.graph
    cdef Py_ssize_t index
    cdef Worker w
    w.job, w.graph, w.direction = job, graph, &job.directions[direction]
    w.scratch = job.scratch
    for index in range(job.part_starts[job.plan.parts]):
        begin_group(&w, &job.groups[index], False)
        while next_chunk(&w, False):
            locate_fields(&w)
            move_whole_rows(
                &w, STORE, field, columns_from(w.chunk_values[field], gate * graph.vector_bytes),
                &target, Span(0, w.chunk.rows),
            )
