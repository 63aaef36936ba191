import copy
import functools
import itertools
import signal
import tracemalloc

import numpy as np
import pytest

import lstmfast as lf

fit = functools.partial(lf.fit, progress=False)
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((10, 7, 3)), RNG.standard_normal((10, 7, 2))
LENGTHS = np.array([7, 3, 0, 5, 2, 2, 1, 4, 7, 6])


def make_model(**options):
    return lf.Sequential(
        lf.LSTM(3, 5, dtype="float64", seed=0, **options), lf.Dense(5, 2, dtype="float64", seed=1)
    )


def trained(*data, model=None, **options):
    model = model or make_model()
    fit(model, *data, **options)
    return model


def assert_same(model, other):
    for name, weights in model.parameters().items():
        np.testing.assert_allclose(weights, other.parameters()[name], rtol=0, atol=1e-12)


def update(optimizer, x, y, state=None, lengths=None, **options):
    """One step written by hand."""
    outputs, state, backward = optimizer.model.forward(x, state, lengths, **options)
    lengths = None if optimizer.model.pools else lengths
    gradient = lf.losses.mse(outputs, y, lengths)[1]
    optimizer.step(backward(gradient)[2])
    return state


def ragged(array):
    return [row[:length] for row, length in zip(array, LENGTHS, strict=True)]


def batches(size=4):
    return [(X[start : start + size], Y[start : start + size]) for start in range(0, 10, size)]


def samples_seen(count=50, **options):
    """The numbers of the samples in each batch."""
    seen = []

    def spy(outputs, targets):
        seen.append(targets[:, 0].astype(int).tolist())
        return lf.losses.mse(outputs, targets)

    model = lf.GRU(1, 1, return_sequences=False)
    fit(model, np.zeros((count, 40, 1)), np.arange(count)[:, None], loss=spy, **options)
    return seen


def test_it_learns_to_recall_a_token_and_reports_each_epoch():
    tokens = np.random.default_rng(0).integers(4, size=(320, 5))
    model = lf.Sequential(
        lf.Embedding(4, 8, seed=0), lf.LSTM(8, 16, seed=0), lf.LastPool(), lf.Dense(16, 4, seed=0)
    )
    held_out = tokens[256:], tokens[256:, 0]
    history = fit(
        model, tokens[:256], tokens[:256, 0], loss="cross_entropy", optimizer=lf.Adam(model, 0.02),
        epochs=12, validation_data=held_out, seed=0,
    )  # fmt: skip
    assert {k: len(v) for k, v in history.items()} == dict.fromkeys(
        ["loss", "val_loss", "lr", "seconds"], 12
    )
    assert history["val_loss"][-1] == lf.evaluate(model, *held_out, loss="cross_entropy") < 0.05


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("form", ["padded", "lists", "time-major", "time-major lists", "batches"])
def test_every_form_of_data_equals_a_loop_by_hand(form, pools):
    rng = np.random.default_rng(1)
    resets, weights = rng.random((10, 7)) < 0.2, rng.random(10 if pools else (10, 7))
    y = Y[:, 0] if pools else Y
    by_hand = lf.Adam(make_model(return_sequences=not pools))
    cuts = [slice(0, 4), slice(4, 8), slice(8, 10)]
    seen = []
    for rows in cuts * 2:
        live = weights[rows] if pools else weights[rows][np.arange(7) < LENGTHS[rows, None]]
        seen.extend(live)
        outputs, _, backward = by_hand.model.forward(
            X[rows], None, LENGTHS[rows], resets=resets[rows]
        )
        lengths = None if pools else LENGTHS[rows]
        gradient = lf.losses.mse(outputs, y[rows], lengths, sample_weight=weights[rows])[1]
        by_hand.step(backward(gradient * live.mean() / np.mean(seen))[2])

    def arranged(array):
        if "lists" in form:
            return ragged(array)
        if array.dtype == float:
            array = array.copy()
            array[np.arange(7) >= LENGTHS[:, None]] = np.nan
        return array.swapaxes(0, 1) if "time-major" in form else array

    data = {"x": arranged(X), "resets": arranged(resets), "y": y, "sample_weight": weights}
    if not pools:
        data |= {"y": arranged(y), "sample_weight": arranged(weights)}
    if "lists" not in form:
        data["lengths"] = LENGTHS
    options = data | {"batch_size": 4, "shuffle": False}
    if form == "batches":
        options = {"x": [{name: part[rows] for name, part in data.items()} for rows in cuts]}
    model = make_model(return_sequences=not pools, batch_first="time-major" not in form)
    history = fit(model, **options, epochs=2, validation_data=data)
    assert_same(model, by_hand.model)
    outputs = by_hand.model(X, None, LENGTHS, resets=resets)[0]
    whole = lf.losses.mse(outputs, y, None if pools else LENGTHS, sample_weight=weights)[0]
    assert history["val_loss"][-1] == pytest.approx(whole)


def test_the_epoch_loss_is_the_mean_over_all_targets():
    model = make_model()
    history = fit(model, ragged(X), ragged(Y), optimizer=lf.SGD(model, 0), batch_size=3)
    assert history["loss"] == [pytest.approx(lf.losses.mse(model(X)[0], Y, LENGTHS)[0])]


def test_each_epoch_has_every_sample_once_in_an_order_set_by_the_seed():
    seen = samples_seen(epochs=2, seed=0)
    first, second = seen[0] + seen[1], seen[2] + seen[3]
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert seen == samples_seen(epochs=2, seed=0) != samples_seen(epochs=2, seed=1)


def test_the_seed_sets_the_dropout_and_each_update_has_its_own():
    def losses(seed):
        model = make_model(recurrent_dropout=0.5)
        optimizer = lf.SGD(model, 0)
        return fit(model, X, Y, optimizer=optimizer, epochs=2, shuffle=False, seed=seed)["loss"]

    assert losses(0) == losses(0) and len({*losses(0), *losses(1)}) == 4


def test_bucketing_cuts_the_padding_and_loses_no_sample():
    lengths = np.random.default_rng(0).integers(1, 41, 203)
    seen = samples_seen(203, lengths=lengths, bucket=True, batch_size=8, seed=0)
    assert sorted(itertools.chain(*seen)) == list(range(203))
    longest = [lengths[rows].max() for rows in seen]
    assert np.dot(longest, list(map(len, seen))) < 1.2 * lengths.sum()
    assert longest[:10] != sorted(longest[:10])


def test_a_batch_without_weight_makes_no_update():
    weights = [0] * 4 + [1] * 6
    model = trained(X, Y, sample_weight=weights, batch_size=4, shuffle=False)
    assert_same(model, trained(batches()[1:]))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"x": batches()},
        lambda: {"x": lambda: iter(batches())},
        lambda: {"x": lambda epoch: map(list, batches() if epoch < 2 else [])},
        lambda: {"x": itertools.cycle(batches()), "steps_per_epoch": 3},
    ],
)
def test_batches_come_from_any_iterable(options):
    assert_same(
        trained(**options(), epochs=2), trained(X, Y, batch_size=4, shuffle=False, epochs=2)
    )


def test_an_iterable_that_runs_dry_is_not_trained_on_in_silence():
    model, once = make_model(), iter(batches())
    with pytest.raises(ValueError, match="read only once"):
        fit(model, once, epochs=2)
    assert_same(model, make_model())
    with pytest.raises(ValueError, match="none for epoch 2"):
        fit(model, lambda: once, epochs=2)


@pytest.mark.parametrize("shape", [(2000, 100), (2, 100_000)])
def test_a_memory_mapped_array_is_never_copied_whole(shape, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float16", (*shape, 16))
    tracemalloc.start()
    try:
        fit(lf.RNN(16, 1), x, x[..., :1], truncate=1000, batch_size=20)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()


def test_truncation_updates_after_each_window_with_the_state_carried():
    by_hand = lf.Adam(make_model())
    for rows, starts in [
        (slice(0, 4), (0, 3, 6)),
        (slice(4, 8), (0, 3)),
        (slice(8, 10), (0, 3, 6)),
    ]:
        state = None
        for start in starts:
            x, y = X[rows, start : start + 3], Y[rows, start : start + 3]
            state = update(by_hand, x, y, state, (LENGTHS[rows] - start).clip(0, x.shape[1]))
    model = trained(ragged(X), ragged(Y), truncate=3, batch_size=4, shuffle=False)
    assert_same(model, by_hand.model)
    assert lf.evaluate(model, X, Y, truncate=2) == pytest.approx(lf.evaluate(model, X, Y))


@pytest.mark.parametrize(
    ("options", "y"), [({"reverse": True}, Y), ({"return_sequences": False}, Y[:, 0])]
)
def test_truncation_only_cuts_the_gradient_where_outputs_need_the_whole_sequence(options, y):
    update(by_hand := lf.Adam(make_model(**options)), X, y, truncate=3)
    assert_same(trained(X, y, model=make_model(**options), truncate=3), by_hand.model)


def test_stateful_batches_continue_each_other_and_each_epoch_starts_afresh():
    by_hand = lf.Adam(make_model())
    for _ in range(2):
        state = None
        for x, y in batches():
            state = state and [tuple(part[:, : len(x)] for part in state[0]), None]
            state = update(by_hand, x, y, state)
    model = trained(X, Y, stateful=True, batch_size=4, epochs=2)
    assert_same(model, by_hand.model)
    joined = lf.evaluate(model, X.reshape(1, 70, 3), Y.reshape(1, 70, 2))
    assert lf.evaluate(model, X, Y, stateful=True, batch_size=1) == pytest.approx(joined)


def test_recomputing_gives_the_same_weights_in_less_memory():
    x, peaks, models = np.sin(np.arange(24_000)).reshape(2, 4000, 3), [], []
    for checkpoint in (False, True):
        model = lf.Sequential(
            lf.LSTM(3, 16, recurrent_dropout=0.2, dtype="float64", seed=0),
            lf.Dense(16, 3, dtype="float64", seed=0),
        )
        tracemalloc.start()
        models.append(trained(x, x, model=model, checkpoint=checkpoint, seed=0))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_same(*models)
    assert peaks[1] < peaks[0] / 2


@pytest.mark.parametrize(
    "frozen", [lambda m: m[0], lambda m: [-2], lambda m: "0", lambda m: list(m.parameters())[:3]]
)
def test_frozen_layers_keep_their_weights(frozen):
    model, before = make_model(), make_model().parameters()
    fit(model, X, Y, frozen=frozen(model), optimizer=lf.Adam(model, weight_decay=0.1))
    changed = [k for k, weights in model.parameters().items() if (weights != before[k]).any()]
    assert changed == ["1.weight", "1.bias"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_value_that_is_not_finite_is_named_and_never_reaches_the_weights(name, value):
    data, model = {"x": X.copy(), "y": Y.copy()}, make_model()
    data[name][5, 2, 1] = value
    with pytest.raises(FloatingPointError, match=f"{name} has {value} in sample 5 at step 2"):
        fit(model, **data, batch_size=4, shuffle=False)
    assert_same(model, trained(batches()[:1]))


def test_ctrl_c_leaves_the_weights_of_a_whole_update():
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    optimizer = lf.Adam(model := make_model())
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)
            fit(model, X, Y, optimizer=optimizer, epochs=10**5, shuffle=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert_same(model, trained(X, Y, epochs=optimizer.steps, shuffle=False))


def test_callbacks_see_every_event_add_to_the_history_and_stop_the_run():
    events = []

    class Spy(lf.Callback):
        def on_update(self, run, loss):
            events.append((run.epoch, run.updates))
            if run.updates == 4:
                run.stop()

        def on_epoch_end(self, run, logs):
            if run.epoch:
                logs["late"] = 7

        def on_end(self, run):
            events.append("end")

    history = fit(make_model(), batches(), epochs=9, callbacks=[Spy()])
    assert events == [(0, 1), (0, 2), (0, 3), (1, 4), "end"]
    np.testing.assert_equal(history["late"], [np.nan, 7])


def scripted(scores):
    return lambda run, logs: logs.update(score=scores[run.epoch])


@pytest.mark.parametrize(("epochs", "ran"), [(9, 5), (4, 4)])
def test_early_stopping_ends_with_the_best_weights(epochs, ran):
    stopping = lf.EarlyStopping(2, monitor="score", mode="max", min_delta=0.1)
    for _ in range(2):
        callbacks, model = [scripted([1, 0, 3, 3.05, 2, 9]), stopping], make_model()
        assert len(fit(model, batches(), epochs=epochs, callbacks=callbacks)["loss"]) == ran
        assert stopping.best_epoch == 2
        assert_same(model, trained(batches(), epochs=3))


def test_early_stopping_watches_the_validation_loss():
    model = make_model()
    history = fit(
        model, X, Y + 5, validation_data=(X, Y - 5), epochs=9, callbacks=lf.EarlyStopping(2)
    )
    assert len(history["loss"]) == 3
    assert lf.evaluate(model, X, Y - 5) == min(history["val_loss"])


def test_a_plateau_lowers_the_rate_down_to_its_floor():
    plateau = lf.ReduceOnPlateau(2, monitor="score", min_lr=3e-4)
    callbacks = [scripted([5, 6, 6, 4, 6, 6, 6, 6, 6]), plateau]
    rates = fit(make_model(), X, Y, epochs=9, callbacks=callbacks)["lr"]
    assert rates == pytest.approx([1e-3] * 3 + [5e-4] * 3 + [3e-4] * 3)


def test_the_progress_bar_shows_loss_rate_and_time_left(capsys):
    history = lf.fit(make_model(), X, Y, epochs=2, batch_size=4, truncate=4, validation_data=(X, Y))
    out, err = capsys.readouterr()
    assert not out
    for part in ("epoch 2/2", "12/12", "<00:00", "updates/s", f"loss {history['loss'][-1]:.4g}"):
        assert part in err
    fit(make_model(), X, Y)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": copy.deepcopy(lf.Adam(make_model()))}, "bound to another model"),
        ({"optimizer": "adam"}, r"optimizer must be like Adam\(model\)"),
        ({"loss": "l2"}, "loss must be one of 'mse'"),
        ({"loss": lambda outputs, targets: 1.0}, r"loss must return \(loss, gradient\)"),
        ({"x": X[0], "y": Y[0]}, r"x must have shape \(samples, time, 3\), got \(7, 3\)"),
        ({"x": X[:0], "y": Y[:0]}, "at least one sample"),
        ({"x": [X[0], X[1, :3, :2]]}, r"x\[1\] must be a sequence with steps of shape \(3,\)"),
        ({"y": None}, "x must come with y"),
        ({"y": Y[:9]}, r"y must have an entry for each step .* \(10, 7\), got \(9, 7, 2\)"),
        ({"y": Y[:, 0]}, "return_sequences=False"),
        ({"y": Y[..., 0]}, "targets must have the shape of the outputs"),
        ({"x": ragged(X), "y": ragged(Y)[::-1]}, r"y\[0\] must have 7 steps"),
        ({"x": ragged(X), "lengths": LENGTHS}, "lengths must be None"),
        ({"lengths": [0] * 10}, "no target that counts"),
        ({"sample_weight": [1] * 9 + [-1], "batch_size": 1}, "sample_weight must be finite"),
        ({"validation_data": (Y, Y)}, "validation_data's x must have shape"),
        ({"validation_data": [(X,)]}, r"batch 1 of validation_data must be \(x, y\)"),
        ({"seed": -1}, "seed must be"),
        ({"validation_data": iter(batches()), "epochs": 2}, "validation_data is an iterator"),
        ({"x": batches(), "y": None, "shuffle": True}, "shuffle applies to arrays"),
        ({"x": list(X), "y": None}, r"batch 1 of x must be \(x, y\)"),
        ({"stateful": True, "shuffle": True}, "stateful needs the batches in order"),
        ({"stateful": True, "model": make_model(reverse=True)}, "only runs forward"),
        ({"frozen": ["0.weight"]}, "frozen must hold"),
        ({"frozen": [lf.Dense(5, 2)]}, "frozen must hold"),
        ({"frozen": [0, 1]}, "leave something to train"),
        ({"callbacks": [lf.EarlyStopping]}, "callbacks must be"),
        ({"checkpoint": "run.ckpt"}, "goes in checkpoint_path"),
        ({"checkpoint_every": 5}, "needs a checkpoint_path"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_arguments_are_named_before_any_update(options, message):
    arguments = {"model": make_model(), "x": X, "y": Y} | options
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**arguments)
    assert_same(arguments["model"], make_model())


@pytest.mark.parametrize("batch_size", [1, 3, 40])
def test_sample_weights_count_at_any_batch_size(batch_size):
    # The best constant is the weighted mean of the targets: 0.9, where the plain mean is 0.5.
    y = np.tile([[0.0], [1.0]], (20, 1))
    model = lf.Dense(1, 1, bias=False, parameters={"weight": [[0.5]]})
    lf.fit(
        model, np.ones((40, 1)), y, sample_weight=1 + 8 * y[:, 0], loss="mse", epochs=30,
        optimizer=lf.SGD(model, lr=0.0025 * batch_size), batch_size=batch_size, seed=0,
    )  # fmt: skip
    assert model.parameters()["weight"][0, 0] == pytest.approx(0.9, abs=0.02)


def test_arguments_may_come_as_keras_takes_them():
    options = {"validation_data": [X, Y], "callbacks": None, "frozen": None}
    listed = fit(lf.Sequential(list(make_model())), X, Y, seed=0, **options)
    assert listed["val_loss"] == fit(make_model(), X, Y, seed=0, validation_data=(X, Y))["val_loss"]


@pytest.mark.parametrize(
    ("last", "loss", "y"),
    [
        (lf.Softmax(), "cross_entropy", [1]),
        (lf.Activation("sigmoid"), "binary_cross_entropy", [[0, 1]]),
    ],
)
def test_a_model_that_ends_in_probabilities_trains_as_its_logits_would(last, loss, y):
    models = lf.Sequential(lf.Dense(1, 2, seed=0), last), lf.Sequential(lf.Dense(1, 2, seed=0))
    found, expected = (
        lf.fit(model, [[1.0]], y, loss=loss, optimizer=lf.SGD(model, 1), epochs=3, progress=False)
        for model in models
    )
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    assert found["loss"][-1] < found["loss"][0] / 2
