"""`from_keras`: one entry for Keras layers, models and files."""

from __future__ import annotations

import warnings
from typing import Any

from numpy.typing import DTypeLike

from ..checks import check_choice, check_dtype, check_flag
from ..config import BACKENDS
from ..conversion import quote
from ..layers import Layer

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
    # Most programs never convert a model, so `import lstmfast` leaves the converters out.
    from .selection import converted

    model, caveats = converted(source, layer, keep_mask, weights_only, dtype, backend, unrecorded)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return model
