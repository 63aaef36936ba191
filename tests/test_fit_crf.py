import numpy as np
import pytest

import lstmfast as lf

RNG = np.random.default_rng(0)
X, TAGS, LENGTHS = RNG.standard_normal((6, 5, 3)), RNG.integers(3, size=(6, 5)), [5, 0, 1, 3, 4, 5]
CHAIN = {"transitions": RNG.random((3, 3)), "start": RNG.random(3), "end": RNG.random(3)}


def tagger(*after, batch_first=True):
    body = lf.GRU(3, 3, dtype="float64", batch_first=batch_first, seed=0)
    return lf.Sequential(body, lf.CRF(3, dtype="float64", parameters=CHAIN), *after)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("loss", ["name", "function", "method"])
def test_an_update_follows_the_slope_of_the_loss_of_whole_paths(loss, batch_first):
    model, weights = tagger(batch_first=batch_first), np.arange(6.0)
    before = model.parameters()
    direction = {name: RNG.standard_normal(array.shape) for name, array in before.items()}

    def path_loss(distance):
        moved = tagger()
        moved.load_parameters({name: before[name] + distance * direction[name] for name in before})
        scores = moved(X, lengths=LENGTHS)[0]
        return moved[1].loss(scores, TAGS, LENGTHS, sample_weight=weights)[0]

    data = (X, TAGS) if batch_first else (X.swapaxes(0, 1), TAGS.T)
    loss = {"name": "cross_entropy", "function": lf.losses.cross_entropy}.get(loss, model[1].loss)
    options = {"lengths": LENGTHS, "sample_weight": weights, "loss": loss}
    assert lf.evaluate(model, *data, **options) == pytest.approx(path_loss(0))
    lf.fit(model, *data, **options, optimizer=lf.SGD(model, 1.0), progress=False)
    slope = sum(np.vdot(before[k] - after, direction[k]) for k, after in model.parameters().items())
    assert slope == pytest.approx((path_loss(1e-6) - path_loss(-1e-6)) / 2e-6, rel=1e-6)


def test_it_learns_a_rule_between_tags_that_the_inputs_do_not_show():
    tags = (np.arange(32)[:, None] + np.arange(6)) % 3
    x = np.eye(3)[tags] * (np.arange(6) == 0)[:, None]
    model = lf.Sequential(lf.Dense(3, 3, seed=0), lf.CRF(3))
    optimizer = lf.Adam(model, 0.1)
    lf.fit(
        model, x, tags, lengths=[6] * 32, loss="cross_entropy", optimizer=optimizer, epochs=40,
        seed=0, progress=False,
    )  # fmt: skip
    np.testing.assert_array_equal(model[1].decode(model(x)[0]), tags)


@pytest.mark.parametrize(
    ("after", "y", "loss"),
    [
        ((), X, "mse"),
        ((), TAGS, lambda *arrays: lf.losses.cross_entropy(*arrays)),
        ((lf.Dropout(0.1),), TAGS, "cross_entropy"),
    ],
)
def test_a_loss_that_would_leave_the_crf_untrained_is_refused_unless_it_is_frozen(after, y, loss):
    model = tagger(*after)
    with pytest.raises(ValueError, match="the CRF would not be trained"):
        lf.fit(model, X, y, loss=loss, progress=False)
    np.testing.assert_equal(model.parameters(), tagger().parameters())
    lf.fit(model, X, y, loss=loss, frozen=[1], progress=False)
    np.testing.assert_equal(model[1].parameters(), CHAIN)


def banning(ban, dtype):
    """Tag 2 may not follow 0, tag 1 may not start, and tag 0 may not end."""
    chain = {name: array.copy() for name, array in CHAIN.items()}
    chain["transitions"][0, 2] = chain["start"][1] = chain["end"][0] = ban
    crf = lf.CRF(3, dtype=dtype, parameters=chain)
    return lf.Sequential(lf.GRU(3, 3, dtype=dtype, seed=0), crf)


ALLOWED = np.tile([0, 1, 2, 2, 1], (6, 1))
OPTIMIZERS = [
    (lf.SGD, {}),
    (lf.SGD, {"momentum": 0.9, "weight_decay": 0.1, "clip_value": 0.01}),
    (lf.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "clip_norm": 0.1}),
    (lf.Adam, {}),
    (lf.Adam, {"weight_decay": 0.1, "clip_norm": 0.1}),
    (lf.Adam, {"weight_decay": 0.1, "decoupled": True}),
    (lf.Adam, {"weight_decay": 100, "decoupled": True}),  # shrinks by a factor of 0
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_bans_outlast_training_resuming_and_saving(kind, options, dtype, each_isa, tmp_path):
    for epochs in (2, 4):
        model = banning(-np.inf, dtype)
        optimizer = kind(model, 0.01, **options)
        lf.fit(
            model, X, ALLOWED, loss="cross_entropy", optimizer=optimizer, epochs=epochs, seed=0,
            callbacks=[lf.EarlyStopping()], checkpoint_path=tmp_path / "run", progress=False,
        )  # fmt: skip
    assert all(np.isfinite(moments).all() for moments in optimizer.state()["moments"].values())
    lf.save(model, tmp_path / "model")
    crf = lf.load(tmp_path / "model")[1]
    for name, first in banning(-np.inf, dtype)[1].parameters().items():
        trained, banned = crf.parameters()[name], np.isinf(first)
        assert (trained[banned] == -np.inf).all() and np.isfinite(trained[~banned]).all()
        assert (trained != first).any()
    paths = crf.decode(1e6 * np.random.default_rng(0).standard_normal((200, 5, 3)))
    assert not ((paths[:, :-1] == 0) & (paths[:, 1:] == 2)).any()
    assert (paths[:, 0] != 1).all() and (paths[:, -1] != 0).all()


def test_a_ban_trains_the_other_weights_as_a_very_low_score_does():
    models = [banning(ban, "float64") for ban in (-np.inf, -500)]
    for model in models:
        lf.fit(model, X, ALLOWED, loss="cross_entropy", epochs=3, seed=0, progress=False)
    for name, weight in models[0].parameters().items():
        np.testing.assert_allclose(weight.clip(-500), models[1].parameters()[name], atol=1e-12)


def test_a_bias_that_bans_a_class_stays_too():
    model = lf.Dense(3, 3, parameters={"weight": np.eye(3), "bias": [0, 0, -np.inf]})
    lf.fit(model, X, TAGS % 2, loss="cross_entropy", epochs=2, progress=False)
    assert model.parameters()["bias"][2] == -np.inf


@pytest.mark.parametrize(("tags", "step"), [([1, 1, 1], 0), ([0, 2, 1], 1), ([2, 1, 0], 2)])
def test_banned_tags_are_named_unless_they_have_no_weight(tags, step):
    crf, scores, both = banning(-np.inf, "float64")[1], X[:2, :3], [[0, 1, 2], tags]
    with pytest.raises(ValueError, match=f"bans tag {tags[step]} at step {step} of sequence 1"):
        crf.loss(scores, both)
    loss, dscores, _ = crf.loss(scores, both, sample_weight=[1, 0])
    assert loss == pytest.approx(crf.loss(scores[:1], both[:1])[0])
    assert not dscores[1].any()


def test_a_sequence_with_no_allowed_path_is_refused():
    crf, scores = banning(-np.inf, "float64")[1], np.zeros((2, 2, 3))
    scores[1] = [[0, 0, -np.inf], [0, -np.inf, 0]]
    for read in (crf.decode, crf.marginals):
        with pytest.raises(ValueError, match="sequence 1 has no allowed path"):
            read(scores)
