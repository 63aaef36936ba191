# A section's forward and backward in training. graph/sections.py makes their plans.

cdef cnp.ndarray copy_of(cnp.ndarray array):
    """In C's order, except that an array with time first keeps it first."""
    if array.itemsize < 4 or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        is_time_major = array.ndim > 1 and array.swapaxes(0, 1).flags.c_contiguous
        return cnp.PyArray_NewCopy(array, cnp.NPY_KEEPORDER if is_time_major else cnp.NPY_CORDER)
    cdef cnp.ndarray copy = new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array))
    memcpy(copy.data, array.data, cnp.PyArray_NBYTES(array))
    return copy


@cython.final
cdef class Recorder:
    """Runs the forward plan of a `Training`, and keeps what its backward plans read."""

    cdef object training, dtype
    cdef Signature signature
    cdef list kept, copied, seeds
    cdef dict backwards

    def __cinit__(self, training):
        self.training, self.dtype = training, training.target.dtype
        self.signature, self.backwards = training.forward.signature, training.backwards
        self.kept, self.copied = training.kept, training.copied
        self.seeds = [
            (y, seed, training.needs_even_strides and y.rows >= PER_STEP)
            for y, seed in training.seeds.items()
        ]

    cpdef Pullback forward(self, dict values, batch):
        cdef Pullback pullback = Pullback.__new__(Pullback)
        self.signature.run(values, batch)
        pullback.recorder, pullback.batch = self, batch
        pullback.kept = {key: values[key] for key in self.kept}
        for key in self.copied:
            pullback.kept[key] = copy_of(values[key])
        return pullback


@cython.final
cdef class Pullback:
    """The `Backward` of graph/sections.py."""

    cdef Recorder recorder
    cdef dict kept
    cdef object batch

    def __call__(self, dict seeds not None, wanted, dict grads not None):
        cdef Recorder recorder = self.recorder
        cdef dict values = self.kept.copy(), results = {}
        cdef Signature signature
        cdef list inputs, packings
        signature, inputs, packings = (
            recorder.backwards.get(wanted) or recorder.training.plan_backward(wanted)
        )
        for y, seed, needs_even_strides in recorder.seeds:
            dy = seeds.get(y)
            if dy is None:
                dy = self.batch.empty(y, recorder.dtype, np.zeros)
            elif needs_even_strides:
                dy = self.batch.without_gaps(dy)
            values[seed] = dy
        signature.run(values, self.batch)
        for x, gradient in inputs:
            results[x] = values[gradient]
        for packing, gradient in packings:
            for name, array in packing.pull_back(values[packing], values[gradient]).items():
                # A tied weight has a gradient from each of its uses.
                if grads.setdefault(name, array) is not array:
                    grads[name] += array
        return results
