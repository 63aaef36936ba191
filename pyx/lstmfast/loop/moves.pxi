# Rows between callers' arrays and fields.

cdef enum Move:
    LOAD, ADD, STORE


cdef inline void move_rows(
    Worker *w, Move how, int field, lf_rows rows, lf_sequences array, const lf_place *places,
    Py_ssize_t count, Py_ssize_t width,
) noexcept nogil:
    if how == STORE:
        w.graph.kernels.scatter(array, rows, places, count, width, w.graph.fields[field].gates)
    else:
        w.graph.kernels.gather(rows, array, places, count, width, how == ADD)


cdef void move_pixels(
    Worker *w, Move how, int field, lf_rows rows, lf_sequences array, Span wanted, Py_ssize_t width
) noexcept nogil:
    """Each frame moves as a sequence of pixels, which share one flag for resets."""
    cdef Py_ssize_t pixels = w.graph.pixels, pixel, count
    cdef lf_sequences frame = lf_sequences(NULL, 0, 0)
    cdef lf_place place
    if field != w.graph.resets:
        frame.time_stride = w.graph.fields[field].units * w.graph.kernels.itemsize
    while wanted.first < wanted.last:
        place, pixel = w.chunk.places[wanted.first // pixels], wanted.first % pixels
        count = min(pixels - pixel, wanted.last - wanted.first)
        frame.data = (
            array.data + place.sequence * array.sequence_stride + place.time * array.time_stride
            + pixel * frame.time_stride
        )
        move_rows(w, how, field, rows, frame, NULL, count, width)
        rows = rows_from(rows, count)
        wanted.first += count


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
    if w.graph.pixels == 1:
        move_rows(w, how, field, rows, array, &w.chunk.places[places.first], count, width)
    else:
        move_pixels(w, how, field, rows, array, places, width)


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
                lf_rows(NULL, 0), w.job.steps - sequence.length,
                w.graph.fields[field].units * w.graph.pixels, False,
            )
