"""Beam search over a batch, with the whole loop compiled.

The hypotheses that are still open fill the first rows of the plan's batch, sequence after
sequence, so a step costs only what they need.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, pow
from libc.string cimport memcpy

from kernels cimport LF_SOFTMAX, lf_kernels, lf_loss

from ._calls cimport Port, Signature, describe
from ._executor cimport PER_TARGET, Call, Extent, Workspace, whole_lines
from ._memory cimport Block, take_block
from ._peaks cimport Peaks, columns_for, find_peaks, list_from, reached_by
from ._runtime cimport LF_RANGES, kernels_for, record_path, run_team, threads_for
from ._views cimport real

import numpy as np

cnp.import_array()

cdef enum:
    CYCLES_A_LOGIT = 3


# A hypothesis is its last token and the one that it extends, by which the rest is found.
cdef struct Hypothesis:
    double score
    Py_ssize_t parent, token

HYPOTHESIS = np.dtype([("score", np.double), ("parent", np.intp), ("token", np.intp)], align=True)


cdef inline void rank(Hypothesis *best, Py_ssize_t size, Hypothesis new) noexcept nogil:
    """Put `new` into a full list, best first, if it beats the last. A NaN never does."""
    cdef Py_ssize_t place = size - 1
    if new.score > best[place].score:
        while place and new.score > best[place - 1].score:
            best[place] = best[place - 1]
            place -= 1
        best[place] = new


cdef inline void clear(Hypothesis *best, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t place
    for place in range(size):
        best[place] = Hypothesis(-INFINITY, -1, -1)


# The choice of each sequence's `width` best ways to extend its open hypotheses.
cdef struct Choice:
    const lf_kernels *kernels
    Py_ssize_t batch, width, classes, first_open
    bint must_end
    # Each sequence's rows of the logits, and of the tree from `first_open` on.
    const Py_ssize_t *starts
    const Py_ssize_t *counts
    const char *logits
    const Hypothesis *tree
    Hypothesis *candidates
    # Each thread has four parts, each with room for a number for every class.
    char *scratch
    Py_ssize_t part_bytes


cdef void rank_extensions(
    const Choice *choice, Hypothesis *best, Py_ssize_t node, const real *logits, char *scratch
) noexcept nogil:
    """Rank the hypothesis `node` with each token that could follow it."""
    cdef Py_ssize_t index, count, size = choice.width, part = choice.part_bytes
    cdef Py_ssize_t *tokens = <Py_ssize_t *>scratch
    cdef Peaks peaks = Peaks(
        choice.kernels, choice.classes, columns_for(choice.classes, size), scratch + part,
        <Py_ssize_t *>(scratch + 2 * part),
    )
    cdef real largest = find_peaks(&peaks, logits), bar
    if not list_from(&peaks, logits, largest, tokens) or largest != largest:
        return
    # Other tokens are measured from the likeliest, whose cross-entropy is the most exact.
    cdef lf_loss softmax = lf_loss(
        LF_SOFTMAX, choice.classes, <const char *>logits, scratch, NULL, NULL, scratch + 3 * part,
        1, 0,
    )
    cdef double top = choice.tree[node].score - choice.kernels.cross_entropy(&softmax, 0, 1)
    if not top > best[size - 1].score:
        return
    cdef double needed = largest - (top - best[size - 1].score)
    if choice.must_end:
        count, tokens[0] = 1, choice.classes - 1
    else:
        # A little low, so that rounding to the logits' type cannot hide a token.
        bar = <real>(needed - 1e-6 * (1 + fabs(needed)))
        bar = max(bar, reached_by(<const real *>peaks.heights, peaks.width, size))
        count = list_from(&peaks, logits, bar, tokens)
    for index in range(count):
        rank(
            best, size,
            Hypothesis(top + (<double>logits[tokens[index]] - largest), node, tokens[index]),
        )


cdef void choose(void *argument, int member, int members) noexcept nogil:
    cdef const Choice *choice = <Choice *>argument
    cdef Py_ssize_t first, row, node, sequence, itemsize = choice.kernels.itemsize
    cdef char *scratch = choice.scratch + member * 4 * choice.part_bytes
    cdef const char *logits
    cdef Hypothesis *best
    if member:
        record_path(LF_RANGES)
    for sequence in range(choice.batch * member // members, choice.batch * (member + 1) // members):
        best = choice.candidates + sequence * choice.width
        clear(best, choice.width)
        first = choice.starts[sequence]
        for row in range(first, first + choice.counts[sequence]):
            logits, node = choice.logits + row * choice.classes * itemsize, choice.first_open + row
            # A token only lowers a score, and the rows come best first.
            if not choice.tree[node].score > best[choice.width - 1].score:
                break
            if itemsize == 8:
                rank_extensions(choice, best, node, <const double *>logits, scratch)
            else:
                rank_extensions(choice, best, node, <const float *>logits, scratch)


cdef inline Hypothesis *listed(cnp.ndarray array) noexcept:
    return <Hypothesis *>cnp.PyArray_DATA(array)


cdef inline Py_ssize_t *integers(cnp.ndarray array) noexcept:
    return <Py_ssize_t *>cnp.PyArray_DATA(array)


cdef inline char *row_of(cnp.ndarray matrix, Py_ssize_t row) noexcept:
    return cnp.PyArray_BYTES(matrix) + row * cnp.PyArray_STRIDE(matrix, 0)


cdef inline void copy_row(cnp.ndarray to, Py_ssize_t row, cnp.ndarray source, Py_ssize_t at):
    memcpy(row_of(to, row), row_of(source, at), cnp.PyArray_DIM(to, 1) * cnp.PyArray_ITEMSIZE(to))


cdef class Search:
    """The signature leads from a token, the encoded sequences and a state to logits and a state.

    `values` has the weights and what is encoded, for the sequences of `batch`. `state` has a flat
    one for each. The last token starts and ends a sequence.
    """

    cdef Signature signature
    cdef dict values
    cdef object facts
    cdef cnp.ndarray tokens, owners, state, next_state, y, candidates, finished, tree
    cdef const lf_kernels *kernels
    cdef Py_ssize_t batch, width, kept, rows, end, first_open, nodes
    cdef Py_ssize_t[::1] starts, counts

    def __cinit__(
        self, Signature signature not None, dict values not None, batch, state, Py_ssize_t width,
        Py_ssize_t kept,
    ):
        self.signature, self.values, self.facts = signature, values, batch
        self.batch, self.width, self.kept = batch.size, width, kept
        if min(self.batch, width, kept) < 1:
            raise ValueError("a search needs a sequence, a width and a result to keep")
        cdef Py_ssize_t most = self.batch * width, classes = (<Port>signature.outputs[0]).size
        dtype, self.end = signature.plan.dtype, classes - 1
        self.state, self.next_state = np.empty((2, most, signature.state_size), dtype)
        self.state[:self.batch] = state
        self.y = np.empty((most, classes), dtype)
        self.tokens, self.owners = np.full(most, self.end, np.intp), np.arange(most, dtype=np.intp)
        self.kernels, self.candidates = kernels_for(dtype.itemsize), np.empty(most, HYPOTHESIS)
        self.finished = np.empty((self.batch, kept), HYPOTHESIS)
        # Every hypothesis that was ever open. Those from `first_open` on are the rows, in order.
        self.tree = np.empty(16 * most, HYPOTHESIS)
        self.starts = np.arange(self.batch, dtype=np.intp)
        self.counts = np.ones(self.batch, np.intp)
        clear(listed(self.finished), self.batch * kept)
        self.rows = self.nodes = self.batch
        for row in range(self.batch):
            listed(self.tree)[row] = Hypothesis(0, -1, self.end)

    def run(self, Py_ssize_t max_length, double penalty):
        """For each sequence, a list of its best (tokens, score) pairs."""
        cdef Signature signature = self.signature
        cdef Workspace workspace = signature.plan.borrow(0, 0)
        cdef Call *call = &workspace.call
        cdef Py_ssize_t length = 0
        cdef Port port
        describe(signature.plan, workspace, self.facts)
        for port in signature.inputs[1:len(signature.inputs) - signature.states]:
            port.point_at(call, self.values[port.name])
        call.others[<int>PER_TARGET], call.owners = Extent(1, NULL), integers(self.owners)
        (<Port>signature.inputs[0]).point(call, self.tokens.data)
        (<Port>signature.outputs[0]).point(call, self.y.data)
        signature.point_states(call, self.state.data, self.next_state.data)
        while self.rows:
            call.batch = self.rows
            signature.plan.fit(workspace, self.values, 0)
            signature.plan.run(workspace)
            self.advance(
                length >= max_length, pow(length + 1, -penalty), pow(max_length + 1.0, -penalty)
            )
            length += 1
            PyErr_CheckSignals()
        signature.plan.give_back(workspace)
        return [self.results(sequence) for sequence in range(self.batch)]

    cdef int choose(self, bint must_end) except -1:
        """Fill `candidates`."""
        cdef Py_ssize_t classes = self.end + 1, part_bytes = whole_lines(classes * sizeof(double))
        cdef double cycles = <double>CYCLES_A_LOGIT * self.rows * classes
        cdef int threads = threads_for(self.batch, cycles)
        cdef Block scratch = take_block(threads * 4 * part_bytes)
        cdef Choice choice = Choice(
            self.kernels, self.batch, self.width, classes, self.first_open, must_end,
            &self.starts[0], &self.counts[0], self.y.data, listed(self.tree),
            listed(self.candidates), scratch.data, part_bytes,
        )
        run_team(choose, &choice, threads, cycles, NULL)
        return 0

    cdef int advance(self, bint must_end, double scale, double least_scale) except -1:
        """A score is the log-probability times `scale` now, and `least_scale` at the longest."""
        if self.nodes + len(self.y) > len(self.tree):
            self.tree = np.resize(self.tree, 2 * len(self.tree))
        self.choose(must_end)
        cdef Hypothesis *best
        cdef Hypothesis *finished
        cdef Hypothesis new
        cdef Py_ssize_t sequence, place, rows = 0
        for sequence in range(self.batch):
            if self.counts[sequence] == 0:
                continue
            best = listed(self.candidates) + sequence * self.width
            finished = listed(self.finished) + sequence * self.kept
            for place in range(self.width):
                if best[place].token == self.end:
                    new = Hypothesis(best[place].score * scale, best[place].parent, self.end)
                    rank(finished, self.kept, new)
            self.starts[sequence] = rows
            for place in range(self.width):
                new = best[place]
                # Log-probabilities only fall, so this one and those after it cannot be kept.
                if not new.score * least_scale > finished[self.kept - 1].score:
                    break
                if new.token != self.end:
                    listed(self.tree)[self.nodes + rows] = new
                    integers(self.tokens)[rows], integers(self.owners)[rows] = new.token, sequence
                    copy_row(self.state, rows, self.next_state, new.parent - self.first_open)
                    rows += 1
            self.counts[sequence] = rows - self.starts[sequence]
        self.first_open, self.nodes, self.rows = self.nodes, self.nodes + rows, rows
        return 0

    cdef list results(self, Py_ssize_t sequence):
        cdef Hypothesis *finished = listed(self.finished) + sequence * self.kept
        cdef Py_ssize_t place, node
        found = []
        for place in range(self.kept):
            tokens, node = [], finished[place].parent
            if node < 0:
                break
            while node >= self.batch:
                tokens.append(listed(self.tree)[node].token)
                node = listed(self.tree)[node].parent
            found.append((np.array(tokens[::-1], np.intp), finished[place].score))
        return found
