"""Matrix products and Einstein sums, as one product between moves."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence

from .moves import reshape, sliced, transpose
from .primitives import apply, product, reduce
from .values import Tensor, is_known

# A name for each axis of a tensor.
Labels = Sequence[Hashable]
# As in NumPy.
MAX_OPERANDS = 64


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """As in NumPy."""
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape}")
    if right.ndim == 2 and (is_known(right) or not is_known(left)):
        *rows, depth = left.shape
        y = product(reshape(left, (*rows, 1, depth)), reshape(right, (1, *right.shape)))
        return reshape(y, (*rows, right.shape[1]))
    rows, columns = ["row"] * (left.ndim > 1), ["column"] * (right.ndim > 1)
    return contract(
        (left, [*range(2 - left.ndim, 0), *rows, "depth"]),
        (right, [*range(2 - right.ndim, 0), "depth", *columns]),
        [*range(2 - max(left.ndim, right.ndim), 0), *rows, *columns],
    )


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """As in NumPy. Operands are multiplied from left to right."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_sound = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, wanted))
    if not is_sound or len(terms) != len(operands):
        raise ValueError(f"{equation!r:.100} is no equation for {len(operands)} operands")
    if len(operands) > MAX_OPERANDS:
        raise ValueError(f"an equation must have at most {MAX_OPERANDS} operands")
    labelled = [(x, _labels(term, x.ndim)) for term, x in zip(terms, operands, strict=True)]
    every = [label for _, labels in labelled for label in labels]
    if not arrow:
        wanted = "..." + "".join(
            sorted(c for c in set(given) if c.isalpha() and every.count(c) == 1)
        )
    unnamed = len({label for label in every if isinstance(label, int)}) * ("..." in wanted)
    result = _labels(wanted, len(wanted.replace(".", "")) + unnamed)
    if len(set(result)) < len(result) or not set(result) <= set(every):
        raise ValueError(f"the output of {equation!r:.100} must name axes of its inputs, once each")
    (y, labels), *rest = [_diagonal(x, labels) for x, labels in labelled]
    for index, other in enumerate(rest, 1):
        later = {*result, *[label for _, own in rest[index:] for label in own]}
        kept = [label for label in dict.fromkeys([*labels, *other[1]]) if label in later]
        y, labels = contract((y, labels), other, kept), kept
    y = reduce("sum", y, [axis for axis, label in enumerate(labels) if label not in result])
    return _arranged(y, [label for label in labels if label in result], result)


def _labels(term: str, ndim: int) -> Labels:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    unnamed = ndim - len(before) - len(after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ValueError(f"{term!r:.100} does not name {ndim} axes")
    return [*before, *range(-unnamed, 0), *after]


def _diagonal(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """Axes of the same name become one."""
    for label in dict.fromkeys(labels):
        while len(same := [axis for axis, own in enumerate(labels) if own == label][:2]) == 2:
            if (size := x.shape[same[0]]) != x.shape[same[1]]:
                raise ValueError(f"the axes {label!r} of {x.shape} must be of one size")
            others = [axis for axis in range(x.ndim) if axis not in same]
            x = transpose(x, [*others, *same])
            x = sliced(reshape(x, (*x.shape[:-2], size * size)), {-1: slice(0, None, size + 1)})
            labels = [*[labels[axis] for axis in others], label]
    return x, labels


def _arranged(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    return transpose(x, [labels.index(label) for label in order])


def contract(first: tuple[Tensor, Labels], second: tuple[Tensor, Labels], result: Labels) -> Tensor:
    """Multiply along the axes of the same name, and sum over those that `result` lacks."""
    # Weights go on the right, where they are packed once.
    if is_known(first[0]) and not is_known(second[0]):
        first, second = second, first
    own = [
        {k: n for k, n in zip(labels, x.shape, strict=True) if n != 1}
        for x, labels in (first, second)
    ]
    sizes = own[0] | own[1]
    if any(sizes[label] != size for label, size in own[0].items()):
        raise ValueError(f"cannot multiply {first[0].shape} by {second[0].shape}")
    shared = [label for label in own[0] if label in own[1]]
    groups, depth = [k for k in shared if k in result], [k for k in shared if k not in result]
    rows, columns = ([k for k in side if k in result and k not in shared] for side in own)

    def arranged(side: int, *blocks: Labels) -> Tensor:
        """With an axis for each block."""
        order = [label for block in blocks for label in block]
        x = reshape((first, second)[side][0], [*own[side].values()])
        x = reduce("sum", x, [axis for axis, label in enumerate(own[side]) if label not in order])
        x = _arranged(x, [label for label in own[side] if label in order], order)
        return reshape(x, [math.prod([sizes[label] for label in block]) for block in blocks])

    left = arranged(0, *[[label] for label in rows], groups, depth)
    right = arranged(1, groups, depth, columns)
    y = product(left, right) if depth else apply("multiply", left, reshape(right, right.shape[::2]))
    found = [*rows, *groups, *columns]
    y = _arranged(reshape(y, [sizes[k] for k in found]), found, [k for k in result if k in sizes])
    return reshape(y, [sizes.get(label, 1) for label in result])
