"""`quantize`: choose each matrix's precision, and make the copy."""

from __future__ import annotations

import copy
from typing import Any, TypeVar, cast

from ..cells.levels import PRECISIONS
from ..checks import check_choice
from ..layers import ImportedGraph, Layer, Seq2Seq
from .choice import MAX_ERROR, Measurement, by_rule
from .graphs import GraphCopies
from .layers import LayerCopies
from .trials import made_up_calls, read_samples, results_of

Model = TypeVar("Model")


def quantize(model: Model, precision: str, samples: Any = None) -> Model:
    """A copy of `model` that multiplies in "int16" or "int8" wherever that is faster and safe.

    It takes and gives float32, and runs, streams and saves like any other model, but cannot be
    trained. Its `precisions` says what became of each matrix. Given a fitted estimator, it returns
    a copy of that around such a network.

    `samples` are typical inputs, as the model takes them. For an imported graph they may be a list
    or a stack of consecutive calls. Matrices that would move the outputs too far on them keep more
    digits. An estimator takes none.

    >>> import lstmfast as lf
    >>> quantize(lf.LSTM(4, 128), "int8").precisions
    {'weight_ih_l0': 'float32', 'weight_hh_l0': 'int8'}
    """
    precision = check_choice("precision", precision, PRECISIONS)
    if hasattr(model, "_with_network"):
        if samples is not None:
            raise ValueError("samples must be None for an estimator, which scales its own inputs")
        return cast(Model, model._with_network(lambda own: quantize(own, precision)))
    if not isinstance(model, Layer):
        raise TypeError(
            f"model must be an lstmfast layer or a fitted estimator, got {type(model).__name__}"
        )
    if model.quantized not in (None, precision):
        raise ValueError(f"model is already in {model.quantized}: quantize its original instead")
    if samples is not None and isinstance(model, Seq2Seq):
        raise ValueError("samples must be None for a Seq2Seq, whose calls also take targets")
    # The copy has all the layers' weights from one moment, even while another thread trains.
    return cast(Model, _quantized(copy.deepcopy(model), precision, samples))


def _quantized(model: Layer, precision: str, samples: Any) -> Layer:
    calls = [] if samples is None else read_samples(model, samples)
    copies: GraphCopies | LayerCopies
    if not isinstance(model, ImportedGraph):
        copies = LayerCopies(model, precision)
    elif model.quantized:
        return model
    else:
        calls = calls or made_up_calls(model)
        copies = GraphCopies(model, precision, calls[0] if calls else None)
    chosen = by_rule(copies.candidates, precision)
    if calls:
        exact = results_of(model, calls)
        if exact.has_nan:
            raise ValueError("samples must not lead to NaN, which would hide the copy's errors")
        measurement = Measurement(
            lambda trial: exact.distance_to(results_of(copies.copy(trial), calls)),
            MAX_ERROR[precision],
            {name: own.matrix.size for name, own in copies.candidates.items()},
        )
        chosen = measurement.refined(chosen)
    return copies.copy(chosen)
