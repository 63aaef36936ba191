# A chunk, backward in time, and then its share of the weights' and the input's gradients.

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
    p.depth = target.columns
    p.left = rows_from(gradients[product.target], rows.first)
    p.left_depth_stride = w.graph.kernels.itemsize
    p.right = w.direction.transposed[product.parameter]
    p.right.data += vectors.first * p.right.strip_stride
    p.out = columns_from(
        rows_from(gradients[product.source], rows.first), vectors.first * w.graph.vector_bytes
    )
    p.start = p.out if adds else lf_rows(NULL, 0)
    p.descending, p.start_last, p.kind = descending, False, LF_FLOATS
    p.widest = w.job.plan.widest
    if w.graph.taps > 1:
        convolve(w, product, p, True)
    elif w.job.is_mixed and rounded_weights(w, product).transposed.data:
        multiply_back_rounded(w, p, rounded_weights(w, product).transposed, vectors.first)
    else:
        w.job.multiply(w.graph.kernels, &p)


cdef inline void apply_backward(
    Worker *w, const Equation *equations, int count, Py_ssize_t rows, Span vectors
) noexcept nogil:
    cdef lf_block block = lf_block(
        &w.values[0], &w.gradients[0], rows, vectors.first, vectors.last, True
    )
    cdef int index
    for index in range(count - 1 if vectors.first < vectors.last else -1, -1, -1):
        equations[index].backward(&equations[index].op, &block)


cdef inline void tighten_gradients(
    Worker *w, const Phase *phase, const lf_rows *gradients, Py_ssize_t rows
) noexcept nogil:
    """Left to the thread with the last slice, which has the last vector of units."""
    cdef const Field *target
    cdef int index, field
    for index in range(phase.product_count):
        if phase.products[index].loosens and w.first_slice < w.last_slice == w.job.plan.slices:
            field = phase.products[index].target
            target = &w.graph.fields[field]
            w.graph.kernels.tighten(
                tails_of(w.graph, target, gradients[field]), rows, target.gates, target.tail
            )


cdef inline void unwind_phase(
    Worker *w, const Phase *phase, Py_ssize_t rows, bint descending
) noexcept nogil:
    cdef const Product *product
    cdef const Field *source
    cdef int index, piece
    apply_backward(w, phase.epilogue, phase.epilogue_count, rows, own_vectors(w, phase.vectors))
    if phase.product_count == 0 and phase.norm_count == 0:
        return
    tighten_gradients(w, phase, w.gradients, rows)
    meet_crew(w)
    for index in range(phase.norm_count - 1, -1, -1):
        source = &w.graph.fields[phase.norms[index].op.operands[0]]
        apply_backward(w, &phase.norms[index], 1, rows, own_vectors(w, source.vectors))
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
                w, LOAD, index, w.chunk_gradients[index], &w.direction.outputs, w.chunk.rows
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
    cdef const Product *product
    cdef lf_strips totals
    cdef lf_rows source, gradient
    cdef lf_product p
    cdef Span own, strips
    cdef Py_ssize_t offset
    cdef int index
    for index in range(phase.product_count):
        product = &phase.products[index]
        own = share_of_target(w, product, piece)
        if own.first == own.last:
            continue
        strips = strips_of(&graph.fields[product.target], own)
        offset = strips.first * graph.vector_bytes
        source, gradient = w.chunk_values[product.source], w.chunk_gradients[product.target]
        totals = gradient_totals(w.job, w.lane, product.parameter)
        p.rows, p.depth = product.depth, w.chunk.rows
        p.strips, p.descending, p.start_last = strips.last - strips.first, False, True
        p.kind, p.widest = LF_FLOATS, w.job.plan.widest
        p.left, p.left_depth_stride = lf_rows(source.data, graph.kernels.itemsize), source.stride
        p.right = lf_strips(gradient.data + offset, gradient.stride, graph.vector_bytes)
        p.out = lf_rows(totals.data + offset, totals.depth_stride)
        p.start = p.out if w.totals_started else lf_rows(NULL, 0)
        if product.one_hot:
            graph.kernels.add_to_hot_rows(&p)
        elif graph.taps > 1:
            add_kernel_gradient(w, product, p)
        elif not add_rounded_gradient(w, p):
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
    cdef const Field *field = &graph.fields[graph.input]
    cdef int index
    for index in range(graph.hoisted.product_count):
        multiply_backward(
            w, &graph.hoisted.products[index], w.chunk_gradients, rows,
            Span(0, field.vectors), index > 0 or field.gradient_starts_at_zero, False,
        )
    move_whole_rows(
        w, STORE, graph.input, w.chunk_gradients[graph.input], &w.direction.inputs, rows
    )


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
    tighten_gradients(w, &graph.hoisted, w.chunk_gradients, w.chunk.rows)

    for number in range(graph.phase_count if w.job.weight_gradients else 0):
        align_previous_states(w, &graph.phases[number])
    meet_crew(w)
    for piece in range(w.first_slice, w.last_slice):
        if w.job.weight_gradients:
            w.rounded_gradient = NULL
            add_weight_gradients(w, &graph.hoisted, piece)
            for number in range(graph.phase_count):
                add_weight_gradients(w, &graph.phases[number], piece)
        if w.direction.inputs.data:
            store_input_gradient(w, piece)
    add_vector_gradients(w)
    w.totals_started = True
    meet_crew(w)
