# A call of a model that has several inputs or outputs, or an input without time. It is batch-first.

@cython.final
cdef class Extent:
    """As in graph/axes.py."""

    cdef readonly Py_ssize_t steps
    cdef readonly cnp.ndarray lengths


cdef object as_taken(Port port, value):
    """A plain array of the port's type, if this one differs only in its width or its strides."""
    cdef cnp.ndarray array = value
    if is_plain(array, array.ndim, port.given_type):
        return array
    cdef bint takes_ids = port.given_type == cnp.NPY_INTP
    if cnp.PyArray_ISSIGNED(array) if takes_ids else cnp.PyArray_ISFLOAT(array):
        return cnp.PyArray_Cast(array, port.given_type)
    return array


cdef list in_order_of_ports(Signature signature, given):
    """The arrays of a dict, of a list or of the only input, or None."""
    cdef Py_ssize_t index, count = len(signature.inputs) - signature.states
    cdef list arrays = [given]
    if type(given) is dict and len(<dict>given) == count:
        arrays = [(<dict>given).get((<Port>signature.inputs[k]).name) for k in range(count)]
    elif count > 1 and type(given) in (list, tuple):
        arrays = list(given)
    if len(arrays) != count:
        return None
    for index in range(count):
        if not (cnp.PyArray_CheckExact(arrays[index]) and cnp.PyArray_SIZE(arrays[index])):
            return None
        arrays[index] = as_taken(<Port>signature.inputs[index], arrays[index])
    return arrays


cdef dict extents_of(
    Signature signature, list arrays, given_lengths, Py_ssize_t batch, bint has_batch
):
    """Those of the inputs' time axes, or None unless the arrays and the lengths all fit."""
    cdef dict extents = {}
    cdef bint is_named = type(given_lengths) is dict
    cdef Py_ssize_t index, unread = len(<dict>given_lengths) if is_named else 0
    cdef cnp.ndarray array
    cdef Extent extent
    cdef Port port
    for index in range(len(arrays)):
        port, array = <Port>signature.inputs[index], <cnp.ndarray>arrays[index]
        if not port.takes(array, has_batch + (port.rows >= PER_STEP)):
            return None
        if has_batch and array.shape[0] != batch:
            return None
        if port.rows < PER_STEP:
            continue
        if (extent := extents.get(port.rows)) is None:
            extents[port.rows] = extent = Extent.__new__(Extent)
            extent.steps = array.shape[<int>has_batch]
        elif extent.steps != array.shape[<int>has_batch]:
            return None
        if batch * extent.steps > signature.most_rows:
            return None
        own = (<dict>given_lengths).get(port.name) if is_named else given_lengths
        if own is None or (extent.lengths is not None and not is_named):
            continue
        if extent.lengths is not None:
            return None
        extent.lengths, unread = read_lengths(own, batch, extent.steps), unread - is_named
        if extent.lengths is None:
            return None
    if unread or (given_lengths is not None and not is_named and len(extents) != 1):
        return None
    return extents


cdef object call_by_names(Latest latest, Signature signature, given, given_state, given_lengths):
    cdef list arrays = in_order_of_ports(signature, given), held = []
    if arrays is None:
        return None
    cdef Port port = <Port>signature.inputs[0]
    cdef cnp.ndarray array = <cnp.ndarray>arrays[0]
    cdef bint has_batch = array.ndim > port.ndim + (port.rows >= PER_STEP)
    cdef Py_ssize_t index, steps, batch = array.shape[0] if has_batch else 1
    cdef dict extents = extents_of(signature, arrays, given_lengths, batch, has_batch)
    if extents is None:
        return None
    cdef Extent first = extents.pop(PER_STEP, None)
    cdef dict results = {}

    cdef Workspace workspace = signature.plan.borrow(batch, 1 if first is None else first.steps)
    cdef Call *call = &workspace.call
    try:
        if first is not None:
            call.lengths = lengths_of(first.lengths, batch)
        signature.plan.size_axes(workspace, extents)
        for index in range(len(arrays)):
            port = <Port>signature.inputs[index]
            if port.given_type != port.held_type:
                arrays[index] = cnp.PyArray_Cast(arrays[index], port.held_type)
            port.point(call, data_of(arrays[index]))
        state = own_state(
            signature, call, latest.form, given_state, held, latest.zeros, not has_batch
        )
        if state is DECLINED or signature.tokens and not signature.knows_tokens(call):
            return None
        for index in range(len(signature.outputs) - signature.states):
            port = <Port>signature.outputs[index]
            steps = steps_in(call, port.rows)
            results[port.name] = array = port.new_array(
                has_batch + (port.rows >= PER_STEP), batch if has_batch else steps, steps
            )
            port.point(call, array.data)
        signature.plan.fit(workspace, signature.weights, 0)
        signature.plan.run(workspace)
    finally:
        signature.plan.give_back(workspace)
    return results if len(results) > 1 else array, state
