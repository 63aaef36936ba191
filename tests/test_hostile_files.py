"""Files that were made to mislead, with right checksums. tools/fuzz looks for more."""

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same, refusing

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMForecaster, LSTMRegressor, Vocabulary
from lstmfast.storage import read_file, write_file

X = np.random.default_rng(0).normal(size=(4, 6, 2))
SMALL = {"hidden_size": 3, "epochs": 1}
GONE = "(left out)"


def forge(path, kind, route, value):
    """Replace what these keys lead to in the description, leaving out its tags."""
    description, arrays = read_file(path, kind)
    node = description
    for key in route:
        parent = node
        if isinstance(node, dict) and key not in node:
            (parent,) = (node[tag] for tag in ("dict", "config", "tuple") if tag in node)
        node = parent.get(key) if isinstance(parent, dict) else parent[key]
    parent[key] = value
    if value is GONE:
        del parent[key]
    write_file(path, kind, description, arrays)


ESTIMATORS = {
    "classifier": lambda: LSTMClassifier(**SMALL).fit(X, list("abca")),
    "regressor": lambda: LSTMRegressor(**SMALL).fit(X, X[:, 0]),
    "vocabulary": lambda: Vocabulary().fit(["a b"]),
    "forecaster": lambda: LSTMForecaster(horizon=2).fit(X.ravel()),
}


@pytest.mark.parametrize(
    ("name", "route", "value"),
    [
        ("classifier", ["input_kind_"], "words"),
        ("classifier", ["input_kind_"], 0.0),
        ("classifier", ["views_", 0], False),
        ("classifier", ["n_channels_"], 2**40),
        ("classifier", ["patch_size_"], 2**32),
        ("classifier", ["classes_", "items"], ["a", "b"]),
        ("classifier", ["classes_", "items"], ["a" * 20_000] + [""] * 20_000),
        ("regressor", ["target_shape_"], GONE),
        ("vocabulary", ["ids_"], True),
        ("vocabulary", ["ids_", "pairs", 0, 1], 10**30),
        ("forecaster", ["head_"], GONE),
        ("forecaster", ["horizon"], 2**31),
        ("forecaster", ["seasons_"], [0]),
        ("forecaster", ["window_"], -1),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_an_estimator_that_could_not_predict_is_refused_on_loading(name, route, value, tmp_path):
    lf.save(ESTIMATORS[name](), path := tmp_path / "model")
    forge(path, "model", route, value)
    with refusing("cannot load"):
        lf.load(path)


@pytest.mark.parametrize(
    ("route", "value"),
    [
        (["settings"], "x"),
        (["fingerprint"], {"array": "missing"}),
        (["run", "dropout"], None),
        (["run", "weights", "bias_l0"], [1.0]),
        (["run", "position", "epoch"], "1"),
        (["run", "position", "seed"], -1),
        (["run", "position", "history", "loss"], 3),
        (["run", "position", "cursor", "batch"], 0.5),
        (["run", "position", "cursor", "state"], [1, 2]),
        (["run", "optimizer", "counts", "bias_l0"], GONE),
        (["run", "optimizer", "steps"], float("inf")),
        (["run", "optimizer", "lr"], "fast"),
        (["run", "callbacks", 0, "waited"], None),
        (["run", "callbacks", 0, "on_end"], 1),
        (["run", "callbacks", 0, "best_weights", "bias_l0"], GONE),
    ],
    ids=lambda value: f"{value!s:.50}",
)
def test_a_checkpoint_that_makes_no_sense_is_refused_and_changes_nothing(route, value, tmp_path):
    def train(model, epochs):
        options = {"callbacks": [lf.EarlyStopping()], "checkpoint_path": tmp_path / "run"}
        lf.fit(model, X, X, epochs=epochs, seed=0, progress=False, **options)

    train(lf.LSTM(2, 2, seed=0), 1)
    forge(tmp_path / "run", "training checkpoint", route, value)
    with refusing("cannot resume .* damaged"):
        train(model := lf.LSTM(2, 2, seed=0), 2)
    assert_same(model.parameters(), lf.LSTM(2, 2, seed=0).parameters())


def test_a_message_about_thousands_of_names_stays_short():
    with pytest.raises(ValueError, match=r"missing .*weight_ih_l0.*unexpected .*'0'") as caught:
        lf.GRU(1, 1, 1000, parameters=dict.fromkeys(map(str, range(1000))))
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "extra",
    [
        {f"weight_hh_l{level}": np.ones((1, 1)) for level in range(1, 100)},
        {"weight_ih_l0": np.ones((1, 100_000))},
    ],
    ids=["levels", "inputs"],
)
def test_a_state_dicts_shapes_are_checked_before_a_layer_of_their_size_is_made(extra, tmp_path):
    weights = {"weight_ih_l0": np.ones((512, 1)), "weight_hh_l0": np.ones((512, 128))}
    safetensors.numpy.save_file(weights | extra, tmp_path / "state")
    with refusing("weight_ih"):
        lf.from_torch(tmp_path / "state", batch_first=True)


def test_calls_of_one_layer_on_many_rows_are_counted_by_what_they_make(tmp_path, monkeypatch):
    def graph(calls):
        h = x = lf.Input((None, 40, 8))
        layer = lf.Dense(8, 8)
        for _ in range(calls):
            h = layer(h)
        return lf.Graph(x, h)

    lf.save(graph(20), tmp_path / "graph")
    monkeypatch.setattr("lstmfast.symbols.recipes.MAX_PRIMITIVES", 200)
    graph(2)
    for make in (lambda: graph(20), lambda: lf.load(tmp_path / "graph")):
        with pytest.raises(ValueError, match="at most 200 primitives"):
            make()
