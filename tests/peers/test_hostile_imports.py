"""Small ONNX and Keras files that ask for much memory, and importers that are short of it."""

import itertools
import zipfile

import numpy as np
import processes
import pytest
import starved
from support import refusing

import lstmfast as lf

h5py, onnx = pytest.importorskip("h5py"), pytest.importorskip("onnx")
pytestmark = pytest.mark.peer

node = onnx.helper.make_node


def graph_of(nodes, width=4, functions=(), **constants):
    helper = onnx.helper
    ends = [[helper.make_tensor_value_info(name, 1, [1, 1, width])] for name in "xy"]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_model(helper.make_graph(nodes, "g", *ends, tensors), functions=functions)


def test_a_scale_for_each_of_many_features_does_not_become_a_huge_matrix():
    graph = lf.from_onnx(graph_of([node("Mul", ["x", "w"], ["y"])], 9000, w=np.full(9000, 2, "f")))
    assert isinstance(graph, lf.Graph) and (graph(np.ones((1, 1, 9000)))[0] == 2).all()


def test_fixed_shapes_that_are_too_large_to_follow_are_not_allocated():
    model = graph_of([node("Relu", ["x"], ["y"])], 2**28 + 1)
    with refusing(r"must be float32 \(1, 1, 268435457\)"):
        lf.from_onnx(model)(np.zeros((1, 1, 4)))


def doubling(kind, count, start="x", **attributes):
    names = [start, *map(str, range(count)), "y"]
    return [node(kind, [a, a], [b], **attributes) for a, b in itertools.pairwise(names)]


HUGE = 2**15
WIDE, KERNEL = node("Expand", ["x", "shape"], ["wide"]), np.ones((1, 1, 2), "f")
BOMBS = {
    "weights": (
        [node("ConstantOfShape", ["shape"], ["w"]), node("MatMul", ["x", "w"], ["y"])],
        {"shape": [HUGE, 4, HUGE]},
    ),
    "an output": ([node("Expand", ["x", "shape"], ["y"])], {"shape": [HUGE, HUGE, 4]}),
    "a tiling": ([node("Tile", ["x", "repeats"], ["y"])], {"repeats": [1, HUGE, HUGE]}),
    "padding": ([node("Pad", ["x", "pads"], ["y"])], {"pads": [HUGE] * 6}),
    "mirrored padding": ([node("Pad", ["x", "pads"], ["y"], mode="wrap")], {"pads": [2**40] * 6}),
    "a range": ([node("Range", ["one", "end", "one"], ["y"])], {"one": 1, "end": 2**40}),
    "joins of data": (doubling("Concat", 60, axis=0), {}),
    "a window": ([node("MaxPool", ["x"], ["y"], kernel_shape=[2**30], pads=[2**30] * 2)], {}),
    "a stride": ([node("ConvTranspose", ["x", "w"], ["y"], strides=[2**30])], {"w": KERNEL}),
    "phases": (
        [node("ConvTranspose", ["x", "w"], ["y"], strides=[2**20], dilations=[3])],
        {"w": KERNEL},
    ),
    "a resize": ([node("Resize", ["x", "", "", "sizes"], ["y"])], {"sizes": [1, 1, 2**40]}),
    "a sort": (
        [WIDE, node("TopK", ["wide", "k"], ["y"], axis=0)],
        {"shape": [HUGE, 1, 1], "k": [HUGE]},
    ),
    "a transform": (
        [node("Transpose", ["x"], ["z"]), node("DFT", ["z", "length"], ["y"], axis=0)],
        {"length": 2**40},
    ),
    "an image": (
        [node("Col2Im", ["x", "image", "block"], ["y"], strides=[2**38])],
        {"image": [2**40], "block": [1]},
    ),
    "a product": (
        [WIDE, node("Einsum", ["wide", "wide"], ["y"], equation="abc,dbc->ad")],
        {"shape": [HUGE, 1, 1]},
    ),
    "a sum of nothing": (
        [node("ReduceSum", ["empty", "axes"], ["y"])],
        {"empty": np.zeros((0, 2**40), "f"), "axes": [0]},
    ),
    "an unrolling": (
        [WIDE, node("RNN", ["wide", "w", "r"], ["y"], activations=["Elu"])],
        {"shape": [HUGE, 1, 1], "w": np.ones((1, 1, 4), "f"), "r": np.ones((1, 1, 1), "f")},
    ),
}


@pytest.mark.parametrize("what", BOMBS)
def test_a_small_file_cannot_ask_for_much_at_import_at_load_or_in_a_call(what, tmp_path):
    nodes, constants = BOMBS[what]
    model = graph_of(nodes, **{name: np.asarray(x) for name, x in constants.items()})
    with refusing("for a file and inputs of this size", megabytes=20):
        lf.save(lf.from_onnx(model), tmp_path / "graph")
        lf.load(tmp_path / "graph")(np.zeros((1, 1, 4)))


def test_constants_that_double_each_other_are_bounded():
    model = graph_of(doubling("Concat", 60, "w", axis=0), w=np.ones(2, "f"))
    with refusing("too large for a file", megabytes=80):
        lf.from_onnx(model)(np.zeros((1, 1, 4)))


def test_functions_that_double_each_other_are_not_expanded():
    def calls(level):
        kind = {"op_type": f"f{level}", "domain": "own"} if level else {"op_type": "Relu"}
        return [node(inputs=[a], outputs=[b], **kind) for a, b in ("xh", "hy")]

    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("own", 1)]
    functions = [
        onnx.helper.make_function("own", f"f{n + 1}", ["x"], ["y"], calls(n), opsets)
        for n in range(40)
    ]
    with refusing("expand to more than"):
        lf.from_onnx(graph_of(calls(40), functions=functions))


def test_an_endless_chain_is_a_graph():
    names = ["x", *map(str, range(3000)), "y"]
    nodes = [node("Relu", names[k : k + 1], names[k + 1 : k + 2]) for k in range(3001)]
    graph = lf.from_onnx(graph_of(nodes))
    assert isinstance(graph, lf.Graph)
    assert graph([[[-1, 0, 1, 2]]])[0].tolist() == [[[0, 0, 1, 2]]]


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (100, {"shape": (500, 500), "chunks": (250, 250)}),
        (1, {"shape": (500, 500), "chunks": (1, 1)}),
        (1, {"shape": (2, 2), "chunks": (2000, 2000), "maxshape": (None, None)}),
    ],
    ids=["many arrays", "many chunks", "a large chunk"],
)
def test_all_that_hdf5_unpacks_counts_against_the_files_size(count, layout, tmp_path):
    with h5py.File(path := tmp_path / "model.weights.h5", "w") as file:
        for index in range(count):
            name, options = f"layers/dense/vars/{index}", {"compression": "gzip"} | layout
            file.create_dataset(name, dtype="f4", **options)[0, 0] = 1
    with refusing("too many for a file", megabytes=80):
        lf.from_keras(path, "dense", activation=None)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_member_that_hides_its_size_is_not_unpacked_whole(method, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", bytes(30_000_000), method)
        archive.getinfo("config.json").file_size = 100
    with refusing("damaged|stored or deflated"):
        lf.from_keras(path)


@processes.needs_linux
def test_importers_raise_memory_error_and_do_not_blame_the_file():
    starved.run("starved.starve_each", 1, ["h5py", "lstmfast.onnx.importer"])
