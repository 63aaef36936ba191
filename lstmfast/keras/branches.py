"""Any Keras model as a branching `Graph`: its calls are made again, on symbols."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..checks import MALFORMED
from ..conversion import Unsupported, listing, reproducing
from ..layers import Graph
from ..symbols.inputs import Input
from ..symbols.symbol import Symbol
from .chains import HIDDEN_MASK
from .compositions import Tensor
from .graph import MODELS, RECURRENT, Part
from .layers import Converter
from .nodes import Reference, Wiring, flattened, references, replaced
from .operations import FUNCTIONS, operate, operation_of
from .rules import JOINING, Rules
from .time_axes import timed

# Models that call each other twice could ask for more calls than any real one has.
MAX_CALLS = 20_000
ATTENDED = ("query", "value", "key")


class Unknown:
    """Stands for the outputs of a call that has failed, so that later ones are still checked."""

    def __getitem__(self, index: int) -> Unknown:
        return self


class BranchImporter:
    def __init__(self, converter: Converter) -> None:
        self.converter, self.rules = converter, Rules(converter)
        self.faults: dict[str, None] = {}
        self.calls = 0

    def convert(self, model: Part) -> Graph:
        with reproducing(str(model)):
            inputs, given, names = self._inputs(model)
            ys = self._call(model, [given], {}, False)
            if self.faults:
                raise Unsupported(f"cannot reproduce {listing([*self.faults], 50, '; nor ')}")
            return Graph(inputs, {name: y.symbol for name, y in zip(names, ys, strict=True)})

    def _inputs(self, model: Part) -> tuple[dict[str, Symbol], Any, list[str]]:
        """The inputs by name, the same as the model takes them, and the names of its outputs."""
        tokens = _token_inputs(model)
        if model.kind == "Sequential":
            x = self._input(model.input_shape() or [], 0 in tokens)
            return {"x": x}, Tensor(x), ["y"]
        wiring = Wiring(model)
        symbols = {
            own: self._input(wiring.parts[own.layer].input_shape() or [], index in tokens)
            for index, own in enumerate(references(wiring.inputs))
        }
        inputs = dict(zip(_names(wiring.inputs), symbols.values(), strict=True))
        return inputs, [*map(Tensor, symbols.values())], _names(wiring.outputs)

    def _input(self, shape: list[int | None], is_tokens: bool) -> Symbol:
        return Input(shape, dtype=int if is_tokens else self.converter.dtype)

    def _call(
        self, part: Part, arguments: list[Any], keywords: dict[str, Any], is_each_step: bool
    ) -> Any:
        """The list of its outputs, or else `Unknown`, with any fault of its own noted."""
        self.calls += 1
        if self.calls > MAX_CALLS:
            raise Unsupported(f"it must have at most {MAX_CALLS} calls of layers")
        if part.kind in MODELS:
            return self._model(part, _with_masks(arguments[0], keywords.get("mask")), is_each_step)
        if part.kind == "TimeDistributed" and not is_each_step:
            return self._each_step(part, arguments[0])
        try:
            if part.kind == "Lambda" and not is_each_step:
                return self._function(part, arguments[0] if arguments else keywords["inputs"])
            operation = operation_of(part)
            if operation is None:
                self.rules.check(part)
            elif operation not in FUNCTIONS:
                raise Unsupported("no operation of ours computes it")
            if keywords.get("training") and part.kind.endswith(
                ("Dropout", "Dropout1D", "Noise", *RECURRENT, "BatchNormalization")
            ):
                raise Unsupported("it is called with training=True")
            if any(flattened([arguments, keywords], Unknown)):
                return Unknown()
            if operation is None:
                return self._layer(part, arguments, keywords, is_each_step)
            if is_each_step:
                raise Unsupported("it is not supported within a TimeDistributed")
            ys = operate(part, *replaced([arguments, keywords], lambda x: x.symbol, Tensor))
            return [*map(Tensor, flattened(ys, Symbol))]
        except MALFORMED as error:
            self.faults[f"{part}: {error!s:.400}"] = None
            return Unknown()

    def _model(self, model: Part, given: Any, is_each_step: bool) -> Any:
        if model.kind == "Sequential":
            ys = [given]
            for part in model.children():
                if part.kind != "InputLayer":
                    own = ys[0] if isinstance(ys, Unknown) or len(ys) == 1 else ys
                    ys = self._call(part, [own], {}, is_each_step)
            return ys
        wiring = Wiring(model)
        inputs = list(references(wiring.inputs))
        xs = (
            [given] * len(inputs)
            if isinstance(given, Unknown)
            else flattened(given, Tensor | Unknown)
        )
        results: dict[tuple[str, int], Any] = {
            own[:2]: [x] for own, x in zip(inputs, xs, strict=True)
        }

        def value(own: Reference) -> Any:
            return results[own[:2]][own.output]

        for key in wiring.in_order():
            part, *read = wiring.nodes[key]
            arguments, keywords = replaced(read, value)
            results[key] = self._call(part, arguments, keywords, is_each_step)
        return [*map(value, references(wiring.outputs))]

    def _function(self, part: Part, given: Any) -> Any:
        """A Lambda, as the operations that its function records. It ends a mask."""
        if part.config.get("mask") is not None:
            raise Unsupported("its mask must not be set")
        record = self.converter.source.recorder(part.trail)
        if any(flattened(given, Unknown)):
            return Unknown()
        model = Part.of(record(replaced(given, lambda x: x.symbol, Tensor)), part.trail)
        if any(own.kind != "InputLayer" and not operation_of(own) for own in model.children()):
            raise Unsupported("its function must call operations only, and no layers")
        ys = self._model(model, given, False)
        return Unknown() if any(flattened(ys, Unknown)) else [Tensor(y.symbol) for y in ys]

    def _each_step(self, part: Part, x: Any) -> Any:
        given = x if isinstance(x, Unknown) else Tensor(timed(x.symbol))
        ys = self._call(part.wrapped(), [given], {}, True)
        if isinstance(ys[0], Unknown):
            return Unknown()
        return [self.rules.passed_on(x, y.symbol) for y in ys]

    def _layer(
        self, part: Part, arguments: list[Any], keywords: dict[str, Any], is_each_step: bool
    ) -> list[Tensor]:
        first: Any = (
            keywords.get("inputs", keywords.get("sequences")) if not arguments else arguments[0]
        )
        if part.kind == "MultiHeadAttention":
            named = dict(zip(ATTENDED, arguments, strict=False)) | keywords
            first = [named[name] for name in ATTENDED if named.get(name) is not None]
            if arguments[len(ATTENDED) :]:
                raise Unsupported("its options must be given by name")
        xs = list(flattened(_with_masks(first, keywords.get("mask")), Tensor))
        if part.kind not in (*JOINING, *RECURRENT):
            (x,) = xs
            return [self.rules.single(part, x, is_each_step)]
        if is_each_step:
            raise Unsupported("it is not supported within a TimeDistributed")
        if part.kind in JOINING:
            if len(xs) != len(first):
                raise Unsupported("it is called with a constant")
            return self.rules.joining(part, xs, keywords)
        # Keras 2 lists the initial state behind the input.
        x, *states = xs
        stated = [arguments[1:2], keywords.get("initial_state")]
        states = states or list(flattened(stated, Tensor))
        if any(True for _ in flattened(stated, np.ndarray)) or keywords.get("constants"):
            raise Unsupported("it is called with a constant, such as an initial state")
        mask = None
        if keywords.get("mask") is not None or not (
            states and self.converter.source.state_hides_mask
        ):
            mask = self.rules.mask_of(x)
        elif x.mask is not None:
            self.converter.caveats.append(f"{part} reads masked steps, here too: it {HIDDEN_MASK}")
        return self.rules.recurrent(part, x, [h.symbol for h in states], mask)


def _with_masks(given: Any, masks: Any) -> Any:
    """A call's `mask=` takes the place of what its first argument carries."""
    if isinstance(masks, list) and isinstance(given, list):
        return [*map(_with_masks, given, [*masks, *[None] * len(given)])]
    mask = masks[0] if isinstance(masks, list) and masks else masks
    if isinstance(given, list) and mask is not None:
        return _with_masks(given, [mask])
    if isinstance(mask, Unknown):
        return mask
    if mask is None or not isinstance(given, Tensor):
        return given
    if not isinstance(mask, Tensor) or mask.symbol.ndim != 2:
        raise Unsupported("its mask= must be a tensor of (batch, time)")
    return Tensor(given.symbol, timed(mask.symbol))


def _token_inputs(model: Part) -> set[int]:
    """Which inputs of a layer an Embedding reads. Keras has token ids as floats too."""
    if model.kind == "TimeDistributed":
        return _token_inputs(model.wrapped())
    if model.kind == "Sequential":
        layers = [part for part in model.children() if part.kind != "InputLayer"]
        return _token_inputs(layers[0]) if layers else set()
    if model.kind not in MODELS:
        return {0} if model.kind == "Embedding" else set()
    wiring = Wiring(model)
    places = {name: _token_inputs(part) for name, part in wiring.parts.items()}
    tokens = {
        x
        for (name, _), node in wiring.nodes.items()
        for place, x in enumerate(references(node.arguments[:1]))
        if place in places[name]
    }
    return {index for index, x in enumerate(references(wiring.inputs)) if x in tokens}


def _names(side: Any) -> list[str]:
    """A dict's keys, or else the layers' names, with a number after one that comes again."""
    is_flat = isinstance(side, dict) and all(isinstance(x, Reference) for x in side.values())
    names: list[str] = []
    for name in sorted(side) if is_flat else [own.layer for own in references(side)]:
        own, count = name, 0
        while own in names:
            own = f"{name}_{(count := count + 1)}"
        names.append(own)
    return names
