"""From a graph to a plan, which the executor runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .._calls import Port, Signature
from ..checks import Array
from .lowering.expressions import is_brief
from .lowering.kernels import add_kernel
from .lowering.rules import Lowering
from .lowering.schedule import Schedule, Streams, Target
from .lowering.storing import store
from .steps import OBJECT, Node, held_as
from .values import Rows, Tensor, Value, in_order, is_known

# For each value, the values that read it, and its places among the outputs.
Readers = dict[Value, set[Value | int]]


def plan(
    inputs: Mapping[Any, Value | Array],
    outputs: Mapping[Any, Tensor],
    target: Target,
    states: int = 0,
    streams: Streams = Streams.IN_TURN,
) -> Signature:
    """An input that is an array is one whose value the graph was built for.

    The last `states` of the inputs and of the outputs are the state before and after a call.
    """
    schedule = Schedule(target, streams)
    lowering, input_ports, output_ports = Lowering(schedule), [], []

    def port(name: Any, x: Tensor, slot: int, fixed: Array | None = None) -> Port:
        if not isinstance(x, Value):
            return Port(name, x.shape, x.dtype, target.dtype, Rows.SEQUENCE, slot, fixed)
        return Port(name, x.shape, x.dtype, held_as(x, target.dtype), x.rows, slot)

    for name, x in inputs.items():
        if not isinstance(x, Value):
            input_ports.append(port(name, x, -1, x.copy()))
        elif x.dtype != OBJECT:
            lowering.places[x] = view = schedule.supplied(x.shape, x.rows)
            input_ports.append(port(name, x, view.buffer.slot))

    given = [x for x in inputs.values() if isinstance(x, Value)]
    order = in_order(outputs.values(), into_known=False, given=given)
    readers = _readers(order, list(outputs.values()))
    read_once, needed = _read_once(order, readers), set(order)
    written = {y for y in outputs.values() if isinstance(y, Value) and y.primitive == "result"}
    written.difference_update(given)
    paddings = {
        value.inputs[0]: value
        for value in order
        if (value.primitive, value.kind) == ("move", "join") and isinstance(value.inputs[0], Value)
        if all(map(is_known, value.inputs[1:]))
    }
    for value in order:
        if isinstance(value, Node):
            add_kernel(lowering, value, needed, written)
        elif not value.size:
            lowering.places[value] = schedule.allocate(value.shape, value.rows)
        elif value.primitive != "result":
            place = getattr(lowering, value.primitive)(value)
            # A map that overflows is stored, and each branch would do that for itself.
            is_repeated = len(readers[value]) > 1 and not is_brief(place)
            if value not in read_once or is_repeated:
                place = lowering.shared(place, paddings.get(value))
            lowering.places[value] = place
    for name, y in outputs.items():
        if y.dtype == OBJECT:
            continue
        if isinstance(y, Value) and y in written:
            view = lowering.view(y)
        else:
            view = schedule.supplied(y.shape, y.rows if isinstance(y, Value) else Rows.SEQUENCE)
            store(schedule, lowering.place(y), view)
        output_ports.append(port(name, y, view.buffer.slot))
    return Signature(schedule.finish(), tuple(input_ports), tuple(output_ports), states)


def _readers(order: Sequence[Value], outputs: Sequence[Tensor]) -> Readers:
    readers: Readers = defaultdict(set)
    for index, y in enumerate(outputs):
        if isinstance(y, Value):
            readers[y].add(index)
    for value in order:
        for x in value.inputs:
            if isinstance(x, Value):
                readers[x].add(value)
    return readers


def _read_once(order: Sequence[Value], readers: Readers) -> set[Value]:
    """The values that can stay pending: those with one reader, or whose readers become one map."""
    # For each map, the last map of those that it is fused with.
    fused_into: dict[Value | int, Value] = {}
    found = set()
    for value in reversed(order):
        own = readers[value]
        last = {fused_into.get(reader) for reader in own}
        root = last.pop() if len(last) == 1 else None
        is_fused = root is not None and root.shape == value.shape
        if is_fused or len(own) == 1:
            found.add(value)
        if value.primitive == "map":
            fused_into[value] = root if root is not None and is_fused else value
    return found
