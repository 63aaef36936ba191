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


cdef inline lf_sequences view_of(
    cnp.ndarray array, Py_ssize_t itemsize, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width
) except *:
    """The caller keeps `array` alive. Taking a memoryview would last longer than a small pass."""
    if array is None or array.ndim != 3 or cnp.PyArray_ISBYTESWAPPED(array) or (
        cnp.PyArray_TYPE(array) != <int>(cnp.NPY_FLOAT32 if itemsize == 4 else cnp.NPY_FLOAT64)
    ):
        raise ValueError(f"expected an array of {itemsize}-byte floats with three axes")
    if array.shape[0] != first or array.shape[1] != second or array.shape[2] != width:
        raise ValueError(f"expected an array of shape {(first, second, width)}")
    if first and second and width > 1 and array.strides[2] != itemsize:
        raise ValueError("expected an array whose last axis is contiguous")
    return lf_sequences(array.data, array.strides[0], array.strides[1])
