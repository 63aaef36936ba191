"""The nodes of an ONNX file as a function that a `Graph` traces."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..checks import MALFORMED, Array, as_numbers, check_choice, check_count
from ..conversion import CELLS, Unsupported, listing, quote
from ..graph.limits import within_limits
from ..graph.moves import reshape
from ..graph.primitives import apply, cast
from ..graph.probing import note_origin
from ..graph.reference import evaluate
from ..graph.tracing import Declared, Trace
from ..graph.values import Tensor, Value, is_known, spend
from .loops import LOOPS, check_loop, run_loop
from .nodes import Body, Node, every_node, lines_of
from .operators import DTYPES, OPERATORS, SHAPE_READERS
from .roles import statistics

QUANTIZED_ADVICE = "The file is quantized: import the float model that it was made from"
OPTIMIZED_ADVICE = (
    "ONNX Runtime has rewritten the file for one processor: import the model that it was made "
    "from, or save it with ORT_ENABLE_EXTENDED"
)
PART_ADVICE = "To import a part without them, name its ends with inputs= and outputs="


class Step(NamedTuple):
    node: Node
    build: Callable[[dict[str, Tensor]], Any]


def run(steps: Sequence[Step], tensors: dict[str, Tensor]) -> None:
    """Add the outputs of each step to `tensors`."""
    for node, build in steps:
        try:
            results = build(tensors)
            if isinstance(results, list | tuple):
                tensors.update(zip(node.outputs, results, strict=False))
            else:
                tensors[node.outputs[0]], results = results, ()
            if len(node.outputs) > 1 and any(node.outputs[len(results) or 1 :]):
                raise ValueError("not all of its outputs are supported")
            note_origin(node, map(tensors.get, node.outputs))
        except MALFORMED as error:
            cause = error if isinstance(error, ValueError) else repr(error)
            raise ValueError(f"{node.title}: {cause!s:.600}") from error


def bind_node(node: Node, opset: int) -> Step:
    if node.operator in LOOPS:
        return _bind_loop(node, opset)
    if node.operator != "If":
        return Step(node, OPERATORS[node.operator].bind(node, opset))
    branches = [
        ([bind_node(inner, opset) for inner in branch.nodes], branch.outputs)
        for branch in node.branches
    ]

    def choose(tensors: dict[str, Tensor]) -> list[Tensor]:
        def results(steps: Sequence[Step], outputs: Sequence[str]) -> list[Tensor]:
            run(steps, tensors)
            return [tensors[name] for name in outputs]

        if is_known(condition := tensors[node.inputs[0]]):
            return results(*branches[not is_true(condition)])
        # A plan has no jumps, so it runs both branches and selects.
        pairs = list(zip(*itertools.starmap(results, branches), strict=True))
        for a, b in pairs:
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                raise ValueError(
                    "the data decides its branch, so both must give the same shape, got "
                    f"{a.dtype} {a.shape} and {b.dtype} {b.shape}"
                )
        return [apply("where", _as_scalar(condition), a, b) for a, b in pairs]

    return Step(node, choose)


def _bind_loop(node: Node, opset: int) -> Step:
    (body,) = node.branches
    steps = [bind_node(inner, opset) for inner in body.nodes]

    def build(tensors: dict[str, Tensor]) -> list[Tensor]:
        def trip(given: Sequence[Tensor]) -> list[Tensor]:
            tensors.update(zip(body.inputs, given, strict=True))
            run(steps, tensors)
            return [tensors[name] for name in body.outputs]

        return run_loop(node, trip, tensors)

    return Step(node, build)


def _as_scalar(condition: Tensor) -> Tensor:
    if condition.size != 1:
        raise ValueError(f"its condition must be one value, got shape {condition.shape}")
    return reshape(condition, ())


def is_true(condition: Tensor) -> bool:
    return bool(evaluate(_as_scalar(condition)).item())


def needed(nodes: Sequence[Node], names: set[str]) -> tuple[Node, ...]:
    """The nodes that these names depend on. What those read is added to the names."""
    kept = []
    for node in reversed(nodes):
        if not names.isdisjoint(node.outputs):
            branches = []
            for branch in node.branches:
                names.update(branch.outputs)
                branches.append(branch._replace(nodes=needed(branch.nodes, names)))
            names.update(filter(None, node.inputs))
            outputs = tuple([name if name in names else "" for name in node.outputs])
            kept.append(node._replace(outputs=outputs, branches=tuple(branches)))
    return tuple(kept[::-1])


def missing_operators(nodes: Sequence[Node]) -> Counter[str]:
    return Counter(
        node.operator
        for node in every_node(nodes)
        if node.operator not in OPERATORS and node.operator not in ("If", *LOOPS)
    )


def _refuse_missing(nodes: Sequence[Node]) -> None:
    if not (missing := missing_operators(nodes)):
        return
    advice = PART_ADVICE
    if any(word in name for name in missing for word in ("Quantize", "Integer", "QLinear")):
        advice = QUANTIZED_ADVICE
    elif any(name.startswith("com.microsoft.nchwc") for name in missing):
        advice = OPTIMIZED_ADVICE
    counts = listing([f"{name:.80} ({count})" for name, count in missing.most_common()], 200)
    raise Unsupported(f"the model has operators that are not supported: {counts}. {advice}")


@dataclasses.dataclass(eq=False, repr=False)
class OnnxFunction:
    """Every name is given once in the whole function, branches included.

    `constants` are the stored tensors that are no weights: integers, and most single numbers.
    `frozen` are the weights that the source itself does not train.
    """

    nodes: tuple[Node, ...]
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    constants: dict[str, Array]
    weights: tuple[str, ...]
    opset: int
    frozen: tuple[str, ...] = ()
    fixed: Collection[str] = dataclasses.field(init=False)
    deciding: Collection[str] = dataclasses.field(init=False)
    untrained: Collection[str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        _refuse_missing(self.nodes)
        visible = {"", *self.inputs, *self.constants, *self.weights}
        if len(visible) <= len(self.inputs) + len(self.constants) + len(self.weights):
            raise ValueError("its inputs and its tensors must each have a name of their own")
        for name, array in self.constants.items():
            if array.dtype.kind not in "biuf":
                raise Unsupported(f"the tensor {name!r:.200} must hold real numbers")
        if not self.outputs:
            raise ValueError("it must have an output")
        given = set(visible)
        _check_body(Body(self.nodes, tuple(self.outputs)), visible, given)
        if not all(isinstance(name, str) for name in given):
            raise ValueError("its names must be text")
        settings = self._find_settings()
        self.fixed = settings.intersection(self.inputs)
        self.deciding = settings.intersection(self.weights)
        self.untrained = settings.union(statistics(self.nodes), self.frozen) & set(self.weights)

    def __repr__(self) -> str:
        return f"<ONNX function of {sum(1 for _ in every_node(self.nodes))} nodes>"

    def __str__(self) -> str:
        return "\n".join(lines_of(self.nodes))

    def _saved_fields(self) -> dict[str, Any]:
        def listed(declared: dict[str, Declared]) -> list[Any]:
            return [[name, own.shape, own.dtype.name] for name, own in declared.items()]

        return {
            "nodes": _as_lists(self.nodes),
            "inputs": listed(self.inputs),
            "outputs": listed(self.outputs),
            "constants": self.constants,
            "weights": self.weights,
            "opset": self.opset,
            "frozen": self.frozen,
        }

    @classmethod
    def _from_saved_fields(cls, fields: dict[str, Any]) -> OnnxFunction:
        def declared(name: str, shape: Any, dtype: str) -> tuple[str, Declared]:
            for size in shape or ():
                if not isinstance(size, str | None):
                    check_count(f"a size of {name!r:.200}", size)
            shape = None if shape is None else tuple(shape)
            return name, Declared(shape, np.dtype(check_choice("dtype", dtype, [*DTYPES.values()])))

        return cls(
            _from_lists(fields["nodes"]),
            dict(itertools.starmap(declared, fields["inputs"])),
            dict(itertools.starmap(declared, fields["outputs"])),
            {name: as_numbers(name, array) for name, array in fields["constants"].items()},
            tuple(fields["weights"]),
            check_count("opset", fields["opset"]),
            tuple(map(str, fields.get("frozen", ()))),
        )

    def _find_settings(self) -> frozenset[str]:
        """The names whose values reach a place where the trace needs a number."""
        # For each such name, a node that needs it.
        wanted: dict[str, Node] = {}
        # What changes too often to have a plan for each of its values.
        data = {
            name
            for name, (shape, dtype) in self.inputs.items()
            if dtype.kind == "f" or len(shape or ()) > 1
        }
        data.update(*[body.inputs for node in every_node(self.nodes) for body in node.branches])
        for node in every_node(self.nodes):
            reads = [*_values_read(node), *[y for branch in node.branches for y in branch.outputs]]
            if node.operator in CELLS or not data.isdisjoint(reads):
                data.update(filter(None, node.outputs))

        def visit(nodes: Sequence[Node]) -> None:
            for node in reversed(nodes):
                if node.operator in LOOPS:
                    visit_loop(node)
                    continue
                for branch in node.branches:
                    for outer, inner in zip(node.outputs, branch.outputs, strict=True):
                        if outer in wanted:
                            wanted[inner] = wanted[outer]
                    visit(branch.nodes)
                if node.branches:
                    own = [name for name in node.inputs if name not in data]
                else:
                    own = OPERATORS[node.operator].known_inputs(node)
                wanted.update(dict.fromkeys(own, node))
                if reader := next((wanted[y] for y in node.outputs if y in wanted), None):
                    if node.operator in CELLS:
                        raise _depends_on_data(reader, node.title)
                    for name in _values_read(node):
                        wanted.setdefault(name, reader)

        def visit_loop(node: Node) -> None:
            (body,), is_counted = node.branches, node.operator == "Loop"
            if is_counted:
                wanted.update(dict.fromkeys(filter(None, node.inputs[:2]), node))
                wanted.update(dict.fromkeys(body.outputs[: bool(node.inputs[1])], node))
            results = body.outputs[is_counted:]
            carried = slice(2 * is_counted, None)
            # From each name to one that it comes from, on this trip or the one before.
            sources = [*zip(node.outputs, results, strict=False)]
            sources += zip(node.outputs, node.inputs[carried], strict=False)
            sources += zip(body.inputs[carried], node.inputs[carried], strict=True)
            sources += zip(body.inputs[carried], results, strict=False)
            count = -1
            while count < (count := len(wanted)):
                wanted.update({x: wanted[y] for y, x in sources if y in wanted and x not in wanted})
                visit(body.nodes)

        visit(self.nodes)
        for name in self.inputs:
            if name in wanted and name in data:
                raise _depends_on_data(wanted[name], f"the input {name!r:.200}")
        return frozenset(wanted)

    def bind(self, weights: Mapping[str, Value]) -> Trace:
        if weights.keys() != set(self.weights):
            raise ValueError(f"the weights must be {quote(self.weights)}, got {quote(weights)}")
        known: dict[str, Tensor] = {**self.constants, **weights}
        size = sum(1 for _ in every_node(self.nodes)), sum(x.size for x in known.values())
        with within_limits(*size):
            steps = [bind_node(node, self.opset) for node in self._fold(self.nodes, known)]

        def trace(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            tensors = known | {name: _widened(x) for name, x in inputs.items()}
            with within_limits(*size, sum(x.size for x in inputs.values())):
                run(steps, tensors)
                for name in self.outputs:
                    spend(tensors[name].size, is_known(tensors[name]))
            return {name: _as_declared(tensors[name], own) for name, own in self.outputs.items()}

        return trace

    def _fold(self, nodes: Sequence[Node], known: dict[str, Tensor]) -> list[Node]:
        """Build what no input has a part in, and return the other nodes."""
        left = []
        for node in nodes:
            if node.branches:
                branches = [
                    b._replace(nodes=tuple(self._fold(b.nodes, known))) for b in node.branches
                ]
                node = node._replace(branches=tuple(branches))
            elif all(name in known for name in node.inputs if name):
                # A node that fails does so again in each trace that reaches it.
                with suppress(ValueError):
                    run([bind_node(node, self.opset)], known)
                    continue
            left.append(node)
        return left


def _as_lists(nodes: Sequence[Node]) -> list[Any]:
    return [
        [
            kind,
            name,
            [*xs],
            [*ys],
            attributes,
            [[_as_lists(b[0]), *map(list, b[1:])] for b in inner],
        ]
        for kind, name, xs, ys, attributes, inner in nodes
    ]


def _from_lists(nodes: list[Any]) -> tuple[Node, ...]:
    found = []
    for kind, name, xs, ys, attributes, inner in nodes:
        branches = tuple([Body(_from_lists(own), *map(tuple, names)) for own, *names in inner])
        found.append(Node(str(kind), str(name), tuple(xs), tuple(ys), dict(attributes), branches))
    return tuple(found)


def _widened(x: Tensor) -> Tensor:
    """Nothing is computed in less than float32."""
    return cast(x, np.float32) if x.dtype == np.float16 else x


def _as_declared(y: Tensor, declared: Declared) -> Tensor:
    return cast(y, declared.dtype) if y.dtype.kind == declared.dtype.kind == "f" else y


def _values_read(node: Node) -> list[str]:
    """Its inputs, but for one whose shape or dtype is all that it reads."""
    unread = SHAPE_READERS.get(node.operator)
    return [name for index, name in enumerate(node.inputs) if name and index != unread]


def _depends_on_data(node: Node, source: str) -> Unsupported:
    return Unsupported(
        f"{node.title} has a shape or places that the data decides, through {source}. If that is "
        "the same in every call, give its value in constants="
    )


def _check_body(body: Body, visible: set[str], given: set[str]) -> None:
    """`given` has the names so far, and `visible` those of them that this body may read."""
    own = [*body.inputs]
    if len(set(own) - given) < len(own):
        raise ValueError("a body's inputs must have names of their own")
    given.update(own)
    visible.update(own)
    for node in body.nodes:
        try:
            if unknown := [name for name in node.inputs if name not in visible]:
                raise ValueError(f"it reads {quote(unknown):.300}, which nothing before it gives")
            if node.operator in LOOPS:
                check_loop(node)
            elif node.operator != "If" and not node.branches:
                OPERATORS[node.operator].check(node)
            elif not (
                node.operator == "If"
                and len(node.inputs) == all(node.inputs) == 1
                and [len(branch.outputs) for branch in node.branches] == [len(node.outputs)] * 2
            ):
                raise ValueError("it must have a condition, and two branches that give its outputs")
            outputs = [name for name in node.outputs if name]
            if not outputs or len(set(outputs) - given) < len(outputs):
                raise ValueError("it must have outputs with names of their own")
        except ValueError as error:
            raise Unsupported(f"cannot reproduce {node.title}: {error}") from error
        given.update(outputs)
        for branch in node.branches:
            _check_body(branch, visible, given)
        visible.update(outputs)
        own += outputs
    if unknown := [name for name in body.outputs if not name or name not in visible]:
        raise ValueError(f"nothing gives the outputs {quote(unknown):.300}")
    visible.difference_update(own)
