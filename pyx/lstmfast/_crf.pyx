"""A linear chain's forward-backward and Viterbi passes, in float64 whatever the scores' type.

`scores` is (batch, time, tags). Without `lengths`, no sequence is padded.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, NAN, exp
from libc.string cimport memset

from kernels cimport lf_crf, lf_kernels, lf_rows, lf_sequences, lf_should_stop

from ._arrays cimport new_array
from ._executor cimport length_of, lengths_of
from ._memory cimport Block, take_block
from ._runtime cimport Interruption, kernels_for, run_watched_ranges, threads_for
from ._views cimport is_plain, real, view_of

cnp.import_array()


cdef inline double *row_of(lf_rows rows, Py_ssize_t row) noexcept nogil:
    return <double *>(rows.data + row * rows.stride)


cdef inline lf_rows take_rows(lf_rows *room, Py_ssize_t count) noexcept nogil:
    cdef lf_rows taken = room[0]
    room.data += count * room.stride
    return taken


cdef enum Goal:
    BEST_PATHS, MARGINALS, GRADIENTS

cdef struct Job:
    const lf_kernels *kernels
    Goal goal
    lf_crf chain
    # A row of weights for the first tag, and one for the last.
    lf_rows ends
    lf_sequences scores
    Py_ssize_t batch, steps, itemsize
    const Py_ssize_t *lengths
    # For gradients: the true tags, and each sequence's weight, or else the one that all have.
    const Py_ssize_t *tags
    const double *weights
    double weight
    # Without gaps. For each sequence, `totals` gets the best path's score, log Z or the loss.
    char *results
    Py_ssize_t result_itemsize
    double *totals
    # A group of neighbouring sequences has its own room: its `Sums`, and then the kernels' rows.
    Py_ssize_t groups, sum_rows, group_rows
    lf_rows room

# What a group adds up for the weights' gradients, as in `lf_crf`.
cdef struct Sums:
    lf_rows pairs, rare_pairs, ends


cdef inline lf_rows room_of(const Job *job, Py_ssize_t group) noexcept nogil:
    return lf_rows(<char *>row_of(job.room, group * job.group_rows), job.room.stride)


cdef inline Sums sums_of(const Job *job, Py_ssize_t group) noexcept nogil:
    cdef lf_rows room = room_of(job, group)
    cdef Sums sums
    sums.pairs = take_rows(&room, job.chain.tags)
    sums.rare_pairs = take_rows(&room, job.chain.tags)
    sums.ends = room
    return sums


cdef void load_scores(const Job *job, const lf_crf *task, const real *scores) noexcept nogil:
    """With the weights of the first and the last tag."""
    cdef Py_ssize_t step, tag, tags = task.tags
    cdef double *logs
    for step in range(task.steps):
        logs = row_of(task.logs, step)
        for tag in range(tags):
            logs[tag] = scores[tag]
        for tag in range(tags, task.width):
            logs[tag] = -INFINITY
        scores = <const real *>(<const char *>scores + job.scores.time_stride)
    for tag in range(tags):
        row_of(task.logs, 0)[tag] += row_of(job.ends, 0)[tag]
        row_of(task.logs, task.steps - 1)[tag] += row_of(job.ends, 1)[tag]


cdef void store_marginals(const lf_crf *task, real *results) noexcept nogil:
    cdef Py_ssize_t step, tag, tags = task.tags
    cdef const double *marginals
    for step in range(task.steps):
        marginals = row_of(task.marginals, step)
        for tag in range(tags):
            results[step * tags + tag] = <real>marginals[tag]


cdef double find_loss(
    const Job *job, const lf_crf *task, const Py_ssize_t *tags, lf_rows ends
) noexcept nogil:
    """Leaves the scores' gradient in the marginals, and adds to the weights' gradients."""
    cdef Py_ssize_t step, tag, before = 0
    cdef double true_score = 0
    # The tags are clamped, since another thread could change them after they were checked.
    for step in range(task.steps):
        tag = max(0, min(tags[step], task.tags - 1))
        true_score += row_of(task.logs, step)[tag]
        if step:
            true_score += row_of(task.into, tag)[before]
            row_of(task.rare_pairs, tag)[before] -= task.weight
        before = tag
    cdef double log_z = job.kernels.crf_marginals(task)
    for step in range(task.steps):
        row_of(task.marginals, step)[max(0, min(tags[step], task.tags - 1))] -= task.weight
    for tag in range(task.tags):
        row_of(ends, 0)[tag] += row_of(task.marginals, 0)[tag]
        row_of(ends, 1)[tag] += row_of(task.marginals, task.steps - 1)[tag]
    return task.weight * (log_z - true_score)


cdef double find_best_path(const Job *job, const lf_crf *task, Py_ssize_t *path) noexcept nogil:
    """Returns its score, which is NaN if any score is."""
    cdef Py_ssize_t step, tag, best
    cdef const double *logs
    cdef const double *following = NULL
    cdef double top, own, score = 0
    cdef bint has_nan = False
    job.kernels.crf_best_paths(task)
    for step in reversed(range(task.steps)):
        logs, best, top = row_of(task.logs, step), 0, -INFINITY
        for tag in range(task.tags):
            own = logs[tag] + following[tag] if following else logs[tag]
            has_nan |= own != own
            best = tag if own > top else best
            top = own if own > top else top
        if following == NULL:
            score = top
        path[step], following = best, row_of(task.into, best)
    return NAN if has_nan else score


cdef void run_sequence(const Job *job, lf_crf *task, Py_ssize_t b, lf_rows ends) noexcept nogil:
    cdef Py_ssize_t row_bytes = job.result_itemsize * (1 if job.goal == BEST_PATHS else task.tags)
    cdef char *results = job.results + b * job.steps * row_bytes
    cdef char *scores = job.scores.data + b * job.scores.sequence_stride
    task.weight = job.weights[b] if job.weights else job.weight
    # A sequence without weight may have infinite scores, which a factor of zero would make NaN.
    task.steps = length_of(job.lengths, b, job.steps) if task.weight else 0
    memset(results + task.steps * row_bytes, 0, (job.steps - task.steps) * row_bytes)
    job.totals[b] = 0
    if task.steps == 0:
        return
    if job.itemsize == 4:
        load_scores[float](job, task, <float *>scores)
    else:
        load_scores[double](job, task, <double *>scores)
    if job.goal == BEST_PATHS:
        job.totals[b] = find_best_path(job, task, <Py_ssize_t *>results)
        return
    if job.goal == GRADIENTS:
        job.totals[b] = find_loss(job, task, job.tags + b * job.steps, ends)
    else:
        job.totals[b] = job.kernels.crf_marginals(task)
    if job.result_itemsize == 4:
        store_marginals[float](task, <float *>results)
    else:
        store_marginals[double](task, <double *>results)


cdef void run_groups(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef lf_crf task = job.chain
    cdef Py_ssize_t group, b
    cdef lf_rows room
    cdef Sums sums
    memset(&sums, 0, sizeof(sums))
    for group in range(first, last):
        room = room_of(job, group)
        memset(take_rows(&room, job.sum_rows).data, 0, job.sum_rows * room.stride)
        if job.goal == GRADIENTS:
            sums = sums_of(job, group)
        task.pairs, task.rare_pairs = sums.pairs, sums.rare_pairs
        task.logs = take_rows(&room, job.steps)
        if job.goal != BEST_PATHS:
            task.shares = take_rows(&room, job.steps)
            task.sums = take_rows(&room, job.steps)
            task.marginals = room
        for b in range(job.batch * group // job.groups, job.batch * (group + 1) // job.groups):
            if lf_should_stop(task.watch, 0):
                return
            run_sequence(job, &task, b, sums.ends)


cdef void store_gradients(const Job *job, real *transitions, real *start, real *end) noexcept:
    cdef Py_ssize_t group, before, after, tags = job.chain.tags
    cdef Sums sums = sums_of(job, 0)
    for group in range(1, job.groups):
        job.kernels.copy(sums.pairs, room_of(job, group), job.sum_rows, job.chain.width, True)
    for after in range(tags):
        start[after] = <real>row_of(sums.ends, 0)[after]
        end[after] = <real>row_of(sums.ends, 1)[after]
        for before in range(tags):
            transitions[before * tags + after] = <real>(
                row_of(sums.pairs, after)[before] * row_of(job.chain.factors_into, after)[before]
                + row_of(sums.rare_pairs, after)[before]
            )


@cython.final
cdef class Chain:
    """A CRF's weights as the kernels take them. `transitions[i, j]` is for tag j after tag i."""

    cdef const lf_kernels *kernels
    cdef lf_crf chain
    cdef lf_rows ends
    cdef Block held
    # That of the weights, and so of marginals and gradients.
    cdef int type_number

    def __cinit__(
        self, cnp.ndarray transitions not None, cnp.ndarray start not None, cnp.ndarray end not None
    ):
        cdef Py_ssize_t before, after, tags = len(start)
        if not (tags and transitions.size == tags * tags and start.size == end.size == tags):
            raise ValueError("expected a transition for each pair of tags")
        self.kernels, self.type_number = kernels_for(sizeof(double)), cnp.PyArray_TYPE(start)
        if self.type_number not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
            raise ValueError("expected weights of float32 or float64")
        transitions = cnp.PyArray_Cast(transitions.ravel(), cnp.NPY_FLOAT64)
        start = cnp.PyArray_Cast(start, cnp.NPY_FLOAT64)
        end = cnp.PyArray_Cast(end, cnp.NPY_FLOAT64)
        cdef const double *weights = <double *>transitions.data
        cdef lf_crf *chain = &self.chain
        chain.tags, chain.width = tags, ((tags - 1) // self.kernels.lanes + 1) * self.kernels.lanes
        cdef lf_rows room = lf_rows(NULL, chain.width * sizeof(double))
        self.held = take_block((4 * tags + 2) * room.stride)
        room.data = <char *>memset(self.held.data, 0, (4 * tags + 2) * room.stride)
        chain.into = take_rows(&room, tags)
        chain.out_of = take_rows(&room, tags)
        chain.factors_into = take_rows(&room, tags)
        chain.factors_out_of = take_rows(&room, tags)
        self.ends = room

        cdef double weight, highest = -INFINITY
        for weight in weights[:tags * tags]:
            highest = max(highest, weight)
        chain.highest = highest if highest > -INFINITY else 0
        for before in range(tags):
            row_of(self.ends, 0)[before] = (<double *>start.data)[before]
            row_of(self.ends, 1)[before] = (<double *>end.data)[before]
            for after in range(tags):
                weight = weights[before * tags + after]
                row_of(chain.out_of, before)[after] = row_of(chain.into, after)[before] = weight
                weight = exp(weight - chain.highest)
                row_of(chain.factors_out_of, before)[after] = weight
                row_of(chain.factors_into, after)[before] = weight
            for after in range(tags, chain.width):
                row_of(chain.factors_out_of, before)[after] = 1

    cdef Job describe(self, Goal goal, cnp.ndarray scores, lengths) except *:
        cdef Job job
        memset(&job, 0, sizeof(job))
        job.kernels, job.goal, job.chain, job.ends = self.kernels, goal, self.chain, self.ends
        job.batch, job.steps = (<object>scores).shape[:2]
        job.itemsize, job.weight = scores.itemsize, 1
        job.scores = view_of(scores, job.itemsize, job.batch, job.steps, self.chain.tags)
        job.lengths = lengths_of(lengths, job.batch)
        return job

    cdef tuple run(self, Job *job):
        """The results, the totals, and what holds the job's room."""
        cdef bint finds_paths = job.goal == BEST_PATHS
        cdef cnp.npy_intp[3] shape = [job.batch, job.steps, job.chain.tags]
        cdef int result_type = cnp.NPY_INTP if finds_paths else self.type_number
        cdef cnp.ndarray results = new_array(3 - finds_paths, shape, result_type)
        cdef cnp.ndarray totals = new_array(1, shape, cnp.NPY_FLOAT64)
        job.results, job.result_itemsize = results.data, results.itemsize
        job.totals = <double *>totals.data
        cdef double vectors = job.chain.width // job.kernels.lanes
        cdef double step_cycles = (50 + vectors * (10 + job.chain.tags)) * (1 if finds_paths else 2)
        cdef double cycles = step_cycles * job.batch * job.steps
        # The groups do not depend on how many threads are granted, so neither do their sums.
        job.groups = threads_for(job.batch, cycles)
        job.sum_rows = 2 * job.chain.tags + 2 if job.goal == GRADIENTS else 0
        job.group_rows = job.sum_rows + (1 if finds_paths else 4) * job.steps
        cdef Block room = take_block(job.groups * job.group_rows * self.ends.stride)
        job.room = lf_rows(room.data, self.ends.stride)
        cdef Interruption interruption = Interruption()
        job.chain.watch = interruption.watch(cycles, step_cycles)
        with nogil:
            run_watched_ranges(run_groups, job, job.groups, cycles, job.chain.watch)
        interruption.check()
        return results, totals, room

    def best_paths(self, cnp.ndarray scores not None, lengths):
        """(batch, time) tags with zeros as padding, and each path's score."""
        cdef Job job = self.describe(BEST_PATHS, scores, lengths)
        return self.run(&job)[:2]

    def marginals(self, cnp.ndarray scores not None, lengths):
        """With zeros as padding, and the sum of each sequence's log Z."""
        cdef Job job = self.describe(MARGINALS, scores, lengths)
        held = self.run(&job)
        return held[0], total_of(&job)

    def loss(self, cnp.ndarray scores not None, lengths, cnp.ndarray tags not None, weights):
        """The weighted mean over the live steps, the gradient of the scores and the weights' three.

        Returns None if a live step has a tag that there is not.
        """
        cdef Job job = self.describe(GRADIENTS, scores, lengths)
        if not is_plain(tags, 2, cnp.NPY_INTP) or (<object>tags).shape != (job.batch, job.steps):
            raise ValueError("expected a tag for each step")
        job.tags = <Py_ssize_t *>tags.data
        cdef double[::1] own = None if weights is None else weights.copy()
        if own is not None and own.shape[0] != job.batch:
            raise ValueError("expected one weight for each sequence")
        cdef Py_ssize_t b, step, length
        cdef double total = 0
        for b in range(job.batch):
            length = length_of(job.lengths, b, job.steps)
            total += length * (1 if own is None else own[b])
            for step in range(length):
                if not 0 <= job.tags[b * job.steps + step] < job.chain.tags:
                    return None
        job.weight = 1 / total if total else 0
        for b in range(0 if own is None or total == 0 else job.batch):
            own[b] /= total
            job.weights = &own[0]
        held = self.run(&job)

        cdef cnp.npy_intp[2] shape = [job.chain.tags, job.chain.tags]
        cdef cnp.ndarray pairs = new_array(2, shape, self.type_number)
        cdef cnp.ndarray start = new_array(1, shape, self.type_number)
        cdef cnp.ndarray end = new_array(1, shape, self.type_number)
        if job.result_itemsize == 4:
            store_gradients(&job, <float *>pairs.data, <float *>start.data, <float *>end.data)
        else:
            store_gradients(&job, <double *>pairs.data, <double *>start.data, <double *>end.data)
        return total_of(&job), held[0], {"transitions": pairs, "start": start, "end": end}


cdef double total_of(const Job *job) noexcept:
    cdef double own, total = 0
    for own in job.totals[:job.batch]:
        total += own
    return total
