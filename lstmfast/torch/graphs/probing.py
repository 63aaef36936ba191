"""Which axes of its example a module leaves free, and its outputs at other sizes of those.

No module declares its free axes, so they are found by calling it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from math import isqrt
from typing import NamedTuple, TypeAlias

import numpy as np

from ...checks import Array, Arrays
from ...conversion import Unsupported

# An input's name and one of its axes; and axes whose sizes must change together.
Axis: TypeAlias = tuple[str, int]
Group: TypeAlias = tuple[Axis, ...]

# Of the sets of equally long axes, this many are tried.
MAX_TRIALS = 300
# Each free axis is also tried at this size, or at more than twice the example's.
LONG = 41
# A loop over this many steps, or over a strided half of them, still has trips enough to be read.
SMALL = 17
# The largest difference that passes, as a share of an output's largest value, by the bytes of a
# float. It leaves room for the rounding of a long recurrence. What a trace gets wrong is far more.
TOLERANCES = {4: 3e-4, 8: 1e-6}


class Probe(NamedTuple):
    """One call of the module. `is_padded` if its lengths all end before its last step."""

    inputs: Arrays
    outputs: Arrays
    is_padded: bool = False

    @property
    def title(self) -> str:
        return ", ".join(f"{name} of shape {x.shape}" for name, x in self.inputs.items())


class Prober:
    def __init__(
        self,
        run: Callable[[Arrays], Arrays],
        example: Arrays,
        free: Mapping[str, Sequence[int]] | None,
    ) -> None:
        self.run, self.example, self.rng = run, example, np.random.default_rng(0)
        self.first = Probe(example, run(example))
        again = run(example)
        if not all(np.array_equal(y, again[k], True) for k, y in self.first.outputs.items()):
            raise Unsupported(
                "two calls on the example differ, so the module draws random numbers or keeps a "
                "state of its own. Have forward take and give that state, and pair them in state="
            )
        self.groups = self._find_groups(self._candidates(free))

    def size(self, group: Group) -> int:
        name, axis = group[0]
        return int(self.example[name].shape[axis])

    def probes(self) -> list[Probe]:
        """The example, other values in its shapes, and other sizes, as far as the module runs."""
        changes: list[dict[Group, int]] = [{}]
        for group in self.groups:
            size = self.size(group)
            changes += [
                {group: n}
                for n in {1, size - 1, size + 3, 2 * size, max(LONG, 2 * size + 1)} - {0, size}
            ]
        changes.append({group: self.size(group) + 2 + k for k, group in enumerate(self.groups)})
        found = [self.first, *filter(None, map(self.at, changes))]
        for group in self.groups:
            if any(self._are_lengths(name, group) for name in self.example):
                found += filter(None, [self._called({group: self.size(group) + 2}, False)])
        return found

    def general(self) -> Probe:
        """A call to trace. A size of 1 is often special, as to `squeeze` and to broadcasting."""
        ones = [group for group in self.groups if self.size(group) == 1]
        return (ones and self.at({group: 2 + k for k, group in enumerate(ones)})) or self.first

    def distinct_sizes(self, taken: Collection[int]) -> dict[Group, int]:
        """Sizes that a number in a trace can be recognised by: primes that nothing else has.

        They are small if the module allows that. If it takes none, they are the example's.
        """
        taken = {*taken, *itertools.chain(*[x.shape for x in self.example.values()])}
        for least in (SMALL, max(map(self.size, self.groups), default=0) + SMALL):
            primes = (
                n for n in itertools.count(least) if all(n % k for k in range(2, isqrt(n) + 1))
            )
            sizes = dict(zip(self.groups, (n for n in primes if n not in taken), strict=False))
            if self.at(sizes):
                return sizes
        return {group: self.size(group) for group in self.groups}

    def inputs_at(self, sizes: Mapping[Group, int]) -> Arrays:
        return (self.at(sizes) or self.first).inputs

    def at(self, sizes: Mapping[Group, int]) -> Probe | None:
        """None if the module refuses these sizes."""
        if probe := self._called(sizes, True):
            return probe
        # What looked like lengths may have been ids.
        has_lengths = any(self._are_lengths(x, group) for x in self.example for group in sizes)
        return self._called(sizes, False) if has_lengths else None

    def _candidates(self, free: Mapping[str, Sequence[int]] | None) -> list[Axis]:
        every = [(name, axis) for name, x in self.example.items() for axis in range(x.ndim)]
        if free is None:
            return every
        try:
            return [(x, range(self.example[x].ndim)[axis]) for x in free for axis in free[x]]
        except (KeyError, IndexError, TypeError):
            shapes = {name: x.shape for name, x in self.example.items()}
            raise ValueError(
                f"free must map inputs to lists of their axes, got {free!r:.200} for {shapes}"
            ) from None

    def _find_groups(self, axes: Sequence[Axis]) -> list[Group]:
        by_size: dict[int, list[Axis]] = defaultdict(list)
        for axis in axes:
            by_size[self.size((axis,))].append(axis)
        groups: list[Group] = []
        for size, equal in by_size.items():
            left = set(equal)
            for group in itertools.islice(_subsets(equal), MAX_TRIALS):
                # An axis may be free alone, by broadcasting or indexing, and also with others.
                within = {axis for own in groups if set(own) < set(group) for axis in own}
                if left & set(group) and (set(group) <= left | within or size == 1):
                    # A size of 1 shows nothing, as any axis may be broadcast.
                    others = {2 * size, size + 3, size - 1} - {0, 1}
                    if any(self.at({group: other}) for other in others) and not any(
                        set(own) < set(group) and self._is_idle(group, own) for own in groups
                    ):
                        groups = [own for own in groups if not set(own) < set(group)] + [group]
                        left -= set(group)
        return groups

    def _is_idle(self, group: Group, part: Group) -> bool:
        """Whether the rest of the group is free without this part of it."""
        rest = tuple([axis for axis in group if axis not in part])
        return self.at({rest: 2 * self.size(group)}) is not None

    def _are_lengths(self, name: str, group: Group) -> bool:
        x, size = self.example[name], self.size(group)
        if x.dtype.kind not in "iu" or x.ndim != 1 or not x.size or (name, 0) in group:
            return False
        return bool(
            x.min() >= 0 and (x.max() == size or ("len" in name and x.max() < size != len(x)))
        )

    def _called(self, sizes: Mapping[Group, int], fits_lengths: bool) -> Probe | None:
        inputs, by_axis = {}, {axis: size for group, size in sizes.items() for axis in group}
        for name, x in self.example.items():
            shape = [by_axis.get((name, axis), size) for axis, size in enumerate(x.shape)]
            inputs[name] = own = self._like(x, shape)
            if x.dtype.kind in "iu" and x.ndim == 1 and own.size:
                longest = [n for group, n in sizes.items() if self._are_lengths(name, group)]
                if longest and fits_lengths:
                    own[:] = self.rng.integers(1, longest[0] + 1, len(own))
                own[self.rng.integers(len(own))] = (
                    longest[0] if longest and fits_lengths else x.max()
                )
                if (x[:-1] >= x[1:]).all():
                    own[::-1].sort()
        try:
            return Probe(inputs, self.run(inputs), not fits_lengths)
        except Exception:  # The module's own code may refuse a size in any way.
            return None

    def _like(self, x: Array, shape: Sequence[int]) -> Array:
        """Drawn from the example's own values, so that ids stay ids and masks stay masks."""
        if x.dtype.kind == "f" and (not x.size or x.min() == x.max()):
            return np.asarray(self.rng.normal(size=shape), x.dtype)
        return np.asarray(self.rng.choice(x.ravel() if x.size else [0], shape), x.dtype)


def _subsets(axes: Sequence[Axis]) -> Iterator[Group]:
    """The likeliest first: single axes, then one axis of each input, then by size."""
    by_input = [[*own] for _, own in itertools.groupby(axes, lambda axis: axis[0])]
    yield from itertools.combinations(axes, 1)
    yield from itertools.product(*by_input) if len(by_input) > 1 else ()
    for count in range(2, len(axes) + 1):
        yield from itertools.combinations(axes, count)


def largest_values(probes: Sequence[Probe]) -> dict[str, float]:
    return {
        name: max(float(np.abs(y[np.isfinite(y)]).max(initial=0)) for y in outputs)
        for name in probes[0].outputs
        for outputs in [
            [probe.outputs[name].astype(float) for probe in probes if name in probe.outputs]
        ]
    }


def difference(name: str, found: Array, expected: Array, largest: float) -> str | None:
    """None if they match. Where the module gives NaN, anything does."""
    if found.shape != expected.shape:
        return f"{name!r} has shape {found.shape}, and the module's {expected.shape}"
    if expected.dtype.kind != "f":
        # Rounding may decide a near tie the other way.
        wrong = np.count_nonzero(found != expected)
        return f"{name!r} differs in {wrong} places" if wrong > expected.size // 100 else None
    with np.errstate(all="ignore"):
        gaps = np.where((found == expected) | np.isnan(expected), 0, np.abs(found - expected))
    if (gap := gaps.max(initial=0)) <= largest * TOLERANCES[min(found.itemsize, expected.itemsize)]:
        return None
    return f"{name!r} is off by {gap:.2g}, in values of up to {largest:.2g}"
