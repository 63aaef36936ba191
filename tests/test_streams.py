"""Streams: a model fed a step or a chunk at a time gives what it gives on the whole sequence."""

import copy
import gc
import json
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest
from reference import map_state
from support import TEAMS, TOLERANCE, assert_close, assert_same, engine, generator, problem

import lstmfast as lf
from lstmfast import _runtime


def cell(name, *sizes, **own):
    return lambda m, **options: getattr(m, name)(*sizes or (5, 19), **own, **options)


def language_model(m, backend="auto", **dtype):
    options = {"backend": backend, **dtype}
    return m.Sequential(
        m.Embedding(11, 6, **dtype), m.LSTM(6, 17, 2, **options), m.Dense(17, 11, **options)
    )


def mixed(m, **options):
    return m.Sequential(
        m.Dense(5, 9, **options),
        m.Activation("relu"),
        m.Sequential(m.GRU(9, 33, **options), m.RNN(33, 7, 2, **options)),
        m.Dense(7, 3, bias=False, **options),
        m.Activation("sigmoid"),
    )


MODELS = {
    "lstm": cell("LSTM"),
    "one unit": cell("LSTM", 1, 1),
    "wide": cell("LSTM", 70, 130),
    "stacked": cell("LSTM", 5, 19, 3),
    "no bias": cell("LSTM", bias=False),
    "no forget gate": cell("LSTM", forget_gate=False),
    "coupled": cell("LSTM", forget_gate="coupled"),
    "diagonal peepholes": cell("LSTM", peephole="diagonal"),
    "full peepholes": cell("LSTM", peephole="full"),
    "output peephole": cell("LSTM", peephole="full", peephole_gates="o"),
    "layer norm": cell("LSTM", layer_norm=True),
    "recurrent norm": cell("LSTM", layer_norm="recurrent"),
    "projection": cell("LSTM", 5, 19, 2, proj_size=7),
    "clips": cell("LSTM", gate_clip=0.7, cell_clip=0.3),
    "activations": cell("LSTM", gate_activation="hard_sigmoid", output_activation="softsign"),
    "everything": cell("LSTM", 5, 19, 2, proj_size=7, peephole="full", layer_norm=True),
    "gru": cell("GRU", 5, 19, 2),
    "gru reset before": cell("GRU", reset_after=False),
    "rnn": cell("RNN"),
    "relu rnn": cell("RNN", nonlinearity="relu"),
    "dense": cell("Dense"),
    "language model": language_model,
    "mixed": mixed,
}
FEW = ["lstm", "everything", "language model", "mixed"]
CLOSE = TOLERANCE["float32"]


def row_of(state, row):
    return map_state(lambda part: part[:, row], state)


def steps_of(stream, x):
    return np.stack([stream.step(step) for step in x])


def model_and_sequences(name, batch=1, time=9, **options):
    case = problem(MODELS[name], batch, time, dtype="float32")
    return case.layer(**options), case.x


@pytest.mark.parametrize("name", MODELS)
def test_steps_and_chunks_match_the_reference_on_the_whole_sequence(name, backend, dtype):
    case = problem(MODELS[name], 1, 9, dtype=dtype)
    y, state = case.reference()(case.x, case.state)
    x, model = case.x[0], case.layer(backend=backend)
    for feed in (
        lambda s: [steps_of(s, x)],
        lambda s: [s.run(x)],
        lambda s: [s.run(x[:2]), s.run(x[:0]), steps_of(s, x[2:5]), s.run(x[5:6]), s.run(x[6:])],
    ):
        stream = model.stream(row_of(case.state, 0))
        found = np.concatenate(feed(stream))
        assert found.dtype == dtype
        assert_close([found, stream.state], [y[0], row_of(state, 0)], TOLERANCE[dtype])


@pytest.mark.parametrize("isa", _runtime.available_isas())
def test_every_instruction_set_streams(isa):
    with engine(isa):
        for name in FEW:
            model, x = model_and_sequences(name)
            assert_close(steps_of(model.stream(), x[0]), model(x[0])[0], CLOSE)


def test_dropout_is_off_and_the_layout_does_not_matter():
    rnn = lf.LSTM(5, 8, 2, dropout=0.5, recurrent_dropout=0.5, batch_first=False, seed=0)
    model, x = lf.Sequential(lf.Dropout(0.5), rnn, lf.Dropout(0.5)), generator().random((6, 5))
    stream = model.stream()
    found = np.concatenate([steps_of(stream, x[:3]), stream.run(x[3:])])
    assert_close([found, stream.state], model(x), CLOSE)
    assert_close(lf.step_many([model.stream() for _ in x], x), model(x[None])[0][0], CLOSE)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lf.LSTM(2, 2, bidirectional=True), "bidirectional"),
        (lf.GRU(2, 2, reverse=True), "reverse"),
        (lf.Sequential(lf.Dense(2, 2), lf.Sequential(lf.GRU(2, 2, bidirectional=True))), "bidirec"),
        (lf.Sequential(lf.LSTM(2, 2), lf.MeanPool()), "[Pp]ool"),
    ],
    ids=["bidirectional", "reverse", "nested", "pooling"],
)
def test_a_model_that_is_not_causal_refuses_with_the_reason(model, reason):
    with pytest.raises(ValueError, match=reason):
        model.stream()


def test_a_last_step_model_gives_what_it_would_if_the_sequence_ended_there():
    model = lf.Sequential(lf.GRU(5, 8, 2, return_sequences=False, seed=0), lf.Dense(8, 2, seed=0))
    x = generator().random((6, 5))
    expected = np.stack([model(x[: end + 1])[0] for end in range(len(x))])
    assert_close([steps_of(model.stream(), x), model.stream().run(x)], [expected] * 2, CLOSE)


@pytest.mark.parametrize("name", FEW)
def test_reset_copy_state_and_pickle_each_resume_independently(name):
    model, (x,) = model_and_sequences(name)
    stream = model.stream()
    start = steps_of(stream, x[:4])
    state, restored = stream.state, model.stream()
    restored.state = state
    twins = [restored, model.stream(state), stream.copy(), copy.copy(stream), copy.deepcopy(stream)]
    twins.append(pickle.loads(pickle.dumps(stream)))
    map_state(lambda part: part.fill(np.nan), state)
    rest = steps_of(stream, x[4:])
    for twin in twins:
        assert_same(steps_of(twin, x[4:]), rest)
    stream.reset()
    assert_same(stream.state, model.stream().state)
    assert_same(steps_of(stream, x[:4]), start)


def test_a_state_is_restored_in_another_process(tmp_path):
    model, (x,) = model_and_sequences("mixed")
    stream = model.stream()
    stream.run(x[:4])
    lf.save(model, tmp_path / "model")
    (tmp_path / "stream").write_bytes(pickle.dumps(stream))
    state = json.dumps(map_state(np.ndarray.tolist, stream.state))
    output = processes.run("hosts.print_resumed_outputs", str(tmp_path), state, x[4:].tolist())
    assert json.loads(output) == [stream.run(x[4:]).tolist()] * 2


@pytest.mark.parametrize("name", FEW)
def test_a_stream_follows_its_models_weights_and_keeps_its_state(name, backend):
    model, (x,) = model_and_sequences(name, backend=backend)
    streams = [model.stream() for _ in range(3)]
    for stream in streams:
        steps_of(stream, x[:4])
    state = streams[0].state
    # Through a layer of the model, where it has any.
    updated = model[0] if isinstance(model, lf.Sequential) else model
    updated.load_parameters({key: -weight for key, weight in updated.parameters().items()})
    many = np.concatenate([lf.step_many(streams[2:], step[None]) for step in x[4:]])
    found = [steps_of(streams[0], x[4:]), streams[1].run(x[4:]), many]
    assert_close(found, [model(x[4:], state)[0]] * 3, CLOSE)


def test_a_stream_keeps_its_model_alive():
    model, (x,) = model_and_sequences("mixed")
    stream, expected = model.stream(), model(x)[0]
    del model
    gc.collect()
    assert_close(steps_of(stream, x), expected, CLOSE)


def test_a_step_takes_input_as_people_have_it():
    model, clean = lf.GRU(4, 6, seed=0), np.array([1, 0, 3, 2], np.float32)
    forms = [clean.astype(dtype) for dtype in ("f8", "f2", "i8", "i4", "u1", ">f4")]
    forms += [clean.tolist(), tuple(clean), clean.repeat(2)[::2], clean[::-1].copy()[::-1]]
    forms += [np.frombuffer(b"\0" + clean.tobytes(), np.float32, offset=1), np.ma.array(clean)]
    expected = model.stream().step(clean)
    for form in forms:
        assert_same(model.stream().step(form), expected, repr(form))
    assert clean.tolist() == [1, 0, 3, 2]
    model = language_model(lf)
    for token in (np.int64(3), np.uint8(3), np.array(3), 3.0):
        assert_same(model.stream().step(token), model.stream().step(3), repr(token))


def read_only(array):
    array.setflags(write=False)
    return array


FIVE = np.ones(5, np.float32)
MISTAKES = {
    "short step": lambda s: s.step(FIVE[:4]),
    "long step": lambda s: s.step(np.ones(6, np.float32)),
    "chunk as a step": lambda s: s.step(np.ones((5, 5), np.float32)),
    "scalar step": lambda s: s.step(1.0),
    "no step": lambda s: s.step(None),
    "text": lambda s: s.step(["a"] * 5),
    "complex": lambda s: s.step(FIVE.astype(np.complex64)),
    "masked": lambda s: s.step(np.ma.array(FIVE, mask=[0, 1, 0, 0, 0])),
    "step as a chunk": lambda s: s.run(FIVE),
    "batch as a chunk": lambda s: s.run(np.ones((2, 3, 5))),
    "narrow chunk": lambda s: s.run(np.ones((3, 4))),
    "ragged chunk": lambda s: s.run([FIVE, FIVE[:4]]),
    "short out": lambda s: s.step(FIVE, out=np.empty(2, np.float32)),
    "out of integers": lambda s: s.step(FIVE, out=np.empty(3, np.int32)),
    "out as a list": lambda s: s.step(FIVE, out=[0.0] * 3),
    "read-only out": lambda s: s.step(FIVE, out=read_only(np.empty(3, np.float32))),
    "short state": lambda s: setattr(s, "state", [None]),
    "half a state": lambda s: setattr(s, "state", [None, None, [None, FIVE], None, None]),
    "two models in many": lambda s: lf.step_many([s, mixed(lf).stream()], [FIVE, FIVE]),
    "None in many": lambda s: lf.step_many([s, None], [FIVE, FIVE]),
    "too many rows": lambda s: lf.step_many([s], [FIVE, FIVE]),
    "too few rows": lambda s: lf.step_many([s, s.copy()], FIVE[None]),
    "narrow rows": lambda s: lf.step_many([s], FIVE[None, :4]),
}
TOKEN_MISTAKES = {
    "token too large": lambda s: s.step(11),
    "negative token": lambda s: s.step(-1),
    "token beyond 32 bits": lambda s: s.step(2**32),
    "token beyond 64 bits": lambda s: s.step(2**64),
    "fraction of a token": lambda s: s.step(1.5),
    "two tokens": lambda s: s.step([1, 2]),
    "last token of a chunk": lambda s: s.run([1, 2, 11]),
    "last token of many": lambda s: lf.step_many([s, s.copy()], [1, 11]),
}


@pytest.mark.parametrize("mistake", MISTAKES | TOKEN_MISTAKES)
def test_a_mistake_is_explained_and_leaves_the_stream_as_it_was(mistake):
    model, (x,) = model_and_sequences("mixed" if mistake in MISTAKES else "language model")
    stream = model.stream()
    stream.run(x[:4])
    with pytest.raises((TypeError, ValueError), match="must"):
        (MISTAKES | TOKEN_MISTAKES)[mistake](stream)
    assert_close(steps_of(stream, x[4:]), model(x)[0][4:], CLOSE)


def test_outputs_are_the_callers_to_keep():
    model, (x,) = model_and_sequences("lstm")
    stream, kept = model.stream(), []
    for step in x:
        kept.append((y := stream.step(step)).copy())
        y.fill(np.nan)
    assert_close(np.stack(kept), model(x)[0], CLOSE)


def test_out_gets_the_output_and_nothing_around_it_changes():
    model, (x,) = model_and_sequences("lstm")
    stream, table = model.stream(), np.full((len(x), 19 + 40), 7, np.float32)
    for step, out in zip(x, table[:, 20:-20], strict=True):
        assert stream.step(step, out=out) is out
    assert_close(table[:, 20:-20], model(x)[0], CLOSE)
    assert (table[:, :20] == 7).all() and (table[:, -20:] == 7).all()


@pytest.mark.parametrize("layer", [lf.GRU, lf.Dense])
def test_an_output_can_be_fed_back_in_place(layer):
    model, x = layer(70, 70, seed=0), generator().random(70, np.float32)
    in_place, plain, expected = model.stream(), model.stream(), x.copy()
    for _ in range(3):
        expected = plain.step(expected)
        assert_same(in_place.step(x, out=x), expected)


@pytest.mark.parametrize("name", FEW)
def test_a_step_with_out_allocates_nothing(name):
    model, (x,) = model_and_sequences(name, backend="packed")
    step, x_t = model.stream().step, 3 if model.takes_tokens else x[0]
    # The first step makes the plan, and without a GIL the second makes this thread's copy of it.
    out, calls = step(x_t, out=step(x_t)), iter(range(100))
    tracemalloc.start()
    try:
        for _ in calls:
            step(x_t, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak == 0


@pytest.mark.parametrize(("threads", "split"), [(1, None), *TEAMS[:2]])
@pytest.mark.parametrize("name", FEW)
def test_streams_join_and_leave_step_many_freely(name, backend, threads, split):
    model, x = model_and_sequences(name, 150, 8, backend=backend)
    expected, rng = model(x)[0], generator(name)
    streams, done = [model.stream() for _ in x], np.zeros(len(x), int)
    # That model's layers have one vector of units.
    with engine(threads=threads, split=split, divisible=(name, split) != ("everything", "units")):
        for count in (150, 1, 7, 0, 101, 2, 33):
            ready = rng.permutation(len(x))[:count]
            y = lf.step_many([streams[index] for index in ready], x[ready, done[ready]])
            assert len(y) == count
            assert_close(y.ravel(), expected[ready, done[ready]].ravel(), CLOSE)
            done[ready] += 1
        last = np.stack([s.step(row[t]) for s, row, t in zip(streams, x, done, strict=True)])
    assert_close(last, expected[np.arange(len(x)), done], CLOSE)


def test_step_many_refuses_a_stream_that_is_given_twice_and_moves_none():
    model, (x,) = model_and_sequences("lstm")
    streams = [model.stream(), model.stream()]
    with pytest.raises((RuntimeError, ValueError), match="twice"):
        lf.step_many([*streams, streams[0]], x[:3])
    assert_close(lf.step_many(streams, x[:2]), model(x[:2, None])[0][:, 0], CLOSE)


def test_nan_stays_in_its_own_stream_until_a_reset():
    model, x = model_and_sequences("everything", 3)
    streams, spoiled = [model.stream() for _ in x], x[:, 0].copy()
    spoiled[1, 0] = np.nan
    lf.step_many(streams, spoiled)
    y = lf.step_many(streams, x[:, 1])
    assert np.isnan(y[1]).all()
    assert_close(y[::2], model(x)[0][::2, 1], CLOSE)
    streams[1].reset()
    assert_close(steps_of(streams[1], x[1]), model(x[1])[0], CLOSE)


def test_threads_with_their_own_streams_share_a_model_that_is_being_reloaded(backend):
    model = lf.Sequential(lf.LSTM(8, 256, backend=backend, seed=0), lf.Dense(256, 3, seed=0))
    x, weights = generator().standard_normal((16, 20, 8)), model.parameters()

    def work(index):
        stream, outputs = model.stream(), []
        for time, step in enumerate(x[index]):
            if time == index:
                model.load_parameters(weights)
            outputs.append(stream.step(step) if index % 2 else lf.step_many([stream], [step])[0])
        return outputs

    with ThreadPoolExecutor(len(x)) as pool:
        assert_close(np.array(list(pool.map(work, range(len(x))))), model(x)[0], CLOSE)


def test_threads_on_one_stream_take_turns_or_get_an_error(backend):
    """The cell adds up its input in every unit, so its state counts the steps that were taken."""
    units = 300
    weights = {"weight_ih_l0": np.ones((units, 1)), "weight_hh_l0": np.eye(units)}
    model = lf.RNN(1, units, nonlinearity="linear", bias=False, backend=backend, parameters=weights)
    stream, ones, gate = model.stream(), np.ones((30, 1), np.float32), threading.Barrier(4)
    feeds = [
        lambda: stream.step(ones[0])[None],
        lambda: stream.run(ones),
        lambda: lf.step_many([model.stream(), stream], ones[:2])[1:],
        lambda: np.testing.assert_equal(np.ptp(stream.copy().state), 0) or np.empty((0, units)),
    ]

    def work(feed):
        outputs = [np.empty((0, units))]
        gate.wait()
        for _ in range(100):
            try:
                outputs.append(feed())
            except RuntimeError as error:
                assert "thread" in str(error)
        return np.concatenate(outputs)

    with ThreadPoolExecutor(len(feeds)) as pool:
        counts = np.sort(np.concatenate(list(pool.map(work, feeds))), axis=0)
    assert (counts == np.arange(1, len(counts) + 1)[:, None]).all()
    assert (stream.step(ones[0]) == len(counts) + 1).all()


def test_a_stream_takes_the_state_of_a_batch_of_one():
    model, x = model_and_sequences("everything", 1)
    stream = model.stream(model(x[:, :3])[1])
    assert_close(stream.run(x[0, 3:]), model(x)[0][0, 3:], CLOSE)


def test_a_model_of_any_width_is_refused_a_stream_though_it_has_weights():
    with pytest.raises(ValueError, match="fix its width"):
        lf.Sequential(lf.Softmax(), lf.CRF(3)).stream()
