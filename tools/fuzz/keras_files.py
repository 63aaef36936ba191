"""`lf.from_keras` on the Keras 2 files of the tests, and on files that Keras 3 writes."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

import h5py
import numpy as np

import lstmfast as lf

from .mutations import a_few, mutate_array, mutate_bytes, mutate_json
from .trials import exercise, may_refuse

KERAS_2 = Path(__file__).parents[2] / "tests" / "keras2"
WEIGHTS_ONLY = {"layer": "gru", "activation": "tanh", "recurrent_activation": "sigmoid"}
# Keras's configs are mostly settings that no importer reads.
UNREAD = ("initializer", "regularizer", "constraint", "build_config", "compile_config")


def write_samples(folder: Path) -> Iterator[Path]:
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    keras.utils.set_random_seed(0)
    layers, tokens = keras.layers, keras.Input((None,))
    y = layers.Embedding(5, 3, mask_zero=True)(tokens)
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True), merge_mode="sum")(y)
    y = layers.Dense(2, activation="softmax")(layers.Dropout(0.1)(y))
    stack = keras.Sequential([
        keras.Input((None, 3)), layers.Masking(), layers.GRU(2, return_sequences=True, name="gru"),
        layers.LeakyReLU(), layers.RNN(layers.LSTMCell(2), go_backwards=True),
    ])  # fmt: skip
    keras.Model(tokens, y).save(folder / "functional.keras")
    x = keras.Input((4, 3))
    h = layers.Add()([x, layers.Conv1D(3, 2, padding="same")(layers.LayerNormalization()(x))])
    h = layers.RNN([layers.GRUCell(2), layers.GRUCell(2)], return_sequences=True)(h[:, ::2] * 2)
    keras.Model(x, layers.Flatten()(h)).save(folder / "branches.keras")
    stack.save(folder / "stack.keras")
    stack.save_weights(folder / "stack.weights.h5")
    return (path for f in (folder, KERAS_2) for path in f.iterdir() if path.suffix in SUFFIXES)


def mutate_config(text: str | bytes, rng: Random) -> str:
    config = json.loads(
        text, object_hook=lambda d: {k: v for k, v in d.items() if not k.endswith(UNREAD)}
    )
    for _ in a_few(rng):
        config = mutate_json(config, rng)
    return json.dumps(config)


def mutate_hdf5(content: bytes, rng: Random) -> bytes:
    if rng.random() < 0.25:
        return mutate_bytes(content, rng)
    with h5py.File(buffer := io.BytesIO(content), "r+") as file:
        names: list[str] = []
        file.visit(names.append)
        item, name = file[rng.choice(["/", *names])], rng.choice(names)
        dataset = rng.choice([name for name in names if isinstance(file[name], h5py.Dataset)])
        match rng.randrange(8 if "model_config" in file.attrs else 5):
            case 0 if item.attrs:
                key = rng.choice(sorted(item.attrs))
                choices = [1, "", [], [b"\xff"], np.zeros((2, 2)), h5py.Empty("f"), names[:3]]
                item.attrs[key] = rng.choice(choices)
            case 0 | 1:
                del file[name]
                if target := rng.choice([None, h5py.SoftLink(name), file, file.get(dataset)]):
                    file[name] = target
            case 2:
                shape, _ = file[dataset].shape, file.pop(dataset)
                file.create_dataset(dataset, **rng.choice([
                    {"shape": (2**20, 2**20), "dtype": "f4", "chunks": (1, 4)},
                    {"shape": shape, "dtype": "f4"},
                    {"data": np.ones(shape, ">f4")},
                    {"data": np.ones(shape, np.longdouble)},
                    {"data": np.ones(shape, "f4,i4")},
                    {"data": np.ones(shape or 1), "compression": rng.choice(["gzip", "lzf"])},
                    {"data": h5py.Empty("f4")},
                ]))  # fmt: skip
            case 3 | 4:
                file[dataset] = mutate_array(file.pop(dataset)[()], rng)
            case _:
                file.attrs["model_config"] = mutate_config(file.attrs["model_config"], rng)
    return buffer.getvalue()


def mutate_archive(content: bytes, rng: Random) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([*members, "config.json", "config.json"])
    is_raw = rng.random() < 0.1
    if not is_raw:
        members[name] = (mutate_config if ".json" in name else mutate_hdf5)(members[name], rng)
    method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, method)
    return mutate_bytes(buffer.getvalue(), rng) if is_raw else buffer.getvalue()


SUFFIXES = {".h5": mutate_hdf5, ".keras": mutate_archive}


def mutate(sample: Path, path: Path, rng: Random) -> None:
    path.write_bytes(SUFFIXES[sample.suffix](sample.read_bytes(), rng))


def attempt(sample: Path, path: Path, rng: Random) -> None:
    options = WEIGHTS_ONLY if sample.stem in ("cudnn", "stack.weights") else {}
    with may_refuse():
        model = lf.from_keras(path, **options)
    exercise(model, path.with_name("again"))
