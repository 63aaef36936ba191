"""An embedding folded into the cell after it.

With few distinct tokens, the input's product is taken once for each row of the table, and the time
loop looks the result up. The sums are the same ones, in the same order.
"""

from __future__ import annotations

import functools

import numpy as np

from ..cells.levels import SCALES
from ..checks import Array, Arrays
from .cell_stage import CellStage
from .pointwise import DenseStage
from .stage import Batch, StageBackward, StageState

# A larger table of sums is slower to read from than the product is to take.
MAX_TABLE_BYTES = 4 << 20


def is_worth_folding(table: Array, stage: CellStage, rows: int) -> bool:
    sums = len(table) * len(stage.cell.gates) * stage.cell.hidden_size
    return rows >= 2 * len(table) and sums * table.itemsize <= MAX_TABLE_BYTES


class FoldedCellStage(CellStage):
    """Takes (batch, time, 1) token ids. What its backward gives as dx is the table's gradient."""

    def __init__(self, plain: CellStage, table: Array) -> None:
        vars(self).update(vars(plain), arrays=dict(plain.arrays), packed=None)
        self.compile = functools.partial(self.compile, tokens=len(table))
        self.plain = self.compile(False, False)
        self.products: list[tuple[dict[str, str], StageBackward]] = []
        for way in self.ways:
            names = {"weight": "weight_ih" + way.suffix}
            if names["weight"] + SCALES[0] in self.arrays:
                names |= {"weight" + scale: names["weight"] + scale for scale in SCALES}
            if self.cell.biases_input:
                names["bias"] = "bias" + way.suffix
            arrays = {role: self.arrays.pop(name) for role, name in names.items()}
            dense = DenseStage(arrays, self.isa, self.backend)
            sums, backward = dense.run(table[None], (), Batch(), 0, True)
            assert backward is not None
            self.arrays[names["weight"]] = np.ascontiguousarray(sums[0].T)
            self.products.append((names, backward))

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        y, cell_backward = super().run(x, state, batch, position, keep)
        if cell_backward is None:
            return y, None

        def backward(
            dy: Array, dstate: StageState, input_grad: bool, weight_grad: bool
        ) -> tuple[Array | None, Arrays]:
            grads = cell_backward(dy, dstate, False, input_grad or weight_grad)[1]
            d_table = None
            for names, product_backward in self.products if grads else ():
                d_sums = np.ascontiguousarray(grads[names["weight"]].T)
                d_rows, found = product_backward(d_sums[None], (), True, True)
                assert d_rows is not None
                d_table = d_rows[0] if d_table is None else d_table + d_rows[0]
                grads |= {name: found[role] for role, name in names.items()}
            return d_table, grads

        return y, backward
