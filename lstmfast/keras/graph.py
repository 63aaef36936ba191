"""The layers of a Keras model, in the order in which data passes through them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..conversion import Unsupported
from .sources import CELLS, Source, Step, Trail

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU", "RNN", "Bidirectional")
# A layer whose class name starts with one of these passes no mask on.
ENDS_MASK = (
    "Conv1D",
    "Cropping1D",
    "DepthwiseConv1D",
    "Dot",
    "Permute",
    "SeparableConv1D",
    "UpSampling1D",
    "ZeroPadding1D",
    "Flatten",
    "Global",
    "MaxPooling",
    "AveragePooling",
    "RepeatVector",
    "Reshape",
)
# A layer's name, and the index among its outputs.
Tensor = tuple[str, int]


class Part(NamedTuple):
    kind: str
    config: dict[str, Any]
    trail: Trail
    # Whether its call in a functional model has these arguments.
    has_state: bool = False
    has_mask: bool = False

    @classmethod
    def of(cls, entry: dict[str, Any], trail: Trail) -> Part:
        # Older formats record no module, and Keras writes null for a script's own.
        module, config = entry.get("module", "keras") or "__main__", entry["config"]
        own = module.partition(".")[0] in ("keras", "tf_keras")
        kind = entry["class_name"] if own else f"{module}.{entry['class_name']}"
        # Early versions gave a Sequential's layers as a bare list.
        return cls(kind, {"layers": config} if isinstance(config, list) else config, trail)

    @property
    def name(self) -> str:
        return str(self.config.get("name", ""))

    @property
    def starts_mask(self) -> bool:
        return self.kind == "Masking" or bool(self.config.get("mask_zero"))

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"

    def children(self) -> Iterator[Part]:
        return self._listed(self.config["layers"] if self.kind in MODELS else (), "layers")

    def wrapped(self) -> Part:
        """The layer in a TimeDistributed."""
        return Part.of(self.config["layer"], (*self.trail, Step(None, "layer")))

    def levels(self) -> list[Part]:
        """A recurrent layer itself, or one such for each of its stacked cells."""
        cell = Part.of(self.config["cell"], ()) if self.kind == "RNN" else None
        if cell is None or cell.kind != "StackedRNNCells":
            return [self]
        entries = cell.config["cells"]
        levels: list[Part] = []
        for entry, own in zip(entries, self._listed(entries, CELLS), strict=True):
            config: dict[str, Any] = self.config | {"cell": entry, "name": own.name}
            config["return_sequences"] |= len(levels) + 1 < len(entries)
            levels.append(Part("RNN", config, own.trail))
        return levels

    def _listed(self, entries: Iterable[dict[str, Any]], group: str) -> Iterator[Part]:
        seen: collections.Counter[str] = collections.Counter()
        for entry in entries:
            key = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", entry["class_name"])
            numbered = f"{key}_{seen[key]}" if seen[key] else key
            seen[key] += 1
            name = entry.get("name") or entry["config"].get("name")
            yield Part.of(entry, (*self.trail, Step(name, f"{group}/{numbered.lower()}")))

    def input_shape(self) -> list[int | None] | None:
        """Without the batch: an InputLayer's, or that of a model's first input, if recorded."""
        shape = self.config.get("batch_shape") or self.config.get("batch_input_shape")
        if shape is not None:
            return list(shape)[1:]
        children = list(self.children())
        if "input_layers" in self.config:
            # A chain's other inputs are states.
            name = chain_start(self)
            children = [child for child in children if child.trail[-1].name == name]
        return children[0].input_shape() if children else None

    def descendants(self) -> Iterator[Part]:
        for child in self.children():
            yield child
            yield from child.descendants()


def _tensors(value: Any) -> Iterator[Tensor]:
    """Each tensor that is mentioned."""
    match value:
        case [str(name), int(), int(index), *rest]:
            yield name, index
            yield from _tensors(rest)
        case {"class_name": "__keras_tensor__"}:
            yield from _tensors(value["config"]["keras_history"])
        case list() | tuple() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _tensors(item)


def arguments_of(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments of a layer's call, in either version's format."""
    if isinstance(node, dict) and "args" in node:
        return list(node["args"]), dict(node["kwargs"])
    # Keras 2 lists the first argument's tensors, and has the keywords behind each of them.
    first = node
    while not (first and isinstance(first, list) and isinstance(first[0], str)):
        if not first or not isinstance(first, list | dict):
            raise Unsupported(f"a layer's call must name its input, got {node!r:.80}")
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    is_alone = isinstance(node, list) and len(node) == 1 and node[0] is first
    return [first if is_alone else node], dict([*first, {}][3])


class Call(NamedTuple):
    """One use of a layer in a functional model."""

    # The data comes first, and masks are left out.
    inputs: list[Tensor]
    masks: list[Tensor]
    keywords: dict[str, Any]

    @classmethod
    def of(cls, node: Any) -> Call:
        keywords = arguments_of(node)[1]
        masks = list(_tensors(keywords.get("mask")))
        return cls([tensor for tensor in _tensors(node) if tensor not in masks], masks, keywords)


def outputs_of(model: Part) -> list[Tensor]:
    return list(_tensors(model.config["output_layers"]))


def chain_start(model: Part) -> str:
    """The layer that is reached from the first output, through each layer's first input."""
    nodes = {entry["name"]: entry["inbound_nodes"] for entry in model.config["layers"]}
    name = outputs_of(model)[0][0]
    while own := nodes.pop(name, None):
        name = Call.of(own[0]).inputs[0][0]
    return name


def chain_of(model: Part, mask_values: list[Any]) -> list[Part]:
    """Appends the values that recorded masks compare with to `mask_values`."""
    if model.kind == "Sequential":
        return list(model.children())
    nodes = {entry["name"]: entry["inbound_nodes"] for entry in model.config["layers"]}
    parts = dict(zip(nodes, model.children(), strict=True))
    (name, index), *others = outputs_of(model)
    # From the output back to the input.
    calls: dict[str, Call] = {}
    while parts[name].kind != "InputLayer":
        if len(nodes[name]) != 1 or name in calls:
            raise Unsupported(f"{parts[name]} is used more than once")
        if index:
            raise Unsupported(f"it goes on from output {index} of {parts[name]}, not the first")
        call = calls[name] = Call.of(nodes[name][0])
        if call.keywords.get("training"):
            raise Unsupported(f"{parts[name]} is called with training=True")
        if _has_constant(nodes[name][0]):
            raise Unsupported(f"{parts[name]} is called with a constant, such as an initial state")
        if call.inputs[1:] and parts[name].kind not in RECURRENT:
            raise Unsupported(f"{parts[name]} joins several inputs")
        parts[name] = parts[name]._replace(
            has_state=len(call.inputs) > 1, has_mask=bool(call.masks)
        )
        name, index = call.inputs[0]

    for source, _ in (state for call in calls.values() for state in call.inputs[1:]):
        if parts[source].kind != "InputLayer" or source == name:
            raise Unsupported(f"an initial state must be an input, but comes from {parts[source]}")
    for source, index in others:
        if source not in calls or parts[source].kind not in RECURRENT or not index:
            raise Unsupported(f"it has a second output, from {parts[source]}, that is no state")
    # The input of the latest layer that has started a mask.
    origin = None
    for name, call in reversed(calls.items()):
        for mask, _ in call.masks:
            # Keras 3 records how a mask is computed as operations of the graph.
            if parts[mask].kind == "Any" and parts[mask].config["axis"] in (-1, [-1], (-1,)):
                mask = next(_tensors(nodes[mask]))[0]
            if parts[mask].kind != "NotEqual" or next(_tensors(nodes[mask])) != origin:
                raise Unsupported(f"a mask must come from Masking or mask_zero, not {parts[mask]}")
            mask_values += nodes[mask][0]["args"][1:]
        if any(part.starts_mask for part in (parts[name], *parts[name].descendants())):
            origin = call.inputs[0]
    return [parts[name] for name in reversed(calls)]


def _has_constant(value: Any) -> bool:
    if isinstance(value, dict):
        is_array = value.get("class_name") in ("__tensor__", "__numpy__")
        return is_array or _has_constant(list(value.values()))
    return isinstance(value, list | tuple) and any(map(_has_constant, value))


def masked_trails(model: Part, source: Source, keep_mask: bool | None) -> set[Trail]:
    """The layers of any graph that a mask may reach. An unknown layer may pass one on."""
    reached: set[Trail] = set()

    def gives_mask(part: Part, gets_mask: bool) -> bool:
        if part.has_mask or (gets_mask and not (part.has_state and source.state_hides_mask)):
            reached.add(part.trail)
        gets_mask |= part.has_mask
        if part.kind == "Sequential":
            for child in part.children():
                gets_mask = gives_mask(child, gets_mask)
            return gets_mask
        if part.kind in MODELS:
            masked = {}
            for entry, child in zip(part.config["layers"], part.children(), strict=True):
                masked[entry["name"]] = gets_mask and child.kind == "InputLayer"
                for call in map(Call.of, entry["inbound_nodes"]):
                    has_state = child.kind in RECURRENT and len(call.inputs) > 1
                    called = child._replace(has_state=has_state, has_mask=bool(call.masks))
                    # A shared layer can be listed before the layer that feeds its later call.
                    given = any(masked.get(name, True) for name, _ in call.inputs)
                    masked[entry["name"]] |= gives_mask(called, given)
            return any(masked[name] for name, _ in outputs_of(part))
        ends = part.kind.startswith(ENDS_MASK) or (
            keep_mask is False and part.kind in (*RECURRENT, "TimeDistributed")
        )
        return part.starts_mask or (gets_mask and not ends)

    gives_mask(model, False)
    return reached
