"""The table of ONNX operators, against the onnx package's cases and ONNX Runtime."""

import importlib
import os
import pkgutil
import re

import numpy as np
import pytest
from manual import ROOT
from onnx_models import RandomModel, helper, model_of, node_cases, onnx, run
from support import generator

import lstmfast as lf
from lstmfast.onnx import InferenceSession
from lstmfast.onnx.operators import OPERATORS

pytestmark = pytest.mark.peer

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 60))
# The inputs of these are all data. The others take weights after their first.
SYMMETRIC = {"Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "Concat", "Where", "Einsum"}

# The oldest onnx that we support expects other results here than later ones and ONNX Runtime give.
CORRECTED_LATER = {"test_resize_downsample_scales_linear_align_corners"}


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
        is_outdated = case.name in CORRECTED_LATER and onnx.__version__.startswith("1.21.")
        if "_expanded" not in case.name and len(nodes) == 1 and is_plain and not is_outdated:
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
        assert_matches(run(lf.to_onnx(graph), drawn.feeds), expected, f"seed {seed}, exported")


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


@pytest.mark.parametrize(("size", "k"), [(6, 6), (40, 3), (1025, 4), (30000, 10)])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_top_of_any_vocabulary_is_found_with_ties_and_masks(size, k, largest, dtype):
    x = generator().integers(-size // 4, size // 4, (2, size, 3)).astype(dtype)
    x[0, :, 0], x[1, -1, 0] = 7, size if largest else -size
    if dtype == "float32":
        x[0, :-2, 1] = x[1, :, 1] = -np.inf if largest else np.inf
    node = helper.make_node("TopK", ["x", "k"], ["values", "places"], axis=1, largest=largest)
    model = model_of([node], {"x": x}, {"k": [k]}, ["values", "places"])
    values, places = InferenceSession(model).run(None, {"x": x})
    expected = np.argsort(-x if largest else x, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(places, expected, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1), strict=True)


@pytest.mark.parametrize("kind", ["Asinh", "Acosh", "Atanh"])
def test_inverse_hyperbolic_functions_keep_their_digits_from_tiny_to_huge(kind):
    x = np.float32([0, 1e-30, 1e-6, 0.3, 0.99999, 1, 1.00001, 3, 1e10, 1e30])
    feeds = {"x": np.concatenate([x, -x])}
    with np.errstate(all="ignore"):
        expected = getattr(np, f"arc{kind[1:]}")(feeds["x"].astype("d"))
    (y,) = InferenceSession(one_node(kind, feeds)).run(None, feeds)
    np.testing.assert_allclose(y, expected, 1e-5)


@pytest.mark.parametrize("length", [5, 8, 13, 257, 315, 320, 4096])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("opset", [17, 20])
def test_a_fourier_transform_cuts_or_pads_to_its_length(length, inverse, onesided, opset):
    parts = 1 if onesided and not inverse else 2
    x = generator().normal(size=(2, 8 if length < 20 else 316, 3, parts)).astype("f")
    constants = {"length": length} | ({"axis": 1} if opset == 20 else {})
    model = one_node("DFT", {"x": x}, constants, opset, inverse=inverse, onesided=onesided)
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    z = function(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, 1)
    expected = np.stack([z.real] if inverse and onesided else [z.real, z.imag], -1)
    assert_matches(InferenceSession(model).run(None, {"x": x}), [expected.astype("f")], "DFT")


@pytest.mark.parametrize("shape", [(2, 16), (2, 100), (1, 75, 1)])
def test_a_spectrogram_takes_a_real_signal_with_or_without_its_last_axis(shape):
    feeds = {"x": generator().normal(size=shape).astype("f")}
    model = one_node("STFT", feeds, {"hop": 6, "window": np.hanning(16).astype("f")})
    assert_matches(InferenceSession(model).run(None, feeds), run(model, feeds), "STFT")


def test_overlapping_blocks_are_summed_with_any_strides_dilations_and_pads():
    rng = generator()
    for _ in range(20):
        block, strides, dilations = rng.integers(1, 4, (3, 2))
        image, pads = rng.integers(7, 12, 2), rng.integers(0, 4, 4)
        places = (image + pads[:2] + pads[2:] - (block - 1) * dilations - 1) // strides + 1
        feeds = {"x": rng.normal(size=(2, 3 * block.prod(), places.prod())).astype("f")}
        attributes = {"strides": strides, "dilations": dilations, "pads": pads}
        model = one_node("Col2Im", feeds, {"image": image, "block": block}, **attributes)
        assert_matches(InferenceSession(model).run(None, feeds), run(model, feeds), attributes)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_an_image_is_warped_by_a_map_that_comes_with_the_call(mode, padding_mode, align_corners):
    rng, corners = generator(), {"align_corners": align_corners}
    feeds = {"x": rng.normal(size=(2, 3, 5, 7)), "theta": rng.normal(size=(2, 2, 3))}
    feeds = {name: x.astype("f") for name, x in feeds.items()}
    sampling = {"mode": mode, "padding_mode": padding_mode}
    nodes = [
        helper.make_node("AffineGrid", ["theta", "size"], ["grid"], **corners),
        helper.make_node("GridSample", ["x", "grid"], ["y"], **corners, **sampling),
    ]
    model = model_of(nodes, feeds, {"size": [2, 3, 6, 9]}, ["y", "grid"], 20)
    assert_matches(InferenceSession(model).run(None, feeds), run(model, feeds), mode)


def assert_fused_matches(kind, x, constants, attributes, outputs=("y",)):
    node = helper.make_node(kind, ["x", *constants], outputs, domain="com.microsoft", **attributes)
    model = model_of([node], {"x": x}, constants, filter(None, outputs))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_matches(InferenceSession(model).run(None, {"x": x}), run(model, {"x": x}), kind)
    exported = lf.to_onnx(lf.from_onnx(model, state={}))
    assert_matches(run(exported, {"x": x}), run(model, {"x": x}), f"{kind}, exported")


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes"),
    [
        ("Gelu", [(3, 4)], {}),
        ("QuickGelu", [(3, 4)], {}),
        ("BiasGelu", [(3, 4), (4,)], {}),
        ("FastGelu", [(3, 4), (4,)], {}),
        ("FusedConv", [(1, 2, 9), (3, 2, 3)], {"activation": "Tanh", "strides": [2]}),
        (
            "FusedConv",
            [(1, 2, 5, 5), (3, 2, 3, 3), (3,), (1, 3, 3, 3)],
            {"activation": "Clip", "activation_params": [-0.5, 2.0]},
        ),
        (
            "FusedConv",
            [(1, 2, 9), (3, 2, 3), (3,)],
            {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        ),
        (
            "FusedGemm",
            [(3, 4), (5, 4), (5,)],
            {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1, "alpha": 2.0},
        ),
        ("FusedMatMul", [(2, 4, 3), (5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        (
            "FusedMatMul",
            [(3, 2, 6, 4), (5, 2, 6, 4)],
            {"transBatchA": 1, "transBatchB": 1, "transB": 1},
        ),
        ("SkipLayerNormalization", [(2, 3, 4), (2, 3, 4), (4,), (4,), (4,)], {"epsilon": 0.1}),
    ],
)
def test_onnx_runtimes_fused_operators_are_read(kind, shapes, attributes):
    rng = generator()
    x, *others = (rng.normal(size=shape).astype("f") for shape in shapes)
    outputs = ["y", "", "", "sum"] if kind.startswith("Skip") else ["y"]
    assert_fused_matches(kind, x, {f"w{k}": w for k, w in enumerate(others)}, attributes, outputs)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_weights_packed_in_blocks_of_a_few_bits_become_floats(bits, has_zero_points):
    rng = generator()
    constants = {
        "packed": rng.integers(0, 256, (5, 3, 2 * bits), np.uint8),
        "scales": rng.normal(size=15).astype("f"),
    }
    if has_zero_points:
        constants["zeros"] = rng.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8)
    attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    assert_fused_matches("MatMulNBits", rng.normal(size=(2, 40)).astype("f"), constants, attributes)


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
        (["Det", "NonZero", "Det"], r"Det \(2\), NonZero \(1\)\. .*inputs= and outputs="),
        (["com.microsoft.nchwc.Conv"], r"Conv \(1\)\. ONNX Runtime has rewritten"),
        (
            ["DynamicQuantizeLinear", "MatMulInteger"],
            r"MatMulInteger \(1\)\. The file is quantized",
        ),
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
    assert set(re.findall(r"\b[A-Z]\w+", table)) == {*OPERATORS, "Constant", "If", "Loop", "Scan"}


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("places", [[[2]], [[-1, 1]], [[3], [0]], [[[0, 2], [-2, 1], [1, 0]]]])
def test_scattering_takes_places_that_come_with_the_call(places, reduction):
    rng, places = generator(), np.array(places)
    x = rng.standard_normal((4, 3, 2), np.float32)
    new = rng.standard_normal((*places.shape[:-1], *x.shape[places.shape[-1] :]), np.float32)
    feeds = {"x": x, "places": places, "new": new}
    scatter = helper.make_node("ScatterND", [*feeds], ["y"], reduction=reduction)
    model = model_of([scatter], feeds, {}, ["y"], 18)
    session = InferenceSession(model.SerializeToString())
    np.testing.assert_array_equal(session.run(None, feeds)[0], run(model, feeds)[0])
    with pytest.raises(ValueError, match="must be from -4 to 3, got 4"):
        session.run(None, feeds | {"places": np.full_like(places, 4)})


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(("axis", "count"), [(0, 2), (0, 40), (1, 17), (-1, 100_000)])
def test_scattering_along_a_long_axis_takes_linear_room(axis, count, reduction, is_given):
    """Places repeat, and the last wins. Comparing 100,000 with each other would be refused."""
    rng, shape, fewer = generator(), [3, 4, 2], [2, 4, 1]
    shape[axis] = fewer[axis] = count
    x, new = (rng.integers(-9, 9, sizes).astype("f") for sizes in (shape, fewer))
    given = {"x": x, "places": rng.integers(-count, count, fewer), "new": new}
    node = helper.make_node("ScatterElements", [*given], ["y"], axis=axis, reduction=reduction)
    constants = {} if is_given else {"places": given.pop("places")}
    model = model_of([node], given, constants, ["y"], 18)
    session = InferenceSession(model.SerializeToString())
    np.testing.assert_array_equal(session.run(None, given)[0], run(model, given)[0])


@pytest.mark.parametrize("kind", ["ScatterND", "ScatterElements"])
def test_each_stream_writes_its_ring_buffer_at_its_own_counter(kind):
    state = {"ring": np.zeros((3, 5), "f"), "count": np.zeros(1, np.int64)}
    X = generator().standard_normal((8, 6, 1, 5), np.float32)
    nodes = [
        helper.make_node("Mod", ["count", "three"], ["place"]),
        helper.make_node("Expand", ["place", "shape"], ["places"]),
        helper.make_node(kind, ["ring", "places", "x"], ["next_ring"]),
        helper.make_node("Add", ["count", "one"], ["next_count"]),
        helper.make_node("Neg", ["next_ring"], ["y"]),
    ]
    constants = {"three": 3, "one": 1, "shape": [1, 1 if kind == "ScatterND" else 5]}
    model = model_of(nodes, {"x": X[0, 0], **state}, constants, ["y", "next_ring", "next_count"])
    graph = lf.from_onnx(model, state={f"next_{name}": name for name in state})
    streams, states = [graph.stream() for _ in X[0]], [state] * 6
    for step, x in enumerate(X):
        # One more joins at each step.
        for k, y in enumerate(lf.step_many(streams[: step + 1], x[: step + 1])):
            expected, *after = run(model, {"x": x[k], **states[k]})
            states[k] = dict(zip(state, after, strict=True))
            np.testing.assert_array_equal(y, expected)
