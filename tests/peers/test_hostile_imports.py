"""Small ONNX and Keras files that ask for much memory, and importers that are short of it."""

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


def test_weights_that_a_graph_computes_are_bounded_by_its_size():
    nodes = [node("ConstantOfShape", ["shape"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    with refusing("too large to evaluate"):
        lf.from_onnx(graph_of(nodes, 8000, shape=np.array([8000, 8000])))


def test_a_scale_for_each_of_many_features_does_not_become_a_huge_matrix():
    with refusing("too large to evaluate"):
        lf.from_onnx(graph_of([node("Mul", ["x", "w"], ["y"])], 9000, w=np.ones(9000, "f")))


def test_fixed_shapes_that_are_too_large_to_follow_are_refused():
    with refusing("too large to evaluate"):
        lf.from_onnx(graph_of([node("Relu", ["x"], ["y"])], 2**28 + 1))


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


def test_an_endless_chain_is_refused():
    names = ["x", *map(str, range(3000)), "y"]
    nodes = [node("Relu", names[k : k + 1], names[k + 1 : k + 2]) for k in range(3001)]
    with pytest.raises(ValueError, match="at most 2000 layers"):
        lf.from_onnx(graph_of(nodes))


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
