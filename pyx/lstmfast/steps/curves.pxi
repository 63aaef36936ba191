# Activations, softmax and layer norm, which take each step alone.

cdef enum:
    STRETCH_STEPS = 128

CURVES = {
    "tanh": LF_TANH, "linear": LF_LINEAR, "softsign": LF_SOFTSIGN, "sigmoid": LF_SIGMOID,
    "elu": LF_ELU, "gelu": LF_GELU, "gelu_tanh": LF_GELU_TANH, "silu": LF_SILU,
    "softplus": LF_SOFTPLUS,
}


cdef class StretchJob(KernelJob):
    """A piece is a stretch of one sequence's steps, so threads can share a long sequence too."""

    cdef inline Py_ssize_t stretches(self, const Call *call) noexcept nogil:
        return (steps_in(call, self.rows) + STRETCH_STEPS - 1) // STRETCH_STEPS

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return call.batch * self.stretches(call)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Operand target = self.d_inputs[0] if self.backward else self.outputs[0]
        cdef Py_ssize_t piece, sequence, start, end, live, stretches = self.stretches(call)
        for piece in range(first, last):
            sequence, start = piece // stretches, piece % stretches * STRETCH_STEPS
            end = min(start + STRETCH_STEPS, steps_in(call, self.rows))
            live = max(0, min(end, length_in(call, self.rows, sequence)) - start)
            self.write_rows(
                rows_at(call, target, sequence, start),
                rows_at(call, self.inputs[0], sequence, start),
                rows_at(call, self.d_outputs[0], sequence, start), live, piece,
            )
            if start + live < end and target.slot >= 0:
                self.kernels.copy(
                    rows_at(call, target, sequence, start + live), ZEROS, end - start - live,
                    target.width, False,
                )

    cdef void write_rows(
        self, lf_rows out, lf_rows x, lf_rows dy, Py_ssize_t rows, Py_ssize_t piece
    ) noexcept nogil:
        """In forward, `dy` has no data."""


cdef class TapedMapJob(StretchJob):
    """Its tape has as many numbers as its input, and is all that backward reads of the forward."""

    cdef char *tape
    cdef Py_ssize_t steps

    cdef int find_tape(self, const Call *call) except -1:
        cdef dict objects = <dict>call.objects
        cdef cnp.npy_intp[3] shape = [call.batch, steps_in(call, self.rows), self.inputs[0].width]
        if self.tape_key is not None:
            if not self.backward:
                objects[self.tape_key] = new_array(3, shape, self.arguments[0].dtype.num)
            self.tape = cnp.PyArray_BYTES(<cnp.ndarray?>objects[self.tape_key])
        self.steps = shape[1]
        return 0

    cdef inline lf_rows tape_or(self, lf_rows out, Py_ssize_t piece) noexcept nogil:
        cdef Py_ssize_t size = self.inputs[0].width * self.kernels.itemsize
        cdef Py_ssize_t stretches = (self.steps + STRETCH_STEPS - 1) // STRETCH_STEPS
        cdef Py_ssize_t row = piece // stretches * self.steps + piece % stretches * STRETCH_STEPS
        return lf_rows(self.tape + row * size, size) if self.tape else out


@cython.final
cdef class CurveJob(TapedMapJob):
    """The settings are a `Curve` of cells/activations.py. The tape has the slopes."""

    cdef lf_activation curve

    def __cinit__(self, target, rows, operands, keys, settings):
        name, slope, scale, offset, low, high = settings
        self.curve = lf_activation(CURVES[name], slope, scale, offset, low, high)

    cdef Needs prepare(self, const Call *call) except *:
        self.find_tape(call)
        return self.shared(call, 3 if self.backward or self.curve.curve == LF_LINEAR else 12, 0)

    cdef void write_rows(
        self, lf_rows out, lf_rows x, lf_rows dy, Py_ssize_t rows, Py_ssize_t piece
    ) noexcept nogil:
        cdef lf_rows slopes = self.tape_or(out, piece)
        if self.backward:
            self.kernels.apply_slopes(out, slopes, dy, rows, self.inputs[0].width)
        else:
            self.kernels.apply_curve(&self.curve, out, slopes, x, rows, self.inputs[0].width)


@cython.final
cdef class SoftmaxJob(TapedMapJob):
    """The setting is whether it gives logarithms. The tape has the probabilities."""

    cdef bint is_log

    def __cinit__(self, target, rows, operands, keys, settings):
        self.is_log = settings[0]

    cdef Needs prepare(self, const Call *call) except *:
        self.find_tape(call)
        return self.shared(call, 5 if self.backward else 14, 0)

    cdef void write_rows(
        self, lf_rows out, lf_rows x, lf_rows dy, Py_ssize_t rows, Py_ssize_t piece
    ) noexcept nogil:
        cdef lf_rows kept = self.tape_or(out, piece)
        if self.backward:
            self.kernels.softmax_backward(out, kept, dy, rows, self.inputs[0].width, self.is_log)
        else:
            self.kernels.softmax(out, kept, x, rows, self.inputs[0].width, self.is_log)


@cython.final
cdef class LayerNormJob(StretchJob):
    """The weights are a row for the weight and one for the bias.

    The gradient has such rows for each piece, each with a vector more, which means nothing.
    """

    cdef lf_norm norm
    # A step has a row of channels for each pixel.
    cdef Py_ssize_t pixels

    def __cinit__(self, target, rows, operands, keys, settings):
        self.norm.epsilon, self.norm.width = settings
        self.pixels = self.inputs[0].width // self.norm.width

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef cnp.ndarray array = objects[self.weights_key]
        self.norm.weights = checked_rows(array, 2, self.norm.width * self.kernels.itemsize)
        if self.backward:
            shape = self.count_pieces(call), 2, self.norm.width + self.kernels.lanes
            array = objects[self.gradient_key or self] = np.zeros(shape, array.dtype)
            self.norm.d_weights = array.data
        return self.shared(call, 10 if self.backward else 5, 0)

    cdef void write_rows(
        self, lf_rows out, lf_rows x, lf_rows dy, Py_ssize_t rows, Py_ssize_t piece
    ) noexcept nogil:
        cdef Py_ssize_t itemsize = self.kernels.itemsize
        cdef lf_norm norm = self.norm
        if self.backward:
            norm.d_weights += piece * 2 * (norm.width + self.kernels.lanes) * itemsize
        norm.out, norm.x, norm.dy, norm.rows = out, x, dy, rows
        if self.pixels == 1:
            self.kernels.layer_norm(&norm)
            return
        norm.out.stride = norm.x.stride = norm.dy.stride = norm.width * itemsize
        norm.rows = self.pixels
        for _ in range(rows):
            self.kernels.layer_norm(&norm)
            norm.x.data += x.stride
            norm.out.data += out.stride
            norm.dy.data += dy.stride
