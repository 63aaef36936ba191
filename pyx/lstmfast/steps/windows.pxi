# Windows of time: each step of the output comes from a few steps of the input, its taps.

cdef enum:
    # The flags of include/cells/masks.h.
    STOP_GRADIENT = 1
    NEW_EPISODE = 2
    # The windows that are taken together, so that their steps stay in cache from tap to tap.
    WINDOW_RUN = 32
    SIDE_BY_SIDE = -1
    FILTERED = -2

cdef enum:
    WINDOW_X, WINDOW_MASK, WINDOW_FLAGS, WINDOW_HISTORY, WINDOW_PLACE

WINDOW_KINDS = {
    "windows": SIDE_BY_SIDE, "mean": LF_MEAN_OF_TAPS, "max": LF_MAX_OF_TAPS,
    "weighted": LF_WEIGHTED_TAPS, "filtered": FILTERED,
}

# One sequence's steps and the history before them, or the gradients of both.
cdef struct Timeline:
    lf_rows steps, flags, history
    # The steps, and those at the end of the history that count.
    Py_ssize_t length, known
    # The least flag that a window does not reach across.
    double barrier

# A sequence's windows: their count, the padding in front, and those wholly within its steps.
cdef struct Reach:
    Py_ssize_t count, before, first, last


cdef class WindowJob(KernelJob):
    """The settings are the `Taps` of graph/resampling.py, and one of `WINDOW_KINDS`.

    The inputs are x, a mask whose live steps have been moved to the front of x, the flags of
    resets, the history, and a stream's place: where its first window starts, and how many steps of
    the history it has seen. The outputs are y and the history after the last step.
    """

    cdef Py_ssize_t size, stride, dilation, before, repeats, span
    cdef bint is_centred, is_exact
    cdef int kind
    # The elements and the bytes of one tap, and how many of those a row of x holds.
    cdef Py_ssize_t width, tap_bytes, parts
    # Whether each tap moves on by the same count of rows from window to window, and that count.
    cdef bint is_regular
    cdef Py_ssize_t row_step
    # A row for each tap and one for the bias. The gradient has those for each sequence.
    cdef char *weights
    cdef char *d_weights

    def __cinit__(self, target, rows, operands, keys, settings):
        taps, self.kind = settings[0], WINDOW_KINDS[settings[1]]
        self.size, self.stride, self.dilation = taps.size, taps.stride, taps.dilation
        self.before, self.repeats, self.span = taps.before, taps.repeats, taps.span
        self.is_centred, self.is_exact = taps.is_centred, taps.is_exact
        self.width = self.outputs[0].width // (self.size if self.kind == SIDE_BY_SIDE else 1)
        if self.kind == FILTERED:
            self.width = self.inputs[0].width
        self.tap_bytes = self.width * self.kernels.itemsize
        self.parts = self.inputs[0].width // self.width
        self.is_regular = self.repeats == 1 and self.stride % self.parts == 0
        self.row_step = self.stride // self.parts

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef cnp.ndarray array
        if self.is_exact:
            self.check_steps(call)
        if self.weights_key is not None:
            array = objects[self.weights_key]
            self.weights, self.d_weights = checked_rows(array, self.size + 1, self.tap_bytes), NULL
            if self.gradient_key is not None:
                array = np.zeros((call.batch, self.size + 1, self.width), array.dtype)
                objects[self.gradient_key], self.d_weights = array, array.data
        return self.shared(
            call, 2 if self.kind == SIDE_BY_SIDE else 2 * self.size, 2 * self.size * sizeof(lf_rows)
        )

    cdef int check_steps(self, const Call *call) except -1:
        """No step may be lost. Only with lengths may some be lacking, which count as zeros."""
        cdef Rows source = self.inputs[0].rows, target = self.outputs[0].rows
        cdef bint is_ragged = lengths_in(call, source) != NULL
        cdef bint has_lengths = is_ragged or lengths_in(call, target) != NULL
        cdef Py_ssize_t sequence, given, wanted
        for sequence in range(call.batch):
            given = length_in(call, source, sequence)
            wanted = length_in(call, target, sequence) * self.size // self.parts
            if given > wanted and is_ragged or given != wanted and not has_lengths:
                raise ValueError(
                    f"the model needs {wanted} steps where it reshapes or joins sequences, but "
                    f"sequence {sequence} has {given} there"
                )
        return 0

    cdef Timeline timeline(
        self, const Call *call, const Operand *inputs, Py_ssize_t sequence
    ) noexcept nogil:
        cdef const char *place = rows_at(call, self.inputs[<int>WINDOW_PLACE], sequence, 0).data
        cdef Timeline line
        line.steps = rows_at(call, inputs[<int>WINDOW_X], sequence, 0)
        line.history = rows_at(call, inputs[<int>WINDOW_HISTORY], sequence, 0)
        line.history.stride = self.tap_bytes
        line.flags = rows_at(call, self.inputs[<int>WINDOW_FLAGS], sequence, 0)
        line.length = self.parts * count_live(
            self.kernels, rows_at(call, self.inputs[<int>WINDOW_MASK], sequence, 0),
            length_in(call, self.inputs[0].rows, sequence),
        )
        line.known, line.barrier = self.span - 1 if line.history.data else 0, NEW_EPISODE
        if place:
            line.known = min(
                line.known, <Py_ssize_t>number_at(self.kernels, place + self.kernels.itemsize)
            )
        return line

    cdef Timeline cleared_gradients(self, const Call *call, Py_ssize_t sequence) noexcept nogil:
        cdef Timeline dx = self.timeline(call, self.d_inputs, sequence)
        # Truncation stops the gradient of a state, and the history is one.
        if self.inputs[<int>WINDOW_HISTORY].width:
            dx.barrier = STOP_GRADIENT
        self.clear(dx.steps, 0, steps_in(call, self.inputs[0].rows), self.inputs[0].width)
        self.clear(dx.history, 0, self.span - 1, self.width)
        return dx

    cdef Reach reach_of(
        self, const Call *call, Py_ssize_t sequence, const Timeline *x
    ) noexcept nogil:
        cdef const char *place = rows_at(call, self.inputs[<int>WINDOW_PLACE], sequence, 0).data
        cdef Py_ssize_t count = length_in(call, self.outputs[0].rows, sequence)
        cdef Py_ssize_t first = 0, last = 0, before = self.before
        if self.inputs[<int>WINDOW_MASK].slot >= 0:
            count = min(count, x.length)
        if place:
            before = -<Py_ssize_t>number_at(self.kernels, place)
        elif self.is_centred:
            before = max(0, (count - 1) * self.stride + self.span - x.length) // 2
        if self.is_regular and not x.flags.data and x.length + before >= self.span:
            last = count
            if self.stride:
                first = (before + self.stride - 1) // self.stride
                last = min(count, (x.length + before - self.span) // self.stride + 1)
        return Reach(count, before, first, last)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef const Operand *outputs = &self.d_outputs[0] if self.backward else &self.outputs[0]
        cdef Py_ssize_t sequence
        cdef Timeline x, dx
        cdef Reach reach
        cdef lf_rows y, history
        for sequence in range(first, last):
            x = self.timeline(call, self.inputs, sequence)
            dx = self.cleared_gradients(call, sequence) if self.backward else x
            y, reach = rows_at(call, outputs[0], sequence, 0), self.reach_of(call, sequence, &x)
            if y.data:
                self.slide(sequence, &x, &dx, y, &reach, <lf_rows *>scratch)
            if not self.backward:
                self.clear(y, reach.count, steps_in(call, outputs[0].rows), outputs[0].width)
            history = rows_at(call, outputs[1], sequence, 0)
            if history.data:
                self.pass_on(&dx, history.data)

    cdef inline void clear(
        self, lf_rows rows, Py_ssize_t first, Py_ssize_t last, Py_ssize_t width
    ) noexcept nogil:
        if rows.data:
            rows.data += first * rows.stride
            self.kernels.copy(rows, ZEROS, last - first, width, False)

    cdef inline void carry(
        self, lf_rows y, lf_rows x, Py_ssize_t rows, Py_ssize_t width
    ) noexcept nogil:
        """An `x` without data is zeros, or in backward a gradient that is not wanted."""
        if not self.backward:
            self.kernels.copy(y, x, rows, width, False)
        elif x.data:
            self.kernels.copy(x, y, rows, width, True)

    cdef void slide(
        self, Py_ssize_t sequence, const Timeline *x, const Timeline *dx, lf_rows y,
        const Reach *reach, lf_rows *taps,
    ) noexcept nogil:
        """The windows that lie wholly within the steps go in runs."""
        cdef Py_ssize_t step = 0, rows, start, before = reach.before, last = reach.last
        cdef bint reads_x = self.kind != SIDE_BY_SIDE and self.kind != LF_MEAN_OF_TAPS
        cdef lf_window window, gradients
        window.kind, window.size, window.width = self.kind, self.size, self.width
        window.taps, window.weights = taps, lf_rows(self.weights, self.tap_bytes)
        window.rows, window.y = 0, y
        gradients = window
        gradients.taps, gradients.weights.data = taps + self.size, self.d_weights
        if self.d_weights:
            gradients.weights.data += sequence * (self.size + 1) * self.tap_bytes
        while step < reach.count:
            start = step * self.stride - before
            rows = min(<Py_ssize_t>WINDOW_RUN, last - step) if reach.first <= step < last else 1
            self.find_taps(taps, x if reads_x else dx, start, start + before)
            if self.kind == SIDE_BY_SIDE:
                self.copy_taps(y, taps, rows)
            else:
                if self.backward:
                    self.find_taps(taps + self.size, dx, start, start + before)
                window.rows, window.y, gradients.y = rows, y, y
                self.kernels.combine_taps(&window, &gradients if self.backward else NULL)
            step += rows
            y.data += rows * y.stride

    cdef void copy_taps(self, lf_rows y, const lf_rows *taps, Py_ssize_t rows) noexcept nogil:
        """Taps that are neighbours in memory go as one."""
        cdef Py_ssize_t first = 0, count
        while first < self.size:
            count = 1
            while first + count < self.size and taps[first + count].data == (
                taps[first].data + count * self.tap_bytes if taps[first].data else NULL
            ):
                count += 1
            self.carry(y, taps[first], rows, count * self.width)
            first += count
            y.data += count * self.tap_bytes

    cdef inline void find_taps(
        self, lf_rows *taps, const Timeline *line, Py_ssize_t start, Py_ssize_t own_step
    ) noexcept nogil:
        """A window reads only the episode of its own step. An absent tap has no data."""
        cdef Py_ssize_t tap, step, low = -line.known, high = line.length * self.repeats
        for step in range(max(start, 0), min(start + self.span, high) if line.flags.data else 0):
            if self.is_barred(line, step):
                if step > own_step:
                    high = step
                    break
                low = step
        for tap in range(self.size):
            step = start + tap * self.dilation
            taps[tap] = lf_rows(NULL, self.row_step * line.steps.stride)
            if low <= step < high:
                taps[tap].data = self.step_at(line, step)

    cdef inline char *step_at(self, const Timeline *line, Py_ssize_t step) noexcept nogil:
        if step < 0:
            return line.history.data + (self.span - 1 + step) * self.tap_bytes
        if line.steps.data == NULL:
            return NULL
        if self.parts == self.repeats == 1:
            return line.steps.data + step * line.steps.stride
        step //= self.repeats
        return (
            line.steps.data + step // self.parts * line.steps.stride
            + step % self.parts * self.tap_bytes
        )

    cdef inline bint is_barred(self, const Timeline *line, Py_ssize_t step) noexcept nogil:
        return number_at(self.kernels, line.flags.data + step * line.flags.stride) >= line.barrier

    cdef void pass_on(self, const Timeline *line, char *history) noexcept nogil:
        """The next history: what is left of the last one, and then the latest steps."""
        cdef Py_ssize_t step, low = line.length - (self.span - 1), first = max(low, -line.known)
        for step in range(max(low, 0), line.length if line.flags.data else 0):
            if self.is_barred(line, step):
                first = step
        self.carry(lf_rows(history, 0), ZEROS, 1, (first - low) * self.width)
        if first < 0:
            self.carry(
                lf_rows(history + (first - low) * self.tap_bytes, 0),
                lf_rows(self.step_at(line, first), 0), 1, -first * self.width,
            )
        for step in range(max(first, 0), line.length):
            self.carry(
                lf_rows(history + (step - low) * self.tap_bytes, 0),
                lf_rows(self.step_at(line, step), 0), 1, self.width,
            )
