cdef class Holder:
    cdef readonly object weights


cdef class Snapshot:
    cdef tuple holders
    cdef readonly tuple weights
    cdef readonly dict prepared


cdef inline bint is_current(Snapshot snapshot) noexcept:
    cdef Py_ssize_t index
    for index in range(len(snapshot.holders)):
        if (<Holder>snapshot.holders[index]).weights is not snapshot.weights[index]:
            return False
    return True
