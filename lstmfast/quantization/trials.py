"""Calls on which a model is compared with its integer copies."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, as_numbers
from ..graph.tracing import Declared
from ..layers import ImportedGraph, Layer

# Sizes to try for a graph's free axes. The first are long enough to show a drift, and quick.
FREE_SIZES = (*[1 << power for power in range(5, 17)], 16, 1)
MADE_UP_CALLS = 24
# Sounds have a steep spectrum, and magnitudes are positive.
NOISES = ("white", "steep", "positive")
# An error in a state counts for less, as the outputs show what comes of it.
STATE_WEIGHT = 0.25
USUAL_PROBABILITY = 0.1


class Results(NamedTuple):
    """Each array has its values from all the calls."""

    outputs: list[Array]
    states: list[Array]
    calls: int

    @property
    def has_nan(self) -> bool:
        """One would spread through the state, and leave nothing to compare."""
        return any(np.isnan(array).any() for array in [*self.outputs, *self.states])

    @np.errstate(all="ignore")
    def distance_to(self, other: Results) -> float:
        """The worst of the arrays' errors by norm, where these are finite."""
        worst = 0.0
        for weight, exact_arrays, arrays in [
            (1, self.outputs, other.outputs),
            (STATE_WEIGHT, self.states, other.states),
        ]:
            for exact, array in zip(exact_arrays, arrays, strict=True):
                is_finite = np.isfinite(exact)
                if error := np.linalg.norm((array - exact)[is_finite]):
                    share = np.nan_to_num(error / self._size(exact[is_finite]), nan=np.inf)
                    worst = max(worst, weight * float(share))
        return worst

    def _size(self, exact: Array) -> float:
        """A detector's probability may stay near 0 throughout, where its digits do not matter."""
        is_probability = len(exact) <= self.calls and ((exact >= 0) & (exact <= 1)).all()
        least = USUAL_PROBABILITY * len(exact) ** 0.5 if is_probability else 0.0
        return max(float(np.linalg.norm(exact)), least)


def results_of(model: Layer, calls: list[Any]) -> Results:
    """Each call goes on from the state that the one before left."""
    state, outputs, states = None, [], []
    for x in calls:
        y, state = model(x, state)
        outputs.append(_flat_arrays(y))
        states.append(_flat_arrays(state))
    return Results(_joined(outputs), _joined(states), len(calls))


def _joined(each_call: list[list[Array]]) -> list[Array]:
    return [np.concatenate(parts) for parts in zip(*each_call, strict=True)]


def _flat_arrays(nested: Any) -> list[Array]:
    if isinstance(nested, np.ndarray):
        return [nested.ravel().astype(np.float64)]
    parts = nested.values() if isinstance(nested, Mapping) else nested or ()
    return [array for part in parts for array in _flat_arrays(part)]


def read_samples(model: Layer, samples: Any) -> list[Any]:
    """The input of each call. Only an imported graph takes several, in a list or stacked."""
    if not isinstance(model, ImportedGraph):
        return [samples]
    if isinstance(samples, list | tuple):
        calls = list(samples)
    else:
        named = samples if isinstance(samples, Mapping) else dict.fromkeys(model.inputs, samples)
        arrays = {name: as_numbers("samples", array) for name, array in named.items()}
        stacked = {
            name: array
            for name, array in arrays.items()
            if name in model.inputs
            and array.ndim == len(model.inputs[name].shape or ()) + 1
            and not model.inputs[name].allows(array.shape)
        }
        if len(counts := {len(array) for array in stacked.values()}) > 1:
            raise ValueError(f"samples must stack as many calls in each input, got {counts}")
        rows = range(counts.pop() if counts else 1)
        calls = [arrays | {name: array[row] for name, array in stacked.items()} for row in rows]
    if not calls:
        raise ValueError("samples must have at least one call, got none")
    return calls


def made_up_calls(graph: ImportedGraph) -> list[Any]:
    """Noise of the first size that the graph takes. There are none if it takes no such input."""
    if not set(graph.inputs).isdisjoint(graph.config()["function"].fixed):
        return []
    rng, tried = np.random.default_rng(0), []
    for size in FREE_SIZES:
        shapes = {name: _sized(declared, size) for name, declared in graph.inputs.items()}
        if shapes in tried:
            break
        tried.append(shapes)
        with contextlib.suppress(ValueError):
            graph.plan(shapes)
            # A graph may take the root or the logarithm of its input.
            for kinds in (NOISES, ("positive",)):
                calls = [
                    {n: _noise(rng, shapes[n], own, kind) for n, own in graph.inputs.items()}
                    for kind in islice(cycle(kinds), MADE_UP_CALLS if graph.states else len(NOISES))
                ]
                if not results_of(graph, calls).has_nan:
                    return calls
            break
    return []


def _sized(declared: Declared, size: int) -> tuple[int, ...]:
    """Only the last free axis is long, as those before it tend to count sequences or channels."""
    shape = list(declared.sized())
    free = [axis for axis, own in enumerate(declared.shape or ()) if not isinstance(own, int)]
    if free and (free[-1] or len(shape) == 1):
        shape[free[-1]] *= size
    return tuple(shape)


def _noise(
    rng: np.random.Generator, shape: tuple[int, ...], declared: Declared, kind: str
) -> Array:
    if declared.dtype.kind != "f":
        return np.ones(shape, declared.dtype)
    noise = rng.standard_normal(shape)
    if kind == "steep" and shape:
        noise = np.cumsum(noise, axis=-1) / max(shape[-1], 1) ** 0.5
    return np.asarray(0.3 * (np.abs(noise) if kind == "positive" else noise))
