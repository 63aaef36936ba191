# The sum, mean and maximum over time. With a mask, the live steps have been moved to the front.

cdef enum:
    # As in include/reductions.h.
    POOL_RUN = 128


cdef void go_on_with_mean(
    const lf_kernels *kernels, real *mean, double *total, lf_rows x, Py_ssize_t done,
    Py_ssize_t length, Py_ssize_t width,
) noexcept nogil:
    """After `done` steps, in the order of `sum_down`: each run in x's type, the runs in doubles."""
    cdef real *run = <real *>(total + width)
    cdef Py_ssize_t index, count, end = done + length
    if done == 0:
        memset(total, 0, width * (sizeof(double) + sizeof(real)))
    while done < end:
        count = min(end - done, POOL_RUN - done % POOL_RUN)
        kernels.copy(lf_rows(<char *>run, 0), x, count, width, True)
        x.data += count * x.stride
        done += count
        for index in range(width if done % POOL_RUN == 0 else 0):
            total[index] += run[index]
            run[index] = 0
    for index in range(width):
        mean[index] = <real>(total[index] + run[index]) / <real>end


@cython.final
cdef class PoolJob(KernelJob):
    """The inputs are x and a mask. The tape of a maximum has the step of each feature's winner.

    A window after the first goes on from the output, or for a mean from the sums in a second one.
    """

    cdef bint is_maximum, is_sum
    cdef int64_t *winners

    def __cinit__(self, target, rows, operands, keys, settings):
        self.is_maximum, self.is_sum = settings[0] == "max", settings[0] == "sum"

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef Py_ssize_t width = self.outputs[0].width
        if self.tape_key is not None:
            if not self.backward:
                objects[self.tape_key] = np.zeros((call.batch, width), np.int64)
            self.winners = <int64_t *>cnp.PyArray_DATA(<cnp.ndarray?>objects[self.tape_key])
        return self.shared(call, 2, width * self.kernels.itemsize)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t sequence, length
        for sequence in range(first, last):
            length = count_live(
                self.kernels, rows_at(call, self.inputs[1], sequence, 0),
                length_in(call, self.rows, sequence),
            )
            if self.backward:
                self.share_out(call, sequence, length)
            else:
                self.pool(call, sequence, length, scratch)

    cdef void pool(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t length, char *scratch
    ) noexcept nogil:
        cdef const lf_kernels *kernels = self.kernels
        cdef Py_ssize_t width = self.outputs[0].width, done = 0 if self.is_sum else call.first_step
        cdef lf_rows x = rows_at(call, self.inputs[0], sequence, 0)
        cdef char *y = rows_at(call, self.outputs[0], sequence, 0).data
        cdef double *sums = <double *>rows_at(call, self.outputs[1], sequence, 0).data
        if length == 0:
            kernels.copy(lf_rows(y, 0), ZEROS, done == 0, width, False)
        elif self.is_maximum and done:
            kernels.maximum_down(scratch, NULL, x, length, width)
            kernels.maximum_down(y, NULL, lf_rows(y, scratch - y), 2, width)
        elif self.is_maximum:
            kernels.maximum_down(
                y, self.winners + sequence * width if self.winners else NULL, x, length, width
            )
        elif sums == NULL:
            kernels.sum_down(y, x, length, width, 1 if self.is_sum else length)
        elif kernels.itemsize == 4:
            go_on_with_mean[float](kernels, <float *>y, sums, x, done, length, width)
        else:
            go_on_with_mean[double](kernels, <double *>y, sums, x, done, length, width)

    cdef void share_out(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t length
    ) noexcept nogil:
        cdef const lf_kernels *kernels = self.kernels
        cdef Py_ssize_t index, offset, width = self.outputs[0].width
        cdef Py_ssize_t filled = 0 if self.is_maximum else length
        cdef lf_rows dy = rows_at(call, self.d_outputs[0], sequence, 0)
        cdef lf_rows dx = rows_at(call, self.d_inputs[0], sequence, 0)
        kernels.copy(
            lf_rows(dx.data + filled * dx.stride, dx.stride), ZEROS,
            steps_in(call, self.rows) - filled, width, False,
        )
        if filled:
            kernels.sum_down(dx.data, dy, 1, width, 1 if self.is_sum else length)
            kernels.copy(
                lf_rows(dx.data + dx.stride, dx.stride), lf_rows(dx.data, 0), length - 1, width,
                False,
            )
        for index in range(width if self.is_maximum and length else 0):
            offset = index * kernels.itemsize
            set_number(
                kernels, dx.data + self.winners[sequence * width + index] * dx.stride + offset,
                number_at(kernels, dy.data + offset),
            )
