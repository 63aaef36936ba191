# Batch norm, by the running statistics or by those of the call's live steps.

cdef enum:
    # The rows of the weights.
    NORM_WEIGHT, NORM_BIAS, NORM_MEAN, NORM_VARIANCE

cdef enum:
    # The rows of the factors, as in include/norms.h.
    CENTRE, SLOPE, SHIFT, GAIN

cdef enum NormPass:
    MEASURE, APPLY


@cython.final
cdef class BatchNormJob(KernelJob):
    """The inputs are x and a mask. A masked step is normalised too, but adds to no statistic.

    The tape has the mean, the variance and the count of their terms, in doubles. The gradient has
    that of the weight and that of the bias, in doubles too.
    """

    cdef double epsilon
    cdef bint measures
    # A step has a row of `width` channels for each pixel.
    cdef Py_ssize_t width, pixels, row_bytes
    cdef const char *weights
    cdef double *tape
    cdef double *sums
    cdef cnp.ndarray own_sums, factors

    def __cinit__(self, target, rows, operands, keys, settings):
        self.epsilon, self.measures, self.width = settings
        self.pixels = self.inputs[0].width // self.width
        self.row_bytes = self.width * self.kernels.itemsize

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef cnp.ndarray weights = objects[self.weights_key], tape
        if self.factors is None:
            self.factors = np.empty((4, self.width), weights.dtype)
        self.weights, self.tape = checked_rows(weights, 4, self.row_bytes), NULL
        if self.measures or self.backward:
            self.own_sums = np.zeros((2, self.width))
            self.sums = <double *>self.own_sums.data
        if self.gradient_key is not None:
            objects[self.gradient_key] = self.own_sums[None, ::-1]
        if self.measures:
            if not self.backward:
                objects[self.tape_key] = np.zeros(2 * self.width + 1)
            tape = objects[self.tape_key]
            self.tape = <double *>tape.data
        else:
            self.set_factors()
        return self.shared(call, 6, 0)

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return 1 if self.measures or self.backward else call.batch

    cdef inline double weight(self, int row, Py_ssize_t channel) noexcept nogil:
        if self.tape and row >= NORM_MEAN:
            return self.tape[(row - NORM_MEAN) * self.width + channel]
        return number_at(
            self.kernels, self.weights + (row * self.width + channel) * self.kernels.itemsize
        )

    cdef inline double scale(self, Py_ssize_t channel) noexcept nogil:
        return 1 / sqrt(self.weight(NORM_VARIANCE, channel) + self.epsilon)

    cdef inline char *factor(self, int row, Py_ssize_t channel) noexcept nogil:
        return self.factors.data + (row * self.width + channel) * self.kernels.itemsize

    cdef void set_factors(self) noexcept nogil:
        cdef Py_ssize_t k
        cdef double gain
        for k in range(self.width):
            gain = self.weight(NORM_WEIGHT, k) * self.scale(k)
            set_number(self.kernels, self.factor(CENTRE, k), self.weight(NORM_MEAN, k))
            set_number(self.kernels, self.factor(SLOPE, k), gain)
            set_number(self.kernels, self.factor(SHIFT, k), self.weight(NORM_BIAS, k))
            set_number(self.kernels, self.factor(GAIN, k), gain)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        if self.backward:
            self.measure_gradient(call)
        elif self.measures:
            self.measure(call)
        if self.count_pieces(call) == 1:
            first, last = 0, call.batch
        if not self.backward or self.d_inputs[0].slot >= 0:
            self.walk(call, APPLY, first, last)

    cdef void measure(self, const Call *call) noexcept nogil:
        """A large mean costs the variance digits, so the sums are then taken again about it."""
        cdef Py_ssize_t k, count = 0
        cdef double rest
        cdef bint was_close
        memset(self.factor(CENTRE, 0), 0, self.row_bytes)
        for _ in range(2):
            was_close = True
            memset(self.sums, 0, 2 * self.width * sizeof(double))
            count = self.walk(call, MEASURE, 0, call.batch)
            for k in range(self.width):
                rest = self.sums[k] / max(count, 1)
                self.tape[k] = number_at(self.kernels, self.factor(CENTRE, k)) + rest
                self.tape[self.width + k] = self.sums[self.width + k] / max(count, 1) - rest * rest
                if self.tape[self.width + k] < 0:
                    self.tape[self.width + k] = 0
                was_close &= rest * rest <= self.tape[self.width + k]
                set_number(self.kernels, self.factor(CENTRE, k), self.tape[k])
            if was_close:
                break
        self.tape[2 * self.width] = count
        self.set_factors()

    cdef void measure_gradient(self, const Call *call) noexcept nogil:
        """With n terms, dx = gain ⊙ (dy − (Σ dy + x̂ ⊙ Σ dy ⊙ x̂) / n)."""
        cdef double share, count = max(self.tape[2 * self.width], 1) if self.tape else 1
        cdef double *of_weight = self.sums + self.width
        cdef Py_ssize_t k
        self.set_factors()
        self.walk(call, MEASURE, 0, call.batch)
        for k in range(self.width):
            of_weight[k] *= self.scale(k)
            share = -self.weight(NORM_WEIGHT, k) * self.scale(k) / count
            set_number(self.kernels, self.factor(SLOPE, k), share * of_weight[k] * self.scale(k))
            set_number(self.kernels, self.factor(SHIFT, k), share * self.sums[k])

    cdef Py_ssize_t walk(
        self, const Call *call, NormPass work, Py_ssize_t first, Py_ssize_t last
    ) noexcept nogil:
        """Over each run of steps that are all live or all masked. It counts the live rows."""
        cdef Operand target = self.d_inputs[0] if self.backward else self.outputs[0]
        cdef Py_ssize_t sequence, step, end, length, rows, count = 0
        cdef lf_rows mask, x, dy, y
        cdef bint live
        for sequence in range(first, last):
            mask, step = rows_at(call, self.inputs[1], sequence, 0), 0
            length = length_in(call, self.rows, sequence)
            while step < length:
                live = is_live(self.kernels, mask, step)
                end = length if mask.data == NULL and self.pixels == 1 else step + 1
                while end < length and self.pixels == 1:
                    if is_live(self.kernels, mask, end) != live:
                        break
                    end += 1
                x = rows_at(call, self.inputs[0], sequence, step)
                y = rows_at(call, target, sequence, step)
                dy = rows_at(call, self.d_outputs[0], sequence, step)
                if self.pixels > 1:
                    x.stride = y.stride = dy.stride = self.row_bytes
                rows, step = (end - step) * self.pixels, end
                count += rows * live
                if work == APPLY:
                    if self.backward and not (live and self.measures):
                        x = ZEROS
                    self.kernels.standardise(y, x, dy, self.factors.data, rows, self.width)
                elif live or self.backward:
                    self.kernels.add_moments(self.sums, x, dy, self.factors.data, rows, self.width)
            if work == APPLY:
                self.kernels.copy(
                    rows_at(call, target, sequence, length), ZEROS,
                    steps_in(call, self.rows) - length, target.width, False,
                )
        return count
