"""Which products of a quantized graph are taken in integers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...cells.levels import PRECISIONS, fitting_precision
from ..values import Tensor, Value, in_order


def sources_of(matrix: Tensor) -> list[Value]:
    """The weights of more than one axis that a known matrix is made from.

    There are none if it is a product itself, which has saved work already and would lose digits.
    """
    made_from = in_order([matrix])
    if any(value.primitive == "product" for value in made_from):
        return []
    return [value for value in made_from if value.primitive == "weight" and value.ndim > 1]


def precision_of(precisions: Mapping[str, str], matrices: Sequence[Tensor]) -> str | None:
    """The finest that their weights have. They are all (groups, depth…, columns), of one shape."""
    if not precisions:
        return None
    asked = {precisions.get(value.kind) for matrix in matrices for value in sources_of(matrix)}
    _, *depth, columns = matrices[0].shape
    finest = next((own for own in PRECISIONS if own in asked), None)
    return fitting_precision((columns, math.prod(depth)), finest)
