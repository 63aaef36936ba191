# Convolutions of frames by minimal filtering (include/filtering.h), down each column of pixels.
#
# A band is a tile's worth of a frame's lines, and becomes one line at each point. Those lines
# follow each other with zeros between. A pixel's neighbours are then next to it in memory, so a
# product reads overlapping rows, and nothing is unfolded.

cdef enum:
    # A block has as many whole bands as give about so many rows.
    BLOCK_POSITIONS = 96
    # Each thread transforms the weights for itself, which fewer rows in a frame would not win back.
    MIN_POSITIONS = 24
    MAX_FILTER_BYTES = 8 << 20
    # What it costs to take an element to a point or back, in multiply-adds.
    TRANSFORM_COST = 8

# A thread's areas of scratch. The first two keep weights from one step to the next.
cdef enum:
    INPUT_FILTERS, STEP_FILTERS, FILTER_GRADIENT, BAND_ROWS, BAND_AREAS

# Rows for each point.
cdef struct Planes:
    lf_rows first
    Py_ssize_t spacing

cdef struct Bands:
    # A band's lines, and the bands of a frame and of a block.
    Py_ssize_t lines, count, together
    # The zeros on each side of a line, and the rows from one line to the next.
    Py_ssize_t margin, pitch
    Py_ssize_t channels, depth
    # The source's rows and the target's, and one point's products in backward.
    Planes narrow, wide
    lf_rows patches
    # One point's weights or their gradient, and all that is above.
    Py_ssize_t filter_bytes, row_bytes


cdef Bands bands_of(const Graph *graph, const Product *product, char *scratch) noexcept nogil:
    cdef Py_ssize_t vector = graph.vector_bytes, strips = graph.fields[product.target].strips
    cdef Bands b
    b.lines, b.margin = LF_POINTS + 1 - graph.grid.kernel_height, graph.grid.kernel_width // 2
    b.count, b.pitch = (graph.grid.height - 1) // b.lines + 1, graph.grid.width + b.margin
    b.together = (b.count - 1) // ((b.count * b.pitch - 1) // BLOCK_POSITIONS + 1) + 1
    b.channels, b.depth = product.patch_channels, product.patch_channels * graph.grid.kernel_width
    cdef Py_ssize_t rows = b.together * b.pitch + b.margin + 1
    cdef Py_ssize_t depth_strips = (b.depth - 1) // graph.kernels.lanes + 1
    b.narrow.first = lf_rows(scratch, graph.fields[product.source].vectors * vector)
    b.narrow.spacing = odd_lines(rows * b.narrow.first.stride)
    b.wide.first = lf_rows(scratch + LF_POINTS * b.narrow.spacing, (strips | 1) * vector)
    b.wide.spacing = odd_lines(rows * b.wide.first.stride)
    b.patches = lf_rows(b.wide.first.data + LF_POINTS * b.wide.spacing, (depth_strips | 1) * vector)
    b.row_bytes = b.patches.data + rows * b.patches.stride - scratch
    b.filter_bytes = odd_lines((depth_strips * graph.kernels.lanes + 1) * (strips | 1) * vector)
    b.filter_bytes += 2 * CACHE_LINE * depth_strips
    return b


cdef bint suits_bands(const Job *job, const Product *product) noexcept nogil:
    """It looks only at the layer, so that no bit depends on the batch or on the threads."""
    cdef const Graph *graph = job.graph
    if product.folds or not job.by_strips or graph.grid.kernel_height not in (3, 5):
        return False
    cdef Bands b = bands_of(graph, product, NULL)
    cdef double inputs = graph.fields[product.source].vectors * graph.kernels.lanes
    cdef double outputs = graph.fields[product.target].strips * graph.kernels.lanes
    cdef double plain = graph.taps * (b.channels * outputs + 2 * inputs) * graph.pixels
    cdef double at_a_point = b.depth * outputs + TRANSFORM_COST * (inputs + outputs)
    return (
        b.count * b.pitch >= MIN_POSITIONS and LF_POINTS * b.filter_bytes <= MAX_FILTER_BYTES
        and LF_POINTS * at_a_point * b.count * b.pitch < 0.9 * plain
    )


cdef Py_ssize_t band_area_bytes(const Job *job) noexcept nogil:
    cdef const Phase *phase
    cdef const Product *product
    cdef Py_ssize_t size = 0
    cdef Bands b
    cdef int number, index
    for number in range(-1, job.graph.phase_count if job.graph.taps > 1 else -1):
        phase = &job.graph.hoisted if number < 0 else &job.graph.phases[number]
        for index in range(phase.product_count):
            product = &phase.products[index]
            if suits_bands(job, product):
                b = bands_of(job.graph, product, NULL)
                size = max(size, LF_POINTS * b.filter_bytes, odd_lines(b.row_bytes))
    return size


cdef inline char *band_area(const Worker *w, int area) noexcept nogil:
    return w.scratch + w.job.bands_offset + (w.first_slice * BAND_AREAS + area) * w.job.band_bytes


cdef inline lf_rows plane_at(Planes planes, Py_ssize_t point, Py_ssize_t row) noexcept nogil:
    return columns_from(rows_from(planes.first, row), point * planes.spacing)


cdef lf_tiles taps_down(
    const Worker *w, const Bands *b, lf_rows first, Py_ssize_t width, Planes points
) noexcept nogil:
    """Between the points and these columns of a matrix, whose rows go by the kernel's lines."""
    cdef lf_tiles tiles
    cdef Py_ssize_t line
    tiles.count, tiles.rows = w.graph.grid.kernel_height, b.depth
    tiles.groups, tiles.width = 1, width
    tiles.stride, tiles.points = first.stride, points.first
    tiles.point_stride, tiles.group_stride = points.spacing, 0
    for line in range(tiles.count):
        tiles.steps[line] = first.data + line * b.depth * first.stride
    return tiles


cdef lf_strips filters_at_points(
    Worker *w, const Product *product, const Bands *b, lf_strips weights, Py_ssize_t strips
) noexcept nogil:
    """The first point's, from these strips of the forward weights. Backward's are transposed."""
    cdef const lf_kernels *kernels = w.graph.kernels
    cdef Py_ssize_t vector = w.graph.vector_bytes, lanes = kernels.lanes, strip, point
    cdef int area = INPUT_FILTERS if product.source == w.graph.input else STEP_FILTERS
    cdef Py_ssize_t depth = strips * lanes if w.job.backward else b.depth
    cdef lf_strips made = lf_strips(band_area(w, area), vector, (depth | 1) * vector), own = made
    cdef Planes points = Planes(lf_rows(band_area(w, FILTER_GRADIENT), vector), b.filter_bytes)
    cdef lf_tiles tiles
    if w.filters_in[area] == made.data and w.filters_from[area] == weights.data:
        return made
    w.filters_from[area], w.filters_in[area] = weights.data, made.data
    for strip in range(strips):
        if not w.job.backward:
            points.first.data = made.data + strip * made.strip_stride
        tiles = taps_down(
            w, b, lf_rows(weights.data + strip * weights.strip_stride, weights.depth_stride), lanes,
            points,
        )
        kernels.to_points(&tiles)
        for point in range(LF_POINTS if w.job.backward else 0):
            own.data = made.data + point * b.filter_bytes + strip * lanes * vector
            kernels.pack(
                own, lf_matrix(plane_at(points, point, 0).data, 1, b.depth, lanes, False), 0,
                (b.depth - 1) // lanes + 1,
            )
    return made


cdef void move_bands(
    const Worker *w, const Bands *b, Span bands, lf_rows frame, Py_ssize_t width, Planes planes,
    bint is_source, bint gathers, bint adds=False,
) noexcept nogil:
    """A band of the source has the lines around it too. Gathering also writes the margins."""
    cdef Py_ssize_t band, index, line, above = w.graph.grid.kernel_height // 2 if is_source else 0
    cdef lf_tiles tiles, zeros
    tiles.count, tiles.rows = LF_POINTS if is_source else b.lines, w.graph.grid.width
    tiles.groups, tiles.width, tiles.stride = 1, width, frame.stride
    tiles.point_stride, tiles.group_stride = planes.spacing, 0
    memset(tiles.steps, 0, sizeof(tiles.steps))
    tiles.points = planes.first
    zeros = tiles
    zeros.rows = b.margin
    if gathers:
        w.graph.kernels.to_points(&zeros)
    for band in range(bands.first, bands.last):
        for index in range(tiles.count):
            line, tiles.steps[index] = band * b.lines + index - above, NULL
            if 0 <= line < w.graph.grid.height:
                tiles.steps[index] = rows_from(frame, line * tiles.rows).data
        tiles.points = rows_from(zeros.points, b.margin)
        zeros.points = rows_from(zeros.points, b.pitch)
        if gathers:
            w.graph.kernels.to_points(&tiles)
            w.graph.kernels.to_points(&zeros)
        else:
            w.graph.kernels.from_points(&tiles, adds)


cdef inline bint is_blank(const Worker *w, lf_rows frame, Py_ssize_t channels) noexcept nogil:
    return are_blank(w, frame, w.graph.pixels, Span(0, w.graph.pixels), channels)


cdef inline Span block_from(const Bands *b, Py_ssize_t first) noexcept nogil:
    return Span(first, min(first + b.together, b.count))


cdef inline Py_ssize_t rows_of_block(const Bands *b, Span bands) noexcept nogil:
    """From its first pixel to its last."""
    return (bands.last - bands.first) * b.pitch - b.margin


cdef void multiply_bands(Worker *w, const Product *product, lf_product p) noexcept nogil:
    """One frame's product, as it would be on the pixels' own rows."""
    cdef Bands b = bands_of(w.graph, product, band_area(w, BAND_ROWS))
    cdef lf_strips filters = filters_at_points(w, product, &b, p.right, p.strips)
    cdef lf_rows source = p.left, target = p.out, bias = p.start
    cdef Py_ssize_t point, width = p.strips * w.graph.kernels.lanes
    cdef bint adds = bias.data != NULL and bias.stride != 0
    cdef Span bands = block_from(&b, 0)
    if adds and bias.data != target.data:
        w.graph.kernels.copy(target, bias, p.rows, width, False)
    b.narrow.first.stride = b.channels * w.graph.kernels.itemsize
    p.depth, p.right = b.depth, filters
    record_path(LF_MINIMAL_FILTERING)
    while bands.first < b.count:
        move_bands(w, &b, bands, source, b.channels, b.narrow, True, True)
        p.rows = rows_of_block(&b, bands)
        for point in range(LF_POINTS):
            p.left, p.out = plane_at(b.narrow, point, 0), plane_at(b.wide, point, b.margin)
            p.right.data = filters.data + point * b.filter_bytes
            p.start = bias if point == LF_POINT_OF_BIAS and not adds else lf_rows(NULL, 0)
            w.graph.kernels.multiply(&p)
        move_bands(w, &b, bands, target, width, b.wide, False, False, adds)
        bands = block_from(&b, bands.last)


cdef void multiply_bands_back(Worker *w, const Product *product, lf_product p) noexcept nogil:
    """One frame's gradient, for all the units of the source."""
    cdef const lf_kernels *kernels = w.graph.kernels
    cdef Bands b = bands_of(w.graph, product, band_area(w, BAND_ROWS))
    cdef lf_strips weights = w.direction.weights[product.parameter]
    cdef Py_ssize_t strips = w.graph.fields[product.target].strips
    cdef lf_strips filters = filters_at_points(w, product, &b, weights, strips)
    cdef lf_rows d_target = p.left, d_source = p.out
    cdef Py_ssize_t point, tap, width = p.strips * kernels.lanes
    cdef lf_sequences parts = lf_sequences(NULL, 0, b.patches.stride)
    cdef Span bands = block_from(&b, 0)
    if p.start.data != d_source.data:
        kernels.copy(d_source, p.start, p.rows, width, False)
    p.right, p.strips = filters, (b.depth - 1) // kernels.lanes + 1
    p.start, p.out = lf_rows(NULL, 0), b.patches
    while bands.first < b.count:
        move_bands(w, &b, bands, d_target, p.depth, b.wide, False, True)
        p.rows = rows_of_block(&b, bands) + 2 * b.margin
        for point in range(LF_POINTS):
            p.left, p.right.data = plane_at(b.wide, point, 0), filters.data + point * b.filter_bytes
            kernels.multiply(&p)
            for tap in range(2 * b.margin + 1):
                parts.data = rows_from(b.patches, 2 * b.margin - tap).data
                parts.data += tap * b.channels * kernels.itemsize
                kernels.gather(
                    plane_at(b.narrow, point, b.margin), &parts, NULL, rows_of_block(&b, bands),
                    b.channels, tap > 0,
                )
        move_bands(w, &b, bands, d_source, width, b.narrow, True, False, True)
        bands = block_from(&b, bands.last)


cdef void add_gradient_in_bands(Worker *w, const Product *product, lf_product p) noexcept nogil:
    """Sums a chunk's frames at the points, and takes that to the weights' totals once."""
    cdef const lf_kernels *kernels = w.graph.kernels
    cdef Bands b = bands_of(w.graph, product, band_area(w, BAND_ROWS))
    cdef lf_rows source = lf_rows(p.left.data, p.left_depth_stride), totals = p.out
    cdef lf_rows d_target = lf_rows(p.right.data, p.right.depth_stride)
    cdef Planes sums = Planes(
        lf_rows(band_area(w, FILTER_GRADIENT), b.wide.first.stride), b.filter_bytes
    )
    cdef Py_ssize_t point, pixels = w.graph.pixels, width = p.strips * kernels.lanes
    cdef bint has_totals = p.start.data != NULL, has_sums = False
    cdef Span bands
    b.narrow.first.stride = p.left_depth_stride = b.channels * kernels.itemsize
    p.rows, p.right.depth_stride = b.depth, b.wide.first.stride
    for _ in range(p.depth // pixels):
        bands = block_from(&b, b.count if is_blank(w, source, b.channels) else 0)
        while bands.first < b.count:
            move_bands(w, &b, bands, source, b.channels, b.narrow, True, True)
            move_bands(w, &b, bands, d_target, width, b.wide, False, True)
            p.depth = rows_of_block(&b, bands)
            for point in range(LF_POINTS):
                p.left.data = plane_at(b.narrow, point, 0).data
                p.right.data = plane_at(b.wide, point, b.margin).data
                p.out = plane_at(sums, point, 0)
                p.start = p.out if has_sums else lf_rows(NULL, 0)
                kernels.multiply(&p)
            bands, has_sums = block_from(&b, bands.last), True
        source, d_target = rows_from(source, pixels), rows_from(d_target, pixels)
    cdef lf_tiles tiles = taps_down(w, &b, totals, width, sums)
    if has_sums:
        kernels.from_points(&tiles, has_totals)
    elif not has_totals:
        kernels.copy(totals, lf_rows(NULL, 0), product.depth, width, False)
