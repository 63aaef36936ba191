"""Layers one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

from ..cells.frames import Frame
from ..graph.scopes import Scope
from ..graph.states import Declaration, State
from ..graph.values import Value
from ..symbols.calls import parts_of
from .base import Layer, LossFunction, Place
from .embedding import Embedding
from .graph import Graph
from .reshaping import Repeat
from .tying import NEEDS_EMBEDDING, TiedDense


class Sequential(Layer):
    """Feeds each layer's output to the next. The layers may also come as one list.

    The state is a list with an entry for each layer, None where it has none. Parameters are named
    by the layer's index: "1.weight_ih_l0". The layers share one dtype and one layout.

    >>> from lstmfast import LSTM, Dense, Embedding
    >>> model = Sequential(Embedding(65, 16), LSTM(16, 32), Dense(32, 65))
    >>> model([[1, 2, 3]])[0].shape
    (1, 3, 65)
    """

    def __init__(self, *given: Layer | Sequence[Layer]) -> None:
        super().__init__()
        is_listed = len(given) == 1 and isinstance(given[0], list | tuple)
        layers: tuple[Layer, ...] = tuple(cast(Any, given[0] if is_listed else given))
        if not layers:
            raise ValueError("Sequential needs at least one layer")
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise TypeError(f"layer {index} must be an lstmfast layer, got {layer!r:.80}")
            layer._refuse_if_graph(f"be layer {index} of a Sequential")
            if layer.takes_targets:
                raise TypeError(f"layer {index} must have one input, got a {type(layer).__name__}")
            if isinstance(layer, Graph) and len(layer.inputs) + len(layer.outputs) > 2:
                raise TypeError(f"layer {index} must have one input and one output, got {layer!r}")
        self.layers = layers
        leaves = [
            (f"{index}.{prefix}", leaf)
            for index, layer in enumerate(layers)
            for prefix, leaf in layer._chain()
        ]
        self.takes_tokens = layers[0].takes_tokens
        self.uses_time = any(layer.uses_time for layer in layers)
        # A Graph without weights, like an Activation, runs in any dtype.
        uses = [(p + own, leaf) for p, link in leaves for own, leaf in link._leaves()]
        dtypes = [(prefix, leaf.dtype) for prefix, leaf in uses if not isinstance(leaf, Graph)]
        self.dtype = _shared("dtype", dtypes)
        layouts = [(prefix, leaf._config.get("batch_first")) for prefix, leaf in leaves]
        self.batch_first = _shared("batch_first", layouts) is not False
        self._flat = list(self._connect(leaves))
        self._uses = [(p + own, leaf) for p, link in self._flat for own, leaf in link._leaves()]
        self._tied = _tied_table(leaves)

    def _connect(self, leaves: list[tuple[str, Layer]]) -> Iterator[tuple[str, Layer]]:
        """Check that each layer fits the one before, and give it as it runs in that place."""
        with_weights: set[int] = set()
        gets_tokens = False
        # Until a layer gives the steps a size, they are what the first one that has any takes.
        sized = [leaf for _, leaf in leaves if leaf.output_size]
        place = Place(False, bool(sized and sized[0].input_shape), None)
        for index, (prefix, leaf) in enumerate(leaves):
            name = f"layer {prefix[:-1]} ({type(leaf).__name__})"
            if index and leaf.takes_tokens != gets_tokens:
                if gets_tokens:
                    raise ValueError(f"{name} gets token ids, which only an Embedding takes")
                raise ValueError(f"{name} takes token ids, so it must come first")
            gets_tokens = leaf.gives_tokens
            if leaf.uses_time and self.pools and not leaf._starts_time:
                raise ValueError(f"{name} needs a time axis, which an earlier layer has removed")
            if self.output_size is None:
                self.input_size, self.input_shape = leaf.input_size, leaf.input_shape
            elif leaf.input_shape != self.output_shape and leaf.input_size is not None:
                takes, gets = (
                    _step(leaf.input_shape, leaf.input_size),
                    _step(self.output_shape, self.output_size),
                )
                hint = "" if leaf.input_shape else "; put a Flatten or a SpatialPool before it"
                raise ValueError(f"{name} takes {takes}, but gets {gets}{hint}")
            elif leaf.input_size not in (None, self.output_size):
                raise ValueError(
                    f"{name} takes {leaf.input_size} features, but gets {self.output_size}"
                )
            own = {id(inner) for _, inner in leaf._leaves() if inner._weights.arrays}
            if own & with_weights:
                raise ValueError(f"{name} is already in the model, and only a Graph shares weights")
            with_weights |= own
            try:
                yield prefix, leaf._placed(place)
            except ValueError as error:
                raise ValueError(f"{name} {error}") from None
            if leaf.output_size:
                self.output_size, self.output_shape = leaf.output_size, leaf.output_shape
            self.pools = leaf.pools or (self.pools and not leaf._starts_time)
            place = Place(
                place.follows_time or leaf.uses_time,
                bool(self.output_shape) if self.output_size else place.gets_frames,
                leaf._direction_after(place.direction),
            )

    def config(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def untied(self) -> Sequential:
        """A model with the same outputs, where each `TiedDense` is a `Dense` with its own copy."""
        if self._tied is None:
            return self
        table = self.parameters()[self._tied]

        def untie(layer: Layer) -> Layer:
            if isinstance(layer, Sequential):
                return Sequential(*map(untie, layer))
            return layer._as_dense(table) if isinstance(layer, TiedDense) else layer

        return Sequential(*map(untie, self))

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self.layers))})"

    def _leaves(self) -> Sequence[tuple[str, Layer]]:
        return self._uses

    def _chain(self) -> Sequence[tuple[str, Layer]]:
        return self._flat

    def _compose(self, x: Value, scope: Scope, prefix: str = "") -> Value:
        for own, layer in self._flat:
            x = layer._compose(x, scope, prefix + own)
        return x

    def _on_symbols(
        self, x: Any, state: State, name: str | None, first: Any = None
    ) -> tuple[Any, State]:
        """`first` is the input of the outermost chain, whose length a `Repeat` takes."""
        final, first = [], x if first is None else first
        for index, own in enumerate(parts_of(state, len(self), "layers")):
            layer, label = self[index], name and f"{name}.{index}"
            if isinstance(layer, Sequential):
                x, own = layer._on_symbols(x, own, label, first)
            elif isinstance(layer, Repeat) and layer.steps is None and first._has_time:
                x, own = layer._on_symbols(x, first, label)
            else:
                x, own = layer._on_symbols(x, own, label)
            final.append(own)
        return x, final

    def _declare_state(self) -> Declaration:
        return [layer._declare_state() for layer in self.layers]

    def _scorer(self, loss: LossFunction) -> LossFunction:
        return self._flat[-1][1]._scorer(loss)


def _step(frame: Frame, size: int) -> str:
    return f"frames of shape {frame}" if frame else f"{size} features"


def _shared(name: str, values: list[tuple[str, Any]]) -> Any:
    """The one value that the layers that have any agree on."""
    given = {prefix[:-1]: value for prefix, value in values if value is not None}
    if len(set(given.values())) > 1:
        listed = ", ".join(f"{value} in layer {index}" for index, value in given.items())
        raise ValueError(f"the layers must share one {name}, got {listed}")
    return next(iter(given.values()), None)


def _tied_table(leaves: list[tuple[str, Layer]]) -> str | None:
    """The name of the parameter that the TiedDense layers use, if there are any."""
    name = tied = sizes = None
    for prefix, leaf in leaves:
        if isinstance(leaf, Embedding):
            name, sizes = f"{prefix}weight", (leaf.output_size, leaf.num_embeddings)
        elif isinstance(leaf, TiedDense):
            if (own := (leaf.input_size, leaf.output_size)) != sizes:
                cause = f"must have its Embedding's sizes, {sizes}, got {own}"
                raise ValueError(
                    f"layer {prefix[:-1]} (TiedDense) {cause if name else NEEDS_EMBEDDING}"
                )
            tied = name
    return tied
