"""The jobs that run a program in the time loop: along a call's own steps, or along fixed axes."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from kernels cimport lf_kernels, lf_rows, lf_sequences, lf_should_stop

from ._engine cimport (
    Pass, Reduction, reduce_lanes, reduction_threads, run_loop, scratch_bytes, start_reduction,
    use_weights,
)
from ._executor cimport Call, Job, Needs, lengths_in, row_in, steps_in, whole_lines
from ._loop cimport Direction, Job as Loop, Sequence
from ._program cimport MAX_STATES, Graph, Program
from ._seeds cimport mixed
from ._steps cimport (
    KernelJob, Operand, array_of, count_live, length_in, number_at, rows_at, set_number
)
from ._weights cimport PackedWeights, pays_to_round

cdef enum:
    X, MASK, FLAGS, FIRST_STATE

cdef enum:
    # Fewer rows would not win back the rounding of the weights.
    MIN_MIXED_ROWS = 64


cdef bint gains_from_mixed(Pass forward) noexcept:
    cdef const Graph *graph = forward.job.graph
    return (
        graph.kernels.round_columns != NULL and graph.taps == 1 and not graph.words_stride
        and forward.rows * graph.pixels >= MIN_MIXED_ROWS
    )


@cython.final
cdef class LoopJob(KernelJob):
    """A program along the call's steps. The tape is its `Pass`, and a gradient a dict of arrays.

    The inputs are x, a mask whose live steps have been moved to the front of x, the two directions'
    flags of include/cells/masks.h, and each direction's states. The outputs are y and the states.
    """

    cdef Program program
    cdef tuple reverse
    cdef double dropout_rate
    cdef uint64_t salt
    # Inference plans this one anew for each call.
    cdef Pass reused
    # What runs: a pass and its job, or in backward a copy of that job.
    cdef void *current
    cdef Loop *loop
    cdef Loop reversed_loop
    cdef Reduction reductions[2]
    # Whether each step counts as a sequence of its own.
    cdef bint is_flat
    # Whether the groups are those of a mask, and no longer those of the call's lengths.
    cdef bint is_regrouped
    # In front of the loop's scratch: the mask of recurrent dropout, or a second direction's dx.
    cdef Py_ssize_t extra_bytes

    def __cinit__(self, target, rows, operands, keys, settings):
        self.program, self.reverse, self.dropout_rate, self.salt = settings
        self.reused = Pass(self.program, self.reverse)

    cdef bint lies_evenly(self, const Call *call, Operand operand) noexcept:
        """Whether one stride leads through all its rows."""
        cdef Py_ssize_t steps = steps_in(call, self.rows)
        if operand.slot < 0 or call.batch == 1 or steps == 1:
            return True
        cdef lf_sequences array = call.slots[operand.slot]
        if call.time_major:
            return array.time_stride == call.batch * array.sequence_stride
        return array.sequence_stride == steps * array.time_stride

    cdef inline lf_sequences steps_of(self, const Call *call, Operand operand) noexcept nogil:
        cdef lf_sequences array = array_of(call, operand)
        if self.is_flat and (call.batch == 1 or not call.time_major):
            array.sequence_stride = array.time_stride
        return array

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        weights = objects[self.weights_key]
        if self.backward:
            return self.prepare_backward(call, objects[self.tape_key], weights)
        cdef const Graph *graph = &self.program.graph
        cdef const Py_ssize_t *lengths = lengths_in(call, self.rows)
        cdef Py_ssize_t batch = call.batch, steps = steps_in(call, self.rows)
        cdef Pass forward = self.reused
        if self.tape_key is not None:
            forward = objects[self.tape_key] = Pass(self.program, self.reverse)
        # Then threads can share even one long sequence.
        self.is_flat = (
            graph.state_count == 0 and lengths == NULL and steps > 1
            and self.lies_evenly(call, self.inputs[<int>X])
            and self.lies_evenly(call, self.outputs[0])
        )
        if self.is_flat:
            batch, steps = batch * steps, 1
        self.current, self.loop, self.is_regrouped = <void *>forward, &forward.job, False
        use_weights(self.loop, self.program, weights)
        forward.plan(batch, steps, lengths, self.tape_key is not None, call.is_alone)
        self.loop.is_mixed = call.is_mixed and gains_from_mixed(forward)
        if self.loop.is_mixed:
            for packed in weights:
                (<PackedWeights>packed).prepare_mixed()
            # Overlapping steps is for floats. Words are as little to read.
            if graph.can_overlap and pays_to_round(
                graph.phases[0].products[0].depth,
                graph.fields[graph.phases[0].products[0].target].columns,
            ):
                self.loop.plan.overlaps = False
        if graph.dropout_mask:
            self.extra_bytes = whole_lines(batch * self.outputs[0].width * self.kernels.itemsize)
        return Needs(
            self.loop.plan.cycles, self.loop.plan.threads,
            self.extra_bytes + scratch_bytes(self.loop),
        )

    cdef Needs prepare_backward(self, const Call *call, Pass forward, weights) except *:
        cdef Py_ssize_t steps = steps_in(call, self.rows)
        cdef Operand dx = self.d_inputs[<int>X]
        cdef Loop *loop = &self.reversed_loop
        cdef int way, threads = forward.job.plan.threads
        if forward.job.graph.words_stride or (dx.slot >= 0 and self.program.tokens):
            raise ValueError("integer products and token ids have no gradient")
        self.is_flat = forward.job.steps != steps
        if self.is_flat and not (
            self.lies_evenly(call, dx) and self.lies_evenly(call, self.d_outputs[0])
        ):
            raise ValueError("gradients must lie in memory as the outputs did")
        loop[0] = forward.job
        loop.backward, loop.weight_gradients = True, self.gradient_key is not None
        self.current, self.loop = <void *>forward, loop
        cdef list gradients = []
        for way in range(loop.direction_count):
            (<PackedWeights?>weights[way]).prepare_backward(dx.slot >= 0, loop.is_mixed)
            if loop.weight_gradients:
                self.reductions[way].job, self.reductions[way].direction = loop, way
                gradients.append(start_reduction(&self.reductions[way], forward, weights[way]))
        if loop.weight_gradients:
            (<dict>call.objects)[self.gradient_key] = gradients
            threads = max(threads, reduction_threads(loop))
        if dx.slot >= 0 and loop.direction_count == 2:
            self.extra_bytes = whole_lines(call.batch * steps * dx.width * self.kernels.itemsize)
        return Needs(loop.plan.cycles, threads, self.extra_bytes + scratch_bytes(loop))

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        cdef Loop *loop = self.loop
        cdef int way
        if self.backward:
            self.point_at(call, self.d_inputs, self.d_outputs)
            self.start_states(call, &self.d_inputs[<int>FIRST_STATE], &self.d_outputs[1])
        else:
            self.point_at(call, self.inputs, self.outputs)
            self.start_states(call, &self.outputs[1], &self.inputs[<int>FIRST_STATE])
            if self.inputs[<int>MASK].slot >= 0:
                self.take_mask(call)
            if loop.graph.dropout_mask:
                self.draw_dropout(call)
        run_loop(loop, call.scratch + self.extra_bytes, call.watch, needs.threads > 1)
        if not self.backward or lf_should_stop(call.watch, 0):
            return
        if self.extra_bytes:
            self.add_second_gradient(call)
        if loop.weight_gradients and (<Pass>self.current).rows:
            for way in range(loop.direction_count):
                reduce_lanes(&self.reductions[way], needs.threads > 1)

    cdef inline void point_at(
        self, const Call *call, const Operand *inputs, const Operand *outputs
    ) noexcept nogil:
        cdef Loop *loop = self.loop
        cdef Py_ssize_t itemsize = self.kernels.itemsize, size = inputs[<int>X].width * itemsize
        cdef Direction *direction
        cdef int way
        for way in range(loop.direction_count):
            direction = &loop.directions[way]
            direction.inputs = self.steps_of(call, inputs[<int>X])
            direction.outputs = self.steps_of(call, outputs[0])
            if way and direction.outputs.data:
                direction.outputs.data += outputs[0].width // 2 * itemsize
            if way and self.backward and direction.inputs.data:
                # The two directions may run at once, so each has an array to itself.
                direction.inputs = lf_sequences(call.scratch, loop.steps * size, size)
            if loop.graph.resets and not self.backward:
                direction.resets = array_of(call, inputs[<int>FLAGS])
                direction.resets.data += direction.reverse * itemsize
            if loop.graph.noise_count:
                # The two seeds before these are those of recurrent dropout.
                direction.seed = mixed(call.key + self.salt + 2 + direction.reverse)
                direction.first_step = call.first_step

    cdef inline void start_states(
        self, const Call *call, const Operand *working, const Operand *given
    ) noexcept nogil:
        """The loop updates a state in place."""
        cdef int way, state, index = 0
        cdef Py_ssize_t row, size
        cdef lf_sequences to, source
        for way in range(self.loop.direction_count):
            for state in range(self.loop.graph.state_count):
                to, source = array_of(call, working[index]), array_of(call, given[index])
                size = working[index].width * self.kernels.itemsize
                for row in range(call.batch):
                    if source.data:
                        memcpy(
                            to.data + row * to.sequence_stride,
                            source.data + row * source.sequence_stride, size,
                        )
                    else:
                        memset(to.data + row * to.sequence_stride, 0, size)
                self.loop.directions[way].states[state] = to
                index += 1

    cdef inline Py_ssize_t live_in(self, const Call *call, Py_ssize_t sequence) noexcept nogil:
        return count_live(
            self.kernels, rows_at(call, self.inputs[<int>MASK], sequence, 0),
            length_in(call, self.rows, sequence),
        )

    cdef void take_mask(self, const Call *call) noexcept nogil:
        cdef Sequence *sequences = (<Pass>self.current).sequences
        cdef Py_ssize_t index, rows = 0, unmasked = 0
        for index in range(call.batch):
            rows += self.live_in(call, index)
            unmasked += length_in(call, self.rows, index)
        if rows < unmasked or self.is_regrouped:
            for index in range(call.batch):
                sequences[index] = Sequence(index, self.live_in(call, index))
            (<Pass>self.current).regroup()
        self.is_regrouped = rows < unmasked

    cdef void draw_dropout(self, const Call *call) noexcept nogil:
        """A direction's mask is the same whether it runs alone or beside the other."""
        cdef const lf_kernels *kernels = self.kernels
        cdef Py_ssize_t index, rows, width = self.outputs[1].width, size = width * kernels.itemsize
        cdef Direction *direction
        cdef char *row = call.scratch
        cdef uint64_t seed
        cdef int way
        for index in range(width if call.batch else 0):
            set_number(kernels, row + index * kernels.itemsize, 1)
        rows = self.loop.direction_count * call.batch
        kernels.copy(lf_rows(row, size), lf_rows(row, 0), rows, width, False)
        for way in range(self.loop.direction_count):
            direction = &self.loop.directions[way]
            direction.dropout_mask = lf_sequences(row, size, 0)
            seed = mixed(call.key + self.salt + direction.reverse)
            for index in range(call.batch):
                kernels.dropout(row, row, width, mixed(seed + index), self.dropout_rate)
                row += size

    cdef void add_second_gradient(self, const Call *call) noexcept nogil:
        cdef lf_sequences second = self.loop.directions[1].inputs
        cdef Py_ssize_t index
        for index in range(call.batch):
            self.kernels.copy(
                rows_at(call, self.d_inputs[<int>X], index, 0),
                lf_rows(second.data + index * second.sequence_stride, second.time_stride),
                self.loop.steps, self.d_inputs[<int>X].width, True,
            )


# (batch, time, features) within a row of a slot, in bytes.
cdef struct Region:
    Py_ssize_t slot, offset, batch_stride, time_stride


cdef Region as_region(entries) except *:
    slot, offset, batch_stride, time_stride = entries
    return Region(slot, offset, batch_stride, time_stride)


@cython.final
cdef class RecurJob(Job):
    """A cell along one of a value's fixed axes, with the batch along another.

    `x`, `y` and `lengths`, which may be None, are regions as above. Each of `states` is the slot of
    a dense (directions, batch, units), which is updated in place.
    """

    cdef tuple arguments
    cdef Pass loop
    cdef Py_ssize_t batch, steps
    cdef Region x, y, lengths
    cdef Py_ssize_t states[MAX_STATES]

    def __cinit__(self, program, weights, reverse, batch, steps, x, y, states, lengths):
        self.arguments = program, weights, reverse, batch, steps, x, y, states, lengths
        self.loop, self.batch, self.steps = Pass(program, reverse), batch, steps
        self.x, self.y = as_region(x), as_region(y)
        self.lengths = as_region(lengths or (-1, 0, 0, 0))
        for index in range(self.loop.job.graph.state_count):
            self.states[index] = states[index]

    cdef Job for_workspace(self):
        return RecurJob(*self.arguments)

    @property
    def may_fail(self):
        return self.lengths.slot >= 0

    def error(self, double number):
        return ValueError(f"a sequence's length must be from 0 to {self.steps}, got {number:.0f}")

    cdef inline bint takes_streams_together(self) noexcept nogil:
        """Then the streams of a call stand in for the batch."""
        return self.batch == 1

    cdef Needs prepare(self, const Call *call) except *:
        cdef Pass loop = self.loop
        cdef Py_ssize_t passes = 1 if self.takes_streams_together() else call.batch
        use_weights(&loop.job, loop.program, self.arguments[1])
        loop.plan(self.batch * call.batch // passes, self.steps, NULL, False, call.is_alone)
        return Needs(passes * loop.job.plan.cycles, loop.job.plan.threads, scratch_bytes(&loop.job))

    cdef inline lf_sequences locate(
        self, const Call *call, Region region, Py_ssize_t stream
    ) noexcept nogil:
        if self.takes_streams_together():
            region.batch_stride = call.slots[region.slot].sequence_stride
        return lf_sequences(
            row_in(call, region.slot, stream, 0) + region.offset, region.batch_stride,
            region.time_stride,
        )

    cdef bint take_lengths(self, Call *call, Py_ssize_t stream) noexcept nogil:
        cdef const lf_kernels *kernels = self.loop.job.graph.kernels
        cdef lf_sequences lengths = self.locate(call, self.lengths, stream)
        cdef Py_ssize_t index
        cdef double length
        for index in range(self.loop.batch):
            length = number_at(kernels, lengths.data + index * lengths.sequence_stride)
            if not 0 <= length <= self.steps:
                call.failed_job, call.failed_number = <void *>self, length
                return False
            self.loop.sequences[index] = Sequence(index, <Py_ssize_t>length)
        self.loop.regroup()
        return True

    cdef void point_at(self, const Call *call, Py_ssize_t stream) noexcept nogil:
        cdef const Graph *graph = self.loop.job.graph
        cdef Direction *direction
        cdef Py_ssize_t way, state, size
        for way in range(self.loop.job.direction_count):
            direction = &self.loop.job.directions[way]
            direction.inputs = self.locate(call, self.x, stream)
            direction.outputs = self.locate(call, self.y, stream)
            size = graph.fields[graph.output].units * graph.kernels.itemsize
            direction.outputs.data += way * size
            for state in range(graph.state_count):
                size = graph.fields[graph.states[state]].units * graph.kernels.itemsize
                direction.states[state] = self.locate(
                    call, Region(self.states[state], way * self.batch * size, size, 0), stream
                )

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        cdef Py_ssize_t stream
        for stream in range(1 if self.takes_streams_together() else call.batch):
            if self.lengths.slot >= 0 and not self.take_lengths(call, stream):
                return
            self.point_at(call, stream)
            run_loop(&self.loop.job, call.scratch, call.watch, needs.threads > 1)
