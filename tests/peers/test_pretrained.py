"""Published models, imported and compared with runs that share no code with the importers."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from support import assert_close, generator

import lstmfast as lf

os.environ.setdefault("KERAS_BACKEND", "jax")
onnx, ort, h5py, keras = map(pytest.importorskip, ["onnx", "onnxruntime", "h5py", "keras"])
pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif("LSTMFAST_DATA" not in os.environ, reason="LSTMFAST_DATA is not set"),
]

MODELS = Path(os.environ.get("LSTMFAST_DATA", ""), "models")
TEXTGENRNN = MODELS / "textgenrnn/textgenrnn_weights.hdf5"
USUAL = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def stored(path, layer):
    with h5py.File(path) as file:
        return [file[layer][name][()] for name in file[layer].attrs["weight_names"]]


def run_in_keras(weights, x):
    layer = keras.layers.LSTM(128, return_sequences=True, recurrent_initializer="zeros")
    layer.build(x.shape)
    layer.set_weights(weights)
    return layer(x)


def test_sileros_node_matches_the_whole_graph_and_the_pytorch_weights():
    path = MODELS / "silero_vad/silero_vad_16k_sequence.onnx"
    model, rng = onnx.load(path), generator()
    (node,) = [node for node in model.graph.node if node.op_type == "LSTM"]
    tapped = [node.input[0], node.output[0]]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, tapped))
    h, c = rng.uniform(-1, 1, (2, 1, 1, 128)).astype("f")
    sound = rng.normal(0, 0.1, (30, 576)).astype("f")
    x, y, *state = ort.InferenceSession(model.SerializeToString()).run(
        [*tapped, "hn", "cn"], {"input": sound, "h": h, "c": c}
    )
    weights = path.with_name("silero_vad_16k.safetensors")
    for layer in (
        lf.from_onnx(path, node.name),
        lf.from_torch(weights, prefix="lstm_cell", batch_first=False),
    ):
        assert_close(layer(x, (h, c)), (y[:, 0], state), 2e-5)
    whole = lf.from_onnx(path)({"input": sound, "h": h, "c": c})[0]
    assert_close([whole["hn"], whole["cn"]], state, 2e-5)


def test_dtlns_whole_first_model_streams_like_onnx_runtime():
    path = MODELS / "dtln/model_1.onnx"
    session, model = ort.InferenceSession(path), lf.from_onnx(path)
    stream, state = model.stream(), np.zeros((1, 2, 128, 2), "f")
    for frame in np.abs(np.fft.rfft(generator().normal(0, 0.05, (50, 512)))).astype("f"):
        mask, state = session.run(None, {"input_2": frame[None, None], "input_3": state})
        assert_close(stream.step(frame), mask[0, 0], 2e-5)
    assert_close(stream.state[0], [state[0, ..., 0], state[0, ..., 1]], 2e-5)
    assert model.batch_first


@pytest.mark.parametrize("name", ["lstm", "lstm_1", "lstm_2", "lstm_3"])
def test_dtlns_keras_layers_match_keras(name):
    path = MODELS / "dtln/model.h5"
    layer = lf.from_keras(path, name, **USUAL)
    x = generator().normal(0, 0.3, (2, 20, layer.input_size)).astype("f")
    assert_close(layer(x)[0], run_in_keras(stored(path, name), x), 2e-5)


def textgenrnn_features():
    """Each next character, and on the 40 before it the embedding's and both layers' outputs."""
    vocabulary = json.loads(TEXTGENRNN.with_name("textgenrnn_vocab.json").read_text())
    text = ["<s>", *"What is the best way to learn about the history of the world?"]
    tokens = np.array([0] * 39 + [vocabulary[character] for character in text])
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], 40)
    features = [lf.from_keras(TEXTGENRNN, "embedding")(windows)[0]]
    for name in ("rnn_1", "rnn_2"):
        features.append(lf.from_keras(TEXTGENRNN, name, **USUAL)(features[-1])[0])
    return tokens[40:], features


def test_textgenrnns_cudnn_layers_match_keras():
    features = textgenrnn_features()[1]
    for name, x, y in zip(("rnn_1", "rnn_2"), features, features[1:], strict=False):
        kernel, recurrent, bias = stored(TEXTGENRNN, name)
        plain = [
            np.hstack([gate.T.reshape(gate.shape, order="F") for gate in np.hsplit(kernel, 4)]),
            np.hstack([gate.T for gate in np.hsplit(recurrent, 4)]),
            bias[:512] + bias[512:],
        ]
        assert_close(y, run_in_keras(plain, x), 2e-5)


def test_textgenrnn_predicts_english():
    """Only the right reading of the CuDNN layout can: a blind guess costs ln 465 = 6.1 nats."""
    targets, features = textgenrnn_features()
    features, (attention,) = np.concatenate(features, -1), stored(TEXTGENRNN, "attention")
    summary = (softmax(features @ attention, 1) * features).sum(1)
    probabilities = lf.from_keras(TEXTGENRNN, "output", activation="softmax")(summary)[0]
    assert -np.log(probabilities[np.arange(len(targets)), targets]).mean() < 2
