"""A fitted estimator as one graph: missing values, views, scales, patches and the network.

Training and `predict` prepare their data in _series.pyx. Here are the same steps on symbols, for
export and streams.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from .._series import ROUNDING
from ..checks import Array
from ..layers import (
    CRF,
    Conv1D,
    CustomRNN,
    Dropout,
    Embedding,
    Graph,
    JoinedPool,
    LastPool,
    Layer,
    Pad1D,
    Parameter,
    Reshape,
    Sequential,
)
from ..layers.word_dropout import UNKNOWN
from ..symbols.inputs import Input
from ..symbols.symbol import Symbol, operate
from .scaling import LARGEST


class Fitted(NamedTuple):
    """The attributes that the graphs are made from, or None where an estimator has none."""

    model_: Sequential
    patch_size_: int
    bank_: Graph | None
    network_weight_: float | None
    # For series.
    n_channels_: int
    fill_values_: Array | None
    flagged_channels_: Array | None
    views_: tuple[str, ...]
    input_mean_: Array
    input_scale_: Array
    # For tokens.
    seen_tokens_: Array
    # What the outputs become.
    classes_: Array | None
    target_mean_: Array | None
    target_scale_: Array | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.model_.dtype)

    @property
    def flagged(self) -> list[int]:
        return [] if self.flagged_channels_ is None else self.flagged_channels_.tolist()


def raw_graph(fitted: Fitted, link: Callable[[Symbol], dict[str, Symbol]]) -> Graph:
    """From raw series or token ids to what `link` makes of the network's outputs."""
    if fitted.model_.takes_tokens:
        x = Input((None,), dtype="int64")
        return Graph(x, link(_network(fitted, _known_embedding(fitted)(x, name="embedding"))))
    x = Input((None, fitted.n_channels_), dtype=fitted.dtype)
    return Graph(x, link(_network(fitted, _prepared(fitted, _filled(fitted, x)))))


def token_graph(fitted: Fitted) -> Graph:
    """From the ids of known tokens to the network's outputs."""
    x = Input((None,), dtype="int64")
    return Graph(x, _network(fitted, fitted.model_.layers[0](x)))


def prepared_graph(fitted: Fitted, link: Callable[[Symbol], Any] = lambda y: y) -> Graph:
    """From standardised views, or from the vectors of tokens."""
    first = fitted.model_.layers[0]
    width = first.output_size if first.takes_tokens else fitted.input_mean_.size
    x = Input((None, width), dtype=fitted.dtype)
    return Graph(x, link(_network(fitted, x)))


def _known_embedding(fitted: Fitted) -> Layer:
    """A token that training never saw has the unknown one's vector."""
    embedding, seen = fitted.model_.layers[0], fitted.seen_tokens_
    if seen[UNKNOWN + 1 :].all():
        return embedding
    table = embedding.parameters()["weight"]
    table = np.where(seen[:, None], table, table[UNKNOWN])
    return Embedding(*table.shape, dtype=fitted.dtype, parameters={"weight": table})


def _network(fitted: Fitted, x: Symbol) -> Symbol:
    size, y = fitted.patch_size_, x
    if size > 1:
        y = Reshape((-1, size * x._step[0]))(Pad1D(0, size - 1)(x), name="patches")
    for layer in fitted.model_.layers:
        if not (layer.takes_tokens or isinstance(layer, Dropout | CRF)):
            y = _streamable(layer)(y)
    if size > 1 and y._has_time:
        y = operate("cut_like", Reshape((-1, y._step[0] // size))(y, name="steps"), x)
    if fitted.bank_ is not None:
        y = fitted.network_weight_ * y + fitted.bank_(x, name="bank")
    return y


def _streamable(layer: Layer) -> Layer:
    """A pool of the last step alone can stream."""
    if isinstance(layer, JoinedPool) and layer.kinds == ("last",):
        return LastPool(layer.direction)
    return layer


def _hold(x: Symbol, last: Symbol) -> Symbol:
    # Only NaN differs from itself.
    return ops.where(x == x, x, last)


def _filled(fitted: Fitted, x: Symbol) -> Symbol:
    if fitted.fill_values_ is None:
        return x
    start = Parameter(fitted.fill_values_, name="fill_values", dtype=fitted.dtype)
    hold = CustomRNN(_hold, fitted.n_channels_, fitted.n_channels_, dtype=fitted.dtype)
    filled = hold(x, state=start, name="fill")
    if not fitted.flagged:
        return filled
    own = x[..., fitted.flagged]
    return ops.concatenate([filled, 1 - (own == own)])


def _prepared(fitted: Fitted, x: Symbol) -> Symbol:
    views = []
    for name, mean, scale in zip(
        fitted.views_, fitted.input_mean_, fitted.input_scale_, strict=True
    ):
        # The large parts cancel first, so that a small signal on a large level keeps its digits.
        level = mean.astype(fitted.dtype)
        centred = VIEWS[name](x, fitted.dtype) - level - (mean - level)
        views.append(ops.clip(centred / scale, -LARGEST, LARGEST))
    return ops.concatenate(views) if len(views) > 1 else views[0]


def _differences(x: Symbol, dtype: np.dtype[Any]) -> Symbol:
    """The step before comes from a causal filter, which a stream can carry on."""
    joined = ops.concatenate([x, ops.mask_of(x)[..., None]])
    width = joined._step[0]
    delay = Conv1D(
        width, width, 2, groups=width, padding="causal", bias=False, dtype=dtype,
        parameters={"weight": np.tile([1.0, 0.0], (width, 1, 1))},
    )  # fmt: skip
    before = delay(joined, name="delay")
    # The last channel says whether there was a step before.
    return (x - before[..., :-1]) * before[..., -1:]


def _shape(x: Symbol, dtype: np.dtype[Any]) -> Symbol:
    first = x[:, 0]
    moved = x - first
    centred = moved - ops.mean(moved, axis=1)
    # In units of the largest, no square overflows or vanishes.
    largest = ops.maximum(ops.max(abs(centred), axis=1), np.finfo(dtype).tiny)
    scale = largest * ops.sqrt(ops.mean(ops.square(centred / largest), axis=1))
    return centred / ops.where(scale > ROUNDING * abs(first), scale, 1)


VIEWS: dict[str, Callable[[Symbol, np.dtype[Any]], Symbol]] = {
    "values": lambda x, dtype: x,
    "differences": _differences,
    "shape": _shape,
}
