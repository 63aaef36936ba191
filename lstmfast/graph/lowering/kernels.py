"""From a kernel's node to its job."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..filters import Filters
from ..steps import Node, held_as
from ..values import Value
from ..weights import Matrices
from .rules import Lowering
from .storing import dense
from .views import View


def add_kernel(
    lowering: Lowering, node: Node, needed: Container[Value], outputs: Container[Value]
) -> None:
    """Those of its results that are `outputs` of the plan go straight to the caller's memory."""
    schedule, kernel, forward = lowering.schedule, node.kernel, node.forward or node
    views: dict[Value | None, View] = {}
    for x in filter(None, (*node.operands, *node.seeds)):
        views[x] = lowering.places[x] = dense(schedule, lowering.place(x))
    for index, y in enumerate(node.results):
        if y is not None and (y in needed or index not in kernel.optional):
            allocate = schedule.supplied if y in outputs else schedule.allocate
            views[y] = lowering.places[y] = allocate(y.shape, y.rows)

    def operands(
        own: Sequence[Value | None], like: Sequence[Value | None]
    ) -> list[tuple[int, ...]]:
        found: list[tuple[int, ...]] = []
        for x, model in zip(own, like, strict=True):
            view, itemsize = views.get(x), schedule.itemsize
            size = model.size * held_as(model, schedule.target.dtype).itemsize if model else 0
            place = (view.buffer.slot, view.offset * itemsize) if view else (-1, 0)
            found.append((*place, size // itemsize, model.rows if model else 0))
        return found

    sides = [operands(node.operands, forward.operands)]
    if node is forward:
        sides.append(operands(node.results, node.results))
    else:
        sides.append(operands([None] * len(node.seeds), forward.results))
        sides += [operands(node.results, forward.operands), operands(node.seeds, forward.results)]
    tape = node.tape if node is not forward or node.tape in needed else None
    gradient = node.weights_gradient if node.weights_gradient in needed else None
    keys = kernel.weights, tape, gradient
    job = kernel.job(schedule.target, node.rows, sides, keys, kernel.settings)
    if isinstance(kernel.weights, Matrices | Filters):
        schedule.backends.add(kernel.weights.backend)
    before, after = list((*forward.inputs, forward.output)[0].shape), list(forward.output.shape)
    description = f"{node.primitive} {node.kind} {before} to {after}"
    schedule.add(job, description, [view.buffer for view in views.values()])
