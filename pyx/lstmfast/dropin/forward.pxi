# A step forward, of a cell or of every level of a stack.

cdef enum:
    # Without a tape, so many rows at a time go through one scratch, and stay in cache.
    CHUNK_ROWS = 48
    # The equations need whole vectors at aligned addresses, and PyTorch's own memory has them.
    TAPE_ALIGNMENT = 64

cdef struct Forward:
    const Cell *cell
    char *memory
    bint has_tape
    lf_rows h, c


cdef void step_units(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Forward *job = <Forward *>argument
    cdef const Cell *cell = job.cell
    cdef const lf_kernels *kernels = cell.kernels
    cdef lf_rows fields[FIELDS]
    cdef lf_block block = lf_block(&fields[0], NULL, 0, first, last, job.has_tape)
    cdef lf_matrix from_x = lf_matrix(
        <char *>cell.weights[<int>WEIGHT_IH], cell.gates, cell.units, cell.inputs, False
    )
    cdef lf_matrix from_h = lf_matrix(
        <char *>cell.weights[<int>WEIGHT_HH], cell.gates, cell.units,
        cell.units if cell.h.data else 0, False,
    )
    cdef Py_ssize_t offset = first * kernels.lanes * kernels.itemsize, row = 0
    cdef Py_ssize_t width = min(last * kernels.lanes, cell.units) - first * kernels.lanes
    cdef lf_rows before = cell.c if cell.mode == LSTM else cell.h
    cdef int index
    while row < cell.batch:
        block.rows = min(cell.batch - row, <Py_ssize_t>CHUNK_ROWS)
        point_at(fields, cell, job.memory + job.has_tape * row * cell.row_bytes)
        kernels.multiply_unpacked(
            fields[<int>GATES], from_place(cell.x, row, 0), block.rows, &from_x,
            cell.weights[<int>BIAS_IH], first, last, False,
        )
        kernels.multiply_unpacked(
            fields[<int>RECURRENT if cell.mode == GRU else <int>GATES], from_place(cell.h, row, 0),
            block.rows, &from_h, cell.weights[<int>BIAS_HH], first, last, cell.mode != GRU,
        )
        if cell.gates > 1:
            fill_padded(
                kernels, from_place(fields[<int>BEFORE], 0, offset),
                from_place(before, row, offset), block.rows, width,
            )
        for index in range(cell.equation_count):
            cell.equations[index].forward(&cell.ops[index], &block)
        kernels.copy(
            from_place(job.h, row, offset), from_place(fields[<int>OUTPUT], 0, offset),
            block.rows, width, False,
        )
        if cell.mode == LSTM:
            kernels.copy(
                from_place(job.c, row, offset), from_place(fields[<int>EXTRA], 0, offset),
                block.rows, width, False,
            )
        row += block.rows


cdef inline void fill_padded(
    const lf_kernels *kernels, lf_rows to, lf_rows source, Py_ssize_t rows, Py_ssize_t width
) noexcept nogil:
    """Copy into rows of whole vectors, whose padding is zeros."""
    cdef lf_sequences array = lf_sequences(source.data, 0, source.stride)
    if source.data:
        kernels.gather(to, &array, NULL, rows, width, False)
    else:
        kernels.copy(to, source, rows, ((width - 1) // kernels.lanes + 1) * kernels.lanes, False)


cdef int run_level(const Cell *cell, char *memory, bint has_tape, lf_rows h, lf_rows c) except -1:
    cdef Forward job
    job.cell, job.memory, job.has_tape, job.h, job.c = cell, memory, has_tape, h, c
    return share(step_units, &job, cell.vectors, product_cycles(cell, cell.inputs + cell.units))


cdef tuple parts_of(Mode mode, hx):
    """The state's h and c, with None for those that are zeros or that the cell lacks."""
    if mode != LSTM or hx is None:
        return hx, None
    if isinstance(hx, (tuple, list)) and len(hx) == 2 and hx[0] is not None and hx[1] is not None:
        return hx[0], hx[1]
    # No tensor, so it will not fit.
    return False, False


cdef inline lf_sequences read_state(Tensors tensors, part, Shape shape) except *:
    return lf_sequences(NULL, 0, 0) if part is None else tensors.read(part, shape)


def step_cell(str mode, x, hx, weights, bint keeps_tape, double most_work):
    """The parts of the new state, and then any tape.

    `x` is (batch, features) or (features,), and `weights` has all four, with None for no bias.
    The result is None if they do not fit, or if the batch times the weights is above `most_work`.
    """
    cdef Tensors tensors = Tensors()
    cdef Tensor given
    if not (tensors.look_at(weights[<int>WEIGHT_HH], &given) and given.ndim == 2):
        return None
    cdef Py_ssize_t units = given.shape[1]
    if not (tensors.look_at(x, &given) and 1 <= given.ndim <= 2):
        return None
    cdef Py_ssize_t batch = given.shape[0] if given.ndim == 2 else -1
    cdef Shape x_shape = shape_of(batch, given.shape[given.ndim - 1])
    cdef Shape shape = shape_of(batch, units)
    cdef Cell cell
    wire(&cell, MODES[mode], units, tensors.itemsize)
    cell.batch, cell.inputs = abs(batch), x_shape.sizes[x_shape.ndim - 1]
    if <double>cell.batch * cell.gates * units * (cell.inputs + units) > most_work:
        return None
    h, c = parts_of(cell.mode, hx)
    cell.x = level_of(tensors.read(x, x_shape), 0)
    cell.h = level_of(read_state(tensors, h, shape), 0)
    cell.c = level_of(read_state(tensors, c, shape), 0)
    read_weights(&cell, tensors, weights, 0, 4)
    if not (tensors.fit and batch and units and cell.inputs):
        return None

    cdef list results = []
    cdef lf_rows new_h = level_of(tensors.make(results, shape), 0), new_c = new_h
    if cell.mode == LSTM:
        new_c = level_of(tensors.make(results, shape), 0)
    cdef Block scratch
    cdef char *memory
    if keeps_tape:
        size = cell.batch * cell.row_bytes // tensors.itemsize
        results.append(tape := x.new_empty(size))
        memory = tensors.read(tape, shape_of(-1, size)).data
    else:
        scratch = take_block(min(cell.batch, <Py_ssize_t>CHUNK_ROWS) * cell.row_bytes)
        memory = scratch.data
    run_level(&cell, memory, keeps_tape, new_h, new_c)
    return results


def step_stack(module, x, hx, weights):
    """What a one-way nn.LSTM, nn.GRU or nn.RNN gives for one step, without dropout or a tape.

    None if `x` is not one step, or if the arguments do not fit.
    """
    cdef Tensors tensors = Tensors()
    cdef Tensor given
    cdef Py_ssize_t inputs = module.input_size, units = module.hidden_size, batch = 1
    cdef Py_ssize_t level, levels = module.num_layers
    cdef int batch_axis = not module.batch_first, count = 4 if module.bias else 2
    cdef Shape x_shape = Shape(2, -1, -1, [1, inputs, 0])
    cdef Shape shape = Shape(2, -1, 0, [levels, units, 0])
    if tensors.look_at(x, &given) and given.ndim == 3:
        batch = given.shape[batch_axis]
        x_shape = Shape(3, batch_axis, -1, [1, 1, inputs])
        x_shape.sizes[batch_axis] = batch
        shape = Shape(3, 1, 0, [levels, batch, units])
    cdef lf_rows source = level_of(tensors.read(x, x_shape), 0)
    if not (tensors.fit and batch and 0 < count * levels == len(weights)):
        return None

    cdef Cell cell
    wire(&cell, MODES[module.mode], units, tensors.itemsize)
    h, c = parts_of(cell.mode, hx)
    cdef lf_sequences old_h = read_state(tensors, h, shape), old_c = read_state(tensors, c, shape)
    cdef list results = []
    cdef lf_rows y = level_of(tensors.make(results, with_width(x_shape, units)), 0)
    cdef lf_sequences new_h = tensors.make(results, shape), new_c = new_h
    if cell.mode == LSTM:
        new_c = tensors.make(results, shape)
    cdef Block scratch = take_block(min(batch, <Py_ssize_t>CHUNK_ROWS) * cell.row_bytes)
    cell.batch = batch
    for level in range(levels):
        cell.x, cell.inputs = source, units if level else inputs
        cell.h, cell.c = level_of(old_h, level), level_of(old_c, level)
        read_weights(&cell, tensors, weights, level * count, count)
        if not (tensors.fit and units and inputs):
            return None
        source = level_of(new_h, level)
        run_level(&cell, scratch.data, False, source, level_of(new_c, level))
    cell.kernels.copy(y, source, batch, units, False)
    return results[0], (results[1], results[2]) if cell.mode == LSTM else results[1]
