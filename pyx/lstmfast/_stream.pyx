# cython: binding=False
"""A stream's step: one call from Python through a whole model, with nothing left to plan."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from ._engine cimport CYCLES_WORTH_RELEASING, Pass, take_scratch
from ._loop cimport Job, run_alone, run_job
from ._runtime cimport run_team, thread_limit
from ._weights cimport Backend

cnp.import_array()

cdef enum:
    MAX_IDLE_STEPPERS = 16

cdef Py_ssize_t weights_version = 0


def weights_changed():
    """Makes every stream look at its model's weights again before its next step."""
    global weights_version
    weights_version += 1


cdef struct Jobs:
    Job **jobs
    Py_ssize_t count


cdef void run_all_alone(void *argument, int member, int members) noexcept nogil:
    cdef Jobs *chain = <Jobs *>argument
    cdef Py_ssize_t index
    for index in range(chain.count):
        run_alone(chain.jobs[index])


cdef inline bint is_row(value, cnp.ndarray like) noexcept:
    """Whether `value` is a plain contiguous vector of as many elements of the same type."""
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == 1
        and cnp.PyArray_DIM(<cnp.ndarray>value, 0) == cnp.PyArray_DIM(like, 0)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.PyArray_TYPE(like)
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    )


cdef inline size_t row_bytes(cnp.ndarray row) noexcept:
    return cnp.PyArray_DIM(row, 0) * cnp.PyArray_ITEMSIZE(row)


cdef inline void copy_row(cnp.ndarray target, cnp.ndarray source) noexcept:
    memcpy(cnp.PyArray_DATA(target), cnp.PyArray_DATA(source), row_bytes(target))


@cython.final
cdef class Stepper:
    """Passes of one step, planned on vectors of their own. One thread uses it at a time.

    `table` is an embedding to look `x` up in, or None.
    """

    cdef cnp.ndarray table, x, state, y
    cdef list passes, scratch, backends
    cdef Jobs chain
    cdef bint releases_gil, has_team
    cdef Stepper next_idle

    def __cinit__(self, cnp.ndarray table, cnp.ndarray x not None, cnp.ndarray state not None,
                  cnp.ndarray y not None, list passes not None):
        cdef Pass step
        cdef double cycles = 0
        if not (is_row(x, x) and is_row(state, state) and is_row(y, y)) or not (
            table is None or cnp.PyArray_ISCARRAY_RO(table) and is_row(table[0], x)
        ):
            raise ValueError("a stepper works on contiguous vectors")
        self.table, self.x, self.state, self.y = table, x, state, y
        self.passes, self.scratch, self.backends = passes.copy(), [], []
        self.chain.jobs = <Job **>PyMem_Malloc(len(passes) * sizeof(Job *))
        if self.chain.jobs == NULL:
            raise MemoryError()
        for step in passes:
            self.scratch.append(take_scratch(&step.job))
            self.chain.jobs[self.chain.count] = &step.job
            self.chain.count += 1
            cycles += step.job.plan.cycles
            self.has_team |= step.job.plan.threads > 1
            if type(step.backend) is not Backend and step.backend not in self.backends:
                self.backends.append(step.backend)
        self.releases_gil = cycles >= CYCLES_WORTH_RELEASING

    def __dealloc__(self):
        PyMem_Free(self.chain.jobs)

    cdef inline bint take_input(self, x) except -1:
        """False if `x` needs converting, or refusing, first."""
        cdef Py_ssize_t token
        if self.table is None:
            if not is_row(x, self.x):
                return False
            copy_row(self.x, <cnp.ndarray>x)
            return True
        if not (type(x) is int or isinstance(x, cnp.integer)):
            return False
        if not 0 <= x < cnp.PyArray_DIM(self.table, 0):
            return False
        token = x
        memcpy(cnp.PyArray_DATA(self.x), cnp.PyArray_GETPTR1(self.table, token), row_bytes(self.x))
        return True

    cdef inline int run(self) except -1:
        cdef Py_ssize_t index
        for backend in self.backends:
            (<Backend>backend).enter()
        if self.has_team:
            with nogil:
                for index in range(self.chain.count):
                    run_job(self.chain.jobs[index])
        elif self.releases_gil:
            with nogil:
                run_team(run_all_alone, &self.chain, 1, 0, NULL)
        else:
            run_team(run_all_alone, &self.chain, 1, 0, NULL)
        for backend in self.backends:
            (<Backend>backend).leave()
        return 0


@cython.final
cdef class Steppers:
    """The idle steppers of one model, which its streams borrow."""

    cdef Stepper first_idle
    cdef Py_ssize_t idle_count, version, discards
    cdef int threads
    # Whatever tells the streams which weights the steppers are for.
    cdef public object bound

    def __cinit__(self):
        self.version = -1

    def discard(self):
        self.discards += 1
        self.idle_count, self.first_idle = 0, None

    cdef inline Stepper borrow(self):
        cdef Stepper stepper = self.first_idle
        if stepper is not None:
            self.first_idle, stepper.next_idle = stepper.next_idle, None
            self.idle_count -= 1
        return stepper

    cdef inline void give_back(self, Stepper stepper, Py_ssize_t discards_before) noexcept:
        if discards_before == self.discards and self.idle_count < MAX_IDLE_STEPPERS:
            stepper.next_idle, self.first_idle = self.first_idle, stepper
            self.idle_count += 1


cdef class StreamCore:
    """The subclass supplies `_refresh`, `_new_stepper`, `_clean_step` and `_step_in_general`."""

    cdef readonly Steppers _steppers
    cdef readonly cnp.ndarray _flat_state
    cdef bint busy

    def __init__(self, Steppers steppers not None, cnp.ndarray flat_state not None):
        if self._steppers is not None or not is_row(flat_state, flat_state):
            raise ValueError("a stream starts once, with a contiguous vector for its state")
        self._steppers, self._flat_state = steppers, flat_state

    cdef inline int claim(self) except -1:
        if self.busy or self._steppers is None:
            raise RuntimeError(
                "the stream is in use by another thread, or is given twice: a stream takes one "
                "step at a time"
            )
        self.busy = True
        return 0

    def __enter__(self):
        self.claim()

    def __exit__(self, *_):
        self.busy = False

    cdef inline int catch_up(self) except -1:
        cdef Steppers steppers = self._steppers
        cdef Py_ssize_t version = weights_version
        cdef int threads = thread_limit()
        if steppers.threads != threads:
            steppers.discard()
            steppers.threads = threads
        if steppers.version != version:
            self._refresh()
            steppers.version = version
        return 0

    def _current(self):
        self.catch_up()
        return self._steppers.bound

    def step(self, x, out=None):
        """Advance by one (features,) input or token id, and return the (outputs,) result.

        With `out`, a contiguous array of the model's dtype, nothing is allocated.
        """
        self.claim()
        try:
            self.catch_up()
            return self.step_claimed(x, out)
        finally:
            self.busy = False

    cdef inline object step_claimed(self, x, out):
        cdef Py_ssize_t discards = self._steppers.discards
        cdef Stepper stepper = self._steppers.borrow()
        if stepper is None:
            stepper = self._new_stepper()
        if stepper is None:
            return self._step_in_general(x, out)
        try:
            if not stepper.take_input(x) and not stepper.take_input(self._clean_step(x)):
                raise ValueError("x is not one step of this model's input")
            if not is_row(self._flat_state, stepper.state):
                raise ValueError("the stream's state is not this model's")
            if out is None:
                out = cnp.PyArray_SimpleNew(1, stepper.y.shape, cnp.PyArray_TYPE(stepper.y))
            elif not (is_row(out, stepper.y) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)):
                return self._step_in_general(x, out)
            copy_row(stepper.state, self._flat_state)
            stepper.run()
            copy_row(self._flat_state, stepper.state)
            # Another thread may have resized it meanwhile.
            if is_row(out, stepper.y):
                copy_row(<cnp.ndarray>out, stepper.y)
            return out
        finally:
            self._steppers.give_back(stepper, discards)


def advance_together(list streams not None, cnp.ndarray states not None, advance):
    """Copy the streams' states to the rows of `states`, call `advance()`, and copy them back."""
    cdef StreamCore stream, first = streams[0]
    cdef Py_ssize_t row, claimed = 0
    cdef tuple members = tuple(streams)
    if not (cnp.PyArray_ISCARRAY(states) and len(states) == len(members)):
        raise ValueError("expected a contiguous row for each stream's state")
    cdef cnp.ndarray template = states[0]
    try:
        for row in range(len(members)):
            if not isinstance(members[row], StreamCore):
                raise TypeError(f"streams[{row}] must be a stream, got {members[row]!r:.60}")
            stream = members[row]
            if stream._steppers is not first._steppers or not is_row(stream._flat_state, template):
                raise ValueError(f"streams must all be of one model, and streams[{row}] is not")
            stream.claim()
            claimed += 1
            memcpy(
                cnp.PyArray_GETPTR1(states, row), cnp.PyArray_DATA(stream._flat_state),
                row_bytes(template),
            )
        result = advance()
        for row in range(len(members)):
            memcpy(
                cnp.PyArray_DATA((<StreamCore>members[row])._flat_state),
                cnp.PyArray_GETPTR1(states, row), row_bytes(template),
            )
        return result
    finally:
        for row in range(claimed):
            (<StreamCore>members[row]).busy = False
