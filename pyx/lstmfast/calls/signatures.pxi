# A plan with its ports: the ways to call it, and to step it.

cdef object serial_guard = object()
cdef Py_ssize_t last_serial = 0


cdef int describe(Plan plan, Workspace workspace, batch) except -1:
    """From a `Batch` of graph/batches.py, which the caller keeps alive."""
    cdef Call *call = &workspace.call
    call.batch, call.steps = batch.size, batch.steps
    call.time_major, call.key, call.first_step = batch.time_major, batch.key, batch.first_step
    call.lengths, call.is_mixed = lengths_of(batch.lengths, call.batch), batch.is_mixed
    return plan.size_axes(workspace, batch.others)


@cython.final
cdef class Signature:
    """A plan with its inputs and outputs. The last `states` of both lists are its state, in pairs.

    A flat state has those one after another.
    """

    def __cinit__(self, Plan plan not None, tuple inputs, tuple outputs, Py_ssize_t states):
        global last_serial
        self.plan, self.inputs, self.outputs, self.states = plan, inputs, outputs, states
        with cython.critical_section(serial_guard):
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
        for before in inputs:
            self.tokens = max(self.tokens, before.tokens)
        if len(inputs) == len(outputs) == 1 + states:
            before, after = inputs[0], outputs[0]
            self.is_chain = before.rows == PER_STEP
            if before.given_type == before.held_type and after.given_type == after.held_type:
                self.x, self.y = (before, after) if before.fixed is None else (None, None)

    def named(self, list inputs not None, list tokens not None, list outputs not None):
        """With these names for the first ports. An input's ids must be below its count, if any."""
        before = [port.named(name, n) for port, name, n in zip(self.inputs, inputs, tokens)]
        after = [port.named(name) for port, name in zip(self.outputs, outputs)]
        before += self.inputs[len(before):]
        after += self.outputs[len(after):]
        return Signature(self.plan, tuple(before), tuple(after), self.states)

    def bound(self, Snapshot snapshot not None, dict weights, Py_ssize_t most_rows=-1):
        """The same plan on the `weights` of this snapshot, for calls of at most so many rows."""
        cdef Signature own = Signature(self.plan, self.inputs, self.outputs, self.states)
        own.snapshot, own.weights, own.most_rows = snapshot, weights, most_rows
        own.fallback = self.fallback
        return own

    def copy(self):
        """Of a bound signature. A call on it writes to nothing that a call on the original does."""
        inputs = tuple([port.copy() for port in self.inputs])
        outputs = tuple([port.copy() for port in self.outputs])
        plain = Signature(self.plan.copy(), inputs, outputs, self.states)
        plain.fallback = self.fallback
        return plain.bound(self.snapshot, self.weights.copy(), self.most_rows)

    cdef bint knows_tokens(self, const Call *call) noexcept:
        for port in self.inputs:
            if (<Port>port).tokens and not (<Port>port).knows_tokens(call):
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
        except OutlierFound:
            return (<Signature>self.fallback()).step_once(given, state, out)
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
        except OutlierFound:
            if is_many:
                raise
            return (<Signature>self.fallback()).advance(given, states, leading)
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
        except OutlierFound:
            return self.fallback().call(given)
        finally:
            self.plan.give_back(workspace)
        results = self.as_given(results)
        return results if type(results) is list else [results]

    def step(self, given, state):
        """Advance one flat state. For a list or a matrix of them, arrays have an axis more."""
        if type(state) is list or state.ndim == 2:
            return self.advance(given, list(state), len(state))
        return self.step_once(given, state, None)

    def steps(self, given, state):
        """Advance one flat state by the steps on the first axis, if the plan has a time axis."""
        if (<Port>self.inputs[0]).rows != PER_STEP:
            return None
        first = given[(<Port>self.inputs[0]).name] if type(given) is dict else given
        return self.advance(given, state, len(first))

    def run(self, dict values not None, batch):
        """Read and write the arrays that `values` has under the ports' names.

        It gets the outputs that it has no room for. It also has the weights and the tapes that
        the jobs need, and gets the objects that they make.
        """
        cdef Workspace workspace = self.plan.borrow(0, 0)
        cdef Port port
        try:
            describe(self.plan, workspace, batch)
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
