# Runs the attention kernels over a batch, each sequence on one thread.

cdef enum:
    # A call can be stopped after each block of this many targets.
    TARGET_BLOCK = 96
    # The product kernel counts rows and depth in 32 bits.
    MAX_SOURCES = 1 << 30

cdef enum:
    KEYS, VALUES, VISIBLE, QUERIES, START


@cython.final
cdef class AttendJob(KernelJob):
    """start + softmax(scores) · values, for each target. Without values, the keys are both.

    The weights are the vector of an additive score, or without queries, the one query. Their
    gradient has a row for each sequence, so that its sum does not depend on the threads. The tape
    holds the (batch, targets, steps) softmax.
    """

    cdef char *vector
    cdef char *d_vector
    cdef char *tape

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef Py_ssize_t row, width = self.inputs[<int>KEYS].width
        cdef Py_ssize_t targets = steps_in(call, self.rows), steps = self.sources(call)
        cdef double pairs = 0, vectors = (width + self.outputs[0].width) / self.kernels.lanes
        cdef cnp.ndarray array
        dtype = self.arguments[0].dtype
        if steps > MAX_SOURCES:
            raise ValueError(f"attention takes at most {MAX_SOURCES} steps, got {steps}")
        if self.weights_key is not None:
            array = objects[self.weights_key]
            if not cnp.PyArray_ISCARRAY_RO(array) or (array.size, array.dtype) != (width, dtype):
                raise ValueError("attention's vector does not have the layout that it needs")
            self.vector = array.data
            if self.backward:
                array = objects[self.gradient_key or self] = np.zeros((call.batch, width), dtype)
                self.d_vector = array.data
        if self.tape_key is not None:
            if not self.backward:
                objects[self.tape_key] = np.zeros((call.batch, targets, steps), dtype)
            self.tape = cnp.PyArray_BYTES(<cnp.ndarray?>objects[self.tape_key])
        for row in range(call.batch):
            pairs += <double>length_in(call, self.rows, row) * length_in(
                call, self.inputs[<int>KEYS].rows, call.owners[row] if call.owners else row
            )
        cdef double cycles = pairs * (10 + vectors * (3 if self.is_additive() else 1))
        cycles *= 1 + self.backward
        cdef int threads = threads_for(call.batch, cycles)
        cdef Py_ssize_t block = call.batch if call.owners else targets
        block = min(block, <Py_ssize_t>TARGET_BLOCK)
        return Needs(cycles, threads, threads * (
            whole_lines(steps) + whole_lines(block * steps * self.kernels.itemsize)
        ))

    cdef inline Py_ssize_t sources(self, const Call *call) noexcept nogil:
        return steps_in(call, self.inputs[<int>KEYS].rows)

    cdef inline bint is_additive(self) noexcept nogil:
        return self.vector != NULL and self.inputs[<int>QUERIES].slot >= 0

    cdef inline bint is_pool(self) noexcept nogil:
        return self.inputs[<int>QUERIES].slot < 0 and self.inputs[<int>VALUES].slot < 0

    cdef inline lf_rows targets_of(
        self, const Call *call, Operand operand, Py_ssize_t row, Py_ssize_t target
    ) noexcept nogil:
        """In a search, a sequence's targets are its hypotheses, neighbours in the batch."""
        cdef lf_sequences array = array_of(call, operand)
        if call.owners:
            return lf_rows(rows_at(call, operand, row + target, 0).data, array.sequence_stride)
        return rows_at(call, operand, row, target)

    cdef lf_attention part_of(
        self, const Call *call, const Operand *inputs, Operand output, char *vector, Py_ssize_t row,
        Py_ssize_t target,
    ) noexcept nogil:
        """The arrays, or their gradients, from one of a sequence's targets on."""
        cdef Py_ssize_t owner = call.owners[row] if call.owners else row
        cdef lf_attention part
        part.targets, part.weights = 0, lf_rows(NULL, 0)
        part.sources = length_in(call, self.inputs[<int>KEYS].rows, owner)
        part.key_width, part.value_width = inputs[<int>KEYS].width, output.width
        part.keys = rows_at(call, inputs[<int>KEYS], owner, 0)
        part.values = part.keys
        if inputs[<int>VALUES].slot >= 0:
            part.values = rows_at(call, inputs[<int>VALUES], owner, 0)
        part.queries, part.score = lf_rows(vector, 0), NULL
        if inputs[<int>QUERIES].slot >= 0:
            part.queries = self.targets_of(call, inputs[<int>QUERIES], row, target)
            part.score = vector
        part.outputs, part.visible = self.targets_of(call, output, row, target), NULL
        return part

    cdef void start(self, const Call *call, Py_ssize_t row, Py_ssize_t count) noexcept nogil:
        """The kernels add to their results, except to the gradient of a pool's live steps."""
        cdef Operand to = self.d_inputs[<int>START] if self.backward else self.outputs[0]
        cdef Operand source = self.d_outputs[0] if self.backward else self.inputs[<int>START]
        cdef Py_ssize_t written = 0
        cdef int role
        if to.slot >= 0:
            self.kernels.copy(
                self.targets_of(call, to, row, 0), self.targets_of(call, source, row, 0), count,
                to.width, False,
            )
        if self.backward and self.is_pool():
            written = length_in(call, self.inputs[<int>KEYS].rows, row)
        for role in range(START if self.backward else 0):
            to = self.d_inputs[role]
            if to.slot >= 0:
                self.kernels.copy(
                    rows_at(call, to, row, written), ZEROS,
                    count if role == QUERIES else self.sources(call) - written,
                    to.width, False,
                )

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t row, count
        for row in range(first, last):
            if call.owners == NULL:
                self.start(call, row, steps_in(call, self.rows))
                self.attend(call, row, row, length_in(call, self.rows, row), scratch)
            elif row == 0 or call.owners[row - 1] != call.owners[row]:
                count = 1
                while row + count < call.batch and call.owners[row + count] == call.owners[row]:
                    count += 1
                self.start(call, row, count)
                self.attend(call, row, call.owners[row], count, scratch)

    cdef void attend(
        self, const Call *call, Py_ssize_t row, Py_ssize_t owner, Py_ssize_t count, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t step, target = 0, stride = self.sources(call) * self.kernels.itemsize
        cdef Py_ssize_t sources = length_in(call, self.inputs[<int>KEYS].rows, owner)
        cdef lf_rows visible = rows_at(call, self.inputs[<int>VISIBLE], owner, 0)
        cdef lf_rows spare = lf_rows(scratch + whole_lines(self.sources(call)), stride)
        cdef char *d_vector = self.d_vector
        cdef lf_attention own, gradients
        if d_vector:
            d_vector += row * self.inputs[<int>KEYS].width * self.kernels.itemsize
        for step in range(sources if visible.data else 0):
            scratch[step] = is_live(self.kernels, visible, step)
        while target < count and sources and not lf_should_stop(call.watch, 0):
            own = self.part_of(call, self.inputs, self.outputs[0], self.vector, row, target)
            own.targets, own.weights = min(count - target, <Py_ssize_t>TARGET_BLOCK), spare
            if visible.data:
                own.visible = <unsigned char *>scratch
            if self.tape:
                own.weights.data = self.tape + (row * steps_in(call, self.rows) + target) * stride
            if self.backward:
                gradients = self.part_of(
                    call, self.d_inputs, self.d_outputs[0], d_vector, row, target
                )
                gradients.weights = spare
                if self.is_pool():
                    self.kernels.attend_pool_backward(&own, &gradients)
                else:
                    self.kernels.attend_backward(&own, &gradients)
            else:
                self.kernels.attend(&own)
            target += own.targets
