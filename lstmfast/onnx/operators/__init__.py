"""The table of ONNX operators, each composed from the graph's primitives."""

import functools

from .. import recurrent

# Importing a module adds its operators to the table.
from . import (  # noqa: F401
    activations,
    arithmetic,
    products,
    reductions,
    resampling,
    shapes,
    spectra,
)
from .table import DTYPES, OPERATORS, SHAPE_READERS, add_operators

__all__ = ["DTYPES", "OPERATORS", "SHAPE_READERS"]

add_operators(**{kind: functools.partial(recurrent.build, kind) for kind in recurrent.ONNX_GATES})
