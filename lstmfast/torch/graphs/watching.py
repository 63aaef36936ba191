"""What a module's Python does with tensors that a trace would miss."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

# What turns a tensor into a Python value, which a trace then holds as a constant.
CONVERSIONS = {
    *("__bool__", "__float__", "__int__", "__index__"),
    *("__array__", "item", "numpy", "tolist"),
}
COMPARISON = re.compile(r"(__)?[gl][et](__)?")
POOL = re.compile(r"_?(max|avg)_pool[123]d")


class Decision(NamedTuple):
    """A branch of Python's that a trace takes as final. `bound` is 0 where none is known."""

    place: str
    bound: int


class DataReads(TorchFunctionMode):
    """Finds where Python reads a value that comes from the inputs' data, or takes its `len`."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.data = WeakIdKeyDictionary(dict.fromkeys(inputs))
        self.places: dict[str, None] = {}
        self.takes_sizes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(torch.is_tensor(x) and x in self.data for x in pytree.tree_leaves((args, kwargs))):
            if getattr(func, "__name__", "") in CONVERSIONS:
                self.places |= dict.fromkeys(_caller())
            if getattr(func, "__name__", "") == "__len__":
                self.takes_sizes |= bool(_caller())
            # An assignment to a slice gives nothing, and changes its first argument.
            changed = pytree.tree_leaves(args[:1] if result is None else result)
            self.data.update(dict.fromkeys(filter(torch.is_tensor, changed)))
        return result


class FreeSizes(TorchFunctionMode):
    """For a trace, in which the size of an axis is a tensor. It keeps such sizes free.

    Where Python branches on one, the place is added to `decisions`, with any number that it was
    compared with. `len` must give a plain int. If that is among the `free` sizes, the tensor takes
    its place wherever PyTorch is given it.
    """

    def __init__(self, decisions: list[Decision], free: Collection[int]) -> None:
        super().__init__()
        self.decisions, self.free = decisions, free
        self.sizes: dict[int, Any] = {}
        # From the call before this one.
        self.bound = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__len__" and (length := int(func(*args))) in self.free:
            self.sizes.setdefault(length, args[0].size(0))
        elif self.sizes:
            args, kwargs = pytree.tree_map_only(int, lambda n: self.sizes.get(n, n), (args, kwargs))
        if name == "__bool__":
            self.decisions += [Decision(place, self.bound) for place in _caller()]
        numbers = [n for n in args if type(n) is int] if COMPARISON.fullmatch(name) else []
        self.bound = max(numbers, default=0)
        if (pool := POOL.fullmatch(name)) and (
            y := _whole_pool(pool[1], *args, **kwargs)
        ) is not None:
            return y
        if name == "chunk" and (steps := _single_steps(*args, **kwargs)):
            return steps
        return func(*args, **kwargs)


def _single_steps(input: Any, chunks: Any, dim: int = 0) -> Any:
    """`x.chunk(x.size(1), 1)` as a split, since a count of chunks must be fixed."""
    is_whole = torch.is_tensor(chunks) and int(chunks) == int(input.size(dim))
    return input.split(1, dim) if is_whole else None


def _whole_pool(kind: str, input: Any, kernel_size: Any, *_: Any, **__: Any) -> Any:
    """`max_pool1d(y, y.size(2))` and its like as a reduction, since a pool's size must be fixed."""
    sizes = pytree.tree_leaves(kernel_size)
    axes = [k - len(sizes) for k, size in enumerate(sizes) if torch.is_tensor(size)]
    whole = [input.shape[k] if k in axes else 1 for k in range(-len(sizes), 0)]
    if not axes or [*map(int, sizes)] != [*map(int, whole)]:
        return None
    return input.amax(axes, True) if kind == "max" else input.mean(axes, True)


def _caller() -> list[str]:
    """The line that called a mode, unless it is PyTorch's own, or can only raise an error."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    line, following = (linecache.getline(path, n).strip() for n in (number, number + 1))
    is_check = line.startswith("assert") or following.startswith("raise")
    return [] if is_check or path.startswith(torch.__path__[0]) else [f"{path}:{number}"]
