"""The layers on frames give the reference's results however they run, and refuse bad input."""

import itertools
import math
import pickle

import numpy as np
import pytest
import reference_frames
from reference import map_state
from support import (
    BACKENDS,
    SERIAL,
    TOLERANCE,
    Problem,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    generator,
    outputs_of,
    taking,
)
from test_memory import peak_bytes

import lstmfast as lf
from lstmfast import _runtime


def conv_lstm(*sizes, **own):
    return lambda lib, **options: lib.ConvLSTM(*sizes, **own, **options)


def predictor(lib, **options):
    return lib.Sequential(
        lib.ConvLSTM((4, 6, 1), 8, 2, peephole="diagonal", **options),
        lib.Conv2D((4, 6, 8), 1, **options),
        lib.Activation("sigmoid"),
    )


def classifier(lib, **options):
    return lib.Sequential(
        lib.Conv2D((4, 6, 2), 3, kernel_size=(1, 3), bias=False, **options),
        lib.SpatialPool((4, 6, 3), "max", size=(2, 3)),
        lib.ConvLSTM((2, 2, 3), 5, **options),
        lib.Flatten((2, 2, 5)),
        lib.LSTM(20, 4, **options),
        lib.LastPool(),
    )


def pooled_frames(lib, **options):
    return lib.Sequential(
        lib.ConvLSTM((3, 4, 2), 4, return_sequences=False, **options),
        lib.SpatialPool((3, 4, 4)),
        lib.Dense(4, 3, **options),
    )


MODELS = {
    "one channel": conv_lstm((5, 4, 1), 16),
    "more pixels than one block of patches": conv_lstm((9, 13, 2), 3, kernel_size=(3, 5)),
    "several vectors": conv_lstm((3, 2, 19), 37, peephole="diagonal"),
    "kernel beyond the frame": conv_lstm((2, 3, 3), 4, 2, kernel_size=7, bias=False),
    "one pixel": conv_lstm((1, 1, 3), 20),
    "one tap": conv_lstm((3, 5, 2), 18, kernel_size=1, peephole="diagonal"),
    "reverse": conv_lstm((4, 1, 2), 8, reverse=True, gate_activation="hard_sigmoid", gate_clip=1.0),
    "convolution": lambda lib, **options: lib.Conv2D((11, 10, 17), 21, kernel_size=5, **options),
    "narrowing": lambda lib, **options: lib.Conv2D((11, 10, 21), 18, kernel_size=(3, 5), **options),
    "predictor": predictor,
    "classifier": classifier,
    "pooled frames": pooled_frames,
}
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def problem(make, batch=3, time=4, dtype="float64", ragged=False):
    rng, layer = generator(batch, time), make(lf, dtype=dtype)

    def like(array):
        return rng.standard_normal(array.shape).astype(dtype)

    weights = {k: like(w) / math.sqrt(3 + w[0].size) for k, w in layer.parameters().items()}
    x = like(np.empty((batch, time, *layer.input_shape)))
    y, state = layer(x)
    case = Problem(make, dtype, weights, x, map_state(like, state), like(y), map_state(like, state))
    if ragged:
        case.lengths = np.array([time - 1, 0, time, *rng.integers(1, time, batch - 3)])
        case.resets = rng.random((batch, time)) < 0.25
        case.x[case.padding()] = np.nan
        if not layer.pools:
            case.dy[case.padding()] = np.nan
    return case


def expected(case, **options):
    """The reference's results, which it finds on flattened frames."""

    def flat(array):
        return array.reshape(*array.shape[:2], -1)

    model = case.make(reference_frames)
    model.load_parameters(case.weights)
    y, state, backward = model.forward(
        flat(case.x), map_state(flat, case.state), case.lengths, resets=case.resets, **options
    )
    dx, dstate, grads = backward(case.dy.reshape(y.shape), map_state(flat, case.dstate))
    state, dstate = (
        map_state(lambda a, like: a.reshape(like.shape), s, case.state) for s in (state, dstate)
    )
    found = {"y": y.reshape(case.dy.shape), "dx": dx.reshape(case.x.shape), "grads": grads}
    return found | {"state": state, "dstate": dstate}


@each_model
@pytest.mark.parametrize("ragged", [False, True])
def test_every_kernel_and_split_matches_the_reference(make, dtype, ragged):
    case = problem(make, 4, dtype=dtype, ragged=ragged)
    wanted = expected(case)
    teams = [SERIAL, (2, "rows"), (3, "units")]
    for backend, isa, team in itertools.product(BACKENDS, _runtime.available_isas(), teams):
        divisible = team[1] == "rows" or make is MODELS["several vectors"]
        with engine(isa, *team, divisible=divisible):
            layer = case.layer(backend=backend)
            trained, inferred = case.train(layer), case.infer(layer)
        assert_close(trained, wanted, TOLERANCE[dtype], f"training {backend} {isa} {team}")
        assert_close(inferred, outputs_of(wanted), TOLERANCE[dtype], f"{backend} {isa} {team}")


BANDED = {
    "two levels": conv_lstm((11, 13, 3), 19, 2),
    "several blocks": lambda lib, **options: lib.Conv2D((17, 50, 21), 45, **options),
    "five lines": conv_lstm((8, 13, 17), 18, kernel_size=(5, 3), bias=False),
    "five columns": lambda lib, **options: lib.Conv2D(
        (12, 15, 16), 33, kernel_size=(3, 5), **options
    ),
}


@pytest.mark.parametrize("make", BANDED.values(), ids=BANDED)
def test_bands_of_minimal_filtering_match_the_reference(make, dtype):
    ragged = problem(make, 3, 3, dtype, ragged=True)
    # A first state of zeros is skipped.
    for case in (ragged, ragged.but(state=map_state(np.zeros_like, ragged.state))):
        wanted = expected(case)
        for isa in _runtime.available_isas():
            results = []
            for team in [SERIAL, (2, "rows"), (3, "units")]:
                with engine(isa, *team, divisible=False), taking("minimal filtering"):
                    layer = case.layer(backend="packed")
                    assert_close(case.train(layer), wanted, TOLERANCE[dtype], f"{isa} {team}")
                    results.append(case.infer(layer))
            assert_close(results[0], outputs_of(wanted), TOLERANCE[dtype], isa)
            assert_same(results, results[:1] * 3)


@each_model
def test_gradients_match_finite_differences(make):
    case = problem(make)
    assert_gradients_match_differences(case, case.layer())


def test_gradients_match_finite_differences_under_dropout():
    case = problem(conv_lstm((3, 4, 2), 5, 2, dropout=0.3, recurrent_dropout=0.3))
    layer = case.layer()
    assert not np.allclose(case.train(layer, rng=1)["y"], case.infer(layer)["y"])
    assert_gradients_match_differences(case, layer, rng=1)


@pytest.mark.parametrize("options", [{}, {"checkpoint": 5}, {"truncate": 7}], ids=str)
@pytest.mark.parametrize("make", [predictor, pooled_frames])
def test_many_chunks_and_groups_match_the_reference(make, options):
    case = problem(make, 10, 19, ragged=True)
    wanted = expected(case, truncate=options.get("truncate"))
    assert_close(case.train(case.layer(), **options), wanted)


@pytest.mark.parametrize("peephole", [None, "diagonal"])
def test_with_a_kernel_of_one_each_pixel_is_an_lstm(peephole, dtype):
    case = problem(conv_lstm((1, 1, 5), 7, 2, kernel_size=1, peephole=peephole), dtype=dtype)
    weights = {name: weight.squeeze() for name, weight in case.weights.items()}
    lstm = lf.LSTM(5, 7, 2, peephole=peephole, dtype=dtype, parameters=weights)
    vectors = {k: map_state(np.squeeze, getattr(case, k)) for k in ("x", "state", "dy", "dstate")}
    found, wanted = case.train(case.layer()), case.but(**vectors).train(lstm)
    assert_same({k: g.squeeze() for k, g in found.pop("grads").items()}, wanted.pop("grads"))
    assert_same({k: map_state(np.squeeze, value) for k, value in found.items()}, wanted)


def test_a_listed_sequence_gives_what_it_gives_alone_whatever_the_others_hold():
    model, rng = predictor(lf, backend="packed"), generator("list")
    clips = [rng.random((time, 4, 6, 1)) for time in (3, 40, 1, 7)]
    clips[2][0, 3, 5] = np.nan
    y, ((h, _), _, _) = model(clips)
    for index in (0, 1, 3):
        alone, state = model(clips[index])
        assert_same([y[index, : len(alone)], h[:, index]], [alone, state[0][0]])
        assert not y[index, len(alone) :].any()


@pytest.mark.parametrize("make", [predictor, classifier])
def test_chunks_and_streams_give_what_the_whole_gives(make, backend):
    model = make(lf, backend=backend, dtype="float64")
    x = generator("stream").random((2, 6, *model.input_shape))
    y, state = model(x)
    assert_close(model(x[:, 4:], model(x[:, :4])[1]), (y if model.pools else y[:, 4:], state))

    stream, other = model.stream(), model.stream(model(x[1, :5])[1])
    steps = [*stream.run(x[0, :3]), stream.step(x[0, 3])]
    twin = pickle.loads(pickle.dumps(stream.copy()))
    steps.append(out := np.empty_like(steps[0]))
    assert stream.step(x[0, 4], out=out) is out
    assert_same(twin.step(x[0, 4]), out)
    assert_close(steps, [model(x[0, :n])[0] for n in range(1, 6)] if model.pools else [*y[0, :5]])
    assert_close(lf.step_many([stream, other], x[:, 5]), y if model.pools else y[:, 5])
    assert_close(stream.state, model(x[0])[1])


def test_seq2seq_reads_frames_as_it_reads_their_features():
    options = {"dtype": "float64", "seed": 0}
    front = lf.Sequential(lf.ConvLSTM((3, 4, 2), 5, **options), lf.SpatialPool((3, 4, 5)))
    on_frames, on_features = (
        lf.Seq2Seq(
            lf.Sequential(*first, lf.Dense(5, 6, **options)), lf.GRU(2, 6, **options), 4, seed=0
        )
        for first in (front, [])
    )
    x, lengths, targets = generator("caption").random((2, 5, 3, 4, 2)), [5, 3], [[1, 2], [3]]
    features, _, front_backward = front.forward(x, lengths=lengths)
    y, _, backward = on_frames.forward(x, lengths=lengths, targets=targets)
    wanted, _, rest_backward = on_features.forward(features, lengths=lengths, targets=targets)
    assert_close([y, backward(y)[0]], [wanted, front_backward(rest_backward(y)[0])[0]])
    assert_close(
        on_frames.decode(x[0], max_length=3), on_features.decode(features[0], max_length=3)
    )


def test_the_trace_has_frames_of_every_gate():
    case = problem(conv_lstm((3, 4, 2), 5, 2))
    trace, model = case.layer().trace(case.x), case.make(reference_frames)
    model.load_parameters(case.weights)
    wanted = model.trace(case.x.reshape(3, 4, -1))
    assert_close(trace, {name: a.reshape(2, 3, 4, 3, 4, 5) for name, a in wanted.items()})


def test_gradient_sizes_follow_the_time_axis_of_frames():
    model, x = lf.ConvLSTM((1, 1, 2), 3, kernel_size=1), generator("sizes").random((4, 6, 1, 1, 2))
    lstm = lf.LSTM(2, 3, parameters={k: w.squeeze() for k, w in model.parameters().items()})
    assert_same(lf.plots.gradient_sizes(model, x), lf.plots.gradient_sizes(lstm, x.squeeze()))


def test_any_layout_of_x_and_dy_gives_the_same():
    case = problem(predictor, ragged=True)
    wanted = case.train(case.layer())
    x, dy = (np.repeat(array, 3, axis=4)[..., :1] for array in (case.x, case.dy))
    assert_same(case.but(x=x, dy=dy).train(case.layer()), wanted)

    def time_major(lib, **options):
        lstm = lib.ConvLSTM((4, 6, 1), 8, 2, peephole="diagonal", batch_first=False, **options)
        return lib.Sequential(lstm, *predictor(lib, **options).layers[1:])

    case = case.but(make=time_major, x=x.swapaxes(0, 1), dy=dy.swapaxes(0, 1), resets=case.resets.T)
    found = case.train(case.layer())
    assert_close(found | {key: found[key].swapaxes(0, 1) for key in ("y", "dx")}, wanted)


@each_model
@pytest.mark.parametrize("leading", [(0, 3), (2, 0)])
def test_an_empty_batch_has_zero_gradients(make, leading):
    model = make(lf)
    y, _, backward = model.forward(np.ones((*leading, *model.input_shape)))
    dx, _, grads = backward(np.zeros_like(y))
    assert dx.shape == (*leading, *model.input_shape) and not any(g.any() for g in grads.values())


@each_model
def test_a_saved_model_comes_back(make, tmp_path):
    case = problem(make)
    lf.save(model := case.layer(), tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    assert_same(case.infer(loaded), case.infer(model))


@pytest.mark.parametrize("init", ["uniform", "orthogonal"])
def test_fit_learns_to_give_the_frame_before_moved_by_a_pixel(init):
    x = generator("fit").standard_normal((64, 4, 5, 5, 1))
    y = np.zeros_like(x)
    y[:, 1:, :, 1:] = x[:, :-1, :, :-1]
    model = lf.Sequential(
        lf.ConvLSTM((5, 5, 1), 8, init=init, seed=0), lf.Conv2D((5, 5, 8), 1, seed=0)
    )
    lengths = np.arange(64) % 2 + 3
    lf.fit(
        model, x[:48], y[:48], lengths=lengths[:48], epochs=60, batch_size=8, seed=0,
        optimizer=lf.Adam(model, lr=0.02), progress=False,
    )  # fmt: skip
    assert lf.evaluate(model, x[48:], y[48:]) < 0.1 * y.var()


def test_memory_grows_with_neither_the_kernel_nor_in_inference_the_length(backend):
    def floats_per_unit_and_step(call, kernel_size):
        layer = lf.ConvLSTM(
            (16, 16, 16), 16, 2, kernel_size=kernel_size, return_sequences=False, backend=backend
        )
        short, long = (np.ones((1, time, 16, 16, 16), np.float32) for time in (130, 194))
        call(layer, short[:, :1])
        growth = peak_bytes(lambda: call(layer, long)) - peak_bytes(lambda: call(layer, short))
        return growth / (long.nbytes - short.nbytes) / 2

    def train(layer, x):
        y, _, backward = layer.forward(x)
        backward(y, input_grad=False)

    assert floats_per_unit_and_step(lf.ConvLSTM.__call__, 3) < 0.1
    # The input, four gates, c and h, and what passes between the levels. Patches would be 18 more.
    assert 7 <= floats_per_unit_and_step(train, 3) < 9


FRAME, LAYER = (4, 6, 1), lf.ConvLSTM((4, 6, 1), 2)
CLIPS = np.zeros((2, 3, *FRAME))
MISTAKES = {
    r"input_shape must be \(height, width, channels\), got 3": lambda: lf.ConvLSTM(3, 8),
    "input_shape's width must be at least 1, got 0": lambda: lf.Flatten((4, 0, 1)),
    "kernel_size must be odd": lambda: lf.ConvLSTM(FRAME, 8, kernel_size=(3, 2)),
    "kernel_size's height must be an integer": lambda: lf.Conv2D(FRAME, 8, kernel_size=3.0),
    "the output must have a product of at most": lambda: lf.ConvLSTM((9999, 9999, 1), 8),
    "bidirectional must be False": lambda: lf.ConvLSTM(FRAME, 8, bidirectional=True),
    "peephole must be one of None, 'diagonal'": lambda: lf.ConvLSTM(FRAME, 8, peephole=True),
    "size must divide the frame's 4 × 6": lambda: lf.SpatialPool(FRAME, size=4),
    r"\(batch, time, 4, 6, 1\) or \(time, 4, 6, 1\), got": lambda: LAYER(CLIPS.swapaxes(2, 3)),
    r"got \(2, 3, 24\)": lambda: LAYER(CLIPS.reshape(2, 3, 24)),
    r"got \(4, 6, 1\)": lambda: LAYER(CLIPS[0, 0]),
    r"state h must have shape \(1, 2, 4, 6, 2\)": lambda: LAYER(CLIPS, (CLIPS, None)),
    r"dy must have shape \(2, 3, 4, 6, 2\)": lambda: LAYER.forward(CLIPS)[2](CLIPS),
    r"x must have shape \(samples, time, 4, 6, 1\)": lambda: lf.fit(LAYER, CLIPS[0], CLIPS[0]),
    r"x must have shape \(4, 6, 1\), got \(24,\)": lambda: LAYER.stream().step(np.zeros(24)),
    r"out must be writable float32 of shape \(4, 6, 2\)": lambda: LAYER.stream().step(
        CLIPS[0, 0], out=np.zeros(48, np.float32)
    ),
    "takes 48 features, but gets frames.*Flatten": lambda: lf.Sequential(LAYER, lf.Dense(48, 1)),
    r"takes frames of shape \(6, 4, 2\)": lambda: lf.Sequential(LAYER, lf.Conv2D((6, 4, 2), 1)),
    "encoder must give features, not frames": lambda: lf.Seq2Seq(LAYER, lf.GRU(2, 3), 4),
    "decoder must be an LSTM": lambda: lf.Seq2Seq(lf.GRU(2, 3), LAYER, 4),
    "but gets 24 features": lambda: lf.Sequential(lf.Dense(1, 24), LAYER),
    r"layer 1 \(Softmax\) gets frames": lambda: lf.Sequential(LAYER, lf.Softmax()),
    r"layer 0 \(Softmax\) gets frames": lambda: lf.Sequential(lf.Softmax(), LAYER),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("lit", [0, 68, 95, 96, 123, 207, 415])
def test_skipping_blank_patches_loses_nothing_around_one_lit_pixel(lit):
    """A floor too small to count keeps every patch from being skipped."""
    layer = lf.ConvLSTM((16, 13, 2), 3, kernel_size=(5, 3), dtype="float64", seed=0)
    results = []
    for floor in (0, 1e-100):
        x, h = np.full((2, 1, 16, 13, 2), floor, float), np.full((1, 2, 16, 13, 3), floor, float)
        x.reshape(-1, 2)[lit, -1] = h.reshape(-1, 3)[lit, -1] = 1
        y, _, backward = layer.forward(x, (h, None))
        results.append([y, *backward(np.cos(y))[2].values()])
    assert_close(*results)
