"""An embedding with few tokens is folded into the next cell, which must change no result."""

import copy

import numpy as np
import pytest
from support import engine, taking

import lstmfast as lf

CELLS = [
    (lf.LSTM, {}),
    (lf.LSTM, {"bidirectional": True, "num_layers": 2, "dropout": 0.3, "recurrent_dropout": 0.2}),
    (lf.LSTM, {"layer_norm": True, "batch_first": False}),
    (lf.LSTM, {"layer_norm": "recurrent", "bias": False, "return_sequences": False}),
    (lf.GRU, {"reverse": True}),
    (lf.GRU, {"reset_after": False}),
    (lf.RNN, {}),
]


def example(cell, options, dtype="float64", backend="packed"):
    rng = np.random.default_rng(0)
    embedding = lf.Embedding(11, 5, dtype=dtype, seed=1)
    rnn = cell(5, 19, dtype=dtype, backend=backend, **options)
    rnn.load_parameters({k: rng.uniform(-0.4, 0.4, v.shape) for k, v in rnn.parameters().items()})
    tokens, lengths = rng.integers(0, 11, (40, 40)), rng.integers(0, 41, 40)
    return lf.Sequential(embedding, rnn), tokens, lengths


def unfolded(model, monkeypatch):
    monkeypatch.setattr("lstmfast.cells.wiring.MAX_TABLE_BYTES", 0)
    return copy.deepcopy(model)


@pytest.mark.parametrize("split", [None, "rows", "units"])
@pytest.mark.parametrize("backend", ["packed", "blas"])
@pytest.mark.parametrize(("cell", "options"), CELLS)
def test_folding_changes_no_output_or_gradient(cell, options, backend, split, monkeypatch):
    model, tokens, lengths = example(cell, options, backend=backend)

    def run():
        y, _, backward = model.forward(tokens, lengths=lengths, rng=3, resets=tokens == 0)
        return {"y": y} | backward(np.cos(y))[2]

    with engine(threads=2, split=split), taking("look-up"):
        found = run()
    model = unfolded(model, monkeypatch)
    with taking() as taken:
        expected = run()
    assert "look-up" not in taken
    assert list(found) == list(expected)
    for name in expected:
        assert np.abs(found[name] - expected[name]).max() < 1e-11 * np.abs(expected[name]).max()


@pytest.mark.parametrize(("cell", "options"), CELLS)
def test_folded_inference_is_bitwise_the_same(cell, options, monkeypatch):
    model, tokens, lengths = example(cell, options, "float32")
    with taking("look-up"):
        found = model(tokens, lengths=lengths)[0]
    model = unfolded(model, monkeypatch)
    np.testing.assert_array_equal(found, model(tokens, lengths=lengths)[0])


@pytest.mark.parametrize("index", [0, 1])
def test_either_layer_may_be_frozen_or_updated_alone(index, monkeypatch):
    model, tokens, _ = example(lf.LSTM, {})
    model(tokens)
    model[index].load_parameters({k: 2 * v for k, v in model[index].parameters().items()})
    frozen = {name for name in model.parameters() if name.startswith(str(index))}
    with taking("look-up"):
        y, _, backward = model.forward(tokens)
    found = backward(y, input_grad=False, frozen=frozen)[2]
    model = unfolded(model, monkeypatch)
    expected = model.forward(tokens)[2](y)[2]
    assert found.keys() == expected.keys() - frozen
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-9, atol=1e-11)


def test_an_id_out_of_range_is_still_refused():
    model, tokens, _ = example(lf.LSTM, {})
    tokens[3, 7] = 11
    with pytest.raises(ValueError, match="from 0 to 10, got 11 in sequence 3 at step 7"):
        model(tokens)
