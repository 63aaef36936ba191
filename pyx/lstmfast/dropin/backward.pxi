# A cell's step backward.

# The order of a step's arguments, and of their gradients.
cdef enum:
    OF_X, OF_H, OF_C, FIRST_WEIGHT

# out = start + left · right, where `right` and `out` are dense rows of `width`, without padding.
cdef struct Dense:
    const lf_kernels *kernels
    lf_product product
    Py_ssize_t width
    # Room for a vector for each term and for each row, to pad a last strip that is not whole.
    char *spare


cdef void multiply_strips(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Dense *job = <Dense *>argument
    cdef const lf_kernels *kernels = job.kernels
    cdef Py_ssize_t vector = kernels.lanes * kernels.itemsize
    cdef Py_ssize_t whole = min(last, job.width // kernels.lanes), rest = job.width % kernels.lanes
    cdef lf_product p = strips_from(job.product, first * vector, whole - first)
    if p.strips > 0:
        kernels.multiply(&p)
    if last == whole:
        return
    p = strips_from(job.product, whole * vector, 1)
    cdef lf_rows out = p.out, right = lf_rows(job.spare, vector)
    fill_padded(kernels, right, lf_rows(p.right.data, p.right.depth_stride), p.depth, rest)
    p.right, p.out = lf_strips(right.data, vector, 0), from_place(right, p.depth, 0)
    kernels.multiply(&p)
    kernels.copy(out, p.out, p.rows, rest, False)


cdef lf_product strips_from(lf_product p, Py_ssize_t offset, Py_ssize_t count) noexcept nogil:
    p.right.data += offset
    p.strips, p.start, p.out = count, from_place(p.start, 0, offset), from_place(p.out, 0, offset)
    return p


cdef int multiply_dense(
    const Cell *cell, lf_rows out, lf_rows start, lf_rows sums, bint is_transposed, lf_rows right,
    Py_ssize_t width,
) except -1:
    """The left side is `sums`, the (batch, gates · units) gradient of the gates' sums."""
    cdef const lf_kernels *kernels = cell.kernels
    cdef Py_ssize_t vector = kernels.lanes * kernels.itemsize, columns = cell.gates * cell.units
    cdef Block spare = take_block((cell.batch + columns) * vector)
    cdef Dense job
    memset(&job, 0, sizeof(job))
    job.kernels, job.width, job.spare = kernels, width, spare.data
    cdef lf_product *p = &job.product
    p.out, p.start, p.right = out, start, lf_strips(right.data, right.stride, vector)
    p.rows, p.depth, p.left, p.left_depth_stride = cell.batch, columns, sums, kernels.itemsize
    if is_transposed:
        p.rows, p.depth = columns, cell.batch
        p.left.stride, p.left_depth_stride = kernels.itemsize, sums.stride
    cdef Py_ssize_t strips = (width - 1) // kernels.lanes + 1
    return share(multiply_strips, &job, strips, product_cycles(cell, width))


cdef struct Backward:
    const Cell *cell
    char *tape
    char *memory
    lf_rows dh, dc
    # In PyTorch's order of columns: the gradients of the sums from x, and of those from h.
    lf_rows sums[2]


cdef void differentiate_rows(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Backward *job = <Backward *>argument
    cdef const Cell *cell = job.cell
    cdef const lf_kernels *kernels = cell.kernels
    cdef lf_rows values[FIELDS]
    cdef lf_rows gradients[FIELDS]
    cdef lf_block block = lf_block(&values[0], &gradients[0], last - first, 0, cell.vectors, True)
    cdef lf_sequences to
    cdef Py_ssize_t vector = kernels.lanes * kernels.itemsize
    cdef int index, gate
    point_at(values, cell, job.tape + first * cell.row_bytes)
    point_at(gradients, cell, job.memory + first * cell.row_bytes)
    fill_padded(
        kernels, gradients[<int>OUTPUT], from_place(job.dh, first, 0), block.rows, cell.units
    )
    if cell.gates > 1:
        fill_padded(kernels, gradients[<int>BEFORE], lf_rows(NULL, 0), block.rows, cell.units)
        fill_padded(
            kernels, gradients[<int>EXTRA], from_place(job.dc, first, 0), block.rows, cell.units
        )
    for index in reversed(range(cell.equation_count)):
        cell.equations[index].backward(&cell.ops[index], &block)
    for index in range(1 + (cell.mode == GRU)):
        for gate in range(cell.gates):
            to = lf_sequences(
                from_place(job.sums[index], first, gate * cell.units * kernels.itemsize).data,
                0, job.sums[index].stride,
            )
            kernels.scatter(
                &to, from_place(gradients[GATES + index], 0, gate * vector), NULL,
                block.rows, cell.units, cell.gates,
            )


def step_cell_backward(str mode, tape, saved, grads, wanted):
    """The gradients of x, h, c and the four weights, or None for those not `wanted`.

    `saved` has those seven as the step took them, and `grads` the gradients of the new state.
    The result is None if any of them is no longer plain, as a hook on saved tensors may cause.
    """
    x, h = saved[:OF_C]
    cdef Tensors tensors = Tensors()
    cdef Tensor given
    if not (tensors.look_at(x, &given) and 1 <= given.ndim <= 2):
        return None
    cdef Py_ssize_t batch = given.shape[0] if given.ndim == 2 else -1
    cdef Py_ssize_t inputs = given.shape[given.ndim - 1]
    cdef Cell cell
    wire(&cell, MODES[mode], saved[FIRST_WEIGHT + WEIGHT_HH].shape[1], tensors.itemsize)
    cell.batch, cell.inputs = abs(batch), inputs
    cdef Shape shape = shape_of(batch, cell.units)
    cdef Py_ssize_t columns = cell.gates * cell.units, size = cell.batch * cell.row_bytes
    cdef Backward job
    job.cell = &cell
    job.tape = tensors.read(tape, shape_of(-1, size // tensors.itemsize)).data
    job.dh = level_of(read_state(tensors, grads[0], shape), 0)
    job.dc = level_of(read_state(tensors, grads[1] if cell.mode == LSTM else None, shape), 0)
    cell.x = level_of(tensors.read(x, with_width(shape, cell.inputs)), 0)
    cell.h = level_of(read_state(tensors, h, shape), 0)
    read_weights(&cell, tensors, saved, FIRST_WEIGHT, 2)
    if not tensors.fit or <size_t>job.tape % TAPE_ALIGNMENT:
        return None

    cdef Py_ssize_t stride = columns * tensors.itemsize
    cdef Block memory = take_block(size), sums = take_block(2 * cell.batch * stride)
    job.memory, job.sums[0] = memory.data, lf_rows(sums.data, stride)
    job.sums[1] = from_place(job.sums[0], cell.batch if cell.mode == GRU else 0, 0)
    share(differentiate_rows, &job, cell.batch, 10.0 * cell.batch * cell.gates * cell.vectors)
    cdef lf_rows before = lf_rows(memory.data + cell.offsets[<int>BEFORE], cell.row_bytes)
    cdef list results = []
    for place in range(len(saved)):
        if wanted[place]:
            add_gradient(results, place, tensors, &job, shape, before)
        else:
            results.append(None)
    return results


cdef int add_gradient(
    list results, int place, Tensors tensors, const Backward *job, Shape shape, lf_rows before
) except -1:
    """That of x, h, c or a weight. `before` is the gradient of the field BEFORE."""
    cdef const Cell *cell = job.cell
    cdef const lf_kernels *kernels = cell.kernels
    cdef bint of_state = place in (OF_H, OF_C, FIRST_WEIGHT + WEIGHT_HH, FIRST_WEIGHT + BIAS_HH)
    cdef Py_ssize_t width = cell.units if of_state else cell.inputs
    cdef Py_ssize_t columns = cell.gates * cell.units
    cdef lf_rows out, start, sums = job.sums[of_state], nothing = lf_rows(NULL, 0)
    cdef lf_rows source = cell.h if of_state else cell.x
    if place in (OF_X, OF_H):
        out = level_of(tensors.make(results, with_width(shape, width)), 0)
        source = lf_rows(<char *>cell.weights[of_state], width * kernels.itemsize)
        start = before if of_state and cell.mode == GRU else nothing
        multiply_dense(cell, out, start, sums, False, source, width)
    elif place == OF_C:
        kernels.copy(level_of(tensors.make(results, shape), 0), before, cell.batch, width, False)
    elif place >= FIRST_WEIGHT + BIAS_IH:
        out = level_of(tensors.make(results, shape_of(-1, columns)), 0)
        kernels.sum_down(out.data, sums, cell.batch, columns, 1)
    else:
        out = level_of(tensors.make(results, shape_of(columns, width)), 0)
        if source.data:
            multiply_dense(cell, out, nothing, sums, True, source, width)
        else:
            kernels.copy(out, nothing, columns, width, False)
    return 0
