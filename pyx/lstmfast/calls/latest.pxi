# A layer's call on the plan that served last, with its lengths and its nested state.

cdef object DECLINED = object()

cdef enum:
    # Further threads share these, which is slower and just as safe.
    MAX_COPIES = 64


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


cpdef zero_state(form, list shapes, dtype, Py_ssize_t size, bint is_single, list levels):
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
    cdef Py_ssize_t inputs = len(signature.inputs) - signature.states
    cdef Py_ssize_t outputs = len(signature.outputs) - signature.states
    cdef cnp.ndarray array
    cdef Port port
    cdef char *before = zeros.data
    if type(form) is str:
        return None if given is None else DECLINED
    if type(form) is slice:
        first, levels = (<slice>form).start, (<slice>form).stop
        levels -= first
        port = <Port>signature.inputs[inputs + first]
        array = port.new_array(2 - is_single, levels, call.batch)
        if given is not None:
            if not (port.takes(given, 2 - is_single) and cnp.PyArray_SAMESHAPE(given, array)):
                return DECLINED
            before = data_of(given)
            held.append(given)
        for index in range(levels):
            port = <Port>signature.inputs[inputs + first + index]
            call.slots[port.slot] = lf_sequences(before, 0, 0)
            if given is not None:
                port.point(call, before + index * call.batch * port.row_bytes)
            port = <Port>signature.outputs[outputs + first + index]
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

    def __init__(self):
        self.copies = [None] * MAX_COPIES if FREE_THREADED else None

    def use(self, Signature signature, form=None, bint uses_time=False, bint time_major=False):
        """For `call`, `form` is that of the state, as graph/states.py describes it."""
        if signature is not None and signature.snapshot is None:
            raise ValueError("the signature must be bound to a snapshot")
        cdef cnp.ndarray zeros = None if form is None else np.zeros(signature.state_bytes, np.uint8)
        with cython.critical_section(self):
            # A model has only one form, and running calls read it, so the first stays.
            if self.form is None and form is not None:
                self.form, self.zeros = form, zeros
                self.least_axes, self.time_major = uses_time, time_major
            # The old one is freed on return, as a finalizer could let other threads in.
            self.signature, signature = signature, self.signature
        for copy in self.copies or ():
            if copy is not None:
                copy.use(None)

    def call(self, given, given_state, given_lengths):
        """A layer's output and final state."""
        cdef Latest own = own_copy(<void *>self) if FREE_THREADED else self
        return own.call_directly(given, given_state, given_lengths)

    cdef object call_directly(self, given, given_state, given_lengths):
        cdef Signature signature = if_current(self)
        if signature is not None and not signature.is_chain:
            return call_by_names(self, signature, given, given_state, given_lengths)
        if signature is None:
            return None
        if not cnp.PyArray_CheckExact(given):
            return call_on_list(self, signature, given, given_state, given_lengths)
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
                signature.plan.size_axes(workspace, None)
            port.point(call, x.data)
            state = own_state(signature, call, self.form, given_state, held, self.zeros, axes < 2)
            if state is DECLINED or signature.tokens and not signature.knows_tokens(call):
                return None
            port = <Port>signature.outputs[0]
            if port.rows == PER_SEQUENCE:
                y = port.new_array(axes - 1, batch, 0)
            elif time_major or axes < 2:
                y = port.new_array(axes, steps_in(call, port.rows), batch)
            else:
                y = port.new_array(axes, batch, steps_in(call, port.rows))
            port.point(call, y.data)
            signature.plan.fit(workspace, signature.weights, 0)
            signature.plan.run(workspace)
        finally:
            signature.plan.give_back(workspace)
        return y, state


cdef object call_on_list(Latest latest, Signature signature, given, given_state, given_lengths):
    """Takes a list of sequences, but not one of single steps."""
    padded = pad_alike(given) if given_lengths is None else None
    if padded is None:
        return None
    cdef cnp.ndarray x = padded[0], lengths = padded[1]
    if x.ndim != 2 + (<Port>signature.inputs[0]).ndim:
        return None
    cdef Py_ssize_t length
    cdef bint is_ragged = False
    for length in (<Py_ssize_t *>lengths.data)[:x.shape[0]]:
        is_ragged |= length < x.shape[1]
    if latest.time_major:
        x = cnp.PyArray_GETCONTIGUOUS(cnp.PyArray_SwapAxes(x, 0, 1))
    return latest.call_directly(x, given_state, lengths if is_ragged else None)


cdef Latest own_copy(void *latest):
    """Threads that ran one signature would fight over its workspaces and counts of references."""
    cdef int place = thread_number() % MAX_COPIES
    cdef void *found = peek(items_of(<void *>(<Latest>latest).copies) + place)
    if found == <void *>None or <void *>(<Latest>found).signature == <void *>None:
        return renewed_copy(<Latest>latest, place)
    return <Latest>found


cdef Latest renewed_copy(Latest original, int place):
    """A copy stays in its place for good, so that it can be found without a lock."""
    own = Latest.__new__(Latest)
    with cython.critical_section(original):
        if original.copies[place] is None:
            original.copies[place] = own
        own, signature, form = original.copies[place], original.signature, original.form
    if signature is not None:
        own.use(signature.copy(), deepcopy(form), original.least_axes, original.time_major)
        with cython.critical_section(original):
            is_replaced = original.signature is not signature
        if is_replaced:
            # An update came in between, and nothing may keep the weights that it replaced.
            own.use(None)
    return own
