"""Layers that need no time loop: embedding lookup, dropout and pooling.

Arrays are (batch, time, features), as in the engine. Padding is never read, and is written as zero.
"""

from libc.stdint cimport int64_t, uint64_t

from kernels cimport lf_kernels, lf_rows, lf_sequences

from ._runtime cimport kernels_for, run_ranges
from ._views cimport length_of, view_of

import numpy as np

cdef lf_rows ZEROS = lf_rows(NULL, 0)

# A job's arrays and their live lengths. `other` is the table, the input or the pooled rows.
cdef struct Rows:
    const lf_kernels *kernels
    Py_ssize_t batch, steps, width
    const Py_ssize_t *lengths
    lf_sequences sequences, other

    const Py_ssize_t *tokens
    Py_ssize_t table_rows
    uint64_t key
    Py_ssize_t first_step
    double rate
    bint same_at_every_step
    bint maximum
    int64_t *winners


cdef object describe(Rows *job, sequences, const Py_ssize_t[::1] lengths):
    """Returns what holds the job's lengths."""
    job.kernels = kernels_for(sequences.itemsize)
    job.batch, job.steps, job.width = sequences.shape
    job.sequences = view_of(sequences, job.kernels.itemsize, job.batch, job.steps, job.width)
    if lengths is not None and lengths.shape[0] != job.batch:
        raise ValueError("expected one length for each sequence")
    cdef Py_ssize_t[::1] live = np.empty(job.batch, np.intp)
    for sequence in range(job.batch):
        live[sequence] = length_of(lengths, sequence, job.steps)
    job.lengths = &live[0]
    return live


cdef inline lf_rows row_at(lf_sequences array, Py_ssize_t sequence, Py_ssize_t step) noexcept nogil:
    return lf_rows(
        array.data + sequence * array.sequence_stride + step * array.time_stride, array.time_stride
    )


cdef inline double cycles_of(const Rows *job, double per_vector) noexcept nogil:
    return job.batch * job.steps * (10 + per_vector * job.width / job.kernels.lanes)


cdef object describe_lookup(Rows *job, table, const Py_ssize_t[:, ::1] tokens, rows, lengths):
    live = describe(job, rows, lengths)
    if tokens is None or (tokens.shape[0], tokens.shape[1]) != (job.batch, job.steps):
        raise ValueError("expected one token for each row")
    job.tokens, job.table_rows = &tokens[0, 0], len(table)
    job.other = view_of(table[None], job.kernels.itemsize, 1, job.table_rows, job.width)
    return live


cdef inline Py_ssize_t live_token(const Rows *job, Py_ssize_t row) noexcept nogil:
    """Negative for padding, and for an id that the table lacks."""
    cdef Py_ssize_t token = job.tokens[row]
    cdef bint is_live = row % job.steps < job.lengths[row // job.steps]
    return token if is_live and token < job.table_rows else -1


cdef void look_up_rows(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t row, token
    for row in range(first, last):
        token = live_token(job, row)
        job.kernels.copy(
            row_at(job.sequences, row // job.steps, row % job.steps),
            row_at(job.other, 0, token) if token >= 0 else ZEROS, 1, job.width, False,
        )


def look_up(table, tokens, lengths, out):
    cdef Rows job
    _held = describe_lookup(&job, table, tokens, out, lengths)
    with nogil:
        run_ranges(look_up_rows, &job, job.batch * job.steps, cycles_of(&job, 3))


cdef void add_to_own_tokens(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t row, token
    for row in range(job.batch * job.steps):
        token = live_token(job, row)
        if first <= token < last:
            job.kernels.copy(
                row_at(job.other, 0, token),
                row_at(job.sequences, row // job.steps, row % job.steps), 1, job.width, True,
            )


def add_to_table(table, tokens, lengths, rows):
    """The reverse of `look_up`."""
    cdef Rows job
    _held = describe_lookup(&job, table, tokens, rows, lengths)
    with nogil:
        run_ranges(add_to_own_tokens, &job, job.table_rows, cycles_of(&job, 1))


cdef inline uint64_t mixed(uint64_t bits) noexcept nogil:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return bits ^ bits >> 31


cdef void drop_rows(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t row, sequence, step
    cdef uint64_t seed
    for row in range(first, last):
        sequence, step = row // job.steps, row % job.steps
        if step >= job.lengths[sequence]:
            job.kernels.copy(row_at(job.sequences, sequence, step), ZEROS, 1, job.width, False)
            continue
        seed = mixed(job.key + sequence)
        job.kernels.dropout(
            row_at(job.sequences, sequence, step).data, row_at(job.other, sequence, step).data,
            job.width, seed if job.same_at_every_step else mixed(seed + job.first_step + step),
            job.rate,
        )


def drop(x, lengths, out, double rate, uint64_t key, bint variational, Py_ssize_t first_step):
    """The mask depends on `key` and on an element's place, with time counted from `first_step`."""
    cdef Rows job
    _held = describe(&job, out, lengths)
    job.other = view_of(x, job.kernels.itemsize, job.batch, job.steps, job.width)
    job.rate, job.key, job.same_at_every_step, job.first_step = rate, key, variational, first_step
    with nogil:
        run_ranges(drop_rows, &job, job.batch * job.steps, cycles_of(&job, 6))


cdef object describe_pooling(Rows *job, sequences, lengths, pooled):
    live = describe(job, sequences, lengths)
    job.other = view_of(pooled[:, None], job.kernels.itemsize, job.batch, 1, job.width)
    job.winners = NULL
    return live


cdef void pool_rows(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t sequence, length
    cdef lf_rows pooled, rows
    cdef int64_t *winners
    for sequence in range(first, last):
        pooled, rows = row_at(job.other, sequence, 0), row_at(job.sequences, sequence, 0)
        length = job.lengths[sequence]
        if length == 0:
            job.kernels.copy(pooled, ZEROS, 1, job.width, False)
        elif job.maximum:
            winners = job.winners + sequence * job.width if job.winners else NULL
            job.kernels.maximum_down(pooled.data, winners, rows, length, job.width)
        else:
            job.kernels.sum_down(pooled.data, rows, length, job.width, length)


def pool(x, lengths, out, bint maximum, int64_t[:, ::1] winners=None):
    """The mean over time, or the maximum. `winners` starts as zeros and gets the latter's steps."""
    cdef Rows job
    _held = describe_pooling(&job, x, lengths, out)
    job.maximum = maximum
    if winners is not None:
        if (winners.shape[0], winners.shape[1]) != (job.batch, job.width):
            raise ValueError("expected a winner for each of the outputs")
        job.winners = &winners[0, 0]
    with nogil:
        run_ranges(pool_rows, &job, job.batch, cycles_of(&job, 2))


cdef void add_own_steps(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t sequence
    for sequence in range(first, last):
        job.kernels.copy(
            lf_rows(row_at(job.other, sequence, 0).data, 0), row_at(job.sequences, sequence, 0),
            job.lengths[sequence], job.width, True,
        )


def add_steps(x, lengths, sums):
    """Add each sequence's live steps to its row of `sums`, one after another."""
    cdef Rows job
    _held = describe_pooling(&job, x, lengths, sums)
    with nogil:
        run_ranges(add_own_steps, &job, job.batch, cycles_of(&job, 2))


cdef void repeat_rows(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Rows *job = <Rows *>argument
    cdef Py_ssize_t sequence, length
    for sequence in range(first, last):
        length = job.lengths[sequence]
        job.kernels.copy(
            row_at(job.sequences, sequence, 0), lf_rows(row_at(job.other, sequence, 0).data, 0),
            length, job.width, False,
        )
        job.kernels.copy(
            row_at(job.sequences, sequence, length), ZEROS, job.steps - length, job.width, False
        )


def repeat(rows, lengths, out):
    """Write each sequence's row at all its live steps."""
    cdef Rows job
    _held = describe_pooling(&job, out, lengths, rows)
    with nogil:
        run_ranges(repeat_rows, &job, job.batch, cycles_of(&job, 2))
