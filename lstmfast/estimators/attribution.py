"""Which steps and channels made a prediction, by integrated gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import ops
from ..checks import Array, as_numbers, check_count
from ..layers import Graph, Layer, Sequential
from ..layers.word_dropout import UNKNOWN
from . import graphs
from .prediction import Predictor
from .sequences import Sequences, as_list

# The path has between so many intervals. They double until the parts miss the change of the
# prediction by less than this share of their total size.
FEWEST_INTERVALS, MOST_INTERVALS, TOLERANCE = 32, 2048, 1e-3
# A pass takes points of the path with this many steps in all. A bank keeps much of each.
BATCH_STEPS = 1024


@dataclasses.dataclass(eq=False)
class Attribution:
    """`values`, (steps, channels), add up to `prediction - baseline`, and have its units.

    steps: a long table's times, a text's words, or else 0, 1, 2...
    channels: the names of the columns, or their numbers.
    target: the class whose probability is explained, or the number of a regressor's output.
    sample: a long table's id, or else the place in X.
    """

    values: Array = dataclasses.field(repr=False)
    steps: Any = dataclasses.field(repr=False)
    channels: list[Any]
    target: Any
    prediction: float
    baseline: float
    sample: Any

    def to_frame(self) -> Any:
        """The values as a pandas frame, with a row for each step."""
        import pandas as pd

        return pd.DataFrame(self.values, self.steps, self.channels)


class Attributor(Predictor):
    def attribute(self, X: Any, target: Any = None, *, baseline: Any = None) -> list[Attribution]:
        """For each sample, what each step of each channel adds to its prediction.

        With a prediction for each row, it explains that of each series' last row.

        target: the class whose probability to explain, by default each sample's most likely one,
            or the number of a regressor's output.
        baseline: the constant series to compare with: a number, or one for each channel, also by
            name. By default it is the training mean, and for a text the unknown word.
        """
        fitted, x = self._graphs().fitted, self._read_fitted(X)
        fitted.model_._refuse_if_quantized("give gradients")
        column, level = self._target_column(target), self._baseline_level(baseline)
        if not x.lengths.all():
            raise ValueError(f"X[{x.lengths.argmin()}] has no steps to attribute a prediction to")

        def link(outputs: Any) -> Any:
            last = outputs[:, -1] if outputs._has_time else outputs
            (prediction,) = self._link(last).values()
            return ops.reshape(prediction, (-1,))

        def make() -> Graph:
            network = Sequential([*map(_without_dropout, fitted.model_.layers)])
            return graphs.prepared_graph(fitted._replace(model_=network), link)

        # A copy of a layer would not follow further training, so it is not kept.
        has_copies = any(own.config().get("dropout") for own in fitted.model_.layers)
        graph = make() if has_copies else self._graphs().get("gradients", make)
        columns, found = self._column_of_each_channel(), []
        channels = [*dict.fromkeys(columns)]
        is_in_column = np.array([[own == name for name in channels] for own in columns])
        for index, (sample, steps) in enumerate(self._labels(X, x)):
            own = x[np.array([index])]
            start, end = self._ends_of_path(own, level)
            outputs = self._graphs().of_prepared(np.stack([start, end]), None)
            ends = self._numbers(outputs if outputs.ndim == 2 else outputs[:, -1]).reshape(2, -1)
            chosen = int(ends[1].argmax()) if column is None else column
            before, after = ends[:, chosen].tolist()
            gradient = _mean_gradient(_gradient_of(graph, chosen), start, end, after - before)
            parts = self._parts(gradient, end - start, own.values, level) @ is_in_column
            name = self.classes_.tolist()[chosen] if hasattr(self, "classes_") else chosen
            parts = _adding_up(parts, after - before)
            found.append(Attribution(parts, steps, channels, name, after, before, sample))
        return found

    def _numbers(self, outputs: Array, lengths: Any = None) -> Array:
        """What `_link` gives for the network's outputs, in float64."""
        raise NotImplementedError

    def _target_column(self, target: Any) -> int | None:
        if hasattr(self, "classes_"):
            classes = self.classes_.tolist()
            if target is not None and target not in classes:
                raise ValueError(f"target must be one of {classes!r:.200}, got {target!r:.60}")
            return None if target is None else int(classes.index(target))
        count = self.model_.output_size or 1
        if target is None and count > 1:
            raise ValueError(f"target must say which of the {count} outputs to explain")
        return check_count("target", 0 if target is None else target, 0, count - 1)

    def _baseline_level(self, given: Any) -> Array:
        """A number for each channel, and then zeros for the flags of missing values."""
        if self.input_kind_ != "numbers":
            if given is not None:
                raise ValueError("baseline must be None for tokens, where it is the unknown one")
            return np.array(UNKNOWN)
        count, level = self.n_channels_, np.zeros(self.input_mean_.shape[1])
        if "values" in self.views_ and self.architecture_["scale"] == "True":
            level[:count] = self.input_mean_[self.views_.index("values"), :count]
        else:
            level[:count] = getattr(self, "fill_values_", 0)
        if isinstance(given, Mapping) or hasattr(given, "iloc"):
            names = getattr(self, "channel_names_", None) or [*range(count)]
            if unknown := [name for name in dict(given) if name not in names]:
                raise ValueError(f"baseline has {unknown[0]!r}, which is not among {names!r:.200}")
            given = [given.get(name, usual) for name, usual in zip(names, level, strict=False)]
        if given is not None:
            given = as_numbers("baseline", given)
            if given.shape not in ((), (count,)) or not np.isfinite(given).all():
                raise ValueError(
                    f"baseline must be a finite number, or one for each of the {count} channels, "
                    f"got {given!r:.80}"
                )
            level[:count] = given
        return level

    def _column_of_each_channel(self) -> list[Any]:
        """The channels of a category, and the flag of a missing value, count for their column."""
        if self.input_kind_ != "numbers":
            return ["token"]
        if hasattr(self, "columns_"):
            names = [name for name, kinds in self.columns_.items() for _ in kinds or [name]]
        else:
            names = getattr(self, "channel_names_", None) or [*range(self.n_channels_)]
        return [*names, *[names[own] for own in getattr(self, "flagged_channels_", ())]]

    def _labels(self, X: Any, x: Sequences) -> list[tuple[Any, Any]]:
        """Each sample's name, and those of its steps."""
        if x.table is not None:
            times = x.table.times()
            steps = [times[start : start + n] for start, n in zip(x.starts, x.lengths, strict=True)]
            ids = [0] if x.table.ids.isna().all() else x.table.ids
            return [*zip(ids, steps, strict=True)]
        if self.input_kind_ == "words":
            return [*enumerate(self.vocabulary_._split(as_list(X) or X))]
        return [*enumerate(map(np.arange, x.lengths))]

    def _ends_of_path(self, sample: Sequences, level: Array) -> list[Array]:
        """The baseline and the sample as the recurrent layers get them."""
        constant = sample.with_values(np.broadcast_to(level, sample.values.shape))
        ends = [self._prepare(own, self.model_.dtype).values for own in (constant, sample)]
        return [self._layers()[0](own)[0] for own in ends] if self.model_.takes_tokens else ends

    def _parts(self, gradient: Array, change: Array, values: Array, level: Array) -> Array:
        """From the mean gradient of the standardised views to a part for each raw value.

        "shape" is the same all along a straight path from a constant series, so it has no gradient
        there. It grows evenly from zero instead, and each step has the credit for its own value.
        """
        parts = gradient * change
        if self.model_.takes_tokens:
            return np.asarray(parts.sum(axis=1, keepdims=True))
        parts, gradient = (own.reshape(-1, *self.input_mean_.shape) for own in (parts, gradient))
        if "differences" in self.views_:
            # A value is added in its own step's difference, and subtracted in the next.
            view = self.views_.index("differences")
            slopes = gradient[1:, view] / self.input_scale_[view]
            parts[:, view] = (level - values) * np.diff(slopes, axis=0, prepend=0, append=0)
        return np.asarray(parts.sum(axis=1))


def _without_dropout(layer: Layer) -> Layer:
    """Gradients come from a training pass, which would drop units between stacked layers."""
    if not (config := layer.config()).get("dropout"):
        return layer
    return type(layer)(**config | {"dropout": 0.0, "parameters": layer.parameters()})


def _gradient_of(graph: Graph, column: int) -> Callable[[Array], Array]:
    frozen = set(graph.parameters())

    def gradient(points: Array) -> Array:
        y, _, backward = graph.forward(points)
        seed = np.zeros_like(y)
        seed[:, column] = 1
        return np.asarray(backward(seed, frozen=frozen, state_grad=False)[0])

    return gradient


def _mean_gradient(
    gradient: Callable[[Array], Array], start: Array, end: Array, change: float
) -> Array:
    """Along the straight path, by the trapezoid rule. The function moves by `change` on it."""
    way, size = end - start, max(BATCH_STEPS // len(start), 1)

    def summed(shares: Array) -> Array:
        total = np.zeros(start.shape)
        for first in range(0, len(shares), size):
            own = shares[first : first + size, None, None].astype(start.dtype)
            total += gradient(start + own * way).sum(axis=0, dtype=np.float64)
        return total

    count = FEWEST_INTERVALS
    total = summed(np.array([0, 1])) / 2 + summed(np.arange(1, count) / count)
    while count < MOST_INTERVALS:
        parts = total / count * way
        if abs(parts.sum() - change) <= TOLERANCE * np.abs(parts).sum():
            break
        total += summed((np.arange(count) + 0.5) / count)
        count *= 2
    return total / count


def _adding_up(parts: Array, change: float) -> Array:
    """What the rule has missed is shared out by size."""
    sizes = np.abs(parts)
    return np.asarray(parts + sizes * (change - parts.sum()) / (sizes.sum() or 1))
