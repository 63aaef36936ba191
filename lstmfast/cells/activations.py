"""Activations by name, in the form that include/activations.h computes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..checks import Array, check_choice, check_number

# A name, or a name followed by its numbers.
ActivationSpec: TypeAlias = str | Sequence[Any]


class Curve(NamedTuple):
    """clamp(scale · curve(slope · x) + offset, low, high); "linear" has its slope below 0 only."""

    curve: str
    slope: float = 1.0
    scale: float = 1.0
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def at(self, x: float) -> float:
        sloped = self.slope * x
        y = {
            "sigmoid": math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
            "tanh": math.tanh(sloped),
            "linear": sloped if x < 0 else x,
            "softsign": sloped / (1 + abs(sloped)),
        }[self.curve]
        return min(max(self.scale * y + self.offset, self.low), self.high)

    def clipped(self, limit: float | None) -> Curve:
        """Every curve is monotonic, so clamping its input is clamping its output."""
        if limit is None:
            return self
        low, high = sorted((self.at(-limit), self.at(limit)))
        return self._replace(low=low, high=high)

    def value(self, saved: Array) -> Array:
        """From what a kernel saves for backward, which for a sigmoid is its odds, exp(−x)."""
        return self._share(1, saved) if self.curve == "sigmoid" else saved

    def complement(self, saved: Array) -> Array:
        """1 − `value`, with all its digits."""
        return self._share(saved, saved) if self.curve == "sigmoid" else 1 - saved

    def _share(self, part: Array | int, odds: Array) -> Array:
        with np.errstate(under="ignore"):
            share: Array = part / (1 + odds)
            share[share < np.finfo(share.dtype).tiny] = 0
            return share.clip(self.low, self.high, out=share)


# Each curve, and the fields that the numbers after its name set.
ACTIVATIONS = {
    "sigmoid": (Curve("sigmoid"), ()),
    "tanh": (Curve("tanh"), ()),
    "relu": (Curve("linear", low=0.0), ()),
    "linear": (Curve("linear"), ("scale", "offset")),
    "softsign": (Curve("softsign"), ()),
    "hard_sigmoid": (Curve("linear", 1.0, 0.2, 0.5, 0.0, 1.0), ("scale", "offset")),
    "leaky_relu": (Curve("linear", 0.01), ("slope",)),
    "scaled_tanh": (Curve("tanh"), ("scale", "slope")),
}
# Cells save a curve's value and find its slope from that, so only a layer has these too.
LAYER_ACTIVATIONS = ACTIVATIONS | {
    "elu": (Curve("elu"), ("slope",)),
    "selu": (Curve("elu", 1.6732632423543772, 1.0507009873554805), ()),
    **{name: (Curve(name), ()) for name in ("gelu", "gelu_tanh", "silu", "softplus")},
}


def check_activation(
    argument: str, spec: Any, known: Mapping[str, tuple[Curve, tuple[str, ...]]] = ACTIVATIONS
) -> tuple[ActivationSpec, Curve]:
    """The spec in plain Python values, and its curve."""
    name, *numbers = spec if isinstance(spec, list | tuple) and spec else [spec]
    curve, fields = known[check_choice(argument, name, list(known))]
    if len(numbers) > len(fields):
        raise ValueError(f"{argument} {name!r} takes {len(fields)} numbers at most, got {spec!r}")
    values: dict[str, Any] = {
        field: check_number(f"the {field} of {argument}", number)
        for field, number in zip(fields, numbers, strict=False)
    }
    curve = curve._replace(**values)
    if curve.scale == 0 or (curve.curve == "linear" and curve.slope < 0):
        raise ValueError(f"{argument} must be monotonic and not constant, got {spec!r}")
    return ((name, *values.values()) if numbers else name), curve
