"""`fit` takes a graph's inputs and targets by name, with a loss for each output."""

import numpy as np
import pytest
from support import assert_close, assert_same, generator

import lstmfast as lf
from lstmfast import losses, ops

RNG, EXACT = generator(), {"dtype": "float64", "seed": 0}
X = {"steps": RNG.normal(size=(12, 6, 3)), "age": RNG.normal(size=(12, 2))}
Y = {"tags": X["steps"].argmax(-1), "level": X["age"][:, :1] + X["steps"][:, 0, :1]}
LENGTHS = RNG.integers(1, 7, 12)
LOSSES = {"loss": {"tags": "cross_entropy", "level": "mae"}, "loss_weights": {"level": 0.3}}


def two_heads(last=lambda scores: scores):
    steps, age = lf.Input((None, 3), name="steps"), lf.Input(2, name="age")
    h = lf.GRU(5, 4, **EXACT)(ops.concatenate([steps, age]))
    tags, level = last(lf.Dense(4, 3, **EXACT)(h)), lf.Dense(4, 1, **EXACT)(h[:, -1])
    return lf.Graph([steps, age], {"tags": tags, "level": level})


def fit(model, *data, **options):
    history = lf.fit(model, *data, **{"seed": 0, "progress": False} | options)
    return {name: values for name, values in history.items() if name != "seconds"}


def gradients_in_fit(model, *data, **options):
    before = model.parameters()
    history = fit(model, *data, optimizer=lf.SGD(model, lr=1), **options)
    return history, {name: before[name] - weight for name, weight in model.parameters().items()}


def test_an_update_follows_the_weighted_sum_of_the_losses():
    weights = RNG.uniform(size=12)
    y, _, backward = two_heads().forward(X, lengths=LENGTHS)
    tags = losses.cross_entropy(y["tags"], Y["tags"], LENGTHS)
    level = losses.mae(y["level"], Y["level"], sample_weight=weights)
    options = {"lengths": LENGTHS, "sample_weight": {"level": weights}, **LOSSES}
    history, grads = gradients_in_fit(two_heads(), X, Y, **options)
    assert_close(grads, backward({"tags": tags[1], "level": 0.3 * level[1]})[2], 1e-12)
    expected = {"loss": tags[0] + 0.3 * level[0], "tags_loss": tags[0], "level_loss": level[0]}
    assert {name: history[name][0] for name in expected} == pytest.approx(expected)
    found = lf.evaluate(two_heads(), X, Y, metrics=[], batch_size=5, **options)
    assert found == pytest.approx(expected)


def test_lists_ragged_sequences_and_batches_train_as_padded_dicts_do():
    expected = fit(two_heads(), X, Y, lengths=LENGTHS, epochs=2, shuffle=False, **LOSSES)
    steps, tags = (
        [*map(np.delete, a, [slice(n, None) for n in LENGTHS], [0] * 12)]
        for a in (X["steps"], Y["tags"])
    )
    listed = {"loss": ["cross_entropy", "mae"], "loss_weights": [1, 0.3], "shuffle": False}
    assert fit(two_heads(), [steps, X["age"]], [tags, Y["level"]], epochs=2, **listed) == expected
    assert fit(two_heads(), [(X, Y, {"steps": LENGTHS})], epochs=2, **LOSSES) == expected


def test_an_output_without_a_loss_needs_no_targets_and_leaves_its_head_alone():
    for y in (Y["level"], {"level": Y["level"]}):
        history, grads = gradients_in_fit(two_heads(), X, y, loss={"level": "mse"})
        assert list(history) == ["loss", "lr"]
        assert {name for name in grads if not grads[name].any()} == {"dense.weight", "dense.bias"}


@pytest.mark.parametrize("last", [lf.Softmax(), ops.softmax])
def test_probabilities_train_as_their_logits_do(last):
    options = {"lengths": LENGTHS, **LOSSES}
    found, expected = (
        gradients_in_fit(model, X, Y, **options) for model in (two_heads(last), two_heads())
    )
    assert_close(found, expected, 1e-11)


def test_a_crf_on_one_head_is_trained_with_that_heads_weight():
    def transitions(factor):
        model = two_heads(lf.CRF(3, dtype="float64"))
        options = {"loss": LOSSES["loss"], "loss_weights": {"tags": factor}}
        return gradients_in_fit(model, X, Y, **options)[1]["crf.transitions"]

    assert transitions(1).any()
    assert_close(transitions(0.5), 0.5 * transitions(1), 1e-12)


def test_inputs_keep_their_own_time_axes():
    source, target = lf.Input((None, 3), name="source"), lf.Input((None, 2), name="target")
    state = lf.LSTM(3, 4, **EXACT)(source, return_state=True)[1]
    model = lf.Graph([source, target], lf.LSTM(2, 4, **EXACT)(target, state))
    x, y = {"source": X["steps"], "target": RNG.normal(size=(12, 9, 2))}, np.ones((12, 9, 4))
    lengths = {"source": LENGTHS, "target": 9 - LENGTHS}
    expected = losses.mse(model(x, lengths=lengths)[0], y, lengths["target"])[0]
    assert lf.evaluate(model, x, y, lengths=lengths, batch_size=5) == pytest.approx(expected)


def test_truncation_cuts_sequences_and_keeps_static_inputs_whole():
    steps, age = lf.Input((None, 3), name="steps"), lf.Input(2, name="age")
    model = lf.Graph([steps, age], lf.GRU(5, 3, **EXACT)(ops.concatenate([steps, age])))
    expected, optimizer = lf.evaluate(model, X, X["steps"]), lf.SGD(model, lr=0)
    history = fit(model, X, X["steps"], truncate=2, optimizer=optimizer)
    assert (history["loss"], optimizer.steps) == (pytest.approx([expected]), 3)


def test_a_run_resumes_to_the_same_weights_and_stops_on_one_heads_figure(tmp_path):
    class Crash(lf.Callback):
        is_saved = False

        def on_update(self, run, loss):
            if run.updates == 4:
                raise KeyboardInterrupt

    def train(*callbacks, x=X, **more):
        stop = lf.EarlyStopping(1, monitor="val_level_loss", min_delta=10)
        history = fit(
            model := two_heads(), x, Y, lengths=LENGTHS, sample_weight=np.arange(1, 13), epochs=9,
            batch_size=3, validation_split=0.25, metrics={"tags": "accuracy"},
            callbacks=[stop, *callbacks], **LOSSES, **more,
        )  # fmt: skip
        return history, model.parameters()

    saving = {"checkpoint_path": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        train(Crash(), **saving)
    with pytest.raises(ValueError, match=r"other values of x\['age'\]"):
        train(x=X | {"age": X["age"] + 1}, **saving)
    (history, weights), expected = train(**saving), train()
    assert history == expected[0] and len(history["val_tags_accuracy"]) == 2
    assert_same(weights, expected[1])


@pytest.mark.parametrize(
    ("x", "y", "named"),
    [
        (X["steps"], Y, r"x must be a dict of \['steps', 'age'\]"),
        ({"steps": X["steps"]}, Y, "x lacks 'age'"),
        (X | {"age": X["age"][:5]}, Y, "as many samples in each input"),
        (X | {"age": X["age"][:, :1]}, Y, r"x\['age'\] must have shape \(samples, 2\)"),
        (X, {"tags": Y["tags"]}, "y lacks 'level'"),
        (X, Y | {"levels": 0}, "got 'levels'"),
        (X, Y | {"level": Y["level"][:, 0]}, "for the output 'level'"),
        (X | {"age": X["age"] * np.nan}, Y, r"x\['age'\] has nan in sample"),
    ],
)
def test_wrong_data_is_named(x, y, named):
    with pytest.raises((ValueError, FloatingPointError), match=named):
        fit(two_heads(), x, y, **LOSSES)


def normalised():
    return lf.Sequential(
        lf.Conv1D(3, 4, 2, stride=2, padding="same", **EXACT),
        lf.BatchNorm(4, dtype="float64"),
        lf.GRU(4, 3, **EXACT),
    )


def test_targets_follow_the_steps_of_a_strided_output():
    model, y, own = normalised(), X["steps"][:, ::2], (LENGTHS + 1) // 2
    expected = losses.mse(model(X["steps"], lengths=LENGTHS)[0], y, own)[0]
    ragged = [row[:n] for row, n in zip(y, own, strict=True)]
    for targets in (y, ragged):
        found = lf.evaluate(model, X["steps"], targets, lengths=LENGTHS, batch_size=2)
        assert found == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"each step of the output.*\(12, 3\)"):
        lf.evaluate(model, X["steps"], X["steps"])


def test_running_statistics_go_with_the_best_weights_and_into_checkpoints(tmp_path):
    def train(epochs, patience=None, **options):
        stop = [lf.EarlyStopping(patience, min_delta=10)] if patience else []
        options |= {"epochs": epochs, "callbacks": stop, "batch_size": 4, "validation_split": 0.25}
        fit(model := normalised(), X["steps"], X["steps"][:, ::2], **options)
        return model.parameters()

    first, third = train(1), train(3)
    assert (
        first["1.running_mean"].any() and (first["1.running_var"] != third["1.running_var"]).all()
    )
    assert_same(train(9, patience=2), first)
    train(1, checkpoint_path=tmp_path / "run")
    assert_same(train(3, checkpoint_path=tmp_path / "run"), third)
    assert not train(1, frozen=[1])["1.running_mean"].any()
