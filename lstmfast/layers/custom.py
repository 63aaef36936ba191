"""A recurrent layer whose cell is a function of the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack, cast

from .._program import MAX_WIDTH, STATE_ROOM, Program
from ..cells.levels import Integers
from ..cells.wiring import Cell
from ..checks import Arrays, as_generator, check_count, drawing_from
from ..config import load_backend
from ..graph.cells.derived import Derived
from ..graph.weights import Matrices, Owner
from ..symbols.equations import PARAMETER, Compiled, Equations, Step
from ..symbols.inputs import Input
from ..symbols.nodes import Node
from ..symbols.recipes import Recipe, record
from ..symbols.symbol import Symbol
from .base import Layer, Seed
from .norms import LayerNorm
from .parameter import Weight
from .pointwise import Dense
from .stacks import Direction, Options, Recurrent

# A step's own equations and layers say these.
NOT_OPTIONS = ("bias", "gate_clip", "init", "chrono_steps")


class CustomRNN(Recurrent):
    """A cell of your own, written as its equations; see `Recurrent` for the shared options.

    step: `step(x, *states)` returns the next states, and the first of them is the output. It gets
        symbols of shape (batch, size), and may use arithmetic, `lf.ops`, `Parameter`, `Dense` and
        `LayerNorm`. It is called once for each level and direction, and makes that one's weights.
    hidden_size: the size of every state, or a size for each.
    seed: of the layers that `step` makes without a seed of their own.

    >>> import numpy as np, lstmfast as lf
    >>> def leaky(x, h):
    ...     update = lf.Dense(x.shape[-1], 8)(x) + lf.Dense(8, 8, bias=False)(h)
    ...     return 0.9 * h + 0.1 * lf.ops.tanh(update)
    >>> y, h = CustomRNN(leaky, 3, 8, num_layers=2)(np.zeros((4, 10, 3)))
    >>> y.shape, h.shape
    ((4, 10, 8), (2, 4, 8))
    """

    def __init__(
        self,
        step: Callable[..., Symbol | Sequence[Symbol]] | Equations,
        input_size: int,
        hidden_size: int | Sequence[int],
        num_layers: int = 1,
        *,
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if wrong := [name for name in NOT_OPTIONS if name in options]:
            raise TypeError(f"CustomRNN takes no {wrong[0]}: write that in the step itself")
        names, self._sizes = _states_of(step, hidden_size)
        super().__init__(input_size, self._sizes[0], num_layers, **options)
        self.output_size = (1 + self.bidirectional) * self._sizes[0]
        self._pixels = 1
        ways = {way.suffix: size for size, directions in self._levels() for way in directions}
        if not isinstance(step, Equations):
            with drawing_from(as_generator("seed", seed)):
                step, initial = _record_each(step, names, self._sizes, ways)
            parameters = initial if parameters is None else parameters
        elif parameters is None:
            raise ValueError("parameters must be given with recorded equations, which draw none")
        self._config = {"step": step} | {
            name: value for name, value in self._config.items() if name not in NOT_OPTIONS
        }
        if len(set(self._sizes)) > 1:
            self._config["hidden_size"] = self._sizes
        shapes = {
            name + suffix: shape
            for suffix, size in ways.items()
            for name, shape in step.step_for(size).shapes.items()
        }
        self._start(shapes, parameters, dict)
        self._take_cell(self._compiled(self.input_size).cell)
        drops = bool(self._config["recurrent_dropout"])
        for size, directions in dict(self._levels()).items():
            if drops and not self._compiled(size).cell.multiplies_first_state:
                raise ValueError(
                    f"recurrent_dropout acts where a matrix multiplies the whole of {names[0]}, "
                    f"and {step} has no such product"
                )
            # In its largest form, so that a cell that does not fit a program is refused now.
            self._compile(size, directions[0], resets=True, dropout=drops, trains=True)

    def _compiled(self, size: int) -> Compiled:
        equations: Equations = self._config["step"]
        return equations.compiled(size, self._sizes, self.dtype, self._isa)

    def _cell_for(self, size: int) -> Cell:
        return self._with_zoneout(self._compiled(size).cell)

    def _integers(self, size: int, direction: Direction) -> Integers:
        derivation, arrays = self._compiled(size).derivation, self._weights.arrays
        return derivation.integers({k: arrays[k + direction.suffix] for k in derivation.parameters})

    def _matrices(
        self, owner: Owner, program: Program, size: int, suffixes: tuple[str, ...]
    ) -> Matrices:
        backend, derivation = load_backend(self.backend, self._isa), self._compiled(size).derivation
        integers = self._integers(size, Direction(suffixes[0], False))
        return Derived(owner, program, backend, derivation, suffixes, integers)


def _states_of(step: Any, hidden_size: Any) -> tuple[Sequence[str], tuple[int, ...]]:
    """Their names and their sizes."""
    is_listed = isinstance(hidden_size, list | tuple)
    if isinstance(step, Equations):
        names = [*step.states]
    elif callable(step) and not isinstance(step, Layer):
        given = inspect.signature(step).parameters.values()
        names = [p.name for p in given if p.kind < p.VAR_POSITIONAL and p.default is p.empty][1:]
        if is_listed and any(p.kind == p.VAR_POSITIONAL for p in given):
            names += [f"state_{place}" for place in range(len(names), len(hidden_size))]
    else:
        raise TypeError(f"step must be a function of x and the states, got {type(step).__name__}")
    if not 0 < len(names) <= STATE_ROOM:
        raise ValueError(
            f"step must take x and then 1 to {STATE_ROOM} states, as in step(x, h, c), got "
            f"{len(names)}. With *states, hidden_size must list their sizes"
        )
    sizes = hidden_size if is_listed else [hidden_size] * len(names)
    if len(sizes) != len(names):
        raise ValueError(
            f"hidden_size must be one size, or one for each of {', '.join(names)}, got {sizes}"
        )
    return names, tuple([check_count("hidden_size", size, maximum=MAX_WIDTH) for size in sizes])


def _record_each(
    function: Callable[..., Any], names: Sequence[str], sizes: Sequence[int], ways: dict[str, int]
) -> tuple[Equations, Arrays]:
    """The equations, and the first weights. `ways` has the input's size for each suffix."""
    steps: dict[int, Step] = {}
    weights: Arrays = {}
    seen: dict[int, Any] = {}
    for suffix, size in ways.items():
        recipe = _record(function, size, dict(zip(names, sizes, strict=True)))
        for name, layer in recipe.layers.items():
            if id(layer) in seen:
                raise ValueError(
                    f"each level and direction has weights of its own, so step must make {name!r} "
                    "itself, and not take it from outside"
                )
            seen[id(layer)] = layer
        step, own = _without_layers(recipe, 1 + len(sizes))
        if not steps.setdefault(size, step).is_like(step):
            raise ValueError("step must have the same equations and constants in each call")
        weights |= {name + suffix: array for name, array in own.items()}
    return Equations(getattr(function, "__name__", "step"), names, steps), weights


def _record(function: Callable[..., Any], size: int, sizes: dict[str, int]) -> Recipe:
    inputs = [Input(width) for width in (size, *sizes.values())]
    results = function(*inputs)
    results = [*results] if isinstance(results, list | tuple) else [results]
    if len(results) != len(sizes) or not all(isinstance(y, Symbol) for y in results):
        raise ValueError(
            f"step must return a symbol for each state ({', '.join(sizes)}), of which the first is "
            f"the output, got {[type(y).__name__ for y in results]}"
        )
    for (name, width), y in zip(sizes.items(), results, strict=True):
        if y.shape != (None, width):
            raise ValueError(f"step must return {name} with shape {(None, width)}, got {y.shape}")
    return record(inputs, dict(zip(sizes, results, strict=True)))


def _without_layers(recipe: Recipe, given: int) -> tuple[Step, Arrays]:
    """Each layer becomes the operations that it stands for. Also gives their parameters."""
    nodes: list[Node] = []
    places, weights = [*range(given)], {}
    known: dict[tuple[str, str], int] = {}

    def add(operation: str, *operands: Any, **settings: Any) -> int:
        nodes.append(Node(operation, operands, settings))
        return given + len(nodes) - 1

    def parameter(owner: str, layer: Layer, role: str) -> int:
        if (owner, role) not in known:
            name = (owner if isinstance(layer, Weight) else f"{owner}_{role}").replace(".", "_")
            if name in weights:
                raise ValueError(f"two parameters of the step would both be called {name!r}")
            weights[name] = layer.parameters()[role]
            known[owner, role] = add(PARAMETER, name=name, shape=[*weights[name].shape])
        return known[owner, role]

    for node in recipe.nodes:
        operands = [places[x] if isinstance(x, int) else x for x in node.operands]
        if (layer := recipe.layer_of(node)) is None:
            places.append(add(node.operation, *operands, **node.settings))
            continue
        owner, own = node.settings["name"], cast(Layer, layer)
        if type(own) not in (Weight, Dense, LayerNorm) or own.quantized:
            raise ValueError(
                f"the layers in a step can be Dense and LayerNorm, in floats, got {own!r:.100}: "
                "use lf.ops for activations, and the options of CustomRNN for dropout"
            )
        roles = {role: parameter(owner, own, role) for role in own.parameters()}
        if isinstance(own, Weight):
            y = roles["weight"]
        elif isinstance(own, Dense):
            y = add("matmul", *operands, add("transpose", roles["weight"], axes=[1, 0]))
        else:
            y = add("standardize", *operands, eps=own.config()["eps"])
            y = add("multiply", y, roles["weight"]) if "weight" in roles else y
        places.append(add("add", y, roles["bias"]) if "bias" in roles else y)
    return Step(nodes, [places[y] for y in recipe.outputs.values()]), weights
