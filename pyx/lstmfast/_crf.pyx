"""A linear chain's forward-backward and Viterbi passes, in float64.

`scores` is (batch, time, tags), and `into[j, i]` is the score of tag j after tag i.
"""

from libc.math cimport INFINITY, exp, log

from ._views cimport length_of

import numpy as np

# A sum this far below its largest possible term is redone in logarithms, which cannot underflow.
cdef double LOG_RANGE = 400


cdef int check(
    const double[:, :, ::1] scores, const Py_ssize_t[::1] lengths, const double[:, ::1] into
) except -1:
    if not (0 < scores.shape[2] == into.shape[0] == into.shape[1]):
        raise ValueError("expected a transition for each pair of tags")
    if lengths.shape[0] != scores.shape[0]:
        raise ValueError("expected one length for each sequence")
    return 0


cdef inline double scaled_exp(const double *logs, double *out, Py_ssize_t count) noexcept nogil:
    """Writes exp(logs − top), and returns top, the largest of them."""
    cdef double top = -INFINITY
    cdef Py_ssize_t i
    for i in range(count):
        top = max(logs[i], top)
    for i in range(count):
        out[i] = exp(logs[i] - top)
    return top


cdef inline double log_sum(const double *a, const double *b, Py_ssize_t count) noexcept nogil:
    """log Σ exp(a + b)"""
    cdef double top = -INFINITY, total = 0
    cdef Py_ssize_t i
    for i in range(count):
        top = max(a[i] + b[i], top)
    for i in range(count):
        total += exp(a[i] + b[i] - top)
    return top if top == -INFINITY else top + log(total)


def forward_backward(
    const double[:, :, ::1] scores not None, const Py_ssize_t[::1] lengths not None,
    const double[:, ::1] into not None, const double[::1] weights not None,
):
    """Each sequence's log Z, and the gradients of Σ weight · log Z by `scores` and by `into`."""
    check(scores, lengths, into)
    if weights.shape[0] != scores.shape[0]:
        raise ValueError("expected one weight for each sequence")
    cdef Py_ssize_t b, t, i, j, length, steps = scores.shape[1], tags = scores.shape[2]
    results = np.zeros(len(scores)), np.zeros((len(scores), steps, tags)), np.zeros((tags, tags))
    cdef double[::1] log_z = results[0], shares = np.empty(tags)
    cdef double[:, :, ::1] marginals = results[1]
    cdef double[:, ::1] pairs = results[2], factors = np.empty((tags, tags))
    # The log of the sum over all paths to a tag: with its own score, and before it.
    cdef double[:, ::1] alpha = np.empty((steps, tags)), before = np.zeros((steps, tags))
    cdef double top, total, gap, scale, pair
    cdef double highest = scaled_exp(&into[0, 0], &factors[0, 0], tags * tags)
    with nogil:
        for b in range(scores.shape[0]):
            length = length_of(lengths, b, steps)
            if length == 0:
                continue
            for j in range(tags):
                alpha[0, j] = scores[b, 0, j]
            for t in range(1, length):
                top = scaled_exp(&alpha[t - 1, 0], &shares[0], tags) + highest
                for j in range(tags):
                    total = 0
                    for i in range(tags):
                        total += shares[i] * factors[j, i]
                    before[t, j] = top + log(total)
                    if top - before[t, j] > LOG_RANGE:
                        before[t, j] = log_sum(&alpha[t - 1, 0], &into[j, 0], tags)
                    alpha[t, j] = before[t, j] + scores[b, t, j]

            top, total = scaled_exp(&alpha[length - 1, 0], &shares[0], tags), 0
            for j in range(tags):
                total += shares[j]
            log_z[b] = top + log(total)
            for j in range(tags):
                marginals[b, length - 1, j] = weights[b] * shares[j] / total
            for t in range(length - 1, 0, -1):
                top = scaled_exp(&alpha[t - 1, 0], &shares[0], tags) + highest
                for j in range(tags):
                    if marginals[b, t, j] == 0:
                        continue
                    gap = top - before[t, j]
                    scale = marginals[b, t, j] * (1 if gap > LOG_RANGE else exp(gap))
                    for i in range(tags):
                        if gap > LOG_RANGE:
                            pair = scale * exp(alpha[t - 1, i] + into[j, i] - before[t, j])
                        else:
                            pair = scale * shares[i] * factors[j, i]
                        marginals[b, t - 1, i] += pair
                        pairs[j, i] += pair
    return results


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
    cdef Py_ssize_t b, t, i, j, length, steps = scores.shape[1], tags = scores.shape[2]
    result = np.zeros((len(scores), steps), np.intp)
    cdef Py_ssize_t[:, ::1] paths = result
    cdef double[:, ::1] best = np.empty((steps, tags))
    cdef double[::1] nothing = np.zeros(tags)
    cdef const double *following
    with nogil:
        for b in range(scores.shape[0]):
            length = length_of(lengths, b, steps)
            for t in range(length):
                for j in range(tags):
                    best[t, j] = scores[b, t, j]
                    if t:
                        i = best_sum(&best[t - 1, 0], &into[j, 0], tags)
                        best[t, j] += best[t - 1, i] + into[j, i]
            following = &nothing[0]
            for t in range(length - 1, -1, -1):
                j = best_sum(&best[t, 0], following, tags)
                paths[b, t], following = j, &into[j, 0]
    return result
