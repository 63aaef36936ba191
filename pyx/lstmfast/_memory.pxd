cdef class Block:
    cdef char *data
    # What was asked for. A recycled block may have more, which is not for use.
    cdef Py_ssize_t size
    cdef size_t capacity
    cdef bint recurring


cdef Block take_block(Py_ssize_t size)
