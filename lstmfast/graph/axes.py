"""The free axes of values: a call's sequences, and any number of time axes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from ..checks import Array

Count = TypeVar("Count", int, Array)

# The executor's sums of these and a count of steps must not overflow.
MAX_FACTOR = 1 << 40


class Rule(NamedTuple):
    """Where `parent` has n steps, the axis has scale × max(0, (n + offset) // stride)."""

    parent: Rows
    offset: int = 0
    stride: int = 1
    scale: int = 1


class Rows(int):
    """The axes in front of a value's shape. Their sizes stay free until a plan runs.

    From `STEP` up, each stands for the sequences and one time axis. A call gives the lengths of
    that axis, or else they follow from another's by a `rule`. Equal rules give the same axis.
    """

    # None: the value comes from weights and constants alone.
    SHARED: ClassVar[Rows]
    # One for the sequences or streams of a call.
    SEQUENCE: ClassVar[Rows]
    # The steps of a model's first input, and those of a decoder.
    STEP: ClassVar[Rows]
    TARGET: ClassVar[Rows]

    rule: Rule | None = None

    @staticmethod
    def given(index: int) -> Rows:
        """One of the time axes that a call supplies. The first two are `STEP` and `TARGET`."""
        return _named(index)

    @staticmethod
    def fixed(steps: int) -> Rows:
        """An axis on which every sequence has this many steps."""
        return _named(Rule(Rows.SEQUENCE, scale=steps))

    @property
    def root(self) -> Rows:
        """The axis of the call that this one follows from, or `SEQUENCE` for a fixed one."""
        return self.rule.parent.root if self.rule else self

    @property
    def spacing(self) -> int:
        """How many steps of its root there are for each of its own, and at least 1."""
        if self.rule is None or self.root == Rows.SEQUENCE:
            return 1
        return max(self.rule.parent.spacing * self.rule.stride // self.rule.scale, 1)

    def windowed(self, offset: int, stride: int) -> Rows:
        """The axis with (n + offset) // stride steps.

        Rules are merged, so that padding after a cut gives the first axis again. A sequence that
        was too short for the cut then gets back only the steps that it had.
        """
        rule = self.rule or Rule(self)
        if self.root == Rows.SEQUENCE:
            return Rows.fixed(max(0, (rule.scale + offset) // stride))
        if 0 <= offset < stride and rule.scale % stride == 0:
            return _derived(rule._replace(scale=rule.scale // stride))
        if rule.scale == 1:
            return _derived(
                Rule(rule.parent, rule.offset + offset * rule.stride, rule.stride * stride)
            )
        return _derived(Rule(self, offset, stride))

    def repeated(self, factor: int) -> Rows:
        rule = self.rule or Rule(self)
        return _derived(rule._replace(scale=rule.scale * factor))

    def count(self, steps: Count) -> Count:
        """Its steps, or its lengths, where its root has these."""
        if self.rule is None:
            return steps if self >= Rows.STEP else steps * 0 + 1
        parent, offset, stride, scale = self.rule
        counts: Any = (parent.count(steps) + offset) // stride
        return cast(Count, scale * counts * (counts > 0))

    def __reduce__(self) -> tuple[Any, ...]:
        """Numbers are given out as axes are first used, so they differ between processes."""
        return _named, (next(key for key, axis in list(_axes.items()) if axis is self),)


class Extent(NamedTuple):
    """A time axis in one call. `lengths` is None where no sequence is padded."""

    steps: int
    lengths: Array | None = None


_axes: dict[Hashable, Rows] = {}
_numbers = itertools.count()


def _named(key: Hashable) -> Rows:
    """An axis has a higher number than its parent. Of two threads that race, both get one."""
    if (axis := _axes.get(key)) is not None:
        return axis
    axis = Rows(next(_numbers))
    if isinstance(key, Rule):
        if max(abs(key.offset), key.stride, key.scale) > MAX_FACTOR:
            raise ValueError(f"a model's strides, windows and repeats must be below {MAX_FACTOR}")
        axis.rule = key
    return _axes.setdefault(key, axis)


def _derived(rule: Rule) -> Rows:
    is_same = rule == Rule(rule.parent) and rule.parent >= Rows.STEP
    return rule.parent if is_same else _named(rule)


Rows.SHARED, Rows.SEQUENCE, Rows.STEP, Rows.TARGET = map(_named, ["shared", "sequence", 0, 1])
