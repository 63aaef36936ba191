# Many streams, a group at a time. A group's values stay in cache, and threads take whole groups.

from libc.string cimport memcpy

from kernels cimport lf_sequences

from ._calls cimport Port
from ._executor cimport Plan, Turns, Workspace, whole_lines
from ._memory cimport Block, take_block
from ._runtime cimport thread_limit, threads_for

cdef enum:
    # A group has streams enough to pay for reading the weights, and no more than fit in cache.
    SMALLEST_GROUP = 24
    LARGEST_GROUP = 96
    GROUP_BYTES = 256 << 10
    # With fewer for each thread, it is better that the threads share each job.
    STREAMS_PER_THREAD = 16
    # Where a step takes fewer cycles for each byte of state, one more copy of that would show.
    CYCLES_PER_STATE_BYTE = 3


# An input, an output or a level of the state, on its way between the caller and a group.
cdef struct Transfer:
    # The caller's array, or NULL for a state, which lies at `offset` in each flat one.
    char *data
    Py_ssize_t offset, row_bytes
    # The plan's slot for it, and the place of that in a workspace's spare room.
    Py_ssize_t slot, place

cdef struct Groups:
    Py_ssize_t streams, size, inputs, outputs
    Transfer *transfers
    char **states
    char **next_states


cdef void load_group(void *argument, Py_ssize_t group, char *spare) noexcept nogil:
    """The last group is filled up with its last stream, which cannot make a job fail anew."""
    cdef const Groups *groups = <Groups *>argument
    cdef const Transfer *t
    cdef Py_ssize_t row, stream, index
    for row in range(groups.size):
        stream = min(group * groups.size + row, groups.streams - 1)
        for index in range(groups.inputs):
            t = &groups.transfers[index]
            memcpy(
                spare + t.place + row * t.row_bytes, row_of(t, groups.states, stream), t.row_bytes
            )


cdef void unload_group(void *argument, Py_ssize_t group, char *spare) noexcept nogil:
    cdef const Groups *groups = <Groups *>argument
    cdef const Transfer *t
    cdef Py_ssize_t row, index, first = group * groups.size
    for row in range(min(groups.size, groups.streams - first)):
        for index in range(groups.outputs):
            t = &groups.transfers[groups.inputs + index]
            memcpy(
                row_of(t, groups.next_states, first + row), spare + t.place + row * t.row_bytes,
                t.row_bytes,
            )


cdef inline char *row_of(const Transfer *t, char **states, Py_ssize_t stream) noexcept nogil:
    return t.data + stream * t.row_bytes if t.data else states[stream] + t.offset


def step_together(
    Signature one not None, Signature many not None, Py_ssize_t width, given, list states not None
):
    """As `one.step` on a list of states, but by the plan of `many`, which has the same ports.

    With a `width`, that plan is made for so many streams, on a first axis of each of its arrays.
    """
    cdef Py_ssize_t count = len(states), size = width or group_size(many, count)
    if not width and size == count:
        return many.advance(given, states, count)
    for state in states:
        if not one.takes_state(state):
            return None
    # This one is never run. Its slots say where the caller's arrays are.
    cdef Workspace whole = one.plan.borrow(count, 1)
    cdef Py_ssize_t outputs = len(one.outputs) - one.states
    try:
        held = one.point_inputs(&whole.call, given, len(one.inputs) - one.states, count)
        if held is None or one.tokens and not one.knows_tokens(&whole.call):
            return None
        results = one.point_outputs(&whole.call, outputs, count)
        run_groups(one, many, width, size, whole, states)
    finally:
        one.plan.give_back(whole)
    results = one.as_given(results)
    if outputs == 1:
        return results
    return {(<Port>one.outputs[k]).name: y for k, y in enumerate(results)}


cdef Py_ssize_t group_size(Signature signature, Py_ssize_t streams) noexcept:
    """Groups of one size, and as many for each thread."""
    cdef Plan plan = signature.plan
    cdef Py_ssize_t index, size = 1 + 2 * signature.state_bytes
    for index in range(plan.axis_count):
        size += plan.axes[index].arena_bytes
    size = min(max(<Py_ssize_t>GROUP_BYTES // size, SMALLEST_GROUP), LARGEST_GROUP)
    cdef Py_ssize_t threads = thread_limit()
    if streams <= LARGEST_GROUP and streams < threads * STREAMS_PER_THREAD:
        return streams
    threads = min(threads, streams // STREAMS_PER_THREAD)
    cdef Py_ssize_t groups = ((streams - 1) // (size * threads) + 1) * threads
    return (streams - 1) // groups + 1


cdef Py_ssize_t list_transfers(
    Groups *groups, Signature one, Signature many, Workspace whole
) except -1:
    """Returns the bytes that they take in a workspace."""
    cdef Transfer *t = groups.transfers
    cdef Py_ssize_t index, level, place = 0, side
    cdef Port port
    for side, (ports, own_ports) in enumerate(
        [(one.inputs, many.inputs), (one.outputs, many.outputs)]
    ):
        for index, port in enumerate(ports):
            if port.fixed is not None or not port.row_bytes:
                continue
            t[0] = Transfer(NULL, 0, port.row_bytes, (<Port>own_ports[index]).slot, place)
            level = index - (len(ports) - one.states)
            if level < 0:
                t.data = whole.call.slots[port.slot].data
            else:
                t.offset = one.levels[level].offset
            place += whole_lines(groups.size * port.row_bytes)
            groups.inputs += side == 0
            groups.outputs += side == 1
            t += 1
    return place


cdef int run_groups(
    Signature one, Signature many, Py_ssize_t width, Py_ssize_t size, Workspace whole, list states
) except -1:
    cdef Py_ssize_t index, count = len(states), ports = len(one.inputs) + len(one.outputs)
    cdef Block tables = take_block(2 * count * sizeof(char *) + ports * sizeof(Transfer)), pending
    cdef char **rows = <char **>tables.data
    cdef Groups groups = Groups(count, size, 0, 0, <Transfer *>(rows + 2 * count), rows, rows)
    cdef Py_ssize_t spare_bytes = list_transfers(&groups, one, many, whole)
    cdef Turns turns = Turns((count - 1) // size + 1, load_group, unload_group, &groups, False)
    cdef Workspace workspace
    cdef const Transfer *t
    cdef list workspaces = []
    cdef int threads = 1
    for index in range(count):
        rows[index] = cnp.PyArray_BYTES(states[index])
    try:
        while len(workspaces) < threads:
            workspace = many.plan.borrow(1 if width else size, 1)
            workspaces.append(workspace)
            workspace.call.is_alone = True
            # Jobs may look at the strides when they are fitted.
            for index in range(groups.inputs + groups.outputs):
                t = &groups.transfers[index]
                workspace.call.slots[t.slot] = lf_sequences(NULL, t.row_bytes, t.row_bytes)
            many.plan.fit_if_new(workspace, many.weights, spare_bytes, many.serial)
            for index in range(groups.inputs + groups.outputs):
                t = &groups.transfers[index]
                workspace.call.slots[t.slot].data = workspace.spare + t.place
            threads = threads_for(turns.count, turns.count * workspace.cycles)
        # No stream may move before all have succeeded, so a call that can stop keeps their states
        # aside until then.
        if workspace.cycles > CYCLES_PER_STATE_BYTE * size * one.state_bytes or any(
            [job.may_fail for job in many.plan.jobs]
        ):
            pending, groups.next_states = take_block(count * one.state_bytes), rows + count
            turns.may_be_interrupted = True
            for index in range(count):
                groups.next_states[index] = pending.data + index * one.state_bytes
        many.plan.run_turns(workspaces, &turns)
    finally:
        for workspace in workspaces:
            many.plan.give_back(workspace)
    for index in range(count if turns.may_be_interrupted else 0):
        memcpy(rows[index], groups.next_states[index], one.state_bytes)
    return 0
