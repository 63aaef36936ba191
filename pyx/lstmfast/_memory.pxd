cdef class Block:
    cdef char *data
    cdef size_t size
    cdef bint recurring


cdef Block take_block(Py_ssize_t size)
