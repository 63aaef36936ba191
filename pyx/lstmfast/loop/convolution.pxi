# Products that are convolutions. Each takes the product as it would be on the pixels' own rows, and
# runs it on a few patches at a time. The first two are each other's gradient.

cdef inline lf_rows patches_of(const Worker *w, Py_ssize_t channels) noexcept nogil:
    return lf_rows(
        w.scratch + w.job.patches_offset + w.first_slice * patches_bytes(w.graph),
        patch_stride(w.graph, channels),
    )


cdef inline Py_ssize_t patch_strips(const Worker *w, Py_ssize_t channels) noexcept nogil:
    return (w.graph.taps * channels - 1) // w.graph.kernels.lanes + 1


cdef bint are_blank(
    const Worker *w, lf_rows pixels, Py_ssize_t rows, Span patches, Py_ssize_t channels
) noexcept nogil:
    """Whether these patches are all zeros, as those of a first state are, and so add nothing."""
    cdef Py_ssize_t row, size = channels * w.graph.kernels.itemsize
    cdef Py_ssize_t reach = w.graph.grid.kernel_height // 2 * w.graph.grid.width
    cdef const char *pixel
    reach += w.graph.grid.kernel_width // 2
    for row in range(max(patches.first - reach, 0), min(patches.last + reach, rows)):
        pixel = pixels.data + row * pixels.stride
        if pixel[0] or memcmp(pixel, pixel + 1, size - 1):
            return False
    return True


cdef void unfold_and_multiply(Worker *w, lf_product p, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t first = 0, rows = p.rows
    cdef lf_rows pixels = p.left
    cdef bint adds = p.start.data == p.out.data
    p.left, p.depth = patches_of(w, channels), w.graph.taps * channels
    while first < rows:
        p.rows = min(rows - first, PATCHES)
        if not (adds and are_blank(w, pixels, rows, Span(first, first + p.rows), channels)):
            w.graph.kernels.unfold(p.left, pixels, w.graph.grid, first, p.rows, channels)
            w.job.multiply(w.graph.kernels, &p)
        p.start, p.out = rows_from(p.start, p.rows), rows_from(p.out, p.rows)
        first += p.rows


cdef void multiply_and_fold(Worker *w, lf_product p, Py_ssize_t channels) noexcept nogil:
    """Writes to a pixel's neighbours, so it takes whole frames and all their units."""
    cdef Py_ssize_t first = 0, rows = p.rows
    cdef lf_rows pixels = p.out
    if p.start.data != pixels.data:
        w.graph.kernels.copy(pixels, p.start, rows, p.strips * w.graph.kernels.lanes, False)
    p.start, p.out, p.strips = lf_rows(NULL, 0), patches_of(w, channels), patch_strips(w, channels)
    while first < rows:
        p.rows = min(rows - first, PATCHES)
        w.job.multiply(w.graph.kernels, &p)
        w.graph.kernels.fold(p.out, pixels, w.graph.grid, first, p.rows, channels)
        p.left = rows_from(p.left, p.rows)
        first += p.rows


cdef bint are_moderate(
    const Graph *graph, lf_rows pixels, Py_ssize_t rows, Py_ssize_t channels
) noexcept nogil:
    """In a band, a NaN or an outlier would reach pixels whose patches do not hold it."""
    for _ in range(rows // graph.pixels):
        if not graph.kernels.are_moderate(pixels, graph.pixels, channels, 1, 1, 0):
            return False
        pixels = rows_from(pixels, graph.pixels)
    return True


cdef void convolve_in_bands(
    Worker *w, const Product *product, lf_product p, bint backward
) noexcept nogil:
    cdef Py_ssize_t frames = p.rows // w.graph.pixels, channels = product.patch_channels
    p.rows = w.graph.pixels
    for _ in range(frames):
        if backward:
            multiply_bands_back(w, product, p)
        elif not are_moderate(w.graph, p.left, p.rows, channels):
            unfold_and_multiply(w, p, channels)
        elif not (p.start.data == p.out.data and is_blank(w, p.left, channels)):
            multiply_bands(w, product, p)
        p.left, p.start = rows_from(p.left, p.rows), rows_from(p.start, p.rows)
        p.out = rows_from(p.out, p.rows)


cdef void convolve(Worker *w, const Product *product, lf_product p, bint backward) noexcept nogil:
    if suits_bands(w.job, product):
        convolve_in_bands(w, product, p, backward)
    elif product.folds == backward:
        unfold_and_multiply(w, p, product.patch_channels)
    else:
        multiply_and_fold(w, p, product.patch_channels)


cdef void add_kernel_gradient(Worker *w, const Product *product, lf_product p) noexcept nogil:
    cdef Py_ssize_t first = 0, rows = p.depth, channels = product.patch_channels
    cdef lf_rows pixels = lf_rows(p.left.data, p.left_depth_stride)
    cdef lf_rows patches = patches_of(w, channels)
    if suits_bands(w.job, product) and are_moderate(w.graph, pixels, rows, channels):
        add_gradient_in_bands(w, product, p)
        return
    if product.folds:
        pixels = lf_rows(p.right.data, p.right.depth_stride)
        p.right.data, p.right.depth_stride = patches.data, patches.stride
        p.strips = patch_strips(w, channels)
    else:
        p.left.data, p.left_depth_stride = patches.data, patches.stride
    while first < rows:
        p.depth = min(rows - first, PATCHES)
        blank = are_blank(w, pixels, rows, Span(first, first + p.depth), channels)
        if not (blank and p.start.data):
            w.graph.kernels.unfold(patches, pixels, w.graph.grid, first, p.depth, channels)
            w.job.multiply(w.graph.kernels, &p)
        if product.folds:
            p.left.data += p.depth * p.left_depth_stride
        else:
            p.right.data += p.depth * p.right.depth_stride
        p.start = p.out
        first += p.depth
