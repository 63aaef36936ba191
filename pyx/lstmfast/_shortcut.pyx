"""Inference on arrays that need no converting, without the interpreter between a model's stages.

A small call would spend most of its time there. Anything else is declined before any work is done,
and the general path converts it or words the error.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy

from ._engine cimport Pass
from ._program cimport Program
from ._views cimport is_plain

cnp.import_array()

cdef object DECLINED = object()


cdef cnp.ndarray seen_as(
    cnp.ndarray base, Py_ssize_t offset, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides
):
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, ndim, shape, cnp.PyArray_TYPE(base), strides,
        cnp.PyArray_BYTES(base) + offset, 0, cnp.NPY_ARRAY_WRITEABLE, <object>NULL,
    )
    Py_INCREF(base)
    cnp.PyArray_SetBaseObject(view, base)
    return view


cdef cnp.ndarray reshaped(
    cnp.ndarray base, Py_ssize_t first, Py_ssize_t second, Py_ssize_t width, Py_ssize_t offset=0
):
    """Of an array whose elements are adjacent, in its order of memory."""
    return seen_as(base, offset, 3, [first, second, width], NULL)


@cython.final
cdef class Shortcut:
    """For one model. layers/shortcuts.py tells it about the model and its present weights."""

    # The weights of each layer, and the links that were made from them.
    cdef list weights, links
    cdef Py_ssize_t most_rows
    # A state as callers see it, with the index of an entry of `sizes` for each array.
    cdef object form
    # (levels, units) of each array; and for each stage, (index, first level, levels) of its own.
    cdef list sizes, shares
    cdef object new_batch, fused
    cdef int least_axes
    # A model without weights takes either type of float, and any width: -1 and 0.
    cdef int type_number
    cdef Py_ssize_t input_size
    cdef readonly bint is_usable
    cdef bint takes_tokens, time_major, pools

    def describe(self, model, form, list sizes not None, list shares not None, new_batch, fused):
        self.form, self.sizes, self.shares = form, sizes, shares
        self.new_batch, self.fused = new_batch, fused
        self.type_number = -1 if model.dtype is None else model.dtype.num
        self.input_size = model.input_size or 0
        self.takes_tokens, self.time_major = model.takes_tokens, not model.batch_first
        self.least_axes, self.pools, self.is_usable = model.uses_time, model.pools, True

    def bind(self, list weights, list links, Py_ssize_t most_rows):
        self.weights, self.links, self.most_rows = weights, links, most_rows

    cdef bint is_current(self, model) except -1:
        cdef list weights = self.weights
        if weights is None:
            return False
        for index, (_, layer) in enumerate(model._leaves()):
            if layer._weights is not weights[<Py_ssize_t>index]:
                return False
        return True

    cdef own_state(self, form, given, list arrays, Py_ssize_t batch, bint single):
        """A copy of `given`, or zeros, whose arrays are also appended to `arrays`."""
        cdef cnp.npy_intp shape[3]
        cdef cnp.ndarray array
        cdef int ndim = 3 - single
        if form is None:
            return None if given is None else DECLINED
        if type(form) is int:
            shape[1] = batch
            shape[0], shape[ndim - 1] = <tuple>self.sizes[<Py_ssize_t>form]
            array = cnp.PyArray_ZEROS(ndim, shape, self.type_number, False)
            if given is not None:
                if not is_plain(given, ndim, self.type_number):
                    return DECLINED
                if not cnp.PyArray_SAMESHAPE(given, array):
                    return DECLINED
                memcpy(array.data, cnp.PyArray_DATA(given), cnp.PyArray_NBYTES(array))
            arrays.append(array)
            return array
        if given is not None and (type(given) not in (tuple, list) or len(given) != len(form)):
            return DECLINED
        cdef list parts = []
        for inner in form:
            part = None if given is None else given[len(parts)]
            part = self.own_state(inner, part, arrays, batch, single)
            if part is DECLINED:
                return DECLINED
            parts.append(part)
        return parts if type(form) is list else tuple(parts)

    cdef tuple stage_state(self, Py_ssize_t position, list arrays, Py_ssize_t batch):
        cdef list views = []
        cdef cnp.ndarray array
        cdef Py_ssize_t index, first, levels
        for index, first, levels in <list>self.shares[position]:
            array = arrays[index]
            if array.ndim != 3 or array.shape[0] != levels:
                array = reshaped(
                    array, levels, batch, array.shape[array.ndim - 1], first * array.strides[0]
                )
            views.append(array)
        return tuple(views)

    cdef cnp.ndarray run_pass(self, tuple recipe, cnp.ndarray x, tuple state, bint time_major):
        cdef Program program
        program, weights, reverse, pools = recipe
        cdef Py_ssize_t batch = x.shape[0], steps = x.shape[1], rows = batch * steps
        cdef Py_ssize_t width = len(weights) * program.graph.fields[program.graph.output].units
        if pools:
            Pass(program, weights, reverse, x, None, state).run()
            h = cnp.PyArray_NewCopy(cnp.PyArray_SwapAxes(state[0], 0, 1), cnp.NPY_CORDER)
            return reshaped(h, batch, 1, width)
        cdef cnp.ndarray ordered = cnp.PyArray_SwapAxes(x, 0, 1) if time_major else x
        cdef cnp.ndarray out = cnp.PyArray_SimpleNew(
            3, [ordered.shape[0], ordered.shape[1], width], program.dtype.num
        )
        cdef cnp.ndarray y = cnp.PyArray_SwapAxes(out, 0, 1) if time_major else out
        if steps > 1 and not state and cnp.PyArray_IS_C_CONTIGUOUS(ordered):
            # With each step as a sequence of its own, threads can share even one long sequence.
            x, out = reshaped(ordered, rows, 1, x.shape[2]), reshaped(out, rows, 1, width)
            Pass(program, weights, reverse, x, out, state).run()
        else:
            Pass(program, weights, reverse, x, y, state).run()
        return y

    def call(self, model, given, given_state):
        """The output and the final state, or None."""
        if not cnp.PyArray_CheckExact(given):
            return None
        if not self.is_current(model):
            model._bind_shortcut()
        cdef list links = self.links
        cdef cnp.ndarray x = given
        cdef int axes = x.ndim - (not self.takes_tokens)
        cdef int wanted = cnp.NPY_INTP if self.takes_tokens else self.type_number
        if wanted < 0:
            wanted = cnp.NPY_FLOAT32 if x.itemsize == 4 else cnp.NPY_FLOAT64
        if not (
            self.is_usable
            and links is not None
            and self.least_axes <= axes <= 2
            and is_plain(x, x.ndim, wanted)
            and cnp.PyArray_SIZE(x)
            and (self.takes_tokens or self.input_size in (0, x.shape[axes]))
        ):
            return None
        cdef bint time_major = self.time_major and axes == 2
        cdef Py_ssize_t batch = x.shape[<int>time_major] if axes == 2 else 1
        cdef Py_ssize_t steps = x.shape[axes - 1 - time_major] if axes else 1
        if batch * steps > self.most_rows or (
            len(links) > 1 and self.input_size == 0 and not self.takes_tokens
        ):
            return None
        cdef Py_ssize_t width
        cdef list arrays = []
        state = self.own_state(self.form, given_state, arrays, batch, axes == 1)
        if state is DECLINED:
            return None

        if time_major:
            x = cnp.PyArray_SwapAxes(x, 0, 1)
        elif axes < 2:
            width = 1 if self.takes_tokens else x.shape[axes]
            x = seen_as(x, 0, 3 - self.takes_tokens, [1, steps, width], NULL)
        cdef cnp.ndarray y = x
        facts = None
        if self.takes_tokens:
            facts = self.new_batch(None, time_major)
            links = self.fused(links, x, facts)
        for position, stage in links:
            own = self.stage_state(position, arrays, batch)
            recipe = stage.as_pass(y)
            if recipe is not None:
                y = self.run_pass(recipe, y, own, time_major and y.shape[1] > 1)
                continue
            if facts is None:
                facts = self.new_batch(None, time_major)
            y = stage.run(y, own, facts, position, False)[0]

        if y is x:
            y = y.copy("K")
        if self.pools:
            return (y[0, 0] if axes == 1 else y[:, 0]), state
        if axes < 2:
            return (y[0] if axes else y[0, 0]), state
        return (cnp.PyArray_SwapAxes(y, 0, 1) if time_major else y), state
