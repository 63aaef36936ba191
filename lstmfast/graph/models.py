"""From a model's layers to its graph, and from a call to the plans that run it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .. import _runtime
from .._calls import Latest, Signature
from .._snapshots import Holder, Snapshot, swap
from ..checks import FLOAT32, Array, Arrays, Shapes, as_floats, as_integers, check_tokens
from . import steps, windows
from .batches import Batch, Interface, Layout, dropout_key, read_gradient, with_dense_steps
from .gradients import Source
from .scopes import Mode, Scope
from .sections import Section, Values, distinct
from .stages import Stages
from .states import Declaration, State, StateLayout
from .steps import Flow
from .values import Rows, Value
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
    ) -> tuple[Array | None, State, Arrays]:
        """From the gradients of `y` and the final state to those of `x`, the initial state and
        the parameters. Parameters named in `frozen` are left out, and their work is skipped.
        Without `input_grad` or `state_grad`, that gradient is None and may be skipped too.
        """


class Traced:
    """A model's graph in one mode, and its sections. It holds neither the model nor its weights."""

    def __init__(self, scope: Scope, y: Value, shapes: Shapes) -> None:
        self.scope, self.shapes, self.x = scope, shapes, scope.inputs["x"]
        self.final = scope.final[: len(scope.initial)]
        self.y = distinct(y) if y in self.final else steps.unpadded(y)
        inputs = [*scope.inputs.values(), *scope.drawn, *scope.initial]
        self.whole = Section(inputs, [self.y, *self.final], scope.target, len(self.final))
        self.flows = {node.kernel.flow for node in self.whole.nodes}
        along = [value for value in self.whole.order if value.rows >= Rows.STEP]
        self._axes = {Rows.STEP, *[value.rows for value in along]}
        self._widest = max(value.size for value in (self.x, *along))
        self._pixels = max(node.kernel.pixels for node in self.whole.nodes)
        self._gains_from_windows = sum(value.primitive != "result" for value in along) > 1
        floats = [self.x] if self.x.dtype != steps.TOKENS else []
        self._wanted: list[list[frozenset[Source]]] = [
            [frozenset([*self.whole.packings, *x, *states]) for states in ([], scope.initial)]
            for x in ([], floats)
        ]
        self._sections = {("", False): self.whole}

    @property
    def window_rows(self) -> int:
        if not self._gains_from_windows:
            return sys.maxsize
        return windows.window_rows(self._widest, self._pixels)

    def section(self, outputs: str = "", is_cut: bool = False) -> Section:
        """From the inputs to the values of this name, or else to the output and the state."""
        if (section := self._sections.get((outputs, is_cut))) is None:
            inputs, scope = self.whole.inputs, self.scope
            own = scope.named[outputs] if outputs else self.whole.outputs
            section = self._sections[outputs, is_cut] = (
                windows.Chain(inputs, own, scope.target, scope.mode.checkpoints)
                if is_cut
                else Section(inputs, own, scope.target)
            )
        return section

    def step(self, inputs: str, outputs: str) -> Section:
        """Between the values of these names: one output, and then the state."""
        if (section := self._sections.get((outputs, False))) is None:
            before, after = self.scope.named[inputs], self.scope.named[outputs]
            section = Section(before, after, self.scope.target, len(after) - 1)
            self._sections[outputs, False] = section
        return section

    def infer(self, values: Values, batch: Batch, outputs: str = "") -> bool:
        """Returns whether the call was so long that it ran in windows."""
        longest, rows = max(map(batch.steps_on, self._axes)), self.window_rows
        is_cut = longest > windows.MIN_WINDOW_STEPS and longest * batch.size > rows
        self.section(outputs, is_cut).infer(
            values, batch._replace(window_rows=rows) if is_cut else batch
        )
        return is_cut

    def wanted(self, of_x: bool, of_state: bool, frozen: Collection[str]) -> frozenset[Source]:
        """What backward is to find the gradients of."""
        wanted = self._wanted[bool(of_x)][bool(of_state)]
        if frozen:
            return wanted - {p for p in self.whole.packings if all(n in frozen for n in p.names)}
        return wanted

    def bound(self, snapshot: Snapshot) -> Signature:
        """For compiled calls, which leave to Python those that need windows or a folded graph."""
        unfolded = [least - 1 for least in self.scope.steps_to_fold.values()]
        most_rows = min([self.window_rows, *([] if self.scope.mode.streams else unfolded)])
        weights = self.weights(snapshot)
        return self.whole.signature.bound(snapshot, weights, most_rows, self.scope.tokens)

    def weights(self, snapshot: Snapshot) -> Values:
        if (prepared := snapshot.prepared.get(self)) is None:
            prepared = {
                packing: packing.prepare(snapshot.weights) for packing in self.whole.packings
            }
            if prepared:
                snapshot.prepared[self] = prepared
        return prepared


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
        # What compiled code tries first, for calls and for streams.
        self.calls, self.steps = Latest(), Latest()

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
    _isa: str
    _holder: Holder
    _cache: Cache

    def __init__(self) -> None:
        vars(self).update(_isa=_runtime.current_isa(), _holder=Holder(Weights({})), _cache=Cache())

    def _leaves(self) -> Sequence[tuple[str, Runnable]]:
        """The layers that do the work, each with the prefix of its parameters' names."""
        return (("", self),)

    def _declare_state(self) -> Declaration:
        return type(self).__name__

    def _build(self, x: Value, scope: Scope) -> Value:
        """Add a leaf's nodes to the graph, and return its output."""
        raise NotImplementedError

    def _compose(self, x: Value, scope: Scope, prefix: str = "") -> Value:
        for own, leaf in self._leaves():
            scope.enter(prefix + own)
            x = leaf._build(x, scope)
        return x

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
        return {
            prefix + name: array
            for (prefix, _), weights in zip(self._leaves(), self._snapshot().weights, strict=True)
            for name, array in weights.arrays.items()
        }

    def _at_one_moment(self, read: Callable[[], Result]) -> Result:
        """What `read` gives with no update in the middle. After a signal handler's, it reruns."""
        with update_lock:
            while True:
                snapshot, result = self._snapshot(), read()
                if snapshot.is_current():
                    return result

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

    def _traced(self, mode: Mode) -> Traced:
        graphs = self._cache.graphs
        if (traced := graphs.get(mode)) is None:
            places, position = {}, 0
            for place, (prefix, leaf) in enumerate(self._leaves()):
                places[prefix] = Owner(place, prefix), position
                position += leaf._positions
            scope = Scope(mode, self.takes_tokens, self._layout, places)
            shapes = {name: array.shape for name, array in self._named_weights().items()}
            traced = Traced(scope, self._compose(scope.inputs["x"], scope), shapes)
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
            check_tokens("x", x, traced.scope.tokens, batch.lengths)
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
            values[scope.inputs[name]] = array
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
    ) -> tuple[Array, State]:
        traced, snapshot = self._graph_for(given, batch), self._snapshot()
        values = self._values(traced, snapshot, given, state, layout.is_single)
        state = self._final_state(traced, values, batch.size, layout.is_single)
        if not traced.infer(values, batch) and len(given) == 1:
            calls, plan = self._cache.calls, traced.whole.signature.plan
            last = calls.signature
            if last is None or last.snapshot is not snapshot or last.plan is not plan:
                bound = traced.bound(snapshot)
                calls.use(bound, self._layout.form, self.uses_time, not self.batch_first)
        return layout.to_caller(values[traced.y], self.pools), state

    def _train(
        self, given: Arrays, state: State, batch: Batch, layout: Layout, rng: Any
    ) -> tuple[Array, State, Backward]:
        traced, single = self._graph_for(given, batch, trains=True), layout.is_single
        values, scope = self._values(traced, self._snapshot(), given, state, single), traced.scope
        state = self._final_state(traced, values, batch.size, single)
        if scope.is_random:
            batch = batch._replace(key=dropout_key(rng))
            values |= {value: draw(given["x"], batch.key) for value, draw in scope.drawn.items()}
        section_backward = traced.section("", scope.mode.checkpoints).forward(values, batch)
        y = layout.to_caller(values[traced.y], self.pools)
        shape, dtype, states = y.shape, scope.mode.dtype, self._layout
        pools, frame = self.pools, traced.y.shape if traced.y.ndim > 1 else None

        def backward(
            dy: Any,
            dstate: State = None,
            input_grad: bool = True,
            *,
            frozen: Collection[str] = (),
            state_grad: bool = True,
        ) -> tuple[Array | None, State, Arrays]:
            dy = layout.to_plan(with_dense_steps(read_gradient(dy, shape, dtype), frame), pools)
            dstate, levels = states.read("dstate", dstate, batch.size, single)
            seeds = dict(zip(traced.final, levels, strict=True))
            seeds[traced.y] = dy
            sums: Arrays = {}
            found = section_backward(seeds, traced.wanted(input_grad, state_grad, frozen), sums)
            for level, value in zip(levels, scope.initial, strict=True) if state_grad else ():
                level[...] = found[value]
            # Weights that only a loss reads, such as a CRF's, have a gradient of zero here.
            grads = {
                name: sums[name] if name in sums else np.zeros(own, dtype)
                for name, own in traced.shapes.items()
                if name not in frozen
            }
            dx = layout.to_caller(found[traced.x]) if traced.x in found else None
            return dx, dstate if state_grad else None, grads

        return y, state, backward

    def _stream_graph(self, folds: bool = False) -> Traced:
        if self.dtype is None or not (self.takes_tokens or self.input_size):
            raise ValueError("a stream needs a model with weights that fix its width and dtype")
        traced = self._traced(mode := self._usual_mode(streams=True))
        for flow, kind in ((Flow.BOTH, "bidirectional"), (Flow.REVERSE, "reverse")):
            if flow in traced.flows:
                raise ValueError(
                    f"a {kind} model cannot stream: its outputs depend on future steps"
                )
        if Flow.ALL_STEPS in traced.flows:
            raise ValueError("this model cannot stream: it pools or reorders a whole sequence")
        if folds and traced.scope.steps_to_fold:
            return self._traced(mode._replace(folded=(Rows.STEP,)))
        return traced

    def _start_stream(self, state: State) -> tuple[Array, Latest | None, Shapes | None]:
        """A flat state, and as much of `Stepping` as is known before the first input."""
        self._stream_graph()
        return self._layout.flat(state), self._cache.steps, None

    def _stream_state(self, flat: Array, shapes: Shapes | None) -> State:
        return self._layout.public(flat)

    def _stepping(
        self, name: str, x: Any, leading: tuple[int | str, ...], shapes: Shapes | None
    ) -> Stepping:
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
        latest, snapshot = self._cache.steps, self._snapshot()
        if (signature := latest.signature) is None or signature.snapshot is not snapshot:
            latest.use(signature := self._stream_graph().bound(snapshot))
        if signature.tokens:
            check_tokens("x", x.reshape((1, -1) if is_chunk else (-1, 1)), signature.tokens, None)
        return Stepping(signature, x if is_chunk else np.array(x, order="C", copy=None), latest)

    def _run_steps(self, signature: Signature, x: Any, state: Array) -> Any:
        """A long chunk goes in windows, so `state` may move on before an error."""
        size, port = max(signature.most_rows, windows.MIN_WINDOW_STEPS), signature.outputs[0]
        if len(x) <= size:
            return signature.steps(np.array(x, order="C"), state)
        y = np.empty((len(x), *port.shape), port.dtype)
        for start in range(0, len(x), size):
            piece = np.array(x[start : start + size], order="C")
            y[start : start + size] = signature.steps(piece, state)
        return y
