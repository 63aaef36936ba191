"""One pass of a program over a batch: how the time loop divides it, and the tape that it leaves."""

cimport cython
cimport numpy as cnp
from libc.stdlib cimport qsort
from libc.string cimport memcpy

from ._executor cimport length_of
from ._loop cimport (
    Group, gradient_totals, lay_out_scratch, lay_out_tape, read_tape, run_alone, run_job
)
from ._memory cimport take_block
from ._planner cimport Work, plan_work
from ._program cimport MAX_FIELDS, PREVIOUS, Field, Graph
from ._runtime cimport forced_split, has_dot, lf_barrier, run_ranges, thread_limit, threads_for
from ._views cimport view_of
from ._weights cimport PackedWeights, matrix_of

cnp.import_array()

cdef enum:
    # Threads divide every parameter alike, in this many parts.
    SHARES = 64
    # Rounding a field of a group's tape up to a cache line adds less than this.
    TAPE_SLACK = 64
    # As pyx/barrier.h declares it. A job's scratch may start on any cache line.
    BARRIER_ALIGNMENT = 128


cdef int longer_first(const void *a, const void *b) noexcept nogil:
    cdef const Sequence *left = <const Sequence *>a
    cdef const Sequence *right = <const Sequence *>b
    if left.length != right.length:
        return -1 if left.length > right.length else 1
    return -1 if left.index < right.index else 1


cdef inline void count_steps(Group *group) noexcept nogil:
    cdef Py_ssize_t index, live = 0, rows = 0
    for index in range(group.size):
        live += group.sequences[index].length > 0
        rows += group.sequences[index].length
    group.live, group.rows = live, rows


cdef int check_countable(const Graph *graph, Py_ssize_t batch, Py_ssize_t steps) except -1:
    """Broadcast input can have any size, and no count of bytes may overflow."""
    cdef double row_bytes = 0
    cdef int index
    for index in range(graph.field_count):
        row_bytes += graph.fields[index].stride * graph.pixels
    if batch * (steps + 1.0) * row_bytes > 2.0 ** 60:
        raise MemoryError(f"{batch} sequences of {steps} steps are more than memory can address")
    return 0


cdef int use_weights(Job *job, Program program, weights) except -1:
    """One for each direction. The caller keeps them alive."""
    cdef PackedWeights packed
    cdef int way
    for way in range(job.direction_count):
        packed = weights[way]
        if packed is None or packed.backend is not (<PackedWeights>weights[0]).backend or not (
            packed.program is program
            or packed.program.graph.kernels == job.graph.kernels
            and packed.program.parameters == program.parameters
        ):
            raise ValueError("the weights were packed for another program")
        job.directions[way].weights = packed.forward
        job.directions[way].transposed = packed.transposed
        job.directions[way].rounded = packed.rounded
        job.multiply, job.by_strips = packed.backend.multiply, packed.backend.by_strips
    job.has_dot = has_dot(job.graph.kernels)
    return 0


cdef Py_ssize_t scratch_bytes(Job *job) noexcept:
    return BARRIER_ALIGNMENT + job.plan.threads * sizeof(lf_barrier) + lay_out_scratch(job)


cdef void run_loop(Job *job, char *scratch, lf_watch *watch, bint starts_team) noexcept nogil:
    scratch += -<Py_ssize_t>scratch & (BARRIER_ALIGNMENT - 1)
    job.barriers, job.watch = <lf_barrier *>scratch, watch
    job.scratch = scratch + job.plan.threads * sizeof(lf_barrier)
    if starts_team:
        run_job(job)
    else:
        run_alone(job)


cdef void add_up_lanes(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Reduction *reduction = <Reduction *>argument
    cdef const Job *job = reduction.job
    cdef lf_matrix gradient
    cdef Py_ssize_t vectors, vector
    cdef int index, part
    for index in range(job.graph.parameter_count):
        gradient = reduction.gradients[index]
        vectors = (gradient.units - 1) // job.graph.kernels.lanes + 1
        for vector in range(vectors * first // SHARES, vectors * last // SHARES):
            for part in range(job.plan.parts):
                if job.groups[job.part_starts[part]].rows:
                    job.graph.kernels.unpack(
                        gradient,
                        gradient_totals(job, reduction.direction * job.plan.parts + part, index),
                        vector, vector + 1, part > 0,
                    )


cdef inline double reduction_cycles(const Job *job) noexcept nogil:
    return 6 * (job.graph.input_weights + job.graph.step_weights) * job.plan.parts


cdef int reduction_threads(const Job *job) noexcept:
    return threads_for(SHARES, reduction_cycles(job))


cdef dict start_reduction(Reduction *reduction, Pass forward, PackedWeights packed):
    """A direction's gradients by name, which `reduce_lanes` fills in."""
    cdef cnp.ndarray array
    cdef dict gradients = {}
    cdef int index
    for name, array in packed.arrays.items():
        gradients[name] = (
            cnp.PyArray_EMPTY(array.ndim, array.shape, cnp.PyArray_TYPE(array), False)
            if forward.rows
            else cnp.PyArray_ZEROS(array.ndim, array.shape, cnp.PyArray_TYPE(array), False)
        )
    for index in range(forward.job.graph.parameter_count):
        reduction.gradients[index] = matrix_of(forward.program, index, gradients)
    return gradients


cdef void reduce_lanes(Reduction *reduction, bint starts_team) noexcept nogil:
    """After a backward job, whose scratch holds each lane's totals."""
    if starts_team:
        run_ranges(add_up_lanes, reduction, SHARES, reduction_cycles(reduction.job))
    else:
        add_up_lanes(reduction, 0, SHARES)


@cython.final
cdef class Pass:
    """`reverse` has an entry for each direction. A plan's job points it at memory, and runs it."""

    def __cinit__(self, Program program not None, tuple reverse not None):
        if not 1 <= len(reverse) <= (2 if program.graph.pixels == 1 else 1):
            raise ValueError("a pass has one or two directions, and over frames only one")
        self.program = program
        self.job.graph, self.job.direction_count = &program.graph, len(reverse)
        for way in range(self.job.direction_count):
            self.job.directions[way].reverse = reverse[way]

    cdef int plan(
        self, Py_ssize_t batch, Py_ssize_t steps, const Py_ssize_t *lengths, bint keep,
        bint is_alone,
    ) except -1:
        """With `keep`, running it leaves the tape that backward and `read` need."""
        cdef Job *job = &self.job
        cdef Py_ssize_t index, size, rows = 0
        cdef int threads = 1 if is_alone else thread_limit()
        cdef Py_ssize_t groups = threads + (batch // 32 if job.graph.pixels == 1 else batch)
        check_countable(job.graph, batch, steps)
        size = 2 * batch * sizeof(Sequence) + groups * sizeof(Group)
        size += (threads + 1) * sizeof(Py_ssize_t)
        if self.schedule is None or self.schedule.size < size:
            self.schedule = take_block(size)
        self.sequences = <Sequence *>self.schedule.data
        for index in range(batch):
            self.sequences[index] = Sequence(index, length_of(lengths, index, steps))
            rows += self.sequences[index].length
        self.batch, self.rows, job.steps = batch, rows, steps
        self.sort()
        cdef Work work = Work(
            job.direction_count, batch, self.sequences[0].length if batch else 0, self.rows, keep,
            job.by_strips,
        )
        job.plan = plan_work(job.graph, work, threads, forced_split())
        size = self.form_groups()
        if keep:
            size += job.part_starts[job.plan.parts] * job.graph.field_count * TAPE_SLACK
            self.tape = take_block(size * job.direction_count)
            for index in range(job.direction_count):
                job.directions[index].tape = self.tape.data + index * size
        return 0

    cdef void regroup(self) noexcept nogil:
        """After `sequences` has been given new lengths, none longer than was planned.

        The division among threads stays, as the scratch and the tape are made for it.
        """
        cdef Py_ssize_t index
        self.rows = 0
        for index in range(self.batch):
            self.rows += self.sequences[index].length
        self.sort()
        self.form_groups()

    cdef void sort(self) noexcept nogil:
        if self.batch > 1 and self.rows < self.batch * self.job.steps:
            qsort(self.sequences, self.batch, sizeof(Sequence), longer_first)

    cdef Py_ssize_t form_groups(self) noexcept nogil:
        """Deal the sequences to parts and groups, and return the size of a direction's tape."""
        cdef Job *job = &self.job
        cdef Py_ssize_t batch = self.batch, parts = job.plan.parts, tape_bytes = 0
        cdef Py_ssize_t part, size, turn, index, end, count, number
        cdef bint ragged = self.rows < batch * job.steps
        cdef Sequence *dealt = self.sequences + batch
        cdef Py_ssize_t *part_starts = <Py_ssize_t *>(dealt + batch)
        cdef Group *group = <Group *>(part_starts + parts + 1)
        cdef Py_ssize_t unused[MAX_FIELDS]
        job.groups, job.part_starts, part_starts[0] = group, part_starts, 0
        for part in range(parts):
            if ragged:
                size = 0
                for turn in range((batch + parts - 1) // parts):
                    # Back and forth, so that the parts get about as many steps.
                    index = turn * parts + (parts - 1 - part if turn & 1 else part)
                    if index < batch:
                        dealt[size] = self.sequences[index]
                        size += 1
            else:
                index = batch * part // parts
                size = batch * (part + 1) // parts - index
                memcpy(dealt, self.sequences + index, size * sizeof(Sequence))
            count = (size + job.plan.group_size - 1) // job.plan.group_size
            for number in range(count):
                index = size * number // count
                end = size * (number + 1) // count
                group[0] = Group(dealt + index, end - index, 0, 0, tape_bytes)
                count_steps(group)
                tape_bytes = lay_out_tape(job.graph, group, unused)
                group += 1
            dealt += size
            part_starts[part + 1] = part_starts[part] + count
        return tape_bytes

    def read(self, int direction, int index, Py_ssize_t gate, target):
        """Copy one gate of a kept field into the live steps of the (batch, time, units) target."""
        cdef Field *field = self.program.field(index)
        cdef const Graph *graph = self.job.graph
        if self.tape is None or not (
            field.kept and field.kind != PREVIOUS and 0 <= gate < field.gates
            and 0 <= direction < self.job.direction_count
        ):
            raise ValueError("the pass did not keep that field")
        read_tape(&self.job, direction, index, gate, view_of(
            target, graph.kernels.itemsize, self.batch, self.job.steps, field.units * graph.pixels
        ))
