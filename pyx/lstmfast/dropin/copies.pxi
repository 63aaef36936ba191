# Copies of a module's weights, which its packed form is made from and is checked against.

cdef cnp.ndarray dense_view(tensor):
    cdef cnp.ndarray array = as_array(tensor)
    return array if cnp.PyArray_IS_C_CONTIGUOUS(array) else as_array(tensor.contiguous())


cdef cnp.ndarray pooled_copy(cnp.ndarray array):
    """Fresh pages cost several times the copy, so the memory comes from the pool."""
    cdef Block block = take_block(cnp.PyArray_NBYTES(array))
    cdef cnp.ndarray copy = cnp.PyArray_SimpleNewFromData(
        array.ndim, array.shape, cnp.PyArray_TYPE(array), block.data
    )
    cnp.set_array_base(copy, block)
    memcpy(block.data, array.data, cnp.PyArray_NBYTES(array))
    return copy


def copies_of(tensors):
    return [pooled_copy(dense_view(tensor)) for tensor in tensors]


def are_unchanged(tensors, list copies not None):
    """Byte for byte. A tensor's version counter misses edits through `.data` and NumPy."""
    cdef cnp.ndarray array, copy
    for tensor, copy in zip(tensors, copies, strict=True):
        array = dense_view(tensor)
        if not are_alike(array, copy) or memcmp(array.data, copy.data, cnp.PyArray_NBYTES(copy)):
            return False
    return True


cdef inline bint are_alike(cnp.ndarray first, cnp.ndarray second) noexcept:
    return cnp.PyArray_SAMESHAPE(first, second) and (
        cnp.PyArray_TYPE(first) == cnp.PyArray_TYPE(second)
    )


def joined_biases(cnp.ndarray first not None, cnp.ndarray second not None, Py_ssize_t apart):
    """Of two copies: their sum, but for the last `apart` entries, which are the first's."""
    cdef Py_ssize_t shared = cnp.PyArray_SIZE(first) - apart
    if not (are_alike(first, second) and first.ndim == 1 and 0 <= apart and 0 < shared):
        raise ValueError("the two biases must be vectors with an entry for each gate's unit")
    cdef cnp.ndarray total = pooled_copy(first)
    kernels_for(cnp.PyArray_ITEMSIZE(first)).copy(
        lf_rows(total.data, 0), lf_rows(second.data, 0), 1, shared, True
    )
    return total
