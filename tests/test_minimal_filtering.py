"""Wide convolutions take Winograd's tiles, and still give each window only what it holds."""

import itertools

import numpy as np
import pytest
from cases import label, model, part
from support import (
    BACKENDS,
    SERIAL,
    TOLERANCE,
    assert_close,
    assert_same,
    engine,
    generator,
    problem,
    taking,
)

import lstmfast as lf
from lstmfast import _runtime
from lstmfast._jobs import vector_lanes
from lstmfast.graph.filters import tilings_for

TILED = [
    model(part("Conv1D", 33, 43, 3, padding="same")),
    model(part("Conv1D", 24, 37, 4, bias=False)),
    model(part("Conv1D", 19, 40, 5, dilation=4, padding=(11, 2))),
    model(part("Conv1D", 51, 75, 7, groups=3, padding=3)),
    model(part("Conv1D", 29, 31, 7, stride=2, padding="same")),
    model(part("Conv1D", 40, 48, 4, stride=2, dilation=3, padding=1)),
    model(part("Conv1D", 21, 34, 23, stride=6, dilation=2, padding=30)),
]


@pytest.mark.parametrize("make", TILED, ids=label)
def test_tiles_match_the_reference(make, dtype):
    # The first is a few pieces long, and the others are too short for tiles, or empty.
    steps = 131 * make(lf)._taps.stride
    case = problem(make, 4, steps, dtype=dtype).but(lengths=np.array([steps, 17, 0, steps - 30]))
    wanted, case = case.expected(), case.poisoned()
    settings = itertools.product(BACKENDS, _runtime.available_isas(), [SERIAL, (3, "rows")])
    for backend, isa, team in settings:
        with engine(isa, *team), taking("minimal filtering"):
            found = case.train(case.layer(backend=backend))
        assert_close(found, wanted, TOLERANCE[dtype], f"{backend} {isa} {team}")


@pytest.mark.parametrize("make", TILED, ids=label)
def test_a_sequence_has_the_same_bits_in_any_batch_and_on_any_threads(make):
    layer, lengths = make(lf, backend="packed"), [700, 20, 333, 95]
    x = generator("bits").standard_normal((4, 700, layer.input_size))
    with engine(threads=3, split="rows"), taking("minimal filtering"):
        together = layer(x, lengths=lengths)[0]
    for row, length in enumerate(lengths):
        alone = layer(x[row, :length])[0]
        assert_same(alone, together[row, : len(alone)])


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_an_extreme_input_reaches_only_the_windows_that_hold_it(value):
    layer = lf.Conv1D(32, 48, 3, padding=1, seed=0)
    x = generator("extreme").standard_normal((300, 32))
    clean = layer(x)[0]
    for step in (0, 95, 96, 101, 299):
        spoiled = x.copy()
        spoiled[step, 7] = value
        with taking("minimal filtering"):
            y = layer(spoiled)[0]
        is_reached = abs(np.arange(300) - step) <= 1
        assert not (abs(y[is_reached]) < 1e30).any()
        assert_close(y[~is_reached], clean[~is_reached], TOLERANCE["float32"])


OUTLIERS = pytest.mark.parametrize("value", [-99999, 1e10, 1e20])


def assert_outlier_stays_apart(layer, x, place, reached, value):
    """It changes no other output, and no gradient of a loss that leaves out those it reaches."""
    dy = generator("dy").standard_normal(layer(x)[0].shape)
    dy[reached] = 0

    def results():
        y, _, backward = layer.forward(x)
        inferred = layer(x)[0]
        y[reached] = inferred[reached] = 0
        return y, inferred, backward(dy)

    with taking("minimal filtering"):
        clean = results()
    x[place] = value
    assert_close(results(), clean, TOLERANCE["float32"])


@OUTLIERS
@pytest.mark.parametrize("step", [0, 95, 96, 101, 299])
def test_an_outlier_does_not_round_away_the_steps_beside_it(step, value):
    layer = lf.Conv1D(32, 48, 3, padding=1, seed=0)
    x = generator("outlier").standard_normal((2, 300, 32))
    assert_outlier_stays_apart(layer, x, (1, step), np.s_[1, max(step - 1, 0) : step + 2], value)


@OUTLIERS
def test_an_outlier_does_not_round_away_the_pixels_beside_it(value):
    layer = lf.Conv2D((18, 12, 24), 48, backend="packed", seed=0)
    x = generator("outlier").standard_normal((2, 18, 12, 24))
    assert_outlier_stays_apart(layer, x, (1, 8, 5), np.s_[1, 7:10, 4:7], value)


@pytest.mark.parametrize("scale", [1e-2, 1, 25])
@pytest.mark.parametrize(
    ("convolution", "shape", "silence"),
    [
        (part("Conv1D", 32, 48, 3, padding=1, bias=False), (300, 32), np.s_[101:104]),
        (part("Conv1D", 32, 48, 4, padding="same"), (301, 32), np.s_[250:]),
        (part("Conv1D", 32, 48, 3, dilation=4, bias=False), (300, 32), np.s_[:14]),
        (part("Conv1D", 32, 48, 3, dilation=2, bias=False), (300, 32), np.s_[40:45:2]),
        (part("Conv1D", 32, 48, 3, padding=2, bias=False), (300, 32), np.s_[0]),
        (part("Conv1D", 32, 48, 5, padding=(1, 4), bias=False), (300, 32), np.s_[-1]),
        (part("Conv1D", 3, 48, 31, bias=False), (900, 3), np.s_[401:433]),
        (part("Conv2D", (18, 12, 24), 48, bias=False), (18, 12, 24), np.s_[7:10, 3:6]),
        (part("Conv2D", (18, 12, 24), 48), (18, 12, 24), np.s_[9:]),
        (part("Conv2D", (16, 13, 24), 48, kernel_size=(3, 5)), (16, 13, 24), np.s_[:2, -3:]),
    ],
)
def test_a_norm_finds_no_rounding_to_magnify_in_silence(convolution, shape, silence, scale):
    kind, sizes, options = convolution
    layer = getattr(lf, kind)(*sizes, **options, backend="packed", seed=0)
    exact = getattr(lf, kind)(*sizes, **options, dtype="float64", parameters=layer.parameters())
    x = scale * generator("silence").standard_normal((2, *shape), "f")
    with taking("minimal filtering"):
        layer(x)
    x[1][silence] = 0
    (y, _, backward), (wanted, _, exact_backward) = layer.forward(x), exact.forward(x)
    gain = (wanted.var(-1, keepdims=True) + 1e-5) ** -0.5
    dy = gain * generator("dy").standard_normal(y.shape)
    assert_close(
        (gain * y, backward(dy)), (gain * wanted, exact_backward(dy)), TOLERANCE["float32"]
    )


def test_silence_stays_exactly_zero_in_a_convolutional_cell():
    layer = lf.ConvLSTM((18, 12, 24), 24, bias=False, backend="packed", seed=0)
    x = generator("cell").standard_normal((1, 3, 18, 12, 24))
    with taking("minimal filtering"):
        layer(x)
    x[:, :, 4:] = 0
    y = layer(x)[0]
    for step in range(3):
        assert y[0, step, 4 + step].any()
        assert not y[0, step, 5 + step :].any()


def test_a_window_of_padding_alone_gives_exactly_its_bias():
    layer = lf.Conv1D(32, 48, 3, padding=3, seed=0)
    y = layer(generator("padding").standard_normal((300, 32)))[0]
    assert (y[[0, -1]] == layer.parameters()["bias"]).all()


def test_an_outlier_in_a_sequence_too_short_for_tiles_spoils_no_gradient():
    layer, lengths = lf.Conv1D(32, 48, 3, padding=1, seed=0), [300, 9]
    x, dy = generator("short").standard_normal((2, 300, 32)), np.ones((2, 300, 48))
    dy[1, 3:6] = 0
    clean = layer.forward(x, lengths=lengths)[2](dy)
    x[1, 4] = 1e20
    assert_close(layer.forward(x, lengths=lengths)[2](dy), clean, TOLERANCE["float32"])


def test_inputs_that_are_all_large_still_take_tiles():
    x = 1e6 * generator("large").standard_normal((300, 32))
    backward = lf.Conv1D(32, 48, 3, padding=1).forward(x)[2]
    with taking("minimal filtering"):
        backward(np.ones((300, 48)))


def test_no_bit_of_a_causal_convolution_depends_on_later_steps():
    x = generator("causal").standard_normal((200, 48))
    other = np.concatenate([x[:100], 1e6 * x[100:]])
    for options in ({"padding": "causal"}, {"padding": (4, 0)}, {"padding": "causal", "stride": 2}):
        layer = lf.Conv1D(48, 48, 5, seed=0, **options)
        steps = int(layer.output_lengths(100))
        assert_same(layer(other)[0][:steps], layer(x)[0][:steps])


def test_an_extreme_pixel_reaches_only_its_neighbours():
    layer = lf.Conv2D((18, 12, 24), 48, backend="packed", seed=0)
    x = generator("pixel").standard_normal((2, 18, 12, 24))
    clean = layer(x)[0]
    x[1, 8, 5, 3] = np.nan
    with taking("minimal filtering"):
        y = layer(x)[0]
    assert np.isnan(y[1, 7:10, 4:7]).all()
    y[1, 7:10, 4:7] = clean[1, 7:10, 4:7]
    assert_close(y, clean, TOLERANCE["float32"])


NARROW = [
    model(part("Conv1D", 12, 12, 3, groups=4, padding=1)),
    model(part("Conv1D", 8, 16, 7, groups=8, padding="same")),
    model(part("Conv1D", 18, 6, 2, groups=6, stride=2)),
]


@pytest.mark.parametrize("make", NARROW, ids=label)
def test_narrow_groups_are_bundled_and_stay_apart(make, dtype, backend):
    case = problem(make, 3, 99, dtype=dtype, ragged=True)
    layer = case.layer(backend=backend)
    sizes = layer.input_size, layer.output_size, layer.groups
    lanes = vector_lanes(layer.dtype, _runtime.current_isa())
    assert tilings_for(layer._taps, *sizes, lanes)[-1].groups < layer.groups or lanes < 8
    assert_close(case.poisoned().train(layer), case.expected(), TOLERANCE[dtype])
    clean, own = layer(case.x)[0], layer.output_size // layer.groups
    case.x[..., 0] = np.nan
    y = layer(case.x)[0]
    assert np.isnan(y[..., :own]).all()
    assert_close(y[..., own:], clean[..., own:], TOLERANCE[dtype])
