"""An ONNX graph as plain nodes, which need no onnx package, and how they are tied to operators."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..checks import Array
from ..graph.reference import evaluate
from ..graph.values import Memo, Tensor, spend

# An operator's parameter with one of these annotations gets the numbers of its input, which must
# be known when the graph is traced. So does one that is annotated with `Array`.
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
# Runtimes disagree on what other numbers mean.
Flag: TypeAlias = Literal[0, 1]

# A shape, or a list of axes or of sizes, is far shorter than this.
MAX_LISTED = 1 << 16
ATTRIBUTE_TYPES: dict[str, Any] = {
    "int": int, "float": int | float, "str": str, "Array": np.ndarray, "Tensor": int | float,
}  # fmt: skip
ITEM_TYPES: dict[str, Any] = {"Ints": int, "Floats": int | float, "Sequence[str]": str}


class Node(NamedTuple):
    """An input or an output that is left out has an empty name. An `If` has two branches.

    A `Loop` or a `Scan` has its body as the one branch.
    """

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    branches: tuple[Body, ...] = ()

    @property
    def title(self) -> str:
        return f"the {self.operator:.80} node {self.name!r:.200}"


class Body(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()


def every_node(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those in branches come before the node that holds them."""
    for node in nodes:
        for branch in node.branches:
            yield from every_node(branch.nodes)
        yield node


def lines_of(nodes: Iterable[Node], indent: str = "") -> Iterator[str]:
    """One for each node, with its branches under it."""
    for node in nodes:
        settings = [
            f"{name}={value.shape if isinstance(value, np.ndarray) else value!s:.60}"
            for name, value in node.attributes.items()
        ]
        operands = ", ".join([*[name or "None" for name in node.inputs], *settings])
        yield f"{indent}{', '.join(filter(None, node.outputs))} = {node.operator}({operands})"
        for word, branch in zip(("then", "else"), node.branches, strict=False):
            word = word if node.operator == "If" else f"from {', '.join(branch.inputs)} to"
            yield f"{indent}  {word} {', '.join(branch.outputs)}:"
            yield from lines_of(branch.nodes, indent + "    ")


def _as_array(tensor: Tensor) -> Array:
    spend(tensor.size, is_known=True)
    return evaluate(tensor)


def _as_list(kinds: str, tensor: Tensor) -> list[Any]:
    if tensor.size > MAX_LISTED or tensor.dtype.kind not in kinds:
        raise ValueError(f"it cannot take {tensor.dtype} {tensor.shape} as a list of numbers")
    numbers: list[Any] = _as_array(tensor).ravel().tolist()
    return numbers


READERS: dict[str, Callable[[Tensor], Any]] = {
    "Array": _as_array,
    "Ints": functools.partial(_as_list, "iu"),
    "Floats": functools.partial(_as_list, "f"),
}


class Operator:
    """A function whose parameters are the operator's inputs, in order, and its attributes.

    Many attributes became inputs in later opsets, and one parameter serves for both. A function
    that names `opset`, `outputs` (their count) or `memo` as a keyword is given it.
    """

    def __init__(self, build: Callable[..., Any]) -> None:
        self.build = build

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.build)

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(self._signature.parameters)

    @functools.cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters.values() if p.kind < p.KEYWORD_ONLY]

    def _kind(self, parameter: inspect.Parameter) -> str:
        """A lambda has no annotations, so the default of each attribute shows its type."""
        if parameter.annotation is parameter.empty:
            return type(parameter.default).__name__
        return str(parameter.annotation).removesuffix(" | None")

    def known_inputs(self, node: Node) -> list[str]:
        """Those whose values it needs while it is traced."""
        pairs = zip(self._inputs, node.inputs, strict=False)
        return [name for own, name in pairs if name and self._kind(own) in READERS]

    def check(self, node: Node) -> None:
        given = set(node.attributes)
        for name, value in node.attributes.items():
            if name not in self._parameters or name in ("opset", "outputs", "memo"):
                raise ValueError(f"its attribute {name!r:.80} is unknown")
            kind = self._kind(self._parameters[name]).replace("Flag", "Literal[0, 1]")
            if kind.startswith("Literal"):
                choices = ast.literal_eval(kind.removeprefix("Literal"))
                if not isinstance(value, int | str) or value not in choices:
                    raise ValueError(f"its {name} must be one of {choices}, got {value!r:.80}")
            elif not (
                isinstance(value, list) and all(isinstance(v, ITEM_TYPES[kind]) for v in value)
                if kind in ITEM_TYPES
                else isinstance(value, ATTRIBUTE_TYPES.get(kind, ()))
            ):
                raise ValueError(f"its attribute {name} cannot be {value!r:.80}")
        if any(node.outputs[1:]) and self._signature.return_annotation == "Tensor":
            raise ValueError("only its first output is supported")
        if self._is_variadic():
            if not node.inputs or not all(node.inputs):
                raise ValueError("it lacks an input")
        elif len(node.inputs) > len(self._inputs):
            raise ValueError(f"it has {len(node.inputs)} inputs, more than the operator")
        given |= {own.name for own, name in zip(self._inputs, node.inputs, strict=False) if name}
        for name, own in self._parameters.items():
            if own.default is own.empty and name not in (*given, "opset", "outputs", "memo"):
                raise ValueError(f"it lacks its {name}")

    def _is_variadic(self) -> bool:
        return any(own.kind == own.VAR_POSITIONAL for own in self._inputs)

    def bind(self, node: Node, opset: int) -> Callable[[dict[str, Tensor]], Any]:
        """What builds the node's outputs from the tensors so far."""
        context = {"opset": opset, "outputs": len(node.outputs), "memo": Memo()}
        keywords = node.attributes | {k: v for k, v in context.items() if k in self._parameters}
        build, names = functools.partial(self.build, **keywords), node.inputs
        if all(names) and not self.known_inputs(node):
            return lambda tensors: build(*[tensors[name] for name in names])
        reads = [
            (own.name, name, READERS.get(self._kind(own)))
            for own, name in zip(self._inputs, names, strict=False)
            if name
        ]
        return lambda tensors: build(
            **{key: read(tensors[name]) if read else tensors[name] for key, name, read in reads}
        )
