"""A linear chain's forward-backward and Viterbi passes, in float64.

`scores` is (batch, time, tags), and `into[j, i]` is the score of tag j after tag i.
"""

from kernels cimport lf_crf, lf_kernels, lf_rows, lf_should_stop, lf_watch

from ._runtime cimport Interruption, kernels_for
from ._views cimport length_of

import numpy as np


cdef int check(
    const double[:, :, ::1] scores, const Py_ssize_t[::1] lengths, const double[:, ::1] into
) except -1:
    if not (0 < scores.shape[2] == into.shape[0] == into.shape[1]):
        raise ValueError("expected a transition for each pair of tags")
    if lengths.shape[0] != scores.shape[0]:
        raise ValueError("expected one length for each sequence")
    return 0


cdef inline lf_rows rows_of(const double[:, ::1] matrix) noexcept nogil:
    return lf_rows(<char *>&matrix[0, 0], matrix.shape[1] * sizeof(double))


cdef lf_watch *watch_over(Interruption interruption, const double[:, :, ::1] scores) except? NULL:
    cdef double step_cycles = 100.0 + scores.shape[2] * scores.shape[2]
    return interruption.watch(step_cycles * scores.shape[0] * scores.shape[1], step_cycles)


def forward_backward(
    double[:, :, ::1] scores not None, const Py_ssize_t[::1] lengths not None,
    const double[:, ::1] into not None, const double[::1] weights not None,
):
    """Each sequence's log Z, and the gradients of Σ weight · log Z by `scores` and by `into`.

    The first gradient takes the place of the live scores.
    """
    check(scores, lengths, into)
    if weights.shape[0] != scores.shape[0]:
        raise ValueError("expected one weight for each sequence")
    cdef Py_ssize_t b, steps = scores.shape[1], tags = scores.shape[2]
    cdef const lf_kernels *kernels = kernels_for(sizeof(double))
    cdef lf_crf task
    task.tags, task.highest = tags, np.max(into)
    with np.errstate(all="ignore"):
        factors = np.exp(np.subtract(into, task.highest))
    pairs, transposed = np.zeros((2, tags, tags)), factors.T.copy()
    cdef double[::1] log_z = np.zeros(len(scores))
    cdef double[:, :, ::1] scratch = np.empty((3, steps, tags))
    task.paths, task.shares = rows_of(scratch[0]), rows_of(scratch[1])
    task.sums = rows_of(scratch[2])
    task.factors_into, task.factors_out_of = rows_of(factors), rows_of(transposed)
    task.into, task.pairs, task.rare_pairs = rows_of(into), rows_of(pairs[0]), rows_of(pairs[1])
    cdef Interruption interruption = Interruption()
    task.watch = watch_over(interruption, scores)
    with nogil:
        for b in range(scores.shape[0]):
            task.steps, task.weight = length_of(lengths, b, steps), weights[b]
            if task.steps:
                task.scores = task.marginals = rows_of(scores[b])
                log_z[b] = kernels.crf_marginals(&task)
    interruption.check()
    with np.errstate(all="ignore"):
        return log_z.base, scores.base, pairs[0] * factors + pairs[1]


cdef inline Py_ssize_t best_sum(const double *a, const double *b, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, best = 0
    cdef double top = a[0] + b[0]
    for i in range(1, count):
        if a[i] + b[i] > top:
            best, top = i, a[i] + b[i]
    return best


def viterbi(
    const double[:, :, ::1] scores not None, const Py_ssize_t[::1] lengths not None,
    const double[:, ::1] into not None,
):
    """The best path of each sequence, (batch, time), with zeros as padding."""
    check(scores, lengths, into)
    cdef Py_ssize_t b, t, j, steps = scores.shape[1], tags = scores.shape[2]
    result = np.zeros((len(scores), steps), np.intp)
    cdef Py_ssize_t[:, ::1] paths = result
    cdef double[:, ::1] best = np.empty((steps, tags))
    cdef double[::1] nothing = np.zeros(tags)
    cdef const double *following
    cdef const lf_kernels *kernels = kernels_for(sizeof(double))
    cdef lf_crf task
    out_of = np.transpose(into).copy()
    task.tags, task.paths, task.out_of = tags, rows_of(best), rows_of(out_of)
    cdef Interruption interruption = Interruption()
    task.watch = watch_over(interruption, scores)
    with nogil:
        for b in range(scores.shape[0]):
            task.steps, task.scores = length_of(lengths, b, steps), rows_of(scores[b])
            if task.steps:
                kernels.crf_best_paths(&task)
            if lf_should_stop(task.watch, 0):
                break
            following = &nothing[0]
            for t in range(task.steps - 1, -1, -1):
                j = best_sum(&best[t, 0], following, tags)
                paths[b, t], following = j, &into[j, 0]
    interruption.check()
    return result
