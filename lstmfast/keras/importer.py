"""`from_keras`: one entry for Keras layers, models and files."""

from __future__ import annotations

import warnings
from typing import Any

from numpy.typing import DTypeLike

from ..checks import check_choice, check_dtype, check_flag
from ..config import BACKENDS
from ..conversion import Unsupported, quote, reproducing
from ..layers import Layer
from .branches import BranchImporter
from .cells import inferred_part
from .chains import ChainImporter
from .graph import MODELS, RECURRENT, Part, masked_trails
from .layers import Converter
from .sources import Source, opened

USES_MASK = (*RECURRENT, "GlobalAveragePooling1D", "Softmax")
UNRECORDED = (
    *("activation", "recurrent_activation", "reset_after"),
    *("return_sequences", "go_backwards", "merge_mode", "kind"),
)


def from_keras(
    source: Any,
    layer: str | None = None,
    *,
    keep_mask: bool | None = None,
    weights_only: bool = False,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    **unrecorded: Any,
) -> Layer:
    """Build a model that gives a Keras 2 or Keras 3 model's output on its input.

    A chain becomes ordinary layers, and any other model a `Graph` with Keras's names. One error
    names all that would compute something else. A state is ours: (directions, batch, units), with
    an LSTM's as (h, c) and a Sequential's as a list.

    source: a layer, a Sequential or functional model, or the path of a `.keras`, `.h5` or
        `.weights.h5` file. Files need h5py only, and nothing in them is unpickled or run.
    layer: take only the layer of this name, from any model. A weights-only file requires it,
        and also takes the path of the layer's group.
    keep_mask: whether a mask goes on past a recurrent layer. By default as in the source's version.
    weights_only: accept a `layer` that gets a mask in its model. The mask is then yours to apply,
        with `lengths` or a `Masking` layer.
    dtype: by default float64 for float64 weights, and float32 for narrower ones.
    backend: "auto", "packed" or "blas".
    unrecorded: for a weights-only file, Keras's arguments of the layer: `activation` and
        `recurrent_activation` are required where it has them, and `reset_after` for a GRU without a
        bias. `return_sequences` (True), `go_backwards` and `merge_mode` are optional. `kind` is
        the layer's class, such as "Embedding", and is required where the file leaves it open.

    >>> import lstmfast as lf
    >>> y, state = lf.from_keras("tagger.keras")([[4, 7, 2]])  # doctest: +SKIP
    >>> lstm = lf.from_keras(
    ...     "weights.h5", "lstm_1", activation="tanh", recurrent_activation="sigmoid"
    ... )  # doctest: +SKIP
    """
    if unknown := [name for name in unrecorded if name not in UNRECORDED]:
        raise TypeError(f"from_keras() got unexpected keyword arguments {quote(unknown)}")
    if not isinstance(layer, str | None):
        raise TypeError(f"layer must be a name, got {layer!r}")
    keep_mask = check_choice("keep_mask", keep_mask, (None, True, False))
    weights_only = check_flag("weights_only", weights_only)
    dtype = None if dtype is None else check_dtype(dtype)
    backend = check_choice("backend", backend, BACKENDS)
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
    for caveat in dict.fromkeys(converter.caveats):
        warnings.warn(caveat, stacklevel=2)
    return model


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
