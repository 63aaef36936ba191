# cython: binding=False
"""A step of one or many streams: one call from Python through a whole model."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from ._engine cimport CYCLES_WORTH_RELEASING, Pass, take_scratch
from ._loop cimport Job, run_alone, run_job
from ._memory cimport Block
from ._runtime cimport run_team, thread_limit
from ._views cimport is_plain
from ._weights cimport Backend

cnp.import_array()

cdef enum:
    MAX_IDLE_STEPPERS = 16
    # A stepper for more streams than this is not kept: its work dwarfs its making.
    MAX_IDLE_CAPACITY = 256
    # The most that one model's idle steppers hold together.
    MAX_IDLE_BYTES = 8 << 20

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


cdef inline bint has_rows_of(value, int ndim, cnp.ndarray matrix) noexcept:
    """Whether `value` is a plain vector, or matrix, that is as wide as this one and of its type."""
    return (
        is_plain(value, ndim, cnp.PyArray_TYPE(matrix))
        and cnp.PyArray_DIM(<cnp.ndarray>value, ndim - 1) == cnp.PyArray_DIM(matrix, 1)
    )


cdef inline size_t row_bytes(cnp.ndarray matrix) noexcept:
    return cnp.PyArray_DIM(matrix, 1) * cnp.PyArray_ITEMSIZE(matrix)


cdef inline char *row_of(cnp.ndarray matrix, Py_ssize_t row) noexcept:
    return cnp.PyArray_BYTES(matrix) + row * row_bytes(matrix)


@cython.final
cdef class Stepper:
    """Passes of one step, on matrices of their own with a row for each stream.

    `table` is an embedding to look `x` up in, or None. One thread uses a stepper at a time.
    """

    cdef cnp.ndarray table, x, state, y
    cdef list passes, scratch, backends
    cdef Jobs chain
    cdef Py_ssize_t capacity, rows, discards_before, held_bytes
    cdef bint releases_gil, has_team
    cdef Stepper next_idle

    def __cinit__(self, table, x, state, y, list passes not None):
        cdef Pass step
        self.table, self.x, self.state, self.y, self.capacity = table, x, state, y, len(x)
        for matrix in (x, state, y):
            if not is_plain(matrix, 2, cnp.PyArray_TYPE(self.x)) or len(matrix) != self.capacity:
                raise ValueError("a stepper works on contiguous matrices of one type and height")
        if table is not None and not has_rows_of(table, 2, self.x):
            raise ValueError("a stepper's input is as wide as its table")
        self.passes, self.backends = passes.copy(), []
        self.chain.jobs = <Job **>PyMem_Malloc(len(passes) * sizeof(Job *))
        if self.chain.jobs == NULL:
            raise MemoryError()
        for step in passes:
            if step is None or step.batch != self.capacity:
                raise ValueError("a stepper's passes have a sequence for each row")
            self.chain.jobs[self.chain.count] = &step.job
            self.chain.count += 1
            if type(step.backend) is not Backend and step.backend not in self.backends:
                self.backends.append(step.backend)

    def __dealloc__(self):
        PyMem_Free(self.chain.jobs)

    cdef int plan_for(self, Py_ssize_t rows) except -1:
        cdef Pass step
        cdef Block scratch
        cdef double cycles = 0
        self.rows, self.scratch, self.has_team = 0, [], False
        self.held_bytes = self.x.nbytes + self.state.nbytes + self.y.nbytes
        for step in self.passes:
            step.batch = rows
            step.plan(None, False)
            scratch = take_scratch(&step.job)
            self.scratch.append(scratch)
            self.held_bytes += scratch.size
            cycles += step.job.plan.cycles
            self.has_team |= step.job.plan.threads > 1
        self.rows, self.releases_gil = rows, cycles >= CYCLES_WORTH_RELEASING
        return 0

    cdef inline bint look_up(self, Py_ssize_t row, Py_ssize_t token) noexcept:
        if not 0 <= token < cnp.PyArray_DIM(self.table, 0):
            return False
        memcpy(row_of(self.x, row), row_of(self.table, token), row_bytes(self.x))
        return True

    cdef inline bint take_one(self, x) except -1:
        """False if `x` needs converting, or refusing, first."""
        if self.table is not None:
            if type(x) is not int and not isinstance(x, cnp.integer):
                return False
            return 0 <= x < len(self.table) and self.look_up(0, x)
        if not has_rows_of(x, 1, self.x):
            return False
        memcpy(row_of(self.x, 0), cnp.PyArray_DATA(<cnp.ndarray>x), row_bytes(self.x))
        return True

    cdef bint take_many(self, x) except -1:
        cdef Py_ssize_t row
        if self.table is None:
            if not has_rows_of(x, 2, self.x) or len(x) != self.rows:
                return False
            memcpy(row_of(self.x, 0), row_of(<cnp.ndarray>x, 0), self.rows * row_bytes(self.x))
            return True
        if not is_plain(x, 1, cnp.NPY_INTP) or len(x) != self.rows:
            return False
        for row in range(self.rows):
            if not self.look_up(row, (<Py_ssize_t *>cnp.PyArray_DATA(<cnp.ndarray>x))[row]):
                return False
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
    cdef Py_ssize_t idle_count, idle_bytes, version, discards
    cdef int threads
    # The model's stages, as the streams found them at `version`.
    cdef public object bound

    def __cinit__(self):
        self.version = -1

    def discard(self):
        self.discards += 1
        self.idle_count, self.idle_bytes, self.first_idle = 0, 0, None

    cdef inline void give_back(self, Stepper stepper) noexcept:
        cdef Py_ssize_t idle_bytes = self.idle_bytes + stepper.held_bytes
        if stepper.discards_before == self.discards and self.idle_count < MAX_IDLE_STEPPERS:
            if stepper.capacity <= MAX_IDLE_CAPACITY and idle_bytes <= MAX_IDLE_BYTES:
                stepper.next_idle, self.first_idle = self.first_idle, stepper
                self.idle_count += 1
                self.idle_bytes = idle_bytes


cdef class StreamCore:
    """The fast path of `Stream`, which converts input, words errors and builds steppers."""

    cdef readonly Steppers _steppers
    cdef readonly cnp.ndarray _flat_state
    cdef bint busy

    def __init__(self, Steppers steppers not None, cnp.ndarray flat_state not None):
        if self._steppers is not None:
            raise ValueError("a stream starts only once")
        self._steppers, self._flat_state = steppers, flat_state

    cdef inline int claim(self) except -1:
        if self.busy or self._steppers is None:
            raise RuntimeError("the stream is in use by another thread, and takes a step at a time")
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
        if self._steppers is None:
            raise ValueError("the stream has not started")
        self.catch_up()
        return self._steppers.bound

    cdef inline Stepper borrow(self, Py_ssize_t rows):
        """None for a model with a stage that has no compiled step."""
        cdef Steppers steppers = self._steppers
        self.catch_up()
        cdef Py_ssize_t discards = steppers.discards
        cdef Stepper stepper = steppers.first_idle
        if stepper is not None:
            steppers.first_idle, stepper.next_idle = stepper.next_idle, None
            steppers.idle_count -= 1
            steppers.idle_bytes -= stepper.held_bytes
        if stepper is None or stepper.capacity < rows:
            stepper = self._new_stepper(rows)
            if stepper is None or stepper.capacity < rows:
                return None
            stepper.discards_before = discards
        if stepper.rows != rows:
            stepper.plan_for(rows)
        return stepper

    cdef inline char *state_for(self, Stepper stepper) except NULL:
        if not has_rows_of(self._flat_state, 1, stepper.state):
            raise ValueError("the stream's state is not this model's")
        return cnp.PyArray_BYTES(self._flat_state)

    def step(self, x, out=None):
        """Advance by one (features,) input or token id, and return the (outputs,) result.

        With `out`, a contiguous array of the model's dtype, nothing is allocated.
        """
        cdef Stepper stepper = None
        self.claim()
        try:
            stepper = self.borrow(1)
            if stepper is None:
                return self._step_in_general(x, out)
            if not stepper.take_one(x) and not stepper.take_one(self._clean_step(x, None)):
                raise ValueError("x is not one step of this model's input")
            if out is None:
                out = cnp.PyArray_SimpleNew(1, stepper.y.shape + 1, cnp.PyArray_TYPE(stepper.y))
            elif not is_target(out, stepper):
                self._check_out(out)
            memcpy(row_of(stepper.state, 0), self.state_for(stepper), row_bytes(stepper.state))
            stepper.run()
            memcpy(self.state_for(stepper), row_of(stepper.state, 0), row_bytes(stepper.state))
            if is_target(out, stepper):
                memcpy(cnp.PyArray_DATA(out), row_of(stepper.y, 0), row_bytes(stepper.y))
            else:
                out[...] = stepper.y[0]
            return out
        finally:
            self.busy = False
            if stepper is not None:
                self._steppers.give_back(stepper)


cdef inline bint is_target(out, Stepper stepper) noexcept:
    return has_rows_of(out, 1, stepper.y) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)


def step_together(tuple streams not None, x):
    """The (streams, outputs) result of one step of at least one stream."""
    cdef StreamCore stream, first = None
    cdef Stepper stepper = None
    cdef Py_ssize_t row, claimed = 0, count = len(streams)
    try:
        for row in range(count):
            if not isinstance(streams[row], StreamCore):
                raise TypeError(f"streams[{row}] must be a stream, got {streams[row]!r:.60}")
            stream, first = streams[row], streams[0]
            if stream._steppers is not first._steppers:
                raise ValueError(f"streams must all be of one model, and streams[{row}] is not")
            if stream.busy and stream in streams[:row]:
                raise ValueError(f"streams must each be given once, got streams[{row}] twice")
            stream.claim()
            claimed += 1
        if first is None:
            raise ValueError("streams must not be empty")
        stepper = first.borrow(count)
        if stepper is None:
            return first._advance(streams, first._clean_step(x, count)[:, None])[:, 0]
        if not stepper.take_many(x) and not stepper.take_many(first._clean_step(x, count)):
            raise ValueError("X is not one step of this model's input for each stream")
        for row in range(count):
            stream = streams[row]
            memcpy(row_of(stepper.state, row), stream.state_for(stepper), row_bytes(stepper.state))
        stepper.run()
        y = stepper.y[:count].copy()
        for row in range(count):
            stream = streams[row]
            memcpy(stream.state_for(stepper), row_of(stepper.state, row), row_bytes(stepper.state))
        return y
    finally:
        for row in range(claimed):
            (<StreamCore>streams[row]).busy = False
        if stepper is not None:
            first._steppers.give_back(stepper)


include "stream/sampling.pxi"
include "stream/generation.pxi"
