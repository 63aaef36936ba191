"""A list of sequences as one batch, without Python for each."""

cimport numpy as cnp
from libc.string cimport memcpy

from ._views cimport is_plain

cnp.import_array()


def pad_alike(sequences):
    """A zero-padded (batch, time, ...) array and the lengths.

    None unless it is a list of contiguous arrays of numbers that differ only in their lengths.
    """
    if type(sequences) not in (list, tuple) or not sequences:
        return None
    cdef tuple items = tuple(sequences)
    if not cnp.PyArray_CheckExact(items[0]):
        return None
    cdef cnp.ndarray array, first = items[0]
    cdef int axis, ndim = first.ndim, type_number = cnp.PyArray_TYPE(first)
    if not (0 < ndim < 64 and (cnp.PyArray_ISFLOAT(first) or cnp.PyArray_ISINTEGER(first))):
        return None
    cdef cnp.npy_intp shape[64]
    cdef Py_ssize_t index, step_bytes = first.itemsize
    shape[0], shape[1] = len(items), 0
    for axis in range(1, ndim):
        shape[axis + 1] = first.shape[axis]
        step_bytes *= first.shape[axis]
    cdef cnp.ndarray lengths = cnp.PyArray_SimpleNew(1, shape, cnp.NPY_INTP)
    cdef Py_ssize_t *own_lengths = <Py_ssize_t *>lengths.data
    for index in range(len(items)):
        if not is_plain(items[index], ndim, type_number):
            return None
        array = <cnp.ndarray>items[index]
        for axis in range(1, ndim):
            if array.shape[axis] != shape[axis + 1]:
                return None
        own_lengths[index] = array.shape[0]
        shape[1] = max(shape[1], array.shape[0])
    cdef cnp.ndarray padded = cnp.PyArray_ZEROS(ndim + 1, shape, type_number, False)
    for index in range(len(items)):
        memcpy(
            padded.data + index * shape[1] * step_bytes, (<cnp.ndarray>items[index]).data,
            own_lengths[index] * step_bytes,
        )
    return padded, lengths
