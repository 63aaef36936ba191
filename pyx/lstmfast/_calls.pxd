cimport cython
cimport numpy as cnp

from ._executor cimport Call, Plan, Rows, Workspace
from ._sharing cimport FREE_THREADED
from ._snapshots cimport Snapshot, is_current

cdef enum:
    # In place of a count of streams or steps, for arrays that have no such axis.
    NO_AXIS = -1


cdef class Port:
    cdef readonly object name, dtype
    cdef readonly tuple shape
    cdef cnp.ndarray fixed
    # If it holds token ids, they must be below this.
    cdef readonly Py_ssize_t tokens
    cdef Rows rows
    # The type of callers' arrays, and the one in which the plan holds them.
    cdef int slot, ndim, given_type, held_type
    cdef Py_ssize_t size, row_bytes
    cdef cnp.npy_intp dims[64]
    # The last two results of `step_result`, the older first.
    cdef cnp.ndarray older, newer

    cdef bint takes(self, value, int leading) noexcept
    cdef bint knows_tokens(self, const Call *call) noexcept
    cdef bint is_as_fixed(self, cnp.ndarray array) noexcept
    cdef cnp.ndarray as_held(self, cnp.ndarray array)
    cdef cnp.ndarray new_array(self, int leading, Py_ssize_t first, Py_ssize_t second)
    cdef cnp.ndarray step_result(self)
    cdef void point(self, Call *call, char *data) noexcept
    cdef int point_at(self, Call *call, cnp.ndarray array) except -1
    cdef cnp.ndarray new_rows(self, const Call *call)


# The slots of one level of a state before and after a call, and its place in a flat state.
cdef struct Level:
    Py_ssize_t before, after, offset


cdef class Signature:
    cdef readonly Plan plan
    cdef readonly tuple inputs, outputs
    cdef readonly Py_ssize_t states, state_size
    cdef Py_ssize_t state_bytes, serial
    cdef cnp.ndarray level_table
    cdef const Level *levels
    # Its only input and output besides the state, if it has just those and converts neither.
    cdef Port x, y
    # Whether it has just one input, which has time, and one output besides the state.
    cdef bint is_chain
    # If its plan has guards, what gives the signature that serves after `OutlierFound`.
    cdef public object fallback
    cdef readonly Snapshot snapshot
    cdef dict weights
    cdef readonly Py_ssize_t most_rows, tokens
    cdef object __weakref__

    cdef bint knows_tokens(self, const Call *call) noexcept
    cdef object point_inputs(self, Call *call, given, Py_ssize_t count, Py_ssize_t leading)
    cdef object point_outputs(self, Call *call, Py_ssize_t count, Py_ssize_t leading)
    cdef object as_given(self, results)
    cdef void point_states(self, Call *call, char *before, char *after) noexcept
    cdef bint takes_state(self, state) noexcept
    cdef object step_once(self, given, state, out)
    cdef object advance(self, given, states, Py_ssize_t leading)


cdef class Latest:
    cdef readonly Signature signature
    # For the streams of an imported graph, what gives the plan by which many step together.
    cdef public object together
    cdef object form
    cdef cnp.ndarray zeros
    cdef int least_axes
    cdef bint time_major
    # Without a GIL, each thread's own copy, or None until that thread first comes.
    cdef list copies
    cdef object __weakref__

    cdef object call_directly(self, given, given_state, given_lengths)


cdef Latest own_copy(void *latest)


cdef inline Signature if_current(Latest latest):
    cdef Signature signature
    with cython.critical_section(latest):
        signature = latest.signature
    return signature if signature is not None and is_current(<void *>signature.snapshot) else None


cdef inline Signature current(void *latest):
    """The signature for this thread to run, if any. The caller keeps `latest` alive."""
    if latest == <void *>None:
        return None
    return if_current(own_copy(latest) if FREE_THREADED else <Latest>latest)


cdef int describe(Plan plan, Workspace workspace, batch) except -1
