# A fused run of elementwise functions, over any count of axes.

cdef enum:
    # A job's scratch has a part for each of these. Operands name them as the slots -1, -2 and -3.
    LEFT_ROWS, PRODUCT_ROWS, TEMPORARIES

cdef enum FreeAxis:
    FIXED, SEQUENCES, STEPS

# A piece's rows: how many, and whether they run along one of the free axes.
cdef struct Block:
    const Piece *piece
    Py_ssize_t rows
    FreeAxis axis
    char *scratch[3]


cdef inline Py_ssize_t row_stride(
    const Call *call, const Block *block, Py_ssize_t slot, Py_ssize_t fixed
) noexcept nogil:
    if block.axis == FIXED or slot < 0:
        return fixed
    return call.slots[slot].time_stride if block.axis == STEPS else call.slots[slot].sequence_stride


@cython.final
cdef class Map:
    """The last two axes of `shape` are the planes of include/maps.h.

    Axis `block_axis` is `shape[block_axis]` long for each row of a block. An operand's strides on
    these axes follow those on the job's. An instruction is a function's name, its target and its
    sources. They index the operands, and after those the temporaries.
    """

    cdef const lf_kernels *kernels
    cdef lf_map program
    cdef cnp.ndarray shape_table, operand_table, instruction_bytes
    cdef const Py_ssize_t *shape
    cdef const Py_ssize_t *operands
    cdef int axes, block_axis, operand_length, temporaries
    cdef Py_ssize_t tile_stride, tile_bytes

    def __cinit__(
        self, target, shape, int block_axis, operands, instructions, int temporaries, tile
    ):
        self.kernels = kernels_for(target.dtype.itemsize, target.isa)
        if len(operands) + temporaries > LF_MAP_PLANES or not 2 <= len(shape) <= MAX_AXES:
            raise ValueError("a map has too many operands or axes")
        self.shape_table, self.operand_table = as_table(shape), as_table(operands)
        self.shape, self.operands = entries_of(self.shape_table), entries_of(self.operand_table)
        self.axes, self.block_axis, self.operand_length = len(shape), block_axis, len(operands[0])
        self.instruction_bytes = np.zeros(len(instructions) * sizeof(lf_instruction), np.uint8)
        cdef lf_instruction *instruction = <lf_instruction *>self.instruction_bytes.data
        self.program = lf_map(instruction, len(instructions), len(operands), tile[0], tile[1])
        cdef Py_ssize_t lanes = self.kernels.lanes
        self.tile_stride = (self.program.tile_width + lanes - 1) // lanes * lanes
        self.tile_stride *= self.kernels.itemsize
        self.temporaries, self.tile_bytes = temporaries, self.program.tile_rows * self.tile_stride
        for name, result, *sources in instructions:
            encode_instruction(self.kernels, instruction, name, result, sources)
            instruction.has_room = instruction.target >= len(operands)
            instruction += 1

    cdef void run(self, const Call *call, const Block *block) noexcept nogil:
        cdef lf_plane planes[LF_MAP_PLANES]
        cdef char *origins[LF_MAP_PLANES]
        cdef Py_ssize_t shape[MAX_AXES]
        cdef Py_ssize_t index[MAX_AXES]
        cdef int number, axis, outer = self.axes - 2, count = self.program.operands
        cdef const Py_ssize_t *operand = self.operands
        cdef const Py_ssize_t *strides
        for axis in range(self.axes):
            shape[axis] = self.shape[axis] * (block.rows if axis == self.block_axis else 1)
            index[axis] = 0
        for number in range(count):
            origins[number] = locate(call, operand, block.piece, block.scratch)
            strides = operand + self.operand_length - 2
            planes[number] = lf_plane(
                origins[number], row_stride(call, block, operand[0], strides[0]), strides[1]
            )
            operand += self.operand_length
        for number in range(self.temporaries):
            planes[count + number] = lf_plane(
                block.scratch[<int>TEMPORARIES] + number * self.tile_bytes, self.tile_stride,
                self.kernels.itemsize,
            )
        while True:
            self.kernels.map(&self.program, planes, shape[outer], shape[outer + 1])
            if not advance(index, shape, outer):
                return
            for number in range(count):
                strides = self.operands + (number + 1) * self.operand_length - self.axes
                planes[number].data = origins[number]
                for axis in range(outer):
                    planes[number].data += index[axis] * strides[axis]
