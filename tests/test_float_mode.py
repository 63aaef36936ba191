"""Kernels neither depend on the thread's float mode nor change it."""

import contextlib
import ctypes
import ctypes.util
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import SERIAL, assert_close, assert_same, engine, generator, taking

import lstmfast as lf

pytestmark = pytest.mark.usefixtures("integers_at_any_size")

# fenv.h's upward, downward and toward zero.
X86, ARM = (0x800, 0x400, 0xC00), (0x400000, 0x800000, 0xC00000)
DIRECTED = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), ())
each_direction = pytest.mark.parametrize("mode", DIRECTED)


@contextlib.contextmanager
def rounding(mode):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    assert libm.fesetround(mode) == 0
    try:
        yield
        assert libm.fegetround() == mode
    finally:
        libm.fesetround(0)


def network():
    return lf.Sequential(lf.LSTM(32, 40, seed=0), lf.GRU(40, 24, seed=1), lf.Dense(24, 20, seed=2))


X = generator().standard_normal((9, 6, 32)).astype(np.float32)


@each_direction
@pytest.mark.parametrize("team", [SERIAL, (2, "rows")])
@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_calls_and_streams_give_the_same_bits_under_any_rounding(precision, team, mode):
    with engine(None, *team):
        model = lf.quantize(network(), precision) if precision else network()
        expected = model(X), model.stream().step(X[0, 0])
        with rounding(mode):
            actual = model(X), model.stream().step(X[0, 0])
    assert_same(actual, expected)


@each_direction
def test_a_convolution_s_transforms_give_the_same_bits_under_any_rounding(mode):
    x = np.tile(X, (1, 9, 1))

    def train(layer):
        y, _, backward = layer.forward(x)
        return y, backward(y)

    first, second = (lf.Conv1D(32, 48, 3, backend="packed", seed=0) for _ in range(2))
    with engine(threads=2, split="rows"), taking("minimal filtering"):
        expected = train(first)
        with rounding(mode):
            actual = train(second)
    assert_same(actual, expected)


@each_direction
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_weights_go_to_their_nearest_level_under_any_rounding(precision, mode):
    dense = lf.Dense(64, 64, seed=0)
    expected = lf.quantize(dense, precision).parameters()["weight"]
    with rounding(mode):
        levels = lf.quantize(dense, precision).parameters()["weight"]
    moves = np.abs(levels.astype(int) - expected)
    assert moves.max() <= 1
    assert moves.mean() < 0.02


@each_direction
def test_losses_are_accurate_under_any_rounding(mode):
    scores, tags = 30 * X[..., :5].astype(float), generator().integers(1, 5, (9, 6))
    crf = lf.CRF(5, dtype="float64")

    def gradients():
        return (
            lf.losses.cross_entropy(scores, tags)[1],
            lf.losses.ctc(scores, tags[:, :2])[1],
            crf.loss(scores, tags)[1],
        )

    expected = gradients()
    with rounding(mode):
        actual = gradients()
    assert_close(actual, expected)


@each_direction
def test_a_crf_s_passes_give_the_same_bits_under_any_rounding(mode):
    # With transitions of zero, NumPy has nothing to round on the way to the kernels.
    crf, scores = lf.CRF(5, dtype="float64"), 3 * X[..., :5].astype(float)
    # Only rounding upward or downward lets the tiny score break the tie.
    close = np.array([[[1.0] * 5, [-(2.0**-60), 0, 2.0**-60, 0, 0]]])
    expected = crf.marginals(scores), crf.decode(close)
    with rounding(mode):
        actual = crf.marginals(scores), crf.decode(close)
    assert_same(actual, expected)


@each_direction
def test_a_beam_search_s_softmax_is_the_same_under_any_rounding(mode):
    model = lf.Seq2Seq(lf.LSTM(32, 8, seed=0), lf.LSTM(4, 8, seed=1), 50, attention=None, seed=2)
    expected = model.decode(X, max_length=4, beam_width=3).scores
    with rounding(mode):
        actual = model.decode(X, max_length=4, beam_width=3).scores
    # The kernels work in float32, and the search adds up their results in float64.
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


FLOAT_MODE_SCRIPT = """
import numpy as np

def mode():
    tiny, one = np.float32(1e-38), np.float64(1)
    denormal = tiny / np.float32(16)
    rounded = [one + 2.0**-53, one + 3 * 2.0**-54, -one - 2.0**-53]
    return np.array([denormal, denormal * np.float32(16), *rounded]).tobytes()

before = mode()
import lstmfast as lf
from lstmfast import _runtime
assert mode() == before, "import"
lf.set_num_threads(2)
for backend in ("packed", "blas"):
    for dtype in ("float32", "float64"):
        for split in (None, "rows", "units"):
            _runtime.force_split(split)
            options = {"backend": backend, "dtype": dtype}
            model = lf.Sequential(lf.LSTM(3, 40, **options), lf.Dense(40, 2, **options))
            x = np.ones((9, 4, 3))
            model(x)
            assert mode() == before, "inference"
            y, _, backward = model.forward(x)
            assert mode() == before, "forward"
            backward(y)
            assert mode() == before, "backward"
            assert "team" in _runtime.pop_paths() or not (split and _runtime.HAS_OPENMP)
"""


def test_the_process_s_float_mode_is_left_as_found():
    root = Path(lf.__file__).parents[1]
    subprocess.run([sys.executable, "-c", FLOAT_MODE_SCRIPT], cwd=root, check=True, timeout=120)
