# Finding the few largest of a row of logits, with one pass of vectors over it.
#
# The row is folded into columns, and each column's largest number is its peak. A column with a
# low peak is never read again.

from libc.math cimport INFINITY

from kernels cimport lf_kernels, lf_rows

from ._views cimport real

cdef enum:
    LEAST_COLUMNS = 32

cdef struct Peaks:
    const lf_kernels *kernels
    Py_ssize_t classes, width
    # Each has room for `width` entries.
    char *heights
    Py_ssize_t *columns


cdef inline Py_ssize_t columns_for(Py_ssize_t classes, Py_ssize_t count) noexcept nogil:
    """The width at which to look for the `count` largest."""
    return min(classes, (count + LEAST_COLUMNS - 1) // LEAST_COLUMNS * LEAST_COLUMNS)


cdef inline real find_peaks(const Peaks *peaks, const real *logits) noexcept nogil:
    """Returns the largest logit, or NaN if there is one."""
    cdef Py_ssize_t column, width = peaks.width, rows = peaks.classes // width
    cdef real *heights = <real *>peaks.heights
    cdef real largest, value
    peaks.kernels.maximum_down(
        peaks.heights, NULL, lf_rows(<char *>logits, width * sizeof(real)), rows, width
    )
    for column in range(peaks.classes - rows * width):
        value = logits[rows * width + column]
        if value != value:
            return value
        heights[column] = max(heights[column], value)
    peaks.kernels.maximum_along(<char *>&largest, lf_rows(peaks.heights, 0), 1, width)
    return largest


cdef inline real reached_by(const real *heights, Py_ssize_t width, Py_ssize_t count) noexcept nogil:
    """A height that `count` of the peaks reach: the lowest among the best of so many groups."""
    cdef Py_ssize_t group, column
    cdef real best, lowest = INFINITY
    if count > width:
        return -INFINITY
    for group in range(count):
        best, column = heights[group], group + count
        while column < width:
            best, column = max(best, heights[column]), column + count
        lowest = min(lowest, best)
    return lowest


cdef inline Py_ssize_t list_from(
    const Peaks *peaks, const real *logits, real bar, Py_ssize_t *tokens
) noexcept nogil:
    """The tokens whose logit is at least `bar`, in rising order. Returns their count.

    `tokens` has room for all. The loops have no branch on a logit, which would be hard to predict.
    """
    cdef Py_ssize_t column, index, token, start = 0, live = 0, count = 0
    cdef Py_ssize_t width = peaks.width, classes = peaks.classes
    cdef Py_ssize_t *columns = peaks.columns
    cdef const real *heights = <const real *>peaks.heights
    for column in range(width):
        columns[live] = column
        live += heights[column] >= bar
    while live and start < classes:
        while live and start + columns[live - 1] >= classes:
            live -= 1
        for index in range(live):
            tokens[count] = token = start + columns[index]
            count += logits[token] >= bar
        start += width
    return count
