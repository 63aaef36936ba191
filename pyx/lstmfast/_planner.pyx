"""How to divide a call among threads and into cache-sized pieces, from a model of its cycles."""

from libc.math cimport ceil
from libc.stdint cimport int64_t
from libc.string cimport memset

from ._program cimport STATE, STEP, Program
from ._runtime cimport (
    BY_ROWS, BY_UNITS, PLANNED, lf_barrier, lf_seat, meet, nanoseconds, run_team
)


cdef extern from "processor.h":
    long lf_cache_bytes(int level)

# What a plan depends on beside the work: bytes of cache, and the cycles of a meeting.
cdef struct Machine:
    double l1, l2, meeting

cdef double l1_bytes = lf_cache_bytes(1), l2_bytes = lf_cache_bytes(2)
cdef double USUAL_L1_BYTES = 48 << 10, USUAL_L2_BYTES = 1 << 20
# Cycles to read one vector from each level of cache.
cdef double L1_READ = 0.5, L2_READ = 1.35, L3_READ = 2.8
cdef double EQUATION_CYCLES = 5, STEP_CYCLES = 250
cdef double OVERLAPPED_SHARE = 0.75
# A fused step reads the weights again for every row, and its rows overlap less than a tile's.
cdef double FUSED_WEIGHT_CYCLES = 0.62, FUSED_ROW_CYCLES = 25
# Starting and ending a team: a fixed part, and about this many meetings.
cdef double TEAM_CYCLES = 9e3, TEAM_MEETINGS = 9
# A meeting of cores that share a cache, and the share of that for each vector that they exchange.
cdef double NEAR_MEETING_CYCLES = 500, SHARED_VECTOR_MEETINGS = 1 / 60.0
# A meeting in earnest also passes states between caches, and so costs more than a bare one.
cdef double CYCLES_PER_BARE_NANOSECOND = 14
cdef int64_t MEASUREMENT_LIFETIME = 100_000_000
cdef Py_ssize_t MAX_GROUP_SIZE = 96, AMORTISING_ROWS = 192
# Threads that take turns need several chunks, each with rows enough for whole tiles.
cdef Py_ssize_t TURNS = 8, MIN_TURN_ROWS = 12, MAX_TURN_ROWS = 48
# A thread that waited much longer for its turn would take that for a stall, and sleep.
cdef double MAX_TURN_CYCLES = 4e5

cdef int tile_width = 0, overlap = -1, fusion = -1, turn_taking = -1


def force(int widest=0, overlaps=None, fuses=None, takes_turns=None):
    """Overrule the most strips in a tile, and each of the other choices where it is possible."""
    global tile_width, overlap, fusion, turn_taking
    tile_width = max(widest, 0)
    overlap, fusion, turn_taking = [
        -1 if choice is None else bool(choice) for choice in (overlaps, fuses, takes_turns)
    ]


cdef inline bint choose(int forced, bint is_faster) noexcept nogil:
    return is_faster if forced < 0 else forced


def force_caches(long l1=0, long l2=0):
    """Overrule the bytes of cache that the system reports."""
    global l1_bytes, l2_bytes
    l1_bytes, l2_bytes = l1 or lf_cache_bytes(1), l2 or lf_cache_bytes(2)


def describe(
    Program program not None, Py_ssize_t sequences, Py_ssize_t steps, int threads,
    int directions=1, bint training=False,
):
    """The plan for a batch on the packed backend, as a dict."""
    cdef Work work = Work(directions, sequences, steps, sequences * steps, training, True)
    return plan_work(&program.graph, work, threads, PLANNED)


cdef double read_cycles(const Graph *graph, double vectors, Machine machine) noexcept nogil:
    cdef double size = vectors * graph.vector_bytes
    if size <= machine.l1:
        return vectors * L1_READ
    # Alternate steps walk the weights in opposite orders, so a cache's worth is always at hand.
    cdef double near = min(1.0, 0.7 * machine.l2 / size)
    return vectors * (near * L2_READ + (1 - near) * L3_READ)


cdef inline Py_ssize_t turn_rows(Work work) noexcept nogil:
    cdef Py_ssize_t rows = work.rows // TURNS // MIN_TURN_ROWS * MIN_TURN_ROWS
    return max(min(rows, MAX_TURN_ROWS), MIN_TURN_ROWS, work.sequences)


cdef double estimate(const Graph *graph, Work work, Plan *plan, Machine machine) noexcept nogil:
    """Also decides whether the steps overlap, and whether they are fused."""
    cdef double lanes = work.directions * plan.parts, meeting = machine.meeting
    cdef double rows = ceil(work.sequences / <double>plan.parts) * work.rows / work.sequences
    rows *= graph.pixels
    cdef double passes = max(<double>work.steps, rows / MAX_GROUP_SIZE)
    cdef double step_weights = graph.step_weights / plan.slices
    cdef double input_weights = graph.input_weights / plan.slices
    cdef double reading = passes * read_cycles(graph, step_weights, machine)
    cdef bint has_whole_rows = work.by_strips and plan.slices == 1
    plan.overlaps = graph.can_overlap and has_whole_rows and work.steps > 1 and choose(
        overlap, reading * OVERLAPPED_SHARE >= rows * step_weights / 2
    )
    cdef double stepping = passes * STEP_CYCLES * graph.phase_count + max(
        rows * step_weights / 2, reading * (OVERLAPPED_SHARE if plan.overlaps else 1)
    )
    cdef double fused = rows * (
        max(step_weights * FUSED_WEIGHT_CYCLES, reading / passes) + FUSED_ROW_CYCLES
    )
    plan.fuses = graph.fused != NULL and has_whole_rows and choose(fusion, fused < stepping)
    if plan.fuses:
        stepping = max(fused, passes * STEP_CYCLES / 2)
    stepping += rows * graph.pointwise * EQUATION_CYCLES / plan.slices
    cdef double turns, cycles = (
        stepping + max(rows * input_weights / 2, read_cycles(graph, input_weights, machine))
        + rows * (graph.fields[graph.input].vectors + graph.fields[graph.output].vectors)
    )
    if plan.takes_turns:
        turns = ceil(rows / turn_rows(work))
        cycles += (turns - 1) * max(
            0, read_cycles(graph, input_weights, machine) - turn_rows(work) * input_weights / 2
        )
        # Only the steps wait for each other, and the first turn overlaps with nothing.
        cycles = max(stepping + turns * meeting, cycles / 2) + (cycles - stepping) / turns
        if stepping / turns > MAX_TURN_CYCLES:
            cycles *= 2
    if plan.slices > 1:
        cycles += (passes * graph.meetings + 2 * ceil(rows / MAX_CHUNK_ROWS)) * meeting
        cycles += rows * SHARED_VECTOR_MEETINGS * meeting * (
            graph.fields[graph.input].vectors
            + graph.meetings * graph.fields[graph.output].vectors * (2.5 if work.training else 1)
        )
    if work.training:
        # Each lane sums weight gradients of its own, which are then added up.
        cycles += 2 * (step_weights + input_weights)
    cycles *= ceil(lanes * plan.slices / plan.threads)
    return cycles + (TEAM_CYCLES + TEAM_MEETINGS * meeting if plan.threads > 1 else 0)


cdef inline bint can_take_turns(const Graph *graph, Work work) noexcept nogil:
    """One group of sequences in inference, whose chunks pass on nothing but the state."""
    return (
        work.by_strips and not work.training and work.directions == graph.pixels == 1
        and graph.state_count and not graph.dropout_mask and work.sequences <= MAX_GROUP_SIZE
    )


cdef Plan best_division(
    const Graph *graph, Work work, int threads, Split split, Machine machine, int only_parts
) noexcept nogil:
    cdef Plan best = Plan(max(only_parts, 1), 1, 1, 0, 0, 0, False, False, False, 0)
    cdef Plan plan = best, by_turns = best
    cdef Py_ssize_t vectors = graph.fields[graph.output].vectors
    cdef int crews
    if graph.folds or (work.training and graph.taps > 1):
        # Patches fold into all units at once.
        vectors = 1
    if work.rows:
        best.cycles = estimate(graph, work, &best, machine)
    if work.rows == 0 or (split == PLANNED and best.cycles < 2 * TEAM_CYCLES):
        return best
    for plan.slices in range(1, 2 if split == BY_ROWS else min(threads, vectors) + 1):
        crews = threads // plan.slices
        for plan.parts in range(1, 2 if split == BY_UNITS else min(crews, work.sequences) + 1):
            plan.threads = min(crews, work.directions * plan.parts) * plan.slices
            plan.cycles = estimate(graph, work, &plan, machine)
            if only_parts in (0, plan.parts) and (plan.cycles < best.cycles or split != PLANNED):
                best = plan
    if threads > 1 and can_take_turns(graph, work):
        by_turns.threads, by_turns.takes_turns = 2, True
        by_turns.cycles = estimate(graph, work, &by_turns, machine)
        if choose(turn_taking, split == PLANNED and by_turns.cycles < best.cycles):
            return by_turns
    return best


cdef double meeting_cycles = NEAR_MEETING_CYCLES
cdef int64_t next_measurement = 0


cdef void time_meetings(void *barrier, int member, int members) noexcept nogil:
    global meeting_cycles, next_measurement
    cdef lf_seat seat = lf_seat(<lf_barrier *>barrier, member, members, 0, nanoseconds())
    cdef int64_t began, fastest = MEASUREMENT_LIFETIME
    for _ in range(4):
        began = nanoseconds()
        for _ in range(8):
            meet(&seat)
        fastest = min(fastest, nanoseconds() - began)
    if member == 0 and seat.members > 1:
        meeting_cycles = max(NEAR_MEETING_CYCLES, fastest / 8.0 * CYCLES_PER_BARE_NANOSECOND)
        next_measurement = nanoseconds() + MEASUREMENT_LIFETIME


cdef double current_meeting_cycles(int threads) noexcept nogil:
    """It is several times higher between dies, and a virtual machine's cores move among them."""
    cdef lf_barrier barrier
    if nanoseconds() > next_measurement:
        memset(&barrier, 0, sizeof(barrier))
        run_team(time_meetings, &barrier, threads, 0, NULL)
    # Only a team that is awake gets measured, so an old figure must not keep it asleep for good.
    cdef bint is_old = nanoseconds() > next_measurement + 10 * MEASUREMENT_LIFETIME
    return NEAR_MEETING_CYCLES if is_old else meeting_cycles


cdef Plan plan_work(const Graph *graph, Work work, int threads, Split split) noexcept nogil:
    # Parts and chunks set the order in which gradients are summed, and BLAS rounds differently on
    # any pieces. Those are planned for a usual machine, since the reported caches differ even
    # between the cores of one processor. For BLAS it has distant cores.
    cdef bint affects_results = work.training or not work.by_strips
    cdef Machine actual = Machine(l1_bytes, l2_bytes, NEAR_MEETING_CYCLES), assumed = actual
    if affects_results:
        assumed = Machine(
            USUAL_L1_BYTES, USUAL_L2_BYTES, NEAR_MEETING_CYCLES * (1 if work.by_strips else 4)
        )
    cdef Plan best = best_division(graph, work, threads, split, assumed, 0)
    cdef Py_ssize_t row_bytes = 0
    cdef int index
    # This machine, as it is just now, decides the rest.
    if split == PLANNED and work.by_strips and (best.threads > 1 or work.training):
        if best.threads > 1:
            actual.meeting = current_meeting_cycles(best.threads)
        best = best_division(
            graph, work, threads if best.threads > 1 else 1, split, actual,
            best.parts if work.training else 0,
        )

    # A pass over the depth should fit L1, where the next step begins by walking back.
    best.widest = 8 if best.overlaps or 8 * graph.deepest * graph.vector_bytes < l1_bytes else 4
    best.widest = tile_width or best.widest
    for index in range(graph.field_count):
        if graph.fields[index].kind in (STEP, STATE):
            row_bytes += graph.fields[index].stride * graph.pixels
    # A chunk's rows should stay in cache, yet be many enough to pay for reading the input's
    # weights, and in training for updating the weights' gradients.
    best.chunk_rows = <Py_ssize_t>(assumed.l2 / 3) // row_bytes
    if affects_results or graph.input_weights * graph.vector_bytes > assumed.l1:
        best.chunk_rows = max(best.chunk_rows, AMORTISING_ROWS // graph.pixels)
    if best.takes_turns:
        best.chunk_rows = turn_rows(work)
    cdef Py_ssize_t sequences = max((work.sequences + best.parts - 1) // best.parts, 1)
    cdef Py_ssize_t group_rows = MAX_GROUP_SIZE if graph.state_count else AMORTISING_ROWS
    best.group_size = min(sequences, max(group_rows // graph.pixels, 1))
    best.chunk_rows = min(
        max(best.chunk_rows, best.group_size), best.group_size * max(work.steps, 1), MAX_CHUNK_ROWS
    )
    return best
