# One step of PyTorch's cells, from the equations of include/cells and its weights where they lie.
# A step reads each weight once, which does not repay packing them or comparing them with a copy.

cdef enum Mode:
    LSTM, GRU, RNN_TANH, RNN_RELU

cdef dict MODES = {"LSTM": LSTM, "GRU": GRU, "RNN_TANH": RNN_TANH, "RNN_RELU": RNN_RELU}

# A step's fields. BEFORE is an LSTM's c or a GRU's h. EXTRA is the new c or the GRU's gated sum.
cdef enum:
    ABSENT, GATES, RECURRENT, BEFORE, EXTRA, OUTPUT, FIELDS

# The order of PyTorch's weights. What comes from the state has the odd places.
cdef enum:
    WEIGHT_IH, WEIGHT_HH, BIAS_IH, BIAS_HH

cdef struct Cell:
    const lf_kernels *kernels
    Mode mode
    Py_ssize_t batch, inputs, units, gates, vectors
    # The fields lie side by side, in a row for each sequence.
    Py_ssize_t offsets[FIELDS]
    Py_ssize_t row_bytes
    int equation_count
    const lf_equation *equations[2]
    lf_op ops[2]
    # Of one level. A state without data is zeros.
    lf_rows x, h, c
    const char *weights[4]


cdef void add_equation(Cell *cell, const char *name, tuple operands) noexcept:
    cdef const lf_equation *equation = cell.kernels.equations
    cdef lf_op *op = &cell.ops[cell.equation_count]
    while strcmp(equation.name, name):
        equation += 1
    cell.equations[cell.equation_count] = equation
    cell.equation_count += 1
    for index in range(len(operands)):
        op.operands[index] = operands[index]
    op.units, op.gates, op.limit = cell.units, cell.gates, INFINITY
    op.standard = cell.mode != RNN_RELU
    op.activation = lf_activation(LF_LINEAR, 1, 1, 0, 0, INFINITY)


cdef void wire(Cell *cell, Mode mode, Py_ssize_t units, Py_ssize_t itemsize) except *:
    memset(cell, 0, sizeof(Cell))
    cell.kernels, cell.mode, cell.units = kernels_for(itemsize), mode, units
    cell.gates = 4 if mode == LSTM else 3 if mode == GRU else 1
    cell.vectors = (units - 1) // cell.kernels.lanes + 1
    cdef bint is_gated = cell.gates > 1
    cdef Py_ssize_t[FIELDS] widths = [0, cell.gates, 3 * (mode == GRU), is_gated, is_gated, 1]
    cdef Py_ssize_t field, vector_bytes = cell.kernels.lanes * itemsize
    for field in range(FIELDS):
        cell.offsets[field] = cell.row_bytes
        cell.row_bytes += widths[field] * cell.vectors * vector_bytes
    if mode == LSTM:
        add_equation(cell, "lstm_cell", (GATES, BEFORE, EXTRA))
        add_equation(cell, "lstm_output", (GATES, EXTRA, OUTPUT))
    elif mode == GRU:
        add_equation(cell, "gru_gates", (GATES, RECURRENT))
        add_equation(cell, "gru_output", (GATES, BEFORE, OUTPUT, EXTRA, RECURRENT))
    else:
        add_equation(cell, "activation", (GATES, OUTPUT))


cdef inline void point_at(lf_rows *fields, const Cell *cell, char *memory) noexcept nogil:
    cdef int field
    fields[<int>ABSENT] = lf_rows(NULL, 0)
    for field in range(GATES, FIELDS):
        fields[field] = lf_rows(memory + cell.offsets[field], cell.row_bytes)


cdef inline lf_rows from_place(lf_rows rows, Py_ssize_t row, Py_ssize_t offset) noexcept nogil:
    if rows.data:
        rows.data += row * rows.stride + offset
    return rows


cdef inline double product_cycles(const Cell *cell, Py_ssize_t depth) noexcept nogil:
    """Reading a vector of weights takes about as long as multiplying two rows by it."""
    return (cell.batch + 2.0) * cell.gates * cell.vectors * depth / 2


cdef int read_weights(Cell *cell, Tensors tensors, weights, Py_ssize_t first, int count) except -1:
    """A level's `count` weights. A bias may be None."""
    cdef Py_ssize_t rows = cell.gates * cell.units
    cdef Shape shape
    cdef int index
    for index in range(4):
        weight = weights[first + index] if index < count else None
        cell.weights[index] = NULL
        if index < BIAS_IH or weight is not None:
            shape = shape_of(-1, rows)
            if index < BIAS_IH:
                shape = shape_of(rows, cell.units if index else cell.inputs)
            cell.weights[index] = tensors.read(weight, shape, True).data
    return 0
