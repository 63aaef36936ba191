"""A linear chain's forward-backward and Viterbi passes, in float64.

`scores` is (batch, time, tags), and `into[j, i]` is the score of tag j after tag i.
"""

from kernels cimport lf_crf, lf_kernels, lf_rows, lf_sequences, lf_should_stop

from ._runtime cimport Interruption, kernels_for, lf_task, run_team
from ._views cimport view_of

import numpy as np


cdef struct Job:
    const lf_kernels *kernels
    lf_crf task
    lf_sequences scores
    Py_ssize_t batch, steps
    const Py_ssize_t *lengths
    # For forward-backward.
    const double *weights
    double *log_z
    # For Viterbi. The last step is scored with `zeros` in the place of a row of `into`.
    const double *zeros
    Py_ssize_t *paths


cdef inline lf_rows rows_of(const double[:, ::1] matrix) noexcept nogil:
    return lf_rows(<char *>&matrix[0, 0], matrix.shape[1] * sizeof(double))


cdef inline const double *row_of(lf_rows rows, Py_ssize_t row) noexcept nogil:
    return <const double *>(rows.data + row * rows.stride)


cdef int describe(
    Job *job, const double[:, :, ::1] scores, const Py_ssize_t[::1] lengths,
    const double[:, ::1] into,
) except -1:
    if not (0 < scores.shape[2] == into.shape[0] == into.shape[1]):
        raise ValueError("expected a transition for each pair of tags")
    if lengths.shape[0] != scores.shape[0]:
        raise ValueError("expected one length for each sequence")
    job.kernels, job.lengths = kernels_for(sizeof(double)), &lengths[0]
    job.batch, job.steps, job.task.tags = scores.shape[0], scores.shape[1], scores.shape[2]
    job.scores = view_of(scores.base, sizeof(double), job.batch, job.steps, job.task.tags)
    job.task.into = rows_of(into)
    return 0


cdef int run(lf_task task, Job *job) except -1:
    """As a team of one, which gives the kernels their float mode."""
    cdef double step_cycles = 100.0 + job.task.tags * job.task.tags
    cdef Interruption interruption = Interruption()
    job.task.watch = interruption.watch(step_cycles * job.batch * job.steps, step_cycles)
    with nogil:
        run_team(task, job, 1, 0, NULL)
    return interruption.check()


cdef bint choose_sequence(Job *job, Py_ssize_t b) noexcept nogil:
    """Points the task at this sequence, and returns whether it has any steps."""
    job.task.steps = min(max(job.lengths[b], 0), job.steps)
    job.task.scores = lf_rows(
        job.scores.data + b * job.scores.sequence_stride, job.scores.time_stride
    )
    return job.task.steps > 0


cdef void find_marginals(void *argument, int member, int members) noexcept nogil:
    cdef Job *job = <Job *>argument
    cdef Py_ssize_t b
    for b in range(job.batch):
        if choose_sequence(job, b):
            job.task.marginals, job.task.weight = job.task.scores, job.weights[b]
            job.log_z[b] = job.kernels.crf_marginals(&job.task)


def forward_backward(
    double[:, :, ::1] scores not None, const Py_ssize_t[::1] lengths not None,
    const double[:, ::1] into not None, const double[::1] weights not None,
):
    """Each sequence's log Z, and the gradients of Σ weight · log Z by `scores` and by `into`.

    The first gradient takes the place of the live scores.
    """
    cdef Job job
    describe(&job, scores, lengths, into)
    if weights.shape[0] != job.batch:
        raise ValueError("expected one weight for each sequence")
    cdef lf_crf *task = &job.task
    task.highest = np.max(into)
    with np.errstate(all="ignore"):
        factors = np.exp(np.subtract(into, task.highest))
    pairs, transposed = np.zeros((2, task.tags, task.tags)), factors.T.copy()
    cdef double[::1] log_z = np.zeros(job.batch)
    cdef double[:, :, ::1] scratch = np.empty((3, job.steps, task.tags))
    task.paths, task.shares = rows_of(scratch[0]), rows_of(scratch[1])
    task.sums = rows_of(scratch[2])
    task.factors_into, task.factors_out_of = rows_of(factors), rows_of(transposed)
    task.pairs, task.rare_pairs = rows_of(pairs[0]), rows_of(pairs[1])
    job.weights, job.log_z = &weights[0], &log_z[0]
    run(find_marginals, &job)
    with np.errstate(all="ignore"):
        return log_z.base, scores.base, pairs[0] * factors + pairs[1]


cdef inline Py_ssize_t best_sum(const double *a, const double *b, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, best = 0
    cdef double top = a[0] + b[0]
    for i in range(1, count):
        if a[i] + b[i] > top:
            best, top = i, a[i] + b[i]
    return best


cdef void find_best_paths(void *argument, int member, int members) noexcept nogil:
    cdef Job *job = <Job *>argument
    cdef const lf_crf *task = &job.task
    cdef const double *following
    cdef Py_ssize_t b, t, tag
    for b in range(job.batch):
        if choose_sequence(job, b):
            job.kernels.crf_best_paths(task)
        if lf_should_stop(task.watch, 0):
            break
        following = job.zeros
        for t in range(task.steps - 1, -1, -1):
            tag = best_sum(row_of(task.paths, t), following, task.tags)
            job.paths[b * job.steps + t], following = tag, row_of(task.into, tag)


def viterbi(
    const double[:, :, ::1] scores not None, const Py_ssize_t[::1] lengths not None,
    const double[:, ::1] into not None,
):
    """The best path of each sequence, (batch, time), with zeros as padding."""
    cdef Job job
    describe(&job, scores, lengths, into)
    cdef Py_ssize_t[:, ::1] paths = np.zeros((job.batch, job.steps), np.intp)
    cdef double[::1] zeros = np.zeros(job.task.tags)
    best, out_of = np.empty((job.steps, job.task.tags)), np.transpose(into).copy()
    job.task.paths, job.task.out_of = rows_of(best), rows_of(out_of)
    job.paths, job.zeros = &paths[0, 0], &zeros[0]
    run(find_best_paths, &job)
    return paths.base
