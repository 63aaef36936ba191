"""The executor: the one loop that runs a plan, which is a flat list of jobs over buffers.

A plan never changes, so any number of threads can share it. All that a call writes is in a
workspace, which it borrows from the plan.
"""

cimport cython
cimport numpy as cnp
from cpython.sequence cimport PySequence_Fast_ITEMS

from kernels cimport lf_should_stop

from ._memory cimport take_block
from ._runtime cimport (
    CYCLES_WORTH_INTERRUPTING, LF_RANGES, Interruption, forced_split, record_path, run_team,
    thread_limit,
)
from ._views cimport is_plain
from ._weights cimport Backend

cnp.import_array()

cdef enum:
    # Below this, handing the GIL over costs other threads more than it gives them.
    CYCLES_WORTH_RELEASING = 40_000
    MAX_IDLE_WORKSPACES = 16
    # An idle workspace gives a larger arena back to the pool.
    MAX_IDLE_ARENA = 1 << 20
    # A workspace for more rows than this is not kept, as its jobs may hold a list of them.
    MAX_IDLE_ROWS = 1 << 13


class OutlierFound(Exception):
    """The plan would lose digits on this input. Callers never see it, as a fallback plan runs."""


cdef const Py_ssize_t *lengths_of(lengths, Py_ssize_t batch) except? NULL:
    if lengths is None:
        return NULL
    if not is_plain(lengths, 1, cnp.NPY_INTP) or len(lengths) != batch:
        raise ValueError("expected one length for each sequence")
    return <Py_ssize_t *>cnp.PyArray_DATA(lengths)


cdef inline Py_ssize_t steps_by_rule(const Axis *axis, Py_ssize_t steps) noexcept:
    return max(0, steps + axis.offset) // axis.stride * axis.scale


cdef list axes_of(tuple buffers):
    """The kinds of rows that they have, and those that these follow from, in rising order."""
    cdef set found = set()
    for buffer in buffers:
        rows = None if isinstance(buffer, cnp.ndarray) else buffer[0]
        while rows is not None and rows not in found:
            found.add(rows)
            rows = rows.rule.parent if rows.rule else None
    return sorted(found)


cdef struct Share:
    void *job
    Call *call
    const Needs *needs


cdef void run_own_pieces(void *argument, int member, int members) noexcept nogil:
    """A long job takes its pieces in several turns, and looks for Ctrl-C before each."""
    cdef Share *share = <Share *>argument
    cdef Py_ssize_t count = (<Job>share.job).count_pieces(share.call), turn = count
    cdef Py_ssize_t first = count * member // members, last = count * (member + 1) // members
    cdef const Needs *needs = share.needs
    cdef char *scratch = share.call.scratch + member * (needs.scratch_bytes // needs.threads)
    if member:
        record_path(LF_RANGES)
    if needs.cycles > CYCLES_WORTH_INTERRUPTING:
        turn = <Py_ssize_t>(count * (<double>CYCLES_WORTH_INTERRUPTING / needs.cycles)) + 1
    while first < last and not lf_should_stop(share.call.watch, 0):
        (<Job>share.job).run_pieces(share.call, first, min(first + turn, last), scratch)
        first += turn


cdef void poll_share(void *argument) noexcept nogil:
    lf_should_stop((<Share *>argument).call.watch, 0)


cdef class Job:
    """One or more fused nodes of a graph, ready to run."""

    # Whether it can meet a number that it cannot take, for which it then has an `error`.
    may_fail = False

    cdef Job for_workspace(self):
        """A job that changes while it runs gives each workspace a copy of itself."""
        return self

    cdef Needs prepare(self, const Call *call) except *:
        """Called with the GIL, whenever the sizes, the objects or the count of threads are new."""
        return Needs(0, 1, 0)

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        """A job that asked for several threads starts its own team, here to share its pieces."""
        cdef Share share = Share(<void *>self, call, needs)
        if needs.threads > 1:
            run_team(run_own_pieces, &share, needs.threads, needs.cycles, poll_share)
        elif call.watch:
            run_own_pieces(&share, 0, 1)
        else:
            self.run_pieces(call, 0, self.count_pieces(call), call.scratch)

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        return 0

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        """A piece's result must not depend on its range, which varies with the machine's load."""

    def error(self, double number):
        """The exception to raise after this job has failed on a number."""
        raise NotImplementedError


@cython.final
cdef class Workspace:
    pass


# Some of a plan's jobs, and what decides whether they run again.
cdef struct Stretch:
    Call *call
    const Entry *first
    const Entry *last
    repeater goes_on
    void *argument


cdef inline bint has_stopped(Call *call) noexcept nogil:
    return call.failed_job != NULL or lf_should_stop(call.watch, 0)


cdef inline bint repeats(const Stretch *stretch) noexcept nogil:
    if stretch.goes_on == NULL or has_stopped(stretch.call):
        return False
    stretch.call.is_odd = not stretch.call.is_odd
    return stretch.goes_on(stretch.argument)


cdef void run_stretch(void *argument, int member, int members) noexcept nogil:
    cdef const Stretch *stretch = <Stretch *>argument
    cdef const Entry *entry
    while True:
        entry = stretch.first
        while entry < stretch.last and not has_stopped(stretch.call):
            (<Job>entry.job).run(stretch.call, &entry.needs)
            entry += 1
        if not repeats(stretch):
            return


cdef void run_all(Stretch *whole, bint has_team) noexcept nogil:
    """Neighbours without a team share one change of the float mode."""
    cdef Stretch part = Stretch(whole.call, whole.first, whole.first, NULL, NULL)
    if not has_team:
        run_team(run_stretch, whole, 1, 0, NULL)
        return
    while part.first < whole.last:
        while part.last < whole.last and part.last.needs.threads == 1:
            part.last += 1
        if part.last > part.first:
            run_team(run_stretch, &part, 1, 0, NULL)
        else:
            part.last += 1
            run_stretch(&part, 0, 1)
        if part.last == whole.last and repeats(whole):
            part.last = whole.first
        part.first = part.last


cdef struct Team:
    const Turns *turns
    # A workspace for each member.
    void **workspaces
    Py_ssize_t job_count


cdef void run_own_turns(void *argument, int member, int members) noexcept nogil:
    cdef const Team *team = <Team *>argument
    cdef const Turns *turns = team.turns
    cdef void *workspace = team.workspaces[member]
    cdef Call *call = &(<Workspace>workspace).call
    cdef const Entry *first = (<Workspace>workspace).entries
    cdef Stretch jobs = Stretch(call, first, first + team.job_count, NULL, NULL)
    cdef Py_ssize_t turn
    if member:
        record_path(LF_RANGES)
    for turn in range(turns.count * member // members, turns.count * (member + 1) // members):
        turns.load(turns.argument, turn, (<Workspace>workspace).spare)
        call.is_odd = not call.is_odd
        run_stretch(&jobs, 0, 1)
        if has_stopped(call):
            return
        turns.unload(turns.argument, turn, (<Workspace>workspace).spare)


cdef void poll_team(void *team) noexcept nogil:
    lf_should_stop((<Workspace>(<Team *>team).workspaces[0]).call.watch, 0)


@cython.final
cdef class Plan:
    """A graph made ready to run. Printing it lists its jobs.

    Each buffer is an array if it is constant, and otherwise its free axes, its offset in the arena
    and its size, both in bytes for one row. A call supplies those with a negative offset.
    """

    def __cinit__(self, dtype, tuple jobs not None, tuple buffers not None, tuple backends):
        self.dtype, self.jobs, self.constants, self.slot_count = dtype, jobs, buffers, len(buffers)
        self.backends = tuple([backend for backend in backends if type(backend) is not Backend])
        cdef list axes = axes_of(buffers)
        self.table = take_block(len(buffers) * sizeof(Slot) + len(axes) * sizeof(Axis))
        cdef Slot *slot = <Slot *>self.table.data
        self.slots, self.axes, self.axis_count = slot, <Axis *>(slot + len(buffers)), len(axes)
        cdef Axis *axis = self.axes
        for rows in axes:
            axis.rows, axis.arena_bytes = rows, 0
            axis.parent, axis.offset, axis.stride, axis.scale = rows.rule or (SHARED, 0, 1, 1)
            axis += 1
        for buffer in buffers:
            slot[0] = Slot(SHARED, NULL, -1, 0)
            if isinstance(buffer, cnp.ndarray):
                slot.data = cnp.PyArray_BYTES(buffer)
            else:
                slot.rows, slot.offset, slot.row_bytes = buffer
            if slot.offset >= 0:
                axis = &self.axes[<Py_ssize_t>axes.index(slot.rows)]
                axis.arena_bytes = max(axis.arena_bytes, whole_lines(slot.offset + slot.row_bytes))
            slot += 1

    def copy(self):
        """The same jobs and buffers, with workspaces of its own."""
        return Plan(self.dtype, tuple(list(self.jobs)), self.constants, self.backends)

    def __str__(self):
        return "\n".join([f"{index:>4}  {job.description}" for index, job in enumerate(self.jobs)])

    cdef Workspace borrow(self, Py_ssize_t batch, Py_ssize_t steps):
        """The caller adds the rest of its call and its own slots, and then has it fitted."""
        cdef Workspace workspace
        cdef Py_ssize_t index, extents
        cdef Rows last = self.axes[self.axis_count - 1].rows if self.axis_count else SHARED
        with cython.critical_section(self):
            workspace = self.first_idle
            if workspace is not None:
                self.first_idle, workspace.next_idle = workspace.next_idle, None
                self.idle_count -= 1
        if workspace is None:
            extents = max(last, <Rows>PER_TARGET) + 1
            workspace = Workspace()
            workspace.jobs = [(<Job?>job).for_workspace() for job in self.jobs]
            workspace.table = take_block(
                len(self.jobs) * sizeof(Entry) + self.slot_count * sizeof(lf_sequences)
                + extents * sizeof(Extent)
            )
            workspace.entries = <Entry *>workspace.table.data
            workspace.call.slots = <lf_sequences *>(workspace.entries + len(self.jobs))
            workspace.call.others = <Extent *>(workspace.call.slots + self.slot_count)
            for index in range(self.slot_count):
                workspace.call.slots[index] = lf_sequences(self.slots[index].data, 0, 0)
        cdef Call *call = &workspace.call
        call.batch, call.steps, call.first_step = batch, steps, 0
        call.lengths, call.owners, call.time_major, call.is_alone = NULL, NULL, False, False
        call.is_mixed = False
        if last > PER_STEP:
            self.size_axes(workspace, None)
        return workspace

    cdef int size_axes(self, Workspace workspace, given) except -1:
        """The time axes above PER_STEP: from the `Extent`s that are `given`, or by their rules."""
        cdef Call *call = &workspace.call
        cdef Py_ssize_t index, sequence, steps
        cdef Py_ssize_t size = call.batch * sizeof(Py_ssize_t), all_sizes = self.axis_count * size
        cdef const Py_ssize_t *parents
        cdef Py_ssize_t *lengths
        cdef const Axis *axis
        cdef Extent *extent
        for index in range(self.axis_count):
            axis = &self.axes[index]
            if axis.rows <= PER_STEP:
                continue
            extent = &call.others[axis.rows]
            extent[0] = Extent(0, NULL)
            if given and (own := given.get(axis.rows)) is not None:
                extent[0] = Extent(own.steps, lengths_of(own.lengths, call.batch))
            elif axis.parent != SHARED:
                steps, parents = steps_in(call, axis.parent), lengths_in(call, axis.parent)
                if <double>steps * axis.scale > 2.0 ** 60:
                    raise MemoryError(f"{steps} steps are too many to repeat {axis.scale} times")
                extent.steps = steps_by_rule(axis, steps)
                if parents == NULL:
                    continue
                if workspace.lengths is None or workspace.lengths.size < all_sizes:
                    workspace.lengths = take_block(all_sizes)
                extent.lengths = lengths = <Py_ssize_t *>(workspace.lengths.data + index * size)
                for sequence in range(call.batch):
                    lengths[sequence] = steps_by_rule(axis, length_of(parents, sequence, steps))
        return 0

    cdef int fit(self, Workspace workspace, dict objects, Py_ssize_t spare_bytes) except -1:
        """Prepare the jobs for the call, and place the buffers in the arena."""
        cdef Call *call = &workspace.call
        cdef Py_ssize_t index, size, scratch_bytes = 0
        cdef Py_ssize_t start = whole_lines(spare_bytes), end = start
        cdef const Slot *slot
        cdef const Axis *axis
        workspace.serial, workspace.cycles, workspace.has_team = 0, 0, False
        for axis in self.axes[:self.axis_count]:
            size = steps_in(call, axis.rows)
            if end + <double>call.batch * size * axis.arena_bytes > 2.0 ** 60:
                raise MemoryError(
                    f"{call.batch} sequences of {size} steps are more than memory can address"
                )
            end += call.batch * (size * axis.arena_bytes)
        # Jobs may look at the strides.
        for index in range(self.slot_count):
            slot = &self.slots[index]
            if slot.offset >= 0:
                call.slots[index] = without_gaps(call, slot.rows, NULL, slot.row_bytes)

        cdef Entry *entry = workspace.entries
        cdef Job job
        call.objects = <void *>objects
        for job in workspace.jobs:
            entry.job, entry.needs = <void *>job, job.prepare(call)
            if call.is_alone:
                entry.needs.threads = 1
            workspace.cycles += entry.needs.cycles
            workspace.has_team |= entry.needs.threads > 1
            scratch_bytes = max(scratch_bytes, whole_lines(entry.needs.scratch_bytes))
            entry += 1

        size = scratch_bytes + end
        if workspace.arena is None or workspace.arena.size < size:
            workspace.arena = None
            workspace.arena = take_block(size)
        call.scratch = workspace.arena.data
        workspace.spare = call.scratch + scratch_bytes
        for axis in self.axes[:self.axis_count]:
            size = call.batch * steps_in(call, axis.rows)
            for index in range(self.slot_count):
                slot = &self.slots[index]
                if slot.offset >= 0 and slot.rows == axis.rows:
                    call.slots[index].data = workspace.spare + start + size * slot.offset
            start += size * axis.arena_bytes
        return 0

    cdef int fit_if_new(
        self, Workspace workspace, dict objects, Py_ssize_t spare_bytes, Py_ssize_t serial
    ) except -1:
        """For a call that has only sizes. `serial` is above 0, and stands for the objects."""
        cdef long threads = 0 if workspace.call.is_alone else thread_limit()
        cdef long settings = <int>forced_split() + 4 * threads
        if (
            workspace.serial != serial or workspace.settings != settings
            or workspace.batch != workspace.call.batch or workspace.steps != workspace.call.steps
            or workspace.spare_bytes < spare_bytes
        ):
            self.fit(workspace, objects, spare_bytes)
            workspace.batch, workspace.steps = workspace.call.batch, workspace.call.steps
            workspace.settings, workspace.spare_bytes = settings, spare_bytes
            workspace.serial = serial
        return 0

    cdef int run(self, Workspace workspace, repeater goes_on=NULL, void *argument=NULL) except -1:
        cdef Call *call = &workspace.call
        cdef Stretch whole = Stretch(
            call, workspace.entries, workspace.entries + len(self.jobs), goes_on, argument
        )
        cdef Interruption interruption = None
        call.is_odd, call.failed_job, call.watch = not call.is_odd, NULL, NULL
        if workspace.cycles > CYCLES_WORTH_INTERRUPTING:
            interruption = Interruption()
            call.watch = interruption.watch(workspace.cycles, workspace.cycles)
        for backend in self.backends:
            (<Backend>backend).enter()
        if workspace.cycles >= CYCLES_WORTH_RELEASING or goes_on != NULL:
            with nogil:
                run_all(&whole, workspace.has_team)
        elif workspace.has_team:
            run_all(&whole, True)
        else:
            run_team(run_stretch, &whole, 0, 0, NULL)
        for backend in self.backends:
            (<Backend>backend).leave()
        if interruption is not None:
            interruption.check()
        if call.failed_job:
            raise (<Job>call.failed_job).error(call.failed_number)
        return 0

    cdef int run_turns(self, list workspaces, const Turns *turns) except -1:
        """Each of the workspaces, which were fitted to run alone, serves one thread."""
        cdef Workspace workspace = workspaces[0]
        cdef Team team = Team(turns, <void **>PySequence_Fast_ITEMS(workspaces), len(self.jobs))
        cdef double cycles = workspace.cycles * turns.count
        cdef int members = len(workspaces)
        cdef Interruption interruption = Interruption()
        cdef lf_watch *watch = NULL
        if turns.may_be_interrupted:
            watch = interruption.watch(cycles, workspace.cycles)
        for workspace in workspaces:
            workspace.call.failed_job, workspace.call.watch = NULL, watch
        for backend in self.backends:
            (<Backend>backend).enter()
        with nogil:
            run_team(run_own_turns, &team, members, cycles, poll_team)
        for backend in self.backends:
            (<Backend>backend).leave()
        interruption.check()
        for workspace in workspaces:
            if workspace.call.failed_job:
                raise (<Job>workspace.call.failed_job).error(workspace.call.failed_number)
        return 0

    cdef void give_back(self, Workspace workspace) noexcept:
        cdef const Call *call = &workspace.call
        cdef Py_ssize_t index, longest = 1
        for index in range(self.axis_count):
            longest = max(longest, steps_in(call, self.axes[index].rows))
        if workspace.arena is not None and workspace.arena.capacity > MAX_IDLE_ARENA:
            workspace.arena, workspace.serial = None, 0
        if <double>call.batch * longest > MAX_IDLE_ROWS:
            return
        with cython.critical_section(self):
            if self.idle_count < MAX_IDLE_WORKSPACES:
                workspace.next_idle, self.first_idle = self.first_idle, workspace
                self.idle_count += 1
