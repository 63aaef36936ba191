# One input or output of a plan, and the arrays that fit it.

cdef extern from *:
    """
    static inline int has_one_holder(void *held) {
        PyObject **weak_references = (PyObject **)((char *)held + Py_TYPE(held)->tp_weaklistoffset);
        return Py_REFCNT(held) == 1 && *weak_references == NULL;
    }
    """
    bint has_one_holder(void *object)

cdef enum:
    MAX_RECYCLED_BYTES = 4096

# Up to here, a float32 holds every integer.
cdef double MAX_EXACT_INTEGER = 1 << 24


@cython.final
cdef class Port:
    """An input or an output of a plan, which holds it as `held`, with the free axes `rows`.

    With `fixed`, it is an input whose value the plan was made for, and it has no slot.
    """

    def __cinit__(
        self, name, tuple shape not None, dtype, held, Rows rows, int slot, cnp.ndarray fixed=None
    ):
        if len(shape) >= 64:
            raise ValueError(f"{name} must have fewer than 64 axes, got {len(shape)}")
        self.name, self.shape, self.dtype, self.slot, self.fixed = name, shape, dtype, slot, fixed
        self.given_type, self.held_type, self.rows = dtype.num, held.num, rows
        self.ndim, self.size = len(shape), 1
        for axis, size in enumerate(shape):
            self.dims[<int>axis] = size
            self.size *= size
        self.row_bytes = self.size * held.itemsize

    def copy(self):
        return self.named(self.name, self.tokens)

    def named(self, name, Py_ssize_t tokens=0):
        held = cnp.PyArray_DescrFromType(self.held_type)
        cdef Port own = Port(name, self.shape, self.dtype, held, self.rows, self.slot, self.fixed)
        own.tokens = tokens
        return own

    cdef bint takes(self, value, int leading) noexcept:
        """Whether it is a plain array with this many axes in front of the port's own."""
        cdef int axis
        if not is_plain(value, leading + self.ndim, self.given_type):
            return False
        for axis in range(self.ndim):
            if cnp.PyArray_DIM(<cnp.ndarray>value, leading + axis) != self.dims[axis]:
                return False
        return True

    cdef bint knows_tokens(self, const Call *call) noexcept:
        """The id of a whole sequence is held as a float."""
        cdef Py_ssize_t sequence, step, steps = steps_in(call, self.rows)
        cdef const char *row
        cdef double number
        for sequence in range(call.batch):
            if self.held_type == cnp.NPY_INTP:
                for step in range(length_of(lengths_in(call, self.rows), sequence, steps)):
                    row = row_in(call, self.slot, sequence, step)
                    if (<size_t *>row)[0] >= <size_t>self.tokens:
                        return False
            else:
                row = row_in(call, self.slot, sequence, 0)
                number = (<float *>row)[0] if self.row_bytes == 4 else (<double *>row)[0]
                if not 0 <= number < self.tokens:
                    return False
        return True

    cdef bint is_as_fixed(self, cnp.ndarray array) noexcept:
        cdef Py_ssize_t start = 0, size = cnp.PyArray_NBYTES(self.fixed)
        while start < cnp.PyArray_NBYTES(array):
            if memcmp(array.data + start, self.fixed.data, size):
                return False
            start += size
        return True

    cdef cnp.ndarray as_held(self, cnp.ndarray array):
        cdef cnp.ndarray floats = cnp.PyArray_Cast(array, self.held_type)
        cdef Py_ssize_t index
        if self.held_type == cnp.NPY_FLOAT32 and cnp.PyArray_ISINTEGER(array):
            for index in range(cnp.PyArray_SIZE(floats)):
                if abs((<float *>floats.data)[index]) >= MAX_EXACT_INTEGER:
                    raise ValueError(
                        f"input {self.name!r} must hold integers below {MAX_EXACT_INTEGER:.0f} in "
                        f"size, got {array.flat[index]}"
                    )
        return floats

    cdef cnp.ndarray new_array(self, int leading, Py_ssize_t first, Py_ssize_t second):
        """With up to two axes of these sizes in front."""
        cdef cnp.npy_intp dims[66]
        cdef int axis
        dims[0], dims[1] = first, second
        for axis in range(self.ndim):
            dims[leading + axis] = self.dims[axis]
        return new_array(leading + self.ndim, dims, self.held_type)

    cdef cnp.ndarray step_result(self):
        """Making an array takes a tenth of a small step, so one that was dropped serves again.

        It is the last but one, since a caller's variable still holds the last. Only a GIL makes its
        count of references reliable.
        """
        if FREE_THREADED or self.row_bytes > MAX_RECYCLED_BYTES:
            return self.new_array(0, 0, 0)
        cdef bint is_free = (
            self.older is not None and has_one_holder(<void *>self.older)
            and self.takes(self.older, 0) and cnp.PyArray_ISWRITEABLE(self.older)
        )
        self.older, self.newer = self.newer, self.older if is_free else self.new_array(0, 0, 0)
        return self.newer

    cdef void point(self, Call *call, char *data) noexcept:
        call.slots[self.slot] = without_gaps(call, self.rows, data, self.row_bytes)

    cdef cnp.ndarray new_rows(self, const Call *call):
        """An array for `point_at`, in the call's order of memory."""
        if self.rows == PER_SEQUENCE:
            return self.new_array(1, call.batch, 0)
        if call.time_major:
            return cnp.PyArray_SwapAxes(
                self.new_array(2, steps_in(call, self.rows), call.batch), 0, 1
            )
        return self.new_array(2, call.batch, steps_in(call, self.rows))

    cdef int point_at(self, Call *call, cnp.ndarray array) except -1:
        """The array has the free axes in front, the batch first, and any strides on those."""
        cdef int axis, leading = 1 + (self.rows >= PER_STEP)
        cdef bint fits = (
            array is not None and array.ndim == leading + self.ndim
            and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), self.held_type)
            and cnp.PyArray_ISBEHAVED_RO(array) and array.shape[0] == call.batch
            and (leading == 1 or array.shape[1] == steps_in(call, self.rows))
        )
        cdef Py_ssize_t size, stride = array.itemsize if fits else 0
        for axis in reversed(range(self.ndim if fits else 0)):
            size = array.shape[leading + axis]
            fits &= size == self.dims[axis]
            fits &= size == 1 or array.strides[leading + axis] == stride or not array.size
            stride *= size
        if not fits:
            raise ValueError(f"the plan cannot take this array for {self.name}")
        call.slots[self.slot] = lf_sequences(
            array.data, array.strides[0], array.strides[1] if leading == 2 else 0
        )
        return 0
