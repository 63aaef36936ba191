"""Initial weights, and who owns weights and buffers."""

import copy
import gc
import pickle

import numpy as np
import pytest
from cases import COMBINATIONS, MODELS, PLAIN_LAYERS, cell, label
from reference import map_state
from support import arrays, assert_close, assert_same, problem

import lstmfast as lf

LAYERS = [
    cell("lstm"),
    cell("lstm-everything", 3, 7, 2, bidirectional=True),
    cell("gru", 3, 8),
    cell("rnn", 8, 8),
    cell("rnn", 8, 8, return_sequences=False),
    *PLAIN_LAYERS[2:7],
    *PLAIN_LAYERS[-3:],
    *MODELS[:2],
]
every_layer = pytest.mark.parametrize("make", LAYERS, ids=label)
KINDS = [lf.LSTM, lf.GRU, lf.RNN]


def halved(weights):
    return {name: weight / 2 for name, weight in weights.items()}


@pytest.mark.parametrize("kind", [*KINDS, lf.Dense, lf.Embedding])
def test_the_seed_decides_the_initial_weights(kind):
    def weights(seed):
        return np.concatenate([w.ravel() for w in kind(5, 6, seed=seed).parameters().values()])

    assert_same(weights(0), weights(0))
    assert not np.array_equal(weights(0), weights(1))
    assert not np.array_equal(weights(None), weights(None))


@pytest.mark.parametrize("init", ["uniform", "glorot", "orthogonal"])
def test_layers_and_directions_start_from_different_weights(init):
    weights = lf.GRU(4, 4, 2, bidirectional=True, init=init, seed=0).parameters()
    assert len({w.tobytes() for name, w in weights.items() if "weight_hh" in name}) == 4


def assert_uniform(weight, bound):
    assert 0.98 * bound < np.abs(weight).max() <= bound * (1 + 1e-6)
    assert weight.std() == pytest.approx(bound / 3**0.5, rel=0.05)
    assert abs(weight.mean()) < 0.05 * bound


@pytest.mark.parametrize("kind", KINDS)
def test_uniform_weights_have_pytorch_s_range(kind):
    weights = kind(40, 100, seed=0).parameters()
    assert_uniform(weights["weight_ih_l0"], 0.1)
    assert_uniform(weights["weight_hh_l0"], 0.1)


def test_glorot_weights_balance_fan_in_and_fan_out():
    weights = lf.RNN(50, 100, init="glorot", seed=0).parameters()
    assert_uniform(weights["weight_ih_l0"], (6 / 150) ** 0.5)
    assert_uniform(weights["weight_hh_l0"], (6 / 200) ** 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_orthogonal_recurrent_weights_preserve_length(kind):
    weight = kind(3, 12, init="orthogonal", dtype="float64", seed=0).parameters()["weight_hh_l0"]
    for gate in weight.reshape(-1, 12, 12):
        assert_close(gate.T @ gate, np.eye(12))


def test_chrono_biases_spread_memory_over_the_steps_given():
    bias = lf.LSTM(3, 400, init="chrono", chrono_steps=500, seed=0).parameters()["bias_l0"]
    i, f, _, _ = bias.reshape(4, -1)
    assert_same(i, -f)
    assert 1 <= np.exp(f).min() < 25
    assert 475 < np.exp(f).max() < 500
    assert np.exp(f).mean() == pytest.approx(250, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "options", "gate"), [(lf.LSTM, {"forget_gate": "coupled"}, "f"), (lf.GRU, {}, "z")]
)
def test_chrono_makes_other_cells_keep_their_state_too(kind, options, gate):
    rnn = kind(3, 400, init="chrono", chrono_steps=500, seed=0, **options)
    kept = rnn.trace(np.zeros((1, 1, 3)))[gate]
    assert (1 / (1 - kept)).mean() == pytest.approx(250, rel=0.15)


@pytest.mark.parametrize("init", ["uniform", "glorot", "orthogonal"])
def test_the_forget_bias_starts_at_one_or_where_asked(init):
    for options, wanted in [({}, 1), ({"forget_bias": 3.0}, 3), ({"forget_bias": 0.0}, 0)]:
        lstm = lf.LSTM(3, 100, 2, bidirectional=True, init=init, seed=0, **options)
        for name in ("bias_l0", "bias_l1_reverse"):
            means = lstm.parameters()[name].reshape(4, -1).mean(axis=1)
            np.testing.assert_allclose(means, [0, wanted, 0, 0], atol=0.03)


def test_layer_norm_starts_with_unit_gains():
    weights = lf.LSTM(3, 4, layer_norm=True).parameters()
    assert all((weights[f"gain_{part}_l0"] == 1).all() for part in ("ih", "hh", "c"))
    assert not weights["bias_c_l0"].any()


def test_embeddings_start_with_the_spread_asked_for():
    weight = lf.Embedding(100, 50, std=0.2, seed=0).parameters()["weight"]
    assert weight.std() == pytest.approx(0.2, rel=0.05)


COPIERS = {
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "deepcopy": copy.deepcopy,
}


@every_layer
@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_computes_the_same_and_has_its_own_read_only_weights(make, copier, backend):
    case = problem(make, dtype="float32")
    layer = case.layer(backend=backend)
    expected = case.train(layer)
    twin = copier(layer)
    assert_same(case.train(twin), expected)
    assert not any(weight.flags.writeable for weight in twin.parameters().values())
    twin.load_parameters(halved(case.weights))
    assert_same(case.train(layer), expected)
    changed = case.but(weights=halved(case.weights))
    assert_same(case.train(twin), case.train(changed.layer(backend=backend)))


def test_a_pickle_holds_the_weights_once_and_no_packed_copy():
    lstm = lf.LSTM(64, 64, backend="packed")
    y, _, backward = lstm.forward(np.ones((2, 3, 64)))
    backward(y)
    assert len(pickle.dumps(lstm)) < 1.1 * sum(w.nbytes for w in lstm.parameters().values())


@pytest.mark.parametrize("make", COMBINATIONS[:12] + PLAIN_LAYERS[2:], ids=label)
def test_config_rebuilds_the_layer(make):
    case = problem(make)
    layer = case.layer()
    rebuilt = type(layer)(**layer.config())
    rebuilt.load_parameters(layer.parameters())
    assert rebuilt.config() == layer.config()
    assert_same(case.infer(rebuilt), case.infer(layer))


@every_layer
def test_weights_change_only_through_loading(make):
    case = problem(make)
    layer = case.layer()
    before, loaded = case.infer(layer), copy.deepcopy(case.weights)
    layer.load_parameters(loaded)
    for weight in loaded.values():
        weight[...] = 0
    for weight in layer.parameters().values():
        with pytest.raises(ValueError, match="read-only"):
            weight[...] = 0
    assert_same(layer.parameters(), case.weights)
    assert_same(case.infer(layer), before)


@every_layer
@pytest.mark.parametrize("checkpoint", [False, 2])
def test_earlier_weights_outlive_an_update(make, checkpoint, backend):
    case = problem(make)
    expected = case.train(case.layer(backend=backend), checkpoint=checkpoint)
    layer = case.layer(backend=backend)
    snapshot = layer.parameters()
    backward = layer.forward(case.x, case.state, checkpoint=checkpoint)[2]
    layer.load_parameters(halved(case.weights))
    assert_close(case.train(layer), case.but(weights=halved(case.weights)).expected())
    del layer
    gc.collect(0)
    assert_same(snapshot, case.weights)
    assert_same(backward(case.dy, case.dstate), [expected[k] for k in ("dx", "dstate", "grads")])


def test_a_model_sees_an_update_to_one_of_its_layers():
    dense = lf.Dense(2, 2, bias=False)
    model = lf.Sequential(dense, lf.Activation("linear"))
    model(np.ones((1, 1, 2)))
    dense.load_parameters({"weight": 3 * np.eye(2)})
    assert_same(model(np.ones((1, 1, 2)))[0], np.full((1, 1, 2), 3.0))
    assert_same(model.parameters()["0.weight"], 3 * np.eye(2))


@every_layer
@pytest.mark.parametrize("checkpoint", [False, 2])
@pytest.mark.parametrize("shape", [(1, 5, False), (3, 5, False), (3, 5, True)], ids=str)
def test_backward_survives_the_caller_reusing_every_buffer(make, shape, checkpoint, backend):
    batch, time, ragged = shape
    resets = ragged and make not in PLAIN_LAYERS
    case = problem(make, batch, time, dtype="float32", ragged=ragged, resets=resets)
    layer = case.layer(backend=backend)
    expected = case.train(layer, checkpoint=checkpoint)
    y, state, backward = layer.forward(
        case.x, case.state, case.lengths, resets=case.resets, checkpoint=checkpoint
    )
    for buffer in arrays([case.x, case.state, case.lengths, case.resets, y, state]).values():
        buffer[...] = 1
    assert_same(backward(case.dy, case.dstate), [expected[k] for k in ("dx", "dstate", "grads")])


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([lf.Dropout(0.0), lf.GRU(3, 4, bidirectional=True)], (2, 5, 3)),
        ([lf.Masking(tokens=True), lf.Embedding(5, 3), lf.GRU(3, 4)], (2, 5)),
    ],
)
def test_a_checkpoint_keeps_its_own_copy_of_an_input_that_a_layer_hands_on(layers, shape):
    model = lf.Sequential(*layers)
    x = np.full(shape, 2, np.intp if model.takes_tokens else np.float32)
    y, _, backward = model.forward(x, checkpoint=2)
    expected = backward(y)
    x[...] = 1
    assert_same(backward(y), expected)


@every_layer
@pytest.mark.parametrize("ragged", [False, True])
def test_calls_leave_their_arguments_alone_and_return_fresh_arrays(make, ragged, backend):
    case = problem(make, ragged=ragged)
    given = [case.x, case.state, case.dy, case.dstate, case.lengths]
    before, layer = copy.deepcopy(given), case.layer(backend=backend)
    results = [case.infer(layer), case.train(layer)]
    kept = copy.deepcopy(results)
    other = problem(make, ragged=ragged, seed=1)
    other.infer(layer), other.train(layer)
    assert_same(given, before)
    assert_same(results, kept)


@every_layer
def test_live_forwards_do_not_disturb_each_other_and_backward_repeats(make, backend):
    first, second = problem(make), problem(make, seed=1)
    layer = first.layer(backend=backend)
    pending = [(case, layer.forward(case.x, case.state)[2]) for case in (first, second)]
    for case, backward in pending * 2:
        expected = case.train(layer)
        assert_same(
            backward(case.dy, case.dstate), [expected[k] for k in ("dx", "dstate", "grads")]
        )


@every_layer
def test_an_omitted_state_or_state_gradient_is_zero(make, backend):
    case = problem(make)
    zeros, layer = map_state(np.zeros_like, case.state), case.layer(backend=backend)
    assert_close(
        case.but(state=None, dstate=None).train(layer),
        case.but(state=zeros, dstate=zeros).train(layer),
    )


@every_layer
@pytest.mark.parametrize("checkpoint", [False, 2])
def test_skipping_the_input_gradient_changes_no_other(make, checkpoint, backend):
    case = problem(make)
    backward = case.layer(backend=backend).forward(case.x, case.state, checkpoint=checkpoint)[2]
    dx, *rest = backward(case.dy, case.dstate, input_grad=False)
    assert dx is None
    assert_close(rest, backward(case.dy, case.dstate)[1:])


@pytest.mark.parametrize("make", [cell("lstm", 3, 4, 2), MODELS[0]], ids=label)
def test_a_refused_load_names_the_weight_and_changes_nothing(make):
    case = problem(make)
    layer, new = case.layer(), halved(case.weights)
    last = list(new)[-1]
    faulty = [
        (last, {name: new[name] for name in new if name != last}),
        (last, new | {last: np.zeros(1)}),
        (last, new | {last: new[last] * 1j}),
        ("stranger", new | {"stranger": np.zeros(1)}),
    ]
    for culprit, weights in faulty:
        with pytest.raises((ValueError, TypeError, KeyError), match=culprit):
            layer.load_parameters(weights)
        assert_same(layer.parameters(), case.weights)


def test_repr_shows_the_sizes_and_what_differs_from_the_defaults():
    expected = "LSTM(input_size=3, hidden_size=5, num_layers=1, bidirectional=True, proj_size=2)"
    assert repr(lf.LSTM(3, 5, bidirectional=True, proj_size=2)) == expected


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_during_an_update_has_the_weights_of_one_moment(copier, monkeypatch):
    model = lf.Sequential(lf.GRU(3, 4), lf.Dense(4, 2))
    before = model.parameters()

    def update_midway(layer):
        model.load_parameters({name: 2 * weight for name, weight in before.items()})
        return lf.Layer.__getstate__(layer)

    monkeypatch.setattr(lf.Dense, "__getstate__", update_midway)
    assert_same(copier(model).parameters(), before)


@pytest.mark.parametrize("checkpoint", [False, 2])
def test_without_state_gradients_the_trained_weights_get_the_same_ones(checkpoint):
    model = lf.Sequential(lf.LSTM(3, 4, seed=0), lf.GRU(4, 4, seed=0), lf.Dense(4, 2, seed=0))
    y, _, backward = model.forward(np.ones((2, 5, 3)), checkpoint=checkpoint)
    for layers in ("0", "01", "1", "012"):
        frozen = [name for name in model.parameters() if name[0] in layers]
        dx, dstate, grads = backward(y, None, False, frozen=frozen, state_grad=False)
        assert (dx, dstate) == (None, None)
        assert_same(grads, backward(y, frozen=frozen)[2])
