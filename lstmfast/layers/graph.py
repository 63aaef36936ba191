"""A model with branches, and with any number of inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from ..checks import FLOAT32, Arrays, as_integers, check_dtype, check_flag
from ..graph import steps
from ..graph.batches import Batch, Layout
from ..graph.named import by_name, lengths_by_name, read_named, read_steps
from ..graph.scopes import Mode, Scope
from ..graph.states import Declaration
from ..graph.tracing import Declared
from ..graph.values import Rows, Value, placeholder
from ..symbols import recipes
from ..symbols.inputs import Input, Symbols, named_inputs, named_outputs
from ..symbols.nodes import LAYER, Carried, Node, state_of_call
from ..symbols.symbol import Symbol, check_name, check_symbol
from .base import Layer, LossFunction, Place, State, check_model
from .pointwise import Softmax


class Graph(Layer):
    """The model that computes `outputs` from `inputs`. Each is a symbol, a list or a dict of them.

    In a call, one input or output is an array, and several are a dict by name. Inputs may also come
    as a list. Those whose steps never meet have time axes of their own, and `lengths` is then a
    dict too. The state is a list, with an entry for each call of a layer that has one.

    `layers` has the layers by name, and a parameter's name starts with its layer's. They are shared
    with any other model that has them. `inputs` and `outputs` declare the shapes.

    >>> import lstmfast as lf
    >>> x, age = lf.Input((None, 3), name="x"), lf.Input(1, name="age")
    >>> h = lf.LSTM(3, 8)(x)[:, -1]
    >>> model = Graph([x, age], lf.Dense(9, 2)(lf.ops.concatenate([h, age])))
    >>> model({"x": np.zeros((4, 10, 3)), "age": np.ones((4, 1))})[0].shape
    (4, 2)
    """

    dtype: np.dtype[Any]
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    # A graph that is imported has none of these.
    layers: Mapping[str, Layer] = MappingProxyType({})
    _uses: Sequence[tuple[str, Layer]] = ()
    _states: Sequence[Declaration] = ()
    _output_rows: Mapping[str, Rows] = MappingProxyType({})
    # The prefix and the layer of each output that comes straight from one.
    _output_layers: Mapping[str, tuple[str, Layer]] = MappingProxyType({})

    def __init__(self, inputs: Symbols, outputs: Symbols) -> None:
        super().__init__()
        xs, ys = named_inputs(inputs), named_outputs(outputs)
        self._recipe = recipe = recipes.record([*xs.values()], ys)
        self.layers = {name: check_model(layer) for name, layer in recipe.layers.items()}
        self.dtype = _shared_dtype(xs, self.layers)
        self._given: dict[str, dict[str, Any]] = {
            name: {"shape": x.shape[1:], "time": x._has_time} for name, x in xs.items()
        }
        self.inputs = {name: _declared(x, self.dtype) for name, x in xs.items()}
        self.outputs = {name: _declared(y, self.dtype) for name, y in ys.items()}
        self._input_rows = dict(
            zip(xs, recipes.time_axes([*xs.values()], ys.values()), strict=True)
        )
        self._obstacle = recipes.obstacle_to_streaming(ys.values())
        calls = [
            (prefix, self.layers[node.settings["name"]], node)
            for prefix, node in zip(recipe.prefixes(), recipe.nodes, strict=True)
            if node.operation == LAYER
        ]
        self._uses = [(p + own, leaf) for p, layer, _ in calls for own, leaf in layer._leaves()]
        self._states = [
            state_of_call(layer, len(node.operands) > 1)
            for _, layer, node in calls
            if layer._layout.shapes
        ]
        names = {id(layer): name for name, layer in self.layers.items()}
        self._output_layers = {
            output: (f"{name}.", self.layers[name])
            for output, y in ys.items()
            if not y._result and (name := names.get(id(y._call.layer)))
        }

        # As a link in a chain.
        x, y = next(iter(xs.values())), next(iter(ys.values()))
        self.takes_tokens, self.uses_time = x._is_tokens, any(x._has_time for x in xs.values())
        self.input_size, self.input_shape = (None, None) if x._is_tokens else _sizes(x)
        self.output_size, self.output_shape = _sizes(y)
        self.pools, self._direction = self.uses_time and not y._has_time, y._timing.direction
        self._starts_time = y._has_time and not self.uses_time
        self._ends_in_softmax = y._call.operation == "softmax" or type(y._call.layer) is Softmax
        with recipes.within_size():
            traced = self._traced(self._usual_mode())
        self._output_rows = {name: value.rows for name, value in traced.outputs.items()}

    def output_lengths(self, lengths: Any) -> Any:
        """As for any layer. With several outputs, a dict has those of each that has time."""
        axes = {name: rows for name, rows in self._output_rows.items() if rows >= Rows.STEP}
        if not axes:
            raise ValueError("the model's output has no time axis, and so no lengths")
        given = {
            self._input_rows[name]: as_integers("lengths", own)
            for name, own in lengths_by_name(self._input_rows, lengths).items()
        }
        if not given or any(rows.root not in (*given, Rows.SEQUENCE) for rows in axes.values()):
            raise ValueError("lengths must be given for each input whose steps an output follows")
        if (least := min(own.min(initial=0) for own in given.values())) < 0:
            raise ValueError(f"lengths must not be negative, got {least}")
        first = next(iter(given.values()))
        found = {
            name: np.array(own.count(given.get(own.root, first))) for name, own in axes.items()
        }
        return found if len(self.outputs) > 1 else found.popitem()[1]

    def config(self) -> dict[str, Any]:
        return self._replayed(self._recipe, self._new_inputs(self.dtype))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {own}" for name, own in side.items())
            for side in (self.inputs, self.outputs)
        )
        return f"Graph({inputs} → {outputs})"

    @property
    def _nodes(self) -> list[Node]:
        return self._recipe.nodes

    def _leaves(self) -> Sequence[tuple[str, Layer]]:
        return self._uses or super()._leaves()

    def _declare_state(self) -> Declaration:
        return [*self._states] or type(self).__name__

    def _scorer(self, loss: LossFunction) -> LossFunction:
        last = self._output_layers.get(next(iter(self.outputs)))
        return last[1]._scorer(loss) if last and len(self.outputs) == 1 else loss

    def _placeholders(self, mode: Mode) -> dict[str, Value]:
        """A stream gets all its inputs at each step."""
        found = {}
        for index, (name, rows) in enumerate(self._input_rows.items()):
            step = self._given[name]["shape"][rows >= Rows.STEP :]
            own = placeholder(
                name, step, self.inputs[name].dtype, Rows.STEP if mode.streams else rows
            )
            found[f"x{index or ''}"] = own
        return found

    def _outputs(self, scope: Scope) -> dict[str, Value]:
        results = self._built([*map(Carried, scope.data.values())], scope, "")
        return {name: y.value for name, y in results.items()}

    def _compose(self, x: Value, scope: Scope, prefix: str = "") -> Value:
        (declared,) = self.inputs.values()
        if x.rows >= Rows.STEP and not self.uses_time and self._obstacle:
            raise ValueError(f"{self!r} takes one row for each sequence, but gets a time axis")
        if x.shape != (declared.shape or ())[1 + self.uses_time :]:
            raise ValueError(f"{self!r} gets steps of shape {x.shape}")
        (y,) = self._built([Carried(x, scope.mask, scope.tables)], scope, prefix).values()
        scope.mask, scope.tables = y.mask, y.tables
        return y.value

    def _built(self, inputs: list[Carried], scope: Scope, prefix: str) -> dict[str, Carried]:
        if scope.mode.streams and self._obstacle:
            raise ValueError(f"this model cannot stream: {self._obstacle}")
        results, outputs = recipes.build(self._recipe, inputs, scope, prefix), {}
        for name, number in self._recipe.outputs.items():
            y = results[number]
            # Only a kernel leaves zeros in the padding.
            is_clear = y.value.rows < Rows.STEP or y.value.primitive == "result"
            is_clear = is_clear or scope.mode.streams
            outputs[name] = y if is_clear else y._replace(value=steps.clear(y.value))
        return outputs

    def _read_batch(
        self, x: Any, lengths: Any, resets: Any, truncate: int | None = None
    ) -> tuple[Arrays, Batch, Layout]:
        data = self._traced(self._usual_mode()).scope.data
        return read_named(data, self.dtype, x, lengths, resets, truncate)

    def _read_step(self, name: str, x: Any, leading: tuple[int | str, ...]) -> Any:
        rows = self._input_rows if self.uses_time else {}
        static = [own for own in rows if rows[own] < Rows.STEP]
        arrays = read_steps(name, self._stream_graph(resamples=True).inputs, static, x, leading)
        return arrays if len(arrays) > 1 else arrays.popitem()[1]

    def _is_symbolic(self, x: Any) -> bool:
        parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        return isinstance(next(iter(parts), None), Symbol)

    def _on_symbols(self, x: Any, state: State, name: str | None) -> tuple[Any, State]:
        x = x[0] if isinstance(x, list | tuple) and len(x) == 1 else x
        named, inputs = by_name("x", self.inputs, x), []
        for own, wanted in self._new_inputs(self.dtype).items():
            given = check_symbol(own, named[own])
            lacks_time = wanted._has_time and not given._has_time
            if (given._step, given._is_tokens) != (wanted._step, wanted._is_tokens) or lacks_time:
                raise ValueError(f"{own} must be like {wanted}, got {given}")
            inputs.append(given)
        prefix = f"{check_name(name)}." if name else ""
        outputs, final = recipes.replay(self._recipe, inputs, state, prefix)
        return outputs if len(outputs) > 1 else outputs.popitem()[1], final or None

    def _placed(self, place: Place) -> Graph:
        """A `LastPool` within follows the direction of the layer before the graph."""
        if place.direction in (None, "forward"):
            return self
        inputs = self._new_inputs(self.dtype)
        for x in inputs.values():
            x._timing = x._timing._replace(direction=place.direction)
        return Graph(**self._replayed(self._recipe, inputs))

    def _direction_after(self, direction: str | None) -> str | None:
        return self._placed(Place(True, False, direction))._direction or direction

    def _new_inputs(self, dtype: np.dtype[Any]) -> dict[str, Input]:
        return {
            name: Input(**own, dtype=steps.TOKENS if self.inputs[name].dtype.kind == "i" else dtype)
            for name, own in self._given.items()
        }

    @staticmethod
    def _replayed(recipe: recipes.Recipe, inputs: dict[str, Input]) -> dict[str, Any]:
        return {"inputs": inputs, "outputs": recipes.replay(recipe, [*inputs.values()])[0]}

    def _saved_fields(self) -> dict[str, Any]:
        return {
            "inputs": {
                name: own | {"tokens": self.inputs[name].dtype == steps.TOKENS}
                for name, own in self._given.items()
            },
            "layers": self.layers,
            "nodes": [[node.operation, [*node.operands], node.settings] for node in self._nodes],
            "outputs": self._recipe.outputs,
            "dtype": self.dtype.name,
        }

    @staticmethod
    def _from_saved_fields(fields: dict[str, Any]) -> Graph:
        dtype = check_dtype(fields["dtype"])
        inputs = {
            name: Input(
                own["shape"],
                dtype=steps.TOKENS if check_flag("tokens", own["tokens"]) else dtype,
                time=own["time"],
            )
            for name, own in fields["inputs"].items()
        }
        layers = {name: check_model(layer) for name, layer in fields["layers"].items()}
        if any(own._leaves()[0][1] is not own or isinstance(own, Graph) for own in layers.values()):
            raise ValueError("a graph's layers must not be models of several layers")
        nodes = [Node(name, tuple(operands), own) for name, operands, own in fields["nodes"]]
        return Graph(
            **Graph._replayed(recipes.Recipe({**layers}, nodes, fields["outputs"]), inputs)
        )


def _shared_dtype(inputs: Mapping[str, Input], layers: Mapping[str, Layer]) -> np.dtype[Any]:
    dtypes = {f"input {name}": x._dtype for name, x in inputs.items()}
    dtypes |= {name: layer.dtype for name, layer in layers.items()}
    first = {dtype: name for name, dtype in reversed(dtypes.items()) if dtype is not None}
    if len(first) > 1:
        listed = ", ".join(f"{dtype} in {name}" for dtype, name in first.items())
        raise ValueError(f"the layers must share one dtype, got {listed}")
    return next(iter(first), FLOAT32)


def _declared(x: Symbol, dtype: np.dtype[Any]) -> Declared:
    axes = ("batch", "time")[: x._leading]
    return Declared((*axes, *x._step), steps.TOKENS if x._is_tokens else dtype)


def _sizes(x: Symbol) -> tuple[int, tuple[int, ...] | None]:
    """As `Interface` has them."""
    return int(np.prod(x._step)), x._step if len(x._step) != 1 else None
