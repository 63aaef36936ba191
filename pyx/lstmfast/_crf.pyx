"""A linear chain's forward-backward and Viterbi passes.

`scores` is (batch, time, tags). Without `lengths`, no sequence is padded.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, exp
from libc.string cimport memset

from kernels cimport lf_crf, lf_kernels, lf_rows, lf_sequences, lf_should_stop

from ._arrays cimport new_array
from ._executor cimport length_of, lengths_of
from ._memory cimport Block, take_block
from ._runtime cimport Interruption, kernels_for, run_watched_ranges, threads_for
from ._views cimport is_plain, real, view_of

cnp.import_array()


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
    lf_sequences scores
    Py_ssize_t batch, steps
    const Py_ssize_t *lengths
    # For gradients: the true tags, and each sequence's weight, or else the one that all have.
    const Py_ssize_t *tags
    const double *weights
    double weight
    # Without gaps. For each sequence, `totals` gets the best path's score, log Z or the loss.
    char *results
    double *totals
    # A group of neighbouring sequences has its own room: its gradients, and then scratch.
    Py_ssize_t groups, gradient_rows, group_rows
    lf_rows room


cdef lf_crf task_of(const Job *job, Py_ssize_t group) noexcept nogil:
    cdef lf_crf task = job.chain
    cdef lf_rows room = job.room
    take_rows(&room, group * job.group_rows)
    if job.goal == GRADIENTS:
        task.gradient = <double *>take_rows(&room, job.gradient_rows).data
        task.pairs = take_rows(&room, task.tags)
    task.logs = take_rows(&room, job.steps)
    if job.goal != BEST_PATHS:
        task.shares = take_rows(&room, job.steps)
        task.sums = take_rows(&room, job.steps)
        task.marginals = room
    return task


cdef double run_sequence(const Job *job, lf_crf *task, Py_ssize_t b) noexcept nogil:
    cdef Py_ssize_t row_bytes = job.kernels.itemsize * task.tags
    if job.goal == BEST_PATHS:
        row_bytes = sizeof(Py_ssize_t)
    cdef char *results = job.results + b * job.steps * row_bytes
    task.scores = lf_rows(job.scores.data + b * job.scores.sequence_stride, job.scores.time_stride)
    task.weight = job.weights[b] if job.weights else job.weight
    # A sequence without weight may have infinite scores, which a factor of zero would make NaN.
    task.steps = length_of(job.lengths, b, job.steps) if task.weight else 0
    memset(results + task.steps * row_bytes, 0, (job.steps - task.steps) * row_bytes)
    if task.steps == 0:
        return 0
    if job.goal == BEST_PATHS:
        task.path = <ptrdiff_t *>results
        return job.kernels.crf_best_path(task)
    cdef double total
    if job.goal == GRADIENTS:
        task.path = <ptrdiff_t *>job.tags + b * job.steps
        total = job.kernels.crf_loss(task)
    else:
        total = job.kernels.crf_marginals(task)
    job.kernels.copy(lf_rows(results, row_bytes), task.marginals, task.steps, task.tags, False)
    return total


cdef void run_groups(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef Py_ssize_t group, b
    cdef lf_crf task
    for group in range(first, last):
        task = task_of(job, group)
        if task.gradient:
            memset(task.gradient, 0, job.gradient_rows * job.room.stride)
        for b in range(job.batch * group // job.groups, job.batch * (group + 1) // job.groups):
            if lf_should_stop(task.watch, 0):
                return
            job.totals[b] = run_sequence(job, &task, b)


cdef void store_gradients(const Job *job, real *transitions, real *start, real *end) noexcept:
    cdef Py_ssize_t group, before, after, at, tags = job.chain.tags, width = job.chain.width
    cdef double *total = task_of(job, 0).gradient
    cdef const double *own
    for group in range(1, job.groups):
        own = task_of(job, group).gradient
        for at in range((tags + 2) * width):
            total[at] += own[at]
    for after in range(tags):
        start[after] = <real>total[tags * width + after]
        end[after] = <real>total[(tags + 1) * width + after]
        for before in range(tags):
            transitions[before * tags + after] = <real>total[after * width + before]


cdef void load_weights(
    lf_crf *chain, const real *transitions, const real *start, const real *end
) noexcept:
    cdef Py_ssize_t before, after, tags = chain.tags, width = chain.width
    cdef real weight, highest = -INFINITY
    for weight in transitions[:tags * tags]:
        highest = max(highest, weight)
    chain.highest = highest if highest > -INFINITY else 0
    for before in range(tags):
        (<real *>chain.ends.data)[before] = start[before]
        (<real *>chain.ends.data)[width + before] = end[before]
        for after in range(tags):
            weight = transitions[before * tags + after]
            (<real *>chain.out_of.data)[before * width + after] = weight
            (<real *>chain.into.data)[after * width + before] = weight
            weight = <real>exp(weight - chain.highest)
            (<real *>chain.factors_out_of.data)[before * width + after] = weight
            (<real *>chain.factors_into.data)[after * width + before] = weight
        for after in range(tags, width):
            (<real *>chain.factors_out_of.data)[before * width + after] = 1


@cython.final
cdef class Chain:
    """A CRF's weights as the kernels take them. `transitions[i, j]` is for tag j after tag i.

    Scores and results have the weights' dtype.
    """

    cdef const lf_kernels *kernels
    cdef lf_crf chain
    cdef Block held
    cdef int type_number

    def __cinit__(
        self, cnp.ndarray transitions not None, cnp.ndarray start not None, cnp.ndarray end not None
    ):
        cdef Py_ssize_t tags = len(start)
        self.kernels = kernels_for(start.itemsize)
        self.type_number = cnp.NPY_FLOAT32 if start.itemsize == 4 else cnp.NPY_FLOAT64
        if not (
            is_plain(transitions, 2, self.type_number) and is_plain(start, 1, self.type_number)
            and is_plain(end, 1, self.type_number)
            and 0 < tags == end.shape[0] == transitions.shape[0] == transitions.shape[1]
        ):
            raise ValueError("expected a transition for each pair of tags, in one dtype")
        cdef lf_crf *chain = &self.chain
        chain.tags, chain.width = tags, ((tags - 1) // self.kernels.lanes + 1) * self.kernels.lanes
        cdef lf_rows room = lf_rows(NULL, chain.width * self.kernels.itemsize)
        self.held = take_block((4 * tags + 2) * room.stride)
        room.data = <char *>memset(self.held.data, 0, (4 * tags + 2) * room.stride)
        chain.into = take_rows(&room, tags)
        chain.out_of = take_rows(&room, tags)
        chain.factors_into = take_rows(&room, tags)
        chain.factors_out_of = take_rows(&room, tags)
        chain.ends = room
        if self.kernels.itemsize == 4:
            load_weights(chain, <float *>transitions.data, <float *>start.data, <float *>end.data)
        else:
            load_weights(
                chain, <double *>transitions.data, <double *>start.data, <double *>end.data
            )

    cdef Job describe(self, Goal goal, cnp.ndarray scores, lengths) except *:
        cdef Job job
        memset(&job, 0, sizeof(job))
        job.kernels, job.goal, job.chain, job.weight = self.kernels, goal, self.chain, 1
        job.batch, job.steps = (<object>scores).shape[:2]
        job.scores = view_of(scores, job.kernels.itemsize, job.batch, job.steps, self.chain.tags)
        job.lengths = lengths_of(lengths, job.batch)
        return job

    cdef tuple run(self, Job *job):
        """The results, the totals, and what holds the job's room."""
        cdef bint finds_paths = job.goal == BEST_PATHS
        cdef cnp.npy_intp[3] shape = [job.batch, job.steps, job.chain.tags]
        cdef int result_type = cnp.NPY_INTP if finds_paths else self.type_number
        cdef cnp.ndarray results = new_array(3 - finds_paths, shape, result_type)
        cdef cnp.ndarray totals = new_array(1, shape, cnp.NPY_FLOAT64)
        job.results, job.totals = results.data, <double *>totals.data
        cdef double vectors = job.chain.width // job.kernels.lanes
        cdef double step_cycles = (50 + vectors * (10 + job.chain.tags)) * (1 if finds_paths else 2)
        cdef double cycles = step_cycles * job.batch * job.steps
        # The groups do not depend on how many threads are granted, so neither do their sums.
        job.groups = threads_for(job.batch, cycles)
        job.group_rows = (1 if finds_paths else 4) * job.steps
        if job.goal == GRADIENTS:
            job.gradient_rows = (job.chain.tags + 2) * (sizeof(double) // job.kernels.itemsize)
            job.group_rows += job.gradient_rows + job.chain.tags
        cdef Block room = take_block(job.groups * job.group_rows * job.chain.ends.stride)
        job.room = lf_rows(room.data, job.chain.ends.stride)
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
        if job.kernels.itemsize == 4:
            store_gradients(&job, <float *>pairs.data, <float *>start.data, <float *>end.data)
        else:
            store_gradients(&job, <double *>pairs.data, <double *>start.data, <double *>end.data)
        return total_of(&job), held[0], {"transitions": pairs, "start": start, "end": end}


cdef double total_of(const Job *job) noexcept:
    cdef double own, total = 0
    for own in job.totals[:job.batch]:
        total += own
    return total
