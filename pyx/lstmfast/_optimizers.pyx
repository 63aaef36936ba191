"""Runs the optimiser kernels over all of a model's arrays at once, in fixed blocks."""

cimport numpy as cnp
from libc.math cimport hypot, pow, sqrt

from kernels cimport LF_ADAM, LF_DESCENT, LF_MOMENTUM, LF_NESTEROV, lf_kernels, lf_update

from ._memory cimport Block, take_block
from ._runtime cimport kernels_for, run_ranges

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
    # Where given, the job measures the blocks and updates nothing.
    double *norms


cdef void run_blocks(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef const Part *part = job.parts
    cdef Py_ssize_t block, start, stop
    for block in range(first, last):
        while block >= part.last_block:
            part += 1
        start = (block - part.first_block) * BLOCK
        stop = min(start + BLOCK, part.size)
        if job.norms:
            job.norms[block] = job.kernels.norm(
                part.update.gradient + start * job.kernels.itemsize, stop - start
            )
        else:
            job.kernels.update(&part.update, start, stop)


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
    job[0] = Job(kernels_for(gradients[0].itemsize), <Part *>parts.data, 0, 0, NULL)
    cdef Part *part = job.parts
    for gradient in gradients:
        part.size, part.first_block = gradient.size, job.blocks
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
    cdef Block norms = take_block(job.blocks * sizeof(double))
    cdef double total = 0
    cdef Py_ssize_t block
    job.norms = <double *>norms.data
    with nogil:
        run_ranges(run_blocks, &job, job.blocks, 2 * job.vectors)
        for block in range(job.blocks):
            total = hypot(total, job.norms[block])
    return total


def update(
    tuple gradients not None, tuple weights not None, tuple moments not None, tuple counts not None,
    list results not None, int rule, double rate, double decay, double shrink, double beta1,
    double beta2, double epsilon, double gradient_scale, double gradient_limit,
):
    """Moves each array's stacked moments in place, and appends its new weights to `results`.

    `counts` are each array's updates, this one included. Either all of it happens, or none.
    """
    if not 0 < len(gradients) == len(weights) == len(moments) == len(counts):
        raise ValueError("expected weights, moments and a count for each gradient")
    cdef Job job
    _held = describe(&job, gradients)
    cdef Part *part
    cdef lf_update *own
    cdef cnp.ndarray old
    cdef double correction
    cdef Py_ssize_t index, slots = 2 if rule == LF_ADAM else 1
    updated = []
    for index in range(len(gradients)):
        part, old = &job.parts[index], weights[index]
        own = &part.update
        own[0] = lf_update(
            rule, data_of(old, &job, part.size), own.gradient, NULL, NULL, NULL,
            gradient_scale, gradient_limit, decay, shrink, rate, beta1, beta2, epsilon,
        )
        updated.append(cnp.PyArray_EMPTY(old.ndim, old.shape, cnp.PyArray_TYPE(old), False))
        own.updated = data_of(updated[index], &job, part.size)
        if rule in (LF_MOMENTUM, LF_NESTEROV, LF_ADAM):
            own.mean = data_of(moments[index], &job, slots * part.size)
            own.square = own.mean + part.size * job.kernels.itemsize
        if rule == LF_ADAM:
            # Both bias corrections fold into the rate and epsilon.
            correction = sqrt(1 - pow(beta2, counts[index]))
            own.rate *= correction / (1 - pow(beta1, counts[index]))
            own.epsilon *= correction
    results += updated
    with nogil:
        run_ranges(run_blocks, &job, job.blocks, (12 if rule == LF_ADAM else 5) * job.vectors)
