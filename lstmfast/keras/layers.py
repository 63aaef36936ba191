"""Each Keras layer that ordinary layers of ours compute, as those."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from .. import layers as ours
from ..checks import Array, check_choice, check_shape
from ..conversion import Unsupported, dtype_for
from ..layers import Layer
from ..layers.stacks import Recurrent
from .cells import LAYER_ACTIVATIONS, cell_of, cell_weights, layer_activation, read_activation
from .graph import Part
from .sources import Source
from .written_cells import cell_layer

# Gives the whole shape of a layer's input. Only the layers that need it ask, as it may be unknown.
ShapeOf: TypeAlias = Callable[[], tuple[int | None, ...]]

MERGES = {"concat": None, None: None, "sum": "sum", "ave": "mean", "mul": "product"}
POOLS = {"GlobalAveragePooling1D": ours.MeanPool, "GlobalMaxPooling1D": ours.MaxPool}
WINDOW_POOLS = {"AveragePooling1D": ours.AveragePool1D, "MaxPooling1D": ours.MaxPool1D}
CONVOLUTIONS = ("Conv1D", "DepthwiseConv1D", "SeparableConv1D")
NORMS = ("BatchNormalization", "LayerNormalization")
TRAINING_ONLY = ("GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization")
STEPWISE = (
    *("Dense", "Embedding", "Activation", "ReLU", "LeakyReLU", "ELU", "Softmax"),
    *("Dropout", "Identity", *NORMS, *TRAINING_ONLY),
)
ALONG_TIME = (
    *(*POOLS, *WINDOW_POOLS, *CONVOLUTIONS),
    *("UpSampling1D", "ZeroPadding1D", "Cropping1D", "SpatialDropout1D"),
)
# Only so many layers of one name are searched for the one that is shared.
MAX_NAMESAKES = 64


class Stack(NamedTuple):
    """A recurrent layer's cells, each with the rate at which Keras drops its inputs."""

    layers: list[Recurrent]
    dropouts: list[float]
    # Keras gives a backward layer's outputs in the order in which it computed them.
    is_flipped: bool
    merge: str | None
    is_unmerged: bool
    gives_state: bool


class Converter:
    """Converts the layers of a `model` under one set of `from_keras` arguments."""

    def __init__(
        self,
        source: Source,
        model: Part,
        keep_mask: bool | None,
        dtype: DTypeLike | None,
        backend: str,
    ) -> None:
        self.source, self.dtype, self.backend = source, dtype, backend
        self.keep_mask = source.keeps_mask() if keep_mask is None else keep_mask
        # Settings that change training or later calls, but not the outputs of one call.
        self.caveats: list[str] = []
        self._namesakes: dict[tuple[str, str], list[Part]] = {}
        for part in model.descendants():
            self._namesakes.setdefault((part.kind, part.name), []).append(part)

    def original(self, part: Part) -> Part:
        """A layer that several nested models share is listed in each, and stored for the first."""
        namesakes = self._namesakes.get((part.kind, part.name), [])
        shared = (
            one for one in namesakes[:MAX_NAMESAKES] if self.source.is_same(one.trail, part.trail)
        )
        return next(shared, part) if namesakes[1:] else part

    def weights(self, part: Part, count: int, axes: int | None = None) -> list[Array]:
        """Its arrays, of which the first must have so many axes."""
        arrays = self.source.weights(self.original(part).trail)
        if part.config.get("quantization_config") or "_from_" in str(part.config.get("dtype")):
            raise Unsupported("it must not be quantized")
        # Only .keras files hold a LoRA layer's weights merged.
        if (rank := part.config.get("lora_rank")) and len(arrays) == count + 2:
            scale = (part.config.get("lora_alpha") or rank) / rank
            update = check_shape("its LoRA update", arrays[-2] @ arrays[-1], arrays[0].shape)
            arrays = [arrays[0] + scale * update, *arrays[1:-2]]
        if len(arrays) != count:
            hint = "" if arrays else ": a layer has weights only once it is built"
            raise Unsupported(f"it must have {count} weight arrays, got {len(arrays)}{hint}")
        if axes and (arrays[0].ndim != axes or not arrays[0].size):
            kind = "be a matrix" if axes == 2 else f"have {axes} axes"
            raise Unsupported(f"its first weight must {kind}, got shape {arrays[0].shape}")
        return arrays

    def plain(self, part: Part, shape: ShapeOf) -> list[Layer]:
        """Any but a recurrent layer, with its activation."""
        has_activation = part.kind in ("Dense", *CONVOLUTIONS)
        return self.linear(part, shape) + self.activation(
            part.config.get("activation") if has_activation else None
        )

    def linear(self, part: Part, shape: ShapeOf) -> list[Layer]:
        """As `plain`, without the `activation` of a dense layer or a convolution."""
        kind, config = part.kind, part.config
        if "." in kind:
            raise Unsupported("it is not one of Keras's own classes")
        if kind in ALONG_TIME and config.get("data_format") == "channels_first":
            raise Unsupported("it must have data_format='channels_last'")
        if kind == "Dense":
            kernel, *bias = self.weights(part, 1 + config.get("use_bias", True), 2)
            return [ours.Dense(*kernel.shape, **self._options(kernel.T, bias))]
        if kind == "Embedding":
            (table,) = self.weights(part, 1, 2)
            dtype = dtype_for(table, self.dtype)
            return [ours.Embedding(*table.shape, dtype=dtype, parameters={"weight": table})]
        if kind in CONVOLUTIONS:
            return self._convolutions(part)
        if kind in NORMS:
            return [self._norm(part, shape)]
        layers = self._weightless(part, shape)
        self.weights(part, 0)
        return layers

    def activation(self, spec: Any) -> list[Layer]:
        if spec in ("softmax", "log_softmax"):
            return [ours.Softmax(log=spec == "log_softmax")]
        found = read_activation(spec, self.source.release, LAYER_ACTIVATIONS)
        return [] if found == "linear" else [ours.Activation(found)]

    def convolution(self, kernel: Array, bias: list[Array], **window: Any) -> Layer:
        """`kernel` is Keras's: (taps, inputs of a group, outputs)."""
        taps, inputs, outputs = kernel.shape
        inputs *= window.get("groups", 1)
        return ours.Conv1D(inputs, outputs, taps, **window, **self._options(kernel.T, bias))

    def filters(self, part: Part) -> tuple[list[Array], list[Array]]:
        """A convolution's kernels, and a list that has its bias if there is one."""
        count = 1 + (part.kind == "SeparableConv1D")
        arrays = self.weights(part, count + part.config.get("use_bias", True), 3)
        return arrays[:count], arrays[count:]

    def recurrent(self, part: Part) -> Stack:
        release, both = self.source.release, part.kind == "Bidirectional"
        inner = Part.of(part.config["layer"], ()) if both else part
        backwards, merge = bool(inner.config.get("go_backwards")), None
        if both:
            merge = MERGES[check_choice("merge_mode", part.config["merge_mode"], list(MERGES))]
            if backwards:
                raise Unsupported("its forward layer must not have go_backwards=True")
            if part.config.get("backward_layer"):
                other = cell_of(Part.of(part.config["backward_layer"], ()), release)
                _require_alike(cell_of(inner, release), other)
        layers, dropouts = [], []
        for level, stored in [(inner, part)] if both else [(one, one) for one in part.levels()]:
            kind, options, config = cell_of(level, release)
            each = 2 + config.get("use_bias", True)
            arrays = self.weights(stored, each * (1 + both), 2)
            directions = [
                cell_weights(kind, arrays[k : k + each], config["units"], options)
                for k in range(0, len(arrays), each)
            ]
            options |= {"dtype": dtype_for(arrays[0], self.dtype), "backend": self.backend}
            layers.append(cell_layer(kind, directions, reverse=backwards, **options))
            dropouts.append(config.get("dropout") or 0.0)
        if inner.config.get("stateful"):
            self.caveats.append(
                f"{part} is stateful: pass each call's state to the next, or stream"
            )
        is_unmerged = both and part.config["merge_mode"] is None
        is_flipped, gives_state = (
            backwards and not layers[-1].pools,
            inner.config.get("return_state"),
        )
        return Stack(layers, dropouts, is_flipped, merge, is_unmerged, bool(gives_state))

    def fill(self, part: Part) -> str | None:
        """What a recurrent layer gives at a masked step, or None if it gives no steps."""
        both = part.kind == "Bidirectional"
        config = part.config["layer"]["config"] if both else part.config
        zeros = config.get("zero_output_for_mask")
        if both:
            # The Keras that ran on several backends before TensorFlow took it over had no zeros.
            in_tensorflow = "tf" in (self.source.version or "") or self.source.release >= (2, 4)
            zeros = in_tensorflow and config["return_sequences"]
        if zeros and (config.get("unroll") or not config["return_sequences"]):
            raise Unsupported(
                "its zeros at masked steps (zero_output_for_mask, Bidirectional) need "
                "return_sequences=True and unroll=False"
            )
        return ("zeros" if zeros else "previous") if config["return_sequences"] else None

    def starts_with_zeros(self, part: Part) -> bool:
        """Whether the output before the first live step is zeros, and not the initial h."""
        config = part.config["layer"]["config"] if part.kind == "Bidirectional" else part.config
        repeats = self.source.release >= (3,) and self.source.backend in (None, "jax", "numpy")
        return not repeats or bool(config.get("unroll"))

    def unknown_reach(self) -> Unsupported:
        return Unsupported(
            f"whether Keras {self.source.version} passes a mask on from a recurrent layer is "
            "unknown. Pass keep_mask=keras.layers.LSTM(1).supports_masking of that version"
        )

    def note_end_of_mask(self) -> None:
        self.caveats.append(
            f"Keras {self.source.version} ends a mask at the first recurrent or "
            "TimeDistributed layer, and so does the import. keep_mask=True passes it on"
        )

    def _options(self, weight: Array, bias: list[Array]) -> dict[str, Any]:
        parameters = dict(zip(("weight", "bias"), (weight, *bias), strict=False))
        dtype = dtype_for(weight, self.dtype)
        return {
            "bias": bool(bias),
            "dtype": dtype,
            "backend": self.backend,
            "parameters": parameters,
        }

    def _convolutions(self, part: Part) -> list[Layer]:
        (kernel, *pointwise), bias = self.filters(part)
        window = window_of(part.config)
        if part.kind == "Conv1D":
            return [self.convolution(kernel, bias, groups=part.config.get("groups", 1), **window)]
        each = kernel.reshape(len(kernel), 1, -1)
        first = self.convolution(each, [] if pointwise else bias, groups=kernel.shape[1], **window)
        return [first, *[self.convolution(own, bias) for own in pointwise]]

    def _norm(self, part: Part, shape: ShapeOf) -> Layer:
        config = part.config
        if (
            not is_last_axis(config["axis"], shape)
            or config.get("rms_scaling")
            or config.get("renorm")
        ):
            raise Unsupported("it must work on the last axis, without rms_scaling or renorm")
        roles = ["weight"] * config["scale"] + ["bias"] * config["center"]
        options = {"eps": config["epsilon"], "scale": config["scale"], "bias": config["center"]}
        kind: Any = ours.LayerNorm
        if part.kind == "BatchNormalization":
            kind, roles = ours.BatchNorm, [*roles, "running_mean", "running_var"]
            options |= {"momentum": 1 - config["momentum"], "unbiased": False}
            options["frozen"] = not config.get("trainable", True)
        arrays = self.weights(part, len(roles), 1 if roles else None)
        size = len(arrays[0]) if arrays else shape()[-1]
        dtype = dtype_for(arrays[0], self.dtype) if arrays else self.dtype or "float32"
        layer: Layer = kind(
            size, **options, dtype=dtype, parameters=dict(zip(roles, arrays, strict=True))
        )
        return layer

    def _weightless(self, part: Part, shape: ShapeOf) -> list[Layer]:
        kind, config = part.kind, part.config
        match kind:
            case "Activation":
                return self.activation(config["activation"])
            case "ReLU" | "LeakyReLU" | "ELU":
                return [ours.Activation(layer_activation(part, self.source.release))]
            case "Softmax" if is_last_axis(config["axis"], shape):
                return [ours.Softmax()]
            case "Softmax":
                raise Unsupported("it must work on the last axis")
            case "Dropout" | "SpatialDropout1D":
                noise = list(config.get("noise_shape") or [])
                return [
                    ours.Dropout(
                        config["rate"], variational=kind != "Dropout" or noise[1:-1] == [1]
                    )
                ]
            case "UpSampling1D":
                return [ours.Upsample1D(config["size"])]
            case "ZeroPadding1D":
                return [ours.Pad1D(*config["padding"])]
            case "Cropping1D":
                return [ours.Crop1D(*config["cropping"])]
            case "RepeatVector":
                return [ours.Repeat(config["n"])]
            case "Flatten" | "Reshape":
                return _reshaping(part, shape()[1:])
            case "Identity":
                return []
        if kind in POOLS:
            if config.get("keepdims"):
                raise Unsupported("it must have keepdims=False")
            return [POOLS[kind](batch_first=True)]
        if kind in WINDOW_POOLS:
            window = window_of(config)
            size = single(config["pool_size"])
            return [WINDOW_POOLS[kind](size, stride=window["stride"], padding=window["padding"])]
        if kind not in TRAINING_ONLY:
            raise Unsupported("no layer of ours computes it")
        self.caveats.append(f"{part} acts in training only, and is left out")
        return []


def single(sizes: Any) -> Any:
    """Keras lists a size for each axis, even where there is one."""
    (size,) = sizes if isinstance(sizes, list | tuple) else [sizes]
    return size


def window_of(config: dict[str, Any]) -> dict[str, Any]:
    dilation = single(config.get("dilation_rate", 1))
    return {"stride": single(config["strides"]), "dilation": dilation, "padding": config["padding"]}


def is_last_axis(axis: Any, shape: ShapeOf) -> bool:
    axes = axis if isinstance(axis, list | tuple) else [axis]
    return len(axes) == 1 and (axes[0] == -1 or axes[0] == len(shape()) - 1)


def target_shape(part: Part, given: tuple[int | None, ...]) -> list[int]:
    """That of a Flatten or a Reshape, without the batch. It has a -1 only if `given` has None."""
    if part.config.get("data_format") == "channels_first" and len(given) > 1:
        raise Unsupported("it must have data_format='channels_last'")
    target = list(part.config["target_shape"]) if part.kind == "Reshape" else [-1]
    if None not in given and -1 in target:
        target[target.index(-1)] = math.prod(filter(None, given)) // max(-math.prod(target), 1)
    return target


def _reshaping(part: Part, given: tuple[int | None, ...]) -> list[Layer]:
    if (target := target_shape(part, given)) == list(given):
        return []
    if len(target) > 2 or len(given) > 2 or -1 in target[len(target) - 1 :]:
        raise Unsupported("it must give a vector or a sequence of vectors, of a known size")
    return [ours.Reshape(target, input_size=given[-1])]


def _require_alike(*directions: tuple[str, dict[str, Any], dict[str, Any]]) -> None:
    forward, backward = (
        {"cell": kind, **options}
        | {key: config.get(key) for key in ("units", "use_bias", "unroll")}
        for kind, options, config in directions
    )
    if differing := [key for key in forward if forward[key] != backward.get(key)]:
        raise Unsupported(
            f"its backward_layer must be like its forward layer, but differs in {differing[0]}"
        )
