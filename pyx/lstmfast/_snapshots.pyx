"""Reading and replacing the weights of several layers at one moment.

Another thread or a signal handler can run wherever Python code does. None runs in these loops, so
a reader gets all the old weights or all the new. Without a GIL, the loops take turns on `guard`.
"""

cimport cython

cdef object guard = object()


@cython.final
cdef class Holder:
    """A layer's present weights."""

    def __cinit__(self, weights):
        self.held = weights

    @property
    def weights(self):
        with cython.critical_section(guard):
            return self.held


def swap(list holders not None, list weights not None):
    """Give each holder its new weights. Returns the old ones, whose finalizers can run only now."""
    cdef list replaced
    if len(weights) != len(holders):
        raise ValueError("expected weights for each holder")
    with cython.critical_section(guard):
        replaced = [(<Holder?>holder).held for holder in holders]
        for index in range(len(holders)):
            (<Holder>holders[index]).held = weights[index]
    return replaced


@cython.final
cdef class Snapshot:
    """The weights of a model's layers, and in `prepared`, whatever has been made from them."""

    def __cinit__(self, tuple holders not None):
        cdef list weights = [None] * len(holders)
        with cython.critical_section(guard):
            for index in range(len(holders)):
                weights[index] = (<Holder?>holders[index]).held
        self.holders, self.weights, self.prepared = holders, tuple(weights), {}

    def is_current(self):
        return is_current(<void *>self)
