# A convolution's weights, laid out for its products, and their gradient on its way back.

cdef enum:
    PLAIN, FAST

# One way to take a convolution, as `Tiling` in graph/filters.py describes it.
cdef struct Tiling:
    Py_ssize_t points, windows, taps, pieces, window_spacing, tap_spacing, min_windows
    # A bundle counts as one group. The strips hold a group's outputs, and the depth its inputs for
    # each piece.
    Py_ssize_t groups, inputs, outputs, strips, depth
    char *weight

# A matrix for each group and, within that, for each point.
cdef struct Matrices:
    lf_strips first
    Py_ssize_t spacing


cdef inline Py_ssize_t first_tap(const Tiling *tiling, Py_ssize_t piece) noexcept nogil:
    cdef Py_ssize_t spacing = tiling.tap_spacing
    return piece if tiling.taps == 1 else piece % spacing + piece // spacing * spacing * tiling.taps


cdef inline lf_strips matrix_at(Matrices matrices, Py_ssize_t index) noexcept nogil:
    matrices.first.data += index * matrices.spacing
    return matrices.first


cdef struct Filling:
    void *filters
    const Tiling *tiling
    Matrices *matrices
    bint transposed
    char *spare


cdef void fill_matrices(void *argument, int member, int members) noexcept nogil:
    cdef Filling *own = <Filling *>argument
    (<PackedFilters>own.filters).fill(own.tiling, own.matrices[0], own.transposed, own.spare)


@cython.final
cdef class PackedFilters:
    """`tilings` has the plain one and then any faster one. Each is packed on first use.

    Each has one of `weights`, (outputs, inputs of a bundle, taps), which must not change.
    """

    cdef const lf_kernels *kernels
    cdef Backend backend
    cdef cnp.ndarray padded_bias
    cdef char *bias
    cdef list weights, blocks
    cdef Py_ssize_t size, vector_bytes, tiling_count
    cdef Tiling tilings[2]
    # By tiling, and by whether they are transposed.
    cdef Matrices matrices[2][2]

    def __cinit__(self, weights, bias, tuple tilings not None, Backend backend not None, str isa):
        self.weights, self.blocks = [np.ascontiguousarray(own) for own in weights], []
        cdef cnp.ndarray weight = self.weights[0]
        self.kernels, self.backend = kernels_for(weight.dtype.itemsize, isa), backend
        self.size, self.vector_bytes = weight.shape[2], self.kernels.lanes * self.kernels.itemsize
        if bias is not None:
            self.padded_bias = np.zeros(len(bias) + self.kernels.lanes, weight.dtype)
            self.padded_bias[:len(bias)], self.bias = bias, self.padded_bias.data
        for own, weight in zip(tilings[:2], self.weights, strict=True):
            inputs, outputs = weight.shape[1], len(weight) // own.groups
            self.tilings[self.tiling_count] = Tiling(
                own.points, own.windows, own.taps, own.pieces, own.window_spacing, own.tap_spacing,
                own.min_windows, own.groups, inputs, outputs,
                (outputs - 1) // self.kernels.lanes + 1, own.pieces * inputs, weight.data,
            )
            self.tiling_count += 1

    cdef inline Py_ssize_t strip_bytes(self, const Tiling *tiling) noexcept nogil:
        """Of a vector of outputs with all their weights, in the parameter's own order."""
        return tiling.inputs * self.size * self.vector_bytes

    cdef inline lf_matrix group_of(
        self, const Tiling *tiling, char *weight, Py_ssize_t group
    ) noexcept nogil:
        cdef Py_ssize_t depth = tiling.inputs * self.size
        weight += group * tiling.outputs * depth * self.kernels.itemsize
        return lf_matrix(weight, 1, tiling.outputs, depth, False)

    cdef void move_taps(
        self, const Tiling *tiling, char *strip, lf_rows points, Py_ssize_t point_stride,
        bint is_gradient,
    ) noexcept nogil:
        """From such a strip to the same strip of each point's matrix, or for a gradient back."""
        cdef lf_tiles tiles
        cdef Py_ssize_t piece, index, tap
        tiles.count, tiles.rows = tiling.taps, tiling.inputs
        tiles.stride = self.size * self.vector_bytes
        tiles.groups, tiles.group_stride, tiles.width = 1, 0, self.kernels.lanes
        tiles.points, tiles.point_stride = points, point_stride
        for piece in range(tiling.pieces):
            for index in range(tiling.taps):
                tap = first_tap(tiling, piece) + index * tiling.tap_spacing
                tiles.steps[index] = strip + tap * self.vector_bytes if tap < self.size else NULL
            if is_gradient:
                self.kernels.from_points(&tiles, False)
            else:
                self.kernels.to_points(&tiles)
            tiles.points.data += tiling.inputs * points.stride

    @cython.critical_section
    cdef int prepare(self, int way, bint transposed) except -1:
        if self.matrices[way][transposed].first.data:
            return 0
        cdef const Tiling *tiling = &self.tilings[way]
        cdef Py_ssize_t lanes = self.kernels.lanes, vector = self.vector_bytes
        cdef Py_ssize_t depth = tiling.depth, strips = tiling.strips
        cdef Matrices made
        if transposed:
            depth, strips = strips * lanes, (depth - 1) // lanes + 1
        made.first = self.backend.strips_for(depth, strips, vector)
        made.spacing = (depth | 1) * (strips | 1) * vector
        cdef Block block = take_block(tiling.groups * tiling.points * made.spacing)
        cdef Py_ssize_t at_points = tiling.points * tiling.depth * vector
        cdef Block spare = take_block(self.strip_bytes(tiling) + at_points)
        made.first.data = block.data
        cdef Filling filling = Filling(<void *>self, tiling, &made, transposed, spare.data)
        # As a task, so that the host's float mode does not reach the transforms.
        run_team(fill_matrices, &filling, 0, 0, NULL)
        self.blocks.append(block)
        # Waiting for the pool lets other threads in, and one may be using its own.
        if self.matrices[way][transposed].first.data == NULL:
            self.matrices[way][transposed] = made
        return 0

    cdef void fill(
        self, const Tiling *tiling, Matrices matrices, bint transposed, char *spare
    ) noexcept nogil:
        cdef Py_ssize_t lanes = self.kernels.lanes, vector = self.vector_bytes
        cdef Py_ssize_t group, strip, point, size = tiling.depth * vector
        cdef char *points = spare + self.strip_bytes(tiling)
        cdef lf_strips target
        cdef lf_matrix weight
        for group in range(tiling.groups):
            weight = self.group_of(tiling, tiling.weight, group)
            for strip in range(tiling.strips):
                self.kernels.pack(lf_strips(spare, vector, 0), weight, strip, strip + 1)
                if not transposed:
                    target = matrix_at(matrices, group * tiling.points)
                    target.data += strip * target.strip_stride
                    self.move_taps(
                        tiling, spare, lf_rows(target.data, target.depth_stride), matrices.spacing,
                        False,
                    )
                    continue
                self.move_taps(tiling, spare, lf_rows(points, vector), size, False)
                for point in range(tiling.points):
                    target = matrix_at(matrices, group * tiling.points + point)
                    target.data += strip * lanes * target.depth_stride
                    self.kernels.pack(
                        target, lf_matrix(points + point * size, 1, tiling.depth, lanes, False), 0,
                        (tiling.depth - 1) // lanes + 1,
                    )

    cdef void unpack_gradient(
        self, const Tiling *tiling, char *gradient, Matrices totals, char *spare
    ) noexcept nogil:
        cdef Py_ssize_t group, strip
        cdef lf_strips own
        for group in range(tiling.groups):
            own = matrix_at(totals, group * tiling.points)
            for strip in range(tiling.strips):
                self.move_taps(
                    tiling, spare, lf_rows(own.data + strip * own.strip_stride, own.depth_stride),
                    totals.spacing, True,
                )
                self.kernels.unpack(
                    self.group_of(tiling, gradient, group), lf_strips(spare, self.vector_bytes, 0),
                    strip, strip + 1, False,
                )
