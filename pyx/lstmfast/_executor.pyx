"""The executor: the one loop that runs a plan, which is a flat list of jobs over buffers.

A plan never changes, so any number of threads can share it. All that a call writes is in a
workspace, which it borrows from the plan. The GIL guards the idle workspaces.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from ._memory cimport take_block
from ._runtime cimport forced_split, run_team, thread_limit
from ._weights cimport Backend

cnp.import_array()

cdef enum:
    CACHE_LINE = 64
    # Below this, handing the GIL over costs other threads more than it gives them.
    CYCLES_WORTH_RELEASING = 40_000
    MAX_IDLE_WORKSPACES = 16
    # An idle workspace gives a larger arena back to the pool.
    MAX_IDLE_ARENA = 1 << 20
    # The executor comes up for Ctrl-C after about this much work.
    CYCLES_BETWEEN_SIGNALS = 200_000_000


cdef class Job:
    """One or more fused nodes of a graph, ready to run."""

    cdef Job for_workspace(self):
        """A job that changes while it runs gives each workspace a copy of itself."""
        return self

    cdef Needs prepare(self, const Call *call) except *:
        """Called with the GIL, whenever the free sizes or the count of threads are new."""
        return Needs(0, 1, 0)

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        """A job that asked for several threads starts its own team."""

    def error(self, double number):
        """The exception to raise after this job has failed on a number."""
        raise NotImplementedError


@cython.final
cdef class Workspace:
    pass


cdef struct Stretch:
    Call *call
    const Entry *first
    const Entry *last


cdef void run_stretch(void *argument, int member, int members) noexcept nogil:
    cdef Stretch *stretch = <Stretch *>argument
    cdef const Entry *entry = stretch.first
    while entry < stretch.last:
        (<Job>entry.job).run(stretch.call, &entry.needs)
        entry += 1


cdef const Entry *run_entries(Call *call, const Entry *entry, const Entry *end) noexcept nogil:
    """Returns where it stopped. Jobs without a team share one change of the float mode."""
    cdef Stretch stretch = Stretch(call, entry, entry)
    cdef double cycles = 0
    while stretch.last < end and cycles < CYCLES_BETWEEN_SIGNALS:
        entry = stretch.first = stretch.last
        while entry < end and entry.needs.threads == 1 and cycles < CYCLES_BETWEEN_SIGNALS:
            cycles += entry.needs.cycles
            entry += 1
        if entry > stretch.first:
            stretch.last = entry
            run_team(run_stretch, &stretch, 1, 0, NULL)
        else:
            stretch.last = entry + 1
            cycles += entry.needs.cycles
            run_stretch(&stretch, 0, 1)
    return stretch.last


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept:
    return (size + CACHE_LINE - 1) & ~(CACHE_LINE - 1)


@cython.final
cdef class Plan:
    """A graph made ready to run. Printing it lists its jobs.

    Each buffer is an array if it is constant, and otherwise its free axes, its offset in the arena
    and its size, both in bytes for one row. A call supplies those with a negative offset.
    """

    def __cinit__(self, dtype, tuple jobs not None, tuple buffers not None, tuple backends):
        self.dtype, self.jobs, self.constants, self.slot_count = dtype, jobs, buffers, len(buffers)
        self.backends = tuple([backend for backend in backends if type(backend) is not Backend])
        self.table = take_block(len(buffers) * sizeof(Slot))
        cdef Slot *slot = <Slot *>self.table.data
        self.slots = slot
        for buffer in buffers:
            slot[0] = Slot(SHARED, NULL, -1, 0)
            if isinstance(buffer, cnp.ndarray):
                slot.data = cnp.PyArray_BYTES(buffer)
            else:
                slot.rows, slot.offset, slot.row_bytes = buffer
            if slot.offset >= 0:
                self.arena_bytes[<int>slot.rows] = max(
                    self.arena_bytes[<int>slot.rows], whole_lines(slot.offset + slot.row_bytes)
                )
            slot += 1

    def __str__(self):
        return "\n".join([f"{index:>4}  {job.description}" for index, job in enumerate(self.jobs)])

    cdef Workspace borrow(self, Py_ssize_t batch, Py_ssize_t steps, Py_ssize_t spare_bytes):
        """Fitted to these sizes. The caller then fills in the slots that are its own."""
        cdef Workspace workspace = self.first_idle
        cdef long settings = 4 * thread_limit() + <int>forced_split()
        if workspace is None:
            workspace = Workspace()
            workspace.jobs = [(<Job?>job).for_workspace() for job in self.jobs]
            workspace.table = take_block(
                len(self.jobs) * sizeof(Entry) + self.slot_count * sizeof(lf_sequences)
            )
            workspace.entries = <Entry *>workspace.table.data
            workspace.call.slots = <lf_sequences *>(workspace.entries + len(self.jobs))
        else:
            self.first_idle, workspace.next_idle = workspace.next_idle, None
            self.idle_count -= 1
        if (
            workspace.arena is None or workspace.settings != settings
            or workspace.call.batch != batch or workspace.call.steps != steps
            or workspace.spare_bytes < spare_bytes
        ):
            workspace.call.batch, workspace.call.steps = batch, steps
            workspace.settings, workspace.spare_bytes = settings, spare_bytes
            self.fit(workspace)
        return workspace

    cdef int fit(self, Workspace workspace) except -1:
        cdef Call *call = &workspace.call
        cdef Py_ssize_t index, scratch_bytes = 0, spare_bytes = whole_lines(workspace.spare_bytes)
        cdef Entry *entry = workspace.entries
        cdef Job job
        workspace.arena, workspace.cycles = None, 0
        if call.batch * (call.steps + 1.0) * sum(self.arena_bytes) > 2.0 ** 60:
            raise MemoryError(
                f"{call.batch} sequences of {call.steps} steps are more than memory can address"
            )
        for job in workspace.jobs:
            entry.job, entry.needs = <void *>job, job.prepare(call)
            workspace.cycles += entry.needs.cycles
            scratch_bytes = max(scratch_bytes, whole_lines(entry.needs.scratch_bytes))
            entry += 1

        cdef Py_ssize_t sequence_bytes = call.batch * self.arena_bytes[<int>PER_SEQUENCE]
        cdef Py_ssize_t step_bytes = call.batch * call.steps * self.arena_bytes[<int>PER_STEP]
        workspace.arena = take_block(scratch_bytes + spare_bytes + sequence_bytes + step_bytes)
        call.scratch = workspace.arena.data
        workspace.spare = call.scratch + scratch_bytes
        cdef char *arena = workspace.spare + spare_bytes
        cdef const Slot *slot
        for index in range(self.slot_count):
            slot = &self.slots[index]
            if slot.offset < 0:
                call.slots[index] = lf_sequences(slot.data, 0, 0)
            elif slot.rows == PER_SEQUENCE:
                call.slots[index] = lf_sequences(
                    arena + call.batch * slot.offset, slot.row_bytes, 0
                )
            else:
                call.slots[index] = lf_sequences(
                    arena + sequence_bytes + call.batch * call.steps * slot.offset,
                    call.steps * slot.row_bytes, slot.row_bytes,
                )
        return 0

    cdef int run(self, Workspace workspace) except -1:
        cdef Call *call = &workspace.call
        cdef const Entry *entry = workspace.entries
        cdef const Entry *end = entry + len(self.jobs)
        call.is_odd, call.failed_job = not call.is_odd, NULL
        while entry < end:
            for backend in self.backends:
                (<Backend>backend).enter()
            if workspace.cycles < CYCLES_WORTH_RELEASING:
                entry = run_entries(call, entry, end)
            else:
                with nogil:
                    entry = run_entries(call, entry, end)
            for backend in self.backends:
                (<Backend>backend).leave()
            if call.failed_job:
                raise (<Job>call.failed_job).error(call.failed_number)
            if entry < end:
                PyErr_CheckSignals()
        return 0

    cdef void give_back(self, Workspace workspace) noexcept:
        if workspace.arena.size > MAX_IDLE_ARENA:
            workspace.arena = None
        if self.idle_count < MAX_IDLE_WORKSPACES:
            workspace.next_idle, self.first_idle = self.first_idle, workspace
            self.idle_count += 1
