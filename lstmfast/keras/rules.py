"""One call of a Keras layer, on symbols."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import ops
from ..checks import Array
from ..conversion import Unsupported, dtype_for
from ..layers import CustomRNN, Dropout, Flip, Layer, Merge, Parameter, Reshape
from ..layers.stacks import Recurrent
from ..symbols.symbol import Symbol
from . import attention, compositions
from .compositions import MERGES, Tensor, masked
from .graph import ENDS_MASK, RECURRENT, Part
from .layers import (
    ALONG_TIME,
    CONVOLUTIONS,
    NORMS,
    POOLS,
    STEPWISE,
    WINDOW_POOLS,
    Converter,
    is_last_axis,
    target_shape,
    window_of,
)
from .operations import ACTIVATIONS, normalized, plain_name
from .time_axes import in_either_form, reshaped, reshaped_steps, timed, untimed

Made = TypeVar("Made")

JOINING = (*MERGES, "Concatenate", "Dot", *attention.ATTENTION)
COMPOSED = (
    *("Conv1DTranspose", "Flatten", "Masking", "Normalization", "Permute", "PReLU"),
    *("RepeatVector", "Rescaling", "Reshape", "UnitNormalization"),
)
KNOWN = {*STEPWISE, *ALONG_TIME, *RECURRENT, *JOINING, *COMPOSED}


class Rules:
    """A layer that is called again gets the same layers of ours, and so shares their weights."""

    def __init__(self, converter: Converter) -> None:
        self.converter, self.release = converter, converter.source.release
        self._made: dict[Hashable, Any] = {}

    def check(self, part: Part) -> None:
        """Raise for whatever is wrong with it, as far as that shows without its input."""
        if part.kind in RECURRENT:
            self._once(part, "stack", lambda: self.converter.recurrent(part))
        elif part.kind not in KNOWN:
            self.converter.linear(part, tuple)
        elif isinstance(spec := part.config.get("activation"), str | dict):
            self._activation(spec)

    def single(self, part: Part, x: Tensor, is_each_step: bool) -> Tensor:
        """A layer of one input and one output. Within a TimeDistributed, it sees one step."""
        if part.kind == "Masking":
            live = ops.max(timed(x.symbol) != part.config["mask_value"], -1)
            if is_each_step or live.ndim != 2:
                raise Unsupported("its input must be a sequence of vectors")
            return Tensor(masked(timed(x.symbol), live), live)
        if part.kind == "RepeatVector" and not is_each_step:
            vector = untimed(x.symbol)
            return Tensor(self._through(part, vector), vector=vector)
        if is_each_step and part.kind not in STEPWISE:
            y = self._within_step(part, x.symbol)
        else:
            y = self._symbol(part, x, is_each_step)
        if part.kind in ("Dense", "Conv1DTranspose", *CONVOLUTIONS):
            y = self._activation(part.config.get("activation"))(y)
        if part.kind == "Embedding":
            return Tensor(
                y, x.symbol != 0 if part.config.get("mask_zero") and y._has_time else None
            )
        return Tensor(y) if part.kind.startswith(ENDS_MASK) else x._replace(symbol=y, vector=None)

    def joining(self, part: Part, given: list[Tensor], keywords: dict[str, Any]) -> list[Tensor]:
        if part.kind == "Dot":
            return [Tensor(compositions.dot(part, *[x.symbol for x in given]))]
        if part.kind in attention.ATTENTION:
            return self._attention(part, [*given, given[1]][:3], keywords)
        merged = compositions.merged(part, given, self.release)
        return [merged._replace(has_lost_mask=any(x.has_lost_mask for x in given))]

    def recurrent(
        self, part: Part, x: Tensor, initial: list[Symbol], mask: Symbol | None
    ) -> list[Tensor]:
        """The outputs, and then any final states. `mask` is the one that the layer gets."""
        stack = self._once(part, "stack", lambda: self.converter.recurrent(part))
        fill = None if mask is None else self.converter.fill(part)
        y, given, final = timed(x.symbol), [*map(untimed, initial)], []
        for layer, rate in zip(stack.layers, stack.dropouts, strict=True):
            y = Dropout(rate, variational=True)(y) if rate else y
            parts, ways = len(layer._layout.arrays), 1 + layer.bidirectional
            # Keras lists each direction's h and c, and we each array's directions.
            own, given = given[: parts * ways], given[parts * ways :]
            state: Any = tuple([own[first::parts] for first in range(parts)])
            state = None if not own else state if parts > 1 else state[0]
            y, state = layer(_with_mask(y, mask), state, return_state=True, name=_name(part))
            y = ops.with_mask(y, None) if mask is not None and y._has_time else y
            arrays = [h if ways > 1 else [h] for h in (state if parts > 1 else [state])]
            final += [h for direction in zip(*arrays, strict=True) for h in direction]
        if mask is not None and fill == "zeros":
            y = masked(y, mask)
        elif mask is not None and initial and self.converter.starts_with_zeros(part):
            y = _zero_until_live(y, mask, stack.layers[-1])
        y = Flip()(y) if stack.is_flipped else y
        y = Merge(stack.layers[0].hidden_size, stack.merge)(y) if stack.merge else y
        ys = ops.split(y, 2) if stack.is_unmerged else [y]
        source = x if mask is None else Tensor(x.symbol, mask)
        return [
            *[self.passed_on(source, y) for y in ys],
            *map(Tensor, final if stack.gives_state else []),
        ]

    def passed_on(self, x: Tensor, y: Symbol) -> Tensor:
        """The output of a recurrent or TimeDistributed layer, where some versions end a mask."""
        if not y._has_time:
            return Tensor(y)
        if self.converter.keep_mask:
            return Tensor(y, x.mask)
        return Tensor(y, has_lost_mask=x.has_lost_mask or x.mask is not None)

    def mask_of(self, x: Tensor) -> Symbol | None:
        """For a layer that heeds it."""
        if x.has_lost_mask:
            if self.converter.keep_mask is None:
                raise self.converter.unknown_reach()
            self.converter.note_end_of_mask()
        return x.mask

    def _attention(self, part: Part, given: list[Tensor], keywords: dict[str, Any]) -> list[Tensor]:
        """`given` has the queries, the values and the keys."""
        if part.config.get("dropout"):
            self.converter.caveats.append(f"{part} drops scores in training, which is left out")
        xs = [x.symbol for x in given]
        if part.kind != "MultiHeadAttention":
            roles = attention.weight_roles(part)
            weights = dict(zip(roles, self._parameters(part, len(roles), roles), strict=True))
            mask, live = map(self.mask_of, given[:2])
            y, *scores = attention.one_head(part, xs, live, weights, keywords)
            return [Tensor(y if mask is None else masked(y, mask), mask), *map(Tensor, scores)]
        masks = [keywords.get(f"{name}_mask") for name in ("query", "value", "key", "attention")]
        if any(mask is not None for mask in [*masks, *map(self.mask_of, given)]):
            raise Unsupported("it must not get a mask, which Keras's versions treat differently")

        def make() -> dict[str, Parameter]:
            arrays = attention.projections(self.converter.original(part), self.converter.source)
            return {role: self._parameter(part, role, own) for role, own in arrays.items()}

        weights = self._once(part, "parameters", make)
        return [*map(Tensor, attention.several_heads(part, xs, weights, keywords))]

    def _once(self, part: Part, role: Hashable, make: Callable[[], Made]) -> Made:
        if (key := (self.converter.original(part).trail, role)) not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def _parameters(self, part: Part, count: int, roles: Sequence[str] = ("",)) -> list[Parameter]:
        def make() -> list[Parameter]:
            arrays = self.converter.weights(part, count)
            return [self._parameter(part, *own) for own in zip(roles, arrays, strict=False)]

        return self._once(part, "parameters", make)

    def _parameter(self, part: Part, role: str, array: Array) -> Parameter:
        dtype = dtype_for(array, self.converter.dtype)
        return Parameter(array, name=f"{_name(part)}{role}", dtype=dtype)

    def _through(self, part: Part, x: Symbol, is_each_step: bool = False) -> Symbol:
        """The ordinary layers that stand for it."""

        def make() -> list[Layer]:
            return self.converter.linear(part, lambda: x.shape[is_each_step:])

        for layer in self._once(part, "layers", make):
            x = layer(x, name=_name(part))
        return x

    def _activation(self, spec: Any) -> Callable[[Symbol], Symbol]:
        try:
            layers = self.converter.activation(spec)
        except Unsupported:
            if isinstance(spec, str) and plain_name(spec) in ACTIVATIONS:
                return ACTIVATIONS[plain_name(spec)]
            raise
        if spec in ("softmax", "log_softmax"):
            along_last = ACTIVATIONS[plain_name(spec)]
            return lambda x: layers[0](x) if len(x._step) == 1 else along_last(x)
        return lambda x: _on_rows(layers[0], x) if layers else x

    def _symbol(self, part: Part, given: Tensor, is_each_step: bool) -> Symbol:
        kind, config, x = part.kind, part.config, given.symbol
        y: Symbol
        match kind:
            case "Activation":
                return self._activation(config["activation"])(x)
            case "Dense" | "LayerNormalization" | "BatchNormalization":
                return self._on_last_axis(part, given, is_each_step)
            case "ReLU" if config.get("max_value") is not None or config.get("threshold"):
                return compositions.rectified(part, x)
            case "Softmax":
                if self.mask_of(given) is not None:
                    raise Unsupported("it must not get a mask")
                (axis,) = np.ravel(config["axis"]).tolist()
                return ops.softmax(x, axis + (is_each_step and axis > 0))
            case "Flatten" | "Reshape":
                return reshaped(x, target_shape(part, x.shape[1:]))
            case "Permute":
                y = in_either_form(ops.transpose, x, [0, *config["dims"]])
            case "PReLU":
                (slope,) = self._parameters(part, 1)
                y = in_either_form(lambda own: ops.where(own > 0, own, own * slope), x)
            case "Rescaling":
                y = x * _numbers(config["scale"]) + _numbers(config["offset"])
            case "UnitNormalization":
                y = in_either_form(normalized, x, config["axis"], epsilon=1e-12)
            case "Normalization":
                statistics = [config.get("mean"), config.get("variance")]
                if statistics[0] is None:
                    statistics = [*self.converter.weights(part, 3)[:2]]
                return compositions.standardized(part, x, *map(_numbers, statistics))
            case "Conv1DTranspose":
                return self._transposed(part, timed(x))
            case _ if kind in POOLS:
                return self._pooled(part, given)
            case _ if kind in ALONG_TIME:
                return self._through(part, timed(x))
            case "Embedding":
                return self._through(part, x)
            case _:
                return _on_rows(functools.partial(self._through, part), x)
        return y

    def _on_last_axis(self, part: Part, given: Tensor, is_each_step: bool) -> Symbol:
        x = given.symbol
        x = untimed(x) if not x._step else timed(x) if len(x._step) > 1 else x
        if part.kind in NORMS and not is_last_axis(
            part.config["axis"], lambda: x.shape[is_each_step:]
        ):
            return self._layer_norm(part, x, is_each_step)
        if len(x._step) > 1:
            # Each row of a step becomes a step.
            rows = Reshape((-1, x._step[-1]))(ops.reshape(x, [-1]))
            y = self._through(part._replace(config=part.config | {"axis": -1}), rows)
            step = [*x._step[:-1], *y._step]
            return ops.reshape(Reshape((-1, math.prod(step)))(y), step)
        if part.kind != "BatchNormalization" or given.mask is None or self.release < (3,):
            return self._through(part, x, is_each_step)
        return ops.with_mask(self._through(part, _with_mask(x, given.mask), is_each_step), None)

    def _layer_norm(self, part: Part, x: Symbol, is_each_step: bool) -> Symbol:
        """Over several axes, or over one that is not the last."""
        config = part.config
        if part.kind != "LayerNormalization" or config.get("rms_scaling"):
            raise Unsupported("it must work on the last axis")
        axes = sorted(
            axis % (x.ndim - is_each_step) + is_each_step
            for axis in np.ravel(config["axis"]).tolist()
        )
        x = untimed(x) if 1 in axes else x
        centred = x - ops.mean(x, axes, True)
        y = centred / ops.sqrt(ops.mean(ops.square(centred), axes, True) + config["epsilon"])
        steps = [operator.mul] * config["scale"] + [operator.add] * config["center"]
        shape = [size if axis in axes else 1 for axis, size in enumerate(x._step, x._leading)]
        for step, own in zip(steps, self._parameters(part, len(steps), ("", ".bias")), strict=True):
            y = step(y, ops.reshape(own, shape))
        return y

    def _pooled(self, part: Part, given: Tensor) -> Symbol:
        is_first = part.config.get("data_format") == "channels_first"
        mask = self.mask_of(given) if "Average" in part.kind else None
        x = _with_mask(given.symbol if is_first else timed(given.symbol), mask)
        reduce = ops.mean if "Average" in part.kind else ops.max
        return reduce(x, 1 + is_first, bool(part.config.get("keepdims")))

    def _transposed(self, part: Part, x: Symbol) -> Symbol:
        def make() -> Layer:
            if part.config.get("data_format") == "channels_first":
                raise Unsupported("it must have data_format='channels_last'")
            (kernel,), bias = self.converter.filters(part)
            padding = compositions.transposed_padding(part, len(kernel))
            flipped, dilation = kernel[::-1].swapaxes(1, 2), window["dilation"]
            return self.converter.convolution(flipped, bias, dilation=dilation, padding=padding)

        window = window_of(part.config)
        spread = compositions.with_zeros_between(x, window["stride"])
        y: Symbol = self._once(part, "layers", make)(spread, name=_name(part))
        return y

    def _within_step(self, part: Part, x: Symbol) -> Symbol:
        kind, config = part.kind, part.config
        if config.get("data_format") == "channels_first":
            raise Unsupported("it must have data_format='channels_last'")
        if kind in ("Flatten", "Reshape"):
            return reshaped_steps(x, target_shape(part, x._step))
        if kind == "Permute":
            return ops.transpose(x, [0, 1, *[axis + 1 for axis in config["dims"]]])
        if kind in (*POOLS, *WINDOW_POOLS):
            return compositions.pooled_within_step(part, x)
        if kind != "Conv1D" or config.get("groups", 1) != 1:
            raise Unsupported("it is not supported within a TimeDistributed")
        kernel, *bias = self._parameters(part, 1 + config["use_bias"], ("", ".bias"))
        taps, inside = compositions.taps_within_step(part, x, kernel._step[0])
        rows = ops.reshape(taps if inside.all() else taps * inside, [*taps._step[:-2], -1])
        return sum(bias, rows @ ops.reshape(kernel, [-1, kernel._step[-1]]))


def _name(part: Part) -> str:
    """A wrapped layer goes by its wrapper's name."""
    names = [step.name for step in part.trail if step.name]
    return re.sub(r"[@\s]", "_", names[-1] if names else part.name) or part.kind


def _numbers(value: Any) -> Array:
    return np.asarray(value["config"]["value"] if isinstance(value, dict) else value, np.float64)


def _zero_until_live(y: Symbol, mask: Symbol, layer: Recurrent) -> Symbol:
    """The layer's output, with zeros for as long as each of its directions has met no live step."""
    if not y._has_time:
        return masked(y, ops.max(mask, 1))

    def has_started(live: Symbol, seen: Symbol) -> Symbol:
        return ops.maximum(live, seen)

    ways = {name: layer.config()[name] for name in ("bidirectional", "reverse", "dtype")}
    seen = CustomRNN(has_started, 1, 1, **ways)(ops.reshape(mask, [1]))
    return ops.where(seen[..., np.arange(seen.shape[-1] or 1).repeat(layer.hidden_size)], y, 0)


def _with_mask(x: Symbol, mask: Symbol | None) -> Symbol:
    return x if mask is None else ops.with_mask(x, mask)


def _on_rows(function: Callable[[Symbol], Symbol], x: Symbol) -> Symbol:
    """A layer that treats each number alone, on steps of any shape."""
    return reshaped_steps(function(reshaped_steps(x, [math.prod(x._step)])), x._step)
