"""Keras's attention layers, written out on symbols.

Plain dot scores take any count of steps. Other scores are laid out as a table of pairs, so they
need that count.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..checks import Array, check_count, check_shape
from ..conversion import Unsupported
from ..symbols.symbol import Symbol
from .compositions import MAX_LISTED
from .graph import Part
from .sources import Source, Step
from .time_axes import timed, untimed

ATTENTION = ("Attention", "AdditiveAttention", "MultiHeadAttention")
# The dense layers within a MultiHeadAttention, by their names and their attributes.
PROJECTIONS = {
    "query": "query_dense",
    "key": "key_dense",
    "value": "value_dense",
    "attention_output": "output_dense",
}
# Keras's score for a pair that is left out.
LEFT_OUT = -1e9


def weight_roles(part: Part) -> list[str]:
    """Of a layer with one head, in Keras's order."""
    is_concat = part.config.get("score_mode") == "concat"
    return [""] * bool(part.config["use_scale"]) + [".score"] * is_concat


def one_head(
    part: Part,
    given: Sequence[Symbol],
    live: Symbol | None,
    weights: Mapping[str, Symbol],
    keywords: Mapping[str, Any],
) -> list[Symbol]:
    """The output for queries, values and keys, and then the scores if the call asks for them."""
    queries, values, keys = given
    scale = weights.get("", 1.0)
    if part.kind == "Attention" and part.config.get("score_mode", "dot") == "dot":
        scaled = timed(queries) * scale if weights else queries
        return _by_dot(part, scaled, keys, values, live, keywords)
    sums = untimed(queries)[:, :, None] + untimed(keys)[:, None]
    if part.kind == "AdditiveAttention":
        scores = ops.sum(scale * ops.tanh(sums), -1)
    else:
        scores = weights[".score"] * ops.sum(ops.tanh(scale * sums), -1)
    return _by_scores(part, scores, values, live, keywords)


def projections(part: Part, source: Source) -> dict[str, Array]:
    """A MultiHeadAttention's weights, with the heads side by side."""
    config, found = part.config, {}
    for name in ("use_gate", "sliding_window", "quantization_config"):
        if config.get(name):
            raise Unsupported(f"its {name} must not be set")
    if np.ravel(config.get("attention_axes") or 1).tolist() not in ([1], [-2]):
        raise Unsupported("its attention_axes must be the steps")
    for name, attribute in PROJECTIONS.items():
        # Older archives keep the attribute's underscore.
        arrays = source.weights((*part.trail, Step(name, attribute))) or source.weights(
            (*part.trail, Step(name, f"_{attribute}"))
        )
        if len(arrays) != 1 + bool(config["use_bias"]) or arrays[0].ndim != 3:
            raise Unsupported(f"its {name} must have a plain kernel of three axes, and any bias")
        kernel, *bias = arrays
        rows = math.prod(kernel.shape[: 2 if name == "attention_output" else 1])
        found[f".{name}"] = kernel = kernel.reshape(rows, -1)
        for own in bias:
            found[f".{name}.bias"] = check_shape(
                f"its {name}'s bias", own.ravel(), kernel.shape[1:]
            )
    return found


def several_heads(
    part: Part, given: Sequence[Symbol], weights: Mapping[str, Symbol], keywords: Mapping[str, Any]
) -> list[Symbol]:
    """As `one_head`, for a MultiHeadAttention."""

    def projected(x: Symbol, name: str) -> Symbol:
        y = timed(x) @ weights[f".{name}"]
        return y + weights[f".{name}.bias"] if part.config["use_bias"] else y

    if any(x.ndim != 3 for x in given):
        raise Unsupported("its inputs must be sequences of vectors")
    queries, values, keys = map(projected, given, ("query", "value", "key"))
    queries = queries / math.sqrt(part.config["key_dim"])
    parts = [ops.split(x, part.config["num_heads"]) for x in (queries, keys, values)]
    heads = [_by_dot(part, q, k, v, None, keywords) for q, k, v in zip(*parts, strict=True)]
    ys, *scores = zip(*heads, strict=True)
    y = projected(ops.concatenate([*ys]), "attention_output")
    return [y, *[ops.stack([*own], 1) for own in scores]]


def _by_dot(
    part: Part,
    queries: Symbol,
    keys: Symbol,
    values: Symbol,
    live: Symbol | None,
    keywords: Mapping[str, Any],
) -> list[Symbol]:
    if _is_causal(part, keywords) or keywords.get("return_attention_scores"):
        scores = untimed(queries) @ ops.transpose(untimed(keys), (0, 2, 1))
        return _by_scores(part, scores, values, live, keywords)
    keys = timed(keys) if live is None else ops.with_mask(timed(keys), live)
    return [ops.attention(timed(queries), keys, timed(values))]


def _by_scores(
    part: Part, scores: Symbol, values: Symbol, live: Symbol | None, keywords: Mapping[str, Any]
) -> list[Symbol]:
    """`scores` is (batch, queries, keys), without time."""
    allowed: Any = None
    if _is_causal(part, keywords):
        check_count("its pairs of steps", math.prod(scores._step), 1, MAX_LISTED)
        allowed = np.tril(np.ones(scores._step))
    if live is not None:
        allowed = untimed(live)[:, None] * (1.0 if allowed is None else allowed)
    if allowed is None:
        shares = ops.softmax(scores)
    else:
        shares = ops.softmax(ops.where(allowed, scores, LEFT_OUT)) * allowed
    y = timed(shares @ untimed(values))
    return [y, shares] if keywords.get("return_attention_scores") else [y]


def _is_causal(part: Part, keywords: Mapping[str, Any]) -> bool:
    return bool(part.config.get("causal") or keywords.get("use_causal_mask"))
