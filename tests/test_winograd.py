"""Wide convolutions with short kernels take fewer products, and give SciPy's results."""

import numpy as np
import pytest
import scipy.signal
from test_plans import jobs_of, run

from lstmfast.graph.convolutions import Window, convolve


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
