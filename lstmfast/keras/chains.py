"""A Keras model whose layers form a chain, as ordinary layers one after another."""

from __future__ import annotations

from typing import Any

from ..conversion import Unsupported, chained, reproducing
from ..layers import Dropout, Flip, Layer, Masking, Merge
from ..symbols.inputs import Input
from ..symbols.symbol import Symbol
from .graph import ENDS_MASK, MODELS, RECURRENT, Part, chain_of, outputs_of
from .layers import STEPWISE, Converter

HIDDEN_MASK = "gets no mask from Keras 3, as it is called with initial_state= and without mask="


class ChainImporter:
    """`shape` is that of the input without the batch, if the source records it."""

    def __init__(self, converter: Converter, shape: list[int | None] | None = None) -> None:
        self.converter, self.source, self.shape = converter, converter.source, shape
        self.keep_mask, self.caveats = converter.keep_mask, converter.caveats
        self.layers: list[Layer] = []
        # The places of the layers so far.
        self.used: set[Any] = set()
        self.recorded_mask_values: list[Any] = []
        self.masking: Masking | None = None
        # What each layer that sees the mask gives at masked steps; None if it gives no steps.
        self.fills: list[str | None] = []
        self.mask_has_passed = self.mask_has_ended = self.mask_is_lost = False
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
            model = chained(self.layers)
            if model.uses_time and self.shape and len(self.shape) + model.takes_tokens != 2:
                raise Unsupported("its input must be a sequence of vectors or of tokens")
            return model

    def _add(self, part: Part, is_each_step: bool = False) -> None:
        kind = part.kind
        with reproducing(str(part)):
            if self.unmerged:
                raise Unsupported(f"it follows {self.unmerged}, which has merge_mode=None")
            if part.has_mask and not self._sees_mask():
                raise Unsupported("its mask= must be the mask that its input carries")
            if is_each_step and kind not in (*STEPWISE, *MODELS, "InputLayer"):
                raise Unsupported("within a TimeDistributed, it must treat each step alone")
            if kind in MODELS:
                self._model(part, is_each_step)
            elif kind == "TimeDistributed":
                self._add(part.wrapped(), is_each_step=True)
                self.mask_has_passed = True
            elif kind in RECURRENT:
                self._recurrent(part)
                self.mask_has_passed = True
            elif kind == "Masking":
                self._start_mask(Masking(part.config["mask_value"]))
            elif kind != "InputLayer":
                self._plain(part, is_each_step)

    def _model(self, part: Part, is_each_step: bool) -> None:
        for child in chain_of(part, self.recorded_mask_values):
            self._add(child, is_each_step)
        if self.unmerged and part.kind != "Sequential":
            first, *others = outputs_of(part)
            if (first[0], 1) not in others[:1]:
                raise Unsupported(
                    f"its first outputs must be both of {self.unmerged}, which has merge_mode=None"
                )

    def _use(self, part: Part, layers: list[Layer]) -> list[Layer]:
        place = self.converter.original(part).trail
        if place in self.used and any(layer.parameters() for layer in layers):
            raise Unsupported("it is used more than once")
        self.used.add(place)
        return layers

    def _shape_here(self) -> tuple[int | None, ...]:
        if not self.shape:
            raise Unsupported("the shape of its input must be known, from a model's Input")
        is_tokens = bool(self.layers) and self.layers[0].takes_tokens
        x: Symbol = Input(self.shape, dtype=int if is_tokens else None)
        for layer in self.layers:
            x = layer(x)
        return x.shape

    def _plain(self, part: Part, is_each_step: bool) -> None:
        def shape() -> tuple[int | None, ...]:
            return self._shape_here()[is_each_step:]

        if part.kind == "Embedding" and part.config.get("mask_zero"):
            self._start_mask(Masking(tokens=True))
        if part.kind == "Softmax" and self._sees_mask():
            raise Unsupported("it must not get a mask")
        if part.kind == "GlobalAveragePooling1D" and self._sees_mask():
            self.fills.append(None)
        if part.kind == "Flatten" and self.layers and chained(self.layers).pools:
            return
        self.layers += self._use(part, self.converter.plain(part, shape))
        self.mask_is_lost |= part.kind.startswith(ENDS_MASK)

    def _recurrent(self, part: Part) -> None:
        stack = self.converter.recurrent(part)
        if stack.is_unmerged:
            self.unmerged = part
        if self._sees_mask():
            if stack.layers[1:] and not self.keep_mask:
                raise Unsupported("all its cells get the mask, which then ends")
            if part.has_state and not part.has_mask and self.source.state_hides_mask:
                self._ignore_mask(part)
            else:
                self.fills.append(fill := self.converter.fill(part))
                if part.has_state and fill != "zeros" and self.converter.starts_with_zeros(part):
                    raise Unsupported("it gives zeros until its first live step")
        for layer, rate in zip(self._use(part, [*stack.layers]), stack.dropouts, strict=True):
            if rate and self.is_model:
                self.layers.append(Dropout(rate, variational=True))
            elif rate:
                self.caveats.append(
                    f"{part} drops inputs in training: put a Dropout layer before it"
                )
            self.layers.append(layer)
        if stack.is_flipped:
            self.layers.append(Flip())
        if stack.merge:
            self.layers.append(Merge(stack.layers[0].hidden_size, stack.merge))

    def _start_mask(self, masking: Masking) -> None:
        if self.masking is not None and self.masking.takes_tokens:
            self.layers.remove(self.masking)
        self.layers.append(masking)
        self.masking, self.mask_has_passed, self.mask_is_lost = masking, False, False

    def _sees_mask(self) -> bool:
        if self.masking is None or self.mask_is_lost or any(x.pools for x in self.layers):
            return False
        if self.mask_has_passed and self.keep_mask is None:
            raise self.converter.unknown_reach()
        self.mask_has_ended |= self.mask_has_passed and not self.keep_mask
        if self.unmasked and not self.mask_has_ended:
            raise Unsupported(f"it gets the mask, but {self.unmasked} before it {HIDDEN_MASK}")
        return not self.mask_has_ended

    def _ignore_mask(self, part: Part) -> None:
        if self.fills:
            raise Unsupported(f"a layer before it gets the mask, but it {HIDDEN_MASK}")
        self.unmasked = part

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
            self.converter.note_end_of_mask()
        index = self.layers.index(self.masking)
        if (self.mask_has_ended or self.unmasked) and not self.fills:
            if config["value"]:
                raise Unsupported("its mask must reach a recurrent layer, or have the value 0")
            del self.layers[index]
        else:
            config |= {"fill": ["previous", *fills][-1], "first_only": self.mask_has_ended}
            config["everywhere"] = False
            self.layers[index] = Masking(**config)
