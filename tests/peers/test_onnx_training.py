"""Imported graphs train: their gradients agree with PyTorch and with finite differences."""

import copy
import io
import os
import warnings

import numpy as np
import pytest
from onnx_models import RandomModel, helper, model_of
from support import assert_close, generator
from test_onnx_graphs import detector, feeds_for

import lstmfast as lf
from lstmfast.graph import sections

pytestmark = pytest.mark.peer

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 40))


def named(names, value):
    return value if isinstance(value, dict) else dict.fromkeys(names, value)


def assert_agrees_with_differences(graph, x, state=None, note=None):
    """In one random direction for the inputs and the state, and in one for the weights."""
    rng = generator()

    def joined(y, state):
        return named(graph.outputs, y) | named(graph.states, state)

    *results, backward = graph.forward(x, state)
    expected = joined(*graph(x, state))
    for name, y in joined(*results).items():
        np.testing.assert_allclose(y, expected[name], 1e-9, 1e-11, strict=True)
    seeds = {name: rng.normal(size=y.shape) for name, y in expected.items()}
    sides = [{name: seeds[name] for name in side} for side in (graph.outputs, graph.states)]
    dx, dstate, grads = backward(*sides)
    x, state, weights = named(graph.inputs, x), named(graph.states, state), graph.parameters()
    grads = {name: grads[name] for name in grads if name not in graph._untrained()}
    for found in (named(graph.inputs, dx) | named(graph.states, dstate), grads):
        ways = {name: rng.normal(size=g.shape) for name, g in found.items() if g is not None}

        def loss(step, ways=ways):
            def moved(arrays):
                return {k: v + step * ways[k] if k in ways else v for k, v in arrays.items()}

            graph.load_parameters(moved(weights))
            outputs = joined(*graph(moved(x), moved(state) or None))
            return sum(np.sum(y * seeds[name]) for name, y in outputs.items())

        slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
        total = sum(np.sum(found[name] * way) for name, way in ways.items())
        assert total == pytest.approx(slope, rel=1e-5, abs=1e-5), note


@pytest.mark.parametrize("backend", ["packed", "blas"])
def test_random_files_agree_with_finite_differences(backend):
    for seed in range(backend == "blas", EXAMPLES, 2):
        drawn = RandomModel(seed)
        graph = lf.from_onnx(drawn.model, state={}, dtype="float64", backend=backend)
        assert_agrees_with_differences(graph, drawn.feeds["x"].astype("d"), note=seed)


def test_state_and_the_branch_that_an_input_chooses_get_gradients():
    graph = lf.from_onnx(detector(), state={"hn": "h"}, dtype="float64")
    for rate in (16000, 8000):
        feeds = feeds_for(rate=rate)
        x = {"x": feeds["x"].astype("d"), "rate": feeds["rate"]}
        assert_agrees_with_differences(graph, x, feeds["h"].astype("d"))
    y, _, backward = graph.forward(x)
    dx, _, grads = backward(np.ones_like(y))
    assert dx["rate"] is None
    assert sorted(g.any() for g in grads.values()) == [False, True, True, True]


def test_a_cell_on_tokens_takes_lengths_from_the_call():
    rng = generator()
    shapes = {"table": (5, 3), "W": (2, 16, 3), "R": (2, 16, 4), "B": (2, 32), "P": (2, 12)}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node(
            "LSTM", ["x", "W", "R", "B", "lengths", "", "", "P"], ["y", "h", "c"],
            direction="bidirectional", hidden_size=4,
        ),
    ]  # fmt: skip
    feeds = {"ids": rng.integers(5, size=(6, 3)), "lengths": np.array([6, 0, 2], np.int32)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    graph = lf.from_onnx(model_of(nodes, feeds, weights, "yhc"), state={}, dtype="float64")
    assert "looking up 5 tokens" in str(graph.plan(feeds))
    assert_agrees_with_differences(graph, feeds)
    with pytest.raises(ValueError, match="length must be from 0 to 6, got 7"):
        graph.forward(feeds | {"lengths": [7, 1, 1]})


def test_updates_cost_no_planning_and_leave_a_pending_backward_alone(monkeypatch):
    graph = lf.from_onnx(detector(), state={"hn": "h"}, constants={"rate": 16000})
    x, optimizer = feeds_for()["x"], lf.Adam(graph, lr=0.05)
    y, _, first = graph.forward(given := x.copy())
    dy, losses = y.copy(), []
    expected = first(dy)[2]
    given[:], y[:] = 0, 0
    monkeypatch.setattr(sections, "plan", None)
    monkeypatch.setattr(type(graph), "_plans", None)
    for _ in range(20):
        y, _, backward = graph.forward(x)
        loss, dy_now = lf.losses.mse(y, np.full_like(y, 0.5))
        optimizer.step(backward(dy_now)[2])
        losses.append(loss)
    assert losses[-1] < losses[0] / 10
    np.testing.assert_equal(first(dy)[2], expected)


def test_fixed_tables_are_not_trained_and_their_like_are():
    rng, (k, n) = generator(), np.ogrid[:16, :32]
    angles = 2 * np.pi * k * n / 32
    tables = {
        "fourier": np.vstack([np.cos(angles), -np.sin(angles)]) * np.hanning(32),
        "in turn": np.stack([np.cos(angles), np.sin(angles)], 1).reshape(32, 32),
        "cosines": np.cos(np.pi * k * (n + 0.5) / 32) * np.where(k, 1, 0.5**0.5),
        "filters": np.maximum(0, 1 - np.abs(n - 2 * k) / 3),
    }
    pruned = rng.normal(size=(16, 32)) * (rng.random((16, 32)) < 0.1)
    learnt = {"pruned": pruned, "eye": np.eye(32), "zeros": 0 * angles, "ones": 1 + 0 * angles}
    learnt["part of an eye"] = np.eye(16, 32)
    matrices = {name: own.T.astype("f") for name, own in (tables | learnt).items()}
    nodes = [helper.make_node("MatMul", ["x", name], [f"by {name}"]) for name in matrices]
    x = rng.normal(size=(2, 32)).astype("f")
    graph = lf.from_onnx(model_of(nodes, {"x": x}, matrices, [f"by {k}" for k in matrices]))
    y, _, backward = graph.forward(x)
    lf.SGD(graph).step(backward({name: own + 1 for name, own in y.items()})[2])
    moved = {name for name, own in graph.parameters().items() if (own != matrices[name]).any()}
    assert moved == learnt.keys()


def test_frozen_weights_and_unwanted_gradients_are_left_out():
    graph = lf.from_onnx(detector(), state={"hn": "h"}, constants={"rate": 8000})
    y, state, backward = graph.forward(feeds_for()["x"])
    every = backward(y, state)[2]
    for name in every:
        *others, grads = backward(y, state, False, frozen=every.keys() - {name}, state_grad=False)
        assert others == [None, None] and list(grads) == [name]
        assert_close(grads[name], every[name])
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 4\)"):
        backward(y.T)
    with pytest.raises(ValueError, match=r"dy must be among \['y'\], got 'z'"):
        backward({"z": y})


def test_statistics_and_scales_stay_as_they_are_even_under_weight_decay():
    x = generator().normal(size=(2, 3, 4)).astype("f")
    weights = {name: np.full(3, 0.5, "f") for name in ("scale", "bias", "mean", "variance")}
    nodes = [
        helper.make_node("BatchNormalization", ["x", *weights], ["normal"]),
        helper.make_node("Resize", ["normal", "", "factors"], ["y"]),
    ]
    weights["factors"] = np.array([1, 1, 2], "f")
    graph = lf.from_onnx(model_of(nodes, {"x": x}, weights, "y"), state={})
    y, _, backward = graph.forward(x)
    lf.SGD(graph, lr=0.01, weight_decay=1).step(backward(y)[2])
    moved = [name for name, w in graph.parameters().items() if (w != weights[name]).any()]
    assert moved == ["scale", "bias"]
    graph.load_parameters(weights | {"factors": [1, 1, 3]})
    assert graph.forward(x)[0].shape == (2, 3, 12)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-5), ("float64", 1e-11)])
def test_all_gradients_of_a_branching_module_match_pytorch(dtype, bound):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.slope = nn.Conv1d(3, 8, 3, padding=1), nn.PReLU()
            self.gru = nn.GRU(8, 4, 2, batch_first=True, bidirectional=True)
            self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 1)

        def forward(self, x, h):
            z = self.slope(self.conv(x)).transpose(1, 2)
            both, h = self.gru(z, h)
            return self.head(self.lstm(z + both)[0] * both), h

    torch.manual_seed(0)
    module, file = Branching().to(getattr(torch, dtype)), io.BytesIO()
    given = [torch.randn(shape).to(module.head.bias) for shape in [(2, 3, 7), (4, 2, 4)]]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, tuple(given), file, input_names=["x", "h"], output_names=["y", "hn"],
            do_constant_folding=False, dynamo=False,
        )  # fmt: skip
    graph = lf.from_onnx(file.getvalue(), state={"hn": "h"})
    y, h, backward = graph.forward(*[x.numpy() for x in given])
    dx, dh, grads = backward(np.cos(y), np.cos(h))
    sum(y.sin().sum() for y in module(*[x.requires_grad_() for x in given])).backward()
    expected = dict(module.named_parameters(), x=given[0], h=given[1])
    for name, tensor in expected.items():
        found = (grads | {"x": dx, "h": dh})[name]
        np.testing.assert_allclose(found, tensor.grad.numpy(), bound, bound, err_msg=name)


def first_update(graph, x, y, **options):
    """The loss and the gradients that `fit` finds for one batch."""
    graph = copy.deepcopy(graph)
    before, optimizer = graph.parameters(), lf.SGD(graph, lr=1)
    history = lf.fit(graph, x, y, optimizer=optimizer, progress=False, **options)
    return history["loss"][0], {k: before[k] - w for k, w in graph.parameters().items()}


def detector_for(batch):
    model = detector()
    if batch:
        for entry, axis in ((model.graph.input[0], 0), (model.graph.input[1], 1)):
            entry.type.tensor_type.shape.dim[axis].dim_value = batch
    return lf.from_onnx(model, state={"hn": "h"}, constants={"rate": 8000}, dtype="float64")


@pytest.mark.parametrize("layout", ["free batch", "batch of one", "whole calls"])
def test_fit_carries_the_state_and_its_gradient_through_a_samples_calls(layout):
    graph, rng = detector_for(layout == "batch of one" and 1), generator()
    x, y, lengths = rng.normal(size=(3, 4, 2, 5)), rng.normal(size=(3, 4, 4)), [4, 0, 2]
    x[1:, 2:] = np.nan
    total, expected = 0, dict.fromkeys(graph.parameters(), 0)
    for sample, length in enumerate(lengths):
        state, dstate, calls = None, None, []
        for step in range(length):
            output, state, backward = graph.forward(x[sample, step][None], state)
            calls.append((backward, output - y[sample, step]))
        for backward, error in reversed(calls):
            _, dstate, grads = backward(2 * error / 24, dstate)
            total += np.sum(error**2) / 24
            expected = {name: expected[name] + grads[name] for name in grads}
    x, y = (a[:, :, None] if layout == "whole calls" else a for a in (x, y))
    assert_close(first_update(graph, x, y, lengths=lengths), (total, expected), 1e-11)
    assert lf.evaluate(graph, x, y, lengths=lengths, truncate=1) == pytest.approx(total)


def test_a_quantized_graph_is_scored_on_its_own_outputs():
    rng = generator()
    x, weights = (
        rng.normal(size=(3, 2, 128)).astype("f"),
        {"W": rng.normal(size=(128, 128)).astype("f")},
    )
    model = model_of([helper.make_node("MatMul", ["x", "W"], ["y"])], {"x": x[:1, 0]}, weights, "y")
    graph = lf.from_onnx(model, state={})
    rounded = lf.quantize(graph, "int16")
    y = np.array([[rounded(step[None])[0][0] for step in sample] for sample in x])
    assert lf.evaluate(rounded, x, y) == 0 < lf.evaluate(graph, x, y)


def test_fit_never_takes_a_time_axis_for_the_samples():
    model = lf.GRU(2, 3, batch_first=False, seed=0)
    graph = lf.from_onnx(lf.to_onnx(model, lengths=False, state=False), state={})
    x, y = generator().normal(size=(4, 5, 2)), generator().normal(size=(4, 5, 3))
    with pytest.raises(ValueError, match="an axis of samples in front"):
        lf.fit(graph, x, y, progress=False)
    expected = lf.evaluate(model, x.swapaxes(0, 1), y.swapaxes(0, 1))
    assert lf.evaluate(graph, x[:, :, None], y[:, :, None]) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("last", "loss"), [("Sigmoid", "binary_cross_entropy"), ("Softmax", "cross_entropy")]
)
def test_a_loss_on_logits_sees_through_a_files_last_activation(last, loss):
    x, weights = generator().normal(size=(6, 4)), {"W": generator().normal(size=(4, 3))}
    y = x[:, :3] > 0 if last == "Sigmoid" else x[:, :3].argmax(1)
    nodes = [helper.make_node("MatMul", ["x", "W"], ["z"]), helper.make_node(last, ["z"], ["p"])]
    found, expected = (
        first_update(
            lf.from_onnx(model_of(nodes, {"x": x[:1]}, weights, name), state={}), x, y, loss=loss
        )
        for name in "pz"
    )
    assert_close(found, expected, 1e-11)
