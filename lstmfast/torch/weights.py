"""Layers from weights under PyTorch's names. Nothing here needs PyTorch."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import Array, as_numbers
from ..conversion import DIRECTIONS, one_bias, quote, widen_bfloat16
from ..layers import GRU, LSTM, RNN, Dense, Embedding
from ..storage.atomic import as_path, check_regular

_RECURRENT_NAME = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(\d+)(_reverse)?)?")
_BY_GATE_COUNT: dict[int, type[LSTM | GRU | RNN]] = {4: LSTM, 3: GRU, 1: RNN}


class Weights:
    """One layer's arrays by their PyTorch names, with the prefix that errors should quote."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._arrays = {name: _to_array(value, prefix + name) for name, value in values.items()}
        self._unused = set(values)
        self.names = list(values)

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        shape = self._get(name).shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"{self.prefix + name!r} must be a matrix, got shape {shape}")
        return shape

    def take(self, name: str, shape: tuple[int, ...]) -> Array:
        array = self._get(name)
        if array.shape != shape:
            raise ValueError(
                f"{self.prefix + name!r} must have shape {shape} to fit the other weights, "
                f"got {array.shape}"
            )
        self._unused.discard(name)
        return array

    def dtype(self, requested: DTypeLike | None) -> DTypeLike:
        if requested is not None:
            return requested
        return "float64" if any(a.itemsize > 4 for a in self._arrays.values()) else "float32"

    def require_all_taken(self, module: str) -> None:
        if self._unused:
            raise ValueError(
                f"PyTorch's {module} weights do not include "
                f"{quote(self.prefix + name for name in sorted(self._unused))}; "
                "a layer that left them out would compute something else"
            )

    def _get(self, name: str) -> Array:
        if name not in self._arrays:
            found = quote(self.prefix + name for name in self.names)
            raise ValueError(f"{self.prefix + name!r} is missing; found {found}")
        return self._arrays[name]


def _to_array(value: Any, key: str) -> Array:
    if hasattr(value, "detach"):
        if value.is_meta:
            raise ValueError(f"{key!r} must hold values, got a tensor on the meta device")
        value = value.detach().cpu()
    array = as_numbers(repr(key), value)
    if array.dtype.kind != "f":
        raise TypeError(f"{key!r} must hold floating-point numbers, got {array.dtype}")
    return array


def _layer_keys(keys: Iterable[str], prefix: str) -> list[str]:
    """The keys under `prefix`, which must be those of exactly one layer."""
    keys = list(keys)
    if not all(isinstance(key, str) for key in keys):
        raise TypeError("source must map parameter names to arrays, got keys that are not strings")
    chosen = [key for key in keys if key.startswith(prefix)]
    if chosen and not any("." in key.removeprefix(prefix) for key in chosen):
        return chosen
    owners = dict.fromkeys(key.rpartition(".")[0] for key in chosen or keys)
    recurrent = dict.fromkeys(key.rpartition(".")[0] for key in keys if "weight_hh" in key)
    raise ValueError(
        f"prefix must select the weights of one layer, as a state dict does not record how layers "
        f"connect; got {prefix!r}. Recurrent layers: {quote(recurrent)}. "
        f"Others: {quote(owner for owner in owners if owner not in recurrent)}"
    )


def from_state_dict(state_dict: Mapping[str, Any], prefix: str) -> Weights:
    if nested := [key for key, value in state_dict.items() if isinstance(value, Mapping)]:
        raise TypeError(
            "source must be a state dict, got a checkpoint that holds other dicts: "
            f"pass the model's, one of {quote(nested)}"
        )
    keys = _layer_keys(state_dict, prefix)
    return Weights({key.removeprefix(prefix): state_dict[key] for key in keys}, prefix)


def from_safetensors(path: str | os.PathLike[str], prefix: str) -> Weights:
    import safetensors

    if Path(path := as_path(path)).is_dir():
        raise IsADirectoryError(f"source must be a safetensors file, got the folder {path!r}")
    check_regular(path)
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            types = {k: file.get_slice(k).get_dtype() for k in _layer_keys(file.keys(), prefix)}
            for key, name in types.items():
                if name not in ("F64", "F32", "F16", "BF16"):
                    raise TypeError(f"{key!r} must be F64, F32, F16 or BF16, got {name}")
            arrays = {key: file.get_tensor(key) for key in types if types[key] != "BF16"}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"source must be a safetensors file, and {path!r} is not one or is damaged "
            f"({error}). Pickled checkpoints (.pt, .pth, .ckpt) are never opened: pass "
            "torch.load(path, weights_only=True) instead"
        ) from error
    if narrow := [key for key in types if key not in arrays]:
        arrays |= _read_bfloat16(path, narrow)
    return from_state_dict(arrays, prefix)


def _read_bfloat16(path: str, keys: list[str]) -> dict[str, Array]:
    """From a file that safetensors has checked."""
    arrays = {}
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for key in keys:
            first, last = header[key]["data_offsets"]
            file.seek(start + first)
            bits = np.frombuffer(file.read(last - first), "<u2")
            arrays[key] = widen_bfloat16(bits).reshape(header[key]["shape"])
    return arrays


def is_recurrent(weights: Weights) -> bool:
    return any(name.startswith(("weight_ih", "weight_hh")) for name in weights.names)


def recurrent_layer(
    weights: Weights, nonlinearity: str | None, dtype: DTypeLike | None, **options: Any
) -> LSTM | GRU | RNN:
    """The LSTM, GRU or RNN whose sizes the weights show. A cell's names lack the `_l0`."""
    matches = [match for name in weights.names if (match := _RECURRENT_NAME.fullmatch(name))]
    depths = {match[1] for match in matches if match[1]}
    first = "_l0" if depths else ""
    rows, hidden_size = weights.matrix_shape(f"weight_hh{first}")
    if f"weight_hr{first}" in weights.names:
        options["proj_size"], hidden_size = weights.matrix_shape(f"weight_hr{first}")
    kind = _BY_GATE_COUNT.get(rows // hidden_size) if rows % hidden_size == 0 else None
    if kind is None or ("proj_size" in options and kind is not LSTM):
        raise ValueError(
            f"'{weights.prefix}weight_hh{first}' must have 4 (LSTM), 3 (GRU) or 1 (RNN) times "
            f"{hidden_size} rows, and only an LSTM has a projection; got {rows} rows"
        )
    if kind is RNN:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(
                "nonlinearity must be 'tanh' or 'relu', as the weights of an RNN do not record "
                f"it; got {nonlinearity!r}"
            )
        options["nonlinearity"] = nonlinearity
    elif nonlinearity is not None:
        raise ValueError(f"nonlinearity is for an RNN, but the weights are of {kind.__name__}")

    input_size, levels = weights.matrix_shape(f"weight_ih{first}")[1], max(len(depths), 1)
    bias = any(name.startswith("bias") for name in weights.names)
    ways, width = 1 + any(match[2] for match in matches), options.get("proj_size", hidden_size)
    parameters: dict[str, Array] = {}
    for level, way in itertools.product(range(levels), DIRECTIONS[:ways]):
        ours = f"_l{level}{way}"
        theirs = ours if depths else ""
        shapes = {
            "weight_ih": (rows, ways * width if level else input_size),
            "weight_hh": (rows, width),
            **({"weight_hr": (width, hidden_size)} if "proj_size" in options else {}),
        }
        own = {name: weights.take(name + theirs, shape) for name, shape in shapes.items()}
        if bias:
            from_input, from_state = (weights.take(f"bias_{n}h{theirs}", (rows,)) for n in "ih")
            own |= one_bias(from_input, from_state, kind is GRU)
        parameters |= {name + ours: array for name, array in own.items()}
    weights.require_all_taken(kind.__name__)
    options |= {"bias": bias, "bidirectional": ways == 2, "dtype": weights.dtype(dtype)}
    return kind(input_size, hidden_size, levels, parameters=parameters, **options)


def dense_layer(weights: Weights, dtype: DTypeLike | None, backend: str) -> Dense:
    output_size, input_size = weights.matrix_shape("weight")
    bias = "bias" in weights.names
    parameters = {"weight": weights.take("weight", (output_size, input_size))}
    if bias:
        parameters["bias"] = weights.take("bias", (output_size,))
    weights.require_all_taken("Linear")
    return Dense(
        input_size,
        output_size,
        bias=bias,
        dtype=weights.dtype(dtype),
        backend=backend,
        parameters=parameters,
    )


def embedding_layer(weights: Weights, dtype: DTypeLike | None) -> Embedding:
    table = weights.take("weight", weights.matrix_shape("weight"))
    weights.require_all_taken("Embedding")
    return Embedding(*table.shape, dtype=weights.dtype(dtype), parameters={"weight": table})
