# Maps and products, a block of rows at a time, so that what passes between them stays in cache.

cdef enum:
    LEFT, RIGHT, BIAS, OUT, SCALES

# What a product's vectors run along, as in graph/lowering/pending.py.
cdef enum Vectors:
    COLUMNS, ROWS, DEPTH


@cython.final
cdef class Product:
    """Each group's columns of a block: out = bias + left · right.

    `operands` are those four. The bias may have slot -1, for none. Each is followed by its strides
    between groups, between rows (for the right side, strips), and along the depth. The product has
    `rows` for each row of the block. Unless its vectors run along the columns, `strips` counts
    columns. Along the rows it is transposed, with the weights on the left.

    With `level_bytes`, the right side is `words` deep in integers, and a fifth operand has its
    column scales. The left side is then rounded first, into the scratch.
    """

    cdef Backend backend
    cdef cnp.ndarray operand_table
    cdef const Py_ssize_t *operands
    cdef int operand_length
    cdef Py_ssize_t rows, groups, depth, strips, words, level_bytes
    cdef Vectors vectors

    def __cinit__(
        self, Backend backend not None, operands, Py_ssize_t rows, Py_ssize_t groups,
        Py_ssize_t depth, Py_ssize_t strips, Vectors vectors, Py_ssize_t level_bytes=0,
        Py_ssize_t words=0,
    ):
        self.backend, self.rows, self.vectors = backend, rows, vectors
        self.groups, self.depth, self.strips = groups, depth, strips
        self.operand_table, self.operand_length = as_table(operands), len(operands[0])
        self.operands = entries_of(self.operand_table)
        self.level_bytes, self.words = level_bytes, words

    cdef inline Py_ssize_t words_stride(self) noexcept nogil:
        """With room for split words and a scale, and odd in lines to spread over the cache."""
        return (self.words * (3 - self.level_bytes) // 16 + 2 | 1) * 64

    cdef inline Py_ssize_t spare_bytes(self) noexcept nogil:
        return LF_ROUNDED_TOGETHER * whole_lines(self.words * 16 // self.level_bytes)

    cdef Py_ssize_t rounding_bytes(self, Py_ssize_t block_rows) noexcept nogil:
        if not self.level_bytes:
            return 0
        return self.spare_bytes() + block_rows * self.rows * self.words_stride()

    cdef void multiply_rounded(
        self, const lf_kernels *kernels, lf_product p, const char *scales, char *scratch
    ) noexcept nogil:
        cdef lf_rows words = lf_rows(scratch + self.spare_bytes(), self.words_stride())
        p.kind = (LF_INT8 if self.level_bytes == 1 else LF_INT16) + LF_DOT * has_dot(kernels)
        cdef lf_rounding rounding
        rounding.kind, rounding.rows = p.kind, p.rows
        rounding.width, rounding.words = self.depth, self.words
        rounding.target, rounding.source = words, p.left
        rounding.column_scales, rounding.spare = scales, scratch
        kernels.quantize(&rounding)
        p.left, p.left_depth_stride, p.depth = words, kernels.itemsize, self.words
        kernels.multiply(&p)

    cdef void run(
        self, const lf_kernels *kernels, const Call *call, const Block *block
    ) noexcept nogil:
        cdef char *data[5]
        cdef const Py_ssize_t *operands[5]
        cdef const Py_ssize_t *strides[5]
        cdef int role
        for role in range(5 if self.level_bytes else 4):
            operands[role] = self.operands + role * self.operand_length
            strides[role] = operands[role] + self.operand_length - 3
            data[role] = locate(call, operands[role], block.piece, block.scratch)
        cdef lf_product p
        p.rows, p.depth, p.strips = block.rows * self.rows, self.depth, self.strips
        if self.vectors == ROWS:
            p.rows, p.strips = p.strips, (p.rows - 1) // kernels.lanes + 1
        p.left.stride = row_stride(call, block, operands[LEFT][0], strides[LEFT][1])
        p.out.stride = row_stride(call, block, operands[OUT][0], strides[OUT][1])
        p.left_depth_stride, p.start = strides[LEFT][2], lf_rows(NULL, 0)
        p.right = lf_strips(NULL, strides[RIGHT][2], strides[RIGHT][1])
        p.descending, p.start_last, p.kind, p.widest = call.is_odd, False, LF_FLOATS, 0
        cdef Py_ssize_t group
        # In this order, each group's columns overwrite the padding of the one before.
        for group in range(self.groups):
            p.left.data = data[LEFT] + group * strides[LEFT][0]
            p.right.data = data[RIGHT] + group * strides[RIGHT][0]
            p.out.data = data[OUT] + group * strides[OUT][0]
            if operands[BIAS][0] >= 0:
                p.start.data = data[BIAS] + group * strides[BIAS][0]
            if self.level_bytes:
                self.multiply_rounded(
                    kernels, p, data[SCALES] + group * strides[SCALES][0],
                    block.scratch[<int>TEMPORARIES],
                )
            elif self.vectors == DEPTH:
                kernels.multiply_along(&p)
            else:
                self.backend.multiply(kernels, &p)


@cython.final
cdef class BlockJob(DividedJob):
    """A map that makes a product's left side, the product, and a map on its result, each optional.

    The last axis of `shape` counts blocks of `block_rows` rows, of which it has `length` in all.
    With a `length` of 0, the blocks run along a free axis instead. `scratch_rows` has the bytes of
    a row of the left side and of the product, where they pass through the scratch.
    """

    cdef Map before, after
    cdef Product product
    cdef Py_ssize_t block_rows, length, left_bytes, product_bytes, temporary_bytes

    def __cinit__(
        self, target, Rows rows, shape, Py_ssize_t block_rows, Py_ssize_t length, Map before,
        Product product, Map after, scratch_rows, double cycles,
    ):
        self.divide(target, rows, shape, cycles)
        self.before, self.product, self.after = before, product, after
        self.block_rows, self.length = block_rows, length
        self.left_bytes, self.product_bytes = scratch_rows
        cdef Map part
        for part in (before, after):
            if part is not None:
                self.temporary_bytes = max(self.temporary_bytes, part.temporaries * part.tile_bytes)

    cdef inline Py_ssize_t free_length(self, const Call *call) noexcept nogil:
        return self.steps_of(call) if self.steps_of(call) > 1 else call.batch

    cdef inline Py_ssize_t most_rows(self, const Call *call) noexcept nogil:
        return self.block_rows if self.length else min(self.block_rows, self.free_length(call))

    cdef inline Py_ssize_t passing_bytes(self, const Call *call) noexcept nogil:
        """The maps' temporaries, whose place the product's rounded rows take in between."""
        if self.product is None:
            return self.temporary_bytes
        return max(self.temporary_bytes, self.product.rounding_bytes(self.most_rows(call)))

    cdef Py_ssize_t scratch_bytes(self, const Call *call) noexcept nogil:
        cdef Py_ssize_t rows = self.most_rows(call) * (self.left_bytes + self.product_bytes)
        return (rows + self.passing_bytes(call) + 127) & ~63

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        cdef Py_ssize_t rows = call.batch * self.steps_of(call)
        if self.length or rows <= 1:
            return rows * self.pieces_per_row
        cdef Py_ssize_t length = self.free_length(call)
        return rows // length * ((length - 1) // self.block_rows + 1) * self.pieces_per_row

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        if self.length:
            DividedJob.run_pieces(self, call, first, last, scratch)
            return
        cdef Piece piece
        cdef Py_ssize_t length = self.free_length(call), start, blocks, rest
        cdef FreeAxis axis = STEPS if self.steps_of(call) > 1 else SEQUENCES
        while first < last:
            rest, start = self.find_piece(&piece, first), 0
            if rest:
                blocks = (length - 1) // self.block_rows + 1
                start = rest % blocks * self.block_rows
                piece.sequence = rest // blocks if axis == STEPS else start
                piece.step = start if axis == STEPS else 0
            self.run_block(call, &piece, min(self.block_rows, length - start), axis, scratch)
            first += 1

    cdef void run_piece(self, Call *call, const Piece *piece, char *scratch) noexcept nogil:
        cdef Py_ssize_t remaining = self.length - piece.index[self.axes - 1] * self.block_rows
        self.run_block(call, piece, min(self.block_rows, remaining), FIXED, scratch)

    cdef inline void run_block(
        self, Call *call, const Piece *piece, Py_ssize_t rows, FreeAxis axis, char *scratch
    ) noexcept nogil:
        cdef Block block
        block.piece, block.rows, block.axis = piece, rows, axis
        block.scratch[<int>TEMPORARIES] = scratch
        scratch += self.passing_bytes(call)
        block.scratch[<int>PRODUCT_ROWS] = scratch
        block.scratch[<int>LEFT_ROWS] = scratch + self.most_rows(call) * self.product_bytes
        if self.before is not None:
            self.before.run(call, &block)
        if self.product is not None:
            self.product.run(self.kernels, call, &block)
        if self.after is not None:
            self.after.run(call, &block)
