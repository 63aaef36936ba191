"""Dropout between layers, on the recurrent state, and as a layer."""

import numpy as np
import pytest
from cases import CELLS, cell
from support import (
    TEAMS,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    outputs_of,
    problem,
)

import lstmfast as lf

KINDS = {
    "between": {"dropout": 0.4},
    "variational": {"dropout": 0.4, "variational": True},
    "recurrent": {"recurrent_dropout": 0.4},
    "both": {"dropout": 0.3, "recurrent_dropout": 0.3},
}
every_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
every_cell = pytest.mark.parametrize("name", CELLS)


def stack(name, time=4):
    make = cell(name, 3, 13, 2, bidirectional=True)
    return problem(make, 4, time, ragged=True, resets=True)


@every_cell
@pytest.mark.parametrize("kind", ["variational", "both"])
def test_gradients_under_a_fixed_mask_match_finite_differences(name, kind, backend):
    case = stack(name)
    assert_gradients_match_differences(case, case.layer(backend=backend, **KINDS[kind]), rng=1)


@every_cell
@every_kind
def test_checkpointing_recomputes_with_the_same_masks(
    name, options, backend, checkpoints_at_any_size
):
    case = stack(name, time=10)
    layer = case.layer(backend=backend, **options)
    plain = case.train(layer, rng=np.random.default_rng(5))
    for checkpoint in (True, 4):
        assert_close(case.train(layer, rng=np.random.default_rng(5), checkpoint=checkpoint), plain)


@every_kind
def test_the_seed_decides_the_masks(options):
    case = stack("lstm")
    layer = case.layer(**options)

    def output(rng):
        return case.train(layer, rng=rng)["y"]

    shared = np.random.default_rng(0)
    assert_same(output(0), output(0))
    assert not np.array_equal(output(0), output(1))
    assert not np.array_equal(output(None), output(None))
    assert not np.array_equal(output(shared), output(shared))


@every_kind
@pytest.mark.parametrize("name", ["lstm", "gru-reset-before"])
def test_masks_do_not_depend_on_backend_or_threads(name, options, backend):
    case = stack(name)
    serial = case.train(case.layer(**options), rng=3)
    for threads, split in TEAMS[2:4]:
        with engine(threads=threads, split=split):
            assert_close(case.train(case.layer(backend=backend, **options), rng=3), serial)


@every_kind
def test_inference_drops_nothing(options):
    case = stack("gru")
    assert_same(case.infer(case.layer(**options)), case.infer(case.layer()))


def test_dropout_spares_the_input_the_output_and_the_first_layer_s_state():
    case = problem(cell("gru", 3, 16, 2), 4, 5)
    result = case.train(case.layer(dropout=0.5), rng=0)
    assert result["y"].all()
    assert result["dx"].all()
    assert_close(result["state"][0], case.infer(case.layer())["state"][0])


def pass_through_stack(size, layers, **options):
    """Relu layers that copy their input, so that the output for ones is the masks' product."""
    rnn = lf.RNN(size, size, layers, nonlinearity="relu", bias=False, **options)
    rnn.load_parameters({key: np.eye(size) * ("_ih" in key) for key in rnn.parameters()})
    return rnn


MASKERS = {
    "between-layers": lambda p, **options: pass_through_stack(64, 2, dropout=p, **options),
    "layer": lf.Dropout,
}


@pytest.mark.parametrize("p", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("variational", [False, True])
@pytest.mark.parametrize("masker", MASKERS.values(), ids=MASKERS)
def test_masks_have_the_rate_and_scale_asked_for(masker, variational, p):
    ones = np.ones((200, 6, 64), np.float32)
    mask, _, backward = masker(p, variational=variational).forward(ones, rng=0)
    dropped = mask == 0
    np.testing.assert_allclose(mask[~dropped], 1 / (1 - p), rtol=1e-4)
    assert dropped.mean() == pytest.approx(p, abs=0.02)
    assert_close(backward(ones)[0], mask, 1e-6)
    # Neighbours agree only by chance, but for steps under a variational mask.
    by_chance = p**2 + (1 - p) ** 2
    for axis, expected in enumerate([by_chance, 1 if variational else by_chance, by_chance]):
        agreement = 1 - np.diff(dropped, axis=axis).mean()
        assert agreement == pytest.approx(expected, abs=0.02 * (expected < 1))


def test_each_layer_draws_its_own_mask():
    ones = np.ones((50, 6, 64))
    models = [pass_through_stack(64, 3, dropout=0.5), lf.Sequential(*[lf.Dropout(0.5)] * 2)]
    for model in models:
        assert (model.forward(ones, rng=0)[0] != 0).mean() == pytest.approx(0.25, abs=0.02)


def test_a_variational_layer_follows_a_time_major_model():
    model = lf.Sequential(
        pass_through_stack(16, 1, batch_first=False), lf.Dropout(0.5, variational=True)
    )
    mask = model.forward(np.ones((5, 5, 16)), rng=0)[0]
    assert (mask == mask[:1]).all()
    assert (mask != mask[:, :1]).any()


def test_a_dropout_layer_passes_inference_through():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert_same(lf.Dropout(0.9)(x)[0], x)
    assert_same(lf.Dropout(0.0).forward(x)[0], x)


@every_cell
def test_recurrent_dropout_scales_h_as_the_gates_see_it_and_nothing_else(name, backend):
    # With one sequence, that is the same as scaling the columns of the recurrent weights.
    case = problem(cell(name, 3, 24), 1, 6)
    if name == "rnn-relu":
        case.state = abs(case.state)
    result = case.train(case.layer(recurrent_dropout=0.25, backend=backend), rng=2)
    mask = result["grads"]["weight_hh_l0"].any(axis=0) / 0.75
    assert 0 < np.count_nonzero(mask) < mask.size
    scaled = case.but(weights=case.weights | {"weight_hh_l0": case.weights["weight_hh_l0"] * mask})
    expected = scaled.expected()
    expected["grads"]["weight_hh_l0"] *= mask
    assert_close(result, expected)


def test_recurrent_dropout_has_one_mask_per_sequence_at_the_rate_asked_for():
    rnn = lf.RNN(1, 64, nonlinearity="relu", bias=False, recurrent_dropout=0.3)
    rnn.load_parameters({"weight_ih_l0": np.zeros((64, 1)), "weight_hh_l0": np.eye(64)})
    y = rnn.forward(np.zeros((200, 3, 1)), np.ones((1, 200, 64)), rng=0)[0]
    assert (y[:, 0] == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert len(np.unique(y[:, 0], axis=0)) == 200
    assert_close(y[:, 2], y[:, 0] ** 3, 1e-5)


@every_kind
def test_backward_can_be_repeated_under_dropout(options):
    case = stack("lstm")
    layer = case.layer(**options)
    y, state, backward = layer.forward(case.x, case.state, case.lengths, rng=1, checkpoint=2)
    assert_same(backward(case.dy, case.dstate), backward(case.dy, case.dstate))
    plain = case.but(resets=None).train(layer, rng=1)
    assert_close({"y": y, "state": state}, outputs_of(plain))
