"""Which products of a quantized graph are taken in integers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...cells.levels import PRECISIONS, fitting_precision
from ..matrices import sources_of
from ..values import Tensor


def precision_of(precisions: Mapping[str, str], matrices: Sequence[Tensor]) -> str | None:
    """The finest that their weights have. They are all (groups, depth…, columns), of one shape."""
    if not precisions:
        return None
    asked = {precisions.get(value.kind) for matrix in matrices for value in sources_of(matrix)}
    _, *depth, columns = matrices[0].shape
    finest = next((own for own in (None, *PRECISIONS) if own in asked), None)
    return fitting_precision((columns, math.prod(depth)), finest)
