"""`from_keras`: one entry for Keras layers, models and files."""

from __future__ import annotations

import warnings
from typing import Any

from numpy.typing import DTypeLike

from ..checks import check_choice, check_dtype
from ..config import BACKENDS
from ..conversion import Unsupported, quote, reproducing
from ..layers import Layer
from .cells import inferred_part
from .graph import RECURRENT, Part
from .layers import KerasImporter
from .sources import Source, opened

UNRECORDED = (
    *("activation", "recurrent_activation", "reset_after"),
    *("return_sequences", "go_backwards", "merge_mode"),
)


def from_keras(
    source: Any,
    layer: str | None = None,
    *,
    keep_mask: bool | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    **unrecorded: Any,
) -> Layer:
    """Build a model that gives a Keras 2 or Keras 3 model's output on its input.

    Whatever would compute something else raises an error that names it. A state is ours:
    (directions, batch, units), with an LSTM's as (h, c) and a Sequential's as a list.

    source: a layer, a model whose layers form a chain, or the path of a `.keras`, `.h5` or
        `.weights.h5` file. Files need h5py only, and nothing in them is unpickled or run.
    layer: take only the layer of this name, from any model. A weights-only file requires it.
    keep_mask: whether a mask goes on past a recurrent layer. By default as in the source's version.
    dtype: by default float64 for float64 weights, and float32 for narrower ones.
    backend: "auto", "packed" or "blas".
    unrecorded: for a weights-only file, Keras's arguments of the layer: `activation` and
        `recurrent_activation` are required where it has them, and `reset_after` for a GRU without a
        bias. `return_sequences` (True), `go_backwards` and `merge_mode` are optional.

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
    dtype = None if dtype is None else check_dtype(dtype)
    backend = check_choice("backend", backend, BACKENDS)
    with opened(source) as found:
        if found.release and found.release < (2,):
            raise ValueError(f"source must be from Keras 2 or 3, got version {found.version}")
        importer = KerasImporter(found, keep_mask, dtype, backend)
        if found.entry is None:
            model = importer.convert(_from_weights(found, layer, unrecorded))
        elif unrecorded:
            raise ValueError(f"source records its own {quote(unrecorded)}, so leave that out")
        else:
            model = _from_architecture(importer, Part.of(found.entry, ()), layer)
    for caveat in importer.caveats:
        warnings.warn(caveat, stacklevel=2)
    return model


def _from_weights(source: Source, layer: str | None, unrecorded: dict[str, Any]) -> Part:
    trails = source.named_layers()
    if layer not in trails:
        raise ValueError(
            f"layer must name a layer, as a weights-only file does not record how they connect; "
            f"got {layer!r}, found {quote(trails, 50)}"
        )
    trail = trails[layer]
    with reproducing(f"the layer {layer!r}"):
        arrays, is_embedding = source.weights(trail), source.is_embedding(trail)
        return Part(*inferred_part(layer, arrays, is_embedding, unrecorded), trail)


def _from_architecture(importer: KerasImporter, model: Part, layer: str | None) -> Layer:
    parts = list(model.descendants())
    if layer is not None:
        chosen = [part for part in (model, *parts) if part.name == layer]
        if len(chosen) != 1:
            names = quote((part.name for part in parts), 50)
            raise ValueError(f"layer must name one layer, got {layer!r}; found {names}")
        return importer.convert(chosen[0])
    try:
        return importer.convert(model)
    except Unsupported as error:
        if found := [part.name for part in parts if part.kind in RECURRENT]:
            advice = f"Take one layer with layer=; the recurrent ones are {quote(found, 50)}"
            raise Unsupported(f"{error}. {advice}") from error
        raise
