# Cutting a group's steps into chunks, and pointing the fields at one.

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
    w.chunk.rows_before = group.rows * w.graph.pixels if at_end else 0


cdef inline void place_steps(
    const Worker *w, lf_place *places, Py_ssize_t active, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t row, step, time, way = -1 if w.direction.reverse else 1
    cdef Sequence sequence
    for row in range(active):
        sequence = w.group.sequences[row]
        time = first if way > 0 else sequence.length - 1 - first
        for step in range(count):
            places[step * active + row] = lf_place(sequence.index, time + way * step)


cdef bint next_chunk(Worker *w, bint backward) noexcept nogil:
    """Move to the next steps that fit a chunk, or to the ones before. False if none are left."""
    cdef Chunk *chunk = &w.chunk
    cdef const Group *group = w.group
    cdef Py_ssize_t capacity = w.job.plan.chunk_rows, end = group.sequences[0].length
    cdef Py_ssize_t active = group.live, rows = 0, step, count, index, pixels = w.graph.pixels
    if backward:
        end = chunk.first
        while chunk.first:
            active = active_at(group, chunk.first - 1, active)
            if rows + active > capacity:
                break
            rows += active
            chunk.first -= 1
        chunk.rows_before -= rows * pixels
    else:
        chunk.first += chunk.steps
        chunk.rows_before += chunk.rows

    active = active_at(group, chunk.first - 1, active)
    chunk.entering = active * pixels
    rows = 0
    step = chunk.first
    while step < end:
        active = active_at(group, step, active)
        # The steps that fit, until the next sequence ends.
        count = min(end, group.sequences[active - 1].length, step + (capacity - rows) // active)
        count -= step
        if count == 0:
            break
        place_steps(w, &chunk.places[rows], active, step, count)
        for index in range(step - chunk.first, step - chunk.first + count):
            chunk.active[index] = active * pixels
        rows, step = rows + count * active, step + count
    chunk.steps, chunk.rows = step - chunk.first, rows * pixels
    chunk.active[chunk.steps] = 0
    return rows > 0


cdef void poll_caller(void *job) noexcept nogil:
    lf_should_stop((<Job *>job).watch, 0)


cdef bint is_cancelled(Worker *w) noexcept nogil:
    if not lf_should_stop(w.job.watch, 0):
        return False
    if w.seat.members > 1:
        # Were this thread to leave now, the others would read rows that it never wrote.
        disband(&w.seat)
    return w.seat.members == 1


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
        elif is_private(job, field):
            value = private_rows(w, index)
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
