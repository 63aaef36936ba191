"""An embedding folded into the cell after it.

With few distinct tokens, the input's product is taken once for each row of the table, and the time
loop looks the result up. The sums are the same ones, in the same order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..cells.levels import SCALES, Integers
from ..cells.wiring import Cell, compile_dense
from ..checks import Array, Arrays
from . import steps
from .batches import Batch
from .scopes import Scope
from .sections import Backward, Section
from .values import Rows, Value, placeholder
from .weights import Matrices, Owner

# A call must have this many steps for each row of the table.
STEPS_PER_TOKEN = 2


def tokens_to_fold(x: Value, cell: Cell, scope: Scope) -> int:
    """The rows of the table that `x` was looked up in, if the cell is to fold it, and otherwise 0.

    Where a call with more steps would, the scope learns how many.
    """
    if x not in scope.foldable or scope.table is None:
        return 0
    tokens = scope.table.shape[0]
    if not cell.folds(tokens, x.dtype):
        return 0
    if x.rows in scope.mode.folded:
        return tokens
    scope.steps_to_fold[x.rows] = STEPS_PER_TOKEN * tokens
    return 0


def fold(
    x: Value, plain: Matrices, cell: Cell, integers: Integers, isa: str, scope: Scope
) -> tuple[Value, Folded]:
    """What the cell takes in the place of `x` and of its `plain` weights."""
    assert scope.table is not None
    (tokens, width), mode, sums = scope.table.shape, scope.mode, len(cell.gates) * cell.hidden_size
    own = tuple(("weight", itemsize) for name, itemsize in integers if name == "weight_ih")
    program = compile_dense(width, sums, cell.biases_input, mode.dtype, isa, None, False, own)
    roles = ["weight", "bias"][: 1 + cell.biases_input]
    dense = Matrices(Owner(0, ""), program, plain.backend, roles)
    rows = placeholder("table", (width,), mode.dtype, Rows.STEP)
    y = steps.each_step("product dense", rows, program, dense, (sums,))
    folded = Folded(
        plain.owner, plain.program, plain.backend, plain.roles, plain.suffixes, table=scope.table
    )
    folded.product = Section([rows], [y], scope.target)
    return steps.as_numbers(scope.foldable[x], tokens, mode.dtype), folded


class FoldedWeights(list[Any]):
    """Each direction's packed weights, with the backward of the product that gave its sums."""

    backwards: list[Backward]
    # Another graph of the same layers may have made them, with a product of its own.
    product: Section


class Folded(Matrices):
    """A cell's parameters with the table's sums in the place of "weight_ih".

    `product` is a dense layer along the table's rows, whose "weight" is a direction's "weight_ih".
    """

    product: Section

    def pack(self, arrays: Arrays, table: Array | None) -> FoldedWeights:
        assert table is not None
        (x,), (y,), (dense,) = self.product.inputs, self.product.outputs, self.product.packings
        assert isinstance(dense, Matrices)
        packed = FoldedWeights()
        packed.backwards, packed.product = [], self.product
        for suffix in self.suffixes:
            own = self.by_role(arrays, suffix)
            names = [f"weight_ih{scale}" for scale in ("", *SCALES)] + [*dense.roles[1:]]
            taken = {name.replace("_ih", ""): own.pop(name) for name in names if name in own}
            values = {x: table[None], dense: dense.pack(taken, None)}
            packed.backwards.append(self.product.forward(values, Batch(1, len(table))))
            packed.append(self._packed(own | {"weight_ih": np.ascontiguousarray(values[y][0].T)}))
        return packed

    def pull_back(self, prepared: FoldedWeights, gradient: list[Arrays]) -> Arrays:
        assert self.table is not None
        product = prepared.product
        (x,), (y,), (dense,) = product.inputs, product.outputs, product.packings
        d_tables = []
        for own, backward in zip(gradient, prepared.backwards, strict=True):
            d_sums = np.ascontiguousarray(own["weight_ih"].T)
            d_tables.append(backward({y: d_sums[None]}, frozenset([x, dense]), own)[x][0])
            own["weight_ih"] = own.pop("weight")
        d_table = d_tables[0] if len(d_tables) == 1 else d_tables[0] + d_tables[1]
        return super().pull_back(prepared, gradient) | {self.table.names[0]: d_table}
