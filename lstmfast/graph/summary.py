"""A model's shapes, weights and multiply-adds, counted in its graph and set as a table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..cells.levels import float_shapes
from ..checks import Arrays, Shapes
from .steps import Node
from .traced import Traced
from .values import Rows, Tensor, Value, in_order, is_known

# So many steps that no window's edge shows in a rounded count for each step.
MANY_STEPS = 1 << 60


class Line(NamedTuple):
    name: str
    shape: str
    weights: int
    # By what they are for each of: "step", "sequence" or "call".
    multiply_adds: Mapping[str, float]


def lines_of_layers(traced: Traced, kinds: Mapping[str, str], weights: Arrays) -> list[Line]:
    """`kinds` has the class of the layer of each prefix. Other prefixes are operations."""
    shapes, seen, batched = float_shapes(weights), set[Value](), set[Value]()
    lines = [Line(f"{name} (input)", _shape(x), 0, {}) for name, x in traced.inputs.items()]
    # A parameter belongs to the longest prefix that it starts with.
    owned: dict[str, int] = defaultdict(int)
    for name, shape in shapes.items():
        owner = next(name[:end] for end in range(len(name), -1, -1) if name[:end] in kinds)
        owned[owner] += math.prod(shape)
    given = traced.scope.outputs
    for prefix in [*given, *[own for own in owned if own not in given]]:
        y, costs = given.get(prefix), defaultdict[str, float](float)
        made = in_order([] if y is None else [y], into_known=False, given=seen)
        seen.update(made)
        for value in made:
            sources = [x for x in value.inputs if isinstance(x, Value)]
            if value.primitive == "input" or not batched.isdisjoint(sources):
                batched.add(value)
            rows, count = _multiply_adds(value, shapes)
            if rows.root >= Rows.STEP:
                costs["step"] += count * rows.count(MANY_STEPS) / MANY_STEPS
            else:
                costs["sequence"] += count * rows.count(1)
        name, kind = prefix[:-1], kinds.get(prefix)
        if kind is None:
            name = name.rsplit("@", 1 + name[-1].isdigit())[1]
        elif name:
            name += f" ({kind})"
        output = "" if y is None else _shape(y) if y in batched else str(y.shape)
        lines.append(Line(name or str(kind), output, owned[prefix], costs))
    return lines


def _shape(value: Value) -> str:
    time = "time" if value.rows.root >= Rows.STEP else value.rows.count(1)
    if value.rows.root >= Rows.STEP and value.rows.rule:
        rate = value.rows.count(MANY_STEPS) / MANY_STEPS
        time = f"time × {rate:g}" if rate > 1 else f"time / {1 / rate:g}" if rate < 1 else "time"
    axes = ("batch", time)[: 1 + (value.rows >= Rows.STEP)]
    return str((*axes, *value.shape)).replace("'", "")


def _multiply_adds(value: Value, shapes: Shapes) -> tuple[Rows, int]:
    """Those for one row of the axes that it returns."""
    if value.primitive not in ("product", "recur"):
        return value.rows, 0
    if not isinstance(value, Node):
        return value.rows, _of_fixed_sizes(value)
    if value.kind == "attention":
        # With queries along time, the work grows with the product of two lengths, and is left out.
        keys = value.inputs[0]
        assert isinstance(keys, Value)
        return keys.rows, (keys.size + value.output.size) * (value.rows < Rows.STEP)
    names = value.kernel.weights.names if value.kernel.weights else ()
    sizes = [math.prod(shapes[name]) for name in names if len(shapes.get(name, ())) > 1]
    return value.rows, sum(sizes) * value.kernel.pixels


def _of_fixed_sizes(value: Value) -> int:
    if value.primitive == "product":
        return value.size * math.prod(value.inputs[1].shape[1:-1])
    matrices = [x.size for x in value.inputs[1:] if x.ndim == 2 and is_known(x)]
    return sum(matrices) * math.prod(value.shape[:2])


def lines_of_values(outputs: Iterable[Tensor]) -> list[Line]:
    """For a graph without layers: each product and cell, named by its largest weight."""
    lines, seen = [], set[Value]()
    for value in in_order(outputs, into_known=False):
        if value.primitive == "product" or (value.primitive == "recur" and value.kind != "state"):
            known = in_order([x for x in value.inputs if is_known(x)])
            own = [x for x in known if x.primitive == "weight"]
            kind = "product" if value.primitive == "product" else value.kind
            name = f"{max(own, key=lambda x: x.size).kind} ({kind})" if own else kind
            count, costs = sum(x.size for x in own if x not in seen), _of_fixed_sizes(value)
            lines.append(Line(name, str(value.shape), count, {"call": costs}))
            seen.update(own)
    return lines


def table(lines: Sequence[Line], weights: Arrays) -> str:
    total = sum(map(math.prod, float_shapes(weights).values()))
    if rest := total - sum(line.weights for line in lines):
        lines = [*lines, Line("other weights", "", rest, {})]
    units = ("step", "sequence", "call")
    sums = {unit: sum(line.multiply_adds.get(unit, 0) for line in lines) for unit in units}
    shown = [unit for unit in units if sums[unit]]
    rows = [["layer", "output", "weights", *[f"multiply-adds / {unit}" for unit in shown]]]
    for line in [*lines, Line("total", "", total, sums)]:
        counts = [line.weights, *[line.multiply_adds.get(unit, 0) for unit in shown]]
        rows.append([line.name, line.shape, *[f"{n:,.0f}" if n else "" for n in counts]])
    rows[-1][2] = f"{total:,}"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, rule := ["-" * width for width in widths])
    rows.insert(-1, rule)
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
