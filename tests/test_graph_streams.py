"""A `Graph` streams as layers do, and says what it cannot do."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from support import assert_close, assert_same, generator

import lstmfast as lf
from lstmfast.graph.moves import take
from lstmfast.graph.primitives import apply
from lstmfast.graph.tracing import Declared
from lstmfast.layers import ImportedGraph

ROWS = Declared(("batch", 3), np.dtype(np.float32))


class Leaky:
    """next = w · h + x · gain, with the outputs tanh(next) and, if there is a gain, h."""

    def __init__(self, has_gain, fixed):
        self.inputs = {"x": ROWS, "h": ROWS} | ({"gain": ROWS} if has_gain else {})
        self.outputs = {"y": ROWS, "next": ROWS} | ({"old": ROWS} if has_gain else {})
        self.fixed = fixed

    def bind(self, weights):
        def trace(inputs):
            x = apply("multiply", inputs["x"], inputs.get("gain", 1))
            after = apply("multiply_add", weights["w"], inputs["h"], x)
            return {"y": apply("tanh", after), "next": after, "old": inputs["h"]}

        return trace


def graph_of(has_gain=False, fixed=()):
    return ImportedGraph(
        Leaky(has_gain, fixed), state={"next": "h"}, parameters={"w": np.full(3, 0.5)}
    )


def expected(x, w=0.5):
    """For steps on the first axis."""
    h = np.zeros_like(x[0])
    return np.tanh([h := w * h + step for step in x])


X = generator("graph streams").standard_normal((6, 4, 2, 3)).astype("f")


def test_steps_chunks_and_many_streams_agree():
    graph = graph_of()
    streams = [graph.stream() for _ in range(4)]
    first = np.stack([stream.step(x) for stream, x in zip(streams[:2], X[0], strict=False)])
    found = [np.concatenate([first, lf.step_many(streams[2:], X[0, 2:])])]
    found += [lf.step_many(streams, X[1].tolist()), lf.step_many(streams, X[2])]
    rest = np.stack([stream.run(X[3:, row]) for row, stream in enumerate(streams)], axis=1)
    assert_close(np.concatenate([found, rest]), expected(X), 1e-6)


def test_a_step_is_one_compiled_call(monkeypatch):
    stream, out = graph_of().stream(), np.empty((2, 3), "f")
    stream.step(X[0, 0])
    monkeypatch.setattr(lf.Stream, "_step_in_general", None)
    stream.step(X[1, 0])
    assert stream.step(X[2, 0], out=out) is out
    assert_close(out, expected(X[:3, 0])[-1], 1e-6)


def test_several_inputs_and_outputs_go_by_name():
    graph, feeds = graph_of(True), {"x": X[:3, 0], "gain": X[:3, 1]}
    ran, stream = graph.stream().run(feeds), graph.stream()
    assert_close(ran["y"], expected(X[:3, 0] * X[:3, 1]), 1e-6)
    out = {name: np.empty((2, 3), "f") for name in ran}
    for step in range(3):
        assert stream.step({name: x[step] for name, x in feeds.items()}, out=out) is out
        assert_same(out, {name: y[step] for name, y in ran.items()})
    many = lf.step_many([graph.stream() for _ in range(3)], feeds)
    assert_close(many, {"y": np.tanh(X[:3, 0] * X[:3, 1]), "old": 0 * X[:3, 0]}, 1e-6)


def test_many_streams_share_an_input_that_the_plan_is_made_for():
    graph, gain = graph_of(True, ["gain"]), np.full((4, 2, 3), 2, "f")
    streams = [graph.stream() for _ in range(4)]
    found = [lf.step_many(streams, {"x": x, "gain": gain})["y"] for x in X[:2]]
    with pytest.raises(ValueError, match="rows must all be equal"):
        lf.step_many(streams, {"x": X[2], "gain": X[2]})
    found.append(lf.step_many(streams, {"x": X[2] * 2, "gain": gain / 2})["y"])
    assert_close(np.stack(found), expected(2 * X[:3]), 1e-6)


@pytest.mark.parametrize("done", [0, 2])
def test_copies_go_on_from_the_same_state(done):
    stream = graph_of().stream()
    for x in X[:done, 0]:
        stream.step(x)
    twins = [stream.copy(), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    twins += [stream.model.stream(stream.state)] if done else []
    for own in (*twins, stream):
        assert_close(own.run(X[done:, 0]), expected(X[:, 0])[done:], 1e-6)
    stream.reset()
    assert_close(stream.run(X[:, 1]), expected(X[:, 1]), 1e-6)


def test_a_stream_follows_new_weights():
    stream = graph_of().stream()
    stream.step(X[0, 0])
    stream.model.load_parameters({"w": np.full(3, 2.0)})
    assert_close(stream.step(X[1, 0]), expected(X[:2, 0], 2)[1], 1e-6)


MISTAKES = {
    "narrow step": lambda s: s.step(np.ones((2, 4))),
    "another batch": lambda s: s.step(np.ones((5, 3), "f")),
    "unknown input": lambda s: s.step({"z": X[0, 0]}),
    "short out": lambda s: s.step(X[0, 0], out=np.empty(3, "f")),
    "step as a chunk": lambda s: s.run(X[0, 0]),
    "too few rows": lambda s: lf.step_many([s, s.copy()], X[0, :1]),
    "two models": lambda s: lf.step_many([s, graph_of().stream()], X[0, :2]),
    "two shapes": lambda s: lf.step_many([s, s.model.stream(np.ones((5, 3)))], X[0, :2]),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_leaves_the_stream_as_it_was(mistake):
    stream = graph_of().stream()
    stream.step(X[0, 0])
    with pytest.raises(ValueError, match=r"must|cannot take|not an input"):
        mistake(stream)
    assert_close(stream.run(X[1:, 0]), expected(X[:, 0])[1:], 1e-6)


class Counter:
    """Looks up `ids` in the weight, and adds them to a state of integers."""

    def __init__(self):
        integers = Declared(("batch",), np.dtype(np.int64))
        self.inputs = {"ids": integers, "total": integers}
        self.outputs = {"y": Declared(("batch",), np.dtype(np.float32)), "next": integers}
        self.fixed = ()

    def bind(self, weights):
        return lambda inputs: {
            "y": take(weights["w"], inputs["ids"], 0),
            "next": apply("add", inputs["total"], inputs["ids"]),
        }


def counter():
    return ImportedGraph(Counter(), state={"next": "total"}, parameters={"w": np.ones(3)})


FIRST_STEPS = {
    "step": lambda stream, ids: stream.step(ids),
    "run": lambda stream, ids: stream.run([ids]),
    "step_many": lambda stream, ids: lf.step_many([stream], [ids]),
}


@pytest.mark.parametrize("advance", FIRST_STEPS.values(), ids=FIRST_STEPS)
def test_a_first_step_that_fails_gives_the_state_no_shape(advance):
    stream = counter().stream()
    with pytest.raises(ValueError, match="an index"):
        advance(stream, [7, 7])
    advance(stream, [2])
    assert stream.state.tolist() == [2]


def test_a_state_of_integers_is_refused_if_it_would_be_rounded():
    assert counter().stream([2**24 - 1]).state.tolist() == [2**24 - 1]
    with pytest.raises(ValueError, match=r"'total' must hold integers.*got 16777217"):
        counter().stream([2**24 + 1])


@pytest.mark.parametrize("advance", FIRST_STEPS.values(), ids=FIRST_STEPS)
def test_a_count_stops_with_an_error_before_it_would_be_rounded(advance):
    stream = counter().stream([2**24 - 3])
    advance(stream, [2])
    with pytest.raises(ValueError, match=r"reached 2²⁴.*float64"):
        advance(stream, [2])
    assert stream.state.tolist() == [2**24 - 1]


def test_an_idle_stream_does_not_keep_replaced_weights():
    stream = graph_of().stream()
    stream.step(X[0, 0])
    replaced = weakref.ref(stream.model.parameters()["w"].base)
    stream.model.load_parameters({"w": np.full(3, 2.0)})
    assert replaced() is None


REFUSED = {
    "Sequential": lambda graph: lf.Sequential(graph, lf.Dense(3, 1)),
    "Seq2Seq": lambda graph: lf.Seq2Seq(graph, lf.GRU(3, 3), 2),
    "generate": lambda graph: lf.generate(graph, [0], 1),
    "lengths": lambda graph: graph(X[0, 0], lengths=[1, 1]),
}


@pytest.mark.parametrize("action", REFUSED.values(), ids=REFUSED)
def test_what_needs_layers_is_refused_by_name(action):
    with pytest.raises((TypeError, ValueError), match="a Graph"):
        action(graph_of())
