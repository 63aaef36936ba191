"""Backward as a graph of its own, from the rules in derivatives.py.

A gradient may have anything in its padding, as it ends in a kernel, which reads none.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from .derivatives import RULES, Share
from .moves import join, pad, reshape
from .primitives import apply
from .reference import slices
from .steps import Node, computed, like, pool
from .values import Rows, Shape, Tensor, Value
from .weights import Packing

# What a gradient can be wanted for.
Source: TypeAlias = Value | Packing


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
        elif value.size and (dy := _total(value, shares[value])):
            for index, operand in enumerate(value.inputs):
                if isinstance(operand, Value) and operand in active and operand.size:
                    shares[operand] += RULES[value.primitive](value, dy, index)
    for source in wanted:
        if isinstance(source, Value) and (total := _total(source, shares[source])):
            found[source] = total
    return found


def _total(value: Value, shares: list[Share]) -> Value | None:
    """A value that is used twice has the sum of both gradients."""
    shares = [_without_steps(share) if value.rows < Rows.STEP else share for share in shares]
    terms = [gradient for gradient, region in shares if region is None]
    parts = [(gradient, region) for gradient, region in shares if region is not None]
    if parts and _fill(value, [region for _, region in parts]):
        terms.append(join(value.shape, [(g, dict(enumerate(slices(r)[:-1]))) for g, r in parts]))
    else:
        terms += [_among_zeros(gradient, region, value.shape) for gradient, region in parts]
    total = functools.reduce(functools.partial(apply, "add"), terms) if terms else None
    assert total is None or isinstance(total, Value)
    return total


def _fill(value: Value, regions: list[tuple[range, ...]]) -> bool:
    """Whether each of its elements is in just one of the regions."""
    if sum(math.prod(map(len, region)) for region in regions) != value.size:
        return False
    covered = np.zeros(value.shape, bool)
    for region in regions:
        covered[slices(region)] = True
    return bool(covered.all())


def _among_zeros(part: Tensor, region: tuple[range, ...], shape: Shape) -> Tensor:
    for axis, cut in enumerate(region):
        if cut.step > 1 and len(cut) > 1:
            before, after = part.shape[:axis], part.shape[axis + 1 :]
            gaps = [(0, cut.step - 1 if own == axis + 1 else 0) for own in range(part.ndim + 1)]
            part = pad(reshape(part, (*before, len(cut), 1, *after)), gaps)
            part = reshape(part, (*before, -1, *after))
    sides = zip(region, part.shape, shape, strict=True)
    return pad(part, [(cut.start, size - cut.start - own) for cut, own, size in sides])


def _without_steps(share: Share) -> Share:
    """A value of a whole sequence that was read at each step has the sum over the live steps."""
    dy = share.gradient
    is_along_time = isinstance(dy, Value) and dy.rows >= Rows.STEP
    return share._replace(gradient=pool("sum", computed(dy), None)) if is_along_time else share


def _kernel(node: Node, seeds: list[Value | None]) -> Node:
    """A kernel's job has its own backward."""
    operands = [x if k in node.kernel.rereads else None for k, x in enumerate(node.operands)]
    outlines = [like(x) if x and is_float(x) else None for x in node.operands]
    name = f"{node.primitive} {node.kind} backward"
    return Node(name, node.kernel, operands, outlines, node.rows, node, seeds)
