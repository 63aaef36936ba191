import functools

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support import engine

import lstmfast as lf

LEVELS = np.array([0.1, 0.5, 0.8])
# Each loss, and the formula of one target's loss.
LOSSES = {
    "mse": (lf.losses.mse, lambda y, t: (y - t) ** 2),
    "mae": (lf.losses.mae, lambda y, t: abs(y - t)),
    "huber": (
        functools.partial(lf.losses.huber, delta=0.7),
        lambda y, t: np.where(abs(y - t) < 0.7, (y - t) ** 2 / 2, 0.7 * (abs(y - t) - 0.35)),
    ),
    "quantile": (
        functools.partial(lf.losses.quantile, quantiles=0.8),
        lambda y, t: np.maximum(0.8 * (t - y), 0.2 * (y - t)),
    ),
    "quantiles": (
        functools.partial(lf.losses.quantile, quantiles=LEVELS),
        lambda y, t: np.maximum(LEVELS * (t[..., None] - y), (1 - LEVELS) * (y - t[..., None])),
    ),
    "binary": (lf.losses.binary_cross_entropy, lambda y, t: np.logaddexp(0, y) - y * t),
    "classes": (
        lf.losses.cross_entropy,
        lambda y, t: -np.take_along_axis(log_softmax(y, -1), t[..., None], -1)[..., 0],
    ),
}
TOLERANCE = {"float32": 2e-6, "float64": 1e-13}


def draw(name, shape=(4, 5, 3), dtype="float64"):
    rng = np.random.default_rng(0)
    outputs = (2 * rng.standard_normal(shape)).astype(dtype)
    if name == "classes":
        return outputs, rng.integers(shape[-1], size=shape[:-1])
    return outputs, rng.random(shape[:-1] if name == "quantiles" else shape).astype(dtype)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_follows_its_formula_and_gradient_its_differences(name, dtype, each_isa):
    function, formula = LOSSES[name]
    outputs, targets = draw(name, (7, 5, 3), dtype)
    loss, gradient = function(outputs, targets)
    exact = outputs.astype(float)
    assert loss == pytest.approx(formula(exact, targets).mean(), rel=TOLERANCE[dtype])
    steps = 1e-6 * np.eye(exact.size).reshape(-1, *exact.shape)
    slopes = [(formula(exact + s, targets) - formula(exact - s, targets)).mean() for s in steps]
    assert gradient.dtype == dtype
    np.testing.assert_allclose(gradient.ravel(), np.array(slopes) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 33, 65, 600, 50_000])
def test_cross_entropy_and_softmax_at_any_width(classes, dtype, each_isa):
    logits, labels = draw("classes", (37 if classes < 1000 else 3, classes), dtype)
    logits += 500
    loss, gradient = lf.losses.cross_entropy(logits, labels)
    expected, tolerance = softmax(logits.astype(float), -1), TOLERANCE[dtype]
    np.testing.assert_allclose(lf.losses.softmax(logits), expected, rtol=tolerance)
    assert loss == pytest.approx(-np.log(expected[range(len(labels)), labels]).mean(), tolerance)
    expected[range(len(labels)), labels] -= 1
    np.testing.assert_allclose(gradient * len(labels), expected, atol=tolerance)


@pytest.mark.parametrize("classes", [3, 40])
def test_extreme_logits_stay_exact(classes, each_isa):
    logits = np.full((1, classes), -np.inf, np.float32)
    logits[0, :2] = 1e4, -1e4
    assert lf.losses.cross_entropy(logits, [1])[0] == 2e4
    loss, gradient = lf.losses.binary_cross_entropy(np.float32([1e4, -1e4]), [0, 0])
    assert loss == 5e3 and gradient.tolist() == [0.5, 0]
    assert lf.losses.binary_cross_entropy([40.0], [1])[0] == pytest.approx(np.exp(-40), abs=1e-30)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_live_output_that_is_not_finite_shows_in_the_loss(name, value, each_isa):
    for width in (3,) if name == "quantiles" else (3, 21):
        outputs, targets = draw(name, (4, 5, width))
        outputs[1, 2, 1] = value
        assert not np.isfinite(LOSSES[name][0](outputs, targets)[0])


@pytest.mark.parametrize(("name", "width"), [*((name, 3) for name in LOSSES), ("classes", 21)])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("weighted", [None, "samples", "steps"])
def test_lengths_and_weights_equal_repeating_the_live_steps(name, width, batch_first, weighted):
    function = LOSSES[name][0]
    outputs, targets = draw(name, (4, 5, width))
    lengths, rng = np.array([5, 0, 2, 4]), np.random.default_rng(1)
    given = {"samples": np.array([2, 1, 0, 3]), "steps": rng.integers(3, size=(4, 5))}.get(weighted)
    counts = (np.arange(5) < lengths[:, None]) * (1 if given is None else given.reshape(4, -1))
    picked = np.repeat(np.arange(20), counts.ravel())
    loss, gradient = function(*(a.reshape(20, *a.shape[2:])[picked] for a in (outputs, targets)))
    expected = np.zeros((20, width))
    np.add.at(expected, picked, gradient)

    def laid_out(array):
        return array if batch_first or array is None or array.ndim < 2 else array.swapaxes(0, 1)

    targets = targets.astype(float)
    outputs[counts == 0] = targets[counts == 0] = np.nan
    result = function(
        laid_out(outputs),
        laid_out(targets),
        lengths,
        sample_weight=laid_out(given),
        batch_first=batch_first,
    )
    assert result[0] == pytest.approx(loss)
    np.testing.assert_allclose(laid_out(result[1]), expected.reshape(outputs.shape), atol=1e-15)


@pytest.mark.parametrize("name", LOSSES)
def test_nothing_live_gives_zero(name):
    outputs, targets = draw(name)
    loss, gradient = LOSSES[name][0](outputs, targets, [0] * 4)
    assert loss == 0 and gradient.shape == outputs.shape and not gradient.any()
    assert LOSSES[name][0](outputs[:0], targets[:0])[0] == 0


@pytest.mark.parametrize("name", ["mse", "classes"])
def test_the_team_does_not_change_a_bit(name):
    outputs, targets = draw(name, (30, 50, 65), "float32")
    with engine():
        serial = LOSSES[name][0](outputs, targets)
    with engine(threads=3, split="rows"):
        np.testing.assert_equal(LOSSES[name][0](outputs, targets), serial)


def test_any_form_of_array_gives_the_clean_result():
    logits, labels = draw("classes")
    expected = lf.losses.cross_entropy(logits, labels)
    for form in (np.asfortranarray, np.ndarray.tolist, lambda a: a.astype(">f8")[::-1][::-1]):
        np.testing.assert_equal(lf.losses.cross_entropy(form(logits), form(labels)), expected)
    assert lf.losses.mse(3, 1)[0] == 4


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("mse", (np.ones((4, 1)), np.ones(4)), {}, r"targets .* \(4, 1\), got \(4,\)"),
        ("cross_entropy", (np.ones((2, 3)), [[0], [1]]), {}, r"targets must have shape \(2,\)"),
        ("cross_entropy", (np.ones((2, 3)), [0, 3]), {}, r"0 to 2, got 3 at index \(1,\)"),
        ("cross_entropy", (np.ones((2, 30)), [-1, 0]), {}, "0 to 29, got -1"),
        ("cross_entropy", (np.ones((2, 3)), [0, 0.5]), {}, "targets must hold whole numbers"),
        ("cross_entropy", (np.ones((2, 3)), [0, 1], [1, 1]), {}, "lengths needs"),
        ("cross_entropy", (np.ones((2, 0)), [0, 1]), {}, "logits must have shape"),
        ("binary_cross_entropy", ([0.0, 0.0], [1, -1]), {}, "from 0 to 1, got -1"),
        ("mae", (np.ones((2, 3)), np.ones((2, 3)), [1, 4]), {}, "lengths must be from 0 to 3"),
        ("mae", ([1, 2], [1, 2]), {"sample_weight": [1, -1]}, "sample_weight must be finite"),
        ("mae", ([1, 2], [1, 2]), {"sample_weight": [1]}, "sample_weight must have shape"),
        ("huber", ([1], [1]), {"delta": 0}, "delta"),
        ("quantile", ([1], [1]), {"quantiles": 90}, "quantiles must be"),
        ("quantile", (np.ones((2, 3)), [1, 1]), {"quantiles": [0.1, 0.9]}, r"\(\.\.\., 2\)"),
    ],
)
def test_bad_arguments_are_named(name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(lf.losses, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("loss", "width", "shape", "hint"),
    [
        ("mse", 1, (4,), "y[..., None]"),
        ("cross_entropy", 3, (4, 1), "y[..., 0]"),
        ("cross_entropy", 3, (4, 3), "y.argmax(-1)"),
    ],
)
def test_the_usual_wrong_shapes_of_targets_name_their_cure(loss, width, shape, hint):
    with pytest.raises(ValueError) as error:
        getattr(lf.losses, loss)(np.zeros((4, width)), np.zeros(shape))
    assert str(error.value).endswith(hint)
