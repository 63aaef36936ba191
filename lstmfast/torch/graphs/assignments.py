"""A loop that assigns to `y[:, t]`, as one that collects its steps and assigns them all at once.

In ONNX each assignment makes a new whole `y`, so the loop could be no cell, and its time would grow
with the square of its length.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

EVERYTHING = slice(None)


class Pending(NamedTuple):
    """The values for some places along an axis of a tensor, by their indices."""

    target: torch.Tensor
    axis: int
    values: dict[int, torch.Tensor]


class StackedAssignments(TorchFunctionMode):
    """Holds assignments back until their tensor is read. `counts` has how many went together."""

    def __init__(self) -> None:
        super().__init__()
        self.pending: dict[int, Pending] = {}
        self.counts: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__setitem__" and self._hold(*args):
            return None
        # An attribute, such as the shape, comes as a call of its descriptor.
        name = func.__self__.__name__ if name == "__get__" else name
        if name not in ("size", "dim", "__len__", "shape", "device", "dtype"):
            for x in pytree.tree_leaves((args, kwargs)):
                self._assign(id(x))
        return func(*args, **kwargs or {})

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        for key in [*self.pending]:
            self._assign(key)

    def _hold(self, target: torch.Tensor, index: Any, value: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        axes = [k for k, part in enumerate(parts) if type(part) is not slice or part != EVERYTHING]
        if len(axes) != 1 or type(place := parts[axes[0]]) is not int or place < 0:
            return False
        if not torch.is_tensor(value) or value.dim() != target.dim() - 1:
            return False
        self._assign(id(value))
        if (own := self.pending.get(id(target))) and (
            own.axis != axes[0] or place not in (min(own.values) - 1, max(own.values) + 1)
        ):
            self._assign(id(target))
        self.pending.setdefault(id(target), Pending(target, axes[0], {})).values[place] = value
        return True

    def _assign(self, key: int) -> None:
        if key in self.pending:
            target, axis, values = self.pending.pop(key)
            # From the end, so that it holds for any length.
            stop = max(values) + 1 - int(target.size(axis))
            index = (*[EVERYTHING] * axis, slice(min(values), stop or None))
            target[index] = torch.stack([values[place] for place in sorted(values)], axis)
            self.counts.append(len(values))
