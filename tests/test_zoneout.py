"""Zoneout: random in training, and its expectation in inference."""

import numpy as np
import pytest
from cases import CELLS, cell
from support import (
    BACKENDS,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    needs_openmp,
    outputs_of,
    problem,
)

import lstmfast as lf


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CELLS)
def test_inference_mixes_the_old_state_and_the_new(name, backend):
    case = problem(cell(name, 3, 9, 2, zoneout=0.3, bidirectional=True), ragged=True, resets=True)
    assert_close(case.infer(case.layer(backend=backend)), case.infer(case.reference()))


def test_each_state_may_have_its_own_rate_and_a_trace_shows_the_mixed_states():
    case = problem(cell("lstm-projected", zoneout=(0.0, 0.5)))
    assert_close(case.layer().trace(case.x), case.reference().trace(case.x))


@pytest.mark.parametrize("name", ["lstm", "lstm-everything", "gru", "gru-reset-before", "rnn"])
def test_gradients_match_finite_differences(name):
    case = problem(cell(name, 3, 9, 2, zoneout=0.3, bidirectional=True), ragged=True, resets=True)
    assert_gradients_match_differences(case, case.layer(recurrent_dropout=0.2), rng=1)


def test_training_keeps_units_at_the_rate_asked_for_and_draws_anew_at_each_step():
    x = np.random.default_rng(0).standard_normal((50, 20, 3))
    y = lf.LSTM(3, 30, zoneout=(0.3, 0.0), seed=0).forward(x, rng=0)[0]
    stays = y[:, 1:] == y[:, :-1]
    assert stays.mean() == pytest.approx(0.3, abs=0.01)
    for axis in range(3):
        assert (stays & np.roll(stays, 1, axis)).mean() == pytest.approx(0.09, abs=0.01)


@needs_openmp
@pytest.mark.parametrize("split", ["rows", "units"])
def test_a_seed_gives_the_same_noise_on_threads_and_with_checkpoints(split):
    case = problem(cell("lstm", 3, 40, zoneout=0.3, bidirectional=True), 5, 11, ragged=True)
    alone = case.train(case.layer(backend="packed"), rng=3)
    with engine(threads=3, split=split):
        shared = case.train(case.layer(backend="packed"), rng=3)
    assert_same(outputs_of(shared), outputs_of(alone))
    assert_close(shared, alone)
    assert_close(case.train(case.layer(), rng=3, checkpoint=4), alone)
    assert (case.train(case.layer(), rng=4)["y"] != alone["y"]).any()


def test_a_saved_layer_and_a_stream_keep_it(tmp_path):
    case = problem(cell("lstm", zoneout=(0.1, 0.5)))
    lf.save(case.layer(), tmp_path / "model")
    stream = lf.load(tmp_path / "model").stream()
    assert_close(np.stack([stream.step(x) for x in case.x[0]]), case.reference()(case.x)[0][0])


@pytest.mark.parametrize("zoneout", [1.0, -0.1, (0.1, 0.2, 0.3), (0.1,), "0.1", (0.1, None)])
def test_wrong_rates_are_refused(zoneout):
    with pytest.raises((ValueError, TypeError), match="zoneout must be"):
        lf.LSTM(3, 4, zoneout=zoneout)
