"""Keras's recurrent weights and activations as ours."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ..cells.activations import ActivationSpec
from ..checks import Array, Arrays, check_choice, check_shape
from ..conversion import GATES, Unsupported, one_bias, quote, regroup
from .graph import Part

KINDS = {"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN", "CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}
KERAS_GATES = {"LSTM": "ifgo", "GRU": "zrn", "RNN": "h"}
STOCK_KINDS = ("Dense", "Embedding", "GRU", "LSTM", "SimpleRNN")
# As a .weights.h5 file names them.
STOCK_CLASSES = ("dense", "embedding", "gru", "lstm", "simple_rnn", "rnn", "bidirectional")
SAME_NAME = ("linear", "sigmoid", "tanh", "relu", "softsign")
# Those that only a layer of their own computes, and no built-in cell.
LAYER_ACTIVATIONS = {name: name for name in ("elu", "selu", "gelu", "silu", "softplus")}
LAYER_ACTIVATIONS["swish"] = "silu"


def read_activation(
    spec: Any, release: tuple[int, ...], more: Mapping[str, str] = MappingProxyType({})
) -> ActivationSpec:
    """A name, a layer that stands for an activation, or the caller's tuple."""
    if isinstance(spec, str) and spec in more:
        return more[spec]
    if isinstance(spec, tuple):
        return spec
    if isinstance(spec, dict) and isinstance(spec.get("config"), dict):
        return layer_activation(Part.of(spec, ()), release)
    if spec is None or spec in SAME_NAME:
        return spec or "linear"
    if spec == "leaky_relu":
        return "leaky_relu", 0.2
    if spec == "hard_sigmoid" and release:
        return "hard_sigmoid", 0.2 if release < (3,) else 1 / 6
    if spec == "hard_sigmoid":
        raise Unsupported(
            "the file does not record its Keras version, so give hard_sigmoid its slope: "
            '("hard_sigmoid", 0.2) for Keras 2, ("hard_sigmoid", 1 / 6) for Keras 3'
        )
    name = spec
    if isinstance(spec, dict):
        name = f"the function {spec.get('module') or '__main__'}.{spec.get('config') or 'lambda'}"
    raise Unsupported(
        f"its activation must be {', '.join([*SAME_NAME, *more])}, leaky_relu or hard_sigmoid, "
        f"got {name}"
    )


def layer_activation(part: Part, release: tuple[int, ...]) -> ActivationSpec:
    config = part.config
    if part.kind == "Activation":
        return read_activation(config["activation"], release)
    if part.kind == "ELU":
        return "elu", float(config["alpha"])
    if part.kind not in ("ReLU", "LeakyReLU"):
        raise Unsupported(f"its activation must not be a {part.kind}")
    if config.get("max_value") is not None or config.get("threshold"):
        raise Unsupported("its max_value and threshold must not be set")
    slope = float(config.get("negative_slope", config.get("alpha", 0)))
    return ("leaky_relu", slope) if slope else "relu"


def cell_of(part: Part, release: tuple[int, ...]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The kind of cell, our arguments for it, and Keras's config of layer and cell together."""
    kind, config = part.kind, part.config
    if kind == "RNN":
        cell = Part.of(config["cell"], ())
        kind, config = cell.kind.removesuffix("Cell"), cell.config | config
    if kind not in KINDS:
        raise Unsupported(f"its cell must be LSTM, GRU or SimpleRNN, got {kind}")
    activation = read_activation(config.get("activation", "tanh"), release, LAYER_ACTIVATIONS)
    options = {
        "nonlinearity" if kind == "SimpleRNN" else "activation": activation,
        "batch_first": not config.get("time_major"),
        "return_sequences": bool(config["return_sequences"]),
        "recurrent_dropout": config.get("recurrent_dropout", 0.0),
    }
    if kind != "SimpleRNN":
        gate = config.get("recurrent_activation", "sigmoid")
        options["gate_activation"] = read_activation(gate, release, LAYER_ACTIVATIONS)
    if KINDS[kind] == "GRU":
        options["reset_after"] = config.get("reset_after", kind == "CuDNNGRU")
    return KINDS[kind], options, config


def cell_weights(kind: str, arrays: list[Array], units: int, options: dict[str, Any]) -> Arrays:
    """One direction's weights, from its kernel, its recurrent kernel and perhaps its bias."""
    theirs, ours, reset_after = KERAS_GATES[kind], GATES[kind], bool(options.get("reset_after"))
    rows, (kernel, recurrent, *bias) = len(ours) * units, arrays
    check_shape("its kernel", kernel, (len(kernel), rows))
    check_shape("its recurrent kernel", recurrent, (units, rows))
    is_cudnn = bool(bias) and kind != "RNN" and bias[0].shape == (2 * rows,)

    def matrix(array: Array) -> Array:
        if is_cudnn:
            # Each gate's block holds the numbers of its (units, inputs) matrix in their order.
            blocks = [block.reshape(units, -1) for block in np.hsplit(array, len(ours))]
            return regroup(np.concatenate(blocks), theirs, ours)
        return regroup(array.T, theirs, ours)

    own = {"weight_ih": matrix(kernel), "weight_hh": matrix(recurrent)}
    if not bias:
        return own
    if is_cudnn and kind == "GRU" and not reset_after:
        raise Unsupported("its weights are CuDNN's, which need reset_after=True")
    if is_cudnn or reset_after:
        pair = bias[0].reshape(2, rows) if is_cudnn else check_shape("its bias", bias[0], (2, rows))
        from_input, from_state = (regroup(half, theirs, ours) for half in pair)
        return own | one_bias(from_input, from_state, reset_after)
    return own | {"bias": regroup(check_shape("its bias", bias[0], (rows,)), theirs, ours)}


def inferred_part(
    name: str, arrays: list[Array], recorded: str | None, given: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The class and config of a layer in a weights-only file, from its shapes and the caller.

    recorded: the layer's class in snake case, if the file shows it.
    """
    given = dict(given)
    asked = check_choice("kind", given.pop("kind", None), (None, *STOCK_KINDS))
    if asked is None and recorded not in (None, *STOCK_CLASSES):
        raise Unsupported(
            f"the file has its class as {recorded!r}. If that computes the same as one of "
            f"{quote(STOCK_KINDS)}, pass that as kind="
        )
    shapes = [array.shape for array in arrays]
    config: dict[str, Any] = {"name": name}
    needed, optional = ["activation"], []
    match shapes:
        case [(_, _)] if asked is None and recorded is None:
            raise Unsupported(
                "the file does not record its class, so pass kind='Embedding' or kind='Dense'"
            )
        case [(_, _)] if asked == "Embedding" or (asked is None and recorded == "embedding"):
            kind, needed = "Embedding", []
        case [(_, _)] | [(_, _), (_,)]:
            kind, config["use_bias"] = "Dense", len(shapes) == 2
        case [(_, rows), (units, same), *_] if rows == same and rows in (
            units,
            3 * units,
            4 * units,
        ):
            kind = {1: "SimpleRNN", 3: "GRU", 4: "LSTM"}[rows // units]
            has_bias = len(shapes) % 3 == 0
            config |= {"units": units, "use_bias": has_bias, "return_sequences": True}
            needed += ["recurrent_activation"] * (kind != "SimpleRNN")
            optional += ["return_sequences", "merge_mode" if len(shapes) > 3 else "go_backwards"]
            if kind == "GRU" and has_bias:
                config["reset_after"] = arrays[2].size == 2 * rows
                optional.append("reset_after")
            elif kind == "GRU":
                needed.append("reset_after")
        case _:
            raise Unsupported(f"weights of the shapes {shapes} fit none of the supported layers")
    if asked not in (None, kind):
        raise Unsupported(f"its weights are those of a {kind}, got kind={asked!r}")
    if missing := [key for key in needed if key not in given]:
        raise Unsupported(
            f"a weights-only file does not record the {' and '.join(missing)} of this {kind}, "
            "so pass what the Keras layer had"
        )
    if unused := [key for key in given if key not in needed + optional]:
        raise Unsupported(f"its weights are those of a {kind}, which has no {' or '.join(unused)}")
    config |= given
    if len(shapes) > 3:
        inner = {"class_name": kind, "config": config}
        return "Bidirectional", {"merge_mode": "concat", **config, "layer": inner}
    return kind, config
