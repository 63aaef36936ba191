"""Scan and Loop against ONNX Runtime: as cells in the time loop, or else unrolled."""

from pathlib import Path

import numpy as np
import pytest
from onnx_models import helper, model_of, onnx, run
from support import assert_close, generator

import lstmfast as lf
from lstmfast.onnx import InferenceSession

pytestmark = pytest.mark.peer
KERAS_FILES = sorted(Path(__file__).parents[1].glob("keras_loops/*.onnx"))
TOLERANCE = 2e-5


def nodes_of(text):
    """Each line is "outputs = Operator inputs attribute=value"."""
    nodes = []
    for line in text.strip().splitlines():
        outputs, (kind, *words) = line.split(" = ")[0].split(), line.split(" = ")[1].split()
        attributes = {w.split("=")[0]: eval(w.split("=")[1]) for w in words if "=" in w}
        inputs = [word for word in words if "=" not in word]
        nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
    return nodes


def body(inputs, text, outputs):
    def ends(names):
        kinds = {"trip": onnx.TensorProto.INT64, "go": onnx.TensorProto.BOOL}
        return [
            helper.make_tensor_value_info(name, kinds[name], [])
            if name in kinds
            else onnx.ValueInfoProto(name=name)
            for name in names.split()
        ]

    return helper.make_graph(nodes_of(text), "body", ends(inputs), ends(outputs))


def normal(*shape):
    return generator(shape).standard_normal(shape).astype(np.float32) / 2


def jobs_after_checking(model, feeds):
    expected = run(model, feeds)
    found = InferenceSession(model.SerializeToString()).run(None, feeds)
    assert [y.dtype for y in found] == [y.dtype for y in expected]
    assert_close(*[[y.astype(float) for y in own] for own in (found, expected)], TOLERANCE)
    return str(lf.from_onnx(model).plan(feeds))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("path", KERAS_FILES, ids=lambda path: path.stem)
def test_the_loops_that_keras_exports_run_as_cells(path, batch):
    model, x = onnx.load(path), normal(batch, 7, 5)
    x[0, 2] = x[-1, 5:] = 0
    jobs = jobs_after_checking(model, {model.graph.input[0].name: x})
    assert (
        jobs.count("recur custom") == [node.op_type for node in model.graph.node].count("Loop") > 0
    )


def test_a_long_loop_has_the_plan_of_a_short_one():
    model = onnx.load(KERAS_FILES[0].with_name("gru.onnx"))
    short, long = (
        jobs_after_checking(model, {model.graph.input[0].name: normal(2, steps, 5)})
        for steps in (5, 20_000)
    )
    assert len(long.splitlines()) == len(short.splitlines())


@pytest.mark.parametrize("path", KERAS_FILES, ids=lambda path: path.stem)
def test_an_imported_loop_trains_saves_and_exports(path, tmp_path):
    graph, x = lf.from_onnx(path, dtype="float64"), normal(2, 7, 5).astype(float)
    y, _, backward = graph.forward(x)
    grads, weights = backward(np.ones_like(y))[2], graph.parameters()
    step = {name: 1e-6 * normal(*array.shape).astype(float) for name, array in weights.items()}
    totals = []
    for sign in (1, -1):
        graph.load_parameters({name: weights[name] + sign * step[name] for name in weights})
        totals.append(graph(x)[0].sum())
    slope = sum((grads[name] * step[name]).sum() for name in grads)
    assert (totals[0] - totals[1]) / 2 == pytest.approx(slope, rel=1e-6)

    graph, x = lf.from_onnx(path), x.astype(np.float32)
    lf.save(graph, tmp_path / "saved")
    lf.to_onnx(lf.load(tmp_path / "saved"), tmp_path / "again.onnx")
    again = onnx.load(tmp_path / "again.onnx")
    assert_close(run(again, {again.graph.input[0].name: x})[0], graph(x)[0], TOLERANCE)


STEP = """
a = MatMul x w
b = MatMul h u
s = Add a b
"""
WEIGHTS = {"w": normal(5, 6), "u": normal(6, 6), "axes": np.array([1]), "one": np.int64(1)}
# The rest of a body, what it gives besides its state, and whether it can be a cell.
BODIES = {
    "plain": ("new = Tanh s\ny = Identity new", "y", True),
    "two outputs": ("new = Tanh s\ny = Mul new s\nz = ReduceSum s axes", "y z", True),
    "only a final state": ("new = Sigmoid s", "", True),
    "a softmax": ("new = Softmax s axis=-1\ny = Neg new", "y", True),
    "reads data from outside": ("t = Add s context\nnew = Tanh t\ny = Mul new context", "y", True),
    "gives flags and indices": ("new = Tanh s\ny = Less a b\nz = ArgMax s axis=1", "y z", True),
    "mixes the batch": ("new = Softmax s axis=0\ny = Identity new", "y", False),
}


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("name", BODIES)
def test_a_scan_is_a_cell_where_its_body_can_be_one(name, reverse):
    text, outputs, is_cell = BODIES[name]
    names = ["last", *[f"all_{y}" for y in outputs.split()]]
    lists = {"scan_input_axes": [1], "scan_input_directions": [reverse]}
    if count := len(names) - 1:
        lists |= {"scan_output_axes": [-2] * count, "scan_output_directions": [reverse] * count}
    inner = body("h x", STEP + text, f"new {outputs}")
    scan = helper.make_node("Scan", ["h0", "xs"], names, body=inner, num_scan_inputs=1, **lists)
    feeds = {"xs": normal(3, 4, 5), "h0": normal(3, 6), "context": -normal(3, 6)}
    assert (
        "recur" in jobs_after_checking(model_of([scan], feeds, WEIGHTS, names), feeds)
    ) == is_cell


def loop_of(text, feeds, most="most", starts="yes"):
    inner = body("trip go h", f"x = Gather xs trip{STEP}{text}\ny = Identity new", "more new y")
    loop = helper.make_node("Loop", [most, starts, "h0"], ["last", "all"], body=inner)
    constants = {"most": np.int64(4), "yes": True, "zero": np.float32(0)}
    constants = {name: x for name, x in (WEIGHTS | constants).items() if name not in feeds}
    return model_of([loop], feeds, constants, ["last", "all"])


FEEDS = {"xs": normal(4, 3, 5), "h0": normal(3, 6)}


def test_a_loop_may_compare_its_trip_with_each_sequence_s_length():
    feeds = FEEDS | {"lengths": np.array([[4], [0], [2]])}
    text = "t = Tanh s\nlive = Less trip lengths\nnew = Where live t h\nmore = Identity go"
    assert "recur" in jobs_after_checking(loop_of(text, feeds), feeds)


def test_a_loop_ends_by_its_condition_or_by_a_count_that_the_caller_gives():
    early = loop_of("new = Tanh s\nmore = Less trip one", FEEDS, most="")
    assert "recur custom [3, 2, 5]" in jobs_after_checking(early, FEEDS)
    for most in (1, 3):
        feeds = FEEDS | {"most": np.array(most)}
        model = loop_of("new = Tanh s\nmore = Identity go", feeds)
        assert f"recur custom [3, {most}, 5]" in jobs_after_checking(model, feeds)


def test_a_loop_whose_state_grows_is_unrolled():
    inner = body("trip go h", "new = Concat h h axis=1\nmore = Identity go", "more new")
    loop = helper.make_node("Loop", ["most", "", "h0"], ["last"], body=inner)
    feeds = {"h0": normal(3, 6)}
    model = model_of([loop], feeds, {"most": np.int64(3)}, ["last"])
    assert "recur" not in jobs_after_checking(model, feeds)


def test_a_loop_that_the_data_ends_or_that_never_ends_is_refused():
    text = "new = Tanh s\ntotal = ReduceSum new keepdims=0\nmore = Less total zero"
    with pytest.raises(ValueError, match=r"Loop node .* that the data decides"):
        lf.from_onnx(loop_of(text, FEEDS))
    inner = body("trip go h", "new = Tanh h\nmore = Identity go", "more new")
    endless = helper.make_node("Loop", ["", "", "h0"], ["last"], body=inner)
    with pytest.raises(ValueError, match=r"too many nodes|too large"):
        lf.from_onnx(model_of([endless], {"h0": FEEDS["h0"]}, {}, ["last"]))(FEEDS["h0"])


@pytest.mark.parametrize(
    "attributes",
    [{}, {"num_scan_inputs": 3}, {"num_scan_inputs": 1, "scan_input_axes": [0, 1]}],
)
def test_a_damaged_scan_is_refused(attributes):
    inner = body("h x", STEP + "new = Tanh s", "new")
    scan = helper.make_node("Scan", ["h0", "xs"], ["last"], body=inner, **attributes)
    with pytest.raises(ValueError, match="cannot reproduce the Scan node"):
        lf.from_onnx(model_of([scan], FEEDS, WEIGHTS, ["last"]))


@pytest.mark.parametrize("options", [{"layer_norm": True, "proj_size": 3}, {"zoneout": (0.1, 0.4)}])
def test_our_own_scans_run_as_cells(options, tmp_path):
    layer = lf.LSTM(5, 6, bidirectional=True, seed=0, **options)
    lf.to_onnx(layer, tmp_path / "model.onnx", lengths=True, state=False)
    model = onnx.load(tmp_path / "model.onnx")
    del model.metadata_props[:]
    feeds = {"x": normal(3, 7, 5), "lengths": np.array([7, 0, 4], np.int32)}
    assert jobs_after_checking(model, feeds).count("recur custom") == 2
    assert_close(run(model, feeds)[0], layer(feeds["x"], None, feeds["lengths"])[0], TOLERANCE)
