"""One pass of a program over a batch: from arrays to the time loop's job, and back.

Sequences are (batch, time, features) with any strides on the first two axes. A state is
(directions, batch, units), and is updated in place. A frame is flattened into the last axis.
"""

cimport numpy as cnp
from libc.stdlib cimport qsort

from kernels cimport lf_matrix, lf_sequences

from ._loop cimport (
    Direction, Group, Job, Sequence, gradient_totals, lay_out_scratch, lay_out_tape, read_tape,
    run_job
)
from ._memory cimport Block, take_block
from ._planner cimport Work, plan_work
from ._program cimport MAX_FIELDS, MAX_PARAMETERS, PREVIOUS, Field, Graph, Program
from ._runtime cimport (
    CYCLES_WORTH_INTERRUPTING, Interruption, forced_split, has_dot, lf_barrier, run_ranges,
    thread_limit,
)
from ._views cimport length_of, view_of
from ._weights cimport Backend, PackedWeights, matrix_of

import numpy as np

cnp.import_array()


cdef int longer_first(const void *a, const void *b) noexcept nogil:
    cdef const Sequence *left = <const Sequence *>a
    cdef const Sequence *right = <const Sequence *>b
    if left.length != right.length:
        return -1 if left.length > right.length else 1
    return -1 if left.index < right.index else 1


cdef int check_countable(const Graph *graph, Py_ssize_t batch, Py_ssize_t steps) except -1:
    """Broadcast input can have any size, and no count of bytes may overflow."""
    cdef double row_bytes = 0
    cdef int index
    for index in range(graph.field_count):
        row_bytes += graph.fields[index].stride * graph.pixels
    if batch * (steps + 1.0) * row_bytes > 2.0 ** 60:
        raise MemoryError(f"{batch} sequences of {steps} steps are more than memory can address")
    return 0


cdef Block take_scratch(Job *job):
    cdef Py_ssize_t barrier_bytes = job.plan.threads * sizeof(lf_barrier)
    cdef Block scratch = take_block(barrier_bytes + lay_out_scratch(job))
    job.barriers, job.scratch = <lf_barrier *>scratch.data, scratch.data + barrier_bytes
    job.watch = NULL
    return scratch


cdef Block execute(Job *job, Backend backend):
    """Returns the scratch, which holds a backward job's totals."""
    cdef Block scratch = take_scratch(job)
    cdef Interruption interruption = None
    if job.plan.cycles > CYCLES_WORTH_INTERRUPTING:
        interruption = Interruption()
        job.watch = interruption.watch(job.plan.cycles, job.plan.cycles)
    backend.enter()
    if job.plan.cycles < CYCLES_WORTH_RELEASING:
        run_job(job)
    else:
        with nogil:
            run_job(job)
    backend.leave()
    if job.watch:
        job.watch = NULL
        interruption.check()
    return scratch


cdef struct Reduction:
    const Job *job
    int direction
    lf_matrix gradients[MAX_PARAMETERS]


cdef enum:
    # Threads divide every parameter alike, in this many parts.
    SHARES = 64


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


cdef class Pass:
    """Planned when it is made. With `keep`, `run` leaves what `backward` and `read` need.

    `weights` and `reverse` have an entry per direction, and `y`, which may be None, has the
    directions side by side. `resets` is (directions, batch, time, 1), and `dropout_mask` is shaped
    like a state. Without `x`, whoever holds the pass points it at memory and plans it.
    """

    def __cinit__(
        self, Program program not None, tuple weights not None, tuple reverse not None,
        cnp.ndarray x=None, y=None, tuple states=None, const Py_ssize_t[::1] lengths=None,
        resets=None, dropout_mask=None, bint keep=False,
    ):
        cdef Graph *graph = &program.graph
        cdef Job *job = &self.job
        cdef Direction *direction
        cdef PackedWeights packed
        self.program, self.weights = program, weights
        job.graph, job.direction_count = graph, len(weights)
        if not 1 <= len(weights) == len(reverse) <= 2:
            raise ValueError("a pass has one or two directions")
        if graph.pixels > 1 and len(weights) > 1:
            raise ValueError("a pass over frames has one direction")
        for number in range(job.direction_count):
            packed, direction = weights[number], &job.directions[number]
            self.backend = self.backend or packed and packed.backend
            if packed is None or packed.backend is not self.backend or not (
                packed.program is program
                or packed.program.graph.kernels == graph.kernels
                and packed.program.parameters == program.parameters
            ):
                raise ValueError("the weights were packed for another program")
            direction.reverse, direction.weights = reverse[number], packed.forward
            direction.transposed = packed.transposed
        job.multiply, job.by_strips = packed.backend.multiply, packed.backend.by_strips
        job.has_dot = has_dot(graph.kernels)
        if x is None:
            return
        if x.ndim != 3:
            raise ValueError("a pass takes (batch, time, features)")
        self.batch, job.steps = x.shape[0], x.shape[1]
        if lengths is not None and lengths.shape[0] != self.batch:
            raise ValueError("a pass needs one length for each sequence")
        for number in range(job.direction_count):
            direction = &job.directions[number]
            direction.inputs = job.directions[0].inputs if number else self.view(x, graph.input, 1)
            if graph.resets:
                direction.resets = self.view(resets[number], graph.resets, 1)
            if graph.dropout_mask:
                direction.dropout_mask = self.state_view(dropout_mask, graph.dropout_mask, number)
        check_countable(graph, self.batch, job.steps)
        self.bind(job, y, states)
        self.plan(lengths, keep)
        self.arrays = x, y, states, resets, dropout_mask

    def run(self):
        if self.arrays is None:
            raise ValueError("a pass runs once")
        arrays, self.arrays = self.arrays, None
        execute(&self.job, self.backend)
        del arrays
        return self

    cdef lf_sequences view(self, array, int field, int copies) except *:
        cdef Graph *graph = &self.program.graph
        return view_of(
            array, graph.kernels.itemsize, self.batch, self.job.steps,
            copies * graph.fields[field].units * (1 if field == graph.resets else graph.pixels),
        )

    cdef lf_sequences state_view(self, array, int field, int direction) except *:
        cdef Graph *graph = &self.program.graph
        cdef lf_sequences view = view_of(
            array, graph.kernels.itemsize, self.job.direction_count, self.batch,
            graph.fields[field].units * graph.pixels,
        )
        return lf_sequences(view.data + direction * view.sequence_stride, view.time_stride, 0)

    cdef int bind(self, Job *job, outputs, states) except -1:
        cdef const Graph *graph = job.graph
        cdef lf_sequences view = lf_sequences(NULL, 0, 0)
        cdef int number, state
        if outputs is not None:
            view = self.view(outputs, graph.output, job.direction_count)
        for number in range(job.direction_count):
            job.directions[number].outputs = view
            if view.data:
                view.data += graph.fields[graph.output].units * graph.kernels.itemsize
            for state in range(graph.state_count):
                job.directions[number].states[state] = self.state_view(
                    states[state], graph.states[state], number
                )
        return 0

    cdef int plan(self, const Py_ssize_t[::1] lengths, bint keep) except -1:
        cdef Job *job = &self.job
        cdef Py_ssize_t batch = self.batch, index, tape_bytes
        cdef int threads = thread_limit()
        cdef Py_ssize_t groups = threads + (batch // 32 if job.graph.pixels == 1 else batch)
        self.rows = 0
        self.schedule = take_block(
            2 * batch * sizeof(Sequence) + groups * sizeof(Group)
            + (threads + 1) * sizeof(Py_ssize_t)
        )
        cdef Sequence *by_length = <Sequence *>self.schedule.data
        for index in range(batch):
            by_length[index] = Sequence(index, length_of(lengths, index, job.steps))
            self.rows += by_length[index].length
        self.sort(by_length)
        cdef Work work = Work(
            job.direction_count, batch, by_length[0].length if batch else 0, self.rows, keep,
            job.by_strips,
        )
        job.plan = plan_work(job.graph, work, threads, forced_split())
        tape_bytes = self.form_groups(by_length)
        if keep:
            self.tape = take_block(tape_bytes * job.direction_count)
            for index in range(job.direction_count):
                job.directions[index].tape = self.tape.data + index * tape_bytes
        return 0

    cdef void sort(self, Sequence *sequences) noexcept nogil:
        if self.rows < self.batch * self.job.steps:
            qsort(sequences, self.batch, sizeof(Sequence), longer_first)

    cdef Py_ssize_t form_groups(self, Sequence *by_length) noexcept nogil:
        """Deal the sequences to parts and groups, and return the size of a direction's tape."""
        cdef Job *job = &self.job
        cdef Py_ssize_t batch = self.batch, parts = job.plan.parts, tape_bytes = 0
        cdef Py_ssize_t part, size, turn, index, end, count, number
        cdef bint ragged = self.rows < batch * job.steps
        cdef Sequence *dealt = by_length + batch
        cdef Py_ssize_t *part_starts = <Py_ssize_t *>(dealt + batch)
        cdef Group *group = <Group *>(part_starts + parts + 1)
        cdef Py_ssize_t unused[MAX_FIELDS]
        job.groups, job.part_starts, part_starts[0] = group, part_starts, 0
        for part in range(parts):
            size = 0
            for turn in range((batch + parts - 1) // parts):
                if ragged:
                    # Back and forth, so that the parts get about as many steps.
                    index = turn * parts + (parts - 1 - part if turn & 1 else part)
                else:
                    index = batch * part // parts + turn
                if index < (batch if ragged else batch * (part + 1) // parts):
                    dealt[size] = by_length[index]
                    size += 1
            count = (size + job.plan.group_size - 1) // job.plan.group_size
            for number in range(count):
                index = size * number // count
                end = size * (number + 1) // count
                group[0] = Group(dealt + index, end - index, 0, 0, tape_bytes)
                for index in range(group.size):
                    group.live += group.sequences[index].length > 0
                    group.rows += group.sequences[index].length
                tape_bytes = lay_out_tape(job.graph, group, unused)
                group += 1
            dealt += size
            part_starts[part + 1] = part_starts[part] + count
        return tape_bytes

    def backward(self, dy, dstates, dx, bint weight_gradients):
        """Turn the final states' gradients into the initial ones', and fill `dx` unless it is None.

        `dy` may be None in a cell with a state. Returns each direction's gradients by name.
        """
        cdef Job job = self.job
        cdef PackedWeights packed
        cdef int number
        if self.tape is None or self.arrays or dy is None and job.graph.state_count == 0:
            raise ValueError("backward needs a kept pass and a gradient")
        if job.graph.words_stride:
            raise ValueError("integer products have no gradient")
        if dx is not None and self.program.tokens:
            raise ValueError("token ids have no gradient")
        job.backward, job.weight_gradients = True, weight_gradients
        self.bind(&job, dy, dstates)
        # The two directions may run at once, so each has an array to itself.
        targets = [dx, np.empty_like(dx) if dx is not None and job.direction_count == 2 else None]
        for number in range(job.direction_count):
            packed = self.weights[number]
            packed.prepare_backward(dx is not None)
            job.directions[number].inputs = (
                lf_sequences(NULL, 0, 0) if dx is None
                else self.view(targets[number], job.graph.input, 1)
            )
        cdef Block scratch = execute(&job, self.backend)
        if targets[1] is not None:
            with np.errstate(all="ignore"):
                np.add(dx, targets[1], out=dx)
        gradients = [
            self.collect(&job, number) if weight_gradients else {}
            for number in range(job.direction_count)
        ]
        del scratch
        return gradients

    cdef dict collect(self, const Job *job, int direction):
        cdef PackedWeights packed = self.weights[direction]
        cdef Reduction reduction
        cdef int index
        allocate = np.empty if self.rows else np.zeros
        gradients = {
            name: allocate(array.shape, array.dtype) for name, array in packed.arrays.items()
        }
        reduction.job, reduction.direction = job, direction
        for index in range(job.graph.parameter_count):
            reduction.gradients[index] = matrix_of(self.program, index, gradients)
        cdef double cycles = 6 * (job.graph.input_weights + job.graph.step_weights) * job.plan.parts
        if self.rows:
            with nogil:
                run_ranges(add_up_lanes, &reduction, SHARES, cycles)
        return gradients

    def read(self, int direction, int index, Py_ssize_t gate, target):
        """Copy one gate of a kept field into the live steps of `target`."""
        cdef Field *field = self.program.field(index)
        if self.tape is None or not (
            field.kept and field.kind != PREVIOUS and 0 <= gate < field.gates
            and 0 <= direction < self.job.direction_count
        ):
            raise ValueError("the pass did not keep that field")
        read_tape(&self.job, direction, index, gate, self.view(target, index, 1))
