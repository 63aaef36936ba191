# Where fields lie in the tape and the scratch, and which units are a thread's own.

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
            at[index] = reserve_rows(
                &end, field, field.stride * graph.pixels, group.rows, group.live
            )
    return end


cdef inline Py_ssize_t totals_stride(const Graph *graph, const Parameter *part) noexcept nogil:
    return (((part.units - 1) // graph.kernels.lanes + 1) * part.gates | 1) * graph.vector_bytes


cdef inline Py_ssize_t patch_stride(const Graph *graph, Py_ssize_t channels) noexcept nogil:
    return ((graph.taps * channels - 1) // graph.kernels.lanes + 2 | 1) * graph.vector_bytes


cdef inline Py_ssize_t patches_bytes(const Graph *graph) noexcept nogil:
    return PATCHES * patch_stride(graph, graph.patch_channels) if graph.taps > 1 else 0


cdef inline bint has_private_fields(const Job *job) noexcept nogil:
    return job.plan.slices > 1 and job.directions[0].tape == NULL


cdef inline bint is_private(const Job *job, const Field *field) noexcept nogil:
    """Whether each thread keeps its units in rows of its own. Side by side in one row, the cores'
    prefetchers would keep taking each other's lines."""
    return has_private_fields(job) and field.kind in (STEP, STATE) and not field.is_shared


cdef inline Py_ssize_t private_bytes(
    const Job *job, const Field *field, Py_ssize_t vectors, int slices
) noexcept nogil:
    """For this many slices and their vectors of units, each with a vector to spare in a row."""
    cdef Py_ssize_t rows = (job.plan.group_size + job.plan.chunk_rows) * job.graph.pixels
    return rows * (vectors * field.gates + slices) * job.graph.vector_bytes


cdef inline lf_rows private_rows(const Worker *w, int index) noexcept nogil:
    """Placed so that this thread's units have their usual columns."""
    cdef const Field *field = &w.graph.fields[index]
    cdef Span own = own_vectors(w, field.vectors)
    cdef Py_ssize_t stride = ((own.last - own.first) * field.gates | 1) * w.graph.vector_bytes
    return lf_rows(
        w.scratch + w.job.value_offsets[index]
        + private_bytes(w.job, field, own.first, w.first_slice)
        + w.job.plan.group_size * w.graph.pixels * stride
        - own.first * field.gates * w.graph.vector_bytes,
        stride,
    )


cdef Py_ssize_t lay_out_scratch(Job *job) noexcept nogil:
    """Place each lane's working fields, and return the size of all lanes' scratch."""
    cdef const Graph *graph = job.graph
    cdef Py_ssize_t end = 0, rows = job.plan.chunk_rows * graph.pixels
    cdef Py_ssize_t sequences = job.plan.group_size * graph.pixels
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
        elif is_private(job, field):
            job.value_offsets[index] = reserve(
                &end, private_bytes(job, field, field.vectors, job.plan.slices)
            )
        elif field.kind in (STEP, STATE, SEQUENCE) and not (has_tape and field.kept):
            job.value_offsets[index] = reserve_rows(&end, field, field.stride, rows, sequences)
    for index in range(graph.parameter_count if job.backward else 0):
        parameter = &graph.parameters[index]
        job.total_offsets[index] = reserve(&end, parameter.depth * totals_stride(graph, parameter))
    job.patches_offset = reserve(&end, job.plan.slices * patches_bytes(graph))
    job.band_bytes = band_area_bytes(job)
    job.bands_offset = reserve(&end, job.plan.slices * BAND_AREAS * job.band_bytes)
    job.words_bytes = (SPARE_ROWS + job.plan.chunk_rows) * graph.words_stride
    if job.is_mixed:
        job.words_bytes = lay_out_rounding(job)
    job.words_offset = reserve(&end, job.plan.slices * job.words_bytes)
    # Neighbouring lines are fetched in pairs, so lanes keep one apart.
    job.lane_bytes = end + CACHE_LINE
    return job.lane_bytes * (2 if job.plan.takes_turns else job.direction_count * job.plan.parts)


cdef lf_strips gradient_totals(const Job *job, int lane, int parameter) noexcept nogil:
    """Where a lane sums a parameter's gradient, in the row-major form of the packed parameter."""
    return lf_strips(
        job.scratch + lane * job.lane_bytes + job.total_offsets[parameter],
        totals_stride(job.graph, &job.graph.parameters[parameter]),
        job.graph.vector_bytes,
    )


cdef inline char *own_words(const Worker *w) noexcept nogil:
    return w.scratch + w.job.words_offset + w.first_slice * w.job.words_bytes


cdef inline lf_rows words_of(
    const Worker *w, const Phase *phase, const Product *product
) noexcept nogil:
    """Where this thread keeps the rounded source of an integer product."""
    cdef char *first_row = own_words(w) + SPARE_ROWS * w.graph.words_stride
    return lf_rows(first_row + product.words_offset, phase.words_stride)


cdef inline lf_rows rows_from(lf_rows rows, Py_ssize_t row) noexcept nogil:
    return lf_rows(rows.data + row * rows.stride, rows.stride)


cdef inline lf_rows columns_from(lf_rows rows, Py_ssize_t offset) noexcept nogil:
    if rows.data:
        rows.data += offset
    return rows


cdef inline Span strips_of(const Field *field, Span vectors) noexcept nogil:
    """The strips in which products see these vectors of units."""
    return Span(vectors.first * field.gates, min(vectors.last * field.gates, field.strips))


cdef inline lf_rows tails_of(const Graph *graph, const Field *field, lf_rows rows) noexcept nogil:
    return columns_from(rows, (field.vectors - 1) * field.gates * graph.vector_bytes)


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
            record_path(LF_DISBANDING)
            take_slices(w)


cdef inline Span own_vectors(const Worker *w, Py_ssize_t vectors) noexcept nogil:
    """The vectors of units in all of this thread's slices."""
    if w.first_slice == w.last_slice:
        return Span(0, 0)
    return Span(share(w, vectors, w.first_slice).first, share(w, vectors, w.last_slice - 1).last)
