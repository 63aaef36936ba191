"""Where a model's symbols begin, and the names of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..checks import FLOAT32, check_choice, check_count, check_dtype
from ..graph.steps import TOKENS
from ..graph.values import Rows, placeholder
from .nodes import Carried
from .symbol import Symbol, Timing, check_name, check_symbol, new_call

Symbols: TypeAlias = Symbol | Sequence[Symbol] | Mapping[str, Symbol]


class Input(Symbol):
    """An input of a `Graph`. As in Keras, `shape` leaves out the batch.

    (None, 8) is a sequence of 8 features, and so is (30, 8). (5,) is static: one row for each
    sequence. With an integer `dtype` it holds token ids, (None,) or (30,) in a sequence and () one
    alone. `time` overrules that guess about the first size. Floats take the layers' dtype.

    >>> Input((None, 8)).shape, Input(5).shape, Input((None,), dtype="int64")
    ((None, None, 8), (None, 5), Input((None, None), tokens))
    """

    def __init__(
        self,
        shape: int | Sequence[int | None],
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        time: bool | None = None,
    ) -> None:
        sizes: list[Any] = [*shape] if isinstance(shape, Sequence) else [shape]
        is_tokens = dtype is not None and np.dtype(dtype).kind in "iu"
        if check_choice("time", time, (None, True, False)) is None:
            time = len(sizes) > 1 - is_tokens or sizes[:1] == [None]
        if None in sizes[bool(time) :] or (time and not sizes):
            raise ValueError(
                f"shape must leave out the batch, and only time, the first size, may be None: got "
                f"{shape}"
            )
        steps = sizes.pop(0) if time else None
        steps = None if steps is None else check_count("the size of time", steps)
        step = tuple([check_count("each size in shape", size) for size in sizes])
        if is_tokens and step:
            raise ValueError(
                f"shape must be (None,) for a sequence of token ids, or () for one, got {shape}: "
                "give each column of ids an Input of its own"
            )
        self.name = check_name(name)
        self._dtype = None if is_tokens or dtype is None else check_dtype(dtype)
        call, rows = new_call("input", (), {}), Rows.STEP if time else Rows.SEQUENCE
        value = placeholder("x", step, TOKENS if is_tokens else FLOAT32, rows)
        timing = Timing(frozenset([call.serial]), steps) if time else Timing()
        super().__init__(call, 0, Carried(value), timing, has_batch=True)


def _named(side: str, given: Any, usual: str) -> dict[str, Symbol]:
    """Without a dict, a symbol goes by its own name or its layer's, or else by its place."""
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        names = [
            getattr(check_symbol(f"each of the {side}", x), "name", x._call.settings.get("name"))
            or (f"{usual}{index}" if len(listed) > 1 else usual)
            for index, x in enumerate(listed)
        ]
        if len(set(names)) < len(names):
            raise ValueError(f"{side} must have different names, got {names}: give them as a dict")
        given = dict(zip(names, listed, strict=True))
    if not given or not all(isinstance(name, str) for name in given):
        raise ValueError(f"{side} must be one or more symbols, with strings for any names")
    return {name: check_symbol(f"{side}[{name!r}]", x) for name, x in given.items()}


def named_inputs(given: Symbols) -> dict[str, Input]:
    inputs = {}
    for name, x in _named("inputs", given, "x").items():
        if not isinstance(x, Input):
            raise TypeError(f"input {name!r} must be an lf.Input, got a symbol made from one")
        inputs[name] = x
    if len(set(map(id, inputs.values()))) < len(inputs):
        raise ValueError("inputs must have each Input once")
    return inputs


def named_outputs(given: Symbols) -> dict[str, Symbol]:
    outputs = _named("outputs", given, "y")
    for name, y in outputs.items():
        if y._is_tokens or not y._has_batch:
            raise ValueError(f"output {name!r} must be floats that come from an input, got {y}")
    return outputs
