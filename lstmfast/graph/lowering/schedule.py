"""A plan while it is being made: its jobs so far, and the buffers that they pass values in."""

from __future__ import annotations

import enum
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..._executor import Job, Plan
from ..._jobs import vector_lanes
from ...checks import Array
from ...config import backend_name, load_backend
from ..reference import evaluate
from ..values import Rows, Shape, Tensor, Value, key_of, without_repeats
from .views import Buffer, View, dense_strides

Prepared = TypeVar("Prepared")

CACHE_LINE = 64
# Fewer would not pay for the jobs, even where they fill a vector.
MIN_STREAMS_IN_LANES = 8
# Tables of addresses count in 32 bits.
MAX_ELEMENTS = 2**31 - 1


class Streams(enum.Enum):
    """How a plan takes the streams of a call."""

    # One after another, in the jobs where a stream has several rows of its own.
    IN_TURN = enum.auto()
    # As the rows of each product. The sums are the same, and the weights are read less often.
    AS_ROWS = enum.auto()
    # The graph has them on a fixed axis, which vectors run along (graph/lanes.py).
    IN_LANES = enum.auto()


class Target:
    """What plans are made for, and the weights as they have been prepared for it.

    `precisions` has "int16" or "int8" for the weights that are to be multiplied as integers.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        isa: str,
        backend: str,
        precisions: Mapping[str, str] | None = None,
    ) -> None:
        self.precisions = precisions or {}
        self.dtype, self.isa, self.lanes = dtype, isa, vector_lanes(dtype, isa)
        self.streams_in_lanes = max(self.lanes, MIN_STREAMS_IN_LANES)
        self.backend = load_backend(backend, isa)
        self.is_packed = backend_name(backend, isa) == "packed"
        self._prepared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def prepared(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        """Plans share it, and it lives as long as any of them."""
        found: Prepared | None = self._prepared.get(key)
        if found is None:
            found = self._prepared[key] = prepare()
        return found

    def padded(self, width: int) -> int:
        return -(-width // self.lanes) * self.lanes

    def zeros(self, shape: Shape) -> Array:
        """Starts on a cache line, so that no vector lies across two."""
        size = math.prod(shape) * self.dtype.itemsize
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size].view(self.dtype).reshape(shape)


class Schedule:
    def __init__(self, target: Target, streams: Streams = Streams.IN_TURN) -> None:
        self.target, self.streams, self.itemsize = target, streams, target.dtype.itemsize
        self.buffers: list[Buffer] = []
        self.jobs: list[Job] = []
        self.backends = {target.backend}
        self._supplied: set[Buffer] = set()
        self._constants: dict[Hashable, Buffer] = {}

    def allocate(self, shape: Shape, rows: Rows, order: Sequence[int] | None = None) -> View:
        """Room in the arena, with the axes in this order of memory."""
        if (size := math.prod(shape)) > MAX_ELEMENTS:
            raise ValueError(f"a value must have at most {MAX_ELEMENTS} elements, got {shape}")
        self.buffers.append(Buffer(len(self.buffers), size, max(rows, Rows.SEQUENCE)))
        return View(self.buffers[-1], 0, shape, dense_strides(shape, order))

    def supplied(self, shape: Shape, rows: Rows) -> View:
        """An input or an output, whose memory comes with each call."""
        view = self.allocate(shape, rows)
        self._supplied.add(view.buffer)
        return view

    def hold(self, array: Array) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), array.size, Rows.SHARED, array))
        return self.buffers[-1]

    def constant(self, tensor: Tensor) -> View:
        shape = tensor.shape
        if not isinstance(tensor, Value):
            tensor = without_repeats(tensor)
        key = key_of(tensor)
        if key not in self._constants:
            array = self.target.prepared(key, lambda: self._aligned(evaluate(tensor)))
            self._constants[key] = self.hold(array)
        buffer = self._constants[key]
        assert buffer.array is not None
        own = buffer.array.shape
        return View(buffer, 0, own, dense_strides(own)).expanded(shape)

    def as_vectors(self, constant: Buffer) -> Buffer:
        """A whole vector for each of its numbers."""
        if constant not in self._constants:
            array = self.target.zeros((constant.size, self.target.lanes))
            array.T[:] = np.ravel(np.asarray(constant.array))
            self._constants[constant] = self.hold(array)
        return self._constants[constant]

    def _aligned(self, array: Array) -> Array:
        """A copy that leaves out what was broadcast. One number is followed by a vector of it."""
        array = without_repeats(array)
        memory = self.target.zeros((self.target.lanes if array.size == 1 else array.size,))
        memory[:] = array.ravel()
        return memory[: array.size].reshape(array.shape)

    def operand(self, view: View, strides: Iterable[int]) -> list[int]:
        """As jobs take it: the slot, and then the offset and these strides in bytes."""
        return [view.buffer.slot, *[count * self.itemsize for count in (view.offset, *strides)]]

    def add(self, job: Job, description: str, buffers: Iterable[Buffer]) -> None:
        job.description = description
        for buffer in buffers:
            if buffer.first_job < 0:
                buffer.first_job = len(self.jobs)
            buffer.last_job = len(self.jobs)
        self.jobs.append(job)

    def finish(self) -> Plan:
        offsets = self._place_in_arena()
        buffers = [
            buffer.array
            if buffer.array is not None
            else (buffer.rows, offsets.get(buffer, -1), buffer.size * self.itemsize)
            for buffer in self.buffers
        ]
        return Plan(self.target.dtype, tuple(self.jobs), tuple(buffers), tuple(self.backends))

    def _place_in_arena(self) -> dict[Buffer, int]:
        """Each buffer takes the lowest gap that is free in its time, which is likely in cache."""
        offsets: dict[Buffer, int] = {}
        own = [b for b in self.buffers if b.array is None and b not in self._supplied]
        taken: dict[Rows, list[tuple[int, int, int]]] = defaultdict(list)
        for buffer in sorted(own, key=lambda buffer: buffer.first_job):
            size = -(-buffer.size * self.itemsize // CACHE_LINE) * CACHE_LINE
            live = sorted([span for span in taken[buffer.rows] if span[2] >= buffer.first_job])
            offset = 0
            for start, end, _ in live:
                if start - offset >= size:
                    break
                offset = end
            offsets[buffer] = offset
            taken[buffer.rows] = [*live, (offset, offset + size, buffer.last_job)]
        return offsets
