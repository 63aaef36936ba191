"""The calls of a functional model, from the formats in which Keras 2 and Keras 3 record them."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..conversion import Unsupported
from .graph import MODELS, Part, arguments_of


class Reference(NamedTuple):
    """A layer's name, which of its calls, and which of that one's outputs."""

    layer: str
    call: int
    output: int


class Node(NamedTuple):
    """Its arguments are plain values, with a `Reference` for each tensor."""

    part: Part
    arguments: list[Any]
    keywords: dict[str, Any]


class Wiring:
    """`inputs` and `outputs` are references, alone or in lists and dicts as the model has them."""

    def __init__(self, model: Part) -> None:
        entries = model.config["layers"]
        self.parts = {e["name"]: part for e, part in zip(entries, model.children(), strict=True)}
        self.nodes: dict[tuple[str, int], Node] = {}
        for entry in entries:
            for index, node in enumerate(entry["inbound_nodes"]):
                arguments, keywords = _decoded(list(arguments_of(node)))
                self.nodes[entry["name"], index] = Node(
                    self.parts[entry["name"]], arguments, keywords
                )
        self.inputs, self.outputs = (
            _decoded(model.config[f"{side}put_layers"]) for side in ("in", "out")
        )
        is_keras_3 = any("args" in node for entry in entries for node in entry["inbound_nodes"])
        self._count_calls_from_zero(is_keras_3)

    def _count_calls_from_zero(self, is_keras_3: bool) -> None:
        """A nested model may count its own making as a call. Keras 3 only does in outputs."""
        firsts: dict[str, int] = {}
        for own in references([self.outputs, [node[1:] for node in self.nodes.values()]]):
            if self.parts[own.layer].kind in MODELS and not is_keras_3:
                firsts[own.layer] = min(own.call, firsts.get(own.layer, 1))

        def shifted(own: Reference) -> Reference:
            return own._replace(call=own.call - firsts.get(own.layer, 0))

        for key, (part, *given) in self.nodes.items():
            self.nodes[key] = Node(part, *replaced(given, shifted))
        if is_keras_3:
            firsts = {name: 1 for name, part in self.parts.items() if "input_layers" in part.config}
        self.outputs = replaced(self.outputs, shifted)

    def in_order(self) -> list[tuple[str, int]]:
        """The calls that the outputs come from, each after those that it reads."""
        needs: dict[tuple[str, int], list[tuple[str, int]]] = {}
        given, pending = {x[:2] for x in references(self.inputs)}, [self.outputs]
        while pending:
            for layer, call, _ in references(pending.pop()):
                if (key := (layer, call)) not in needs and key not in given:
                    if key not in self.nodes:
                        raise Unsupported(f"it reads call {call} of {layer!r}, which it lacks")
                    pending.append(read := self.nodes[key][1:])
                    needs[key] = [x[:2] for x in references(read) if x[:2] not in given]
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError:
            raise Unsupported("its layers read each other in a circle") from None


def _decoded(value: Any) -> Any:
    match value:
        case ["_CONSTANT_VALUE", -1, constant, *_]:
            return _decoded(constant)
        case [str(layer), int(call), int(output), *_]:
            return Reference(layer, call, output)
        case list() | tuple():
            return [*map(_decoded, value)]
        case {"class_name": "__keras_tensor__", "config": config}:
            return _decoded(config["keras_history"])
        case {"class_name": "__numpy__" | "__tensor__", "config": config}:
            return np.asarray(config["value"], np.float64)
        case {"class_name": "__tuple__"}:
            config = value.get("config", value.get("items"))
            return _decoded(config["value"] if isinstance(config, dict) else config)
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": config} | ({"start": _, "stop": _} as config):
            return slice(*[_decoded(config[end]) for end in ("start", "stop", "step")])
        case dict():
            return {key: _decoded(item) for key, item in value.items()}
    return value


def replaced(value: Any, change: Callable[[Any], Any], kind: Any = Reference) -> Any:
    """The same lists and dicts, with a change to each item of this kind."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: replaced(item, change, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, change, kind) for item in value]
    return value


def flattened(value: Any, kind: Any) -> Iterator[Any]:
    """The items of this kind in Keras's order, in which a dict's keys are sorted."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from flattened(item, kind)


def references(value: Any) -> Iterator[Reference]:
    return flattened(value, Reference)
