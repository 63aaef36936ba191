"""Wide convolutions with short kernels take fewer products, and give SciPy's results."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.signal
from test_plans import jobs_of, planned, run

from lstmfast.graph.convolutions import Window, convolve
from lstmfast.graph.winograd import tiling


@pytest.fixture(autouse=True)
def allow_tiles():
    with tiling(is_allowed=True):
        yield


@pytest.mark.parametrize(
    ("positions", "kernel"),
    [
        ((45,), [Window(3, before=1, after=1)]),
        ((64,), [Window(3)]),
        ((41,), [Window(3, before=2)]),
        ((5, 34), [Window(3, 2, before=1, after=1), Window(3, before=1, after=1)]),
        ((35, 4), [Window(3, after=2), Window(2)]),
    ],
)
def test_six_points_give_the_plain_convolution(backend, dtype, positions, kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 70, *positions)).astype(dtype)
    weights = rng.normal(size=(57, 70, *[window.size for window in kernel])).astype(dtype)
    bias = rng.normal(size=57).astype(dtype)

    def build(x):
        return [convolve(x, weights, bias, kernel)]

    padded = np.pad(x, [(0, 0), (0, 0), *[(w.before, w.after) for w in kernel]]).astype("d")
    sums = [scipy.signal.correlate(padded, own[None].astype("d"), "valid") for own in weights]
    wanted = np.concatenate([own + offset for own, offset in zip(sums, bias, strict=True)], 1)
    wanted = wanted[(..., *[slice(None, None, window.stride) for window in kernel])]
    bound = (4e-6 if dtype == "float32" else 1e-13) * np.abs(wanted).max()
    np.testing.assert_allclose(run(build, x, backend=backend)[0], wanted, 0, bound)
    assert any("product 6 groups" in job for job in jobs_of(build, x.shape))


def guarded_run(x, kernel):
    """The result, and whether the call went to the fallback."""
    weights = np.ones((64, 70, *[window.size for window in kernel]), x.dtype)
    signature, named = planned(lambda x: [convolve(x, weights, None, kernel)], [x])
    assert "guard" in str(signature.plan)
    signature.fallback = Mock()
    return signature.call(named), signature.fallback.called


@pytest.mark.parametrize("outlier", [1e4, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("positions", "kernel"),
    [
        ((67,), [Window(3, before=1, after=1)]),
        ((5, 34), [Window(3, 2, before=1, after=1), Window(3, before=2)]),
        ((36, 4), [Window(3, after=2), Window(2)]),
    ],
)
def test_the_guard_finds_an_outlier_anywhere(each_isa, dtype, positions, kernel, outlier):
    shape = (2, 70, *positions)
    for place in ([0] * len(shape), [-1] * len(shape), [size // 2 for size in shape]):
        x = np.ones(shape, dtype)
        x[tuple(place)] = outlier
        assert guarded_run(x, kernel)[1]


@pytest.mark.parametrize("silence", [np.s_[:1], np.s_[30:33], np.s_[51:]])
def test_the_guard_finds_silence_beside_a_signal(each_isa, silence):
    x = np.full((1, 70, 67), 0.1, "f")
    x[..., silence] = 0
    assert guarded_run(x, [Window(3, before=2)])[1]


@pytest.mark.parametrize("padding", [[(1, 1)], [(2, 0)], [(1, 1), (1, 1)]])
def test_zeros_that_fill_no_window_pass_the_guard(padding):
    x = np.ones((1, 70, *[67] * len(padding)), "f")
    x[..., 30:32] = 0
    assert not guarded_run(np.pad(x, [(0, 0), (0, 0), *padding]), [Window(3)] * len(padding))[1]


@pytest.mark.parametrize("sizes", [np.zeros(67), np.full(67, 1e6), np.geomspace(1e-6, 1e6, 67)])
def test_inputs_that_are_even_or_grow_slowly_pass_the_guard(sizes):
    x = np.ones((1, 70, 1), "f") * sizes.astype("f")
    (y,), fell_back = guarded_run(x, [Window(3, before=1, after=1)])
    assert not fell_back
    np.testing.assert_allclose(y[0, 0], 70 * np.convolve(sizes, np.ones(3), "same"), 1e-4)


def test_a_window_of_padding_alone_gives_exactly_zero():
    weights, kernel = np.ones((64, 70, 3), "f"), [Window(3, before=3, after=3)]
    x = np.random.default_rng(0).normal(0, 1e9, (1, 70, 90)).astype("f")
    assert not run(lambda x: [convolve(x, weights, None, kernel)], x)[0][..., [0, -1]].any()
