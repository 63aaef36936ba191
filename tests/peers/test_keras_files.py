"""Files that Keras 2 wrote (tests/keras2/make.py), and damaged ones. Only h5py is needed."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, generator

import lstmfast as lf

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.peer

FOLDER = Path(__file__).parents[1] / "keras2"
USUAL = {"activation": "tanh", "recurrent_activation": "sigmoid"}


@pytest.mark.parametrize("name", ["tagger.h5", "tagger.keras", "early.keras", "classifier.h5"])
def test_keras_2_files_give_keras_2s_outputs(name, backend):
    expected = np.load((FOLDER / name).with_suffix(".npz"))
    model = lf.from_keras(FOLDER / name, backend=backend)
    assert_close(model(expected["x"])[0], expected["y"], 2e-5)


@pytest.mark.parametrize("name", ["branches.h5", "branches.keras"])
def test_branching_keras_2_files_give_keras_2s_outputs(name):
    arrays = dict(np.load(FOLDER / "branches.npz"))
    expected = arrays.pop("y")
    assert_close(lf.from_keras(FOLDER / name)(arrays)[0], expected, 2e-5)


def test_cudnn_weights_give_the_outputs_of_keras_conversion():
    expected = np.load(FOLDER / "cudnn.npz")
    layers = [lf.from_keras(FOLDER / "cudnn.h5", name, **USUAL) for name in ("lstm", "gru")]
    assert_close(lf.Sequential(*layers)(expected["x"])[0], expected["y"], 2e-5)


def test_a_weights_only_file_is_never_guessed_at():
    path = FOLDER / "cudnn.h5"
    with pytest.raises(ValueError, match="found 'lstm', 'gru'"):
        lf.from_keras(path)
    with pytest.raises(ValueError, match="does not record the recurrent_activation"):
        lf.from_keras(path, "gru", activation="tanh")
    with pytest.raises(ValueError, match="has no merge_mode"):
        lf.from_keras(path, "gru", merge_mode="sum", **USUAL)
    with pytest.raises(ValueError, match="records its own 'activation'"):
        lf.from_keras(FOLDER / "tagger.h5", activation="relu")
    layer = lf.from_keras(path, "gru", **USUAL | {"recurrent_activation": "hard_sigmoid"})
    assert layer.config()["gate_activation"] == ("hard_sigmoid", 0.2)


def test_reading_a_file_imports_no_framework():
    script = (
        f"import sys, lstmfast as lf; assert not {{'h5py', 'onnx'}} & set(sys.modules); "
        f"lf.from_keras({str(FOLDER / 'tagger.keras')!r}); "
        "assert not {'keras', 'tensorflow', 'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(lf.__file__).parents[1])


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("h5py", lambda: lf.from_keras(FOLDER / "tagger.h5"), "keras"),
        ("onnx", lambda: lf.from_onnx(b""), "onnx"),
        ("onnx", lambda: lf.to_onnx(lf.GRU(1, 1)), "onnx"),
    ],
)
def test_a_missing_package_names_its_extra(module, call, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"'{extra}' extra"):
        call()


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(FOLDER / "classifier.h5", tmp_path)


def edit_layers(path, change, version=None):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"])
        file.attrs["model_config"] = json.dumps(config)
        file.attrs["keras_version"] = version or file.attrs["keras_version"]


def test_a_lambda_layer_is_named_and_its_neighbours_can_be_taken(copy):
    entry = {"class_name": "Lambda", "config": {"name": "own", "function": ["4wEA", None, None]}}
    edit_layers(copy, lambda layers: layers.append(entry))
    with pytest.raises(ValueError, match=r"Lambda 'own'.*recurrent ones are 'simple_rnn', 'lstm"):
        lf.from_keras(copy)
    assert lf.from_keras(copy, "simple_rnn", weights_only=True)[0].hidden_size == 2


@pytest.mark.parametrize("call", ["x", [], [["ahead", 0, 0, {}]], [["layer_normalization", 0, 0]]])
def test_calls_that_name_nothing_or_go_in_a_circle_are_refused(call, tmp_path):
    path = shutil.copy(FOLDER / "branches.h5", tmp_path)
    edit_layers(path, lambda layers: layers[-1].update(inbound_nodes=[call]))
    with pytest.raises(ValueError, match=r"name its input|damaged|circle"):
        lf.from_keras(path)


def test_the_files_version_decides_the_slope_and_the_reach_of_masks(copy):
    def imported(version, **options):
        edit_layers(copy, list, version)
        model = lf.from_keras(copy, **options)
        return model[-1].config()["activation"][1], model[0].config()["first_only"]

    assert imported("2.2.4-tf") == (0.2, False)
    assert imported("3.15.1") == imported("3.17.0", keep_mask=True) == (1 / 6, False)
    with pytest.warns(UserWarning, match="ends a mask"):
        assert imported("3.16.0") == (1 / 6, True)
    for version, named in (("3.17.0", "keep_mask"), ("1.2.2", "Keras 2 or 3")):
        with pytest.raises(ValueError, match=named):
            imported(version)


@pytest.mark.parametrize("fault", ["external link", "external storage", "virtual", "absurd size"])
def test_weights_must_be_in_the_file_itself(fault, copy, tmp_path):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["kernel"] = np.ones((3, 2), "f")
    with h5py.File(copy, "r+") as file:
        group = file["model_weights/simple_rnn"]
        name = group.attrs["weight_names"][0]
        del group[name]
        if fault == "external link":
            group[name] = h5py.ExternalLink(other, "kernel")
        elif fault == "external storage":
            group.create_dataset(name, (3, 2), "f", external=[(other, 0, 24)])
        elif fault == "virtual":
            layout = h5py.VirtualLayout((3, 2), "f")
            layout[:] = h5py.VirtualSource(other, "kernel", (3, 2))
            group.create_virtual_dataset(name, layout)
        else:
            group.create_dataset(name, (10**12, 2), "f", chunks=(8, 2))
    with pytest.raises(ValueError, match=r"only a link|another file|claims 8000000000000 bytes"):
        lf.from_keras(copy)


def test_absurd_sizes_in_a_config_or_an_archive_are_refused(copy, tmp_path):
    edit_layers(copy, lambda layers: layers[2]["config"].update(units=10**12))
    with pytest.raises(ValueError, match="kernel must have shape"):
        lf.from_keras(copy)
    with zipfile.ZipFile(tmp_path / "model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", bytes(1 << 22))
    with pytest.raises(ValueError, match="claims"):
        lf.from_keras(tmp_path / "model.keras")


@pytest.mark.parametrize("name", ["tagger.h5", "tagger.keras"])
def test_damaged_files_raise_value_errors(name, tmp_path):
    content, path = (FOLDER / name).read_bytes(), tmp_path / name
    for damaged in (b"", generator().bytes(999), content[:100], content[: len(content) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is not one or is damaged"):
            lf.from_keras(path)
    with pytest.raises(FileNotFoundError):
        lf.from_keras(tmp_path / "absent.h5")
    with pytest.raises(TypeError, match="source must be"):
        lf.from_keras({})


def test_a_saved_model_folder_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ValueError, match=r"SavedModel is not read.*\.keras"):
        lf.from_keras(tmp_path)
