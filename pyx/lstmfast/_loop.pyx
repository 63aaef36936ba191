"""The time loop: the one walk over groups, chunks, steps and phases, and its reverse.

A group's sequences are sorted by length, so the rows of a step are a prefix of those of the step
before. Fields hold the rows of a chunk of steps one after the other, with no padding in time. A
state's field has room in front for the step before the chunk. A reverse direction starts from each
sequence's own end, so that only the places of its rows differ.
"""

from libc.string cimport memset

from kernels cimport lf_block, lf_place, lf_product, lf_rows

from ._planner cimport MAX_CHUNK_ROWS
from ._program cimport (
    PREVIOUS, SEQUENCE, STATE, STEP, VECTOR, Equation, Field, Parameter, Phase, Product
)
from ._runtime cimport abandon, is_calling_thread, lf_seat, meet, nanoseconds, run_team

cdef enum:
    CACHE_LINE = 64
    POLL_NANOSECONDS = 100_000_000
    # The sums of a block of units should still be near when their epilogue runs.
    BLOCK_BYTES = 32 << 10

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
    bint is_caller, totals_started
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


# ---- Layout ----

cdef inline Py_ssize_t reserve(Py_ssize_t *end, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t start = end[0]
    end[0] += (size + CACHE_LINE - 1) & ~(CACHE_LINE - 1)
    return start


cdef inline Py_ssize_t reserve_rows(
    Py_ssize_t *end, const Field *field, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t sequences
) noexcept nogil:
    cdef Py_ssize_t lead = sequences * stride if field.kind == STATE else 0
    return lead + reserve(end, lead + (sequences if field.kind == SEQUENCE else rows) * stride)


cdef Py_ssize_t lay_out_tape(const Graph *graph, const Group *group, Py_ssize_t *at) noexcept nogil:
    """Place a group's kept fields, and return where the next group's begin."""
    cdef Py_ssize_t end = group.tape_offset
    cdef const Field *field
    cdef int index
    for index in range(graph.field_count):
        field = &graph.fields[index]
        if field.kept and field.kind != PREVIOUS:
            at[index] = reserve_rows(&end, field, field.stride, group.rows, group.live)
    return end


cdef inline Py_ssize_t totals_stride(const Graph *graph, const Parameter *part) noexcept nogil:
    return (((part.units - 1) // graph.kernels.lanes + 1) * part.gates | 1) * graph.vector_bytes


cdef Py_ssize_t lay_out_scratch(Job *job) noexcept nogil:
    """Place each lane's working fields, and return the size of all lanes' scratch."""
    cdef const Graph *graph = job.graph
    cdef Py_ssize_t end = 0, rows = job.plan.chunk_rows, sequences = job.plan.group_size
    cdef bint has_tape = job.directions[0].tape != NULL
    cdef const Field *field
    cdef const Parameter *parameter
    cdef int index
    for index in range(graph.field_count):
        field = &graph.fields[index]
        if job.backward:
            if field.has_gradient:
                job.gradient_offsets[index] = reserve_rows(
                    &end, field, field.gradient_stride, rows, sequences
                )
            elif field.kind == VECTOR:
                job.gradient_offsets[index] = reserve(&end, field.stride)
            elif field.kind == PREVIOUS:
                job.value_offsets[index] = reserve(&end, rows * field.stride)
        elif field.kind in (STEP, STATE, SEQUENCE) and not (has_tape and field.kept):
            job.value_offsets[index] = reserve_rows(&end, field, field.stride, rows, sequences)
    for index in range(graph.parameter_count if job.backward else 0):
        parameter = &graph.parameters[index]
        job.total_offsets[index] = reserve(&end, parameter.depth * totals_stride(graph, parameter))
    # Neighbouring lines are fetched in pairs, so lanes keep one apart.
    job.lane_bytes = end + CACHE_LINE
    return job.lane_bytes * job.direction_count * job.plan.parts


cdef lf_strips gradient_totals(const Job *job, int lane, int parameter) noexcept nogil:
    """Where a lane sums a parameter's gradient, in the row-major form of the packed parameter."""
    return lf_strips(
        job.scratch + lane * job.lane_bytes + job.total_offsets[parameter],
        totals_stride(job.graph, &job.graph.parameters[parameter]),
        job.graph.vector_bytes,
    )


cdef inline lf_rows rows_from(lf_rows rows, Py_ssize_t row) noexcept nogil:
    return lf_rows(rows.data + row * rows.stride, rows.stride)


cdef inline lf_rows columns_from(lf_rows rows, Py_ssize_t offset) noexcept nogil:
    if rows.data:
        rows.data += offset
    return rows


cdef inline Span share(const Worker *w, Py_ssize_t count, int piece) noexcept nogil:
    cdef int slices = w.job.plan.slices
    if slices == 1:
        return Span(0, count)
    return Span(count * piece // slices, count * (piece + 1) // slices)


cdef inline void take_slices(Worker *w) noexcept nogil:
    cdef int slices = w.job.plan.slices, members = w.seat.members
    w.first_slice = min(slices, slices * w.seat.member // members)
    w.last_slice = min(slices, slices * (w.seat.member + 1) // members)


cdef inline void meet_crew(Worker *w) noexcept nogil:
    if w.seat.members > 1:
        meet(&w.seat)
        if w.seat.members == 1:
            take_slices(w)


cdef inline Span own_vectors(const Worker *w, Py_ssize_t vectors) noexcept nogil:
    """The vectors of units in all of this thread's slices."""
    if w.first_slice == w.last_slice:
        return Span(0, 0)
    return Span(share(w, vectors, w.first_slice).first, share(w, vectors, w.last_slice - 1).last)


# ---- Chunks ----

cdef inline Py_ssize_t active_at(
    const Group *group, Py_ssize_t step, Py_ssize_t near
) noexcept nogil:
    """The count of sequences that reach `step`, searching from `near`."""
    while near < group.live and group.sequences[near].length > step:
        near += 1
    while near and group.sequences[near - 1].length <= step:
        near -= 1
    return near


cdef void begin_group(Worker *w, const Group *group, bint at_end) noexcept nogil:
    w.group = group
    w.chunk.steps = w.chunk.rows = 0
    w.chunk.first = group.sequences[0].length if at_end else 0
    w.chunk.rows_before = group.rows if at_end else 0


cdef bint next_chunk(Worker *w, bint backward) noexcept nogil:
    """Move to the next steps that fit a chunk, or to the ones before. False if none are left."""
    cdef Chunk *chunk = &w.chunk
    cdef const Group *group = w.group
    cdef Py_ssize_t capacity = w.job.plan.chunk_rows, end = group.sequences[0].length
    cdef Py_ssize_t active = group.live, rows = 0, step, row
    if backward:
        end = chunk.first
        while chunk.first:
            active = active_at(group, chunk.first - 1, active)
            if rows + active > capacity:
                break
            rows += active
            chunk.first -= 1
        chunk.rows_before -= rows
    else:
        chunk.first += chunk.steps
        chunk.rows_before += chunk.rows

    active = chunk.entering = active_at(group, chunk.first - 1, active)
    rows = 0
    step = chunk.first
    while step < end:
        active = active_at(group, step, active)
        if rows + active > capacity:
            break
        for row in range(active):
            chunk.places[rows + row] = lf_place(
                group.sequences[row].index,
                group.sequences[row].length - 1 - step if w.direction.reverse else step,
            )
        chunk.active[step - chunk.first] = active
        rows += active
        step += 1
    chunk.steps, chunk.rows = step - chunk.first, rows
    chunk.active[chunk.steps] = 0
    return rows > 0


cdef void poll_caller(void *argument) noexcept nogil:
    cdef Job *job = <Job *>argument
    if job.interrupted and not job.cancelled and nanoseconds() > job.next_poll:
        job.cancelled = job.next_poll != 0 and job.interrupted(job.caller)
        job.next_poll = nanoseconds() + POLL_NANOSECONDS


cdef bint is_cancelled(Worker *w) noexcept nogil:
    cdef Job *job = w.job
    if w.is_caller:
        poll_caller(job)
    if job.cancelled and w.seat.members > 1:
        abandon(&w.seat)
    return job.cancelled


cdef void locate_fields(Worker *w) noexcept nogil:
    cdef const Job *job = w.job
    cdef const Field *field
    cdef char *tape = w.direction.tape
    cdef lf_rows value, gradient
    cdef Py_ssize_t taped_at[MAX_FIELDS]
    cdef int index
    if tape:
        lay_out_tape(w.graph, w.group, taped_at)
    for index in range(w.graph.field_count):
        field = &w.graph.fields[index]
        value = gradient = lf_rows(NULL, 0)
        if field.kind == PREVIOUS:
            value, gradient = w.chunk_values[field.link], w.chunk_gradients[field.link]
        elif field.kind == VECTOR:
            value.data = w.direction.weights[field.link].data
            if job.backward:
                gradient.data = w.scratch + job.gradient_offsets[index]
        elif tape and field.kept:
            value = lf_rows(tape + taped_at[index], field.stride)
            if field.kind != SEQUENCE:
                value = rows_from(value, w.chunk.rows_before)
        elif index and not job.backward:
            value = lf_rows(w.scratch + job.value_offsets[index], field.stride)
        if job.backward and field.has_gradient:
            gradient = lf_rows(w.scratch + job.gradient_offsets[index], field.gradient_stride)
        w.values[index] = w.chunk_values[index] = value
        w.gradients[index] = w.chunk_gradients[index] = gradient


cdef inline void point_at_step(
    const Graph *graph, lf_rows *step, const lf_rows *chunk, Py_ssize_t row, Py_ssize_t entering
) noexcept nogil:
    cdef int index
    for index in range(1, graph.field_count):
        if graph.fields[index].kind == PREVIOUS:
            step[index].data = chunk[index].data + (row - entering) * chunk[index].stride
        elif graph.fields[index].kind != SEQUENCE:
            step[index].data = chunk[index].data + row * chunk[index].stride


# ---- Between callers' arrays and fields ----

cdef enum Move:
    LOAD, ADD, STORE


cdef void move(
    Worker *w, Move how, int field, lf_rows rows, lf_sequences array, Span places, Span vectors
) noexcept nogil:
    """Move some units between `rows`, from its first on, and the chunk's `places` in an array."""
    cdef Py_ssize_t lanes = w.graph.kernels.lanes, offset = vectors.first * w.graph.vector_bytes
    cdef Py_ssize_t width = min(vectors.last * lanes, w.graph.fields[field].units)
    cdef Py_ssize_t count = places.last - places.first
    width -= vectors.first * lanes
    if width <= 0 or count == 0:
        return
    array.data += offset
    rows.data += offset
    if how == STORE:
        w.graph.kernels.scatter(array, rows, &w.chunk.places[places.first], count, width, 1)
    else:
        w.graph.kernels.gather(rows, array, &w.chunk.places[places.first], count, width, how == ADD)


cdef void move_own_units(
    Worker *w, Move how, int field, lf_rows rows, lf_sequences array, Py_ssize_t count
) noexcept nogil:
    move(w, how, field, rows, array, Span(0, count), own_vectors(w, w.graph.fields[field].vectors))


cdef void move_whole_rows(
    Worker *w, Move how, int field, lf_rows rows, lf_sequences array, Span places
) noexcept nogil:
    cdef Span vectors = Span(0, w.graph.fields[field].vectors)
    move(w, how, field, rows_from(rows, places.first), array, places, vectors)


cdef void move_entering_states(Worker *w, Move how, const lf_rows *fields) noexcept nogil:
    cdef int number, state
    cdef lf_rows rows
    for number in range(w.graph.state_count):
        state = w.graph.states[number]
        rows = rows_from(fields[state], -w.chunk.entering)
        move_own_units(w, how, state, rows, w.direction.states[number], w.chunk.active[0])


cdef void move_leaving_states(Worker *w, Move how, const lf_rows *fields) noexcept nogil:
    """Each sequence's state at the last of its steps in the chunk."""
    cdef Py_ssize_t step, row = 0
    cdef int number, state
    cdef Span leaving
    for step in range(w.chunk.steps):
        leaving = Span(row + w.chunk.active[step + 1], row + w.chunk.active[step])
        row = leaving.last
        for number in range(w.graph.state_count if leaving.first < leaving.last else 0):
            state = w.graph.states[number]
            move(
                w, how, state, rows_from(fields[state], leaving.first), w.direction.states[number],
                leaving, own_vectors(w, w.graph.fields[state].vectors),
            )


cdef void zero_padding(Worker *w, lf_sequences array, int field) noexcept nogil:
    cdef Span own = own_vectors(w, w.group.size)
    cdef Py_ssize_t row
    cdef Sequence sequence
    for row in range(own.first, own.last if array.data else 0):
        sequence = w.group.sequences[row]
        if sequence.length < w.job.steps:
            w.graph.kernels.copy(
                lf_rows(
                    array.data + sequence.index * array.sequence_stride
                    + sequence.length * array.time_stride,
                    array.time_stride,
                ),
                lf_rows(NULL, 0), w.job.steps - sequence.length, w.graph.fields[field].units, False,
            )


# ---- Forward ----

cdef inline void multiply_forward(
    Worker *w, const Product *product, const lf_rows *fields, Py_ssize_t rows, Span vectors,
    bint descending,
) noexcept nogil:
    cdef Py_ssize_t gates = w.graph.fields[product.target].gates, strip = vectors.first * gates
    cdef lf_product p
    p.rows, p.strips = rows, (vectors.last - vectors.first) * gates
    p.depth = product.depth
    p.left, p.left_depth_stride = fields[product.source], w.graph.kernels.itemsize
    p.right = w.direction.weights[product.parameter]
    p.right.data += strip * p.right.strip_stride
    p.start = columns_from(fields[product.start], strip * w.graph.vector_bytes)
    p.out = columns_from(fields[product.target], strip * w.graph.vector_bytes)
    p.descending, p.start_last = descending, False
    if product.one_hot:
        w.graph.kernels.look_up(&p)
    else:
        w.job.multiply(w.graph.kernels, &p)


cdef inline void run_phase(
    Worker *w, const Phase *phase, const lf_rows *fields, Py_ssize_t rows, Span own, bint descending
) noexcept nogil:
    cdef Py_ssize_t size = own.last - own.first, blocks = 1, gates, turn
    cdef lf_block block = lf_block(fields, NULL, rows, 0, 0)
    cdef int index
    if size == 0:
        return
    if w.job.by_strips and phase.product_count and phase.epilogue_count and not phase.norm_count:
        gates = w.graph.fields[phase.products[0].target].gates
        if rows * size * gates * w.graph.vector_bytes > BLOCK_BYTES:
            # Whole tiles' worth of strips.
            size = max(BLOCK_BYTES // (rows * 4 * w.graph.vector_bytes), 1)
            size = size if gates == 4 else (size + 3) & ~3
            blocks = (own.last - own.first + size - 1) // size
    for turn in range(blocks):
        block.first = own.first + (blocks - 1 - turn if descending else turn) * size
        block.last = min(block.first + size, own.last)
        for index in range(phase.product_count):
            multiply_forward(
                w, &phase.products[index], fields, rows, Span(block.first, block.last), descending
            )
        for index in range(phase.norm_count):
            phase.norms[index].forward(&phase.norms[index].op, &block)
        for index in range(phase.epilogue_count):
            phase.epilogue[index].forward(&phase.epilogue[index].op, &block)


cdef void load_chunk(Worker *w) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef const Direction *direction = w.direction
    cdef Span rows = own_vectors(w, w.chunk.rows)
    move_whole_rows(w, LOAD, graph.input, w.chunk_values[graph.input], direction.inputs, rows)
    if graph.resets:
        move_whole_rows(w, LOAD, graph.resets, w.chunk_values[graph.resets], direction.resets, rows)
    if w.chunk.first == 0 and graph.dropout_mask:
        move_own_units(
            w, LOAD, graph.dropout_mask, w.chunk_values[graph.dropout_mask], direction.dropout_mask,
            w.group.live,
        )
    if w.chunk.first == 0 or direction.tape == NULL:
        move_entering_states(w, LOAD, w.chunk_values)


cdef void forward_chunk(Worker *w) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef const Phase *phase = &graph.hoisted
    cdef Py_ssize_t step, rows, row = 0, entering = w.chunk.entering
    cdef int number, piece
    load_chunk(w)
    meet_crew(w)
    for piece in range(w.first_slice, w.last_slice):
        run_phase(w, phase, w.chunk_values, w.chunk.rows, share(w, phase.vectors, piece), False)

    for step in range(w.chunk.steps):
        rows = w.chunk.active[step]
        point_at_step(graph, w.values, w.chunk_values, row, entering)
        for number in range(graph.phase_count):
            phase = &graph.phases[number]
            if phase.product_count or phase.norm_count:
                meet_crew(w)
            for piece in range(w.first_slice, w.last_slice):
                run_phase(
                    w, phase, w.values, rows, share(w, phase.vectors, piece),
                    (w.chunk.first + step) & 1,
                )
        row, entering = row + rows, rows

    if w.direction.outputs.data:
        move_own_units(
            w, STORE, graph.output, w.chunk_values[graph.output], w.direction.outputs, w.chunk.rows
        )
    move_leaving_states(w, STORE, w.chunk_values)
    meet_crew(w)


# ---- Backward ----

cdef inline void multiply_backward(
    Worker *w, const Product *product, const lf_rows *gradients, Span rows, Span vectors,
    bint adds, bint descending,
) noexcept nogil:
    """The gradient of some rows and units of a product's source."""
    cdef const Field *target = &w.graph.fields[product.target]
    cdef lf_product p
    p.rows, p.strips = rows.last - rows.first, vectors.last - vectors.first
    if p.rows == 0 or p.strips == 0:
        return
    p.depth = target.vectors * target.gates * w.graph.kernels.lanes
    p.left = rows_from(gradients[product.target], rows.first)
    p.left_depth_stride = w.graph.kernels.itemsize
    p.right = w.direction.transposed[product.parameter]
    p.right.data += vectors.first * p.right.strip_stride
    p.out = columns_from(
        rows_from(gradients[product.source], rows.first), vectors.first * w.graph.vector_bytes
    )
    p.start = p.out if adds else lf_rows(NULL, 0)
    p.descending, p.start_last = descending, False
    w.job.multiply(w.graph.kernels, &p)


cdef inline void apply_backward(
    Worker *w, const Equation *equations, int count, Py_ssize_t rows, Span vectors
) noexcept nogil:
    cdef lf_block block = lf_block(&w.values[0], &w.gradients[0], rows, vectors.first, vectors.last)
    cdef int index
    for index in range(count - 1 if vectors.first < vectors.last else -1, -1, -1):
        equations[index].backward(&equations[index].op, &block)


cdef inline void unwind_phase(
    Worker *w, const Phase *phase, Py_ssize_t rows, bint descending
) noexcept nogil:
    cdef const Product *product
    cdef int index, piece
    apply_backward(w, phase.epilogue, phase.epilogue_count, rows, own_vectors(w, phase.vectors))
    if phase.product_count == 0 and phase.norm_count == 0:
        return
    meet_crew(w)
    apply_backward(w, phase.norms, phase.norm_count, rows, own_vectors(w, phase.vectors))
    for piece in range(w.first_slice, w.last_slice):
        for index in range(phase.product_count):
            product = &phase.products[index]
            multiply_backward(
                w, product, w.gradients, Span(0, rows),
                share(w, w.graph.fields[product.source].vectors, piece), True, descending,
            )


cdef void copy_own_units(
    Worker *w, const Field *field, lf_rows target, lf_rows source, Py_ssize_t rows, bint add=False
) noexcept nogil:
    cdef Span own = own_vectors(w, field.vectors)
    cdef Py_ssize_t offset = own.first * field.gates * w.graph.vector_bytes
    w.graph.kernels.copy(
        columns_from(target, offset), columns_from(source, offset), rows,
        (own.last - own.first) * field.gates * w.graph.kernels.lanes, add,
    )


cdef void seed_gradients(Worker *w) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef const Field *field
    cdef Py_ssize_t lead, rows
    cdef bint is_given
    cdef int index
    for index in range(graph.field_count):
        field = &graph.fields[index]
        is_given = index == graph.output and w.direction.outputs.data != NULL
        if is_given:
            move_own_units(
                w, LOAD, index, w.chunk_gradients[index], w.direction.outputs, w.chunk.rows
            )
        if field.kind == VECTOR:
            copy_own_units(w, field, w.chunk_gradients[index], lf_rows(NULL, 0), 1)
        elif field.gradient_starts_at_zero:
            lead = w.chunk.entering if field.kind == STATE else 0
            rows = lead if is_given else lead + w.chunk.rows
            copy_own_units(
                w, field, rows_from(w.chunk_gradients[index], -lead), lf_rows(NULL, 0), rows
            )
    move_leaving_states(w, ADD, w.chunk_gradients)


cdef void align_previous_states(Worker *w, const Phase *phase) noexcept nogil:
    """Give the products that read a previous state one row of it for each row of the chunk."""
    cdef Chunk *chunk = &w.chunk
    cdef const Field *field
    cdef lf_rows state, aligned
    cdef Py_ssize_t step, row, entering
    cdef int index, source
    for index in range(phase.product_count):
        source = phase.products[index].source
        field = &w.graph.fields[source]
        if field.kind != PREVIOUS:
            continue
        state = w.chunk_values[field.link]
        if chunk.active[chunk.steps - 1] == chunk.entering:
            w.chunk_values[source] = rows_from(state, -chunk.entering)
            continue
        aligned = lf_rows(w.scratch + w.job.value_offsets[source], field.stride)
        row, entering = 0, chunk.entering
        for step in range(chunk.steps):
            copy_own_units(
                w, field, rows_from(aligned, row), rows_from(state, row - entering),
                chunk.active[step],
            )
            entering = chunk.active[step]
            row += entering
        w.chunk_values[source] = aligned


cdef void add_weight_gradients(Worker *w, const Phase *phase, int piece) noexcept nogil:
    """totals += sourceᵀ · gradient over the chunk's rows; a bias has a source of ones."""
    cdef const Graph *graph = w.graph
    cdef Span own = share(w, phase.vectors, piece)
    cdef const Product *product
    cdef lf_strips totals
    cdef lf_rows source, gradient
    cdef lf_product p
    cdef Py_ssize_t gates, offset
    cdef int index
    for index in range(phase.product_count if own.first < own.last else 0):
        product = &phase.products[index]
        gates = graph.fields[product.target].gates
        offset = own.first * gates * graph.vector_bytes
        source, gradient = w.chunk_values[product.source], w.chunk_gradients[product.target]
        totals = gradient_totals(w.job, w.lane, product.parameter)
        p.rows, p.depth = product.depth, w.chunk.rows
        p.strips, p.descending, p.start_last = (own.last - own.first) * gates, False, True
        p.left, p.left_depth_stride = lf_rows(source.data, graph.kernels.itemsize), source.stride
        p.right = lf_strips(gradient.data + offset, gradient.stride, graph.vector_bytes)
        p.out = lf_rows(totals.data + offset, totals.depth_stride)
        p.start = p.out if w.totals_started else lf_rows(NULL, 0)
        if product.one_hot:
            graph.kernels.add_to_hot_rows(&p)
        else:
            w.job.multiply(graph.kernels, &p)
        if graph.fields[product.start].kind == VECTOR:
            p.rows, p.left, p.left_depth_stride = 1, lf_rows(<char *>graph.kernels.one, 0), 0
            p.start = p.out = columns_from(w.chunk_gradients[product.start], offset)
            graph.kernels.multiply(&p)


cdef void add_vector_gradients(Worker *w) noexcept nogil:
    cdef const Field *field
    cdef int index
    for index in range(w.graph.field_count):
        field = &w.graph.fields[index]
        if field.kind == VECTOR:
            copy_own_units(
                w, field, lf_rows(gradient_totals(w.job, w.lane, field.link).data, 0),
                w.chunk_gradients[index], 1, w.totals_started,
            )


cdef void store_input_gradient(Worker *w, int piece) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef Span rows = share(w, w.chunk.rows, piece)
    cdef int index
    for index in range(graph.hoisted.product_count):
        multiply_backward(
            w, &graph.hoisted.products[index], w.chunk_gradients, rows,
            Span(0, graph.fields[graph.input].vectors), index > 0, False,
        )
    move_whole_rows(w, STORE, graph.input, w.chunk_gradients[graph.input], w.direction.inputs, rows)


cdef void backward_chunk(Worker *w) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef Py_ssize_t step, rows, entering, row = w.chunk.rows
    cdef int number, piece
    seed_gradients(w)
    for step in range(w.chunk.steps - 1, -1, -1):
        rows = w.chunk.active[step]
        entering = w.chunk.active[step - 1] if step else w.chunk.entering
        row -= rows
        point_at_step(graph, w.values, w.chunk_values, row, entering)
        point_at_step(graph, w.gradients, w.chunk_gradients, row, entering)
        for number in range(graph.phase_count - 1, -1, -1):
            unwind_phase(w, &graph.phases[number], rows, (w.chunk.first + step) & 1)
    move_entering_states(w, STORE, w.chunk_gradients)

    for number in range(graph.phase_count if w.job.weight_gradients else 0):
        align_previous_states(w, &graph.phases[number])
    meet_crew(w)
    for piece in range(w.first_slice, w.last_slice):
        if w.job.weight_gradients:
            add_weight_gradients(w, &graph.hoisted, piece)
            for number in range(graph.phase_count):
                add_weight_gradients(w, &graph.phases[number], piece)
        if w.direction.inputs.data:
            store_input_gradient(w, piece)
    add_vector_gradients(w)
    w.totals_started = True
    meet_crew(w)


# ---- Lanes and threads ----

cdef void run_lane(Worker *w) noexcept nogil:
    cdef Job *job = w.job
    cdef int part = w.lane % job.plan.parts
    cdef Py_ssize_t index
    w.direction = &job.directions[w.lane // job.plan.parts]
    w.scratch = job.scratch + w.lane * job.lane_bytes
    w.totals_started = False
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
    w.is_caller = member == 0 and job.interrupted != NULL and is_calling_thread()
    w.seat = lf_seat(NULL, member % crew_size, crew_size, 0, 0)
    if crew_size > 1:
        w.seat.barrier, w.seat.started = &job.barriers[crew], nanoseconds()
    take_slices(&w)
    w.lane = crew
    while crew < crews and w.lane < job.direction_count * job.plan.parts:
        run_lane(&w)
        w.lane += crews


cdef void run_alone(Job *job) noexcept nogil:
    """For a thread that is already running a task."""
    run_member(job, 0, 1)


cdef void run_job(Job *job) noexcept nogil:
    if job.plan.slices > 1:
        memset(job.barriers, 0, job.plan.threads * sizeof(lf_barrier))
    run_team(run_member, job, job.plan.threads, job.plan.cycles * job.plan.threads, poll_caller)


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
            graph.kernels.scatter(
                target, columns_from(w.chunk_values[field], gate * graph.vector_bytes),
                w.chunk.places, w.chunk.rows, graph.fields[field].units, graph.fields[field].gates,
            )
