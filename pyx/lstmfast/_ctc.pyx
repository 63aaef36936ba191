"""CTC's loss and its prefix beam search, each with the sequences shared among threads."""

cimport numpy as cnp
from libc.math cimport INFINITY, exp, fabs, isfinite, log1p
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from kernels cimport lf_ctc, lf_kernels, lf_sequences, lf_should_stop, lf_watch

from ._executor cimport length_of, lengths_of
from ._runtime cimport Interruption, kernels_for, run_watched_ranges
from ._views cimport is_plain, view_of

import numpy as np

cnp.import_array()

include "ctc/greedy.pxi"


cdef struct LossJob:
    const lf_kernels *kernels
    lf_sequences logits, gradient
    Py_ssize_t steps, classes, blank, longest
    const Py_ssize_t *lengths
    const Py_ssize_t *labels
    const Py_ssize_t *counts
    const double *weights
    double *losses
    lf_watch *watch
    # A flag for each sequence, so that no two threads write the same one.
    unsigned char *lacks_memory


cdef void run_losses(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef LossJob *job = <LossJob *>argument
    cdef Py_ssize_t row, frames, itemsize = job.kernels.itemsize
    # Not an integer, which could overflow.
    cdef double size = 1
    cdef Py_ssize_t frame_bytes = job.classes * itemsize
    cdef lf_ctc task
    for row in range(first, last):
        size = max(size, (2.0 * job.lengths[row] + 3) * (job.counts[row] + job.kernels.lanes))
    cdef char *scratch = <char *>malloc(<size_t>min(size * itemsize + 64, 2.0 ** 62))
    if scratch == NULL:
        job.lacks_memory[first] = True
        return
    for row in range(first, last):
        if lf_should_stop(job.watch, 0):
            break
        frames = job.lengths[row] if job.weights[row] > 0 else 0
        task = lf_ctc(
            frames, job.classes, job.blank, job.counts[row],
            <const ptrdiff_t *>job.labels + row * job.longest,
            job.logits.data + row * job.logits.sequence_stride,
            job.gradient.data + row * job.gradient.sequence_stride,
            scratch + (-<size_t>scratch & 63), job.weights[row], job.watch,
        )
        job.losses[row] = job.kernels.ctc(&task) if frames else 0
        memset(task.gradient + frames * frame_bytes, 0, (job.steps - frames) * frame_bytes)
    free(scratch)


def loss(
    logits, const Py_ssize_t[::1] lengths, const Py_ssize_t[:, ::1] labels,
    const Py_ssize_t[::1] counts, const double[::1] weights, Py_ssize_t blank,
):
    """Each sequence's loss, and the gradient of their weighted sum.

    `logits` is contiguous. The other arrays are checked already, and no other thread holds them.
    """
    cdef const lf_kernels *kernels = kernels_for(logits.itemsize)
    cdef Py_ssize_t batch, steps, classes, row
    batch, steps, classes = logits.shape
    gradient, losses = np.empty(logits.shape, logits.dtype), np.empty(batch)
    cdef double[::1] each = losses
    cdef LossJob job
    job.logits = view_of(logits, kernels.itemsize, batch, steps, classes)
    job.gradient = view_of(gradient, kernels.itemsize, batch, steps, classes)
    job.kernels, job.steps, job.classes, job.blank = kernels, steps, classes, blank
    job.labels, job.longest, job.counts = &labels[0, 0], labels.shape[1], &counts[0]
    job.lengths, job.weights, job.losses = &lengths[0], &weights[0], &each[0]
    cdef bytearray lacks_memory = bytearray(batch + 1)
    cdef Interruption interruption = Interruption()
    cdef double cycles = 0, frame_cycles, most = 0
    for row in range(batch):
        frame_cycles = 150.0 + (60 * counts[row] + 20 * classes) // kernels.lanes
        cycles += lengths[row] * frame_cycles
        most = max(most, frame_cycles)
    job.lacks_memory, job.watch = lacks_memory, interruption.watch(cycles, most)
    with nogil:
        run_watched_ranges(run_losses, &job, batch, cycles, job.watch)
    interruption.check()
    if True in lacks_memory:
        raise MemoryError("ctc needs 2 × frames × labels numbers for a sequence")
    return losses, gradient


# Prefixes form a tree, so that one which leaves the beam and comes back is known again.
cdef struct Node:
    Py_ssize_t parent, label, first_child, next_sibling, size
    # Where the prefix is in the beam, or -1.
    Py_ssize_t slot

# The prefix `node`, followed by `label` unless that is -1, with the log probabilities of its
# paths: all of them, and those that end in a blank and in a label.
cdef struct Prefix:
    Py_ssize_t node, label
    double total, blank, labelled

# A heap, with the least likely first.
cdef struct Beam:
    Prefix *prefixes
    Py_ssize_t count, width

# The frame at which an alignment began a label, and the index of that mark for the label before.
cdef struct Mark:
    Py_ssize_t frame, before

# One alignment: its log probability, and the index of its last label's mark.
cdef struct Path:
    double score
    Py_ssize_t mark

# A prefix's likeliest alignments that end in a blank and in a label.
cdef struct Paths:
    Path blank, labelled

cdef struct SearchJob:
    lf_sequences scores
    Py_ssize_t itemsize, steps, classes, blank, width, top
    const Py_ssize_t *lengths
    Py_ssize_t *labels
    Py_ssize_t *counts
    # NULL unless each label's frame is wanted.
    Py_ssize_t *frames
    double *totals
    lf_watch *watch
    unsigned char *lacks_memory


cdef inline double log_add(double a, double b) noexcept nogil:
    return max(a, b) + log1p(exp(-fabs(a - b))) if min(a, b) > -INFINITY else max(a, b)


cdef inline double floor_of(const Beam *beam) noexcept nogil:
    """What a prefix must beat to get in."""
    return beam.prefixes[0].total if beam.count == beam.width else -INFINITY


cdef void replace_least(Beam *beam, Prefix prefix) noexcept nogil:
    cdef Py_ssize_t at = 0, child = 1
    while child < beam.count:
        if child + 1 < beam.count and beam.prefixes[child + 1].total < beam.prefixes[child].total:
            child += 1
        if prefix.total <= beam.prefixes[child].total:
            break
        beam.prefixes[at] = beam.prefixes[child]
        at, child = child, 2 * child + 1
    beam.prefixes[at] = prefix


cdef void offer(Beam *beam, Prefix prefix) noexcept nogil:
    cdef Py_ssize_t at = beam.count
    if not prefix.total > floor_of(beam):
        return
    if at == beam.width:
        replace_least(beam, prefix)
        return
    beam.count += 1
    while at and prefix.total < beam.prefixes[(at - 1) // 2].total:
        beam.prefixes[at] = beam.prefixes[(at - 1) // 2]
        at = (at - 1) // 2
    beam.prefixes[at] = prefix


cdef inline Py_ssize_t child_of(const Node *tree, Py_ssize_t node, Py_ssize_t label) noexcept nogil:
    """0, the root, if there is none."""
    cdef Py_ssize_t child = tree[node].first_child
    while child and tree[child].label != label:
        child = tree[child].next_sibling
    return child


cdef inline double before(const Node *tree, const Prefix *prefix, Py_ssize_t label) noexcept nogil:
    """The paths that `label` can extend: a repeat needs a blank between."""
    return prefix.blank if label == tree[prefix.node].label else prefix.total


cdef void propose(
    const SearchJob *job, const double *scores, const Node *tree, const Beam *old, Beam *new
) noexcept nogil:
    cdef Py_ssize_t slot, label, child, parent
    cdef const Prefix *prefix
    cdef double blank, labelled, best = -INFINITY
    new.count = 0
    for slot in range(old.count):
        prefix = &old.prefixes[slot]
        blank, labelled = prefix.total + scores[job.blank], prefix.labelled
        if prefix.node:
            label, parent = tree[prefix.node].label, tree[tree[prefix.node].parent].slot
            if parent >= 0:
                labelled = log_add(labelled, before(tree, &old.prefixes[parent], label))
            labelled += scores[label]
        offer(new, Prefix(prefix.node, -1, log_add(blank, labelled), blank, labelled))
    for label in range(job.classes):
        if label != job.blank:
            best = max(best, scores[label])
    # The heap's last are its likeliest, and raise the floor soonest.
    for slot in reversed(range(old.count)):
        prefix = &old.prefixes[slot]
        for label in range(job.classes if prefix.total + best > floor_of(new) else 0):
            labelled = before(tree, prefix, label) + scores[label]
            if labelled > floor_of(new) and label != job.blank:
                child = child_of(tree, prefix.node, label)
                if not child or tree[child].slot < 0:
                    offer(new, Prefix(prefix.node, label, labelled, -INFINITY, labelled))


cdef inline Path likelier(Path a, Path b) noexcept nogil:
    return a if a.score >= b.score else b


cdef void align(
    const SearchJob *job, const double *scores, const Node *tree, const Beam *new,
    const Paths *old_paths, Paths *new_paths, Mark *marks, Py_ssize_t frame,
) noexcept nogil:
    """What `propose` does with sums, with maxima, for the prefixes that it kept.

    Paths lie in their prefixes' slots, and each slot has room for one mark at each frame.
    """
    cdef Py_ssize_t slot, label, source, mark
    cdef Paths own
    cdef Path entering
    for slot in range(new.count):
        source, label = new.prefixes[slot].node, new.prefixes[slot].label
        own = Paths(Path(-INFINITY, 0), Path(-INFINITY, 0))
        if label < 0:
            own = old_paths[tree[source].slot]
            own.blank = likelier(own.blank, own.labelled)
            own.blank.score += scores[job.blank]
            source, label = tree[source].parent, tree[source].label
        if label >= 0 and tree[source].slot >= 0:
            entering = old_paths[tree[source].slot].blank
            if label != tree[source].label:
                entering = likelier(entering, old_paths[tree[source].slot].labelled)
            if entering.score > own.labelled.score:
                mark = frame * job.width + slot
                marks[mark], own.labelled = Mark(frame, entering.mark), Path(entering.score, mark)
        if label >= 0:
            own.labelled.score += scores[label]
        new_paths[slot] = own


cdef Py_ssize_t settle(Node *tree, Py_ssize_t nodes, const Beam *old, Beam *new) noexcept nogil:
    """Gives each prefix of the new beam its node, and returns how many the tree then has."""
    cdef Py_ssize_t slot, parent
    cdef Prefix *prefix
    for slot in range(old.count):
        tree[old.prefixes[slot].node].slot = -1
    for slot in range(new.count):
        prefix = &new.prefixes[slot]
        if prefix.label >= 0:
            parent = prefix.node
            prefix.node = child_of(tree, parent, prefix.label)
            if not prefix.node:
                tree[nodes] = Node(
                    parent, prefix.label, 0, tree[parent].first_child, tree[parent].size + 1, -1
                )
                prefix.node = tree[parent].first_child = nodes
                nodes += 1
        tree[prefix.node].slot = slot
    return nodes


cdef void search(
    const SearchJob *job, Py_ssize_t row, Node *tree, Prefix *prefixes, double *scores,
    Paths *paths, Mark *marks,
) noexcept nogil:
    cdef Beam old = Beam(prefixes, 1, job.width), new = Beam(prefixes + job.width, 0, job.width)
    cdef Py_ssize_t t, label, node, rank, place, mark = 0, nodes = 1
    cdef Paths *new_paths = paths + job.width
    cdef const char *frame
    tree[0], prefixes[0] = Node(0, -1, 0, 0, 0, 0), Prefix(0, -1, 0, 0, -INFINITY)
    paths[0] = Paths(Path(0, 0), Path(-INFINITY, 0))
    for t in range(job.lengths[row]):
        if lf_should_stop(job.watch, t):
            return
        frame = job.scores.data + row * job.scores.sequence_stride + t * job.scores.time_stride
        for label in range(job.classes):
            scores[label] = (<float *>frame)[label] if job.itemsize == 4 else (
                (<double *>frame)[label]
            )
        propose(job, scores, tree, &old, &new)
        if job.frames:
            align(job, scores, tree, &new, paths, new_paths, marks, t)
            paths, new_paths = new_paths, paths
        nodes = settle(tree, nodes, &old, &new)
        old, new = new, old
    while old.count:
        old.count -= 1
        if old.count < job.top:
            node, rank = old.prefixes[0].node, row * job.top + old.count
            job.totals[rank], job.counts[rank] = old.prefixes[0].total, tree[node].size
            if job.frames:
                mark = likelier(paths[tree[node].slot].blank, paths[tree[node].slot].labelled).mark
            while node:
                place = rank * job.steps + tree[node].size - 1
                job.labels[place], node = tree[node].label, tree[node].parent
                if job.frames:
                    job.frames[place], mark = marks[mark].frame, marks[mark].before
        replace_least(&old, old.prefixes[old.count])


cdef void run_searches(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef SearchJob *job = <SearchJob *>argument
    cdef Py_ssize_t row
    cdef Node *tree = <Node *>malloc((job.steps * job.width + 1) * sizeof(Node))
    cdef Prefix *prefixes = <Prefix *>calloc(2 * job.width, sizeof(Prefix))
    cdef double *scores = <double *>calloc(job.classes, sizeof(double))
    cdef Paths *paths = <Paths *>calloc(2 * job.width, sizeof(Paths))
    cdef Mark *marks = <Mark *>calloc(job.steps * job.width + 1 if job.frames else 1, sizeof(Mark))
    if tree and prefixes and scores and paths and marks:
        for row in range(first, last):
            search(job, row, tree, prefixes, scores, paths, marks)
    else:
        job.lacks_memory[first] = True
    free(tree)
    free(prefixes)
    free(scores)
    free(paths)
    free(marks)


def beam_search(
    scores, const Py_ssize_t[::1] lengths, Py_ssize_t blank, Py_ssize_t width, Py_ssize_t top,
    bint with_frames=False,
):
    """From log probabilities to (batch, top, time) labels, their counts and log probabilities.

    The count is -1 where a sequence has fewer than `top` readings. `with_frames` adds the frame
    of each label.
    """
    cdef Py_ssize_t batch, steps, classes
    batch, steps, classes = scores.shape
    found = (
        np.empty((batch, top, steps), np.intp), np.full((batch, top), -1, np.intp),
        np.empty((batch, top)),
    )
    cdef Py_ssize_t[:, :, ::1] labels = found[0]
    cdef Py_ssize_t[:, ::1] counts = found[1]
    cdef double[:, ::1] totals = found[2]
    cdef SearchJob job
    job.scores = view_of(scores, scores.itemsize, batch, steps, classes)
    job.itemsize, job.steps, job.classes, job.blank = scores.itemsize, steps, classes, blank
    job.width, job.top = width, top
    job.lengths, job.labels = &lengths[0], &labels[0, 0, 0]
    job.counts, job.totals = &counts[0, 0], &totals[0, 0]
    cdef Py_ssize_t[:, :, ::1] frames = np.empty_like(found[0]) if with_frames else None
    job.frames = &frames[0, 0, 0] if with_frames else NULL
    cdef bytearray lacks_memory = bytearray(batch + 1)
    cdef Interruption interruption = Interruption()
    cdef double frame_cycles = width * (200.0 + classes)
    cdef double cycles = batch * (steps + 1.0) * frame_cycles
    job.lacks_memory, job.watch = lacks_memory, interruption.watch(cycles, frame_cycles)
    with nogil:
        run_watched_ranges(run_searches, &job, batch, cycles, job.watch)
    interruption.check()
    if True in lacks_memory:
        raise MemoryError(f"a beam of {width} over {steps} frames does not fit in memory")
    return (*found, frames.base) if with_frames else found
