# From `best`, the (batch, time) likeliest classes, to each sequence's labels.

cdef const Py_ssize_t *classes_in(cnp.ndarray best) except NULL:
    if not is_plain(best, 2, cnp.NPY_INTP):
        raise ValueError("expected a class for each frame")
    return <Py_ssize_t *>best.data


def first_not_finite(cnp.ndarray frames not None, cnp.ndarray best not None, lengths):
    """The sequence, the step and the logit of the first live frame whose best is not finite."""
    cdef const Py_ssize_t *classes = classes_in(best)
    cdef Py_ssize_t row, step, itemsize = frames.itemsize, steps = best.shape[1]
    cdef lf_sequences logits = view_of(
        frames, itemsize, best.shape[0], steps, (<object>frames).shape[frames.ndim - 1]
    )
    cdef const Py_ssize_t *ends = lengths_of(lengths, best.shape[0])
    cdef const char *logit
    cdef double largest
    for row in range(best.shape[0]):
        for step in range(length_of(ends, row, steps)):
            logit = logits.data + row * logits.sequence_stride + step * logits.time_stride
            logit += classes[row * steps + step] * itemsize
            largest = (<float *>logit)[0] if itemsize == 4 else (<double *>logit)[0]
            if not isfinite(largest):
                return row, step, largest


cdef inline bint begins_label(
    const Py_ssize_t *classes, Py_ssize_t step, Py_ssize_t blank
) noexcept:
    return classes[step] != blank and (step == 0 or classes[step] != classes[step - 1])


def collapse(cnp.ndarray best not None, lengths, Py_ssize_t blank):
    """Each sequence's labels, with repeats merged and blanks dropped, and their first frames."""
    cdef const Py_ssize_t *classes = classes_in(best)
    cdef const Py_ssize_t *ends = lengths_of(lengths, best.shape[0])
    cdef Py_ssize_t row, step, length
    cdef cnp.npy_intp count
    cdef cnp.ndarray own_labels, own_starts
    cdef list labels = [], starts = []
    for row in range(best.shape[0]):
        count, length = 0, length_of(ends, row, best.shape[1])
        for step in range(length):
            count += begins_label(classes, step, blank)
        own_labels = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INTP)
        own_starts = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INTP)
        for step in reversed(range(length)):
            if begins_label(classes, step, blank):
                count -= 1
                (<Py_ssize_t *>own_labels.data)[count] = classes[step]
                (<Py_ssize_t *>own_starts.data)[count] = step
        labels.append(own_labels)
        starts.append(own_starts)
        classes += best.shape[1]
    return labels, starts
