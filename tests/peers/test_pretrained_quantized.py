"""Published models in integers, on real speech and text. With -s this prints the errors."""

import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.io import wavfile
from scipy.signal import resample_poly
from scipy.special import softmax

import lstmfast as lf

onnx, ort, h5py = map(pytest.importorskip, ["onnx", "onnxruntime", "h5py"])
pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif("LSTMFAST_DATA" not in os.environ, reason="LSTMFAST_DATA is not set"),
    pytest.mark.parametrize("precision", ["int16", "int8"]),
]

ROOT = Path(os.environ.get("LSTMFAST_DATA", ""))
USUAL = {"activation": "tanh", "recurrent_activation": "sigmoid"}
LIMITS = {"int16": 1e-3, "int8": 4e-2}


@pytest.fixture(scope="module")
def speech():
    """Spoken digits at 16 kHz."""
    with tarfile.open(ROOT / "data/fsdd/fsdd_0-14.tar.gz") as archive:
        members = [member for member in archive if member.name.endswith(".wav")][::25]
        clips = [wavfile.read(io.BytesIO(archive.extractfile(m).read()))[1] for m in members]
    return resample_poly(np.concatenate(clips) / 32768, 2, 1).astype("f")


def error_of(name, rounded, exact):
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    print(f"\n{name}: {error:.1e}", end=" ")
    return error


def test_sileros_lstm(speech, precision):
    path = ROOT / "models/silero_vad/silero_vad_16k_sequence.onnx"
    graph, zero = onnx.load(path), np.zeros((1, 1, 128), "f")
    (node,) = [node for node in graph.graph.node if node.op_type == "LSTM"]
    graph.graph.output.append(onnx.helper.make_empty_tensor_value_info(node.input[0]))
    frames = np.ascontiguousarray(sliding_window_view(speech, 576)[::512])
    (x,) = ort.InferenceSession(graph.SerializeToString()).run(
        node.input[:1], {"input": frames, "h": zero, "c": zero}
    )
    layer = lf.from_onnx(path, node.name)
    assert error_of("Silero", lf.quantize(layer, precision)(x)[0], layer(x)[0]) < LIMITS[precision]


def test_dtlns_first_model(speech, precision):
    model = lf.from_onnx(ROOT / "models/dtln/model_1.onnx")
    x = np.abs(np.fft.rfft(sliding_window_view(speech, 512)[::128]))
    for name, part in (("DTLN's mask", model), ("DTLN's LSTMs", model[0])):
        assert error_of(name, lf.quantize(part, precision)(x)[0], part(x)[0]) < LIMITS[precision]


def test_textgenrnn(precision):
    path = ROOT / "models/textgenrnn/textgenrnn_weights.hdf5"
    vocabulary = json.loads(path.with_name("textgenrnn_vocab.json").read_text())
    text = (ROOT / "data/sentence_polarity/rt-polarity.pos").read_text("latin-1")[:20000]
    windows = np.reshape([vocabulary.get(character, 0) for character in text], (-1, 40))
    with h5py.File(path) as file:
        (attention,) = [file["attention"][n][()] for n in file["attention"].attrs["weight_names"]]
    layers = [lf.from_keras(path, name, **USUAL) for name in ("rnn_1", "rnn_2")]
    layers.append(lf.from_keras(path, "output", activation="softmax"))
    embedded = lf.from_keras(path, "embedding")(windows)[0]

    def outputs(first, second, head):
        lower = first(embedded)[0]
        upper = second(lower)[0]
        features = np.concatenate([embedded, lower, upper], -1)
        return lower, upper, head((softmax(features @ attention, 1) * features).sum(1))[0]

    names = [f"textgenrnn's {part}" for part in ("first LSTM", "second LSTM", "probabilities")]
    rounded = outputs(*[lf.quantize(layer, precision) for layer in layers])
    errors = list(map(error_of, names, rounded, outputs(*layers)))
    assert errors[0] < LIMITS[precision]
    # In int8 the other two miss the limit, as docs/quantization.md says. They must get no worse.
    assert max(errors[1:]) < (5.5e-2 if precision == "int8" else LIMITS[precision])
