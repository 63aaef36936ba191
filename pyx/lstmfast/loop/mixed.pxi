# Products in mixed precision: both sides are rounded to int16, and the sums come back as floats.
#
# The weights have been rounded once for all the calls on them (_weights.pyx). Each thread rounds
# the other sides for itself, into its own room in the scratch.

cdef inline Py_ssize_t words_for(Py_ssize_t depth) noexcept nogil:
    return (depth + 1) // 2


cdef inline Py_ssize_t rounded_stride(Py_ssize_t depth) noexcept nogil:
    """A row of words with room for its scale, odd in lines to spread over the cache."""
    return (words_for(depth) // 16 + 2 | 1) * CACHE_LINE


cdef Py_ssize_t widest_side(const Graph *graph) noexcept nogil:
    cdef Py_ssize_t index, widest = 0
    for index in range(graph.field_count):
        widest = max(widest, graph.fields[index].vectors * graph.fields[index].gates)
    return widest * graph.kernels.lanes


cdef Py_ssize_t lay_out_rounding(Job *job) noexcept nogil:
    """The bytes for one thread: spare rows of floats, and an area for each side that it holds."""
    cdef const Graph *graph = job.graph
    cdef Py_ssize_t widest = widest_side(graph), rows = job.plan.chunk_rows * graph.pixels
    cdef int index, areas = max(graph.hoisted.product_count, 2)
    for index in range(graph.phase_count):
        areas = max(areas, graph.phases[index].product_count)
    # Rounded by rows or by columns, a chunk of any field fits. So do the spare rows.
    job.rounded_bytes = (rows + 4 * LF_ROUNDED_TOGETHER) * rounded_stride(widest + 64)
    return (1 + areas) * job.rounded_bytes


cdef inline char *rounding_area(const Worker *w, Py_ssize_t area) noexcept nogil:
    return own_words(w) + (1 + area) * w.job.rounded_bytes


cdef inline const Rounded *rounded_weights(const Worker *w, const Product *product) noexcept nogil:
    return &w.direction.rounded[product.parameter] if w.job.is_mixed else NULL


cdef inline bint is_rounded_forward(const Worker *w, const Product *product) noexcept nogil:
    return w.job.is_mixed and rounded_weights(w, product).forward.data != NULL


cdef void round_rows(
    const Worker *w, Py_ssize_t area, lf_rows source, Py_ssize_t rows, Py_ssize_t depth,
    const char *column_scales,
) noexcept nogil:
    cdef lf_rounding rounding
    rounding.kind, rounding.rows = LF_INT16, rows
    rounding.width, rounding.words = depth, words_for(depth)
    rounding.target = lf_rows(rounding_area(w, area), rounded_stride(depth))
    rounding.source, rounding.column_scales, rounding.spare = source, column_scales, own_words(w)
    w.graph.kernels.quantize(&rounding)


cdef inline void multiply_words(const Worker *w, lf_product *p) noexcept nogil:
    """Both sides of `p` are rounded, but its depth still counts floats."""
    record_path(LF_MIXED)
    p.depth, p.kind = words_for(p.depth), LF_INT16 + LF_DOT * w.job.has_dot
    w.graph.kernels.multiply(p)


cdef void multiply_rounded_rows(
    const Worker *w, lf_product p, Py_ssize_t area, lf_strips weights, Py_ssize_t first_strip
) noexcept nogil:
    """`p` with its left side as `round_rows` has left it, and these rounded weights."""
    p.left = lf_rows(rounding_area(w, area), rounded_stride(p.depth))
    p.left_depth_stride, p.right = w.graph.kernels.itemsize, weights
    p.right.data += first_strip * weights.strip_stride
    multiply_words(w, &p)


cdef void multiply_back_rounded(
    const Worker *w, lf_product p, lf_strips weights, Py_ssize_t first_strip
) noexcept nogil:
    """The depth is that of all the gates, so a block of rows at a time stays in cache."""
    cdef Py_ssize_t rows = p.rows, block = max(ROUNDED_BLOCK_BYTES // rounded_stride(p.depth), 40)
    block = (rows - 1) // ((rows - 1) // block + 1) + 1
    while rows:
        p.rows = min(rows, block)
        round_rows(w, 0, p.left, p.rows, p.depth, NULL)
        multiply_rounded_rows(w, p, 0, weights, first_strip)
        p.left, p.out = rows_from(p.left, p.rows), rows_from(p.out, p.rows)
        p.start = p.out if p.start.data else p.start
        rows -= p.rows


cdef bint add_rounded_gradient(Worker *w, lf_product p) noexcept nogil:
    """False, having done nothing, if this weight's gradient is faster in floats.

    Its depth runs down a chunk's rows, so both sides are rounded by columns.
    """
    cdef const lf_kernels *kernels = w.graph.kernels
    cdef Py_ssize_t vector = w.graph.vector_bytes, vectors = (p.rows - 1) // kernels.lanes + 1
    if not (w.job.is_mixed and p.depth >= MIN_ROUNDED_DEPTH):
        return False
    if not pays_to_round(p.rows, p.strips * kernels.lanes):
        return False
    cdef lf_strips left = lf_strips(rounding_area(w, 0), (vectors | 1) * vector, vector)
    cdef lf_strips source = lf_strips(p.left.data, p.left_depth_stride, vector)
    cdef lf_strips right = lf_strips(
        rounding_area(w, 1), vector, (words_for(p.depth) + 1 | 1) * vector
    )
    kernels.round_columns(left, source, p.depth, vectors, NULL)
    # The input's product and the state's have the same gradient.
    if w.rounded_gradient != p.right.data:
        kernels.round_columns(right, p.right, p.depth, p.strips, NULL)
        w.rounded_gradient = p.right.data
    p.left.data, p.left_depth_stride, p.right = left.data, left.depth_stride, right
    multiply_words(w, &p)
    return True
