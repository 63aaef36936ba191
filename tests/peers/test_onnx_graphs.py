"""Whole ONNX files as a `Graph` and in an `InferenceSession`."""

import gc
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_models import helper, model_of, onnx, ort, run, runtime_session
from support import assert_close, generator

import lstmfast as lf
import lstmfast.onnx
from lstmfast import _runtime
from lstmfast.__main__ import main
from lstmfast.graph import tracing
from lstmfast.onnx import InferenceSession, SessionOptions

pytestmark = pytest.mark.peer

node, value = helper.make_node, helper.make_tensor_value_info


def detector():
    """A branch on `rate`, a convolution and a GRU, for any batch size and length."""
    rng = generator()

    def draw(name, *shape):
        return onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name)

    def branch(stride):
        # Both branches use the same names.
        nodes = [node("Conv", ["x", "conv.weight"], ["z"], strides=[stride], pads=[1, 1])]
        return helper.make_graph(
            nodes, "branch", [], [value("z", 1, None)], [draw("conv.weight", 5, 2, 3)]
        )

    nodes = [
        node("Constant", [], ["wide"], value_int=16000),
        node("Equal", ["rate", "wide"], ["is_wide"]),
        node("If", ["is_wide"], ["sums"], then_branch=branch(2), else_branch=branch(1)),
        node("Transpose", ["sums"], ["steps"], perm=[2, 0, 1]),
        node("GRU", ["steps", "__metadata__", "R%2E", "", "", "h"], ["all", "hn"], hidden_size=4),
        node("ReduceMax", ["all"], ["y"], axes=[0, 1], keepdims=0),
    ]
    state = [1, "batch", 4]
    graph = helper.make_graph(
        nodes,
        "detector",
        [value("x", 1, ["batch", 2, "time"]), value("h", 1, state), value("rate", 7, [])],
        [value("y", 1, ["batch", 4]), value("hn", 1, state)],
        [draw("__metadata__", 1, 12, 5), draw("R%2E", 1, 12, 4)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"hop": "256"})
    return model


def feeds_for(batch=2, time=9, rate=16000):
    rng = generator(batch, time)
    x, h = (rng.normal(size=shape).astype("f") for shape in [(batch, 2, time), (1, batch, 4)])
    return {"x": x, "h": h, "rate": np.array(rate)}


def test_an_input_that_decides_a_branch_gets_a_plan_for_each_value():
    session = InferenceSession(model := detector())
    for feeds in (feeds_for(), feeds_for(rate=8000), feeds_for(), feeds_for(1, 30)):
        assert_close(session.run(None, feeds), run(model, feeds), 2e-5)
        assert_close(session.run(["hn", "y"], feeds), run(model, feeds)[::-1], 2e-5)


def test_printing_shows_the_nodes_and_the_jobs():
    graph = lf.from_onnx(detector(), state={"hn": "h"})
    lines = str(graph).splitlines()
    assert lines[0].startswith("Graph(x: float32 (batch, 2, time), rate: int64 () → y:")
    assert "sums = If(is_wide)" in lines and sum("    " in line for line in lines) == 2
    jobs = str(graph.plan({"x": (1, 2, 9), "rate": 8000}))
    assert "product 9 × 6 × 5" in jobs and "recur gru [1, 9, 5]" in jobs


def test_a_repeated_call_takes_its_own_arguments():
    graph, feeds = lf.from_onnx(model := detector(), state={"hn": "h"}), feeds_for()
    h = feeds.pop("h")
    for state in (h, None, -h, h):
        wanted = run(model, feeds | {"h": 0 * h if state is None else state})
        assert_close(list(graph(feeds, state)), wanted, 2e-5)
    with pytest.raises(ValueError, match="'h' is not an input"):
        graph(feeds | {"h": h}, h)
    with pytest.raises(ValueError, match=r"state must have \['h'\]"):
        graph(feeds, {"x": h})


def test_constants_drop_the_other_branch_and_state_is_carried():
    graph = lf.from_onnx(model := detector(), state={"hn": "h"}, constants={"rate": 8000})
    assert list(graph.inputs) == ["x"] and len(graph.parameters()) == 3
    feeds, stream = feeds_for(rate=8000), graph.stream()
    feeds["h"][:] = 0
    for _ in range(3):
        y, feeds["h"] = run(model, feeds)
        assert_close(stream.step(feeds["x"]), y, 2e-5)


def test_a_part_lies_between_the_values_that_are_named():
    feeds, expected = feeds_for(), run(model := detector(), feeds_for())
    front, back = lf.from_onnx(model, outputs=["steps"]), lf.from_onnx(model, inputs=["steps"])
    assert (list(front.inputs), list(back.inputs)) == (["x", "rate"], ["steps", "h"])
    steps = front({name: feeds[name] for name in front.inputs})[0]
    assert_close(list(back({"steps": steps, "h": feeds["h"]})[0].values()), expected, 2e-5)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"outputs": ["absent"]}, ValueError, "no value 'absent'"),
        ({"outputs": "y"}, TypeError, "outputs must be a list"),
        ({"constants": {"sr": 1}}, ValueError, "no value 'sr'.*'rate'"),
        ({"constants": {"rate": 0.5}}, ValueError, "'rate' must be int64"),
        ({"state": {"h": "hn"}}, ValueError, "state must map outputs"),
        ({"state": {}, "node": 0}, ValueError, "node gives a layer"),
    ],
)
def test_wrong_options_are_named(options, error, named):
    with pytest.raises(error, match=named):
        lf.from_onnx(detector(), **options)


def branching_on_data(otherwise):
    """The running sum of a loud signal, and something else of a quiet one."""

    def branch(own):
        return helper.make_graph([own], "branch", [], [value("z", 1, None)])

    nodes = [
        node("ReduceMax", ["x"], ["peak"]),
        node("Greater", ["peak", "limit"], ["is_loud"]),
        node(
            "If",
            ["is_loud"],
            ["y"],
            then_branch=branch(node("CumSum", ["x", "axis"], ["z"])),
            else_branch=branch(node(otherwise, ["x"], ["z"])),
        ),
    ]
    return model_of(nodes, {"x": np.zeros(3, "f")}, {"limit": np.float32(1), "axis": 0}, ["y"])


def test_a_branch_on_data_gives_the_taken_side_even_if_the_other_is_nan():
    session = InferenceSession(branching_on_data("Sqrt"))
    assert_close(session.run(None, {"x": np.float32([-1, 2, 3])})[0], np.float32([-1, 1, 4]))
    assert_close(session.run(None, {"x": np.float32([0, 0.25, 1])})[0], np.float32([0, 0.5, 1]))


def test_a_shape_that_the_data_decides_is_refused():
    with pytest.raises(ValueError, match=r"If node 'y'.*same shape.*\(3,\) and float32 \(1,\)"):
        InferenceSession(branching_on_data("ReduceSum")).run(None, {"x": np.zeros(3, "f")})
    nodes = [node("ArgMax", ["x"], ["peak"]), node("Tile", ["x", "peak"], ["y"])]
    with pytest.raises(ValueError, match=r"Tile node 'y' has a shape.*the data decides.*'x'"):
        lf.from_onnx(model_of(nodes, {"x": np.zeros(3, "f")}, {}, ["y"]))


def test_nodes_may_come_in_any_order_but_not_in_a_circle():
    model, feeds = detector(), feeds_for()
    # Only the branches read this.
    model.graph.input[0].name, feeds["raw"] = "raw", feeds.pop("x")
    model.graph.node.insert(0, node("Neg", ["raw"], ["x"]))
    expected = run(model, feeds)
    model.graph.node.reverse()
    assert_close(InferenceSession(model).run(None, feeds), expected, 2e-5)
    model.graph.node[-1].input[0] = "y"
    with pytest.raises(ValueError, match="which nothing before it gives"):
        InferenceSession(model)


def test_a_part_is_told_from_a_node_and_must_have_an_output():
    model = detector()
    model.graph.node[3].name = "turn"
    with pytest.raises(ValueError, match=r"'turn' is a node.*reads 'sums' and gives 'steps'"):
        lf.from_onnx(model, outputs=["turn"])
    with pytest.raises(ValueError, match="outputs must name at least one"):
        lf.from_onnx(model, outputs=[])


def test_float64_is_computed_as_asked():
    graph, feeds = lf.from_onnx(model := detector(), dtype="float64"), feeds_for()
    outputs = graph(feeds)[0]
    assert graph.dtype == outputs["y"].dtype == np.float64
    assert_close(list(outputs.values()), run(model, feeds), 2e-5)


def test_a_float16_file_takes_and_gives_float16_and_computes_in_float32():
    x, w = (generator(n).normal(size=(n, 3000)).astype("e") for n in (2, 1))
    nodes = [node("Mul", ["x", "w"], ["z"]), node("ReduceMean", ["z"], ["y"], axes=[1])]
    model = onnx.shape_inference.infer_shapes(model_of(nodes, {"x": x}, {"w": w}, ["y"]))
    expected = (x.astype("d") * w).mean(1, keepdims=True).astype("e")
    np.testing.assert_array_equal(
        InferenceSession(model).run(None, {"x": x})[0], expected, strict=True
    )


def test_new_weights_take_effect():
    graph, feeds = lf.from_onnx(model := detector()), feeds_for()
    graph(feeds)
    graph.load_parameters(graph.parameters() | {"R%2E": (new := np.ones((1, 12, 4), "f") / 9)})
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(new, "R%2E"))
    assert_close(list(graph(feeds)[0].values()), run(model, feeds), 2e-5)


def test_an_exported_graph_has_its_present_weights_at_any_size(tmp_path):
    graph, rng = lf.from_onnx(detector(), state={"hn": "h"}), generator()
    graph.load_parameters({k: rng.normal(size=w.shape) for k, w in graph.parameters().items()})
    onnx.checker.check_model(lf.to_onnx(graph, path := tmp_path / "tuned.onnx"), full_check=True)
    for feeds in (feeds_for(1, 5), feeds_for(3, 40, 8000)):
        expected = graph({name: feeds[name] for name in graph.inputs}, feeds["h"])
        assert_close(run(path, feeds), list(expected), 2e-5)
    back = lf.from_onnx(path)
    assert repr(back) == repr(graph)
    assert_close(back.parameters(), graph.parameters(), 0)
    with pytest.raises(ValueError, match="state must be True"):
        lf.to_onnx(graph, state=False)


@pytest.mark.parametrize(("stored", "dtype"), [("float16", None), ("float32", "float64")])
def test_an_exported_graph_computes_in_the_dtype_that_it_was_imported_in(stored, dtype):
    x, w = (generator(n).normal(size=(n, 30)).astype(stored) for n in (2, 1))
    nodes = [node("Mul", ["x", "w"], ["z"]), node("Add", ["z", "half"], ["y"])]
    model = model_of(nodes, {"x": x}, {"w": w, "half": x.dtype.type(0.5)}, ["y"])
    graph = lf.from_onnx(onnx.shape_inference.infer_shapes(model), state={}, dtype=dtype)
    (y,) = run(lf.to_onnx(graph), {"x": x.astype(dtype or stored)})
    np.testing.assert_allclose(y, graph(x)[0], 1e-12 if dtype else 1e-3, strict=True)


def test_a_saved_or_pickled_graph_runs_at_any_length_without_the_onnx_package(tmp_path):
    graph = lf.from_onnx(model := detector(), state={"hn": "h"})
    lf.save(graph, tmp_path / "graph.safetensors")
    cases = [(feeds, run(model, feeds)) for feeds in (feeds_for(1, 5), feeds_for(3, 40, 8000))]
    graph({name: cases[0][0][name] for name in graph.inputs})
    (tmp_path / "pickled").write_bytes(pickle.dumps((graph, cases)))
    script = """
import pickle, sys
sys.modules["onnx"] = None
import numpy as np, lstmfast as lf
pickled, cases = pickle.load(open(sys.argv[1] + "/pickled", "rb"))
for graph in (pickled, lf.load(sys.argv[1] + "/graph.safetensors")):
    for feeds, expected in cases:
        found = graph({name: feeds[name] for name in graph.inputs}, feeds["h"])
        for y, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(y, wanted, atol=1e-5)
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(lf.__file__).parents[1]
    )


def test_memory_stays_flat_over_many_lengths():
    session, sizes = InferenceSession(detector()), []
    tracemalloc.start()
    try:
        for lengths in np.arange(10, 10 + 6 * tracing.MAX_PLANS).reshape(-1, 3).T:
            for length in lengths:
                session.run(None, feeds_for(1, int(length)))
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    # Were every plan kept, each round would add as much as the first.
    assert sizes[2] - sizes[1] < 0.1 * sizes[0]


def test_a_session_describes_itself_as_onnx_runtime_does():
    ours, theirs = InferenceSession(detector().SerializeToString()), runtime_session(detector())
    for method in ("get_inputs", "get_outputs"):
        expected = [(own.name, own.type, own.shape) for own in getattr(theirs, method)()]
        assert getattr(ours, method)() == expected
    assert ours.get_modelmeta().custom_metadata_map == {"hop": "256"}
    assert ours.get_providers() == lstmfast.onnx.get_available_providers()
    assert set(lstmfast.onnx.__all__) <= set(dir(ort))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"x": np.zeros((2, 2, 9))}, "'x' must be float32.*got float64"),
        ({"x": np.zeros((2, 3, 9), "f")}, r"'x' must be float32 \(batch, 2, time\), got shape"),
        ({"h": np.zeros((1, 3, 4), "f")}, r"'h' of shape \(1, 3, 4\).*GRU node"),
        ({"rate": np.array(16000, np.int32)}, "'rate' must be int64"),
        ({"rate": None}, "'rate' is missing"),
        ({"extra": np.zeros(1)}, "'extra' is not an input"),
    ],
)
def test_a_wrong_input_is_named_and_the_session_goes_on(changes, named):
    session, feeds = InferenceSession(detector()), feeds_for()
    expected = session.run(None, feeds)
    with pytest.raises(ValueError, match=named):
        session.run(None, {name: x for name, x in (feeds | changes).items() if x is not None})
    with pytest.raises(ValueError, match=r"output_names must be a list from \['y', 'hn'\]"):
        session.run(["z"], feeds)
    strided = feeds | {"x": np.asfortranarray(feeds["x"]), "h": feeds["h"].tolist()}
    assert_close(session.run(None, strided), expected, 0)


@pytest.mark.parametrize("make", [SessionOptions, ort.SessionOptions])
def test_the_thread_count_caps_a_call_and_nothing_after_it(make, monkeypatch):
    options, caps, cap = make(), [], _runtime.cap_own_threads
    options.intra_op_num_threads = 1
    session = InferenceSession(detector(), options, providers=["CPUExecutionProvider"])
    monkeypatch.setattr(_runtime, "cap_own_threads", lambda n: caps.append(n) or cap(n))
    session.run(None, feeds_for())
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})
    assert caps == [1, 0, 1, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_share_a_session():
    session, cases = InferenceSession(model := detector()), [feeds_for(2, n) for n in range(5, 9)]
    expected = [run(model, feeds) for feeds in cases]

    def work(first):
        for index in range(first, first + 100):
            assert_close(session.run(None, cases[index // 3 % 4]), expected[index // 3 % 4], 2e-5)
        return 0

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(0, 12, 3))) == [0] * 4
    if not (child := os.fork()):
        status = 1
        try:
            status = work(0)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_check_reports_on_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lstmfast.onnx.check.TIMING_SECONDS", 0)
    onnx.save(model := detector(), path := str(tmp_path / "detector.onnx"))
    assert main(["check", path]) == 0
    report = capsys.readouterr().out
    for line in ("x: float32 (batch, 2, time)", "rate = 16000", "state={'hn': 'h'}", "difference"):
        assert line in report
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["check", path, "--shape", "x=1,2,7", "--value", "rate=8000"]) == 0
    report = capsys.readouterr().out
    assert "x = (1, 2, 7)" in report and "rate = 8000" in report and "not compared" in report
    model.graph.node[3].op_type = "Det"
    onnx.save(model, path)
    assert main(["check", path]) == main(["check", str(tmp_path / "absent.onnx")]) == 1
    assert (
        "does not run: the model has operators that are not supported: Det (1)"
        in capsys.readouterr().out
    )
