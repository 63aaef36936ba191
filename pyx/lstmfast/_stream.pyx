# cython: binding=False
"""A step of one or many streams: one call from Python through a whole model."""

cimport numpy as cnp

from ._calls cimport NO_AXIS, Latest, Signature, current
from ._sharing cimport clear_flag, test_and_set

cnp.import_array()


cdef class StreamCore:
    """The fast path of `Stream`. What it declines, `Stream` does from the start."""

    # Shared with the other streams that run the same plan.
    cdef public Latest _latest
    cdef public cnp.ndarray _flat_state
    # Only the thread that has set this may use or replace the two above.
    cdef int busy

    cdef inline int claim(self) except -1:
        if test_and_set(&self.busy):
            raise RuntimeError("the stream is in use by another thread, and takes a step at a time")
        return 0

    def __enter__(self):
        self.claim()

    def __exit__(self, *_):
        clear_flag(&self.busy)

    cdef inline object advance(self, x, Py_ssize_t steps, out):
        cdef Signature signature
        self.claim()
        try:
            signature = current(<void *>self._latest)
            if signature is None:
                return None
            if steps == NO_AXIS:
                return signature.step_once(x, self._flat_state, out)
            if steps > signature.most_rows:
                return None
            return signature.advance(x, self._flat_state, steps)
        finally:
            clear_flag(&self.busy)

    def step(self, x, out=None):
        """Advance by one input, frame or token id, and return that step's result.

        With `out`, a contiguous array of the model's dtype, nothing is allocated.
        """
        y = self.advance(x, NO_AXIS, out)
        return self._step_in_general(x, out) if y is None else y

    def run(self, chunk):
        """Advance by the steps on the first axis of `chunk`, and return each one's result."""
        y = None
        if cnp.PyArray_CheckExact(chunk) and cnp.PyArray_NDIM(chunk):
            y = self.advance(chunk, len(chunk), None)
        return self._run_in_general(chunk) if y is None else y


cdef class Claim:
    """Holds several streams against other threads while it is entered."""

    cdef tuple streams
    cdef Py_ssize_t claimed

    def __cinit__(self, tuple streams not None):
        self.streams = streams

    def __enter__(self):
        cdef StreamCore stream
        cdef Py_ssize_t row
        try:
            for row, given in enumerate(self.streams):
                if not isinstance(given, StreamCore):
                    raise TypeError(f"streams[{row}] must be a stream, got {given!r:.60}")
                stream = given
                if stream.busy and stream in self.streams[:row]:
                    raise ValueError(f"streams must each be given once, got streams[{row}] twice")
                stream.claim()
                self.claimed += 1
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        while self.claimed:
            self.claimed -= 1
            clear_flag(&(<StreamCore>self.streams[self.claimed]).busy)

    def shared(self):
        """Their plan and their flat states, or None unless they all run one current plan."""
        cdef StreamCore stream, first = self.streams[0] if self.claimed else None
        cdef Signature signature = None if first is None else current(<void *>first._latest)
        cdef list states = []
        if signature is None:
            return None
        for stream in self.streams:
            if stream._latest is not first._latest:
                return None
            states.append(stream._flat_state)
        return signature, states


include "stream/many.pxi"
include "stream/sampling.pxi"
include "stream/generation.pxi"
