# cython: binding=False
"""From named arrays to a plan's slots and back, without the interpreter in between."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp, memcpy

from kernels cimport lf_sequences

from ._executor cimport Plan, Workspace

cnp.import_array()

# Up to here, a float32 holds every integer.
cdef double MAX_EXACT_INTEGER = 1 << 24


@cython.final
cdef class Port:
    """An input or an output of a plan.

    With `fixed`, it is an input whose value the plan was made for, and it has no slot.
    """

    cdef readonly str name
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef cnp.ndarray fixed
    cdef int slot, type_number, ndim
    cdef Py_ssize_t size
    # The count of streams, where there are several, and then the shape.
    cdef cnp.npy_intp dims[65]

    def __cinit__(self, str name, tuple shape not None, dtype, int slot, cnp.ndarray fixed=None):
        if len(shape) >= 64:
            raise ValueError(f"{name} must have fewer than 64 axes, got {len(shape)}")
        self.name, self.shape, self.dtype, self.slot, self.fixed = name, shape, dtype, slot, fixed
        self.type_number, self.ndim, self.size = dtype.num, len(shape), 1
        for axis, size in enumerate(shape, 1):
            self.dims[<int>axis] = size
            self.size *= size

    cdef bint takes(self, value, Py_ssize_t streams) except -1:
        """With `streams` above 0, the value has an axis for them in front."""
        if not cnp.PyArray_CheckExact(value):
            return False
        cdef cnp.ndarray array = value
        cdef int axis, first = streams > 0
        if not (
            array.ndim == first + self.ndim and cnp.PyArray_TYPE(array) == self.type_number
            and cnp.PyArray_ISCARRAY_RO(array) and (not first or array.shape[0] == streams)
        ):
            return False
        for axis in range(self.ndim):
            if array.shape[first + axis] != self.dims[1 + axis]:
                return False
        return self.fixed is None or not first and not memcmp(
            array.data, self.fixed.data, cnp.PyArray_NBYTES(array)
        )

    cdef cnp.ndarray as_floats(self, cnp.ndarray array, int type_number):
        cdef cnp.ndarray floats = cnp.PyArray_Cast(array, type_number)
        cdef Py_ssize_t index
        if type_number == cnp.NPY_FLOAT32 and cnp.PyArray_ISINTEGER(array):
            for index in range(cnp.PyArray_SIZE(floats)):
                if abs((<float *>floats.data)[index]) >= MAX_EXACT_INTEGER:
                    raise ValueError(
                        f"input {self.name!r} must hold integers below {MAX_EXACT_INTEGER:.0f} in "
                        f"size, got {array.flat[index]}"
                    )
        return floats

    cdef cnp.ndarray new_array(self, Py_ssize_t streams, int type_number):
        self.dims[0] = streams
        cdef int first = streams > 0
        return cnp.PyArray_SimpleNew(first + self.ndim, self.dims + 1 - first, type_number)


@cython.final
cdef class Signature:
    """A plan with its inputs and outputs. The last `states` of both lists are its state, in pairs.

    Each method returns None, having done nothing, if the arrays are not just what the plan takes.
    """

    cdef readonly Plan plan
    cdef readonly tuple inputs, outputs
    cdef readonly Py_ssize_t state_size
    cdef Py_ssize_t states, itemsize
    cdef int type_number
    cdef object __weakref__

    def __cinit__(self, Plan plan not None, tuple inputs, tuple outputs, Py_ssize_t states):
        self.plan, self.inputs, self.outputs, self.states = plan, inputs, outputs, states
        self.type_number, self.itemsize = plan.dtype.num, plan.dtype.itemsize
        self.state_size = sum([(<Port?>port).size for port in inputs[len(inputs) - states:]])

    cdef list read(self, given, Py_ssize_t count, Py_ssize_t streams):
        """The first `count` inputs as floats, from a dict or from the only one."""
        cdef bint is_named = type(given) is dict
        if count != (len(<dict>given) if is_named else 1):
            return None
        cdef list arrays = []
        cdef Port port
        for index in range(count):
            port = self.inputs[<Py_ssize_t>index]
            value = (<dict>given).get(port.name) if is_named else given
            if not port.takes(value, streams):
                return None
            if port.type_number != self.type_number and port.fixed is None:
                value = port.as_floats(value, self.type_number)
            arrays.append(value)
        return arrays

    cdef list run(
        self, Workspace workspace, list arrays, Py_ssize_t count, Py_ssize_t streams
    ):
        """The first `count` outputs."""
        cdef list results = []
        cdef Port port
        cdef cnp.ndarray array
        cdef Py_ssize_t index
        for index in range(len(arrays)):
            port, array = self.inputs[index], arrays[index]
            if port.fixed is None:
                workspace.call.slots[port.slot] = lf_sequences(
                    array.data, port.size * self.itemsize, 0
                )
        for index in range(count):
            port = self.outputs[index]
            array = port.new_array(streams, self.type_number)
            workspace.call.slots[port.slot] = lf_sequences(array.data, port.size * self.itemsize, 0)
            results.append(array)
        self.plan.run(workspace)
        for index in range(count):
            port = self.outputs[index]
            if port.type_number != self.type_number:
                results[index] = cnp.PyArray_Cast(results[index], port.type_number)
        return results

    def call(self, given):
        """All the outputs, from all the inputs."""
        cdef list arrays = self.read(given, len(self.inputs), 0)
        if arrays is None:
            return None
        cdef Workspace workspace = self.plan.borrow(1, 1, 0)
        try:
            return self.run(workspace, arrays, len(self.outputs), 0)
        finally:
            self.plan.give_back(workspace)

    def step(self, given, cnp.ndarray state not None):
        """The output, or several by name. The flat `state` moves on, unless there is an error.

        If it is a matrix, with a row for each stream, all arrays have that axis in front.
        """
        cdef Py_ssize_t streams = state.shape[0] if state.ndim == 2 else 0
        cdef Py_ssize_t inputs = len(self.inputs) - self.states
        cdef Py_ssize_t outputs = len(self.outputs) - self.states
        cdef list arrays = self.read(given, inputs, streams)
        if arrays is None or not (
            state.ndim == 1 + (streams > 0) and state.shape[state.ndim - 1] == self.state_size
            and cnp.PyArray_TYPE(state) == self.type_number and cnp.PyArray_ISCARRAY(state)
        ):
            return None
        cdef Py_ssize_t index, offset = 0, row_bytes = self.state_size * self.itemsize
        cdef Py_ssize_t batch = max(streams, 1)
        cdef Workspace workspace = self.plan.borrow(batch, 1, batch * row_bytes)
        cdef lf_sequences *slots = workspace.call.slots
        cdef Port before, after
        try:
            for index in range(self.states):
                before, after = self.inputs[inputs + index], self.outputs[outputs + index]
                slots[before.slot] = lf_sequences(state.data + offset, row_bytes, 0)
                slots[after.slot] = lf_sequences(workspace.spare + offset, row_bytes, 0)
                offset += before.size * self.itemsize
            results = self.run(workspace, arrays, outputs, streams)
            memcpy(state.data, workspace.spare, batch * row_bytes)
        finally:
            self.plan.give_back(workspace)
        if outputs == 1:
            return results[0]
        return {(<Port>self.outputs[k]).name: result for k, result in enumerate(results)}
