# cython: binding=False
"""From callers' arrays to a plan's slots and back, without the interpreter in between.

A method that is given arrays which are not just what its plan takes declines: it returns None,
having done nothing. Python then converts them, makes another plan, or words the error.
"""

cimport cython
from libc.string cimport memcmp, memcpy

from kernels cimport lf_sequences

from ._executor cimport PER_SEQUENCE, PER_STEP, length_of, row_in, steps_in, without_gaps
from ._views cimport is_plain

import numpy as np

cnp.import_array()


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
cdef object DECLINED = object()
cdef Py_ssize_t last_serial = 0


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
        for axis, size in enumerate(shape, 2):
            self.dims[<int>axis] = size
            self.size *= size
        self.row_bytes = self.size * held.itemsize

    cdef bint takes(self, value, int leading) noexcept:
        """Whether it is a plain array with this many axes in front of the port's own."""
        cdef int axis
        if not is_plain(value, leading + self.ndim, self.given_type):
            return False
        for axis in range(self.ndim):
            if cnp.PyArray_DIM(<cnp.ndarray>value, leading + axis) != self.dims[2 + axis]:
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
        self.dims[0], self.dims[1] = first, second if leading == 2 else first
        return cnp.PyArray_SimpleNew(leading + self.ndim, self.dims + 2 - leading, self.held_type)

    cdef cnp.ndarray step_result(self):
        """Making an array takes a tenth of a small step, so one that was dropped serves again.

        It is the last but one, since a caller's variable still holds the last.
        """
        if self.row_bytes > MAX_RECYCLED_BYTES:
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
            fits &= size == self.dims[2 + axis]
            fits &= size == 1 or array.strides[leading + axis] == stride or not array.size
            stride *= size
        if not fits:
            raise ValueError(f"the plan cannot take this array for {self.name}")
        call.slots[self.slot] = lf_sequences(
            array.data, array.strides[0], array.strides[1] if leading == 2 else 0
        )
        return 0


cdef const Py_ssize_t *lengths_of(lengths, Py_ssize_t batch) except? NULL:
    if lengths is None:
        return NULL
    if not is_plain(lengths, 1, cnp.NPY_INTP) or len(lengths) != batch:
        raise ValueError("expected one length for each sequence")
    return <Py_ssize_t *>cnp.PyArray_DATA(lengths)


cdef int describe(Call *call, batch) except -1:
    """From a `Batch` of graph/batches.py, which the caller keeps alive."""
    call.batch, call.steps, call.targets = batch.size, batch.steps, batch.targets
    call.time_major, call.key, call.first_step = batch.time_major, batch.key, batch.first_step
    call.lengths = lengths_of(batch.lengths, call.batch)
    call.target_lengths = lengths_of(batch.target_lengths, call.batch)
    return 0


@cython.final
cdef class Signature:
    """A plan with its inputs and outputs. The last `states` of both lists are its state, in pairs.

    A flat state has those one after another.
    """

    def __cinit__(self, Plan plan not None, tuple inputs, tuple outputs, Py_ssize_t states):
        global last_serial
        self.plan, self.inputs, self.outputs, self.states = plan, inputs, outputs, states
        self.serial = last_serial = last_serial + 1
        self.level_table = np.empty((states, 3), np.intp)
        self.levels = <Level *>self.level_table.data
        cdef Py_ssize_t index
        cdef Port before, after
        for index in range(states):
            before = inputs[len(inputs) - states + index]
            after = outputs[len(outputs) - states + index]
            (<Level *>self.levels)[index] = Level(before.slot, after.slot, self.state_bytes)
            self.state_size += before.size
            self.state_bytes += before.row_bytes
        if len(inputs) == len(outputs) == 1 + states:
            before, after = inputs[0], outputs[0]
            if before.given_type == before.held_type and after.given_type == after.held_type:
                self.x, self.y = (before, after) if before.fixed is None else (None, None)

    def bound(
        self, Snapshot snapshot not None, dict weights, Py_ssize_t most_rows=-1, Py_ssize_t tokens=0
    ):
        """The same plan on the `weights` of this snapshot, for calls of at most so many rows.

        With `tokens`, the first input holds ids below that.
        """
        cdef Signature own = Signature(self.plan, self.inputs, self.outputs, self.states)
        own.snapshot, own.weights, own.most_rows, own.tokens = snapshot, weights, most_rows, tokens
        return own

    cdef bint knows_tokens(self, const Call *call) noexcept:
        cdef Py_ssize_t sequence, step
        cdef int slot = (<Port>self.inputs[0]).slot
        for sequence in range(call.batch):
            for step in range(length_of(call.lengths, sequence, call.steps)):
                if (<size_t *>row_in(call, slot, sequence, step))[0] >= <size_t>self.tokens:
                    return False
        return True

    cdef object point_inputs(self, Call *call, given, Py_ssize_t count, Py_ssize_t leading):
        """At the first `count`, from a dict or the only one. Returns what keeps them alive."""
        cdef bint is_named = type(given) is dict
        cdef Py_ssize_t index
        cdef Port port
        if count != (len(<dict>given) if is_named else 1):
            return None
        held = ()
        for index in range(count):
            port = <Port>self.inputs[index]
            value = (<dict>given).get(port.name) if is_named else given
            if not port.takes(value, leading != NO_AXIS) or (
                leading != NO_AXIS and cnp.PyArray_DIM(<cnp.ndarray>value, 0) != leading
            ):
                return None
            if port.fixed is not None:
                if not port.is_as_fixed(<cnp.ndarray>value):
                    return None
                continue
            if port.given_type != port.held_type:
                value = port.as_held(<cnp.ndarray>value)
            if value is not given:
                held = value, held
            port.point(call, cnp.PyArray_BYTES(<cnp.ndarray>value))
        return held

    cdef object point_outputs(self, Call *call, Py_ssize_t count, Py_ssize_t leading):
        """New arrays for the first `count`: the only one, or a list."""
        cdef list results = None if count == 1 else []
        cdef Py_ssize_t index
        cdef cnp.ndarray array
        cdef Port port
        for index in range(count):
            port = <Port>self.outputs[index]
            array = port.new_array(leading != NO_AXIS, leading, 0)
            port.point(call, array.data)
            if count == 1:
                return array
            results.append(array)
        return results

    cdef object as_given(self, results):
        """What `point_outputs` gave, in the types that callers see."""
        if type(results) is not list:
            return cast_for(<Port>self.outputs[0], results)
        return [cast_for(<Port>self.outputs[k], y) for k, y in enumerate(<list>results)]

    cdef void point_states(self, Call *call, char *before, char *after) noexcept:
        """At flat states, with a row for each sequence."""
        cdef const Level *level = self.levels
        for _ in range(self.states):
            call.slots[level.before] = lf_sequences(before + level.offset, self.state_bytes, 0)
            call.slots[level.after] = lf_sequences(after + level.offset, self.state_bytes, 0)
            level += 1

    cdef bint takes_state(self, state) noexcept:
        return (
            cnp.PyArray_CheckExact(state) and cnp.PyArray_ISCARRAY(<cnp.ndarray>state)
            and cnp.PyArray_NBYTES(<cnp.ndarray>state) == self.state_bytes
        )

    cdef object step_once(self, given, state, out):
        """As `advance` for one step of one stream. With `out`, it allocates nothing."""
        cdef Py_ssize_t token, size = self.state_bytes
        cdef char *x = <char *>&token
        if self.x is None or type(given) is dict:
            return self.advance(given, state, NO_AXIS) if out is None else None
        if self.x.takes(given, 0):
            x = data_of(given)
        elif self.tokens and (type(given) is int or isinstance(given, cnp.integer)):
            token = given if 0 <= given < self.tokens else -1
        else:
            return None
        if not self.takes_state(state) or self.tokens and (<size_t *>x)[0] >= <size_t>self.tokens:
            return None
        if out is None:
            out = self.y.step_result()
        elif not (self.y.takes(out, 0) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)):
            return None
        cdef Workspace workspace = self.plan.borrow(1, 1)
        cdef Call *call = &workspace.call
        try:
            self.plan.fit_if_new(workspace, self.weights, size + self.y.row_bytes, self.serial)
            # The output passes through the workspace, as `out` may be the input too.
            call.slots[self.x.slot] = lf_sequences(x, 0, 0)
            call.slots[self.y.slot] = lf_sequences(workspace.spare + size, 0, 0)
            self.point_states(call, data_of(state), workspace.spare)
            self.plan.run(workspace)
            memcpy(data_of(state), workspace.spare, size)
            memcpy(data_of(out), workspace.spare + size, self.y.row_bytes)
        finally:
            self.plan.give_back(workspace)
        return out

    cdef object advance(self, given, states, Py_ssize_t leading):
        """The output, or several by name. The flat states move on, unless there is an error.

        `leading` counts a list of `states`, or else the steps of one state.
        """
        cdef bint is_many = type(states) is list
        cdef list each = states if is_many else [states]
        cdef Py_ssize_t index, batch = len(each), size = self.state_bytes
        cdef Py_ssize_t outputs = len(self.outputs) - self.states
        for state in each:
            if not self.takes_state(state):
                return None
        cdef Workspace workspace = self.plan.borrow(
            batch, 1 if is_many or leading == NO_AXIS else leading
        )
        cdef Call *call = &workspace.call
        cdef char *before = data_of(each[0]) if batch == 1 else NULL
        try:
            held = self.point_inputs(call, given, len(self.inputs) - self.states, leading)
            if held is None or self.tokens and not self.knows_tokens(call):
                return None
            results = self.point_outputs(call, outputs, leading)
            self.plan.fit_if_new(workspace, self.weights, 2 * batch * size, self.serial)
            if batch != 1:
                before = workspace.spare + batch * size
                for index in range(batch):
                    memcpy(before + index * size, data_of(each[index]), size)
            self.point_states(call, before, workspace.spare)
            self.plan.run(workspace)
            results = self.as_given(results)
            if outputs != 1:
                results = {(<Port>self.outputs[k]).name: y for k, y in enumerate(results)}
            for index in range(batch):
                memcpy(data_of(each[index]), workspace.spare + index * size, size)
            return results
        finally:
            self.plan.give_back(workspace)

    def call(self, given):
        """A list of all the outputs, from all the inputs."""
        cdef Workspace workspace = self.plan.borrow(1, 1)
        try:
            held = self.point_inputs(&workspace.call, given, len(self.inputs), NO_AXIS)
            if held is None:
                return None
            results = self.point_outputs(&workspace.call, len(self.outputs), NO_AXIS)
            self.plan.fit_if_new(workspace, self.weights, 0, self.serial)
            self.plan.run(workspace)
        finally:
            self.plan.give_back(workspace)
        results = self.as_given(results)
        return results if type(results) is list else [results]

    def step(self, given, state):
        """Advance one flat state. For a list or a matrix of them, arrays have an axis more."""
        if type(state) is list or state.ndim == 2:
            return self.advance(given, list(state), len(state))
        return self.step_once(given, state, None)

    def steps(self, cnp.ndarray given not None, state):
        """Advance one flat state by the steps on the first axis, if the plan has a time axis."""
        if (<Port>self.inputs[0]).rows != PER_STEP or given.ndim == 0:
            return None
        return self.advance(given, state, given.shape[0])

    def run(self, dict values not None, batch):
        """Read and write the arrays that `values` has under the ports' names.

        It gets the outputs that it has no room for. It also has the weights and the tapes that
        the jobs need, and gets the objects that they make.
        """
        cdef Workspace workspace = self.plan.borrow(0, 0)
        cdef Port port
        try:
            describe(&workspace.call, batch)
            for port in self.inputs:
                port.point_at(&workspace.call, values[port.name])
            for port in self.outputs:
                array = values.get(port.name)
                if array is None:
                    array = values[port.name] = port.new_rows(&workspace.call)
                port.point_at(&workspace.call, array)
            self.plan.fit(workspace, values, 0)
            self.plan.run(workspace)
        finally:
            self.plan.give_back(workspace)


cdef inline char *data_of(array) noexcept:
    return cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef inline object cast_for(Port port, array):
    if port.given_type == port.held_type:
        return array
    return cnp.PyArray_Cast(array, port.given_type)


cdef cnp.ndarray read_lengths(given, Py_ssize_t batch, Py_ssize_t steps):
    """None unless they are integers from 0 to `steps`, one for each sequence."""
    cdef cnp.ndarray lengths
    cdef Py_ssize_t index
    if type(given) is list and len(<list>given) == batch:
        lengths = cnp.PyArray_SimpleNew(1, <cnp.npy_intp *>&batch, cnp.NPY_INTP)
        for index, length in enumerate(<list>given):
            if type(length) is not int or index >= batch or not 0 <= length <= steps:
                return None
            (<Py_ssize_t *>lengths.data)[index] = length
        return lengths
    if not (cnp.PyArray_CheckExact(given) and cnp.PyArray_ISSIGNED(<cnp.ndarray>given)):
        return None
    lengths = given
    if lengths.ndim != 1 or lengths.shape[0] != batch:
        return None
    if not is_plain(lengths, 1, cnp.NPY_INTP):
        lengths = cnp.PyArray_Cast(lengths, cnp.NPY_INTP)
    for index in range(batch):
        if not 0 <= (<Py_ssize_t *>lengths.data)[index] <= steps:
            return None
    return lengths


def zero_state(form, list shapes not None, dtype, Py_ssize_t size, bint is_single, list levels):
    """In the form that callers see. Appends each of its (size, ...) levels to `levels`."""
    if type(form) is str:
        return None
    if type(form) is not slice:
        parts = [zero_state(inner, shapes, dtype, size, is_single, levels) for inner in form]
        return parts if type(form) is list else tuple(parts)
    cdef Py_ssize_t index, first = (<slice>form).start, count = (<slice>form).stop - first
    array = np.zeros((count, size) + shapes[first], dtype)
    for index in range(count):
        levels.append(array[index])
    return array[:, 0] if is_single else array


cdef object own_state(
    Signature signature, Call *call, form, given, list held, cnp.ndarray zeros, bint is_single
):
    """Point at a state as callers have it, and return room for the next one, in the same form.

    `held` keeps the given arrays alive, as another thread could take them out of their list.
    """
    cdef Py_ssize_t index, first, levels
    cdef cnp.ndarray array
    cdef Port port
    cdef char *before = zeros.data
    if type(form) is str:
        return None if given is None else DECLINED
    if type(form) is slice:
        first, levels = (<slice>form).start, (<slice>form).stop
        levels -= first
        port = <Port>signature.inputs[1 + first]
        array = port.new_array(2 - is_single, levels, call.batch)
        if given is not None:
            if not (port.takes(given, 2 - is_single) and cnp.PyArray_SAMESHAPE(given, array)):
                return DECLINED
            before = data_of(given)
            held.append(given)
        for index in range(levels):
            port = <Port>signature.inputs[1 + first + index]
            call.slots[port.slot] = lf_sequences(before, 0, 0)
            if given is not None:
                port.point(call, before + index * call.batch * port.row_bytes)
            port = <Port>signature.outputs[1 + first + index]
            port.point(call, array.data + index * call.batch * port.row_bytes)
        return array
    if given is not None and (type(given) not in (tuple, list) or len(given) != len(form)):
        return DECLINED
    cdef list parts = []
    for inner in form:
        part = None if given is None else given[len(parts)]
        part = own_state(signature, call, inner, part, held, zeros, is_single)
        if part is DECLINED:
            return DECLINED
        parts.append(part)
    return parts if type(form) is list else tuple(parts)


@cython.final
cdef class Latest:
    """The bound signature that served last. It serves again until the weights change."""

    def use(self, Signature signature, form=None, bint uses_time=False, bint time_major=False):
        """For `call`, `form` is that of the state, as graph/states.py describes it."""
        if signature is not None and signature.snapshot is None:
            raise ValueError("the signature must be bound to a snapshot")
        if form is not None and self.zeros is None:
            self.zeros = np.zeros(signature.state_bytes, np.uint8)
        self.form, self.least_axes, self.time_major = form, uses_time, time_major
        self.signature = signature

    def call(self, given, given_state, given_lengths):
        """A layer's output and final state."""
        cdef Signature signature = current(self)
        if signature is None or not cnp.PyArray_CheckExact(given):
            return None
        # NumPy lets other threads run during a cast, and an update in one of them clears this.
        form = self.form
        cdef cnp.ndarray x = given, y, lengths = None
        cdef Port port = <Port>signature.inputs[0]
        cdef int axes = x.ndim - port.ndim
        if not (self.least_axes <= axes <= 2 and port.takes(x, axes) and cnp.PyArray_SIZE(x)):
            return None
        cdef bint time_major = self.time_major and axes == 2
        cdef Py_ssize_t batch = x.shape[<int>time_major] if axes == 2 else 1
        cdef Py_ssize_t steps = x.shape[axes - 1 - time_major] if axes else 1
        if batch * steps > signature.most_rows:
            return None
        if given_lengths is not None:
            lengths = read_lengths(given_lengths, batch, steps) if axes else None
            if lengths is None:
                return None
        cdef list held = []

        cdef Workspace workspace = signature.plan.borrow(batch, steps)
        cdef Call *call = &workspace.call
        try:
            call.time_major = time_major
            if lengths is not None:
                call.lengths = <Py_ssize_t *>lengths.data
            port.point(call, x.data)
            state = own_state(signature, call, form, given_state, held, self.zeros, axes < 2)
            if state is DECLINED or signature.tokens and not signature.knows_tokens(call):
                return None
            port = <Port>signature.outputs[0]
            if port.rows == PER_SEQUENCE:
                y = port.new_array(axes - 1, batch, 0)
            else:
                y = port.new_array(axes, x.shape[0] if axes else 0, x.shape[1] if axes == 2 else 0)
            port.point(call, y.data)
            signature.plan.fit(workspace, signature.weights, 0)
            signature.plan.run(workspace)
        finally:
            signature.plan.give_back(workspace)
        return y, state
