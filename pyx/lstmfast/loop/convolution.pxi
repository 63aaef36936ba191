# A product's three forms where it is a convolution. Each takes the product as it would be on the
# source's own rows, and runs it on a few patches at a time.

cdef inline lf_rows patches_for(const Worker *w, const Product *product) noexcept nogil:
    return lf_rows(
        w.scratch + w.job.patches_offset + w.first_slice * w.job.patches_bytes,
        patch_stride(w.graph, product.depth),
    )


cdef void convolve(Worker *w, const Product *product, lf_product p) noexcept nogil:
    cdef Py_ssize_t first = 0, rows = p.rows, channels = w.graph.fields[product.source].units
    cdef lf_rows source = p.left
    p.left = patches_for(w, product)
    while first < rows:
        p.rows = min(rows - first, PATCHES)
        w.graph.kernels.unfold(p.left, source, w.graph.grid, first, p.rows, channels)
        w.job.multiply(w.graph.kernels, &p)
        p.start, p.out = rows_from(p.start, p.rows), rows_from(p.out, p.rows)
        first += p.rows


cdef void convolve_backward(Worker *w, const Product *product, lf_product p) noexcept nogil:
    """Writes to a pixel's neighbours, so it takes whole frames and all their units."""
    cdef Py_ssize_t first = 0, rows = p.rows, channels = w.graph.fields[product.source].units
    cdef lf_rows source = p.out
    if p.start.data == NULL:
        w.graph.kernels.copy(source, p.start, rows, p.strips * w.graph.kernels.lanes, False)
    p.start, p.out = lf_rows(NULL, 0), patches_for(w, product)
    p.strips = (product.depth - 1) // w.graph.kernels.lanes + 1
    while first < rows:
        p.rows = min(rows - first, PATCHES)
        w.job.multiply(w.graph.kernels, &p)
        w.graph.kernels.fold(p.out, source, w.graph.grid, first, p.rows, channels)
        p.left = rows_from(p.left, p.rows)
        first += p.rows


cdef void add_kernel_gradient(Worker *w, const Product *product, lf_product p) noexcept nogil:
    cdef Py_ssize_t first = 0, rows = p.depth, channels = w.graph.fields[product.source].units
    cdef lf_rows source = lf_rows(p.left.data, p.left_depth_stride)
    cdef lf_rows patches = patches_for(w, product)
    p.left.data, p.left_depth_stride = patches.data, patches.stride
    while first < rows:
        p.depth = min(rows - first, PATCHES)
        w.graph.kernels.unfold(patches, source, w.graph.grid, first, p.depth, channels)
        w.job.multiply(w.graph.kernels, &p)
        p.right.data += p.depth * p.right.depth_stride
        p.start = p.out
        first += p.depth
