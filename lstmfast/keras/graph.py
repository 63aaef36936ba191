"""The layers of a Keras model, in the order in which data passes through them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..conversion import Unsupported
from .sources import Step, Trail

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU", "RNN", "Bidirectional")
# Keras 3 records how a mask is computed as operations of the graph.
MASK_OPERATIONS = ("NotEqual", "Any")


class Part(NamedTuple):
    kind: str
    config: dict[str, Any]
    trail: Trail

    @classmethod
    def of(cls, entry: dict[str, Any], trail: Trail) -> Part:
        module, config = entry.get("module") or "keras", entry["config"]
        own = module.partition(".")[0] in ("keras", "tf_keras")
        kind = entry["class_name"] if own else f"{module}.{entry['class_name']}"
        # Early versions gave a Sequential's layers as a bare list.
        return cls(kind, {"layers": config} if isinstance(config, list) else config, trail)

    @property
    def name(self) -> str:
        return str(self.config.get("name", ""))

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"

    def children(self) -> Iterator[Part]:
        seen: collections.Counter[str] = collections.Counter()
        for entry in self.config["layers"] if self.kind in MODELS else ():
            key = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", entry["class_name"])
            numbered = f"{key}_{seen[key]}" if seen[key] else key
            seen[key] += 1
            name = entry.get("name") or entry["config"].get("name")
            yield Part.of(entry, (*self.trail, Step(name, f"layers/{numbered.lower()}")))

    def descendants(self) -> Iterator[Part]:
        for child in self.children():
            yield child
            yield from child.descendants()


def _tensors(value: Any) -> Iterator[tuple[str, int]]:
    """The layer and the index among its outputs of each tensor that is mentioned."""
    match value:
        case [str(name), int(), int(index), *rest]:
            yield name, index
            yield from _tensors(rest)
        case {"class_name": "__keras_tensor__"}:
            yield from _tensors(value["config"]["keras_history"])
        case list() | tuple() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _tensors(item)


def chain_of(model: Part, mask_values: list[Any]) -> list[Part]:
    """Appends the values that recorded masks compare with to `mask_values`."""
    if model.kind == "Sequential":
        return list(model.children())
    entries = {entry["name"]: entry for entry in model.config["layers"]}
    parts = dict(zip(entries, model.children(), strict=True))
    (name, index), *others = _tensors(model.config["output_layers"])
    chain: list[str] = []
    states: list[tuple[str, int]] = []
    masks: list[tuple[str, int]] = []
    while parts[name].kind != "InputLayer":
        calls = entries[name]["inbound_nodes"]
        if len(calls) != 1 or name in chain:
            raise Unsupported(f"{parts[name]} is used more than once")
        if index:
            raise Unsupported(f"it goes on from output {index} of {parts[name]}, not the first")
        chain.append(name)
        call = calls[0]
        keywords: Any = call["kwargs"] if isinstance(call, dict) else [*call[0], {}][3]
        if keywords.get("training"):
            raise Unsupported(f"{parts[name]} is called with training=True")
        masks += (own_masks := list(_tensors(keywords.get("mask"))))
        data, *extra = (tensor for tensor in _tensors(call) if tensor not in own_masks)
        if extra and parts[name].kind not in RECURRENT:
            raise Unsupported(f"{parts[name]} joins several inputs")
        states += extra
        name, index = data

    for source, _ in states:
        if parts[source].kind != "InputLayer" or source == name:
            raise Unsupported(f"an initial state must be an input, but comes from {parts[source]}")
    for source, index in others:
        both = source == chain[0] and parts[source].config.get("merge_mode", "") is None
        if source not in chain or parts[source].kind not in RECURRENT or not (index or both):
            raise Unsupported(f"it has a second output, from {parts[source]}, that is no state")
    for source, _ in masks:
        steps = 0
        while parts[source].kind in MASK_OPERATIONS and steps < len(MASK_OPERATIONS):
            (call,), steps = entries[source]["inbound_nodes"], steps + 1
            mask_values += call["args"][1:] if parts[source].kind == "NotEqual" else []
            source = next(_tensors(call))[0]
        if not steps or source not in (name, *chain):
            raise Unsupported(f"a mask must come from Masking or mask_zero, not {parts[source]}")
    return [parts[name] for name in reversed(chain)]
