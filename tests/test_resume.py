import collections
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import lstmfast as lf

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((10, 6, 3)), RNG.standard_normal((10, 6, 2))
LENGTHS = RNG.integers(1, 7, 10)
STEPS = np.sin(np.arange(48.0)).reshape(4, 6, 2)


def batches(epoch):
    order = np.random.default_rng(epoch).permutation(10).reshape(2, 5)
    return [(X[rows], Y[rows]) for rows in order]


DATA = {
    "shuffled": lambda: {"x": X, "y": Y, "lengths": LENGTHS, "batch_size": 4, "bucket": True},
    "windows": lambda: {"x": X, "y": Y, "batch_size": 6, "truncate": 4, "stateful": True},
    "function": lambda: {"x": batches},
    "endless": lambda: {
        "x": itertools.chain.from_iterable(map(batches, itertools.count())),
        "steps_per_epoch": 3,
        "stateful": True,
    },
}


class Crash(Exception):
    pass


def train(path, data="shuffled", crash_at=0, kill=False, hidden=4, lr=0.05, **options):
    """Uses all that has a state. Returns the weights, the history and the updates made."""
    made = []

    class Saboteur(lf.Callback):
        def on_update(self, run, loss):
            made.append(run.updates)
            if run.updates == crash_at:
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise Crash

    model = lf.Sequential(lf.LSTM(3, hidden, 2, dropout=0.3, seed=0), lf.Dense(hidden, 2, seed=0))

    def score(run, logs):
        logs["score"] = [3, 4, 2, 5, 5, 1][run.epoch]

    settings = {
        "optimizer": lf.Adam(model, lf.schedules.Cosine(lr, 30, warmup=3), clip_norm=1.0),
        "callbacks": [
            Saboteur(),
            score,
            lf.ReduceOnPlateau(1, monitor="score"),
            lf.EarlyStopping(2, monitor="score"),
        ],
        "validation_data": (X, Y),
        "checkpoint_every": path and 1,
    }
    settings |= DATA[data]() | {"epochs": 6, "seed": 0, "progress": False} | options
    history = lf.fit(model, checkpoint_path=path, **settings)
    del history["seconds"]
    return model.parameters(), history, made


@pytest.mark.parametrize("data", DATA)
def test_a_run_that_dies_after_every_update_ends_as_if_it_never_had(data, tmp_path):
    weights, history, updates = train(None, data)
    assert len(history["loss"]) == 5
    for update in updates:
        with pytest.raises(Crash):
            train(tmp_path / "run", data, crash_at=update)
    np.testing.assert_equal(train(tmp_path / "run", data), (weights, history, updates[-1:]))
    np.testing.assert_equal(train(tmp_path / "run", data), (weights, history, []))


def test_a_killed_process_resumes_to_the_same_bits(tmp_path):
    code = "import sys, test_resume as t; t.train(sys.argv[1], crash_at=8, kill=True)"
    folders = os.pathsep.join([str(Path(__file__).parent), str(Path(lf.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": folders}
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "run"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    weights, history, updates = train(None)
    resumed = train(tmp_path / "run", progress=True)
    np.testing.assert_equal(resumed, (weights, history, updates[7:]))


def test_a_finished_run_goes_on_for_more_epochs(tmp_path):
    train(tmp_path / "run", epochs=2, checkpoint_every=None)
    np.testing.assert_equal(train(tmp_path / "run")[:2], train(None)[:2])


def test_a_run_without_a_seed_resumes_with_the_one_it_drew(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path / "run", crash_at=3, seed=None)
    (tmp_path / "copy").write_bytes((tmp_path / "run").read_bytes())
    np.testing.assert_equal(*(train(tmp_path / name, seed=None) for name in ("run", "copy")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": 5}, "its model is .*hidden_size=4"),
        ({"lr": 0.1}, r"its lr is Cosine\(lr=0.05"),
        ({"loss": "mae"}, "its loss is"),
        ({"x": X[:9], "y": Y[:9], "lengths": LENGTHS[:9]}, r"its shape of x is \(10, 6, 3\)"),
        ({"y": -Y}, "other values of y"),
        ({"batch_size": 5}, "its batch_size is 4, and this run's is 5"),
        ({"seed": 1}, "its seed is 0"),
        ({"frozen": [0]}, "its frozen is"),
        ({"callbacks": []}, "its callbacks is"),
        ({"data": "function"}, "its kind of data is"),
        ({"epochs": 1}, "reached epoch 2"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(change, message, tmp_path):
    train(path := tmp_path / "run", epochs=2, checkpoint_every=None)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        train(path, **change)
    assert path.read_bytes() == before


def test_a_path_that_cannot_hold_a_checkpoint_is_refused_at_once(tmp_path):
    lf.save(lf.Dense(1, 1), tmp_path / "model")
    with pytest.raises(ValueError, match="not a training checkpoint"):
        train(tmp_path / "model", crash_at=1)
    with pytest.raises(FileNotFoundError, match="checkpoint_path"):
        train(tmp_path / "missing" / "run", crash_at=1)


def many_samples():
    """Every kind of data, in arrays that are larger than what is read at a time."""
    rng = np.random.default_rng(0)
    return {
        "x": rng.standard_normal((100, 80, 2)),
        "y": rng.standard_normal((100, 80, 2)),
        "lengths": np.resize([78, 75], 100),
        "sample_weight": np.ones((100, 80)),
        "resets": rng.random((100, 80)) < 0.1,
    }


def fit_on(path, place, data, **options):
    data = {
        "arrays": data,
        "batches": {"x": [data]},
        "validation": {"x": X[..., :2], "y": Y, "validation_data": data},
        "validation batches": {"x": X[..., :2], "y": Y, "validation_data": [data]},
    }[place]
    model = lf.GRU(2, 2, seed=0)
    return lf.fit(model, **data, seed=0, progress=False, checkpoint_path=path, **options)


every_place = pytest.mark.parametrize(
    "place", ["arrays", "batches", "validation", "validation batches"]
)


@every_place
@pytest.mark.parametrize("name", many_samples())
def test_one_changed_sample_of_any_data_argument_is_refused(name, place, tmp_path, monkeypatch):
    monkeypatch.setattr("lstmfast.training.fingerprints.PIECE_ELEMENTS", 100)
    fit_on(path := tmp_path / "run", place, many_samples())
    data = many_samples()
    if name == "lengths":
        data[name][[4, 5]] = data[name][[5, 4]]
    else:
        data[name][5, 70] = ~data[name][5, 70] if name == "resets" else 30
    owner = "validation_data's " if "validation" in place else ""
    with pytest.raises(ValueError, match=f"other values of {owner}{name}"):
        fit_on(path, place, data)


@every_place
def test_padding_unweighted_targets_and_rounding_do_not_make_data_another(place, tmp_path):
    data = many_samples()
    data["sample_weight"][3] = 0
    history = fit_on(path := tmp_path / "run", place, data)
    data["x"][:, 78:] = data["y"][:, 78:] = data["y"][3] = np.nan
    data["x"], data["resets"] = data["x"].astype(np.float32), data["resets"].astype(int)
    assert fit_on(path, place, data) == history


def test_other_target_lengths_and_another_order_are_refused(tmp_path):
    data = {"x": X[..., :2], "y": np.ones((10, 2), int), "target_lengths": np.resize([1, 2], 10)}
    fit_on(path := tmp_path / "run", "arrays", data, loss="ctc")
    for name in ("target_lengths", "x"):
        with pytest.raises(ValueError, match=f"other values of {name}"):
            fit_on(path, "arrays", data | {name: data[name][::-1]}, loss="ctc")


def test_a_validation_loader_of_another_length_is_refused(tmp_path):
    def fit_with(count):
        loader = collections.deque([(X[..., :2], Y)] * count)
        return fit_on(tmp_path / "run", "validation", loader)

    assert fit_with(2) == fit_with(2)
    with pytest.raises(ValueError, match="other values of validation_data"):
        fit_with(3)


def test_a_changed_sample_that_bucketing_brings_into_a_short_epoch_is_refused(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("lstmfast.training.sources.MIN_FINGERPRINTED_SAMPLES", 1)
    data = {"x": X[..., :2].copy(), "y": Y, "lengths": np.array([6] * 9 + [1])}
    options = {"batch_size": 2, "steps_per_epoch": 1, "bucket": True, "shuffle": False}
    fit_on(path := tmp_path / "run", "arrays", data, **options)
    data["x"][9] += 1
    with pytest.raises(ValueError, match="other values of x"):
        fit_on(path, "arrays", data, **options)


def released_run(path, x=STEPS, epochs=3, **options):
    """0.1.0 wrote tests/saved/checkpoint_0.1.0 from this, with `epochs=2` and `dropout=0.5`."""
    model = lf.GRU(2, 2, reverse=True, dtype="float64", seed=0, **options)
    history = lf.fit(
        model, x, -x, resets=x[..., 0] > 0.5, validation_data=(x, x), epochs=epochs, seed=0,
        callbacks=[lf.EarlyStopping()], progress=False, checkpoint_path=path,
    )  # fmt: skip
    return history, model.parameters()


def test_a_checkpoint_of_the_first_release_resumes_on_its_own_data(tmp_path):
    path = shutil.copy(Path(__file__).parent / "saved" / "checkpoint_0.1.0", tmp_path)
    with pytest.raises(ValueError, match="other values of x or y"):
        released_run(path, 2 * STEPS)
    seconds = released_run(path, epochs=2)[0]["seconds"]
    (history, weights), (straight, expected) = released_run(path), released_run(None)
    assert history["seconds"][:2] == seconds
    np.testing.assert_allclose(history["val_loss"], straight["val_loss"], rtol=1e-10)
    assert_close(weights, expected)


def test_a_checkpoint_takes_no_more_python_as_the_history_grows(tmp_path):
    calls, before = [0], sys.getprofile()

    def count(frame, event, argument):
        calls[-1] += event == "call"

    sys.setprofile(count)
    try:
        lf.fit(
            lf.GRU(3, 2), X, Y, epochs=40, progress=False, checkpoint_path=tmp_path / "run",
            callbacks=[lambda *_: calls.append(0)],
        )  # fmt: skip
    finally:
        sys.setprofile(before)
    assert 0 < min(calls[-6:-1]) <= min(calls[2:7])
