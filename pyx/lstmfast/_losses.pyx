"""Runs the loss kernels over fixed blocks, whose sums it adds in order whatever the team."""

from kernels cimport (
    LF_ABSOLUTE, LF_HUBER, LF_LOGISTIC, LF_QUANTILE, LF_SOFTMAX, LF_SQUARED, lf_kernels, lf_loss
)

from ._memory cimport Block, take_block
from ._runtime cimport kernels_for, run_ranges
from ._views cimport real

SQUARED, ABSOLUTE, HUBER, QUANTILE = LF_SQUARED, LF_ABSOLUTE, LF_HUBER, LF_QUANTILE
LOGISTIC, SOFTMAX = LF_LOGISTIC, LF_SOFTMAX

# Few enough outputs to sum accurately in float32.
cdef Py_ssize_t BLOCK_OUTPUTS = 2048

cdef struct Job:
    double (*kernel)(const lf_loss *, ptrdiff_t, ptrdiff_t) noexcept nogil
    lf_loss loss
    Py_ssize_t items, block_items
    double *sums


cdef void run_blocks(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef Py_ssize_t block, size = job.block_items
    for block in range(first, last):
        job.sums[block] = job.kernel(&job.loss, block * size, min((block + 1) * size, job.items))


cdef char *checked_data(const real[::1] view, Py_ssize_t count) except NULL:
    if view.shape[0] != count:
        raise ValueError(f"expected {count} elements, got {view.shape[0]}")
    return <char *>&view[0]


cdef char *data_of(array, Py_ssize_t itemsize, Py_ssize_t count) except? NULL:
    if array is None:
        return NULL
    if itemsize == 4:
        return checked_data[float](array, count)
    return checked_data[double](array, count)


def evaluate(
    int kind, outputs not None, targets, weights, gradient not None, Py_ssize_t classes,
    double uniform_weight, double setting=0, settings=None,
):
    """Fills `gradient` and returns the weighted sum. The arrays are flat, as `lf_loss` has them."""
    cdef const lf_kernels *kernels = kernels_for(outputs.itemsize)
    cdef Py_ssize_t size = len(outputs), itemsize = kernels.itemsize
    cdef const Py_ssize_t[::1] labels
    if classes < 1 or (kind != LF_SOFTMAX and (classes > 1 or targets is None)):
        raise ValueError("expected classes for a softmax, or else targets")

    cdef Job job
    job.items, job.block_items = size // classes, max(BLOCK_OUTPUTS // classes, 1)
    if job.block_items > kernels.lanes:
        job.block_items -= job.block_items % kernels.lanes
    job.kernel = kernels.cross_entropy if kind == LF_SOFTMAX else kernels.pointwise_loss
    job.loss = lf_loss(
        kind, classes, data_of(outputs, itemsize, size), NULL,
        data_of(weights, itemsize, job.items), data_of(settings, itemsize, size),
        data_of(gradient, itemsize, size), uniform_weight, setting,
    )
    if kind != LF_SOFTMAX:
        job.loss.targets = data_of(targets, itemsize, size)
    elif targets is not None:
        labels = targets
        if labels.shape[0] != job.items:
            raise ValueError("expected one label for each row")
        job.loss.targets = <const char *>&labels[0]

    cdef Py_ssize_t block, blocks = (job.items + job.block_items - 1) // job.block_items
    cdef Block sums = take_block(blocks * sizeof(double))
    cdef double total = 0, per_vector = 20 if kind in (LF_SOFTMAX, LF_LOGISTIC) else 4
    job.sums = <double *>sums.data
    with nogil:
        run_ranges(run_blocks, &job, blocks, per_vector * size / kernels.lanes)
        for block in range(blocks):
            total += job.sums[block]
    return total
