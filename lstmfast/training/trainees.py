"""A model as the training loop sees it: with its inputs and outputs by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..checks import Arrays, is_ragged
from ..graph.axes import Rows
from ..graph.batches import step_axes
from ..graph.steps import Flow
from ..graph.values import Tensor
from ..layers import Graph, Layer
from ..layers.base import State
from .batches import Window

# From the gradients of some outputs to those of the weights that are not frozen.
Backward: TypeAlias = Callable[[Arrays, Collection[str]], Arrays]


class Port(NamedTuple):
    """An input's time axis, or `SEQUENCE`, and the shape of a step. A name stands for any size."""

    axis: Rows
    step: tuple[int | str, ...]

    @property
    def has_time(self) -> bool:
        return self.axis != Rows.SEQUENCE


class Trainee:
    """A layer or a chain of them, with one input and one output."""

    inputs: Collection[str] = ("x",)
    outputs: Collection[str] = ("y",)

    def __init__(self, model: Layer) -> None:
        self.model = model

    def ports(
        self, x: Mapping[str, Any], has_lengths: bool
    ) -> tuple[dict[str, Port], dict[str, Rows]]:
        """For such data: the inputs, and the time axis of each output."""
        model = self.model
        has_time = model.uses_time or has_lengths or is_ragged(x["x"])
        axis = Rows.STEP if has_time else Rows.SEQUENCE
        inputs = {"x": Port(axis, step_axes(model))}
        if model.uses_time and not model.takes_targets:
            axis = model._traced(model._usual_mode()).y.rows
        return inputs, {"y": axis}

    def last_layer(self, output: str) -> tuple[str, Layer] | None:
        """The layer that gives this output, with the prefix of its parameters' names."""
        return self.model._leaves()[-1]

    def value_of(self, output: str) -> Tensor | None:
        """In a graph that has been called: the output's node, whose logits a loss may need."""
        return None

    def takes_windows(self, stateful: bool) -> bool:
        """Whether a sequence may go through in pieces. Otherwise the layers cut the gradient."""
        if self.model.takes_targets:
            raise ValueError("truncate and stateful must be off: a Seq2Seq reads whole sequences")
        flows = self.model._flows()
        if stateful and flows & {Flow.REVERSE, Flow.BOTH}:
            raise ValueError(
                "stateful needs a model that only runs forward in time, but this one has a "
                "reverse or bidirectional layer"
            )
        return (
            self.model.uses_time
            and not self.model.pools
            and flows <= {Flow.SAME_STEP, Flow.FORWARD}
        )

    def infer(self, batch: Window, state: State) -> tuple[Arrays, State]:
        x, lengths, options = self._arguments(batch)
        y, state = self.model(x, state, lengths, **options)
        return self._named(y), state

    def forward(
        self, batch: Window, state: State, **settings: Any
    ) -> tuple[Arrays, State, Backward]:
        x, lengths, options = self._arguments(batch)
        y, state, backward = self.model.forward(x, state, lengths, **options, **settings)

        def weight_gradients(dy: Arrays, frozen: Collection[str]) -> Arrays:
            given = dy if len(self.outputs) > 1 else next(iter(dy.values()))
            return backward(given, input_grad=False, frozen=frozen, state_grad=False)[2]

        return self._named(y), state, weight_gradients

    def entering(self, state: State, size: int) -> State:
        """A smaller batch, such as an epoch's last, continues the first rows of the one before."""
        if isinstance(state, list | tuple):
            return [self.entering(part, size) for part in state]
        if state is None:
            return None
        if size > state.shape[1]:
            raise ValueError(
                f"with stateful, a batch continues the {state.shape[1]} sequences of the one "
                f"before, got {size}"
            )
        return state[:, :size]

    def restored(self, state: State) -> State:
        """From a checkpoint, and checked."""
        return self.model._layout.read("state", state, _rows_of(state), False)[0]

    def _arguments(self, batch: Window) -> tuple[Any, Any, dict[str, Any]]:
        options: dict[str, Any] = {"resets": batch.resets}
        if self.model.takes_targets:
            own = batch.targets["y"]
            options |= {"targets": own.y, "target_lengths": own.own_lengths}
        return batch.x["x"], batch.lengths.get("x"), options

    def _named(self, y: Any) -> Arrays:
        return y if isinstance(y, dict) else dict.fromkeys(self.outputs, y)


class GraphTrainee(Trainee):
    """A branching model."""

    model: Graph

    def __init__(self, model: Graph) -> None:
        self.model, self.inputs, self.outputs = model, model.inputs, model.outputs

    def ports(
        self, x: Mapping[str, Any], has_lengths: bool
    ) -> tuple[dict[str, Port], dict[str, Rows]]:
        values = self.model._traced(self.model._usual_mode()).inputs
        return {name: Port(x.rows, x.shape) for name, x in values.items()}, {
            **self.model._output_rows
        }

    def last_layer(self, output: str) -> tuple[str, Layer] | None:
        return self.model._output_layers.get(output)

    def value_of(self, output: str) -> Tensor | None:
        return self.model._traced(self.model._usual_mode()).outputs[output]

    def takes_windows(self, stateful: bool) -> bool:
        is_causal = super().takes_windows(stateful) and not self.model._obstacle
        axes = {*self.model._input_rows.values()} - {Rows.SEQUENCE}
        return is_causal and {*axes, *self.model._output_rows.values()} == {Rows.STEP}

    def _arguments(self, batch: Window) -> tuple[Any, Any, dict[str, Any]]:
        return batch.x, batch.lengths or None, {"resets": batch.resets}


def _rows_of(state: State) -> int:
    if isinstance(state, list):
        return max(map(_rows_of, state))
    return 0 if state is None else int(state.shape[1])
