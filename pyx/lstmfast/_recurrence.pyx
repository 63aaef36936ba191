"""The job that runs a cell in the time loop."""

cimport cython

from kernels cimport lf_sequences

from ._engine cimport Pass
from ._executor cimport Call, Job, Needs, row_in
from ._loop cimport Direction, Sequence, lay_out_scratch, run_alone, run_job
from ._program cimport MAX_STATES, Graph
from ._runtime cimport lf_barrier


# (batch, time, features) within a row of a slot, in bytes.
cdef struct Operand:
    Py_ssize_t slot, offset, batch_stride, time_stride


cdef Operand as_operand(entries) except *:
    slot, offset, batch_stride, time_stride = entries
    return Operand(slot, offset, batch_stride, time_stride)


@cython.final
cdef class RecurJob(Job):
    """A cell along one of a value's fixed axes, with the batch along another.

    `x`, `y` and `lengths`, which may be None, are operands as above. Each of `states` is the slot of
    a dense (directions, batch, units), which is updated in place.
    """

    cdef tuple arguments
    cdef Pass loop
    cdef Py_ssize_t batch, steps
    cdef Operand x, y, lengths
    cdef Py_ssize_t states[MAX_STATES]

    def __cinit__(self, program, weights, reverse, batch, steps, x, y, states, lengths):
        self.arguments = program, weights, reverse, batch, steps, x, y, states, lengths
        self.loop, self.batch, self.steps = Pass(program, tuple(weights), reverse), batch, steps
        self.x, self.y = as_operand(x), as_operand(y)
        self.lengths = as_operand(lengths or (-1, 0, 0, 0))
        for index in range(self.loop.job.graph.state_count):
            self.states[index] = states[index]

    cdef Job for_workspace(self):
        return RecurJob(*self.arguments)

    def error(self, double number):
        return ValueError(f"a sequence's length must be from 0 to {self.steps}, got {number:.0f}")

    cdef inline bint takes_streams_together(self) noexcept nogil:
        """Then the streams of a call stand in for the batch."""
        return self.batch == 1

    cdef Needs prepare(self, const Call *call) except *:
        cdef Pass loop = self.loop
        cdef Py_ssize_t passes = 1 if self.takes_streams_together() else call.batch
        loop.batch, loop.job.steps = self.batch * call.batch // passes, self.steps
        loop.plan(None, False)
        return Needs(
            passes * loop.job.plan.cycles, loop.job.plan.threads,
            loop.job.plan.threads * sizeof(lf_barrier) + lay_out_scratch(&loop.job),
        )

    cdef inline lf_sequences locate(
        self, const Call *call, Operand operand, Py_ssize_t stream
    ) noexcept nogil:
        if self.takes_streams_together():
            operand.batch_stride = call.slots[operand.slot].sequence_stride
        return lf_sequences(
            row_in(call, operand.slot, stream, 0) + operand.offset, operand.batch_stride,
            operand.time_stride,
        )

    cdef bint take_lengths(self, Call *call, Py_ssize_t stream) noexcept nogil:
        """The division among threads stays that of full sequences, as the scratch is made for it."""
        cdef Sequence *sequences = <Sequence *>self.loop.schedule.data
        cdef lf_sequences lengths = self.locate(call, self.lengths, stream)
        cdef Py_ssize_t index
        cdef double length
        self.loop.rows = 0
        for index in range(self.loop.batch):
            if self.loop.job.graph.kernels.itemsize == 4:
                length = (<float *>(lengths.data + index * lengths.sequence_stride))[0]
            else:
                length = (<double *>(lengths.data + index * lengths.sequence_stride))[0]
            if not 0 <= length <= self.steps:
                call.failed_job, call.failed_number = <void *>self, length
                return False
            sequences[index] = Sequence(index, <Py_ssize_t>length)
            self.loop.rows += sequences[index].length
        self.loop.sort(sequences)
        self.loop.form_groups(sequences)
        return True

    cdef void point_at(self, const Call *call, Py_ssize_t stream) noexcept nogil:
        cdef const Graph *graph = self.loop.job.graph
        cdef Direction *direction
        cdef Py_ssize_t way, state, size
        for way in range(self.loop.job.direction_count):
            direction = &self.loop.job.directions[way]
            direction.inputs = self.locate(call, self.x, stream)
            direction.outputs = self.locate(call, self.y, stream)
            direction.outputs.data += way * graph.fields[graph.output].units * graph.kernels.itemsize
            for state in range(graph.state_count):
                size = graph.fields[graph.states[state]].units * graph.kernels.itemsize
                direction.states[state] = self.locate(
                    call, Operand(self.states[state], way * self.batch * size, size, 0), stream
                )

    cdef void run(self, Call *call, const Needs *needs) noexcept nogil:
        cdef Py_ssize_t stream
        self.loop.job.barriers = <lf_barrier *>call.scratch
        self.loop.job.scratch = call.scratch + needs.threads * sizeof(lf_barrier)
        for stream in range(1 if self.takes_streams_together() else call.batch):
            if self.lengths.slot >= 0 and not self.take_lengths(call, stream):
                return
            self.point_at(call, stream)
            if needs.threads > 1:
                run_job(&self.loop.job)
            else:
                run_alone(&self.loop.job)
