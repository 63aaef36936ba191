"""From a model's layers to its graph, and from a call to the plans that run it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from .. import _runtime
from .._calls import Latest, Signature, Trainer
from .._snapshots import Holder, Snapshot, swap
from .._steps import WindowJob
from ..checks import FLOAT32, Array, Arrays, Shapes, as_floats, as_integers, check_tokens
from . import batches, steps, windows
from .batches import Batch, Interface, Layout
from .causal.pieces import Cutter
from .norms import Statistics
from .resampling import is_causal_window
from .scopes import Mode, Scope
from .sections import Values
from .stages import Stages
from .states import Declaration, State, StateLayout
from .steps import Flow, Node
from .traced import Traced
from .values import Rows, Value, placeholder
from .weights import Owner, Weights, update_lock

Result = TypeVar("Result")

# A model without weights has a graph for each width that it meets, and keeps this many.
MAX_GRAPHS = 64


class Backward(Protocol):
    def __call__(
        self,
        dy: Any,
        dstate: State = None,
        input_grad: bool = True,
        *,
        frozen: Collection[str] = (),
        state_grad: bool = True,
    ) -> tuple[Any, State, Arrays]:
        """From the gradients of `y` and the final state to those of `x`, the initial state and
        the parameters. Parameters named in `frozen` are left out, and their work is skipped.
        Without `input_grad` or `state_grad`, that gradient is None and may be skipped too.
        """


class Cache:
    """What a model has made for running. None of it is copied or pickled with the weights."""

    def __init__(self) -> None:
        self.graphs: dict[Mode, Traced] = {}
        # An imported graph's, for training on each shape.
        self.stages: dict[Hashable, Stages] = {}
        self.layout: StateLayout | None = None
        self.snapshot: Snapshot | None = None
        # The same layers without a last Softmax, which generation and perplexity run.
        self.logits: Runnable | None = None
        # What graph/rates.py makes of the graph for streams.
        self.resampler: Any = None
        # What compiled code tries first, for calls, for streams and for training.
        self.calls, self.steps = Latest(), Latest()
        self.trainer: Trainer | None = None

    def forget_weights(self) -> None:
        """So that replaced weights are freed now, and not at the next call."""
        self.snapshot = None
        self.calls.use(None)
        self.steps.use(None)
        if self.logits is not None:
            self.logits._cache.forget_weights()


class Stepping(NamedTuple):
    """What a stream needs for an input that the compiled step has declined."""

    signature: Signature
    x: Any
    latest: Latest
    # The shapes of the state, where they depend on the input.
    shapes: Shapes | None = None


class Runnable(Interface):
    """The part of a layer that holds its weights, and runs the graph that `_build` gives."""

    # How many of a scope's positions it takes.
    _positions = 1
    # Only where time is one of the inputs' own axes, as in a graph imported with `time=`.
    _cutter: Cutter | None = None
    _isa: str
    _holder: Holder
    _cache: Cache

    def __init__(self) -> None:
        vars(self).update(_isa=_runtime.current_isa(), _holder=Holder(Weights({})), _cache=Cache())

    def _leaves(self) -> Sequence[tuple[str, Runnable]]:
        """Each use of a layer that does the work, with the prefix of its parameters' names.

        A layer that is used twice has the names of its first use.
        """
        return (("", self),)

    def _declare_state(self) -> Declaration:
        return type(self).__name__

    def _build(self, x: Value, scope: Scope) -> Value:
        """Add a leaf's nodes to the graph, and return its output."""
        raise NotImplementedError(
            f"{type(self).__name__} computes nothing: a subclass of Layer must implement _build, "
            "which adds its nodes to the graph. For a layer of your own, it is easier to combine "
            "layers and lstmfast.ops in an lf.Graph"
        )

    def _compose(self, x: Value, scope: Scope, prefix: str = "") -> Value:
        """As `_build`, for any model. Its parameters' names start with `prefix`."""
        scope.enter(prefix)
        y = scope.outputs[prefix] = self._build(x, scope)
        return y

    def _placeholders(self, mode: Mode) -> dict[str, Value]:
        """For a call's data, by the keys of its arrays. The first is "x"."""
        dtype = steps.TOKENS if self.takes_tokens else mode.dtype
        return {"x": placeholder("x", mode.shape, dtype, Rows.STEP)}

    def _outputs(self, scope: Scope) -> dict[str, Value]:
        return {"y": self._compose(scope.inputs["x"], scope)}

    @property
    def _weights(self) -> Weights:
        weights: Weights = self._holder.weights
        return weights

    def _snapshot(self) -> Snapshot:
        """The weights that all the leaves have at this moment."""
        snapshot = self._cache.snapshot
        if snapshot is None or not snapshot.is_current():
            holders = tuple([leaf._holder for _, leaf in self._leaves()])
            snapshot = self._cache.snapshot = Snapshot(holders)
        return snapshot

    def _named_weights(self) -> Arrays:
        prefixes: dict[Weights, str] = {}
        for (prefix, _), weights in zip(self._leaves(), self._snapshot().weights, strict=True):
            prefixes.setdefault(weights, prefix)
        return {
            prefix + name: array
            for weights, prefix in prefixes.items()
            for name, array in weights.arrays.items()
        }

    def _at_one_moment(self, read: Callable[[], Result]) -> Result:
        """What `read` gives with no update in the middle. After a signal handler's, it reruns."""
        with update_lock:
            while True:
                snapshot, result = self._snapshot(), read()
                if snapshot.is_current():
                    return result

    def _with_weights(self, arrays: Arrays) -> Self:
        """A twin of a leaf that owns these, unchecked. It shares all that holds no weights."""
        twin, own, cache = object.__new__(type(self)), self._cache, Cache()
        cache.graphs, cache.layout, cache.trainer = own.graphs, self._layout, own.trainer
        vars(twin).update(vars(self), _holder=Holder(Weights(arrays)), _cache=cache)
        return twin

    def _adopt(self, arrays: Arrays) -> None:
        """Swap in any of the weights, without a copy or a check: nobody else may hold them."""
        with update_lock:
            holders, weights = [], []
            for prefix, leaf in self._leaves():
                own = leaf._holder.weights.arrays
                if new := {name: arrays[prefix + name] for name in own if prefix + name in arrays}:
                    holders.append(leaf._holder)
                    weights.append(Weights(own | new))
            swap(holders, weights)
            self._cache.forget_weights()

    @property
    def _layout(self) -> StateLayout:
        if self._cache.layout is None:
            self._cache.layout = StateLayout(self._declare_state(), self.dtype)
        return self._cache.layout

    def _usual_mode(self, streams: bool = False) -> Mode:
        """For plain inference. Where any width will do, it is 2."""
        shape = () if self.takes_tokens else self.input_shape or (self.input_size or 2,)
        inputs = ("x", "tokens") if self.takes_targets else ("x",)
        return Mode(self.dtype or FLOAT32, self._isa, shape, inputs, streams=streams)

    def _new_scope(self, mode: Mode, data: Mapping[str, Value]) -> Scope:
        owners: dict[Holder, Owner] = {}
        places, position = {}, 0
        for place, (prefix, leaf) in enumerate(self._leaves()):
            places[prefix] = owners.setdefault(leaf._holder, Owner(place, prefix)), position
            position += leaf._positions
        return Scope(mode, data, self._layout, places)

    def _traced(self, mode: Mode) -> Traced:
        graphs = self._cache.graphs
        if (traced := graphs.get(mode)) is None:
            scope = self._new_scope(mode, self._placeholders(mode))
            shapes = {name: array.shape for name, array in self._named_weights().items()}
            traced = Traced(scope, self._outputs(scope), shapes)
            if len(graphs) >= MAX_GRAPHS:
                graphs.clear()
            graphs[mode] = traced
        return traced

    def _flows(self) -> set[Flow]:
        return self._traced(self._usual_mode()).flows

    def _graph_for(self, given: Arrays, batch: Batch, trains: bool = False) -> Traced:
        """The graph for these inputs, once any token ids among them are checked."""
        x, checkpoints = given["x"], bool(batch.checkpoint)
        dtype = self.dtype or (FLOAT32 if self.takes_tokens else x.dtype)
        mode = Mode(dtype, self._isa, x.shape[2:], tuple(given), trains, checkpoints)
        traced = self._traced(mode)
        if traced.scope.tokens:
            traced.check_tokens(given, batch)
        if traced.scope.steps_to_fold and not checkpoints:
            least = traced.scope.steps_to_fold.items()
            if axes := [axis for axis, n in least if batch.size * batch.steps_on(axis) >= n]:
                return self._traced(mode._replace(folded=tuple(axes)))
        return traced

    def _values(
        self, traced: Traced, snapshot: Snapshot, given: Arrays, state: State, single: bool
    ) -> Values:
        """What a call starts from: the weights, the inputs and the initial state."""
        values, scope = traced.weights(snapshot).copy(), traced.scope
        for name, array in given.items():
            x = scope.inputs[name]
            # A plan holds the one token id of a whole sequence as a float.
            values[x] = array if x.rows >= Rows.STEP else array.astype(scope.mode.dtype, copy=False)
        levels = self._layout.read("state", state, len(given["x"]), single)[1]
        values.update(zip(scope.initial, levels, strict=True))
        return values

    def _final_state(self, traced: Traced, values: Values, size: int, single: bool) -> State:
        """Room for it, which the plans then fill."""
        state, levels = self._layout.read("state", None, size, single)
        values.update(zip(traced.final, levels, strict=True))
        return state

    def _infer(
        self, given: Arrays, state: State, batch: Batch, layout: Layout
    ) -> tuple[Any, State]:
        traced, snapshot = self._graph_for(given, batch), self._snapshot()
        values = self._values(traced, snapshot, given, state, layout.is_single)
        state = self._final_state(traced, values, batch.size, layout.is_single)
        if not traced.infer(values, batch) and len(given) == len(traced.inputs):
            calls, plan = self._cache.calls, traced.whole.signature.plan
            last = calls.signature
            if last is None or last.snapshot is not snapshot or last.plan is not plan:
                bound = traced.bound(snapshot)
                calls.use(bound, self._layout.form, self.uses_time, not self.batch_first)
        return layout.results(traced.outputs, values), state

    def _train(
        self, given: Arrays, state: State, batch: Batch, layout: Layout, rng: Any
    ) -> tuple[Any, State, Backward]:
        traced, trainer = self._graph_for(given, batch, trains=True), self._cache.trainer
        if batch.checkpoint is True and traced.is_small(batch):
            return self._train(given, state, batch._replace(checkpoint=False), layout, rng)
        values = self._values(traced, self._snapshot(), given, state, layout.is_single)
        # A folded graph serves every larger batch too.
        least = batch.size * batch.steps if traced.scope.mode.folded else 1
        if trainer is None or trainer.traced is not traced or least < trainer.least_rows:
            trainer = self._cache.trainer = Trainer(
                traced, self._layout, batches, not self.batch_first, least, traced.unfolded_rows
            )
        return trainer.forward(self, values, batch, layout, rng)

    def _learn_statistics(
        self, measured: list[tuple[Statistics, Array]], frozen: Collection[str]
    ) -> None:
        """It empties the list, so that a batch counts once however often its backward runs."""
        while measured:
            with update_lock:
                packing, tape = measured.pop(0)
                moved = packing.moved(self._snapshot().weights, tape)
                self._adopt({name: own for name, own in moved.items() if name not in frozen})

    def _resamples(self) -> bool:
        """Whether its streams are those of graph/rates.py."""
        return Flow.ALL_STEPS in self._stream_graph(resamples=True).flows

    def _stream_graph(self, folds: bool = False, resamples: bool = False) -> Traced:
        if self.dtype is None or not (self.takes_tokens or self.input_size):
            raise ValueError("a stream needs a model with weights that fix its width and dtype")
        traced = self._traced(mode := self._usual_mode(streams=True))
        for flow, kind in ((Flow.BOTH, "bidirectional"), (Flow.REVERSE, "reverse")):
            if flow in traced.flows:
                raise ValueError(
                    f"a {kind} model cannot stream: its outputs depend on future steps"
                )
        for node in traced.whole.nodes if Flow.ALL_STEPS in traced.flows else ():
            if node.kernel.flow == Flow.ALL_STEPS and not (resamples and is_causal_window(node)):
                raise ValueError(f"this model cannot stream: {_obstacle(node)}")
        if folds and traced.scope.steps_to_fold:
            return self._traced(mode._replace(folded=(Rows.STEP,)))
        return traced

    def _start_stream(self, state: State) -> tuple[Array, Latest | None, Shapes | None]:
        """A flat state, and as much of `Stepping` as is known before the first input."""
        self._stream_graph()
        return self._layout.flat(state), self._cache.steps, None

    def _stream_state(self, flat: Array, shapes: Shapes | None) -> State:
        return self._layout.public(flat)

    def _read_call(self, name: str, x: Any, streams: int | None) -> Arrays:
        """For the cutter: the inputs of one stream, or of so many, checked and by name."""
        raise NotImplementedError

    def _read_step(self, name: str, x: Any, leading: tuple[int | str, ...]) -> Any:
        """`leading` are the axes of `x` in front of one step's. "time" stands for any size."""
        if self.takes_tokens:
            x, axes = as_integers(name, x), leading
        else:
            x = as_floats(name, x, self.dtype)
            axes = (*leading, *(self.input_shape or [self.input_size or 0]))
        is_chunk = leading == ("time",)
        if x.ndim != len(axes) or x.shape[is_chunk:] != axes[is_chunk:]:
            expected = str(axes).replace("'", "")
            raise ValueError(f"{name} must have shape {expected}, got {x.shape}")
        return x if is_chunk else np.array(x, order="C", copy=None)

    def _stepping(
        self,
        name: str,
        x: Any,
        leading: tuple[int | str, ...],
        shapes: Shapes | None,
        snapshot: Snapshot | None = None,
    ) -> Stepping:
        x = self._read_step(name, x, leading)
        latest, snapshot = self._cache.steps, snapshot or self._snapshot()
        if (signature := latest.signature) is None or signature.snapshot is not snapshot:
            latest.use(signature := self._stream_graph().bound(snapshot))
        for port in signature.inputs if signature.tokens else ():
            if port.tokens:
                ids = x[port.name] if type(x) is dict else x
                ids = ids.reshape((1, -1) if leading == ("time",) else (-1, 1))
                check_tokens(port.name, ids, port.tokens, None)
        return Stepping(signature, x, latest)

    def _run_steps(self, signature: Signature, x: Any, state: Array) -> Any:
        """A long chunk goes in windows, so `state` may move on before an error."""
        named = x if type(x) is dict else {signature.inputs[0].name: x}
        size = max(signature.most_rows, windows.MIN_WINDOW_STEPS)

        def run(window: slice, state: Array) -> Any:
            pieces = {name: np.array(own[window], order="C") for name, own in named.items()}
            return signature.steps(pieces, state)

        if (count := len(next(iter(named.values())))) <= size:
            # Without steps, a state that an input gives has not yet begun.
            return run(slice(None), state if count else state.copy())
        ports = signature.outputs[: len(signature.outputs) - signature.states]
        ys = {port.name: np.empty((count, *port.shape), port.dtype) for port in ports}
        for start in range(0, count, size):
            own = run(window := slice(start, start + size), state)
            for name, y in ys.items():
                y[window] = own[name] if len(ys) > 1 else own
        return ys if len(ys) > 1 else ys.popitem()[1]


def _obstacle(node: Node) -> str:
    if is_causal_window(node):
        return 'this use needs a step out for each step in, as padding="causal" in a Conv1D gives'
    if issubclass(node.kernel.job, WindowJob):
        return 'a layer looks ahead or needs the last step; padding "causal" and "valid" do neither'
    return "it pools or reorders a whole sequence"
