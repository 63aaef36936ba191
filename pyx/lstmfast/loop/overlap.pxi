# Steps that overlap, for few rows on weights that take longer to read than to multiply by.
#
# Once some units of a step are done, the weights that read them can serve this step and the next
# in one pass. The halves of the units take turns to finish first. Each half sums over the other
# before itself (`Product.mirrored`), so the shared columns are the start of the usual order, and no
# result changes. About a third of the reading is saved.

cdef inline Span block_of(const Product *product, Span half, Py_ssize_t turn) noexcept nogil:
    """A half's blocks of units, from the middle outwards."""
    cdef Py_ssize_t size = product.overlap_block
    if half.first:
        return Span(half.first + turn * size, min(half.first + (turn + 1) * size, half.last))
    return Span(max(half.last - (turn + 1) * size, 0), half.last - turn * size)


cdef inline Py_ssize_t shared_depth(
    const Worker *w, const Product *product, Span block
) noexcept nogil:
    """The count of units that finish before this block, when its half is the second to."""
    cdef Py_ssize_t lanes = w.graph.kernels.lanes
    return block.first * lanes if block.first >= product.mirrored else (
        product.depth - block.last * lanes
    )


cdef void run_overlapping_step(
    Worker *w, Py_ssize_t rows, bint odd, bint was_begun, bint begins_next
) noexcept nogil:
    """With `begins_next`, the rows of the steps before and after lie right beside this step's."""
    cdef const Phase *phase = &w.graph.phases[0]
    cdef const Product *product = &phase.products[0]
    cdef Span low = Span(0, product.mirrored), high = Span(product.mirrored, phase.vectors)
    cdef Span first = high if odd else low, second = low if odd else high, block
    cdef Py_ssize_t turn, done, size = product.overlap_block
    if was_begun:
        record_path(LF_OVERLAP)
    for turn in reversed(range((first.last - first.first + size - 1) // size)):
        block = block_of(product, first, turn)
        done = shared_depth(w, product, block) if was_begun else 0
        multiply_forward(w, phase, product, w.values, rows, block, Span(done, product.depth), True)
    run_equations(w, phase, w.values, rows, first)
    for turn in range((second.last - second.first + size - 1) // size):
        block = block_of(product, second, turn)
        done = shared_depth(w, product, block) if begins_next else 0
        if done:
            multiply_forward(w, phase, product, w.values, 2 * rows, block, Span(0, done), False)
        multiply_forward(w, phase, product, w.values, rows, block, Span(done, product.depth), False)
        run_equations(w, phase, w.values, rows, block)
