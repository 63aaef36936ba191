# A convolution along time. Tiles of windows from any sequences are gathered into a block that stays
# in cache, multiplied there, and scattered. Without minimal filtering, a tile is one window.

cdef enum:
    # The tiles of a block. Backward adds to all the weights' totals for each, and so takes more.
    FORWARD_TILES = 48
    BACKWARD_TILES = 96
    # About as many windows make a piece that a thread can take.
    PIECE_WINDOWS = 96
    # On fewer windows, backward would not win back the transforms of the weights' gradient.
    MIN_MINIMAL_BACKWARD = 256

# Tiles of one sequence that follow each other evenly.
cdef struct Run:
    # Where its inputs are, or in backward where their gradients go.
    Timeline line
    # The first window, its first step, its outputs, and how many windows of a tile exist.
    Py_ssize_t window, start, windows
    lf_rows y
    Py_ssize_t tiles
    bint is_inside

# A thread's scratch. `inputs` and `outputs` have a row for each tile, at the first point.
cdef struct TileBlock:
    int way
    const Tiling *tiling
    Py_ssize_t tiles, run_count
    Run *runs
    lf_rows *taps
    lf_rows inputs, outputs
    Py_ssize_t input_spacing, output_spacing, group_bytes
    # The weights' gradient so far, and after it the bias's.
    Matrices totals
    char *bias_totals
    bint has_totals
    char *end


cdef struct Totals:
    void *job
    const Call *call


cdef void add_up_totals(void *argument, int member, int members) noexcept nogil:
    cdef Totals *totals = <Totals *>argument
    (<ConvolutionJob>totals.job).add_up_parts(totals.call)


@cython.final
cdef class ConvolutionJob(WindowJob):
    """Its weights are `PackedFilters`, and their gradient is a weight's and a bias's array.

    Forward, a piece is some windows of a sequence. Backward, it is a thread's share of the batch.
    """

    cdef PackedFilters filters
    cdef Py_ssize_t piece_windows, pieces_per_sequence, capacity, parts_of_batch, block_bytes
    cdef int best_way
    cdef char *d_bias
    # The tape, with a flag for each piece. After any outlier, all of backward goes the plain way.
    cdef char *has_outlier

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef PackedFilters filters = objects[self.weights_key]
        if filters is None or filters.kernels != self.kernels or filters.size != self.size:
            raise ValueError("the weights were packed for another layer")
        cdef Py_ssize_t windows = steps_in(call, self.outputs[0].rows)
        cdef cnp.ndarray d_weight, d_bias
        self.filters, self.d_weights = filters, NULL
        self.best_way = FAST if self.may_go_fast(call.batch, windows) else PLAIN
        if self.backward and True in objects[self.tape_key]:
            self.best_way = PLAIN
        cdef const Tiling *tiling = &filters.tilings[self.best_way]
        if (tiling.groups * tiling.inputs, tiling.groups * tiling.outputs) != (
            self.width, self.outputs[0].width
        ):
            raise ValueError("the weights do not have the layout that their layer needs")
        cdef Py_ssize_t together = tiling.windows * tiling.window_spacing
        self.piece_windows = max(PIECE_WINDOWS // together, 1) * together
        self.pieces_per_sequence = max(windows - 1, 0) // self.piece_windows + 1
        if self.tape_key is not None and not self.backward:
            objects[self.tape_key] = tape = bytearray(call.batch * self.pieces_per_sequence)
            self.has_outlier = tape
        self.capacity = BACKWARD_TILES if self.backward else FORWARD_TILES
        self.capacity = max(min(self.capacity, call.batch * windows), 1)
        if self.gradient_key is not None:
            d_weight = np.empty_like(filters.weights[self.best_way])
            d_bias = np.empty(self.outputs[0].width, d_weight.dtype)
            objects[self.gradient_key] = d_weight, d_bias
            self.d_weights, self.d_bias = d_weight.data, d_bias.data
        self.block_bytes = 0
        for way in range(self.best_way if self.backward else PLAIN, self.best_way + 1):
            if not self.backward or self.d_inputs[<int>WINDOW_X].slot >= 0 or self.has_history():
                filters.prepare(way, self.backward)
            self.block_bytes = max(self.block_bytes, <Py_ssize_t>self.new_block(way, NULL).end)

        cdef double products = tiling.points * tiling.depth * tiling.groups * (tiling.strips + 1)
        cdef double cycles = (10 + products / 2 / tiling.windows) * call.batch * windows
        cycles *= 1 + self.backward
        cdef int threads = threads_for(
            call.batch * (1 if self.backward else self.pieces_per_sequence), cycles
        )
        self.parts_of_batch = threads = 1 if call.is_alone else threads
        return Needs(cycles, threads, threads * self.block_bytes)

    cdef inline bint has_history(self) noexcept nogil:
        return self.inputs[<int>WINDOW_HISTORY].width > 0

    cdef bint may_go_fast(self, Py_ssize_t batch, Py_ssize_t windows) noexcept:
        """Forward must not look at the batch, or a sequence's last bits would depend on it."""
        cdef const Tiling *fast = &self.filters.tilings[<int>FAST]
        return (
            self.filters.tiling_count > FAST and windows >= fast.min_windows
            and not (self.has_history() or self.inputs[<int>WINDOW_FLAGS].width)
            and not (self.backward and fast.points > 1 and batch * windows < MIN_MINIMAL_BACKWARD)
        )

    cdef TileBlock new_block(self, int way, char *scratch) noexcept nogil:
        cdef Py_ssize_t vector = self.filters.vector_bytes, itemsize = self.kernels.itemsize
        cdef const Tiling *tiling = &self.filters.tilings[way]
        cdef Py_ssize_t groups = tiling.groups, strips = tiling.strips
        cdef TileBlock block
        block.way, block.tiling, block.tiles, block.run_count = way, tiling, 0, 0
        block.runs = <Run *>scratch
        block.taps = <lf_rows *>(block.runs + self.capacity)
        scratch += whole_lines(self.capacity * sizeof(Run) + self.size * sizeof(lf_rows))
        # Whole vectors are stored, so each group and each row of outputs has room for one more.
        block.group_bytes = (tiling.depth * itemsize // vector + 2) * vector
        block.inputs = lf_rows(scratch, odd_lines(groups * block.group_bytes))
        block.input_spacing = odd_lines(self.capacity * block.inputs.stride)
        scratch += tiling.points * block.input_spacing
        block.outputs = lf_rows(scratch, odd_lines(self.outputs[0].width * itemsize + vector))
        block.output_spacing = odd_lines(self.capacity * block.outputs.stride)
        scratch += tiling.points * block.output_spacing
        block.totals.first = lf_strips(scratch, (strips | 1) * vector, vector)
        block.totals.spacing = odd_lines(tiling.depth * block.totals.first.depth_stride)
        block.bias_totals = scratch + groups * tiling.points * block.totals.spacing
        block.has_totals, block.end = False, scratch
        if self.d_weights:
            block.end = block.bias_totals + block.outputs.stride
            block.end += whole_lines(self.filters.strip_bytes(tiling))
        return block

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return self.parts_of_batch if self.backward else call.batch * self.pieces_per_sequence

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        cdef Totals totals = Totals(<void *>self, call)
        Job.run(self, call, needs)
        if self.d_weights and not lf_should_stop(call.watch, 0):
            # As a task, for its float mode.
            run_team(add_up_totals, &totals, 0, 0, NULL)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t part, sequence, count = self.pieces_per_sequence
        cdef TileBlock block
        if self.backward:
            for part in range(first, last):
                self.run_backward(call, part)
            return
        block = self.new_block(self.best_way, scratch)
        for sequence in range(first // count, (last + count - 1) // count):
            self.run_forward(
                call, &block, sequence, max(first - sequence * count, 0),
                min(last - sequence * count, count),
            )
        self.finish(&block)

    cdef void run_forward(
        self, const Call *call, TileBlock *block, Py_ssize_t sequence, Py_ssize_t first_piece,
        Py_ssize_t last_piece,
    ) noexcept nogil:
        cdef Timeline x = self.timeline(call, self.inputs, sequence)
        cdef Reach reach = self.reach_of(call, sequence, &x)
        cdef lf_rows y = rows_at(call, self.outputs[0], sequence, 0)
        cdef char *history = rows_at(call, self.outputs[1], sequence, 0).data
        cdef Py_ssize_t piece, first, last, end, steps = steps_in(call, self.outputs[0].rows)
        cdef int way
        if history and first_piece == 0:
            self.pass_on(&x, history)
        for piece in range(first_piece, last_piece if y.data else 0):
            first, end = piece * self.piece_windows, min((piece + 1) * self.piece_windows, steps)
            last = max(first, min(end, reach.count))
            if last < end:
                self.clear(y, last, end, self.outputs[0].width)
            if first == last:
                continue
            way = self.best_way
            if way == FAST and not self.is_moderate(&x, &reach, first, last):
                way = PLAIN
                if self.has_outlier:
                    self.has_outlier[sequence * self.pieces_per_sequence + piece] = True
            if reach.count < self.filters.tilings[way].min_windows:
                way = PLAIN
            if way != block.way:
                self.finish(block)
                block[0] = self.new_block(way, <char *>block.runs)
            self.add_windows(call, block, &x, &x, &reach, y, first, last)

    cdef bint is_moderate(
        self, const Timeline *x, const Reach *reach, Py_ssize_t first, Py_ssize_t last
    ) noexcept nogil:
        """A bundle would spread a NaN or an infinity to other outputs, and a tile any outlier."""
        cdef const Tiling *tiling = &self.filters.tilings[<int>FAST]
        cdef Py_ssize_t low = max(first * self.stride - reach.before, 0)
        cdef Py_ssize_t high = last * self.stride - reach.before + self.span
        high = min(high + LF_POINTS * tiling.window_spacing * self.stride, x.length)
        # Every window holds a whole run, even one that is mostly padding. Single steps of few
        # channels would be small by chance.
        cdef Py_ssize_t run = min(
            (self.size + 1) // 2 if self.span == self.size else 1, self.span - reach.before,
            x.length + reach.before - (reach.count - 1) * self.stride,
        )
        run = max(run, 1)
        return low >= high or self.kernels.are_moderate(
            lf_rows(x.steps.data + low * x.steps.stride, x.steps.stride), high - low, self.width,
            run, run, 0 if tiling.points > 1 else INFINITY,
        )

    cdef void run_backward(self, const Call *call, Py_ssize_t part) noexcept nogil:
        cdef TileBlock block = self.new_block(self.best_way, call.scratch + part * self.block_bytes)
        cdef Py_ssize_t sequence, piece, first, parts = self.parts_of_batch
        cdef Timeline x, dx
        cdef Reach reach
        cdef lf_rows dy
        cdef char *d_history
        for sequence in range(call.batch * part // parts, call.batch * (part + 1) // parts):
            x = self.timeline(call, self.inputs, sequence)
            dx = self.cleared_gradients(call, sequence)
            reach = self.reach_of(call, sequence, &x)
            dy = rows_at(call, self.d_outputs[0], sequence, 0)
            d_history = rows_at(call, self.d_outputs[1], sequence, 0).data
            if d_history:
                self.pass_on(&dx, d_history)
            for piece in range(self.pieces_per_sequence if dy.data else 0):
                first = piece * self.piece_windows
                self.add_windows(
                    call, &block, &x, &dx, &reach, dy, first,
                    min(first + self.piece_windows, reach.count),
                )
        self.finish(&block)
        if self.d_weights and not block.has_totals:
            memset(block.totals.first.data, 0, block.end - block.totals.first.data)

    cdef void add_windows(
        self, const Call *call, TileBlock *block, const Timeline *x, const Timeline *dx,
        const Reach *reach, lf_rows y, Py_ssize_t first, Py_ssize_t last,
    ) noexcept nogil:
        """Tiles that lie wholly within the steps go in runs, and the others one by one."""
        cdef Py_ssize_t spacing = block.tiling.window_spacing, windows = block.tiling.windows
        # A piece that lacks taps still reads the steps under them.
        cdef Py_ssize_t inside = min(last, reach.last - (block.tiling.taps - 1) * spacing)
        cdef Py_ssize_t phase, window
        cdef Run *run
        for phase in range(min(spacing, last - first)):
            window = first + phase
            while window < last and not lf_should_stop(call.watch, 0):
                run = &block.runs[block.run_count]
                run.window, run.start = window, window * self.stride - reach.before
                run.y = lf_rows(y.data + window * y.stride, y.stride)
                run.is_inside = reach.first <= window < inside - (windows - 1) * spacing
                run.tiles, run.windows = 1, windows
                if run.is_inside:
                    run.tiles = (inside - window + spacing - 1) // (spacing * windows)
                    run.tiles = min(run.tiles, self.capacity - block.tiles)
                elif windows > 1:
                    run.windows = min(windows, (last - window + spacing - 1) // spacing)
                if self.d_weights or not self.backward:
                    self.move_inputs(block, run, x, True)
                if self.backward:
                    self.move_outputs(block, run)
                    run.line = dx[0]
                window += run.tiles * windows * spacing
                block.tiles, block.run_count = block.tiles + run.tiles, block.run_count + 1
                if block.tiles == self.capacity:
                    self.finish(block)

    cdef void move_inputs(
        self, const TileBlock *block, const Run *run, const Timeline *line, bint gathers
    ) noexcept nogil:
        """Gathers a run's steps into the block's next rows, or adds those to their gradients."""
        cdef const Tiling *tiling = block.tiling
        cdef Py_ssize_t spacing = tiling.window_spacing * self.stride, pieces = tiling.pieces
        cdef Py_ssize_t piece, index, step
        cdef bint is_there
        cdef lf_tiles tiles
        tiles.count, tiles.rows = tiling.points, run.tiles
        tiles.groups, tiles.width = tiling.groups, tiling.inputs
        tiles.stride = tiling.windows * spacing * line.steps.stride
        tiles.points = block.inputs
        tiles.points.data += block.tiles * block.inputs.stride
        tiles.point_stride, tiles.group_stride = block.input_spacing, block.group_bytes
        if tiling.points == 1:
            self.find_taps(block.taps, line, run.start, run.window * self.stride)
            if run.is_inside and tiles.groups == 1 and (
                self.dilation * line.steps.stride == self.tap_bytes
            ):
                # The taps are neighbours in memory.
                tiles.width, pieces = tiling.depth, 1
        for piece in range(pieces):
            if tiling.points == 1:
                tiles.steps[0] = block.taps[piece].data
            else:
                step = run.start + first_tap(tiling, piece) * self.dilation
                for index in range(LF_POINTS):
                    is_there = 0 <= step < line.length
                    tiles.steps[index] = self.step_at(line, step) if is_there else NULL
                    step += spacing
            if gathers:
                self.kernels.to_points(&tiles)
            else:
                self.kernels.from_points(&tiles, True)
            tiles.points.data += tiles.width * self.kernels.itemsize

    cdef void move_outputs(self, const TileBlock *block, const Run *run) noexcept nogil:
        """Scatters the block's next rows to a run's outputs, or gathers their gradients."""
        cdef Py_ssize_t index, stride = block.tiling.window_spacing * run.y.stride
        cdef lf_tiles tiles
        tiles.count, tiles.rows = block.tiling.windows, run.tiles
        tiles.groups, tiles.width, tiles.stride = 1, self.outputs[0].width, tiles.count * stride
        tiles.points = block.outputs
        tiles.points.data += block.tiles * block.outputs.stride
        tiles.point_stride, tiles.group_stride = block.output_spacing, 0
        for index in range(tiles.count):
            tiles.steps[index] = run.y.data + index * stride if index < run.windows else NULL
        if self.backward:
            self.kernels.to_points(&tiles)
        else:
            self.kernels.from_points(&tiles, False)

    cdef void finish(self, TileBlock *block) noexcept nogil:
        """Multiplies and scatters what the block holds, and leaves it empty."""
        cdef bint scatters = (
            not self.backward or self.d_inputs[<int>WINDOW_X].slot >= 0 or self.has_history()
        )
        cdef Py_ssize_t group, point
        cdef const Run *run
        if block.tiles == 0:
            return
        if block.tiling.points > 1:
            record_path(LF_MINIMAL_FILTERING)
        for point in range(block.tiling.points):
            # In this order, each group's outputs overwrite the padding of the one before.
            for group in range(block.tiling.groups):
                self.multiply(block, group, point, scatters)
        block.has_totals, block.tiles = True, 0
        for run in block.runs[:block.run_count if scatters else 0]:
            if self.backward:
                self.move_inputs(block, run, &run.line, False)
            else:
                self.move_outputs(block, run)
            block.tiles += run.tiles
        block.tiles = block.run_count = 0

    cdef void multiply(
        self, const TileBlock *block, Py_ssize_t group, Py_ssize_t point, bint scatters
    ) noexcept nogil:
        cdef const lf_kernels *kernels = self.kernels
        cdef Py_ssize_t depth = block.tiling.depth, index = group * block.tiling.points + point
        cdef Py_ssize_t column = group * block.tiling.outputs * kernels.itemsize
        cdef lf_rows x = block.inputs, y = block.outputs
        cdef lf_strips totals = matrix_at(block.totals, index)
        cdef bint has_bias = block.tiling.points == 1 or point == LF_POINT_OF_BIAS
        cdef lf_product p
        x.data += point * block.input_spacing + group * block.group_bytes
        y.data += point * block.output_spacing + column
        p.descending, p.kind, p.widest, p.strips = False, LF_FLOATS, 0, block.tiling.strips
        if self.d_weights:
            p.rows, p.depth, p.start_last = depth, block.tiles, True
            p.left, p.left_depth_stride = lf_rows(x.data, kernels.itemsize), x.stride
            p.right = lf_strips(y.data, y.stride, self.filters.vector_bytes)
            p.out = lf_rows(totals.data, totals.depth_stride)
            p.start = p.out if block.has_totals else ZEROS
            self.filters.backend.multiply(kernels, &p)
            if has_bias and group == 0:
                p.rows, p.left, p.left_depth_stride = 1, lf_rows(<char *>kernels.one, 0), 0
                p.strips = (self.outputs[0].width - 1) // kernels.lanes + 1
                p.out = lf_rows(block.bias_totals, 0)
                p.start = p.out if block.has_totals else ZEROS
                kernels.multiply(&p)
        if not scatters:
            return
        p.rows, p.left_depth_stride = block.tiles, kernels.itemsize
        p.right = matrix_at(self.filters.matrices[block.way][self.backward], index)
        p.start, p.start_last = ZEROS, False
        if self.backward:
            p.left, p.out = y, x
            p.depth, p.strips = block.tiling.outputs, (depth - 1) // kernels.lanes + 1
        else:
            p.left, p.out, p.depth = x, y, depth
            if has_bias and self.filters.bias:
                p.start.data = self.filters.bias + column
        self.filters.backend.multiply(kernels, &p)

    cdef void add_up_parts(self, const Call *call) noexcept nogil:
        """In a fixed order, whichever threads took them."""
        cdef TileBlock block = self.new_block(self.best_way, call.scratch)
        cdef char *totals = block.totals.first.data
        cdef char *spare = block.bias_totals + block.outputs.stride
        cdef Py_ssize_t part, itemsize = self.kernels.itemsize
        for part in range(1, self.parts_of_batch):
            self.kernels.copy(
                lf_rows(totals, 0), lf_rows(totals + part * self.block_bytes, 0), 1,
                (spare - totals) // itemsize, True,
            )
        self.filters.unpack_gradient(block.tiling, self.d_weights, block.totals, spare)
        memcpy(self.d_bias, block.bias_totals, self.outputs[0].width * itemsize)
