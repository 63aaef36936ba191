# A chunk, forward in time.

cdef inline int kind_of(const Worker *w, const Product *integer_product) noexcept nogil:
    return integer_product.kind + LF_DOT * w.job.has_dot


cdef inline Py_ssize_t mirror_of(const Worker *w, const Product *product) noexcept nogil:
    return product.mirrored if w.job.by_strips and not is_rounded_forward(w, product) else 0


cdef inline void multiply_forward(
    Worker *w, const Phase *phase, const Product *product, const lf_rows *fields, Py_ssize_t rows,
    Span vectors, Span depth, bint descending,
) noexcept nogil:
    """For units on one side of the mirror, the terms at these places in their order of summing."""
    cdef const Field *target = &w.graph.fields[product.target]
    cdef Span strips = strips_of(target, vectors)
    cdef Py_ssize_t column = strips.first * w.graph.vector_bytes, entry = depth.first
    cdef bint is_mirrored = vectors.first < mirror_of(w, product)
    cdef lf_product p
    p.rows, p.strips, p.depth = rows, strips.last - strips.first, depth.last - depth.first
    p.left, p.left_depth_stride = fields[product.source], w.graph.kernels.itemsize
    p.right = w.direction.weights[product.parameter]
    if is_mirrored:
        entry = product.depth - 1 - entry
    p.left.data += entry * p.left_depth_stride
    p.right.data += entry * p.right.depth_stride + strips.first * p.right.strip_stride
    if is_mirrored:
        p.left_depth_stride, p.right.depth_stride = -p.left_depth_stride, -p.right.depth_stride
    p.start = columns_from(fields[product.target if depth.first else product.start], column)
    p.out = columns_from(fields[product.target], column)
    p.descending, p.start_last, p.kind, p.widest = descending, False, LF_FLOATS, w.job.plan.widest
    if product.kind != LF_FLOATS:
        p.left, p.kind = words_of(w, phase, product), kind_of(w, product)
    if product.one_hot:
        record_path(LF_LOOK_UP)
        w.graph.kernels.look_up(&p)
    elif w.graph.taps > 1:
        convolve(w, product, p, False)
    elif is_rounded_forward(w, product):
        multiply_rounded_rows(
            w, p, product - phase.products, rounded_weights(w, product).forward, strips.first
        )
    else:
        w.job.multiply(w.graph.kernels, &p)
    if product.loosens and vectors.last == target.vectors and depth.last == product.depth:
        w.graph.kernels.loosen(
            tails_of(w.graph, target, fields[product.target]), rows, target.gates, target.tail
        )


cdef inline void multiply_units(
    Worker *w, const Phase *phase, const Product *product, const lf_rows *fields, Py_ssize_t rows,
    Span vectors, bint descending,
) noexcept nogil:
    cdef Py_ssize_t mirror = mirror_of(w, product)
    cdef Span depth = Span(0, product.depth), low = Span(vectors.first, mirror), high
    if vectors.first < mirror < vectors.last:
        high = Span(mirror, vectors.last)
        vectors = low if descending else high
        multiply_forward(
            w, phase, product, fields, rows, high if descending else low, depth, descending
        )
    multiply_forward(w, phase, product, fields, rows, vectors, depth, descending)


cdef inline void run_equations(
    const Worker *w, const Phase *phase, const lf_rows *fields, Py_ssize_t rows, Span vectors
) noexcept nogil:
    cdef bint has_tape = w.direction.tape != NULL
    cdef lf_block block = lf_block(fields, NULL, rows, vectors.first, vectors.last, has_tape)
    cdef int index
    for index in range(phase.norm_count):
        phase.norms[index].forward(&phase.norms[index].op, &block)
    for index in range(phase.epilogue_count):
        phase.epilogue[index].forward(&phase.epilogue[index].op, &block)


cdef void round_sources(
    Worker *w, const Phase *phase, const lf_rows *fields, Py_ssize_t rows
) noexcept nogil:
    """Each thread rounds whole rows for itself, which is cheaper than another meeting."""
    cdef const Product *product
    cdef lf_rounding rounding
    cdef int index
    for index in range(phase.product_count):
        product = &phase.products[index]
        if is_rounded_forward(w, product):
            round_rows(
                w, index, fields[product.source], rows, product.depth,
                rounded_weights(w, product).column_scales,
            )
        elif product.kind != LF_FLOATS:
            rounding.kind, rounding.rows = kind_of(w, product), rows
            rounding.width, rounding.words = w.graph.fields[product.source].units, product.depth
            rounding.target, rounding.source = words_of(w, phase, product), fields[product.source]
            rounding.column_scales = w.direction.weights[product.column_scales].data
            rounding.spare = own_words(w)
            w.graph.kernels.quantize(&rounding)


cdef inline void run_phase(
    Worker *w, const Phase *phase, const lf_rows *fields, Py_ssize_t rows, Span own, bint descending
) noexcept nogil:
    cdef Py_ssize_t size = own.last - own.first, blocks = 1, gates, turn
    cdef Span block
    cdef int index
    if size == 0:
        return
    if phase.words_stride or w.job.is_mixed:
        round_sources(w, phase, fields, rows)
    if w.job.by_strips and phase.product_count and phase.epilogue_count and not phase.norm_count:
        gates = w.graph.fields[phase.products[0].target].gates
        # A convolution would unfold its patches again for each block.
        if rows * size * gates * w.graph.vector_bytes > BLOCK_BYTES and w.graph.taps == 1:
            # Whole tiles' worth of strips.
            size = max(BLOCK_BYTES // (rows * 4 * w.graph.vector_bytes), 1)
            size = size if gates == 4 else (size + 3) & ~3
            blocks = (own.last - own.first + size - 1) // size
            if blocks > 1:
                record_path(LF_UNIT_BLOCKS)
    for turn in range(blocks):
        block.first = own.first + (blocks - 1 - turn if descending else turn) * size
        block.last = min(block.first + size, own.last)
        for index in range(phase.product_count):
            multiply_units(w, phase, &phase.products[index], fields, rows, block, descending)
        run_equations(w, phase, fields, rows, block)


cdef inline Span share_of_target(const Worker *w, const Product *product, int piece) noexcept nogil:
    return share(w, w.graph.fields[product.target].vectors, piece)


cdef inline void multiply_input(Worker *w) noexcept nogil:
    """Unlike those of a step's phase, these products may differ in width."""
    cdef const Phase *phase = &w.graph.hoisted
    cdef const Product *product
    cdef Span own
    cdef int index, piece
    if (phase.words_stride or w.job.is_mixed) and w.first_slice < w.last_slice:
        round_sources(w, phase, w.chunk_values, w.chunk.rows)
    for piece in range(w.first_slice, w.last_slice):
        for index in range(phase.product_count):
            product = &phase.products[index]
            own = share_of_target(w, product, piece)
            if own.first < own.last:
                multiply_units(w, phase, product, w.chunk_values, w.chunk.rows, own, False)


cdef void draw_noise(Worker *w, Span rows) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef const lf_kernels *kernels = graph.kernels
    cdef Py_ssize_t row, vectors, size = graph.vector_bytes
    cdef lf_place place
    cdef uint64_t seed
    cdef char *noise
    cdef int number
    cdef float float_ones[16]
    cdef double double_ones[8]
    for number in range(16):
        float_ones[number] = double_ones[number // 2] = 1
    cdef char *ones = <char *>float_ones if kernels.itemsize == 4 else <char *>double_ones
    for row in range(rows.first, rows.last):
        place = w.chunk.places[row // graph.pixels]
        seed = mixed(w.direction.seed + place.sequence)
        seed += (w.direction.first_step + place.time) * graph.pixels + row % graph.pixels
        seed = mixed(seed)
        for number in range(graph.noise_count):
            noise = rows_from(w.chunk_values[graph.noises[number]], row).data
            vectors = graph.fields[graph.noises[number]].vectors
            kernels.copy(lf_rows(noise, size), lf_rows(ones, 0), vectors, kernels.lanes, False)
            kernels.dropout(
                noise, noise, vectors * kernels.lanes, mixed(seed + number),
                graph.noise_rates[number],
            )


cdef void load_inputs(Worker *w) noexcept nogil:
    cdef const Graph *graph = w.graph
    cdef const Direction *direction = w.direction
    cdef Span rows = own_vectors(w, w.chunk.rows)
    if not read_input_in_place(w):
        move_whole_rows(w, LOAD, graph.input, w.chunk_values[graph.input], &direction.inputs, rows)
    if graph.resets:
        move_whole_rows(
            w, LOAD, graph.resets, w.chunk_values[graph.resets], &direction.resets, rows
        )
    if graph.noise_count:
        draw_noise(w, rows)
    if w.chunk.first == 0 and graph.dropout_mask:
        move_own_units(
            w, LOAD, graph.dropout_mask, w.chunk_values[graph.dropout_mask],
            &direction.dropout_mask, w.group.live * graph.pixels,
        )


cdef inline bint meet_and_go_on(Worker *w) noexcept nogil:
    """False if the crew has just disbanded, and taken private fields with it."""
    cdef int members = w.seat.members
    meet_crew(w)
    return w.seat.members == members or not has_private_fields(w.job)


cdef inline void fetch_sources(const Worker *w, const Phase *phase, Py_ssize_t rows) noexcept nogil:
    """Met one by one inside a product, each line from another core would be a wait of its own."""
    cdef int source = phase.products[0].source
    cdef Py_ssize_t row, line, size = w.graph.fields[source].vectors * w.graph.vector_bytes
    for row in range(min(rows, FETCHED_ROWS) if phase.product_count else 0):
        for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(rows_from(w.values[source], row).data + line * CACHE_LINE)


cdef void run_fused_steps(Worker *w) noexcept nogil:
    """Until a sequence ends, each row's predecessor lies equally far back: one call does all."""
    cdef const Phase *phase = &w.graph.phases[0]
    cdef bint has_tape = w.direction.tape != NULL
    cdef lf_block block = lf_block(&w.values[0], NULL, 0, 0, phase.vectors, has_tape)
    cdef Py_ssize_t step = 0, row = 0, entering = w.chunk.entering
    record_path(LF_FUSED)
    while step < w.chunk.steps:
        point_at_step(w.graph, w.values, w.chunk_values, row, entering)
        block.rows = w.chunk.active[step]
        step += 1
        while w.chunk.active[step] and w.chunk.active[step - 1] == entering:
            block.rows += w.chunk.active[step]
            step += 1
        w.graph.fused(
            &phase.epilogue[0].op, &phase.epilogue[1].op, phase.products[0].source,
            w.direction.weights[phase.products[0].parameter], &block,
        )
        row, entering = row + block.rows, w.chunk.active[step - 1]


cdef bint run_steps(Worker *w) noexcept nogil:
    """False if the crew has disbanded, and the chunk must be run again."""
    cdef const Graph *graph = w.graph
    cdef const Phase *phase
    cdef Py_ssize_t step, rows, row = 0, entering = w.chunk.entering
    cdef int number, piece
    cdef bint odd, was_begun = False, begins_next
    if w.job.plan.fuses and not is_rounded_forward(w, &graph.phases[0].products[0]):
        run_fused_steps(w)
        return True
    for step in range(w.chunk.steps):
        rows = w.chunk.active[step]
        point_at_step(graph, w.values, w.chunk_values, row, entering)
        odd = (w.chunk.first + step) & 1
        begins_next = w.job.plan.overlaps and entering == rows == w.chunk.active[step + 1]
        if was_begun or begins_next:
            run_overlapping_step(w, rows, odd, was_begun, begins_next)
        for number in range(0 if was_begun or begins_next else graph.phase_count):
            phase = &graph.phases[number]
            if w.seat.members > 1 and (phase.product_count or phase.norm_count):
                if not meet_and_go_on(w):
                    return False
                fetch_sources(w, phase, rows)
            for piece in range(w.first_slice, w.last_slice):
                run_phase(w, phase, w.values, rows, share(w, phase.vectors, piece), odd)
        row, entering, was_begun = row + rows, rows, begins_next
    return meet_and_go_on(w)


cdef bint run_chunk(Worker *w) noexcept nogil:
    """False if it must be run again. Nothing has left the scratch by then."""
    load_inputs(w)
    if w.chunk.first == 0 or w.direction.tape == NULL:
        move_entering_states(w, LOAD, w.chunk_values)
    if not meet_and_go_on(w):
        return False
    multiply_input(w)
    return run_steps(w)


cdef void store_outputs(Worker *w) noexcept nogil:
    cdef int output = w.graph.output
    cdef const lf_sequences *outputs = &w.direction.outputs
    if outputs.data and w.graph.fields[output].is_shared and w.graph.state_count:
        # Every thread has read these rows already, and whole ones share no line of the array.
        move_whole_rows(
            w, STORE, output, w.chunk_values[output], outputs, own_vectors(w, w.chunk.rows)
        )
    elif outputs.data:
        move_own_units(w, STORE, output, w.chunk_values[output], outputs, w.chunk.rows)


cdef bint write_product_in_place(Worker *w) noexcept nogil:
    """For a program that is one product, whose whole vectors can go straight to the caller."""
    cdef const Graph *graph = w.graph
    cdef const Phase *phase = &graph.hoisted
    cdef const Field *field = &graph.fields[graph.output]
    cdef Py_ssize_t rows = w.chunk.rows, whole = field.units // graph.kernels.lanes
    cdef Span rest = Span(whole, field.vectors)
    if graph.phase_count or phase.product_count > 1 or w.job.plan.slices > 1:
        return False
    if rest.first < rest.last and whole < MIN_VECTORS_BEFORE_REST:
        return False
    cdef lf_rows own = w.chunk_values[graph.output], given = rows_in_place(w, &w.direction.outputs)
    if given.data == NULL:
        return False
    record_path(LF_WRITTEN_IN_PLACE)
    load_inputs(w)
    if phase.words_stride or w.job.is_mixed:
        round_sources(w, phase, w.chunk_values, rows)
    if rest.first < rest.last:
        multiply_units(w, phase, phase.products, w.chunk_values, rows, rest, False)
    w.chunk_values[graph.output] = given
    multiply_units(w, phase, phase.products, w.chunk_values, rows, Span(0, whole), False)
    move(w, STORE, graph.output, own, &w.direction.outputs, Span(0, rows), rest)
    return True


cdef void forward_chunk(Worker *w) noexcept nogil:
    if write_product_in_place(w):
        return
    while not run_chunk(w):
        record_path(LF_RERUN)
        locate_fields(w)
    store_outputs(w)
    move_leaving_states(w, STORE, w.chunk_values)
