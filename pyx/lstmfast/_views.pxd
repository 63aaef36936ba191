# Callers' arrays, checked and turned into the pointers and strides that kernels take.

from kernels cimport lf_sequences

ctypedef fused real:
    float
    double


cdef inline lf_sequences checked_view(
    const real[:, :, :] view, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width
) except *:
    if view is None or (view.shape[0], view.shape[1], view.shape[2]) != (first, second, width):
        raise ValueError(f"expected an array of shape {(first, second, width)}")
    if first and second and width > 1 and view.strides[2] != sizeof(real):
        raise ValueError("expected an array whose last axis is contiguous")
    return lf_sequences(<char *>&view[0, 0, 0], view.strides[0], view.strides[1])


cdef inline lf_sequences view_of(
    array, Py_ssize_t itemsize, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width
) except *:
    """The caller keeps `array` alive."""
    if itemsize == 4:
        return checked_view[float](array, first, second, width)
    return checked_view[double](array, first, second, width)


cdef inline Py_ssize_t length_of(
    const Py_ssize_t[::1] lengths, Py_ssize_t sequence, Py_ssize_t steps
) noexcept nogil:
    """Clamped, since another thread could change the array after it was checked."""
    return steps if lengths is None else max(0, min(lengths[sequence], steps))
