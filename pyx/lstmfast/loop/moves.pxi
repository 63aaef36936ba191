# Rows between callers' arrays and fields.

cdef enum Move:
    LOAD, ADD, STORE


cdef void move(
    Worker *w, Move how, int field, lf_rows rows, const lf_sequences *array, Span places,
    Span vectors,
) noexcept nogil:
    """Move some units between `rows`, from its first on, and the chunk's `places` in an array."""
    cdef const Field *own = &w.graph.fields[field]
    cdef Py_ssize_t lanes = w.graph.kernels.lanes, offset = vectors.first * w.graph.vector_bytes
    cdef Py_ssize_t width = min(vectors.last * lanes, own.units) - vectors.first * lanes
    cdef Py_ssize_t row = places.first, pixels = w.graph.pixels, count
    cdef const lf_place *place
    cdef lf_sequences part
    rows.data += offset
    while width > 0 and row < places.last:
        part = lf_sequences(array.data + offset, array.sequence_stride, array.time_stride)
        if pixels == 1:
            place, count = &w.chunk.places[row], places.last - row
        else:
            # One frame, as a sequence of pixels. They share one flag for resets.
            place = &w.chunk.places[row // pixels]
            part.data += place.sequence * part.sequence_stride + place.time * part.time_stride
            part.time_stride = (field != w.graph.resets) * own.units * w.graph.kernels.itemsize
            part.data += row % pixels * part.time_stride
            place, count = NULL, min(pixels - row % pixels, places.last - row)
        if how == STORE:
            w.graph.kernels.scatter(&part, rows, place, count, width, own.gates)
        else:
            w.graph.kernels.gather(rows, &part, place, count, width, how == ADD)
        rows.data += count * rows.stride
        row += count


cdef void move_own_units(
    Worker *w, Move how, int field, lf_rows rows, const lf_sequences *array, Py_ssize_t count
) noexcept nogil:
    move(w, how, field, rows, array, Span(0, count), own_vectors(w, w.graph.fields[field].vectors))


cdef void move_whole_rows(
    Worker *w, Move how, int field, lf_rows rows, const lf_sequences *array, Span places
) noexcept nogil:
    cdef Span vectors = Span(0, w.graph.fields[field].vectors)
    move(w, how, field, rows_from(rows, places.first), array, places, vectors)


cdef lf_rows rows_in_place(const Worker *w, const lf_sequences *array) noexcept nogil:
    """The chunk's rows in a caller's array, if a product can take them as they lie."""
    cdef const lf_place *places = &w.chunk.places[0]
    cdef Py_ssize_t rows = w.chunk.rows
    cdef Py_ssize_t stride = -array.time_stride if w.direction.reverse else array.time_stride
    if not (array.data and w.job.by_strips and w.graph.pixels * w.graph.taps == 1):
        return lf_rows(NULL, 0)
    if w.group.live > 1:
        # Sequences of one step are in order, but those without any may have left gaps.
        if w.job.steps > 1 or places[rows - 1].sequence - places[0].sequence != rows - 1:
            return lf_rows(NULL, 0)
        stride = array.sequence_stride
    if stride % CACHE_WAY == 0:
        return lf_rows(NULL, 0)
    return lf_rows(
        array.data + places.sequence * array.sequence_stride + places.time * array.time_stride,
        stride,
    )


cdef bint read_input_in_place(Worker *w) noexcept nogil:
    if not w.graph.multiplies_input_only or w.direction.tape or w.job.is_mixed:
        return False
    cdef lf_rows rows = rows_in_place(w, &w.direction.inputs)
    if rows.data:
        record_path(LF_READ_IN_PLACE)
        w.chunk_values[w.graph.input] = rows
    return rows.data != NULL


cdef void move_entering_states(Worker *w, Move how, const lf_rows *fields) noexcept nogil:
    cdef int number, state
    cdef lf_rows rows
    for number in range(w.graph.state_count):
        state = w.graph.states[number]
        rows = rows_from(fields[state], -w.chunk.entering)
        move_own_units(w, how, state, rows, &w.direction.states[number], w.chunk.active[0])


cdef void move_leaving_states(Worker *w, Move how, const lf_rows *fields) noexcept nogil:
    """Each sequence's state at the last of its steps in the chunk."""
    cdef Py_ssize_t step, first = 0, row = 0
    cdef int number, state
    cdef Span leaving
    if w.chunk.rows == w.chunk.steps * w.chunk.active[0]:
        # No sequence leaves before the last step.
        first = w.chunk.steps - 1
        row = first * w.chunk.active[0]
    for step in range(first, w.chunk.steps):
        leaving = Span(row + w.chunk.active[step + 1], row + w.chunk.active[step])
        row = leaving.last
        for number in range(w.graph.state_count if leaving.first < leaving.last else 0):
            state = w.graph.states[number]
            move(
                w, how, state, rows_from(fields[state], leaving.first),
                &w.direction.states[number], leaving, own_vectors(w, w.graph.fields[state].vectors),
            )


cdef void zero_padding(Worker *w, lf_sequences array, int field) noexcept nogil:
    cdef Span own = own_vectors(w, w.group.size)
    cdef Py_ssize_t row
    cdef Sequence sequence
    if w.group.rows == w.group.size * w.job.steps:
        return
    for row in range(own.first, own.last if array.data else 0):
        sequence = w.group.sequences[row]
        if sequence.length < w.job.steps:
            w.graph.kernels.copy(
                lf_rows(
                    array.data + sequence.index * array.sequence_stride
                    + sequence.length * array.time_stride,
                    array.time_stride,
                ),
                lf_rows(NULL, 0), w.job.steps - sequence.length,
                w.graph.fields[field].units * w.graph.pixels, False,
            )
