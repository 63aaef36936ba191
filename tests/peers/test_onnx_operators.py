"""The table of ONNX operators, against the onnx package's cases and ONNX Runtime."""

import importlib
import os
import pkgutil
import re

import numpy as np
import pytest
from manual import ROOT
from onnx_models import RandomModel, helper, model_of, node_cases, onnx, run

import lstmfast as lf
from lstmfast.onnx import InferenceSession
from lstmfast.onnx.operators import OPERATORS

pytestmark = pytest.mark.peer

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 60))
# The inputs of these are all data. The others take weights after their first.
SYMMETRIC = {"Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "Concat", "Where", "Einsum"}


def float32_cases():
    """Cases of one of our operators, on float32 and on whatever else goes with that."""
    package = importlib.import_module("onnx.backend.test.case.node")
    wanted = {name.lower() for name in [*OPERATORS, "If", "BatchNorm", "InstanceNorm"]}
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    # These take many seconds to make their cases, nearly all for other types and modes.
    wanted -= {"cast", "castlike"}
    for case in node_cases([name for name in names if name.replace("_", "") in wanted]):
        ((inputs, outputs),), nodes = case.data_sets, case.model.graph.node
        if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs)):
            continue
        kinds = {x.dtype.name for x in (*inputs, *outputs)}
        is_plain = kinds <= {"float32", "int64", "int32", "bool"}
        if "_expanded" not in case.name and len(nodes) == 1 and is_plain:
            yield case, [*map(np.asarray, inputs)], outputs


def test_the_onnx_packages_node_cases_run_and_none_is_wrong():
    ran, refused = 0, []
    for case, inputs, expected in float32_cases():
        model, kind = onnx.ModelProto(), case.model.graph.node[0].op_type
        model.CopyFrom(case.model)
        feeds = {entry.name: x for entry, x in zip(model.graph.input, inputs, strict=True)}
        for name in [*feeds][len(feeds) if kind in SYMMETRIC else kind != "Range" :]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        try:
            outputs = InferenceSession(model).run(None, feeds)
        except ValueError as error:
            refused.append(f"{case.name}: {error}")
            continue
        for y, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(y, wanted, case.rtol, 1e-5, err_msg=case.name, strict=True)
        ran += 1
    print(f"{ran} ran, and {len(refused)} were refused:", *refused, sep="\n")
    assert ran > 500 and ran >= 9 * len(refused)


def assert_matches(found, expected, note):
    for y, wanted in zip(found, expected, strict=True):
        bound = 1e-4 * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(y, wanted, 0, bound, err_msg=note, strict=True)


def test_random_graphs_match_onnx_runtime(backend):
    start = EXAMPLES * (backend == "blas")
    for seed in range(start, start + EXAMPLES):
        drawn = RandomModel(seed)
        graph = lf.from_onnx(drawn.model, state={}, backend=backend)
        expected = [drawn.values[name] for name in drawn.outputs]
        assert_matches(graph(drawn.feeds)[0].values(), expected, f"seed {seed}")


def one_node(kind, feeds, constants=(), opset=19, **attributes):
    node = helper.make_node(kind, [*feeds, *constants], ["y"], **attributes)
    return model_of([node], feeds, dict(constants), ["y"], opset)


def test_integers_that_come_with_the_call_divide_and_cast_as_integers():
    a, b = (grid.copy() for grid in np.meshgrid(np.arange(-50, 50), [-7, -1, 3, 49]))
    for model in (
        one_node("Div", feeds := {"a": a, "b": b}),
        one_node("Mod", feeds),
        one_node("Mod", feeds, fmod=1),
    ):
        np.testing.assert_array_equal(InferenceSession(model).run(None, feeds), run(model, feeds))
    feeds = {"x": np.float32([-2.7, -0.5, 0, 0.5, 2.7])}
    for to in (6, 7, 9, 11):
        model = onnx.shape_inference.infer_shapes(one_node("Cast", feeds, to=to))
        (y,) = InferenceSession(model).run(None, feeds)
        np.testing.assert_array_equal(y, run(model, feeds)[0], strict=True)


@pytest.mark.parametrize("kind", ["Gather", "GatherElements", "ReverseSequence"])
def test_places_that_come_with_the_call_are_checked(kind):
    feeds = {"x": np.arange(9, dtype="f").reshape(3, 3), "places": np.array([2, 1, 0])}
    feeds["places"] = feeds["places"].reshape((1, 3) if kind == "GatherElements" else 3)
    session = InferenceSession(model := one_node(kind, feeds))
    assert_matches(session.run(None, feeds), run(model, feeds), kind)
    for shift in (2, -4):
        with pytest.raises(ValueError, match="must be from"):
            session.run(None, feeds | {"places": feeds["places"] + shift})


@pytest.mark.parametrize(
    ("nodes", "advice"),
    [
        (["Det", "STFT", "Det"], r"Det \(2\), STFT \(1\)\. .*inputs= and outputs="),
        (
            ["DynamicQuantizeLinear", "MatMulInteger"],
            r"MatMulInteger \(1\)\. The file is quantized",
        ),
        (["Loop"], r"Loop \(1\)\. .*from_keras"),
    ],
)
def test_one_error_lists_every_missing_operator_with_advice_that_fits(nodes, advice):
    names = ["x", *map(str, range(len(nodes)))]
    nodes = [helper.make_node(kind, [names[k]], [names[k + 1]]) for k, kind in enumerate(nodes)]
    model = model_of(nodes, {"x": np.zeros((2, 2), "f")}, {}, names[-1:])
    for read in (lf.from_onnx, InferenceSession):
        with pytest.raises(ValueError, match=advice) as caught:
            read(model)
        assert "dynamo" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "attributes", "named"),
    [
        ("Pad", {"mode": "mirror", "pads": [0] * 4}, "mode must be one of"),
        ("Relu", {"alpha": 0.5}, "'alpha' is unknown"),
        ("LeakyRelu", {"alpha": "0.5"}, "alpha cannot be"),
        ("ReduceSum", {"keepdims": 2}, "keepdims must be one of"),
        ("Concat", {}, "lacks its axis"),
    ],
)
def test_attributes_that_cannot_take_effect_are_refused_at_import(kind, attributes, named):
    with pytest.raises(ValueError, match=f"{kind} node 'y'.*{named}"):
        lf.from_onnx(one_node(kind, {"x": np.zeros((2, 2), "f")}, **attributes))


def test_the_manual_lists_the_operators():
    page = (ROOT / "docs/onnx.md").read_text("utf-8")
    table = page[page.index("| arithmetic |") : page.index("Any others")]
    assert set(re.findall(r"\b[A-Z]\w+", table)) == {*OPERATORS, "Constant", "If"}
