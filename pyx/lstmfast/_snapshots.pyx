"""Reading and replacing the weights of several layers at one moment.

Another thread or a signal handler can run wherever Python code does. None runs in these loops, so
a reader needs no lock, and gets all the old weights or all the new.
"""

cimport cython


@cython.final
cdef class Holder:
    """A layer's present weights."""

    def __cinit__(self, weights):
        self.weights = weights


def swap(list holders not None, list weights not None):
    """Give each holder its new weights. Returns the old ones, whose finalizers can run only now."""
    cdef list replaced = [(<Holder?>holder).weights for holder in holders]
    if len(weights) != len(holders):
        raise ValueError("expected weights for each holder")
    for index in range(len(holders)):
        (<Holder>holders[index]).weights = weights[index]
    return replaced


@cython.final
cdef class Snapshot:
    """The weights of a model's layers, and in `prepared`, whatever has been made from them."""

    def __cinit__(self, tuple holders not None):
        cdef list weights = [None] * len(holders)
        for index in range(len(holders)):
            weights[index] = (<Holder?>holders[index]).weights
        self.holders, self.weights, self.prepared = holders, tuple(weights), {}

    def is_current(self):
        return is_current(self)
