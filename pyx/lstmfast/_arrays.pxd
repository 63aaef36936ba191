# New arrays for results. The module that uses this must call `import_array`.

cimport numpy as cnp

from ._memory cimport Block, take_block

cdef enum:
    # When a loop frees several arrays of these sizes at once, malloc gives their pages back to the
    # system, and faulting them in again takes longer than a pass over them.
    MIN_POOLED_BYTES = 1 << 16
    MAX_POOLED_BYTES = 1 << 25


cdef inline cnp.ndarray new_array(int ndim, cnp.npy_intp *shape, int type_number):
    """Contiguous and not filled. A middling one lies in the pool's memory, which is aligned."""
    cdef double size = 4 if type_number == cnp.NPY_FLOAT32 else 8
    cdef int axis
    for axis in range(ndim):
        size *= shape[axis]
    if not MIN_POOLED_BYTES <= size <= MAX_POOLED_BYTES:
        return cnp.PyArray_SimpleNew(ndim, shape, type_number)
    cdef Block block = take_block(<Py_ssize_t>size)
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(ndim, shape, type_number, block.data)
    cnp.set_array_base(array, block)
    return array
