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
from ._executor cimport PER_TARGET, Call, Extent, Workspace
from ._runtime cimport kernels_for, run_team
from ._views cimport real

import numpy as np

cnp.import_array()

cdef enum:
    SCAN_BLOCK = 32


# A hypothesis is its last token and the one that it extends, by which the rest is found.
cdef struct Hypothesis:
    double score
    Py_ssize_t parent, token

HYPOTHESIS = np.dtype([("score", np.double), ("parent", np.intp), ("token", np.intp)], align=True)


cdef inline void rank(Hypothesis *best, Py_ssize_t size, Hypothesis new) noexcept:
    """Put `new` into a full list, best first, if it beats the last. A NaN never does."""
    cdef Py_ssize_t place = size - 1
    if new.score > best[place].score:
        while place and new.score > best[place - 1].score:
            best[place] = best[place - 1]
            place -= 1
        best[place] = new


cdef inline Py_ssize_t first_above(
    const real *logits, Py_ssize_t start, Py_ssize_t stop, real bar
) noexcept:
    """Or `stop`. Few are, so whole blocks are passed over by a loop that compiles to vectors."""
    cdef int k, above = 0
    while start + SCAN_BLOCK <= stop:
        for k in range(SCAN_BLOCK):
            above += logits[start + k] > bar
        if above:
            break
        start += SCAN_BLOCK
    while start < stop and not logits[start] > bar:
        start += 1
    return start


# It runs as a team of one, which gives it the kernels' float mode.
cdef struct Softmax:
    const lf_kernels *kernels
    lf_loss loss
    double cross_entropy


cdef void run_softmax(void *argument, int member, int members) noexcept nogil:
    cdef Softmax *softmax = <Softmax *>argument
    softmax.cross_entropy = softmax.kernels.cross_entropy(&softmax.loss, 0, 1)


cdef void rank_extensions(
    Hypothesis *best, Py_ssize_t size, Hypothesis first, const real *logits, Softmax softmax
) noexcept:
    """Rank a hypothesis with each token from `first`'s on, where `first` has its score so far."""
    cdef Py_ssize_t classes = softmax.loss.classes, likeliest = 0, token = 0
    while token < classes:
        likeliest, token = token, first_above(logits, token + 1, classes, logits[token])
    # Other tokens are measured from the likeliest, whose cross-entropy is the most exact.
    softmax.loss.outputs, softmax.loss.targets = <const char *>logits, <const char *>&likeliest
    run_team(run_softmax, &softmax, 1, 0, NULL)
    cdef double top = first.score - softmax.cross_entropy, bar
    cdef double largest = logits[likeliest]
    token = first.token
    while top > best[size - 1].score:
        # A little low, so that rounding to the logits' type cannot hide a token.
        bar = largest - (top - best[size - 1].score)
        token = first_above(logits, token, classes, <real>(bar - 1e-6 * (1 + fabs(bar))))
        if token == classes:
            break
        rank(best, size, Hypothesis(top + (logits[token] - largest), first.parent, token))
        token += 1


cdef inline void clear(Hypothesis *best, Py_ssize_t size) noexcept:
    cdef Py_ssize_t place
    for place in range(size):
        best[place] = Hypothesis(-INFINITY, -1, -1)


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
    cdef cnp.ndarray tokens, owners, state, next_state, y, probabilities, candidates, finished, tree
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
        self.y, self.probabilities = np.empty((most, classes), dtype), np.empty(classes, dtype)
        self.tokens, self.owners = np.full(most, self.end, np.intp), np.arange(most, dtype=np.intp)
        self.kernels, self.candidates = kernels_for(dtype.itemsize), np.empty(width, HYPOTHESIS)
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

    cdef void choose(self, Py_ssize_t sequence, bint must_end) noexcept:
        """Fill `candidates` with the best ways to extend a sequence's open hypotheses."""
        cdef Hypothesis *best = listed(self.candidates)
        cdef Py_ssize_t row, node, width = self.width
        cdef Softmax softmax
        softmax.kernels = self.kernels
        softmax.loss = lf_loss(
            LF_SOFTMAX, self.end + 1, NULL, NULL, NULL, NULL, row_of(self.probabilities, 0), 1, 0
        )
        cdef Hypothesis first
        cdef char *y
        clear(best, width)
        for row in range(self.starts[sequence], self.starts[sequence] + self.counts[sequence]):
            y, node = row_of(self.y, row), self.first_open + row
            first = Hypothesis(listed(self.tree)[node].score, node, self.end if must_end else 0)
            if self.kernels.itemsize == 8:
                rank_extensions[double](best, width, first, <double *>y, softmax)
            else:
                rank_extensions[float](best, width, first, <float *>y, softmax)

    cdef int advance(self, bint must_end, double scale, double least_scale) except -1:
        """A score is the log-probability times `scale` now, and `least_scale` at the longest."""
        if self.nodes + len(self.y) > len(self.tree):
            self.tree = np.resize(self.tree, 2 * len(self.tree))
        cdef Hypothesis *best = listed(self.candidates)
        cdef Hypothesis *finished
        cdef Hypothesis new
        cdef Py_ssize_t sequence, place, rows = 0
        for sequence in range(self.batch):
            if self.counts[sequence] == 0:
                continue
            self.choose(sequence, must_end)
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
