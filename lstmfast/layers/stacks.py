"""What all recurrent layers share: the options, and stacking any cell in levels and directions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from .._program import MAX_WIDTH, Program
from ..cells.activations import ActivationSpec, Curve, check_activation
from ..cells.frames import framed
from ..cells.initializers import INITS, initial_weights
from ..cells.levels import SCALES, Integers
from ..cells.wiring import Cell, Traced, compile_cell
from ..checks import (
    Arrays,
    as_generator,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
    check_number,
    live_steps,
)
from ..config import BACKENDS, load_backend
from ..graph import folding, steps
from ..graph.batches import read_batch
from ..graph.moves import concat
from ..graph.scopes import Scope
from ..graph.states import Declaration, StateArray
from ..graph.values import Value
from ..graph.weights import Matrices, Owner
from .base import Layer, Seed, State

MAX_LAYERS = 1000


class Direction(NamedTuple):
    # What follows the cell's own names in the layer's.
    suffix: str
    reverse: bool


class Options(TypedDict, total=False):
    """The keyword arguments of `Recurrent`, which every cell takes."""

    bias: bool
    batch_first: bool
    bidirectional: bool
    reverse: bool
    return_sequences: bool
    dropout: float
    variational: bool
    recurrent_dropout: float
    zoneout: float | Sequence[float]
    gate_clip: float | None
    init: str
    chrono_steps: int | None
    dtype: DTypeLike
    backend: str
    quantized: str | None


class Recurrent(Layer):
    """Stacked recurrent layers of any cell.

    A state is (layers × directions, batch, hidden), without the batch axis for one sequence.

    bias: whether the gates have biases.
    batch_first: False takes and gives (time, batch, features).
    bidirectional, reverse: run both ways and join the outputs, or only from the end.
    return_sequences: False gives (batch, features), each direction's final h, and stores no steps.
    dropout: the rate between stacked layers, so it needs `num_layers` above 1. `variational` uses
        one mask for all steps.
    recurrent_dropout: the rate on h₋ as the gates see it, with one mask for each sequence.
    zoneout: the rate at which a unit of a state skips a step's update, or a rate for each state.
        Inference mixes the old and the new value in that proportion.
    gate_clip: clamps each gate's sum to ± this before its activation.
    init: "uniform" (±1/√hidden), "glorot", "orthogonal", or "chrono" with `chrono_steps`, the
        longest dependency that is expected.
    dtype: float32 or float64. Inputs are converted to it.
    backend: "packed", "blas" or "auto".
    quantized: "int16" or "int8" rounds the weights, for inference only; see `quantize`.
    seed: of the first weights, unless `parameters` gives them.
    """

    uses_time = can_quantize = True
    dtype: np.dtype[Any]
    input_size: int
    output_size: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = True,
        bidirectional: bool = False,
        reverse: bool = False,
        return_sequences: bool = True,
        dropout: float = 0.0,
        variational: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float | Sequence[float] = 0.0,
        gate_clip: float | None = None,
        init: str = "uniform",
        chrono_steps: int | None = None,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        quantized: str | None = None,
    ) -> None:
        self.dtype = check_dtype(dtype)
        super().__init__(
            input_size=check_count("input_size", input_size, maximum=MAX_WIDTH),
            hidden_size=check_count("hidden_size", hidden_size, maximum=MAX_WIDTH),
            num_layers=check_count("num_layers", num_layers, maximum=MAX_LAYERS),
            bias=check_flag("bias", bias),
            batch_first=check_flag("batch_first", batch_first),
            bidirectional=check_flag("bidirectional", bidirectional),
            reverse=check_flag("reverse", reverse),
            return_sequences=check_flag("return_sequences", return_sequences),
            dropout=check_number("dropout", dropout, minimum=0, below=1),
            variational=check_flag("variational", variational),
            recurrent_dropout=check_number(
                "recurrent_dropout", recurrent_dropout, minimum=0, below=1
            ),
            gate_clip=None if gate_clip is None else check_number("gate_clip", gate_clip, above=0),
            init=check_choice("init", init, INITS),
            chrono_steps=None
            if chrono_steps is None
            else check_count("chrono_steps", chrono_steps, 2),
            dtype=self.dtype.name,
            backend=check_choice("backend", backend, BACKENDS),
        )
        self._take_precision(quantized)
        is_listed = isinstance(zoneout, list | tuple)
        given: Any = zoneout if is_listed else [zoneout]
        rates = tuple([check_number("zoneout", rate, minimum=0, below=1) for rate in given])
        if any(rates):
            self._config["zoneout"] = rates if is_listed else rates[0]
        if dropout and num_layers == 1:
            raise ValueError(
                f"dropout acts between stacked layers, so it must be 0 with num_layers=1, got "
                f"{dropout}: put a Dropout layer before or after this one, or use recurrent_dropout"
            )
        if bidirectional and reverse:
            raise ValueError("reverse must be False in a bidirectional layer, which runs both ways")
        if (init == "chrono") != (chrono_steps is not None) or (init == "chrono" and not bias):
            raise ValueError('init="chrono" goes with chrono_steps, and sets the biases')
        self.input_size, self.hidden_size = int(input_size), int(hidden_size)
        self.num_layers, self.bidirectional = int(num_layers), bool(bidirectional)
        self.reverse, self.batch_first = bool(reverse), bool(batch_first)
        self.pools, self.backend = not return_sequences, backend

    def trace(
        self, x: Any, state: State = None, lengths: Any = None, *, resets: Any = None
    ) -> Arrays:
        """Every gate and state at every step, by the letters of the equations.

        Each array is (layers × directions, batch, time, units), with batch and time as in `x`.
        """
        given, batch, layout = read_batch(self, x, lengths, resets)
        graph = self._graph_for(given, batch)
        values = self._values(graph, self._snapshot(), given, state, layout.is_single)
        graph.section("tapes").infer(values, batch)
        found = []
        for tape, (size, directions) in zip(
            graph.scope.named["tapes"], self._levels(), strict=True
        ):
            fields = self._compile(size, directions[0], len(given) > 1)[1]
            for way in range(len(directions)):
                saved = {}
                for name, (field, gate, width) in fields.items():
                    saved[name] = np.zeros((*batch[:2], width * self._pixels), self.dtype)
                    values[tape].read(way, field, gate, saved[name])
                found.append(self._cell.trace_from(saved))
            # A trace is large, so each form of it is freed once the next is made.
            del values[tape], saved
        if batch.lengths is not None:
            for array in (array for own in found for array in own.values()):
                array[~live_steps(batch.lengths, batch.steps)] = 0
        return {
            name: framed(
                np.stack([layout.to_caller(own.pop(name)) for own in found]), self.output_shape
            )
            for name in list(found[0])
        }

    def _curve(self, argument: str, spec: ActivationSpec, clipped: bool = True) -> Curve:
        self._config[argument], curve = check_activation(argument, spec)
        return curve.clipped(self._config["gate_clip"] if clipped else None)

    def _take_cell(self, cell: Cell) -> None:
        self._cell, self._pixels = self._with_zoneout(cell), cell.grid.pixels if cell.grid else 1
        self._state_sizes = tuple(size * self._pixels for size in cell.state_sizes)
        self.output_size = (1 + self.bidirectional) * self._state_sizes[0]

    def _with_zoneout(self, cell: Cell) -> Cell:
        names, rates = cell.state_names, self._config.get("zoneout", ())
        if not isinstance(rates, tuple):
            rates = (rates,) * len(names)
        if rates and len(rates) != len(names):
            raise ValueError(
                f"zoneout must be one rate, or one for each of {', '.join(names)}, got {rates}"
            )
        return dataclasses.replace(cell, zoneout=rates)

    def _cell_for(self, size: int) -> Cell:
        """The cell of a level with this many inputs."""
        return self._cell

    def _start_cell(
        self, cell: Cell, seed: Seed, parameters: Mapping[str, Any] | None, forget_bias: float = 0.0
    ) -> None:
        self._take_cell(cell)
        ways = [(size, way.suffix) for size, directions in self._levels() for way in directions]
        init, steps = self._config["init"], self._config["chrono_steps"]

        def initial() -> Arrays:
            rng = as_generator("seed", seed)
            return {
                name + suffix: array
                for size, suffix in ways
                for name, array in initial_weights(
                    cell, size, init, forget_bias, steps, rng
                ).items()
            }

        shapes = {
            name + suffix: shape
            for size, suffix in ways
            for name, shape in cell.parameter_shapes(size).items()
        }
        self._start(shapes, parameters, initial)

    def _direction_after(self, direction: str | None) -> str:
        return "both" if self.bidirectional else "reverse" if self.reverse else "forward"

    def _levels(self) -> Iterator[tuple[int, list[Direction]]]:
        """Each level's input size, for one pixel, and directions."""
        for level in range(self.num_layers):
            directions = [
                Direction(f"_l{level}", self.reverse),
                Direction(f"_l{level}_reverse", True),
            ]
            yield (
                (self.output_size if level else self.input_size) // self._pixels,
                directions[: 1 + self.bidirectional],
            )

    @property
    def _positions(self) -> int:  # type: ignore[override]
        return 2 * self.num_layers - 1 if self._config["dropout"] else self.num_layers

    def _declare_state(self) -> Declaration:
        levels = self.num_layers * (1 + self.bidirectional)
        arrays = [
            StateArray(levels, self.output_shape or (size,), name)
            for size, name in zip(self._state_sizes, self._cell.state_names, strict=True)
        ]
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def _build(self, x: Value, scope: Scope) -> Value:
        config, ways = self._config, 1 + self.bidirectional
        # For each direction of each level: its h, and any other states.
        initial = list(zip(*[scope.states.popleft() for _ in self._state_sizes], strict=True))
        final: list[tuple[Value, ...]] = []
        for level, (size, directions) in enumerate(self._levels()):
            if level and config["dropout"]:
                x = scope.dropped(x, config["dropout"], config["variational"])
                scope.position += 1
            x, states = self._level(x, scope, size, directions, initial[level * ways :][:ways])
            final += states
            scope.position += 1
        scope.final += [level for array in zip(*final, strict=True) for level in array]
        if self.pools and not scope.mode.streams:
            return steps.computed(concat([h for h, *_ in final[-ways:]], 0))
        return x

    def _level(
        self,
        x: Value,
        scope: Scope,
        size: int,
        directions: list[Direction],
        initial: list[tuple[Value, ...]],
    ) -> tuple[Value, list[tuple[Value, ...]]]:
        """One level of the stack: its output, and each direction's final states."""
        if scope.mode.checkpoints and len(directions) == 2:
            # Their windows go through time in opposite orders.
            (forward, first), (backward, second) = [
                self._level(x, scope, size, [way], [states])
                for way, states in zip(directions, initial, strict=True)
            ]
            return steps.computed(concat([forward, backward], 0)), first + second
        suffixes, reverse = zip(*directions, strict=True)
        rate = self._config["recurrent_dropout"] if scope.mode.trains else 0.0
        cell, mask = self._cell_for(size), scope.live()
        tokens = folding.tokens_to_fold(x, cell, scope)
        draws = scope.mode.trains and bool(cell.zoneout)
        program = self._compile(size, directions[0], bool(scope.flags), bool(rate), tokens, draws)[
            0
        ]
        weights = self._matrices(scope.owner, program, size, suffixes)
        if tokens:
            integers = self._integers(size, directions[0])
            x, weights = folding.fold(x, weights, cell, integers, self._isa, scope)
        node = steps.recur(
            type(self).__name__.lower(), steps.compact(x, mask, reverse), program, weights, reverse,
            [state for states in initial for state in states],
            self.output_shape or (len(directions) * self._state_sizes[0],),
            mask=mask, flags=scope.flags, dropout=(rate, scope.salt() if rate or draws else 0),
        )  # fmt: skip
        y, *final = filter(None, node.results)
        scope.named.setdefault("tapes", []).extend(filter(None, [node.tape]))
        if mask and scope.mask:
            y = steps.spread(y, mask, reverse, [h for h, *_ in initial if scope.mask.repeats])
        count = len(self._state_sizes)
        return y, [tuple(final[first : first + count]) for first in range(0, len(final), count)]

    def _matrices(
        self, owner: Owner, program: Program, size: int, suffixes: tuple[str, ...]
    ) -> Matrices:
        backend, cell = load_backend(self.backend, self._isa), self._cell
        return Matrices(owner, program, backend, cell.shapes(size), suffixes, grid=cell.grid)

    def _integers(self, size: int, direction: Direction) -> Integers:
        arrays = self._weights.arrays
        return tuple(
            (name, arrays[name + direction.suffix].itemsize)
            for name in self._cell.shapes(size)
            if name + direction.suffix + SCALES[0] in arrays
        )

    def _compile(
        self,
        size: int,
        direction: Direction,
        resets: bool,
        dropout: bool = False,
        tokens: int = 0,
        trains: bool = False,
    ) -> tuple[Program, Traced]:
        integers = self._integers(size, direction)
        return compile_cell(
            self._cell_for(size),
            size,
            self.dtype,
            self._isa,
            integers,
            resets,
            dropout,
            tokens,
            trains,
        )
