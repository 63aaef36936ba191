"""From the values of one step to its terms, and to the weights that those read.

A node is computed in the pieces that its readers ask for, so a slice of a sum of products becomes a
gate with rows of the matrices. Gates with the same operands are then joined again. So it makes no
difference whether a cell is written with one product and a split, or with one for each gate.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._program import MAX_GATES, STATE_ROOM
from ...checks import Array
from ..moves import concat, reshape
from ..primitives import apply
from ..values import Tensor, Value
from .cell import EquationCell, picked
from .terms import FIRST_STATE, Group, Term, runs_between
from .units import NotACell, Units

# A node that is read in more pieces is computed whole, and a longer sum is taken in parts.
MAX_PIECES, MAX_PRODUCTS = 16, 4


class Part(NamedTuple):
    """Some rows of a known node's tensor, and of a matrix also some columns."""

    node: int
    rows: Array
    columns: tuple[int, ...] | None = None


class Sum(NamedTuple):
    """Products, with their operands; vectors; and other terms. More may yet be added to it."""

    width: int
    products: tuple[tuple[int, Part], ...] = ()
    vectors: tuple[Part, ...] = ()
    others: tuple[int, ...] = ()


def cell_of(
    inputs: Sequence[Value],
    states: Sequence[Value],
    updates: Sequence[Tensor],
    names: Sequence[str],
    batch: int = 1,
) -> tuple[EquationCell, dict[str, Tensor]]:
    """The cell that takes these states to their updates, and the known tensors that it reads.

    Its input is the rows of `inputs` side by side. Each value has `batch` rows.
    """
    if len(states) > STATE_ROOM:
        raise NotACell(f"a cell can have at most {STATE_ROOM} states, got {len(states)}")
    units = Units(inputs, states, batch)
    reader = _Reader(units, [*map(units.of, updates)])
    cell = EquationCell(
        reader.terms[FIRST_STATE].width, False, tuple(reader.terms), tuple(reader.groups),
        tuple(reader.updates), tuple(names),
    )  # fmt: skip
    return cell, reader.weights


class _Reader:
    def __init__(self, units: Units, results: Sequence[Array]) -> None:
        self.units, self.nodes = units, units.nodes
        self.terms: list[Term] = []
        self.groups: list[Group] = []
        self.weights: dict[str, Tensor] = {}
        self._places: dict[Term, int] = {}
        self._gates: dict[int, Sum] = {}
        self._vectors: dict[tuple[int, bytes], str] = {}
        # For each node, how often each piece of it is read. A piece is the bytes of its indices.
        self._asked: dict[int, Counter[bytes]] = defaultdict(Counter)
        self._made: dict[tuple[int, bytes], int | Sum] = {}

        for index, pieces in reversed(self._find_pieces(results)):
            for piece in pieces:
                self._made[index, piece.tobytes()] = self._make(index, piece)
        self.updates: list[int] = []
        for place, result in enumerate(results):
            term = self._term(result)
            is_own = self.terms[term].is_map and term not in self.updates
            self.updates.append(term if is_own else self._copy(term, place))
        self._group_gates()

    def _ask(self, units: Array) -> None:
        for index, _, piece in self.units.by_node(units):
            self._asked[index][piece.tobytes()] += 1

    def _find_pieces(self, results: Sequence[Array]) -> list[tuple[int, list[Array]]]:
        """Those of each node, from the last to the first."""
        found = []
        for result in results:
            self._ask(result)
        for index, node in reversed([*enumerate(self.nodes)]):
            asked = self._asked[index]
            if node.kind == "known" or (node.reads and not asked):
                continue
            pieces = [np.frombuffer(piece, np.intp) for piece in asked]
            can_split = node.reads and node.targets is None and len(pieces) <= MAX_PIECES
            if not can_split or np.bincount(np.concatenate(pieces)).max() > 1:
                pieces = [np.arange(node.width)]
                asked[pieces[0].tobytes()] += 1
            found.append((index, pieces))
            is_map = node.kind != "product" and node.targets is None
            for piece, read in itertools.product(pieces, node.reads):
                self._ask(read[piece] if is_map else read)
        return found

    def _add(self, term: Term) -> int:
        if term not in self._places:
            self._places[term] = len(self.terms)
            self.terms.append(term)
        return self._places[term]

    def _map(self, function: str, *operands: int) -> int:
        return self._add(Term(function, self.terms[operands[0]].width, operands))

    def _copy(self, term: int, label: int | None = None) -> int:
        width = self.terms[term].width
        one = self._add(Term("number", width, (), 1.0))
        return self._add(Term("multiply", width, (term, one), label))

    def _whole_row(self, term: int) -> int:
        """Products and routes read a plain field, which these kinds do not have."""
        return self._copy(term) if self.terms[term].kind in ("gate", "vector", "number") else term

    def _make(self, index: int, piece: Array) -> int | Sum:
        node = self.nodes[index]
        if not node.reads:
            return self._add(Term(node.kind, node.width, (), index - FIRST_STATE))
        if node.targets is not None:
            source = self._whole_row(self._term(node.reads[0]))
            runs = runs_between(np.arange(len(node.targets)), node.targets)
            return self._add(Term(node.kind, node.width, (source,), runs))
        if node.kind == "product":
            (read,) = node.reads
            blocks = [places for _, places, _ in self.units.by_node(read)]
            products = [
                (self._whole_row(self._term(read[own])), Part(index, piece, (*own.tolist(),)))
                for own in (blocks if len(blocks) <= MAX_PRODUCTS else [np.arange(len(read))])
            ]
            return Sum(len(piece), tuple(products))
        operands = [self._read(read[piece]) for read in node.reads]
        if node.kind == "add":
            a, b = [x if isinstance(x, Sum) else Sum(len(piece), others=(x,)) for x in operands]
            if 0 < len(a.products + b.products) <= MAX_PRODUCTS:
                return Sum(
                    a.width, a.products + b.products, a.vectors + b.vectors, a.others + b.others
                )
        return self._map(node.kind, *map(self._closed, operands))

    def _term(self, units: Array) -> int:
        return self._closed(self._read(units))

    def _read(self, units: Array) -> int | Sum:
        """A sum stays open only for its sole reader."""
        routes = []
        for index, places, piece in self.units.by_node(units):
            is_all, key = len(places) == len(units), (index, piece.tobytes())
            if self.nodes[index].kind == "known":
                source: int | Sum = Sum(len(piece), vectors=(Part(index, piece),))
                sources = np.arange(len(piece))
            else:
                sources = np.arange(len(piece)) if key in self._made else piece
                if key not in self._made:
                    key, is_all = (index, np.arange(self.nodes[index].width).tobytes()), False
                if not is_all or self._asked[index][key[1]] > 1:
                    self._made[key] = self._closed(self._made[key])
                source = self._made[key]
            if is_all:
                return source
            operand, runs = self._whole_row(self._closed(source)), runs_between(sources, places)
            routes.append(self._add(Term("route", len(units), (operand,), runs)))
        return self._closed(Sum(len(units), others=tuple(routes)))

    def _closed(self, total: int | Sum) -> int:
        if not isinstance(total, Sum):
            return total
        if total.products:
            products = tuple(sorted(total.products, key=lambda product: product[0]))
            sources = tuple([source for source, _ in products])
            terms = [self._add(Term("gate", total.width, sources, len(self._gates)))]
            self._gates[terms[0]] = total._replace(products=products)
        else:
            terms = [*map(self._vector, total.vectors)]
        result, *rest = *terms, *total.others
        for term in rest:
            result = self._map("add", result, term)
        return result

    def _vector(self, part: Part) -> int:
        tensor, width = self._cut(part), len(part.rows)
        if not isinstance(tensor, Value) and (tensor == tensor[0]).all():
            return self._add(Term("number", width, (), float(tensor[0])))
        key = part.node, part.rows.tobytes()
        name = self._vectors.setdefault(key, f"vector_{len(self._vectors)}")
        self.weights[name] = tensor
        return self._add(Term("vector", width, (), name))

    def _cut(self, part: Part) -> Tensor:
        tensor = self.nodes[part.node].tensor
        assert tensor is not None
        if part.columns is None:
            return picked(reshape(tensor, (-1,)), part.rows, 0)
        return picked(picked(tensor, part.rows, 0), np.array(part.columns), 1)

    def _stacked(self, parts: Sequence[Part | None], width: int) -> Tensor:
        """Neighbours from one tensor are cut out together, which often leaves that tensor whole."""
        blocks: list[Tensor] = []
        tensor = self.nodes[next(filter(None, parts)).node].tensor
        assert tensor is not None
        for _, group in itertools.groupby(parts, lambda own: own and (own.node, own.columns)):
            first = (same := [*group])[0]
            rows = np.concatenate([p.rows if p else np.zeros(width, tensor.dtype) for p in same])
            blocks.append(self._cut(first._replace(rows=rows)) if first else rows)
        return concat(blocks, 0)

    def _group_gates(self) -> None:
        def place(term: int) -> tuple[int, int]:
            part = self._gates[term].products[0][1]
            return part.node, int(part.rows[0])

        alike: dict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
        for term in sorted(self._gates, key=place):
            alike[self.terms[term].width, self.terms[term].operands].append(term)
        for own in alike.values():
            for first in range(0, len(own), MAX_GATES):
                self._add_group(own[first : first + MAX_GATES])

    def _add_group(self, terms: Sequence[int]) -> None:
        number, sums = len(self.groups), [self._gates[term] for term in terms]
        _, width, sources, _ = self.terms[terms[0]]
        matrices = tuple([f"weight_{number}_{k}" for k in range(len(sources))])
        for k, name in enumerate(matrices):
            self.weights[name] = self._stacked([own.products[k][1] for own in sums], width)
        bias = None
        for parts in itertools.zip_longest(*[own.vectors for own in sums]):
            bias, vector = f"bias_{number}", self._stacked(parts, width)
            is_first = bias not in self.weights
            self.weights[bias] = vector if is_first else apply("add", self.weights[bias], vector)
        self.groups.append(Group(width, len(terms), sources, matrices, bias))
        for gate, term in enumerate(terms):
            self.terms[term] = self.terms[term]._replace(setting=(number, gate))
