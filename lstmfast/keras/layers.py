"""Keras's layers as ours, one after another."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from ..checks import Array, check_choice, check_shape
from ..conversion import Unsupported, chained, dtype_for, recurrent_layer, reproducing
from ..layers import (
    Activation,
    Dense,
    Dropout,
    Embedding,
    Flip,
    Layer,
    Masking,
    MaxPool,
    MeanPool,
    Merge,
    Softmax,
)
from .cells import cell_of, cell_weights, layer_activation, read_activation
from .graph import MODELS, RECURRENT, Part, chain_of, outputs_of
from .sources import Source, Step

MERGES = {"concat": None, None: None, "sum": "sum", "ave": "mean", "mul": "product"}
POOLS = {"GlobalAveragePooling1D": MeanPool, "GlobalMaxPooling1D": MaxPool}
TRAINING_ONLY = ("GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization")
HIDDEN_MASK = "gets no mask from Keras 3, as it is called with initial_state= and without mask="


class KerasImporter:
    """Converts a model under one set of `from_keras` arguments."""

    def __init__(
        self, source: Source, keep_mask: bool | None, dtype: DTypeLike | None, backend: str
    ) -> None:
        self.source, self.dtype, self.backend = source, dtype, backend
        self.keep_mask = source.keeps_mask() if keep_mask is None else keep_mask
        self.layers: list[Layer] = []
        # Settings that change training or later calls, but not the outputs of one call.
        self.caveats: list[str] = []
        self.used: set[tuple[str | None, ...]] = set()
        self.recorded_mask_values: list[Any] = []
        self.masking: Masking | None = None
        # What each layer that sees the mask gives at masked steps; None if it gives no steps.
        self.fills: list[str | None] = []
        self.mask_has_passed = self.mask_has_ended = False
        # A recurrent layer that Keras did not give the mask of its input to.
        self.unmasked: Part | None = None
        # A Bidirectional with merge_mode=None, whose two outputs ours has side by side.
        self.unmerged: Part | None = None

    def convert(self, part: Part) -> Layer:
        self.is_model = part.kind in MODELS
        self._add(part)
        with reproducing(str(part)):
            self._settle_mask()
            if not self.layers:
                raise Unsupported("it has no layers that compute anything")
            return chained(self.layers)

    def _add(self, part: Part) -> None:
        kind, config = part.kind, part.config
        with reproducing(str(part)):
            if "." in kind:
                raise Unsupported("it is not one of Keras's own classes")
            if self.unmerged:
                raise Unsupported(f"it follows {self.unmerged}, which has merge_mode=None")
            if part.has_mask and not self._sees_mask():
                raise Unsupported("its mask= must be the mask that its input carries")
            if kind in MODELS:
                self._model(part)
                return
            if kind == "TimeDistributed":
                first = len(self.layers)
                self._add(Part.of(config["layer"], (*part.trail, Step(None, "layer"))))
                if any(x.uses_time or isinstance(x, Masking) for x in self.layers[first:]):
                    raise Unsupported("the layer in it must treat each step alone")
                self.mask_has_passed = True
            elif kind in RECURRENT:
                self._recurrent(part)
                self.mask_has_passed = True
            elif kind != "InputLayer":
                self._plain(part)

    def _model(self, part: Part) -> None:
        for child in chain_of(part, self.recorded_mask_values):
            self._add(child)
        if self.unmerged and part.kind != "Sequential":
            first, *others = outputs_of(part)
            if (first[0], 1) not in others[:1]:
                raise Unsupported(
                    f"its first outputs must be both of {self.unmerged}, which has merge_mode=None"
                )

    def _weights(self, part: Part, count: int) -> list[Array]:
        place = tuple(step.name for step in part.trail)
        if count and place in self.used:
            raise Unsupported("it is used more than once")
        self.used.add(place)
        arrays = self.source.weights(part.trail)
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
        if arrays and (arrays[0].ndim != 2 or not arrays[0].size):
            raise Unsupported(f"its first weight must be a matrix, got shape {arrays[0].shape}")
        return arrays

    def _plain(self, part: Part) -> None:
        kind, config, add = part.kind, part.config, self.layers.append
        if kind == "Dense":
            kernel, *bias = self._weights(part, 1 + config.get("use_bias", True))
            parameters = dict(zip(("weight", "bias"), (kernel.T, *bias), strict=False))
            options: dict[str, Any] = {"dtype": dtype_for(kernel, self.dtype), "bias": bool(bias)}
            add(Dense(*kernel.shape, backend=self.backend, parameters=parameters, **options))
            self._activation(config.get("activation"))
        elif kind == "Embedding":
            (table,) = self._weights(part, 1)
            if config.get("mask_zero"):
                self._start_mask(Masking(tokens=True))
            dtype = dtype_for(table, self.dtype)
            add(Embedding(*table.shape, dtype=dtype, parameters={"weight": table}))
        elif kind == "Masking":
            self._start_mask(Masking(config["mask_value"]))
        elif kind == "Activation":
            self._activation(config["activation"])
        elif kind in ("ReLU", "LeakyReLU"):
            add(Activation(layer_activation(part, self.source.release)))
        elif kind == "Softmax":
            if config["axis"] not in (-1, [-1]) or self._sees_mask():
                raise Unsupported("it must work on the last axis, and not get a mask")
            add(Softmax())
        elif kind in ("Dropout", "SpatialDropout1D"):
            shape = list(config.get("noise_shape") or [])
            add(Dropout(config["rate"], variational=kind != "Dropout" or shape[1:-1] == [1]))
        elif kind in POOLS:
            if config.get("keepdims") or config.get("data_format") == "channels_first":
                raise Unsupported("it must have keepdims=False and data_format='channels_last'")
            if POOLS[kind] is MeanPool and self._sees_mask():
                self.fills.append(None)
            add(POOLS[kind](batch_first=True))
        elif kind in TRAINING_ONLY:
            self.caveats.append(f"{part} acts in training only, and is left out")
        elif kind != "Identity" and not (kind == "Flatten" and self._is_pooled()):
            raise Unsupported("no layer of ours computes it")
        if kind not in ("Dense", "Embedding"):
            self._weights(part, 0)

    def _activation(self, spec: Any) -> None:
        if spec in ("softmax", "log_softmax"):
            self.layers.append(Softmax(log=spec == "log_softmax"))
        elif (found := read_activation(spec, self.source.release)) != "linear":
            self.layers.append(Activation(found))

    def _recurrent(self, part: Part) -> None:
        release, both = self.source.release, part.kind == "Bidirectional"
        inner = Part.of(part.config["layer"], ()) if both else part
        kind, options, config = cell_of(inner, release)
        backwards, merge = bool(config.get("go_backwards")), None
        if both:
            merge = MERGES[check_choice("merge_mode", part.config["merge_mode"], list(MERGES))]
            if backwards:
                raise Unsupported("its forward layer must not have go_backwards=True")
            if part.config.get("backward_layer"):
                other = cell_of(Part.of(part.config["backward_layer"], ()), release)
                _require_alike((kind, options, config), other)
            if part.config["merge_mode"] is None:
                self.unmerged = part

        each = 2 + config.get("use_bias", True)
        arrays = self._weights(part, each * (1 + both))
        directions = [
            cell_weights(kind, arrays[k : k + each], config["units"], options)
            for k in range(0, len(arrays), each)
        ]
        options |= {"dtype": dtype_for(arrays[0], self.dtype), "backend": self.backend}
        layer = recurrent_layer(kind, directions, reverse=backwards, **options)
        if self._sees_mask():
            if part.has_state and not part.has_mask and self.source.state_hides_mask:
                self._ignore_mask(part)
            else:
                self.fills.append(self._fill(config, both))
        if config.get("stateful"):
            self.caveats.append(
                f"{part} is stateful: pass each call's state to the next, or stream"
            )
        if config.get("dropout") and self.is_model:
            self.layers.append(Dropout(config["dropout"], variational=True))
        elif config.get("dropout"):
            self.caveats.append(f"{part} drops inputs in training: put a Dropout layer before it")
        self.layers.append(layer)
        if backwards and not layer.pools:
            # Keras gives the outputs in the order in which it computed them.
            self.layers.append(Flip())
        if merge:
            self.layers.append(Merge(layer.hidden_size, merge))

    def _is_pooled(self) -> bool:
        return any(layer.pools for layer in self.layers)

    def _start_mask(self, masking: Masking) -> None:
        if self.masking is not None and self.masking.takes_tokens:
            self.layers.remove(self.masking)
        self.layers.append(masking)
        self.masking, self.mask_has_passed = masking, False

    def _sees_mask(self) -> bool:
        if self.masking is None or self._is_pooled():
            return False
        if self.mask_has_passed and self.keep_mask is None:
            raise Unsupported(
                f"whether Keras {self.source.version} passes a mask on from a recurrent layer is "
                "unknown. Pass keep_mask=keras.layers.LSTM(1).supports_masking of that version"
            )
        self.mask_has_ended |= self.mask_has_passed and not self.keep_mask
        if self.unmasked and not self.mask_has_ended:
            raise Unsupported(f"it gets the mask, but {self.unmasked} before it {HIDDEN_MASK}")
        return not self.mask_has_ended

    def _ignore_mask(self, part: Part) -> None:
        if self.fills:
            raise Unsupported(f"a layer before it gets the mask, but it {HIDDEN_MASK}")
        self.unmasked = part

    def _fill(self, config: dict[str, Any], both: bool) -> str | None:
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

    def _settle_mask(self) -> None:
        config = self.masking.config() if self.masking else {}
        if any(value != config.get("value") for value in self.recorded_mask_values):
            raise Unsupported("a mask must come from Masking or mask_zero")
        if self.masking is None:
            return
        fills = [fill for fill in self.fills if fill]
        # Keras does not reverse the mask with the steps, so later layers read masked ones.
        if len(set(fills)) > 1 and any(isinstance(layer, Flip) for layer in self.layers):
            raise Unsupported("with go_backwards, all layers must fill masked steps alike")
        if self.unmasked:
            self.caveats.append(f"{self.unmasked} reads masked steps, here too: it {HIDDEN_MASK}")
        elif self.mask_has_ended:
            self.caveats.append(
                f"Keras {self.source.version} ends a mask at the first recurrent or "
                "TimeDistributed layer, and so does the import. keep_mask=True passes it on"
            )
        index = self.layers.index(self.masking)
        if (self.mask_has_ended or self.unmasked) and not self.fills:
            if config["value"]:
                raise Unsupported("its mask must reach a recurrent layer, or have the value 0")
            del self.layers[index]
        else:
            config |= {"fill": ["previous", *fills][-1], "first_only": self.mask_has_ended}
            config["everywhere"] = False
            self.layers[index] = Masking(**config)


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
