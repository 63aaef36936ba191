"""TorchScript's lists of tensors, which ONNX calls sequences, as plain tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...conversion import Unsupported
from ...onnx.nodes import Body, Node
from ...onnx.reading import OnnxFile
from .editing import Editor


class Entries(NamedTuple):
    """A run of a list's entries: the slices of a tensor along an axis, which they may keep."""

    tensor: str
    axis: int = 0
    keeps_axis: bool = False


class Pieces(NamedTuple):
    """A whole list: a tensor cut along an axis into pieces of one size, or of the listed sizes."""

    tensor: str
    axis: int
    sizes: Any


# A part of a list is one entry or a run of them. In a loop's body, None is what the list held.
Part = str | Entries | Pieces | None


def without_lists(file: OnnxFile) -> tuple[Node, ...]:
    """What cannot be rewritten stays, and the importer then names it."""
    return _rewritten(file, file.nodes, {})


def _rewritten(
    file: OnnxFile, nodes: Sequence[Node], lists: dict[str, list[Part]]
) -> tuple[Node, ...]:
    op = Editor(file)
    for node in nodes:
        if node.operator == "Loop":
            _loop(op, node, lists)
        elif not _is_taken(op, node, lists):
            bodies = [
                own._replace(nodes=_rewritten(file, own.nodes, lists)) for own in node.branches
            ]
            op.nodes.append(node._replace(branches=tuple(bodies)))
    return tuple(op.nodes)


def _is_taken(op: Editor, node: Node, lists: dict[str, list[Part]]) -> bool:
    (output, *_), axis = node.outputs, node.attributes.get("axis", 0)
    numbers = [op.file.tensors[x].tolist() if x in op.file.tensors else x for x in node.inputs[1:]]
    parts = lists.get(node.inputs[0]) if node.inputs else None
    match node.operator:
        case "SequenceEmpty" | "SequenceConstruct":
            lists[output] = [*node.inputs]
        case "SplitToSequence" if numbers in ([], [1]):
            lists[output] = [Entries(node.inputs[0], axis, node.attributes.get("keepdims", 1) == 1)]
        case "SplitToSequence":
            lists[output] = [Pieces(node.inputs[0], axis, numbers[0])]
        case _ if parts is None:
            return False
        case "SequenceAt" if len(parts) == 1 and isinstance(parts[0], Pieces):
            (tensor, axis, sizes), index = parts[0], node.inputs[1]
            if isinstance(sizes, list):
                ends = op("Gather", [*itertools.accumulate(sizes)], index)
                starts = op("Sub", ends, op("Gather", sizes, index))
            else:
                ends = op("Add", starts := op("Mul", index, sizes), sizes)
            op(
                "Slice",
                tensor,
                *[op("Reshape", x, [1]) for x in (starts, ends)],
                [axis],
                into=output,
            )
        case "Identity":
            lists[output] = parts
        case "SequenceInsert" if numbers[1:] in ([], [0]):
            lists[output] = [node.inputs[1], *parts] if numbers[1:] else [*parts, node.inputs[1]]
        case _ if not parts or not all(isinstance(part, str | Entries) for part in parts):
            return False
        case "SequenceLength":
            op("Identity", op.size(*_as_one(op, parts)[:2]), into=output)
        case "SequenceAt":
            tensor, axis, keeps_axis = _as_one(op, parts)
            index = op("Unsqueeze", node.inputs[1], [0]) if keeps_axis else node.inputs[1]
            op("Gather", tensor, index, axis=axis, into=output)
        case "ConcatFromSequence":
            is_new = bool(node.attributes.get("new_axis"))
            pieces = [op.concatenated(_stack(op, part), axis, is_new) for part in parts]
            op("Concat", *pieces, axis=axis, into=output)
        case _:
            return False
    return True


def _stack(op: Editor, part: Part) -> str:
    """Its entries along a first axis."""
    if not isinstance(part, Entries):
        return op("Unsqueeze", part, [0])
    if part == Entries(part.tensor):
        return part.tensor
    raise Unsupported("it joins the pieces of a split or an unbind again")


def _as_one(op: Editor, parts: Sequence[Part]) -> Entries:
    if len(parts) == 1 and isinstance(parts[0], Entries):
        return parts[0]
    return Entries(op("Concat", *[_stack(op, part) for part in parts], axis=0))


def _loop(op: Editor, node: Node, lists: dict[str, list[Part]]) -> None:
    """A list that gains an entry on each trip becomes one of the loop's stacked outputs."""
    (body,), carried = node.branches, range(len(node.inputs) - 2)
    listed = [k for k in carried if node.inputs[2 + k] in lists]
    kept = [k for k in range(len(node.outputs)) if k not in listed]
    lists |= {body.inputs[2 + k]: [None] for k in listed}
    nodes = _rewritten(op.file, body.nodes, lists)
    outputs, results = [node.outputs[k] for k in kept], [body.outputs[1 + k] for k in kept]
    later = Editor(op.file)
    for k in listed:
        before, after = lists[node.inputs[2 + k]], lists.get(body.outputs[1 + k], [])
        if (
            len(after) != 2
            or None not in after
            or not isinstance(entry := after[not after[0]], str)
        ):
            raise Unsupported("a list in a loop must gain one tensor on each trip, and no more")
        results.append(entry)
        outputs.append(stack := op.file.new_name("entries"))
        if after[0] is None:
            lists[node.outputs[k]] = [*before, Entries(stack)]
        else:
            backwards = later("Slice", stack, [-1], [-(1 << 62)], [0], [-1])
            lists[node.outputs[k]] = [Entries(backwards), *before]
    places = [0, 1, *[2 + k for k in carried if k not in listed]]
    body = Body(nodes, (body.outputs[0], *results), tuple([body.inputs[k] for k in places]))
    inputs = tuple([node.inputs[k] for k in places])
    op.nodes += [node._replace(inputs=inputs, outputs=(*outputs,), branches=(body,)), *later.nodes]
