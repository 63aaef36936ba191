"""Which part of a Keras source is wanted, and whether it becomes layers or a graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..conversion import Unsupported, quote, reproducing
from ..layers import Layer
from .branches import BranchImporter
from .cells import inferred_part
from .chains import ChainImporter
from .graph import MODELS, RECURRENT, Part, masked_trails
from .layers import Converter
from .sources import Source, opened

USES_MASK = (*RECURRENT, "GlobalAveragePooling1D", "Softmax")


def converted(
    source: Any,
    layer: str | None,
    keep_mask: bool | None,
    weights_only: bool,
    dtype: np.dtype[Any] | None,
    backend: str,
    unrecorded: dict[str, Any],
) -> tuple[Layer, list[str]]:
    """The model and its caveats, from the checked arguments of `from_keras`."""
    with opened(source) as found:
        if found.release and found.release < (2,):
            raise ValueError(f"source must be from Keras 2 or 3, got version {found.version}")
        if found.entry is None:
            whole = _from_weights(found, layer, unrecorded)
        elif unrecorded:
            raise ValueError(f"source records its own {quote(unrecorded)}, so leave that out")
        else:
            whole = Part.of(found.entry, ())
        converter = Converter(found, whole, keep_mask, dtype, backend)
        model = _from_architecture(converter, whole, layer if found.entry else None, weights_only)
    return model, list(dict.fromkeys(converter.caveats))


def _from_weights(source: Source, layer: str | None, unrecorded: dict[str, Any]) -> Part:
    stored = source.named_layers()
    chosen = [one for one in stored if one.name == layer]
    if len(chosen) > 1:
        raise ValueError(
            f"layer must name one layer, but {len(chosen)} are named {layer!r}: "
            f"pass one of their paths, {quote(one.place for one in chosen)}"
        )
    chosen = chosen or [one for one in stored if one.place == layer]
    if not chosen:
        raise ValueError(
            f"layer must name a layer, as a weights-only file does not record how they connect; "
            f"got {layer!r}, found {quote((one.name for one in stored), 50)}"
        )
    name, _, recorded_class, trail = chosen[0]
    with reproducing(f"the layer {layer!r}"):
        return Part(*inferred_part(name, source.weights(trail), recorded_class, unrecorded), trail)


def _from_architecture(
    converter: Converter, model: Part, layer: str | None, weights_only: bool
) -> Layer:
    parts = list(model.descendants())
    if layer is not None:
        chosen = [part for part in (model, *parts) if part.name == layer]
        if len(chosen) != 1:
            names = quote((part.name for part in parts), 50)
            raise ValueError(f"layer must name one layer, got {layer!r}; found {names}")
        part = chosen[0]
        if not weights_only and any(one.kind in USES_MASK for one in (part, *part.descendants())):
            _require_no_mask(converter, model, part)
        return _convert(converter, part)
    try:
        return _convert(converter, model)
    except Unsupported as error:
        if found := [part.name for part in parts if part.kind in RECURRENT]:
            advice = f"Take one layer with layer=; the recurrent ones are {quote(found, 50)}"
            raise Unsupported(f"{error}. {advice}") from error
        raise


def _convert(converter: Converter, part: Part) -> Layer:
    """Ordinary layers if it is a chain of those, and otherwise a graph."""
    shape = part.input_shape()
    try:
        return ChainImporter(converter, shape).convert(part)
    except Unsupported:
        if part.kind not in MODELS or (shape is None and part.kind == "Sequential"):
            raise
    converter.caveats.clear()
    return BranchImporter(converter).convert(part)


def _require_no_mask(converter: Converter, model: Part, part: Part) -> None:
    if part.trail in masked_trails(model, converter.source, converter.keep_mask):
        raise Unsupported(
            f"cannot reproduce {part} alone: it gets a mask in its model. Pass weights_only=True, "
            "and give it lengths in each call or put a Masking layer before it"
        )
