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
