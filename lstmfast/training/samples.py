"""A data set in the forms that callers have it, checked against itself and the model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, as_lengths, as_numbers
from ..graph.axes import Extent, Rows
from ..losses import target_weights
from .batches import Minibatch, Targets, Window, by_name, for_each
from .columns import Chosen, Column, ListedColumn, is_listed
from .trainees import Port, Trainee

POOLING_HINT = "; for one target per sequence, use return_sequences=False or a pooling layer"


class TargetColumns(NamedTuple):
    y: Column
    weights: Column | None
    # The time axis of the output.
    axis: Rows
    is_unaligned: bool


class Samples:
    """`unaligned` has an entry for each output that is scored: whether each of its targets is a
    sequence of its own length, whose steps are not those of the output.
    """

    def __init__(
        self, trainee: Trainee, data: Minibatch, prefix: str, unaligned: Mapping[str, bool]
    ) -> None:
        self.time_major, self.prefix = not trainee.model.batch_first, prefix
        x = self._required("x", data.x, trainee.inputs, trainee.inputs)
        ports, axes = trainee.ports(x, data.lengths is not None)
        self.inputs = {
            name: self._input(_label("x", name, ports), x[name], port)
            for name, port in ports.items()
        }
        self.count = self._count_samples()
        # For each of the time axes that the inputs have: the first input on it.
        self.leaders = {port.axis: name for name, port in reversed(ports.items()) if port.has_time}
        self._read_lengths(ports, data.lengths)

        whole = trainee.outputs if len(unaligned) > 1 or isinstance(data.y, Mapping) else unaligned
        y = self._required("y", data.y, whole, unaligned)
        weights = for_each(f"{prefix}sample_weight", data.sample_weight, trainee.outputs)
        wanting = [name for name, is_unaligned in unaligned.items() if is_unaligned]
        if data.target_lengths is not None and not wanting:
            raise ValueError(f"{prefix}target_lengths needs a loss that takes them, such as ctc")
        own_lengths = for_each(f"{prefix}target_lengths", data.target_lengths, wanting)
        self.targets: dict[str, TargetColumns] = {}
        for name, is_unaligned in unaligned.items():
            label, axis = _label("y", name, axes), Rows.SEQUENCE if is_unaligned else axes[name]
            column = (
                self._target_sequences(label, y[name], own_lengths.get(name))
                if is_unaligned
                else self._matching(label, y[name], axis, POOLING_HINT)
            )
            own = self._weights(_label("sample_weight", name, axes), weights.get(name), axis)
            self.targets[name] = TargetColumns(column, own, axes[name], is_unaligned)
        self.resets = None
        if data.resets is not None:
            if Rows.STEP not in self.leaders:
                raise ValueError(f"{prefix}resets must be None, as x has no time axis")
            self.resets = self._matching("resets", data.resets, Rows.STEP)

    @property
    def lengths(self) -> Array | None:
        """Those of the model's first sequence, by which samples are bucketed and cut."""
        return self._extent(Rows.STEP).lengths

    def columns(self) -> Iterator[tuple[Column, Column | None]]:
        """The inputs and then the targets, each with the weights that say where it counts."""
        yield from ((column, None) for column in self.inputs.values())
        yield from ((own.y, own.weights) for own in self.targets.values())

    def part(self, rows: slice) -> Samples:
        part = copy.copy(self)
        part.count, part.resets = (
            len(range(self.count)[rows]),
            self.resets and self.resets.part(rows),
        )
        part.inputs = {name: column.part(rows) for name, column in self.inputs.items()}
        part.targets = {
            name: own._replace(y=own.y.part(rows), weights=own.weights and own.weights.part(rows))
            for name, own in self.targets.items()
        }
        return part

    def windows(self, rows: Chosen, size: int | None) -> list[slice]:
        """The spans of at most `size` steps that cover the longest of these samples."""
        steps, lengths = self._extent(Rows.STEP)
        steps = steps if lengths is None else int(lengths[rows].max(initial=0))
        if size is None or steps <= size:
            return [slice(0, steps)]
        return [slice(start, min(start + size, steps)) for start in range(0, steps, size)]

    def take(self, rows: Chosen, window: slice) -> Window:
        def cut(column: Column, swaps: bool = self.time_major) -> tuple[Array, Array | None]:
            steps, lengths = column.span(rows, window)
            array = column.take(rows, steps)
            return array.swapaxes(0, 1) if swaps and column.per_step else array, lengths

        x, lengths, targets = {}, {}, {}
        for name, column in self.inputs.items():
            x[name], own = cut(column)
            if own is not None:
                lengths[name] = own
        for name, (column, weights, axis, is_unaligned) in self.targets.items():
            # Unaligned targets are (samples, longest, ...) in either layout.
            y, own = cut(column, self.time_major and not is_unaligned)
            weighting = cut(weights)[0] if weights else None
            if is_unaligned:
                steps = lengths.get(self.leaders.get(axis.root, ""))
                targets[name] = Targets(
                    y, None if steps is None else axis.count(steps), weighting, own
                )
            else:
                targets[name] = Targets(y, own, weighting, None)
        size = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        return Window(size, x, lengths, cut(self.resets)[0] if self.resets else None, targets)

    def live(self, sample: int, window: slice) -> Iterator[tuple[Column, Array]]:
        """One sample's x and y within a window, without padding or targets that have no weight."""
        row = slice(sample, sample + 1)
        for column, weights in self.columns():
            steps, lengths = column.span(row, window)
            if column.per_step:
                count = column.shape[1] - steps.start if lengths is None else int(lengths[0])
                steps = slice(steps.start, min(steps.start + count, steps.stop or count))
            values = column.take(row, steps)
            if weights is not None:
                own = weights.take(row, steps)
                values = np.where(
                    own.reshape(own.shape + (1,) * (values.ndim - own.ndim)) > 0, values, 0
                )
            yield column, values[0]

    def find_non_finite(self, rows: Chosen, window: slice) -> str | None:
        """Where these samples first hold a NaN or an infinity that counts."""
        for sample in np.arange(self.count)[rows]:
            for column, values in self.live(sample, window):
                if len(found := np.argwhere(~np.isfinite(values))):
                    step = f" at step {window.start + found[0][0]}" if column.per_step else ""
                    value = values[tuple(found[0])]
                    return f"{self.prefix}{column.name} has {value} in sample {sample}{step}"
        return None

    def _extent(self, axis: Rows) -> Extent:
        if axis.root not in self.leaders:
            return Extent(axis.count(0) if axis.rule else 0)
        column = self.inputs[self.leaders[axis.root]]
        lengths = column.lengths
        return Extent(axis.count(column.shape[1]), None if lengths is None else axis.count(lengths))

    def _required(
        self, argument: str, given: Any, names: Collection[str], required: Collection[str]
    ) -> dict[str, Any]:
        named = by_name(self.prefix + argument, given, names)
        if missing := [name for name in required if name not in named]:
            hint = "; to leave an output out, give loss as a dict of the others" * (argument == "y")
            raise ValueError(f"{self.prefix}{argument} lacks {missing[0]!r}{hint}")
        return named

    def _count_samples(self) -> int:
        counts = {column.name: column.shape[0] for column in self.inputs.values()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"{self.prefix}x must have as many samples in each input, got {counts}"
            )
        return max(counts.values())

    def _input(self, name: str, value: Any, port: Port) -> Column:
        column = self._column(name, value, port.has_time)
        shape, step = column.shape, port.step
        # The layers would take a batch that lacks an axis for one sequence.
        leading = len(shape) - len(step)
        pairs = zip(step, shape[leading:], strict=False)
        if leading >= 1 + port.has_time and all(isinstance(n, str) or n == m for n, m in pairs):
            return column
        axes = "time, samples" if self.time_major else "samples, time"
        axes = axes if port.has_time else "samples"
        features = "".join(f", {size}" for size in step)
        raise ValueError(
            f"{self.prefix}{name} must have shape ({axes}{features}), "
            f"got {self._as_given(shape, port.has_time)}"
        )

    def _read_lengths(self, ports: Mapping[str, Port], given: Any) -> None:
        """Inputs on one time axis share their lengths."""
        name, timed = f"{self.prefix}lengths", [key for key in ports if ports[key].has_time]
        if given is not None and not timed:
            raise ValueError(f"{name} must be None, as x has no time axis")
        if len(self.leaders) > 1 and not isinstance(given, Mapping | None):
            raise ValueError(f"{name} must be a dict by input, as {timed} do not share their steps")
        named = for_each(name, given, timed)
        for axis in self.leaders:
            columns = {key: self.inputs[key] for key in timed if ports[key].axis == axis}
            found = []
            for key, column in columns.items():
                steps = column.shape[1]
                if isinstance(column, ListedColumn) and column.listed.min() < steps:
                    if key in named:
                        raise ValueError(
                            f"{name} must be None when x is a list of sequences of their own "
                            "lengths"
                        )
                    found.append(column.listed)
                elif key in named:
                    found.append(as_lengths(named[key], self.count, steps, name))
            is_same = all(np.array_equal(own, found[0]) for own in found)
            if not is_same or len({column.shape[1] for column in columns.values()}) > 1:
                raise ValueError(
                    f"{self.prefix}x must have the same steps and lengths in {list(columns)}, "
                    "which the model combines step by step"
                )
            for column in columns.values():
                column.lengths, column.is_windowed = found[0] if found else None, axis == Rows.STEP

    def _weights(self, name: str, value: Any, axis: Rows) -> Column | None:
        if value is None:
            return None
        per_step = is_listed(value) or np.ndim(value) > 1
        column = self._matching(name, value, axis if per_step else Rows.SEQUENCE)
        if len(column.shape) == 1:
            target_weights((self.count,), None, column.array, True)
        return column

    def _target_sequences(self, name: str, y: Any, lengths: Any) -> Column:
        column = (
            ListedColumn(name, y, self.prefix)
            if is_listed(y)
            else Column(name, as_numbers(self.prefix + name, y), True)
        )
        if len(column.shape) < 2 or column.shape[0] != self.count:
            raise ValueError(
                f"{self.prefix}{name} must have a sequence for each of the {self.count} samples of "
                f"x, got shape {column.shape}"
            )
        steps, name = column.shape[1], f"{self.prefix}target_lengths"
        own = column.listed if isinstance(column, ListedColumn) else np.full(self.count, steps)
        if lengths is not None and (own < steps).any():
            raise ValueError(f"{name} must be None when y is a list of their own lengths")
        column.lengths = own if lengths is None else as_lengths(lengths, self.count, steps, name)
        return column

    def _column(self, name: str, value: Any, per_step: bool) -> Column:
        if per_step and is_listed(value):
            return ListedColumn(name, value, self.prefix)
        array = as_numbers(self.prefix + name, value)
        swapped = per_step and self.time_major and array.ndim > 1
        return Column(name, array.swapaxes(0, 1) if swapped else array, per_step)

    def _as_given(self, shape: tuple[int, ...], per_step: bool) -> tuple[int, ...]:
        return (*shape[1::-1], *shape[2:]) if per_step and self.time_major else shape

    def _matching(self, name: str, value: Any, axis: Rows, hint: str = "") -> Column:
        """With an entry for each sample, and for each of its steps on any time axis."""
        per_step, (steps, lengths) = axis != Rows.SEQUENCE, self._extent(axis)
        column, hint = self._column(name, value, per_step), hint * per_step
        if per_step:
            column.lengths, column.is_windowed = lengths, axis == Rows.STEP
        expected, source = (self.count, steps)[: 1 + per_step], "output" if axis.rule else "x"
        if isinstance(column, ListedColumn) and column.shape[0] == self.count:
            lengths = np.full(self.count, steps) if lengths is None else lengths
            if not (wrong := column.listed != lengths).any() or (column.listed == steps).all():
                return column
            index = int(wrong.argmax())
            raise ValueError(
                f"{self.prefix}{name}[{index}] must have {lengths[index]} steps like its {source}, "
                f"got {column.listed[index]}{hint}"
            )
        if column.shape[: len(expected)] != expected:
            raise ValueError(
                f"{self.prefix}{name} must have an entry for each "
                f"{'step' if per_step else 'sample'} of {'the ' * bool(axis.rule)}{source}, so a "
                f"shape that starts with {self._as_given(expected, per_step)}, "
                f"got {self._as_given(column.shape, per_step)}{hint}"
            )
        return column


def _label(argument: str, name: str, among: Collection[str]) -> str:
    return f"{argument}[{name!r}]" if len(among) > 1 else argument
