"""Runs the optimiser kernels over all of a model's arrays at once, in fixed blocks."""

cimport numpy as cnp
from libc.math cimport INFINITY, pow, sqrt

from kernels cimport LF_ADAM, LF_DESCENT, LF_MOMENTUM, LF_NESTEROV, lf_kernels, lf_update

from ._arrays cimport new_array
from ._memory cimport Block, take_block
from ._runtime cimport kernels_for, run_ranges
from ._views cimport is_plain

cnp.import_array()

DESCENT, MOMENTUM, NESTEROV, ADAM = LF_DESCENT, LF_MOMENTUM, LF_NESTEROV, LF_ADAM

# Few enough elements to sum accurately in float32.
cdef Py_ssize_t BLOCK = 4096

# One array, and its blocks' numbers among those of all the arrays.
cdef struct Part:
    lf_update update
    Py_ssize_t size, first_block, last_block

cdef struct Job:
    const lf_kernels *kernels
    Part *parts
    Py_ssize_t blocks
    double vectors
    bint measures, updates
    # One for each block.
    double *norms


cdef void run_blocks(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """A pass that only measures goes backward, so the update starts on what is still in cache."""
    cdef const Job *job = <Job *>argument
    cdef const Part *part = job.parts
    cdef Py_ssize_t turn, block, start, stop
    for turn in range(last - first):
        block = first + turn if job.updates else last - 1 - turn
        while block >= part.last_block:
            part += 1
        while block < part.first_block:
            part -= 1
        start = (block - part.first_block) * BLOCK
        stop = min(start + BLOCK, part.size)
        if job.updates:
            job.kernels.update(&part.update, start, stop)
        if job.measures:
            job.norms[block] = job.kernels.norm(
                part.update.gradient + start * job.kernels.itemsize, stop - start
            )


cdef double run_pass(Job *job, bint measures, bint updates, double vector_cycles) except? -1:
    """Returns the gradients' norm, if it measures."""
    cdef Block norms = take_block(job.blocks * sizeof(double)) if measures else None
    cdef double own, largest = 0, squares = 0
    job.measures, job.updates = measures, updates
    job.norms = <double *>norms.data if measures else NULL
    with nogil:
        run_ranges(run_blocks, job, job.blocks, vector_cycles * job.vectors)
    for own in job.norms[:job.blocks * measures]:
        largest = own if own > largest or own != own else largest
    if not 0 < largest < INFINITY:
        return largest
    for own in job.norms[:job.blocks]:
        squares += (own / largest) * (own / largest)
    return largest * sqrt(squares)


cdef char *data_of(cnp.ndarray array, const Job *job, Py_ssize_t size) except NULL:
    if not (
        array is not None
        and cnp.PyArray_ISFLOAT(array)
        and cnp.PyArray_ITEMSIZE(array) == job.kernels.itemsize
        and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_SIZE(array) == size
    ):
        raise ValueError(f"expected a contiguous array of {size} floats of the model's dtype")
    return cnp.PyArray_BYTES(array)


cdef Block describe(Job *job, tuple gradients):
    """Returns what holds the job's parts."""
    cdef Block parts = take_block(len(gradients) * sizeof(Part))
    job[0] = Job(kernels_for(gradients[0].itemsize), <Part *>parts.data, 0, 0, False, False, NULL)
    cdef Part *part = job.parts
    for gradient in gradients:
        part.size, part.first_block = cnp.PyArray_SIZE(<cnp.ndarray?>gradient), job.blocks
        part.update.gradient = data_of(gradient, job, part.size)
        job.blocks += (part.size + BLOCK - 1) // BLOCK
        job.vectors += part.size // job.kernels.lanes
        part.last_block = job.blocks
        part += 1
    return parts


def norm(tuple gradients not None):
    """The Euclidean norm of all the arrays together."""
    if not gradients:
        return 0.0
    cdef Job job
    _held = describe(&job, gradients)
    return run_pass(&job, True, False, 2)


def zero_moments(Py_ssize_t count, cnp.ndarray weights not None):
    """Stacked, and aligned if they are large, which makes an update a tenth faster."""
    cdef cnp.npy_intp size = count * cnp.PyArray_SIZE(weights)
    moments = new_array(1, &size, cnp.PyArray_TYPE(weights))
    moments.fill(0)
    return moments.reshape((count, *(<object>weights).shape))


def are_like(tuple gradients not None, tuple weights not None):
    """Whether `update` takes these gradients as they are."""
    cdef cnp.ndarray like
    for gradient, like in zip(gradients, weights):
        if not (
            is_plain(gradient, like.ndim, cnp.PyArray_TYPE(like))
            and cnp.PyArray_SAMESHAPE(gradient, like)
        ):
            return False
    return True


def update(
    tuple gradients not None, tuple weights not None, tuple moments not None, tuple counts not None,
    list results not None, int rule, double rate, double decay, double shrink, double beta1,
    double beta2, double epsilon, double norm_limit, double gradient_limit, double largest,
):
    """Moves each array's stacked moments in place, and appends the gradients' norm and a list of
    the new weights to `results`. Either all of it happens, or none.

    None happens unless the clipped norm is below `largest`. `counts` are each array's updates,
    this one included.
    """
    if not 0 < len(gradients) == len(weights) == len(moments) == len(counts):
        raise ValueError("expected weights, moments and a count for each gradient")
    cdef Job job
    _held = describe(&job, gradients)
    cdef Part *part
    cdef lf_update *own
    cdef cnp.ndarray old
    # Without moments, an update changes nothing that is there, so it can come before the check.
    cdef bint is_one_pass = rule == LF_DESCENT and norm_limit == INFINITY
    cdef double correction, total = 0 if is_one_pass else run_pass(&job, True, False, 2)
    cdef double gradient_scale = min(norm_limit / (total + 1e-6), 1)
    if not (total < INFINITY and min(total * gradient_scale, gradient_limit) < largest):
        return
    cdef Py_ssize_t index, slots = 2 if rule == LF_ADAM else 1
    updated = []
    for index in range(len(gradients)):
        part, old = &job.parts[index], weights[index]
        own = &part.update
        own[0] = lf_update(
            rule, data_of(old, &job, part.size), own.gradient, NULL, NULL, NULL,
            gradient_scale, gradient_limit, decay, shrink, rate, beta1, beta2, epsilon,
        )
        updated.append(new_array(old.ndim, old.shape, cnp.PyArray_TYPE(old)))
        own.updated = data_of(updated[index], &job, part.size)
        if rule in (LF_MOMENTUM, LF_NESTEROV, LF_ADAM):
            own.mean = data_of(moments[index], &job, slots * part.size)
            own.square = own.mean + part.size * job.kernels.itemsize
        if rule == LF_ADAM:
            # Both bias corrections fold into the rate and epsilon.
            correction = sqrt(1 - pow(beta2, counts[index]))
            own.rate *= correction / (1 - pow(beta1, counts[index]))
            own.epsilon *= correction
    if is_one_pass:
        total = run_pass(&job, True, True, 6)
        if total < INFINITY and min(total, gradient_limit) < largest:
            results += [total, updated]
    else:
        results += [total, updated]
        run_pass(&job, False, True, 12 if rule == LF_ADAM else 5)
