# A model's forward in training, and the backward that it returns.

cdef bint are_known_tokens(cnp.ndarray tokens, cnp.ndarray lengths, Py_ssize_t count) noexcept:
    """Of (batch, time) ids, outside the padding."""
    cdef Py_ssize_t sequence, step, steps = tokens.shape[1]
    cdef const Py_ssize_t *ends = NULL if lengths is None else <Py_ssize_t *>lengths.data
    for sequence in range(tokens.shape[0]):
        for step in range(length_of(ends, sequence, steps)):
            if (<size_t *>cnp.PyArray_GETPTR2(tokens, sequence, step))[0] >= <size_t>count:
                return False
    return True


@cython.final
cdef class Trainer:
    """Trains a `Traced` graph. It holds neither the model nor its weights.

    `call` takes the batches of `least_rows` to `most_rows` steps in all, if there are any such.
    """

    cdef readonly object traced
    cdef readonly Py_ssize_t least_rows, most_rows
    cdef object scope, section, states, dtype, batches
    cdef dict inputs, outputs, shapes
    cdef list initial, final
    cdef Recorder recorder
    # The only input and the only output, if there are just those.
    cdef Port x
    cdef object y
    cdef bint time_major

    def __cinit__(
        self, traced, states, batches, bint time_major, Py_ssize_t least_rows, Py_ssize_t most_rows
    ):
        """`states` is the model's `StateLayout`, and `batches` is graph/batches.py."""
        self.traced, self.scope, self.states, self.batches = traced, traced.scope, states, batches
        self.time_major, self.least_rows, self.most_rows = time_major, least_rows, most_rows
        self.inputs, self.outputs, self.shapes = traced.inputs, traced.outputs, traced.shapes
        self.initial, self.final = self.scope.initial, traced.final
        self.dtype = self.scope.mode.dtype
        self.section = traced.section("", self.scope.mode.checkpoints)
        if not self.scope.mode.checkpoints:
            self.recorder = self.section.recorder
        self.y = traced.y if len(self.outputs) == 1 else None
        if self.recorder is not None and len(self.scope.inputs) == 1 and traced.x.rows == PER_STEP:
            port = self.recorder.signature.inputs[0]
            if (<Port>port).given_type == (<Port>port).held_type:
                self.x = port.named(traced.x, self.scope.tokens.get(traced.x, 0))

    def call(self, model, given, state, given_lengths, rng, bint is_mixed=False):
        """A layer's `forward` on a plain batch or sequence, with no option but the precision."""
        cdef Port port = self.x
        if port is None or not (port.takes(given, 2) or port.takes(given, 1)):
            return None
        cdef cnp.ndarray x = given, lengths = None
        leading = given.shape[:x.ndim - port.ndim]
        cdef Layout layout = Layout.__new__(Layout, leading, self.time_major)
        x = layout.to_plan(x)
        cdef Py_ssize_t size = x.shape[0], steps = x.shape[1]
        if not self.least_rows <= size * steps <= self.most_rows:
            return None
        if given_lengths is not None:
            if (lengths := read_lengths(given_lengths, size, steps)) is None:
                return None
            lengths = copy_of(lengths)
        if port.tokens and not are_known_tokens(x, lengths, port.tokens):
            return None
        cdef dict values = self.traced.weights(model._snapshot()).copy()
        values[port.name] = x
        self.read_state("state", state, size, layout.is_single, self.initial, values)
        time_major = self.time_major and not layout.is_single
        batch = self.batches.Batch(size, steps, lengths, time_major, is_mixed=is_mixed)
        return self.forward(model, values, batch, layout, rng)

    cdef object read_state(
        self, str name, given, Py_ssize_t size, bint is_single, list keys, dict values
    ):
        """A copy of it or zeros, as callers see it. `values` gets its levels under these keys."""
        cdef list levels = []
        if given is None:
            form, shapes = self.states.form, self.states.shapes
            state = zero_state(form, shapes, self.dtype, size, is_single, levels)
        else:
            state, levels = self.states.read(name, given, size, is_single)
        for index, key in enumerate(keys):
            values[key] = levels[index]
        return state

    cpdef tuple forward(self, model, dict values, batch, Layout layout, rng):
        """From the weights, the inputs and the initial state in `values`."""
        cdef Backward backward = Backward.__new__(Backward)
        state = self.read_state("state", None, batch.size, layout.is_single, self.final, values)
        if self.scope.is_random:
            batch = batch._replace(key=self.batches.dropout_key(rng))
            for drawn, (x, draw) in self.scope.drawn.items():
                values[drawn] = draw(values[x], batch.key)
        if self.recorder is None:
            backward.pullback = self.section.forward(values, batch)
        else:
            backward.pullback = self.recorder.forward(values, batch)
        y = layout.results(self.outputs, values)
        backward.trainer, backward.model = self, model
        backward.batch, backward.layout = batch, layout
        backward.shapes = {k: own.shape for k, own in y.items()} if self.y is None else y.shape
        backward.measured = [(packing, values[tape]) for packing, tape in self.scope.statistics]
        return y, state, backward


@cython.final
cdef class Backward:
    """As graph/models.py describes it."""

    cdef Trainer trainer
    cdef Layout layout
    cdef object model, batch, pullback, shapes
    # Each batch norm with its batch's statistics.
    cdef list measured
    cdef object __weakref__

    def __call__(self, dy, dstate=None, input_grad=True, *, frozen=(), state_grad=True):
        cdef Trainer trainer = self.trainer
        cdef dict seeds = self.read_seeds(dy), sums = {}, grads = {}
        dstate = trainer.read_state(
            "dstate", dstate, self.batch.size, self.layout.is_single, trainer.final, seeds
        )
        cdef dict found = self.pullback(
            seeds, trainer.traced.wanted(input_grad, state_grad, frozen), sums
        )
        if self.measured:
            self.model._learn_statistics(self.measured, frozen)
        if state_grad:
            for initial, final in zip(trainer.initial, trainer.final):
                seeds[final][...] = found.get(initial, 0)
        for name, shape in trainer.shapes.items():
            if name not in frozen:
                # Weights that only a loss reads, such as a CRF's, have a gradient of zero here.
                grads[name] = sums[name] if name in sums else np.zeros(shape, trainer.dtype)
        dx = None
        if input_grad:
            for x in trainer.inputs.values():
                if x not in found and (<cnp.dtype>x.dtype).type_num != cnp.NPY_INTP:
                    found[x] = self.batch.empty(x, trainer.dtype, np.zeros)
            dx = self.layout.results(trainer.inputs, found)
        return dx, dstate if state_grad else None, grads

    cdef dict read_seeds(self, dy):
        cdef Trainer trainer = self.trainer
        cdef int type_number = (<cnp.dtype>trainer.dtype).type_num
        if (
            trainer.y is not None and is_plain(dy, len(self.shapes), type_number)
            and dy.shape == self.shapes
        ):
            return {trainer.y: self.layout.to_plan(dy, <Rows>trainer.y.rows < PER_STEP)}
        return trainer.batches.read_gradients(
            dy, trainer.outputs, self.shapes, trainer.dtype, self.layout
        )
