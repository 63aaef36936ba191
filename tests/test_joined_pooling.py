"""Attention pooling, and poolings side by side."""

import numpy as np
import pytest
from scipy.special import softmax

import lstmfast as lf

WIDTH, LENGTHS, KINDS = 10, [5, 0, 2], ("max", "attention", "last", "mean")


def problem():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5, WIDTH))
    x[np.arange(5) >= np.array(LENGTHS)[:, None]] = np.nan
    return x, rng.standard_normal(WIDTH), rng.standard_normal((3, len(KINDS) * WIDTH))


def joined(query, dtype="float64", **options):
    return lf.JoinedPool(
        WIDTH, KINDS, direction="both", dtype=dtype, parameters={"query": query}, **options
    )


def test_each_part_is_its_own_pooling(dtype):
    x, query, _ = problem()
    expected = np.zeros((3, len(KINDS) * WIDTH))
    for row in (0, 2):
        own = x[row, : LENGTHS[row]]
        last = np.r_[own[-1, : WIDTH // 2], own[0, WIDTH // 2 :]]
        expected[row] = np.r_[own.max(0), softmax(own @ query) @ own, last, own.mean(0)]
    np.testing.assert_allclose(joined(query, dtype)(x, None, LENGTHS)[0], expected, atol=1e-5)
    alone = lf.AttentionPool(WIDTH, dtype=dtype, parameters={"query": query})(x, None, LENGTHS)[0]
    np.testing.assert_allclose(alone, expected[:, WIDTH : 2 * WIDTH], atol=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_gradients_match_finite_differences(batch_first):
    x, query, dy = problem()
    x = x if batch_first else x.swapaxes(0, 1)

    def run(x, query):
        return joined(query, batch_first=batch_first).forward(x, None, LENGTHS)

    overwritten = x.copy()
    backward = run(overwritten, query)[2]
    overwritten.fill(0)
    dx, _, grads = backward(dy)
    point = {"x": x, "query": query}
    for name, gradient in {"x": dx, **grads}.items():
        step = 1e-6 * np.random.default_rng(1).standard_normal(gradient.shape)
        up, down = (run(**point | {name: point[name] + sign * step})[0] for sign in (1, -1))
        assert ((up - down) * dy).sum() / 2 == pytest.approx((gradient * step).sum(), rel=1e-6)


def test_nan_stays_in_its_own_sequence():
    x, query, _ = problem()
    x[0, 1, 0] = np.nan
    y = lf.AttentionPool(WIDTH, parameters={"query": query})(x, None, LENGTHS)[0]
    assert np.isnan(y).any(axis=1).tolist() == [True, False, False]


def test_last_needs_a_direction():
    with pytest.raises(ValueError, match="direction must be one of 'forward'"):
        lf.JoinedPool(4, ("last", "mean"))


def test_they_save_and_load(tmp_path):
    x, query, _ = problem()
    for layer in joined(query), lf.AttentionPool(WIDTH, parameters={"query": query}):
        lf.save(layer, tmp_path / "pool")
        loaded = lf.load(tmp_path / "pool")
        np.testing.assert_array_equal(loaded(x, None, LENGTHS)[0], layer(x, None, LENGTHS)[0])
