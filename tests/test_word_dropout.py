import numpy as np
import pytest

import lstmfast as lf


def test_each_token_is_hidden_at_its_own_rate_and_only_in_training():
    rates, tokens = [0, 0, 0.25, 0.75], np.tile([1, 2, 3], (4000, 1))
    layer = lf.WordDropoutEmbedding(4, 1, rates, parameters={"weight": np.arange(4)[:, None]})
    y, _, backward = layer.forward(tokens, rng=0)
    np.testing.assert_allclose((y[..., 0] == 0).mean(axis=0), rates[1:], atol=0.03)
    seen = np.bincount(y.astype(int).ravel())
    np.testing.assert_array_equal(backward(np.ones_like(y))[2]["weight"][:, 0], seen)
    np.testing.assert_array_equal(layer(tokens)[0][..., 0], tokens)


def test_a_checkpointed_backward_hides_the_same_words():
    model = lf.Sequential(lf.WordDropoutEmbedding(9, 3, 0.5, seed=0), lf.GRU(3, 4, seed=0))
    tokens, dy = np.random.default_rng(0).integers(9, size=(3, 10)), np.ones((3, 10, 4))
    plain, again = (model.forward(tokens, rng=1, checkpoint=size)[2](dy)[2] for size in (False, 3))
    np.testing.assert_allclose(again["0.weight"], plain["0.weight"], atol=1e-5)


def test_an_id_out_of_range_is_never_hidden():
    with pytest.raises(ValueError, match="token ids from 0 to 2, got 3"):
        lf.WordDropoutEmbedding(3, 2, 1.0).forward([[1, 3]])
