"""How much work a graph from a file may ask for."""

from __future__ import annotations

from contextlib import AbstractContextManager

from .probing import is_probing
from .values import Allowance, spending

# What any file may make in one trace: nodes, elements of constants, and elements of data.
FREE_NODES, FREE_CONSTANTS, FREE_DATA = 1 << 15, 1 << 23, 1 << 25
# What it may make besides, for each of its nodes, stored numbers and elements of input.
NODES_PER_NODE, CONSTANTS_PER_STORED, CONSTANTS_PER_INPUT, DATA_PER_INPUT = 64, 32, 256, 4096


def within_limits(nodes: int, stored: int, inputs: int = 0) -> AbstractContextManager[None]:
    """For a file of this many nodes and numbers, on this many elements of input."""
    earned = CONSTANTS_PER_STORED * stored
    # Nobody has paid for the input of a probe. Its data is never made, but constants would be.
    given = 0 if is_probing() else inputs
    return spending(
        Allowance(
            FREE_NODES + NODES_PER_NODE * nodes + given,
            FREE_CONSTANTS + earned + CONSTANTS_PER_INPUT * given,
            # Each element of input may meet each weight, in a window and in a product.
            FREE_DATA + earned + (DATA_PER_INPUT + 2 * stored) * inputs,
        )
    )
