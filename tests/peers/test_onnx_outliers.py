"""An outlier reaches only the outputs whose windows hold it, however a wide convolution is run."""

import numpy as np
import pytest
from onnx_models import run
from support import assert_close, generator
from test_onnx_time import model_of

import lstmfast as lf
from lstmfast.onnx import InferenceSession

pytestmark = pytest.mark.peer

BODY = "a = Conv(x, wide); c = Conv<pads=[2,0]>(a, wider); y = Conv(c, narrow)"
OUTLIERS = [1e9, -1e30, np.inf, np.nan]
WITH_STATE = model_of(
    BODY + "; after = Add(h, y)",
    "float[1, 4, 90] x, float[1, 4, 90] h",
    "float[1, 4, 90] y, float[1, 4, 90] after",
)


def clip(*leading, outlier=None):
    x = generator().normal(size=(*leading, 1, 4, 90)).astype("f")
    if outlier is not None:
        x.reshape(-1, 4, 90)[-1, 1, 41] = outlier
    return x


def assert_each_step_close(found, expected):
    """Each is held to its own size, and not to the outlier's."""
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(found), finite)
    found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    assert (np.abs(found - expected) <= 1e-4 * (1 + np.abs(expected).max(-2, keepdims=True))).all()


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_calls_and_training_give_onnx_runtimes_outputs(outlier):
    model, x = model_of(BODY), clip(outlier=outlier)
    graph, (expected,) = lf.from_onnx(model, state={}), run(model, {"x": x})
    assert "product 6 groups" in str(graph.plan(x))
    before = graph(clip())[0]
    for y in (InferenceSession(model).run(None, {"x": x})[0], graph(x)[0], graph.forward(x)[0]):
        assert_each_step_close(y, expected)
    assert np.array_equal(graph(clip())[0], before)


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("count", [1, 3, 6, 130])
def test_one_streams_outlier_changes_no_bit_of_the_others(count, outlier):
    graph, X = lf.from_onnx(WITH_STATE, state={"after": "h"}), clip(count, outlier=outlier)
    together, alone = ([graph.stream() for _ in X] for _ in range(2))
    for _ in range(2):
        ys = lf.step_many(together, X)
        for y, x, stream, twin in zip(ys, X, together, alone, strict=True):
            np.testing.assert_array_equal(twin.step(x), y)
            np.testing.assert_array_equal(twin.state, stream.state)
    expected, _ = run(WITH_STATE, {"x": X[-1], "h": X[0]})
    assert_each_step_close(alone[-1].state, 2 * expected)
    assert_each_step_close(alone[-1].step(X[-1], out=np.empty_like(expected)), expected)


def test_an_outlier_in_a_later_call_of_a_clip_leaves_the_gradients_right():
    # The tanh keeps the outlier's own steps from outweighing the others in the gradients.
    body = "a = Conv(x, wide); c = Conv<pads=[2,0]>(a, wider); t = Tanh(c); e = Conv(t, narrow)"
    shape = "float[1, 4, 90]"
    model = model_of(
        body + "; y = Add(e, h); after = Neg(y)",
        f"{shape} x, {shape} h",
        f"{shape} y, {shape} after",
    )
    x, changes = clip(1, 3, outlier=1e9), []
    # In float64 the tiles' rounding would be too small to see.
    for dtype in ("float32", "float64"):
        graph = lf.from_onnx(model, state={"after": "h"}, dtype=dtype)
        before = graph.parameters()
        optimizer = lf.SGD(graph, 1.0)
        lf.fit(graph, x, np.ones_like(x), optimizer=optimizer, epochs=1, progress=False, seed=0)
        changes.append({name: own - before[name] for name, own in graph.parameters().items()})
    assert all(change.any() for change in changes[1].values())
    assert_close(*changes, 1e-3)


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_an_outlier_in_a_gradient_reaches_only_the_steps_that_it_depends_on(outlier):
    y, _, backward = lf.from_onnx(model_of(BODY), state={}).forward(clip())
    clean, dx = backward(clip())[0], backward(clip(outlier=outlier))[0]
    others = np.delete(np.arange(y.shape[-1]), [39, 40, 41])
    assert_close(dx[..., others], clean[..., others], 1e-5)
    assert not (np.abs(dx[..., 39:42]) < 1e3).all()


def test_a_loop_with_a_wide_convolution_inside_and_before_it_is_still_a_cell():
    state = "float[16, 64, 4]"
    model = model_of(
        f"""e = Conv<pads=[1,1]>(x, wider); n = Constant<value_int=30>(); y = Loop<body = b
        (int64 k, bool c, {state} h) => (bool d, {state} o) {{ d = Identity(c)
        a = Conv<pads=[1,1]>(h, wider); s = Add(a, e); o = Tanh(s) }}>(n, , x)""",
        f"{state} x",
    )
    graph, x = lf.from_onnx(model, state={}), generator().normal(size=(16, 64, 4)).astype("f")
    jobs = str(graph.plan(x))
    assert (jobs.count("recur"), jobs.count("guard")) == (1, 1)
    assert_close(graph(x)[0], run(model, {"x": x})[0], 1e-4)


@pytest.mark.parametrize(("precision", "error"), [("int16", 1e-3), ("int8", 3e-2)])
def test_a_convolution_that_could_take_tiles_is_quantized_all_the_same(precision, error):
    graph, x = lf.from_onnx(model_of(BODY), state={}), clip()
    small = lf.quantize(graph, precision)
    assert small.parameters()["wider"].dtype.kind == "i"
    assert "product 6 groups" not in str(small.plan(x))
    assert_close(small(x)[0], graph(x)[0], error)
