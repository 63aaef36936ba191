# Equations that were written in Python: runs of the functions of include/maps.h over a block.

cdef enum:
    # The temporaries of a tile share this room on the stack, which leaves half of L1 to the fields.
    TEMPORARY_BYTES = 16 << 10
    MAX_TILE_BYTES = 2 << 10

# One gate of a field, or of its gradient.
cdef struct MapOperand:
    int field
    bint is_gradient
    Py_ssize_t gate, gates
    # A product reads this many bytes of padding in its last vector, so they must not hold NaN.
    Py_ssize_t cleared


@cython.final
cdef class FieldMap:
    """An instruction is a function's name, its target and its sources.

    They index the operands, then the numbers, and then the temporaries.
    """

    cdef const lf_kernels *kernels
    cdef lf_map program
    cdef MapOperand operands[LF_MAP_PLANES]
    cdef int operand_count, temporaries
    cdef Py_ssize_t vector_bytes, vectors, tile_vectors
    cdef bint clears
    # Each number fills a vector.
    cdef bytes numbers
    cdef bytearray instructions
    cdef char *first_number

    def __cinit__(self, Program program, operands, numbers, int temporaries, instructions):
        cdef Py_ssize_t lanes = program.graph.kernels.lanes
        cdef Py_ssize_t units = program.widths[program.graph.phase_count - 1]
        cdef int planes = len(operands) + len(numbers) + temporaries
        check_room(planes, LF_MAP_PLANES + 1, "values in one run of equations")
        self.kernels, self.vector_bytes = program.graph.kernels, program.graph.vector_bytes
        self.operand_count, self.temporaries = len(operands), temporaries
        self.vectors = program.open_phase().vectors
        self.tile_vectors = min(MAX_TILE_BYTES, TEMPORARY_BYTES // max(temporaries, 1))
        self.tile_vectors //= self.vector_bytes
        cdef MapOperand *operand = self.operands
        cdef Field *field
        for operand.field, operand.gate, operand.is_gradient in operands:
            field = program.field(operand.field)
            if field.units != units or not 0 <= operand.gate < field.gates:
                raise ValueError(f"field {operand.field} does not fit a map of {units} units")
            operand.gates = field.gates
            if operand.is_gradient and field.gates > 1 and not field.tail:
                operand.cleared = (self.vectors * lanes - units) * self.kernels.itemsize
                self.clears |= operand.cleared > 0
            operand += 1
        self.numbers = np.repeat(np.array(numbers, program.dtype), lanes).tobytes()
        self.first_number = self.numbers
        self.instructions = bytearray(len(instructions) * sizeof(lf_instruction))
        cdef lf_instruction *instruction = <lf_instruction *><char *>self.instructions
        self.program = lf_map(instruction, len(instructions), planes - temporaries, 0, 0)
        for name, target, *sources in instructions:
            encode_instruction(self.kernels, instruction, name, target, sources)
            instruction.has_room = True
            instruction += 1

    cdef inline void run(self, const lf_block *block) noexcept nogil:
        cdef lf_plane planes[LF_MAP_PLANES]
        cdef char room[TEMPORARY_BYTES + 64]
        cdef char *temporary = <char *>((<size_t>&room[63]) & ~<size_t>63)
        cdef Py_ssize_t size = self.vector_bytes, itemsize = self.kernels.itemsize
        cdef Py_ssize_t vectors = block.last - block.first, wide = min(vectors, self.tile_vectors)
        cdef const MapOperand *operand
        cdef lf_map program = self.program
        cdef lf_rows rows
        cdef int index
        program.tile_rows, program.tile_width = block.rows, wide * self.kernels.lanes
        if block.rows * wide > self.tile_vectors:
            program.tile_rows = self.tile_vectors // wide
        for index in range(self.operand_count):
            operand = &self.operands[index]
            rows = (block.gradients if operand.is_gradient else block.values)[operand.field]
            # A gate's vectors lie `gates` apart, which is what this stride of columns gives.
            planes[index] = lf_plane(
                rows.data + (block.first * operand.gates + operand.gate) * size, rows.stride,
                operand.gates * itemsize,
            )
        for index in range(program.operands - self.operand_count):
            planes[self.operand_count + index] = lf_plane(self.first_number + index * size, 0, 0)
        for index in range(program.operands, program.operands + self.temporaries):
            planes[index] = lf_plane(temporary, wide * size, itemsize)
            temporary += program.tile_rows * wide * size
        self.kernels.map(&program, planes, block.rows, vectors * self.kernels.lanes)
        if self.clears and block.last == self.vectors:
            self.clear_padding(block)

    cdef void clear_padding(self, const lf_block *block) noexcept nogil:
        cdef const MapOperand *operand
        cdef lf_rows rows
        cdef Py_ssize_t end, row
        cdef int index
        for index in range(self.operand_count):
            operand = &self.operands[index]
            rows = block.gradients[operand.field]
            end = ((self.vectors - 1) * operand.gates + operand.gate + 1) * self.vector_bytes
            for row in range(block.rows if operand.cleared else 0):
                memset(rows.data + row * rows.stride + end - operand.cleared, 0, operand.cleared)


cdef void map_forward(const lf_op *op, const lf_block *block) noexcept nogil:
    cdef const Equation *equation = <const Equation *>op
    (<FieldMap>(equation.taping_map if block.has_tape else equation.plain_map)).run(block)


cdef void map_backward(const lf_op *op, const lf_block *block) noexcept nogil:
    (<FieldMap>(<const Equation *>op).backward_map).run(block)
