"""One level of a recurrent layer, in one or both directions, on the engine."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from .. import _rowwise
from .._engine import Pass
from .._program import Program
from .._weights import Backend, PackedWeights
from ..cells.frames import as_kernel, as_matrix
from ..cells.levels import SCALES, in_words, integers_among
from ..cells.wiring import Cell, Traced, compile_cell
from ..checks import Array, Arrays, live_steps
from .stage import Batch, Flow, Recipe, Stage, StageBackward, StageState

FLOWS = {(False,): Flow.FORWARD, (True,): Flow.REVERSE, (False, True): Flow.BOTH}


class Direction(NamedTuple):
    # What follows the cell's own names in the layer's.
    suffix: str
    reverse: bool


class CellStage(Stage):
    packed: tuple[PackedWeights, ...] | None = None

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        directions: list[Direction],
        arrays: Arrays,
        *,
        dtype: np.dtype[Any],
        isa: str,
        backend: Backend,
        recurrent_dropout: float,
        pools: bool,
    ) -> None:
        self.dtype, self.pixels = dtype, cell.grid.pixels if cell.grid else 1
        self.input_size, self.units = input_size * self.pixels, cell.state_sizes[0] * self.pixels
        self.pools, self.recurrent_dropout = pools, recurrent_dropout
        self.is_random = recurrent_dropout > 0
        self.cell, self.arrays, self.isa, self.backend = cell, arrays, isa, backend
        self.names = tuple(cell.shapes(input_size))
        integers = integers_among(self._own_arrays(directions[0].suffix))
        self.compile = functools.partial(compile_cell, cell, input_size, dtype, isa, integers)
        self.plain: tuple[Program, Traced] = self.compile(False, False)
        self.parameter_names = tuple(name + way.suffix for way in directions for name in self.names)
        self._take(directions)

    def _take(self, directions: list[Direction]) -> None:
        self.ways, self.reverse = directions, tuple(way.reverse for way in directions)
        self.flow, self.width = FLOWS[self.reverse], len(directions) * self.units

    @property
    def weights(self) -> tuple[PackedWeights, ...]:
        """Packed on first use, since a stage with an embedding folded in may run in its place."""
        if self.packed is None:
            self.packed = tuple(self._pack(way.suffix) for way in self.ways)
        return self.packed

    def _own_arrays(self, suffix: str) -> Arrays:
        """One direction's parameters, under the cell's names."""
        return {
            name + part: self.arrays[key]
            for name in self.names
            for part in ("", *SCALES)
            if (key := name + suffix + part) in self.arrays
        }

    def _pack(self, suffix: str) -> PackedWeights:
        own = {name: as_matrix(array) for name, array in self._own_arrays(suffix).items()}
        return PackedWeights(self.plain[0], in_words(own, self.plain[0]), self.backend)

    def directions(self) -> list[Stage]:
        stages: list[Stage] = []
        for way, weights in zip(self.ways, self.weights, strict=True):
            stages.append(stage := copy.copy(self))
            stage._take([way])
            stage.packed = (weights,)
        return stages

    def for_streams(self) -> Stage:
        stage = copy.copy(self)
        stage.pools, stage.packed = False, self.weights
        return Stage.for_streams(stage)

    def as_pass(self, x: Array) -> Recipe:
        return self.plain[0], self.packed or self.weights, self.reverse, self.pools

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.mask is not None:
            return batch.mask.run(self, x, state, batch, position, keep)
        flags = mask = None
        program, traced = self.plain
        # A direction's flags and mask are the same whether it runs alone or beside the other.
        own = slice(self.reverse[0], self.reverse[-1] + 1)
        if batch.boundaries is not None:
            flags = batch.boundaries[own]
        if self.is_random and batch.key is not None:
            mask = np.ones((2, len(x), self.units), self.dtype)
            _rowwise.drop(
                mask, None, mask, self.recurrent_dropout, batch.key_for(position), False, 0
            )
            mask = mask[own]
        if flags is not None or mask is not None:
            program, traced = self.compile(flags is not None, mask is not None)

        y = None if self.pools else batch.empty(x, self.width, self.dtype)
        done = Pass(
            program, self.weights, self.reverse, x, y, state, batch.lengths, flags, mask, keep
        ).run()
        if y is None:
            y = np.concatenate(state[0], axis=1)[:, None]
        if not keep:
            return y, None
        if batch.traces is not None:
            batch.traces.append(self._read(done, traced, x, batch.lengths))
        outline = np.empty((*x.shape[:2], 0))

        def backward(
            dy: Array, dstate: StageState, input_grad: bool, weight_grad: bool
        ) -> tuple[Array | None, Arrays]:
            if self.pools:
                dstate[0][...] += dy.reshape(len(dy), len(self.ways), self.units).swapaxes(0, 1)
            dx = batch.empty(outline, self.input_size, self.dtype) if input_grad else None
            found = done.backward(None if self.pools else dy, dstate, dx, weight_grad)
            return dx, {
                name + way.suffix: as_kernel(gradient, self.cell.grid)
                for way, gradients in zip(self.ways, found, strict=True)
                for name, gradient in gradients.items()
            }

        return y, backward

    def _read(self, done: Pass, traced: Traced, x: Array, lengths: Any) -> Arrays:
        arrays = {}
        for name, (field, gate, width) in traced.items():
            arrays[name] = np.zeros((len(self.ways), *x.shape[:2], width * self.pixels), self.dtype)
            for direction, target in enumerate(arrays[name]):
                done.read(direction, field, gate, target)
        arrays = self.cell.trace_from(arrays)
        if lengths is not None:
            for array in arrays.values():
                array[:, ~live_steps(lengths, x.shape[1])] = 0
        return arrays
