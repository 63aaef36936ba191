"""The protocol that every layer follows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .. import _runtime
from .._shortcut import Shortcut
from .._stream import Steppers
from ..cells.frames import Frame, flattened, framed
from ..cells.levels import (
    PRECISIONS,
    SCALES,
    float_shapes,
    integers_among,
    precisions_for,
    read_matrix,
)
from ..checks import Array, Arrays, Shapes, as_floats, check_choice, check_count, check_shape
from . import chain
from .inputs import dropout_key, read_batch, read_checkpoint, read_gradient
from .settings import ReadOnlySettings
from .shortcuts import bind_shortcut
from .stage import Stage, StageState
from .stream import FrameStream, Stream
from .weights import Weights, at_one_moment, swap, swap_lock

# None; h; (h, c); or a list of those, one for each layer of a Sequential.
State: TypeAlias = Any
Seed: TypeAlias = "int | np.random.Generator | None"


class Backward(Protocol):
    def __call__(
        self,
        dy: Any,
        dstate: State = None,
        input_grad: bool = True,
        *,
        frozen: Collection[str] = (),
        state_grad: bool = True,
    ) -> tuple[Array | None, State, Arrays]:
        """From the gradients of `y` and the final state to those of `x`, the initial state and
        the parameters. Parameters named in `frozen` are left out, and their work is skipped.
        Without `input_grad` or `state_grad`, that gradient is None and may be skipped too.
        """


class Place(NamedTuple):
    """What a layer of a Sequential comes after."""

    follows_time: bool
    gets_frames: bool
    # Which way its features ran: "forward", "reverse", "both" as two halves, "mixed", or None.
    direction: str | None


class Layer(ReadOnlySettings):
    """Holds weights and read-only settings, so any number of threads can share one."""

    dtype: np.dtype[Any] | None = None
    # None where any width will do, and where the output is as wide as the input.
    input_size: int | None = None
    output_size: int | None = None
    # (height, width, channels) where a step is a frame, and the size above is its product.
    input_shape: Frame = None
    output_shape: Frame = None
    batch_first = True
    takes_tokens = gives_tokens = False
    # Whether a call also needs the targets, as a decoder's inputs.
    takes_targets = False
    # Whether the layer looks along time, and so has a layout.
    uses_time = False
    # Whether the output has no time axis.
    pools = False
    # Whether a feature of the output draws on several of the input.
    mixes_features = False
    # Whether the constructor takes `quantized`.
    can_quantize = False

    def __init__(self, **config: Any) -> None:
        self._config = config
        self._isa = _runtime.current_isa()
        self._weights = Weights({})
        self._steppers, self._shortcut = Steppers(), Shortcut()

    def __call__(
        self, x: Any, state: State = None, lengths: Any = None, *, resets: Any = None
    ) -> tuple[Array, State]:
        """Inference: returns the output and the final state, and keeps nothing for backward.

        `x` is (batch, time, features), one (time, features) sequence, or a list of sequences. With
        `lengths`, padding is never read and the output is zero there. `resets` has a flag for each
        step, and a new episode starts from a zero state where it is set.
        """
        if lengths is None and resets is None and (done := self._shortcut.call(self, x, state)):
            return done
        x, batch, layout = read_batch(self, x, lengths, resets)
        state, states = self._own_state("state", state, len(x), layout.is_single)
        y = chain.infer(self._links(), x, states, batch)
        y = layout.to_caller(y.copy() if y is x else y, self.pools)
        return framed(y, self.output_shape) if self.output_shape else y, state

    def forward(
        self,
        x: Any,
        state: State = None,
        lengths: Any = None,
        rng: Seed = None,
        *,
        resets: Any = None,
        truncate: int | None = None,
        checkpoint: bool | int = False,
    ) -> tuple[Array, State, Backward]:
        """Training: applies dropout, seeded by `rng`, and also returns the backward function.

        With `truncate=k`, no gradient flows through the state across multiples of k steps. With
        `checkpoint`, backward recomputes windows of that many steps (about √time for True) in place
        of keeping every step.
        """
        self._refuse_if_quantized("be trained")
        if truncate is not None:
            truncate = check_count("truncate", truncate)
        checkpoint = read_checkpoint(checkpoint)
        x, batch, layout = read_batch(self, x, lengths, resets, truncate)
        size = len(x)
        state, states = self._own_state("state", state, size, layout.is_single)
        prefixes: list[str] = []
        links = self._links(prefixes)
        if any(stage.is_random for _, stage in links):
            batch.key = dropout_key(rng)
        y, chain_backward = chain.train(links, x, states, batch, checkpoint)
        y = framed(layout.to_caller(y.copy() if y is x else y, self.pools), self.output_shape)
        shape, dtype = y.shape, y.dtype

        def backward(
            dy: Any,
            dstate: State = None,
            input_grad: bool = True,
            *,
            frozen: Collection[str] = (),
            state_grad: bool = True,
        ) -> tuple[Array | None, State, Arrays]:
            dy = flattened(read_gradient(dy, shape, dtype), self.output_shape)
            dy = layout.to_stages(dy, self.pools)
            dstate, dstates = self._own_state("dstate", dstate, size, layout.is_single)
            skipped = chain.frozen_positions(links, prefixes, frozen)
            found: list[Arrays] = [{} for _ in links]
            dx = chain_backward(dy, dstates, bool(input_grad), skipped, found, bool(state_grad))
            dstate = dstate if state_grad else None
            grads = chain.named_gradients(links, prefixes, found, frozen)
            if dx is None or not input_grad:
                return None, dstate, grads
            dx = layout.to_caller(dx.copy() if dx is dy else dx)
            return framed(dx, self.input_shape), dstate, grads

        return y, state, backward

    @property
    def quantized(self) -> str | None:
        """None, or "int16" or "int8" in a model that `quantize` made."""
        for _, layer in self._leaves():
            if precision := layer._config.get("quantized"):
                return str(precision)
        return None

    def stream(self, state: State = None) -> Stream:
        """A state for one client, to be advanced step by step. The model must be causal."""
        return (FrameStream if self.input_shape else Stream)(self, state)

    def parameters(self) -> Arrays:
        """The weights by name. They are read-only, and a later update leaves them as they are."""
        return {
            prefix + name: array.view()
            for prefix, _, weights in self._snapshot()
            for name, array in weights.arrays.items()
        }

    def load_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Replace all the weights with copies of these. On an error, none is replaced.

        A quantized model takes its own kind of parameters, or floats, which it rounds.
        """
        own = self.parameters()
        precisions = {name: own[name].dtype.name for name, _ in integers_among(own)}
        self._adopt(self._copies(parameters, float_shapes(own), precisions))

    def config(self) -> dict[str, Any]:
        """The arguments that build a layer like this one."""
        return dict(self._config)

    def __repr__(self) -> str:
        defaults: dict[str, Any] = {}
        for cls in type(self).__mro__[::-1]:
            if constructor := vars(cls).get("__init__"):
                defaults |= getattr(inspect.unwrap(constructor), "__kwdefaults__", None) or {}
        shown = {k: v for k, v in self._config.items() if k not in defaults or v != defaults[k]}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | dict.fromkeys(["_isa", "_steppers", "_shortcut"])
        state["_weights"] = self._weights.arrays
        # Inner layers are copied one by one, and another thread may train between two of them.
        inner = {
            prefix + name: array
            for prefix, layer, weights in self._snapshot()
            for name, array in weights.arrays.items()
            if layer is not self
        }
        return state | {"_inner_weights": inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, _isa=_runtime.current_isa(), _steppers=Steppers(), _shortcut=Shortcut()
        )
        if inner := vars(self).pop("_inner_weights", None):
            self._adopt({name: array.copy() for name, array in inner.items()})
        self._weights = Weights({name: array.copy() for name, array in state["_weights"].items()})

    def _start(
        self, shapes: Shapes, parameters: Mapping[str, Any] | None, initial: Callable[[], Arrays]
    ) -> None:
        """Take the first weights: those given, or else fresh ones."""
        given = initial() if parameters is None else parameters
        precisions = precisions_for(shapes, self.quantized)
        self._weights = Weights(self._copies(given, shapes, precisions))

    def _constructor_parameters(self) -> Arrays:
        """What goes with `config()`. A name with a dot belongs to a layer among its fields."""
        return {name: array for name, array in self.parameters().items() if "." not in name}

    def _take_precision(self, quantized: str | None) -> None:
        if check_choice("quantized", quantized, (None, *PRECISIONS)):
            if not self.can_quantize:
                raise ValueError(f"quantized must be None: {type(self).__name__} has only floats")
            if self.dtype != np.float32:
                raise ValueError(f"dtype must be float32 in a quantized layer, got {self.dtype}")
            self._config["quantized"] = quantized

    def _refuse_if_quantized(self, action: str) -> None:
        if self.quantized:
            raise ValueError(
                f"an {self.quantized} model cannot {action}: use the one that it was quantized from"
            )

    def _copies(
        self, parameters: Mapping[str, Any], shapes: Shapes, precisions: Mapping[str, str]
    ) -> Arrays:
        """`precisions` names the matrices that are held as integers, each with its scales."""
        if not isinstance(parameters, Mapping):
            raise TypeError(f"parameters must map names to arrays, got {type(parameters).__name__}")
        names = parameters.keys() - {name + scale for name in precisions for scale in SCALES}
        if names != shapes.keys():
            missing = [name for name in shapes if name not in parameters]
            unexpected = [name for name in parameters if name in names and name not in shapes]
            raise ValueError(
                "parameters must have this layer's names: "
                f"missing {missing!s:.300}, unexpected {unexpected!s:.300}"
            )
        copies: Arrays = {}
        for name, shape in shapes.items():
            if name in precisions:
                copies |= read_matrix(name, parameters, shape, precisions[name])
            else:
                array = as_floats(name, parameters[name], self.dtype)
                copies[name] = check_shape(name, array, shape).copy()
        return copies

    def _adopt(self, arrays: Arrays) -> None:
        """Swap in any of the weights, without a copy or a check: nobody else may hold them."""
        with swap_lock:
            changed = []
            for prefix, layer in self._leaves():
                own = layer._weights.arrays
                if new := {name: arrays[prefix + name] for name in own if prefix + name in arrays}:
                    changed.append((layer, Weights(own | new)))
            swap(changed)
            self._shortcut.bind(None, None, 0)

    def _snapshot(self) -> list[tuple[str, Layer, Weights]]:
        """Each leaf with its prefix, and the weights that they all had at one moment."""
        leaves = self._leaves()
        return at_one_moment(lambda: [(prefix, leaf, leaf._weights) for prefix, leaf in leaves])

    _bind_shortcut = bind_shortcut

    def _placed(self, place: Place) -> Layer:
        """The layer to run at this place. A ValueError continues the sentence "layer 1 ..."."""
        return self

    def _direction_after(self, direction: str | None) -> str | None:
        """`Place.direction` for the next layer."""
        return "mixed" if self.mixes_features and direction == "both" else direction

    def _leaves(self) -> Sequence[tuple[str, Layer]]:
        """The layers that do the work, each with the prefix of its parameters' names."""
        return (("", self),)

    def _links(self, prefixes: list[str] | None = None) -> list[chain.Link]:
        """The stages for the current weights. Appends each one's prefix to `prefixes`."""
        if self._leaves()[0][1] is self and (own := self._weights.stages) and prefixes is None:
            return list(enumerate(own))
        stages: list[Stage] = []
        for prefix, layer, weights in self._snapshot():
            if weights.stages is None:
                weights.stages = layer._build_stages(weights.arrays)
            stages += weights.stages
            if prefixes is not None:
                prefixes += [prefix] * len(weights.stages)
        return list(enumerate(stages))

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        raise NotImplementedError

    def _own_state(
        self, name: str, state: State, size: int, single: bool
    ) -> tuple[State, list[StageState]]:
        """A checked copy of a state, or zeros: as callers see it, and as each stage does."""
        if state is not None:
            raise ValueError(f"{name} must be None, as {type(self).__name__} has no state")
        return None, [()]


def check_model(model: object) -> Layer:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be an lstmfast layer, got {type(model).__name__}")
    return model
