"""ONNX Runtime on an exported estimator, from raw input."""

import json

import numpy as np
import pytest
from fitted_estimators import CASES, answer, fitted, raw_input
from onnx_models import onnx, ort

import lstmfast as lf

pytestmark = pytest.mark.peer


def session_of(proto):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(proto.SerializeToString(), options)


def expected(estimator, X):
    if getattr(estimator, "crf", False):
        return np.searchsorted(estimator.classes_, estimator.predict(X))
    return np.asarray(answer(estimator, X))


@pytest.mark.parametrize("name", CASES)
def test_the_file_predicts_from_raw_input_of_any_size(name, tmp_path):
    estimator = fitted(name)
    lf.to_onnx(estimator, tmp_path / "model.onnx")
    onnx.checker.check_model(proto := onnx.load(tmp_path / "model.onnx"), full_check=True)
    session = session_of(proto)
    assert [entry.name for entry in session.get_inputs()] == ["x"]
    for size, steps in [(1, 1), (5, 31), (2, 64)]:
        x, X = raw_input(estimator, size, steps)
        found, wanted = session.run(None, {"x": x})[0], expected(estimator, X)
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["bank", "holes", "tagger", "rows"])
def test_a_padded_batch_takes_lengths(name):
    estimator, lengths = fitted(name), np.array([17, 4, 1], np.int32)
    x, _ = raw_input(estimator, 3, 17)
    found = session_of(lf.to_onnx(estimator, lengths=True)).run(None, {"x": x, "lengths": lengths})
    for own, sample, length in zip(found[0], x, lengths, strict=True):
        wanted = answer(estimator, [sample[:length]])[0]
        own = own if estimator.model_.pools else own[:length]
        np.testing.assert_allclose(own, wanted, atol=1e-5)


def test_a_causal_estimator_carries_its_state_from_call_to_call():
    estimator = fitted("causal")
    session, (x, _) = session_of(lf.to_onnx(estimator, state=True)), raw_input(estimator, 2, 12)
    x[:, 5] = np.nan
    ports = session.get_inputs()[1:]
    state = [np.zeros([2 if n == "batch" else n for n in p.shape], np.float32) for p in ports]
    for piece in (x[:, :5], x[:, 5:]):
        feeds = {port.name: array for port, array in zip(ports, state, strict=True)}
        found, *state = session.run(None, {"x": piece, **feeds})
    np.testing.assert_allclose(found, estimator.predict_proba(x), atol=1e-5)
    with pytest.raises(ValueError, match=r"cannot carry a state.*bidirectional=False"):
        lf.to_onnx(fitted("classifier"), state=True)


def test_holes_are_filled_without_a_loop():
    assert "Scan" not in {node.op_type for node in lf.to_onnx(fitted("holes")).graph.node}


def test_the_file_names_its_classes_channels_and_words():
    def metadata(name):
        return {own.key: own.value for own in lf.to_onnx(fitted(name)).metadata_props}

    assert json.loads(metadata("classifier")["classes"]) == ["a", "b", "c"]
    assert json.loads(metadata("rows")["channels"]) == ["load", "heat", "kind=new", "kind=old"]
    assert json.loads(metadata("texts")["vocabulary"]) == fitted("texts").vocabulary_.ids_


def test_the_file_imports_as_the_same_graph():
    estimator = fitted("holes")
    x, _ = raw_input(estimator, 3, 20)
    assert np.array_equal(lf.from_onnx(lf.to_onnx(estimator))(x)[0], estimator.graph_(x)[0])
