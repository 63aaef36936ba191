"""The protocol that every layer follows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, overload

import numpy as np

from .._executor import Plan
from .._snapshots import Holder
from ..cells.levels import (
    PRECISIONS,
    SCALES,
    float_shapes,
    integers_among,
    precisions_for,
    read_matrix,
)
from ..checks import (
    Array,
    Arrays,
    Shapes,
    as_floats,
    as_integers,
    check_choice,
    check_count,
    check_flag,
    check_shape,
)
from ..graph.batches import Batch, Layout, read_batch, read_checkpoint, read_precision
from ..graph.models import Backward as Backward
from ..graph.models import Runnable
from ..graph.rates import ResampledStream
from ..graph.states import State as State
from ..graph.streams import Stream
from ..graph.summary import Line, lines_of_layers, table
from ..graph.values import Rows
from ..graph.weights import Weights
from ..settings import ReadOnlySettings
from ..symbols.calls import Composable
from ..symbols.calls import Place as Place
from ..symbols.symbol import Symbol

Seed: TypeAlias = "int | np.random.Generator | None"
LossFunction: TypeAlias = Callable[..., tuple[Any, ...]]


class Layer(Composable, ReadOnlySettings):
    """Holds weights and read-only settings, so any number of threads can share one."""

    # Whether the constructor takes `quantized`.
    can_quantize = False
    # Whether its weights get their gradients from the loss, and not from backward.
    _is_read_by_loss = False

    def __init__(self, **config: Any) -> None:
        self._config = config
        super().__init__()

    @overload
    def __call__(
        self, x: Symbol, state: State = ..., *, return_state: Literal[True], name: str | None = ...
    ) -> tuple[Symbol, State]: ...
    @overload
    def __call__(self, x: Symbol, state: State = ..., *, name: str | None = ...) -> Symbol: ...
    @overload
    def __call__(
        self, x: Any, state: State = ..., lengths: Any = ..., *, resets: Any = ...
    ) -> tuple[Any, State]: ...
    def __call__(
        self,
        x: Any,
        state: State = None,
        lengths: Any = None,
        *,
        resets: Any = None,
        return_state: bool = False,
        name: str | None = None,
    ) -> Any:
        """Inference: returns the output and the final state, and keeps nothing for backward.

        `x` is (batch, time, features), one (time, features) sequence, or a list of sequences. With
        `lengths`, padding is never read and the output is zero there. `resets` has a flag for each
        step, and a new episode starts from a zero state where it is set.

        On a `Symbol`, it returns one symbol for a `Graph`, or with `return_state` also the state.
        `name` is the layer's in that model.
        """
        is_plain = resets is None and name is None and not return_state
        if is_plain and (done := self._cache.calls.call(x, state, lengths)):
            return done
        if self._is_symbolic(x):
            if lengths is not None or resets is not None:
                raise ValueError(
                    "lengths and resets must be None on symbols: give them to the Graph"
                )
            y, state = self._on_symbols(x, state, name)
            return (y, state) if check_flag("return_state", return_state) else y
        if name is not None or return_state:
            raise TypeError("name and return_state are for symbols: arrays always give a state")
        given, batch, layout = self._read_batch(x, lengths, resets)
        if len(given) == 1:
            # Perhaps only x or the lengths needed converting.
            x = layout.to_caller(given["x"])
            if done := self._cache.calls.call(x, state, batch.lengths):
                return done
        return self._infer(given, state, batch, layout)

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
        precision: str | None = None,
    ) -> tuple[Any, State, Backward]:
        """Training: applies dropout, seeded by `rng`, and also returns the backward function.

        With `truncate=k`, no gradient flows through the state across multiples of k steps. With
        `checkpoint`, backward recomputes windows of that many steps (about √time for True) in place
        of keeping every step. With `precision="mixed"`, the large products of this call and of its
        backward are taken in 16 bits, and all else in float32.
        """
        is_plain = resets is None and truncate is None and checkpoint is False
        is_mixed = precision is not None and read_precision(precision, self.dtype)
        trainer = self._cache.trainer
        if is_plain and trainer and (done := trainer.call(self, x, state, lengths, rng, is_mixed)):
            return done
        self._refuse_if_quantized("be trained")
        if truncate is not None:
            truncate = check_count("truncate", truncate)
        checkpoint = read_checkpoint(checkpoint)
        given, batch, layout = self._read_batch(x, lengths, resets, truncate)
        if checkpoint or is_mixed:
            batch = batch._replace(checkpoint=checkpoint, is_mixed=is_mixed)
        return self._train(given, state, batch, layout, rng)

    def plan(self, x: Any = None) -> Plan:
        """The plan of a call on inputs like `x`. Printing it lists the jobs that the call runs.

        It serves any count of sequences and steps. So `x` matters only where a model takes any
        width, or folds a small embedding into the cell after it, as it does for enough steps.

        >>> from lstmfast import GRU, Dense, Sequential
        >>> print(Sequential(GRU(3, 8), Dense(8, 2)).plan())
           0  recur gru [3] to [8]
           1  product dense [8] to [2]
        """
        if x is None:
            return self._traced(self._usual_mode()).whole.signature.plan
        given, batch, _ = self._read_batch(x, None, None)
        given |= dict.fromkeys(self._usual_mode().inputs[1:], given["x"])
        return self._graph_for(given, batch).whole.signature.plan

    def summary(self, x: Any = None) -> None:
        """Print each layer's output shape, its count of weights and its multiply-adds.

        Those are the products' own, for each step of the input, or once for a sequence. `x` is an
        example, for a model that takes any width.

        >>> from lstmfast import GRU, Dense, Sequential
        >>> Sequential(GRU(3, 8), Dense(8, 2)).summary()
        layer      output            weights  multiply-adds / step
        ---------  ----------------  -------  --------------------
        x (input)  (batch, time, 3)
        0 (GRU)    (batch, time, 8)      296                   264
        1 (Dense)  (batch, time, 2)       18                    16
        ---------  ----------------  -------  --------------------
        total                            314                   280
        """
        print(table(self._summary_lines(x), self.parameters()))

    def _summary_lines(self, x: Any) -> list[Line]:
        mode = self._usual_mode()
        if x is not None:
            mode = mode._replace(shape=self._read_batch(x, None, None)[0]["x"].shape[2:])
        kinds = {prefix: type(leaf).__name__ for prefix, leaf in self._leaves()}
        lines = lines_of_layers(self._traced(mode), kinds, self.parameters())
        if x is None and not (self.takes_tokens or self.input_size):
            return [line._replace(shape=line.shape.replace(" 2)", " features)")) for line in lines]
        return lines

    @property
    def quantized(self) -> str | None:
        """None, or "int16" or "int8" in a model that `quantize` made."""
        for _, layer in self._leaves():
            if precision := layer._config.get("quantized"):
                return str(precision)
        return None

    @property
    def precisions(self) -> dict[str, str]:
        """The type of each weight that has more than one axis, such as "float32" or "int8"."""
        weights = self._named_weights()
        return {name: array.dtype.name for name, array in weights.items() if array.ndim > 1}

    def output_lengths(self, lengths: Any) -> Array:
        """The output's own steps for inputs of these lengths, which strides and padding change.

        >>> from lstmfast import Conv1D
        >>> Conv1D(3, 8, 5, stride=2).output_lengths([11, 6, 2])
        array([4, 1, 0])
        """
        rows = self._traced(self._usual_mode()).y.rows
        if rows < Rows.STEP:
            raise ValueError("the model's output has no time axis, and so no lengths")
        if self.output_size and not (self.input_size or self.takes_tokens):
            raise ValueError("the lengths depend on the input's width: give Reshape an input_size")
        if ((lengths := as_integers("lengths", lengths)) < 0).any():
            raise ValueError(f"lengths must not be negative, got {lengths.min()}")
        return np.array(rows.count(lengths))

    def stream(self, state: State = None) -> Stream:
        """A state for one client, to be advanced step by step. The model must be causal."""
        return (ResampledStream if self._resamples() else Stream)(self, state)

    def parameters(self) -> Arrays:
        """The weights by name. They are read-only, and a later update leaves them as they are."""
        return {name: array.view() for name, array in self._named_weights().items()}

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
        state = {k: v for k, v in vars(self).items() if k not in ("_isa", "_holder", "_cache")}
        # Inner layers are copied one by one, and another thread may train between two of them.
        is_leaf = self._leaves()[0][1] is self
        inner = {} if is_leaf else self._named_weights()
        return state | {"_weights": self._weights.arrays, "_inner_weights": inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Runnable.__init__(self)
        if inner := vars(self).pop("_inner_weights", None):
            self._adopt({name: array.copy() for name, array in inner.items()})
        own = vars(self).pop("_weights")
        self._holder = Holder(Weights({name: array.copy() for name, array in own.items()}))

    def __copy__(self) -> Self:
        """It shares the graphs and their plans, which hold no weights."""
        twin = object.__new__(type(self))
        # The inner layers are shared, so writing their weights back could undo an update.
        twin.__setstate__(self.__getstate__() | {"_inner_weights": {}})
        twin._cache.graphs, twin._cache.layout = self._cache.graphs, self._layout
        return twin

    def _start(
        self, shapes: Shapes, parameters: Mapping[str, Any] | None, initial: Callable[[], Arrays]
    ) -> None:
        """Take the first weights: those given, or else fresh ones."""
        given = initial() if parameters is None else parameters
        precisions = precisions_for(shapes, self.quantized, given)
        self._holder = Holder(Weights(self._copies(given, shapes, precisions)))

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

    def _refuse_if_graph(self, action: str) -> None:
        """Only an imported graph raises, for what needs the layers that it does not have."""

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

    def _placed(self, place: Place) -> Layer:
        return self

    def _is_symbolic(self, x: Any) -> bool:
        return isinstance(x, Symbol)

    def _read_batch(
        self, x: Any, lengths: Any, resets: Any, truncate: int | None = None
    ) -> tuple[Arrays, Batch, Layout]:
        return read_batch(self, x, lengths, resets, truncate)

    def _chain(self) -> Sequence[tuple[str, Layer]]:
        """As `_leaves`, but a `Graph` stays whole, so that each feeds the next."""
        return (("", self),)

    def _leaves(self) -> Sequence[tuple[str, Layer]]:
        return (("", self),)

    def _distinct_leaves(self) -> list[tuple[str, Layer]]:
        """The first use of each."""
        firsts: dict[int, tuple[str, Layer]] = {}
        return [use for use in self._leaves() if firsts.setdefault(id(use[1]), use) is use]

    def _untrained(self) -> Collection[str]:
        """The parameters that optimisers leave alone, such as running statistics."""
        leaves = [(prefix, leaf) for prefix, leaf in self._distinct_leaves() if leaf is not self]
        return [prefix + name for prefix, leaf in leaves for name in leaf._untrained()]

    def _scorer(self, loss: LossFunction) -> LossFunction:
        """What training calls in the place of this loss, on a model that ends in this layer."""
        return loss

    def _labels(self, targets: Array, lengths: Any, target_lengths: Any) -> tuple[Array, Any]:
        """What a loss compares the outputs with, and the lengths of those."""
        return targets, lengths


def check_model(model: object) -> Layer:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be an lstmfast layer, got {type(model).__name__}")
    return model
