"""Model files: they give back what was saved, or say why they cannot."""

import gzip
import io
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import threading
import time
import zipfile

import hosts
import numpy as np
import processes
import pytest
import safetensors.numpy
import saved_models
from support import TOLERANCE, assert_close, assert_same, refusing

import lstmfast as lf
from lstmfast.storage import container, models, read_file, write_file

OLD_FILES = sorted(saved_models.FOLDER.glob("format_*/*.safetensors"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def saved(path):
    lf.save(lf.Sequential(lf.RNN(2, 2, seed=0), lf.Dense(2, 1, seed=0)), path)
    return path


def leaves(model):
    if isinstance(model, lf.Sequential):
        return [leaf for layer in model for leaf in leaves(layer)]
    return [model]


def edit_header(path, edit):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


def assert_refused(path, cause):
    with refusing(cause) as caught:
        lf.load(path)
    assert str(path) in str(caught.value)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("make", [saved_models.tokens, saved_models.features, saved_models.doubles])
def test_a_loaded_model_has_the_same_layers_weights_and_outputs(make, path):
    model = make(lf, recurrent_dropout=0.2, init="chrono", chrono_steps=9, backend="blas")
    x = [[1, 2, 3]] if model.takes_tokens else hosts.X[:2, :5, :3]
    lf.save(model, path)
    loaded = lf.load(path)
    assert repr(loaded) == repr(model)
    assert [leaf.config() for leaf in leaves(loaded)] == [leaf.config() for leaf in leaves(model)]
    assert_same(loaded.parameters(), model.parameters())
    assert_same(loaded(x), model(x))
    assert_same(loaded.forward(x, rng=3)[0], model.forward(x, rng=3)[0])


def test_a_lone_layer_keeps_its_layout_and_pooling(path):
    for layer in [lf.GRU(24, 3, batch_first=False, return_sequences=False), lf.MaxPool()]:
        lf.save(layer, str(path))
        assert_same(lf.load(os.fsencode(path))(hosts.X), layer(hosts.X))


@pytest.mark.parametrize("file", OLD_FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_files_of_every_format_version_give_their_recorded_outputs(file, backend):
    expected = json.loads((file.parent / "expected.json").read_text())[file.name]
    model = lf.load(file, backend=backend)
    assert {leaf.backend for leaf in leaves(model) if hasattr(leaf, "backend")} == {backend}
    tolerance = {"int16": 5e-4, "int8": 3e-2}.get(model.quantized, TOLERANCE[model.dtype.name])
    assert_close(model(expected["x"])[0], np.array(expected["y"]), tolerance)


def test_a_saved_graph_gives_the_outputs_that_onnx_runtime_gave(backend):
    folder = saved_models.FOLDER / "graph_0.2.0"
    graph = lf.load(folder / "detector.safetensors", backend=backend)
    assert graph.backend == backend
    for case in json.loads((folder / "expected.json").read_text()):
        found = graph({"x": case["x"], "rate": case["rate"]}, case["h"])
        assert_close(found, (np.array(case["y"]), np.array(case["hn"])), TOLERANCE["float32"])


def test_every_format_version_has_files():
    versions = range(1, container.FORMAT_VERSION + 1)
    assert {file.parent.name for file in OLD_FILES} == {f"format_{n}" for n in versions}


def test_every_public_layer_is_savable():
    public = [getattr(lf, name) for name in lf.__all__]
    layers = {cls for cls in public if isinstance(cls, type) and issubclass(cls, lf.Layer)}
    assert {cls.__name__ for cls in layers - {lf.Layer}} <= models.HOMES.keys()


def test_other_programs_read_the_weights_by_their_names(path):
    model = saved_models.tokens(lf)
    lf.save(model, path)
    assert_same(safetensors.numpy.load_file(path), model.parameters())


def test_equal_models_give_equal_files(saved, tmp_path):
    lf.save(lf.load(saved), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_a_loaded_model_does_not_depend_on_its_file(saved):
    model, expected = lf.load(saved), lf.load(saved)(hosts.X[..., :2])
    saved.write_bytes(b"")
    assert_same(model(hosts.X[..., :2]), expected)


def test_a_save_during_updates_holds_the_weights_of_one_moment(path):
    model = lf.Sequential(*[lf.Dense(1, 1, bias=False) for _ in range(200)])
    stop = threading.Event()

    def fill(value):
        model.load_parameters(dict.fromkeys(model.parameters(), np.full((1, 1), value)))

    def update():
        while not stop.is_set():
            fill(time.perf_counter() % 1)

    fill(0)
    thread = threading.Thread(target=update)
    thread.start()
    try:
        for _ in range(8):
            lf.save(model, path)
            assert len({weight.item() for weight in read_file(path, "model")[1].values()}) == 1
    finally:
        stop.set()
        thread.join()


class Fitted:
    """Stands for a class above the layers, such as an estimator."""

    def __init__(self, fields):
        self.fields = fields

    def _saved_fields(self):
        return self.fields

    @classmethod
    def _from_saved_fields(cls, fields):
        return cls(fields)


def test_a_listed_class_saves_its_values_arrays_and_models(path, monkeypatch):
    monkeypatch.setitem(models.HOMES, "Fitted", __name__)
    plain = {"labels": ["é", None, 2**70, (1.5, True)], "keys": {"class": "LSTM", "array": None}}
    scales = {"a.b": np.arange(3.0), "a": {"b": np.arange(2)}, "": np.ones(())}
    network = lf.GRU(2, 3)
    lf.save(Fitted({**plain, "count": np.int64(4), "scales": scales, "network": network}), path)
    fields = lf.load(path, backend="blas").fields
    assert fields["network"].backend == "blas"
    assert_same(fields.pop("network").parameters(), network.parameters())
    assert_same(fields.pop("scales"), scales)
    assert fields == {**plain, "count": 4}


def test_arrays_of_any_layout_come_back_equal(path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {"fortran": grid.T, "strided": grid[::-1, ::2], "swapped": grid.astype(">f4")}
    arrays |= {"empty": grid[:0], "scalar": np.int64(3), "flags": grid > 4}
    write_file(path, "checkpoint", {"best": float("inf"), "seed": 2**127}, arrays)
    description, found = read_file(path, "checkpoint")
    assert description == {"best": float("inf"), "seed": 2**127}
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert found[name].shape == array.shape and np.array_equal(found[name], array)


def test_unknown_classes_are_refused_and_the_old_file_stays(saved):
    class LSTM(lf.LSTM):
        pass

    before = saved.read_bytes()
    for model in [LSTM(2, 2), lf.Sequential(lf.Dense(2, 2), LSTM(2, 2)), {"weight": 1}]:
        with pytest.raises(TypeError, match="model must be one of lstmfast's own classes"):
            lf.save(model, saved)
    assert saved.read_bytes() == before


def test_wrong_arguments_are_named(saved, tmp_path):
    model = lf.load(saved)
    with pytest.raises(TypeError, match="model must be"):
        lf.save(saved, model)
    with pytest.raises(TypeError, match="path must be"):
        lf.save(model, io.BytesIO())
    with pytest.raises(ValueError, match="backend must be one of"):
        lf.load(saved, backend="gpu")
    os.mkfifo(tmp_path / "pipe")
    for use in (lf.load, lambda path: lf.save(model, path)):
        for missing in (f"{tmp_path}/missing/model", f"{tmp_path}/missing/"):
            with pytest.raises(FileNotFoundError) as caught:
                use(missing)
            assert caught.value.filename == missing
        with pytest.raises(IsADirectoryError):
            use(tmp_path)
        with pytest.raises(ValueError, match="regular file"):
            use(tmp_path / "pipe")


def test_a_flipped_bit_anywhere_is_noticed(saved):
    content = saved.read_bytes()
    for index, byte in enumerate(content):
        saved.write_bytes(content[:index] + bytes([byte ^ 1 << index % 8]) + content[index + 1 :])
        with pytest.raises(ValueError, match=r"damaged|newer"):
            lf.load(saved)


def test_a_truncated_or_extended_file_is_noticed(saved):
    content = saved.read_bytes()
    for changed in [content[:size] for size in range(1, len(content), 7)] + [content + b"\n"]:
        saved.write_bytes(changed)
        assert_refused(saved, "damaged")


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return buffer.getvalue()


FOREIGN = {
    "empty": b"",
    "zip archive": zipped(),
    "gzip": gzip.compress(b"model"),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not a safetensors file": pickle.dumps({"weight": np.ones(3)}),
    "another program wrote it": safetensors.numpy.save({"weight": np.ones(3)}),
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_file_is_named_for_what_it_is(cause, path):
    path.write_bytes(FOREIGN[cause])
    assert_refused(path, cause)


def test_a_file_of_another_kind_is_refused(path):
    write_file(path, "checkpoint", {}, {})
    assert_refused(path, "holds a checkpoint, not a model")


def test_a_newer_format_asks_for_an_upgrade(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        lf.save(lf.load(saved), saved)
    assert_refused(saved, "newer format version .* upgrade")


@pytest.mark.parametrize(
    "claim",
    [
        {"shape": [2**40, 2**40]},
        {"shape": [2**38], "data_offsets": [0, 2**40]},
        {"shape": [-1]},
        {"shape": [4], "dtype": "BF16"},
        {"shape": [8], "dtype": "F8_E4M3"},
        {"shape": [1], "dtype": "C64"},
        {"dtype": "I32"},
    ],
)
def test_a_header_with_absurd_sizes_or_types_is_refused(claim, saved):
    edit_header(saved, lambda header: header["0.bias_l0"].update(claim))
    assert_refused(saved, "damaged")


def test_an_absurd_header_length_is_refused(saved):
    for length in (2**63, 2**64 - 1, 99_000_000):
        saved.write_bytes(length.to_bytes(8, "little") + saved.read_bytes()[8:])
        assert_refused(saved, "damaged")


@pytest.mark.parametrize("text", ["[]", "{", '{"format_version": "1"}', "[" * 100_000], ids=len)
def test_an_unreadable_description_is_refused(text, saved):
    edit_header(saved, lambda header: header["__metadata__"].update(lstmfast=text))
    assert_refused(saved, "damaged")


def layer_node(name, **config):
    return {"class": name, "config": config}


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (layer_node("LSTM", input_size=9999, hidden_size=9999, num_layers=1000), "missing"),
        (layer_node("LSTM", input_size=2, hidden_size=10**30), "hidden_size must be at most"),
        (layer_node("Embedding", num_embeddings=10**9, embedding_dim=10**9), "must have shape"),
        (layer_node("Dense", input_size=9999, output_size=9999, parameters=None), "missing"),
        (layer_node("Dropout", p=10**400), "too large"),
        (layer_node("Dropout", option_of_the_future=1), "option_of_the_future"),
        (layer_node("Dropout"), "nothing uses the arrays"),
        (layer_node("Transformer"), "'Transformer' is unknown"),
        (layer_node("os.getcwd"), "'os.getcwd' is unknown"),
        ({"class": "Sequential", "layers": [1]}, "layer 0 must be"),
        ({"class": "LSTM", "config": 3}, "damaged"),
        (None, "damaged"),
    ],
)
def test_an_impossible_model_with_a_right_checksum_is_refused(description, cause, path):
    write_file(path, "model", description, {"weight": np.ones((2, 2))})
    assert_refused(path, cause)


def test_a_full_disk_raises_and_leaves_only_the_old_file(saved):
    before = saved.read_bytes()
    assert str(saved) in processes.run("hosts.save_to_a_full_disk", str(saved), False)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_kill_inside_the_write_leaves_the_old_file_whole(saved):
    before = saved.read_bytes()
    with processes.started("hosts.save_to_a_full_disk", str(saved), True) as process:
        assert process.wait(processes.PATIENCE_SECONDS) == -signal.SIGXFSZ
    assert saved.read_bytes() == before


def test_readers_see_whole_files_while_two_writers_run_and_are_killed(path):
    def check():
        weight = lf.load(path).parameters()["weight"]
        assert weight.min() == weight.max() >= 1

    with (
        processes.started("hosts.save_for_ever", str(path)) as first,
        processes.started("hosts.save_for_ever", str(path)) as second,
    ):
        for _ in range(10):
            assert first.stdout.readline().strip().isdigit()
            assert second.stdout.readline().strip().isdigit()
            check()
    check()


def test_the_content_reaches_the_disk_before_the_rename_and_the_rename_after(saved, monkeypatch):
    model, old, synced = lf.load(saved), saved.stat().st_ino, []

    def record(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, status.st_size, saved.stat().st_ino))

    monkeypatch.setattr(os, "fsync", record)
    lf.save(model, saved)
    new, folder = saved.stat(), saved.parent.stat()
    assert synced == [(new.st_ino, new.st_size, old), (folder.st_ino, folder.st_size, new.st_ino)]


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    umask = os.umask(0o027)
    try:
        lf.save(lf.Dense(1, 1), path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        for mode in (0o600, 0o664):
            path.chmod(mode)
            lf.save(lf.Dense(1, 1), path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(umask)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(saved):
    saved.chmod(0o444)
    with pytest.raises(PermissionError):
        lf.save(lf.Dense(1, 1), saved)


def test_saving_through_a_link_replaces_its_target(tmp_path):
    link, target = tmp_path / "current", tmp_path / "versions" / ("é" * 125)
    target.parent.mkdir()
    link.symlink_to(target.relative_to(tmp_path))
    for size in (1, 2):
        lf.save(lf.Dense(1, size), link)
        assert link.is_symlink()
        assert lf.load(target).output_size == size


def test_loading_and_predicting_import_nothing_heavy(path):
    lf.save(lf.LSTM(24, 8), path)
    modules = processes.run("hosts.print_modules_after_a_prediction", str(path)).split()
    assert "lstmfast" in modules
    assert not {"scipy", "tqdm", "threadpoolctl", "matplotlib", "torch", "onnx"} & set(modules)


@pytest.mark.parametrize("module", ["numpy.random", "hashlib", "lstmfast.keras.selection"])
def test_import_leaves_costly_modules_alone(module):
    script = f"import sys, lstmfast; sys.exit({module!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
