"""Runs the attention kernels over a batch, each sequence on one thread.

A sequence's targets are the rows from `starts[sequence]` on, `counts[sequence]` of them, of every
(rows, width) matrix: the steps of a known output, or the hypotheses of one step of a search.
"""

from kernels cimport lf_attention, lf_kernels, lf_rows, lf_sequences, lf_should_stop, lf_watch

from ._runtime cimport Interruption, kernels_for, run_watched_ranges
from ._views cimport length_of, view_of

import numpy as np

cdef enum:
    # A call can be stopped after each block of this many targets.
    TARGET_BLOCK = 96


# The arrays of lf_attention for a whole batch, or their gradients.
cdef struct Arrays:
    lf_sequences queries, keys, values, weights, outputs, score

cdef struct Job:
    const lf_kernels *kernels
    Py_ssize_t batch, steps, key_width, value_width
    # For each sequence: its first row, its rows, and its sources.
    const Py_ssize_t *spans
    const unsigned char *visible
    Arrays arrays, gradients
    bint backward
    lf_watch *watch


cdef inline lf_rows rows_at(lf_sequences array, Py_ssize_t index, Py_ssize_t row) noexcept nogil:
    return lf_rows(
        array.data + index * array.sequence_stride + row * array.time_stride, array.time_stride
    )


cdef lf_attention part_of(
    const Job *job, const Arrays *arrays, Py_ssize_t index, Py_ssize_t first
) noexcept nogil:
    """A block of a sequence's targets, from its `first` on."""
    cdef const Py_ssize_t *span = job.spans + 3 * index
    cdef lf_attention part
    part.targets, part.sources = min(span[1] - first, <Py_ssize_t>TARGET_BLOCK), span[2]
    part.key_width, part.value_width = job.key_width, job.value_width
    part.keys, part.values = rows_at(arrays.keys, index, 0), rows_at(arrays.values, index, 0)
    part.queries = rows_at(arrays.queries, 0, span[0] + first)
    part.weights = rows_at(arrays.weights, 0, span[0] + first)
    part.outputs = rows_at(arrays.outputs, 0, span[0] + first)
    part.score, part.visible = rows_at(arrays.score, index, 0).data, NULL
    if job.visible:
        part.visible = &job.visible[index * job.steps]
    return part


cdef void attend_range(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef lf_attention own, gradients
    cdef Py_ssize_t index, target
    for index in range(first, last):
        target = 0
        own = part_of(job, &job.arrays, index, target)
        while own.targets > 0 and own.sources and not lf_should_stop(job.watch, 0):
            if job.backward:
                gradients = part_of(job, &job.gradients, index, target)
                job.kernels.attend_backward(&own, &gradients)
            else:
                job.kernels.attend(&own)
            target += own.targets
            own = part_of(job, &job.arrays, index, target)


cdef class Attention:
    """Over (batch, time, width) keys and values. An additive one has a (1, key width) `score`."""

    cdef Job job
    cdef object keys, values, score
    cdef const Py_ssize_t[::1] lengths
    cdef const unsigned char[:, ::1] visible

    def __cinit__(self, keys, values, score, lengths, visible):
        cdef Job *job = &self.job
        job.kernels = kernels_for(keys.itemsize)
        job.batch, job.steps, job.key_width = keys.shape
        job.value_width = values.shape[2]
        self.keys, self.values, self.score, self.lengths = keys, values, score, lengths
        self.view_sources(&job.arrays, keys, values)
        if lengths is not None and len(lengths) != job.batch:
            raise ValueError("expected one length for each sequence")
        if score is not None:
            job.arrays.score = view_of(score[None], job.kernels.itemsize, 1, 1, job.key_width)
            job.arrays.score.sequence_stride = 0
        self.visible = None if visible is None else visible.view(np.uint8)
        if visible is not None:
            if (self.visible.shape[0], self.visible.shape[1]) != (job.batch, job.steps):
                raise ValueError("expected one flag for each source step")
            job.visible = &self.visible[0, 0]

    cdef int view_sources(self, Arrays *arrays, keys, values) except -1:
        cdef Job *job = &self.job
        arrays.keys = view_of(keys, job.kernels.itemsize, job.batch, job.steps, job.key_width)
        arrays.values = view_of(values, job.kernels.itemsize, job.batch, job.steps, job.value_width)
        return 0

    cdef int view_targets(self, Arrays *arrays, Py_ssize_t rows, queries, weights, out) except -1:
        cdef Py_ssize_t itemsize = self.job.kernels.itemsize
        arrays.queries = view_of(queries[None], itemsize, 1, rows, self.job.key_width)
        arrays.weights = view_of(weights[None], itemsize, 1, rows, self.job.steps)
        arrays.outputs = view_of(out[None], itemsize, 1, rows, self.job.value_width)
        return 0

    cdef int execute(
        self, Job *job, Py_ssize_t rows, const Py_ssize_t[::1] starts, const Py_ssize_t[::1] counts
    ) except -1:
        if starts is None or counts is None or not len(starts) == len(counts) == job.batch:
            raise ValueError("expected a start and a count for each sequence")
        # The product kernel counts rows and depth in 32 bits.
        if max(job.steps, rows) > 1 << 30:
            raise ValueError(
                f"attention takes at most {1 << 30} source steps and as many targets in a batch, "
                f"got {job.steps} and {rows}"
            )
        cdef Py_ssize_t[:, ::1] spans = np.empty((job.batch, 3), np.intp)
        cdef Py_ssize_t index
        cdef double pairs = 0, vectors = (job.key_width + job.value_width) / job.kernels.lanes
        for index in range(job.batch):
            spans[index, 0] = length_of(starts, index, rows)
            spans[index, 1] = length_of(counts, index, rows - spans[index, 0])
            spans[index, 2] = length_of(self.lengths, index, job.steps)
            pairs += spans[index, 1] * spans[index, 2]
        job.spans = &spans[0, 0]
        cdef double per_pair = 10 + vectors * (1 if self.score is None else 3)
        cdef double cycles = pairs * per_pair * (1 + job.backward)
        cdef Interruption interruption = Interruption()
        job.watch = interruption.watch(cycles, cycles)
        with nogil:
            run_watched_ranges(attend_range, job, job.batch, cycles, job.watch)
        return interruption.check()

    def run(self, queries, weights, outputs, starts, counts):
        """Write the live `weights`, and add each target's weighted values to `outputs`."""
        cdef Job job = self.job
        self.view_targets(&job.arrays, len(queries), queries, weights, outputs)
        self.execute(&job, len(queries), starts, counts)

    def backward(self, queries, weights, d_outputs, starts, counts, d_shared=None):
        """The gradients of the queries, the keys, the values and the score vector.

        Where the keys are the values, both gradients can be added to one array, `d_shared`.
        """
        cdef Job job = self.job
        job.backward, dtype = True, queries.dtype
        d_queries, d_keys, d_values = np.zeros(queries.shape, dtype), d_shared, d_shared
        if d_shared is None:
            d_keys, d_values = np.zeros(self.keys.shape, dtype), np.zeros(self.values.shape, dtype)
        slopes = np.empty(weights.shape, dtype)
        # A row for each sequence, so that the sum does not depend on the threads.
        d_score = np.zeros((job.batch, 1, job.key_width), dtype)
        self.view_targets(&job.arrays, len(queries), queries, weights, d_outputs)
        self.view_targets(&job.gradients, len(queries), d_queries, slopes, d_outputs)
        self.view_sources(&job.gradients, d_keys, d_values)
        job.gradients.score = view_of(d_score, job.kernels.itemsize, job.batch, 1, job.key_width)
        self.execute(&job, len(queries), starts, counts)
        return d_queries, d_keys, d_values, None if self.score is None else d_score.sum(axis=0)
