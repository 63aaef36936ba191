# Callers' arrays, checked and turned into the pointers and strides that kernels take.

cimport numpy as cnp

from kernels cimport lf_sequences

ctypedef fused real:
    float
    double


cdef inline bint is_plain(value, int ndim, int type_number) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == ndim
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == type_number
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    )


cdef inline lf_sequences checked(
    const void *data, const Py_ssize_t *shape, const Py_ssize_t *strides, Py_ssize_t itemsize,
    Py_ssize_t first, Py_ssize_t second, Py_ssize_t width,
) except *:
    if shape[0] != first or shape[1] != second or shape[2] != width:
        raise ValueError(f"expected an array of shape {(first, second, width)}")
    if first and second and width > 1 and strides[2] != itemsize:
        raise ValueError("expected an array whose last axis is contiguous")
    return lf_sequences(<char *>data, strides[0], strides[1])


cdef inline lf_sequences checked_view(
    const real[:, :, :] view, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width
) except *:
    if view is None:
        raise ValueError("expected an array, got None")
    return checked(&view[0, 0, 0], view.shape, view.strides, sizeof(real), first, second, width)


cdef inline lf_sequences view_of(
    cnp.ndarray array, Py_ssize_t itemsize, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width
) except *:
    """The caller keeps `array` alive. Taking a memoryview would last longer than a small pass."""
    if array is None or array.ndim != 3 or cnp.PyArray_ISBYTESWAPPED(array) or (
        cnp.PyArray_TYPE(array) != <int>(cnp.NPY_FLOAT32 if itemsize == 4 else cnp.NPY_FLOAT64)
    ):
        raise ValueError(f"expected an array of {itemsize}-byte floats with three axes")
    return checked(
        array.data, <Py_ssize_t *>array.shape, <Py_ssize_t *>array.strides, itemsize, first, second,
        width,
    )


cdef inline Py_ssize_t length_of(
    const Py_ssize_t[::1] lengths, Py_ssize_t sequence, Py_ssize_t steps
) noexcept nogil:
    """Clamped, since another thread could change the array after it was checked."""
    return steps if lengths is None else max(0, min(lengths[sequence], steps))
