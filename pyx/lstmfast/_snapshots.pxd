from ._sharing cimport items_of, size_of


cdef class Holder:
    cdef object held


cdef class Snapshot:
    cdef tuple holders
    cdef readonly tuple weights
    cdef readonly dict prepared


cdef inline bint is_current(void *snapshot) noexcept:
    """It needs no lock, as it only compares addresses, and the snapshot keeps its own in use."""
    cdef void **holders = items_of(<void *>(<Snapshot>snapshot).holders)
    cdef void **weights = items_of(<void *>(<Snapshot>snapshot).weights)
    cdef Py_ssize_t index
    for index in range(size_of(<void *>(<Snapshot>snapshot).holders)):
        if <void *>(<Holder>holders[index]).held != weights[index]:
            return False
    return True
