# From the axes of callers' arrays to those of a plan's, and back.

@cython.final
cdef class Layout:
    """The caller's axes before the features, and how they map to (batch, time)."""

    cdef readonly tuple leading
    cdef readonly bint time_major, is_single

    def __cinit__(self, tuple leading not None, bint time_major):
        self.leading, self.time_major, self.is_single = leading, time_major, len(leading) == 1

    cpdef to_plan(self, array, bint pooled=False):
        if len(self.leading) == 2:
            return array.swapaxes(0, 1) if self.time_major and not pooled else array
        if self.is_single:
            return array[None]
        return array.reshape(1, prod(self.leading), *array.shape[len(self.leading):])

    cpdef to_caller(self, array, bint pooled=False):
        if len(self.leading) == 2:
            return array.swapaxes(0, 1) if self.time_major and not pooled else array
        return array[0, ...] if self.is_single else array.reshape(self.leading + array.shape[2:])

    cpdef results(self, dict named, dict arrays):
        """The array of one value, or a dict of several. One that has no array gives None."""
        cdef dict results = {}
        for name, value in named.items():
            array = arrays.get(value)
            if array is not None:
                array = self.to_caller(array, <Rows>value.rows < PER_STEP)
            if len(named) == 1:
                return array
            results[name] = array
        return results
