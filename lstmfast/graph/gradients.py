"""Backward as a graph of its own, from one rule for each primitive.

A gradient may have anything in its padding, as it ends in a kernel, which reads none.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .moves import expand, join, pad, reshape, sliced
from .primitives import apply, reduce
from .reference import slices
from .steps import Node, like
from .values import Tensor, Value
from .weights import Packing

# What a gradient can be wanted for.
Source: TypeAlias = Value | Packing


class Share(NamedTuple):
    """What one reader adds to a value's gradient: to all of it, or to the region that it cut."""

    gradient: Tensor
    region: tuple[range, ...] | None = None


def is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def gradients(
    order: Sequence[Value], seeds: Mapping[Value, Value], wanted: Collection[Source]
) -> dict[Source, Value]:
    """From the gradients of some values in `order` to those of its `wanted` inputs and weights."""
    active = set(wanted)
    for value in order:
        if isinstance(value, Node):
            if value.kernel.weights in active or not active.isdisjoint(value.inputs):
                active.add(value)
        elif is_float(value) and any(isinstance(x, Value) and x in active for x in value.inputs):
            active.add(value)

    shares: dict[Value, list[Share]] = defaultdict(list, {y: [Share(seeds[y])] for y in seeds})
    found: dict[Source, Value] = {}
    for value in reversed(order):
        if value not in active or value.primitive == "result":
            continue
        if isinstance(value, Node):
            totals = [y and _total(y, shares[y]) for y in value.results]
            if not any(totals):
                continue
            backward = _kernel(value, totals)
            for x, dx in zip(value.operands, backward.results, strict=True):
                if x and dx and x in active:
                    shares[x].append(Share(dx))
            if value.kernel.weights in active and backward.weights_gradient:
                found[value.kernel.weights] = backward.weights_gradient
        elif dy := _total(value, shares[value]):
            for index, operand in enumerate(value.inputs):
                if isinstance(operand, Value) and operand in active:
                    shares[operand].append(RULES[value.primitive](value, dy, index))
    for source in wanted:
        if isinstance(source, Value) and (total := _total(source, shares[source])):
            found[source] = total
    return found


def _total(value: Value, shares: list[Share]) -> Value | None:
    """A value that is used twice has the sum of both gradients."""
    terms = [gradient for gradient, region in shares if region is None]
    parts = [(gradient, region) for gradient, region in shares if region is not None]
    covered = np.zeros(value.shape if parts else (), int)
    for _, region in parts:
        covered[slices(region)] += 1
    if (covered == 1).all():
        terms.append(join(value.shape, [(g, dict(enumerate(slices(r)[:-1]))) for g, r in parts]))
    else:
        for gradient, region in parts:
            around = [(cut.start, n - cut.stop) for cut, n in zip(region, value.shape, strict=True)]
            terms.append(pad(gradient, around))
    total = functools.reduce(functools.partial(apply, "add"), terms) if terms else None
    assert total is None or isinstance(total, Value)
    return total


def _kernel(node: Node, seeds: list[Value | None]) -> Node:
    """A kernel's job has its own backward."""
    operands = [x if k in node.kernel.rereads else None for k, x in enumerate(node.operands)]
    outlines = [like(x) if x and is_float(x) else None for x in node.operands]
    name = f"{node.primitive} {node.kind} backward"
    return Node(name, node.kernel, operands, outlines, node.rows, node, seeds)


def _map(value: Value, dy: Value, index: int) -> Share:
    match value.kind, index:
        case "add", _:
            return Share(dy)
        case "multiply", _:
            return Share(apply("multiply", dy, value.inputs[1 - index]))
        case "divide", 0:
            return Share(apply("divide", dy, value.inputs[1]))
    raise NotImplementedError(f"{value} has no gradient")


def _move(value: Value, dy: Value, index: int) -> Share:
    match value.kind:
        case "reshape":
            return Share(reshape(dy, value.inputs[0].shape))
        case "slice":
            return Share(dy, value.settings)
        case "join":
            return Share(sliced(dy, dict(enumerate(slices(value.settings[index])[:-1]))))
    raise NotImplementedError(f"{value} has no gradient")


def _reduce(value: Value, dy: Value, index: int) -> Share:
    (x,), axes = value.inputs, value.settings
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if value.kind == "sum":
        return Share(expand(reshape(dy, kept), x.shape))
    # Of the terms that are the maximum or NaN, the first has the highest rank, and gets it all.
    terms = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    ranks = np.arange(math.prod(terms), 0, -1, dtype=x.dtype).reshape(terms)
    is_largest = apply("where", apply("equal", x, x), apply("equal", x, reshape(value, kept)), True)
    first = reduce("max", apply("where", is_largest, ranks, 0), axes, keepdims=True)
    return Share(apply("where", apply("equal", ranks, first), reshape(dy, kept), 0))


RULES = {"map": _map, "move": _move, "reduce": _reduce}
