"""An estimator's series, from raw numbers to the standardised views that its network reads.

All arithmetic is in float64, where a small signal on a large level survives.
"""

cimport cython
cimport numpy as cnp
from cython cimport floating
from libc.math cimport fabs, isnan, sqrt
from libc.string cimport memset

from ._runtime cimport run_ranges

cnp.import_array()

VIEWS = ("values", "differences", "shape")
# A deviation below this share of the mean is only its rounding.
cdef double rounding = 1e-13
ROUNDING = rounding

cdef enum:
    VALUES, DIFFERENCES, SHAPE, VIEW_COUNT

cdef enum:
    # A pass down a sample takes so many channels, whose moments stay on the stack.
    CHANNELS = 32
    CYCLES_A_NUMBER = 4

ctypedef fused result:
    float
    double

# Samples lie `places[sample]` rows into an array, or without `places` evenly apart.
cdef struct Samples:
    char *data
    const Py_ssize_t *places
    Py_ssize_t sample_stride, step_stride, channel_stride, itemsize

cdef struct Job:
    Samples source, target
    # Without `lengths`, all have `steps`. With `is_padded`, the target has that many for each.
    const Py_ssize_t *lengths
    Py_ssize_t steps, channels, view_count
    bint is_padded
    int views[VIEW_COUNT]
    # Each has a row of channels for each view.
    const double *means
    const double *factors
    double limit


cdef inline char *sample_at(Samples samples, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t place = samples.places[index] if samples.places else index
    return samples.data + place * samples.sample_stride


cdef void measure(
    Samples source, const floating *x, Py_ssize_t steps, Py_ssize_t count, double *means,
    double *factors,
) noexcept nogil:
    """One sample's means, and the inverses of its deviations."""
    cdef Py_ssize_t step, channel
    cdef double total, mean, value
    cdef const char *column
    for channel in range(count):
        column, total = <const char *>x + channel * source.channel_stride, 0
        for step in range(steps):
            total += (<const floating *>(column + step * source.step_stride))[0]
        mean, total = total / steps, 0
        for step in range(steps):
            value = (<const floating *>(column + step * source.step_stride))[0] - mean
            total += value * value
        total = sqrt(total / steps)
        means[channel], factors[channel] = mean, 1 / total if total > rounding * fabs(mean) else 1


cdef void write_views(
    const Job *job, const floating *x, result *y, Py_ssize_t steps
) noexcept nogil:
    cdef Samples source = job.source
    cdef Py_ssize_t first = 0, count, index, channel, width = job.view_count * job.channels
    cdef double[CHANNELS] before, factors
    cdef double value, given, limit = job.limit
    cdef const double *means
    cdef const double *scales
    cdef const char *row
    cdef result *target
    cdef int view
    while first < job.channels:
        count = min(job.channels - first, <Py_ssize_t>CHANNELS)
        for index in range(job.view_count):
            # Each view is (x − before) · factors.
            view, row = job.views[index], <const char *>x + first * source.channel_stride
            for channel in range(count):
                given = (<const floating *>(row + channel * source.channel_stride))[0]
                before[channel], factors[channel] = given if view == DIFFERENCES else 0, 1
            if view == SHAPE:
                measure(source, <const floating *>row, steps, count, before, factors)
            target = y + index * job.channels + first
            means, scales = job.means + (target - y), job.factors + (target - y)
            for _ in range(steps):
                for channel in range(count):
                    given = (<const floating *>(row + channel * source.channel_stride))[0]
                    value = (given - before[channel]) * factors[channel] - means[channel]
                    target[channel] = <result>max(min(value * scales[channel], limit), -limit)
                    if view == DIFFERENCES:
                        before[channel] = given
                row, target = row + source.step_stride, target + width
        first += count


cdef void write_samples(void *argument, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const Job *job = <Job *>argument
    cdef Py_ssize_t index, steps, size = job.target.step_stride
    cdef char *x
    cdef char *y
    for index in range(first, last):
        x, y = sample_at(job.source, index), sample_at(job.target, index)
        steps = job.lengths[index] if job.lengths else job.steps
        if job.is_padded:
            memset(y + steps * size, 0, (job.steps - steps) * size)
        if steps == 0:
            continue
        if job.source.itemsize == 4 and job.target.itemsize == 4:
            write_views(job, <const float *>x, <float *>y, steps)
        elif job.source.itemsize == 4:
            write_views(job, <const float *>x, <double *>y, steps)
        elif job.target.itemsize == 4:
            write_views(job, <const double *>x, <float *>y, steps)
        else:
            write_views(job, <const double *>x, <double *>y, steps)


cdef cnp.ndarray as_floats(cnp.ndarray array):
    """In float32 if it is so, and otherwise in float64."""
    cdef int number = cnp.PyArray_TYPE(array)
    if number != cnp.NPY_FLOAT32:
        number = cnp.NPY_FLOAT64
    if number == cnp.PyArray_TYPE(array) and cnp.PyArray_ISBEHAVED_RO(array):
        return array
    return cnp.PyArray_FROM_OTF(array, number, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef bint are_finite(cnp.ndarray batch) noexcept:
    cdef Py_ssize_t sample, step
    cdef const char *place
    cdef bint is_single = cnp.PyArray_ITEMSIZE(batch) == 4, found = True
    cdef double value
    for sample in range(batch.shape[0]):
        for step in range(batch.shape[1]):
            place = cnp.PyArray_BYTES(batch) + sample * batch.strides[0] + step * batch.strides[1]
            for _ in range(batch.shape[2]):
                value = (<const float *>place)[0] if is_single else (<const double *>place)[0]
                found &= value - value == 0
                place += batch.strides[2]
    return found


cdef int check_samples(
    const Py_ssize_t[::1] starts, const Py_ssize_t[::1] lengths, Py_ssize_t rows
) except -1:
    cdef Py_ssize_t index
    if len(starts) != len(lengths):
        raise ValueError("each sample needs a start and a length")
    for index in range(len(starts)):
        if not (0 <= starts[index] <= rows and 0 <= lengths[index] <= rows - starts[index]):
            raise ValueError("a sample lies outside the values")
    return 0


@cython.final
cdef class Views:
    """Some of `VIEWS` side by side, less `mean`, over `scale`, and within ±`limit`.

    `mean` and `scale` are (views, channels). "differences" are zero at a sample's first step, and
    "shape" is each sample standardised by its own mean and deviation.
    """

    cdef Job job
    cdef cnp.ndarray means, factors
    cdef int type_number

    def __cinit__(self, views, mean, scale, dtype, double limit):
        flags = cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY
        self.means = cnp.PyArray_FROM_OTF(mean, cnp.NPY_FLOAT64, flags)
        self.factors = cnp.PyArray_FROM_OTF(1 / scale, cnp.NPY_FLOAT64, flags)
        if not (mean.shape == scale.shape and mean.ndim == 2 and len(mean) == len(views) <= 3):
            raise ValueError("mean and scale must have a row for each view")
        self.type_number = cnp.NPY_FLOAT32 if dtype == "float32" else cnp.NPY_FLOAT64
        self.job.view_count, self.job.channels = mean.shape
        for index, view in enumerate(views):
            self.job.views[index] = VIEWS.index(view)
        self.job.means = <double *>cnp.PyArray_DATA(self.means)
        self.job.factors, self.job.limit = <double *>cnp.PyArray_DATA(self.factors), limit

    def of_batch(self, cnp.ndarray batch not None):
        """(samples, steps, width), of (samples, steps, channels). None unless all are finite."""
        cdef Job job = self.job
        batch = self.read(&job, batch, 3)
        if not are_finite(batch):
            return None
        job.steps = batch.shape[1]
        return self.run(&job, batch.shape[0], batch.shape[0] * job.steps, True)

    def of_samples(
        self, cnp.ndarray values not None, const Py_ssize_t[::1] starts not None,
        const Py_ssize_t[::1] lengths not None, bint is_padded,
    ):
        """Of finite samples within (rows, channels).

        The result is (samples, longest, width), or else has their steps end to end.
        """
        cdef Job job = self.job
        cdef Py_ssize_t index, rows = 0, count = len(starts)
        cdef cnp.ndarray places = cnp.PyArray_EMPTY(1, <cnp.npy_intp *>&count, cnp.NPY_INTP, False)
        values = self.read(&job, values, 2)
        check_samples(starts, lengths, values.shape[0])
        for index in range(count):
            (<Py_ssize_t *>cnp.PyArray_DATA(places))[index] = rows
            rows, job.steps = rows + lengths[index], max(job.steps, lengths[index])
        job.source.places, job.lengths = &starts[0], &lengths[0]
        if not is_padded:
            job.target.places = <Py_ssize_t *>cnp.PyArray_DATA(places)
        return self.run(&job, count, rows, is_padded)

    cdef cnp.ndarray read(self, Job *job, cnp.ndarray array, int ndim):
        if array.ndim != ndim or array.shape[ndim - 1] != job.channels:
            raise ValueError(f"the series must have {ndim} axes and {job.channels} channels")
        array = as_floats(array)
        job.source = Samples(
            cnp.PyArray_BYTES(array), NULL, array.strides[0], array.strides[ndim - 2],
            array.strides[ndim - 1], cnp.PyArray_ITEMSIZE(array),
        )
        return array

    cdef cnp.ndarray run(self, Job *job, Py_ssize_t count, Py_ssize_t rows, bint is_padded):
        cdef Py_ssize_t width = job.view_count * job.channels
        cdef cnp.npy_intp[3] shape = [count, job.steps if is_padded else rows, width]
        cdef cnp.ndarray target = cnp.PyArray_EMPTY(
            2 + is_padded, &shape[not is_padded], self.type_number, False
        )
        job.is_padded, job.target.itemsize = is_padded, cnp.PyArray_ITEMSIZE(target)
        job.target.data = cnp.PyArray_BYTES(target)
        job.target.step_stride = width * job.target.itemsize
        job.target.sample_stride = job.target.step_stride * (job.steps if is_padded else 1)
        with nogil:
            run_ranges(write_samples, job, count, <double>CYCLES_A_NUMBER * rows * width)
        return target


def fill_holes(
    const floating[:, :] values, const Py_ssize_t[::1] lengths, const double[::1] first_values,
    const Py_ssize_t[::1] flagged, floating[:, ::1] filled,
):
    """Each NaN takes the value before it in its sample, or else its channel's first value.

    `filled` has a further channel for each of `flagged`, which is 1 where that was NaN.
    """
    cdef Py_ssize_t sample, step, channel, row = 0, channels = values.shape[1]
    cdef floating value
    if not (
        filled.shape[0] == values.shape[0] and filled.shape[1] == channels + len(flagged)
        and len(first_values) == channels
    ):
        raise ValueError(f"the first values and the flags do not fit {channels} channels")
    for channel in range(len(flagged)):
        if not 0 <= flagged[channel] < channels:
            raise ValueError(f"there is no channel {flagged[channel]} to flag")
    for sample in range(len(lengths)):
        for step in range(min(lengths[sample], values.shape[0] - row)):
            for channel in range(channels):
                value = values[row, channel]
                if isnan(value):
                    value = filled[row - 1, channel] if step else <floating>first_values[channel]
                filled[row, channel] = value
            for channel in range(len(flagged)):
                filled[row, channels + channel] = isnan(values[row, flagged[channel]]) != 0
            row += 1
