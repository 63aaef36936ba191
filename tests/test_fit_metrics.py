"""`fit` reports metrics, and validates on a share of its samples."""

import numpy as np
import pytest
from support import assert_same, generator

import lstmfast as lf

X = generator().normal(size=(23, 6, 3))
LENGTHS = generator().integers(1, 7, 23)
LIVE = np.arange(6) < LENGTHS[:, None]
TAGS = X.argmax(-1)


def tagger(*last, batch_first=True):
    options = {"dtype": "float64", "seed": 0}
    cell = lf.GRU(3, 5, batch_first=batch_first, **options)
    return lf.Sequential(cell, lf.Dense(5, 3, **options), *last)


def fit(model, *data, **options):
    history = lf.fit(model, *data, **{"seed": 0, "progress": False, "batch_size": 4} | options)
    return {name: values for name, values in history.items() if name != "seconds"}


def largest(outputs, targets):
    return outputs.max(-1).mean()


@pytest.mark.parametrize("batch_first", [True, False])
def test_metrics_are_means_over_the_targets_that_count(batch_first):
    model, weights = tagger(batch_first=batch_first), generator().integers(0, 3, (23, 6))
    scores = tagger()(X, lengths=LENGTHS)[0]
    x, tags, own = (a if batch_first else a.swapaxes(0, 1) for a in (X, TAGS, weights))
    options = {"loss": "cross_entropy", "lengths": LENGTHS, "batch_size": 5}
    found = lf.evaluate(model, x, tags, metrics=["accuracy", largest], **options)
    is_right = scores.argmax(-1) == TAGS
    expected = {"accuracy": is_right[LIVE].mean(), "largest": scores[LIVE].max(-1).mean()}
    assert found == pytest.approx(expected | {"loss": lf.evaluate(model, x, tags, **options)})
    found = lf.evaluate(model, x, tags, metrics="accuracy", sample_weight=own, **options)
    assert found["accuracy"] == pytest.approx(np.average(is_right, weights=weights * LIVE))
    errors = (scores - X)[LIVE]
    found = lf.evaluate(model, x, x, metrics=["rmse", "mae"], lengths=LENGTHS, batch_size=5)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert found["mae"] == pytest.approx(abs(errors).mean())


def test_accuracy_follows_what_the_outputs_mean():
    def accuracy(model, y, loss):
        return lf.evaluate(model, X, y, loss=loss, metrics=["accuracy"])["accuracy"]

    scores = tagger()(X)[0]
    assert accuracy(tagger(), scores > 0, "binary_cross_entropy") == 1
    assert accuracy(tagger(lf.Softmax()), np.eye(3)[scores.argmax(-1)], "mse") == 1
    crf = lf.CRF(3, dtype="float64")
    crf.load_parameters({k: generator().normal(size=w.shape) for k, w in crf.parameters().items()})
    assert (crf.decode(scores) != scores.argmax(-1)).any()
    assert accuracy(tagger(crf), crf.decode(scores), "cross_entropy") == 1


def test_a_split_is_the_last_samples_given_as_validation_data():
    ragged = [[row[:n] for row, n in zip(a, LENGTHS, strict=True)] for a in (X, TAGS)]
    options = {"loss": "cross_entropy", "epochs": 2, "metrics": ["accuracy"]}
    weights = np.arange(23.0)
    held_out = lf.Minibatch(X[18:], TAGS[18:], LENGTHS[18:], weights[18:])
    expected = fit(
        tagger(), X[:18], TAGS[:18], lengths=LENGTHS[:18], sample_weight=weights[:18],
        validation_data=held_out, **options,
    )  # fmt: skip
    assert list(expected) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    options |= {"validation_split": 0.2, "sample_weight": weights}
    assert fit(tagger(), X, TAGS, lengths=LENGTHS, **options) == expected
    assert fit(tagger(), *ragged, **options) == expected


def test_a_run_with_metrics_resumes_in_the_middle_of_an_epoch(tmp_path):
    class Crash(lf.Callback):
        is_saved = False

        def on_update(self, run, loss):
            if run.updates == 8:
                raise KeyboardInterrupt

    def train(*callbacks, **more):
        stop = lf.EarlyStopping(monitor="val_accuracy")
        options = {"loss": "cross_entropy", "metrics": "accuracy", "validation_split": 0.2} | more
        history = fit(model := tagger(), X, TAGS, epochs=3, callbacks=[stop, *callbacks], **options)
        assert stop.best == max(history["val_accuracy"])
        return history, model.parameters()

    saving = {"checkpoint_path": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        train(Crash(), **saving)
    (history, weights), expected = train(**saving), train()
    assert history == expected[0]
    assert_same(weights, expected[1])
    with pytest.raises(ValueError, match="cannot resume"):
        train(**saving, validation_split=0.3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"metrics": ["f1"]}, "metrics must be one of"),
        ({"metrics": ["mae", lf.losses.mae]}, "'mae' twice"),
        ({"validation_split": 1}, "validation_split must be"),
        ({"validation_split": 0.99}, "samples on both sides"),
        ({"validation_split": 0.2, "validation_data": (X, X)}, "no validation_data"),
        ({"loss": {"tags": "mse"}}, r"names among \['y'\]"),
    ],
)
def test_wrong_options_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        fit(tagger(), X, X, **options)
