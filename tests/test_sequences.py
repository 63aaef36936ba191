"""Different ways to present the same sequences give the same results."""

import itertools

import numpy as np
import pytest
from cases import CELLS, COMBINATIONS, MODELS, POOLS, cell, label, model, part
from reference import map_state
from support import TOLERANCE, arrays, assert_close, assert_same, engine, outputs_of, problem

import lstmfast as lf

STACKS = [cell(name, 3, 7, 2, bidirectional=True) for name in CELLS]
ONE_WAY = [cell(name, 3, 7, 2) for name in CELLS]
SOME = [cell("lstm-everything", 3, 7, 2, bidirectional=True), cell("gru", reverse=True)]


def rows_of(state, rows):
    return map_state(lambda array: array[:, rows], state)


def piece(case, b, start, stop, **changes):
    """Steps `start` to `stop` of sequence `b`, as a batch of its own."""
    row, steps = slice(b, b + 1), slice(start, stop)
    return case.but(
        x=case.x[row, steps],
        dy=case.dy[row, steps] if case.dy.ndim == 3 else case.dy[row],
        state=rows_of(case.state, row),
        dstate=rows_of(case.dstate, row),
        lengths=None,
        resets=None,
    ).but(**changes)


def as_list(case):
    x, resets = (
        [row[:length] for row, length in zip(padded, case.lengths, strict=True)]
        for padded in (case.x, case.resets)
    )
    return case.but(x=x, resets=resets, lengths=None)


def summed_grads(results):
    return {name: sum(result["grads"][name] for result in results) for name in results[0]["grads"]}


@pytest.mark.parametrize("make", STACKS + MODELS, ids=label)
def test_each_row_of_a_ragged_batch_equals_its_solo_run(make, backend):
    case = problem(make, 6, 5).but(lengths=[2, 0, 5, 1, 2, 4]).poisoned()
    layer = case.layer(backend=backend)
    whole = case.train(layer)
    solos = [piece(case, b, 0, length).train(layer) for b, length in enumerate(case.lengths)]
    for b, (solo, length) in enumerate(zip(solos, case.lengths, strict=True)):
        for name in ("y", "dx"):
            if whole[name] is not None and whole[name].ndim == 3:
                assert_close(whole[name][b, :length], solo[name][0])
                assert not whole[name][b, length:].any()
        if whole["y"].ndim == 2:
            assert_close(whole["y"][b], solo["y"][0])
        for name in ("state", "dstate"):
            assert_close(rows_of(whole[name], [b]), solo[name])
    assert_close(whole["grads"], summed_grads(solos))


@pytest.mark.parametrize("make", SOME + MODELS, ids=label)
def test_a_list_of_sequences_equals_the_padded_batch(make):
    case = problem(make, 4, 5, resets=True).but(lengths=[3, 0, 5, 1])
    listed, layer = as_list(case), case.layer()
    assert_close(listed.infer(layer), case.infer(layer))
    assert_close(listed.train(layer), case.train(layer))


@pytest.mark.parametrize("make", SOME, ids=label)
def test_full_lengths_equal_no_lengths(make):
    case = problem(make, 3, 5)
    assert_close(case.but(lengths=[5, 5, 5]).train(case.layer()), case.train(case.layer()))


@pytest.mark.parametrize("shape", [(3, 4), (3, 0), (0, 4), (0, 0)], ids=str)
@pytest.mark.parametrize("make", SOME + ONE_WAY[:1] + MODELS[:3], ids=label)
def test_without_steps_the_state_passes_through_and_nothing_has_a_gradient(make, shape, backend):
    case = problem(make, *shape)
    if all(shape):
        case = case.but(lengths=[0, 0, 0]).poisoned()
    with engine(threads=2, split="rows", divisible=False):
        layer = case.layer(backend=backend)
        result, inferred = case.train(layer), case.infer(layer)
    assert_same(inferred, {"y": np.zeros_like(case.dy), "state": case.state})
    assert_same(outputs_of(result), inferred)
    assert_same(result["dstate"], case.dstate)
    assert_same(result["grads"], {name: 0 * weight for name, weight in case.weights.items()})
    assert_same(result["dx"], np.zeros(case.x.shape) if case.x.ndim == 3 else None)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)], ids=str)
def test_pooling_nothing_gives_zeros(pool, shape):
    y, _, backward = getattr(lf, pool)().forward(np.ones(shape))
    assert_same(y, np.zeros((shape[0], 3)))
    assert backward(np.ones_like(y))[0].shape == shape


@pytest.mark.parametrize("make", [*ONE_WAY, *MODELS[:2]], ids=label)
def test_chunks_with_the_state_carried_equal_the_whole(make, backend):
    case = problem(make, 3, 9, resets=True).but(lengths=np.array([9, 3, 6]))
    layer = case.layer(backend=backend)
    state, pending, outputs = case.state, [], []
    for start, stop in itertools.pairwise([0, 1, 5, 5, 9]):
        steps, lengths = slice(start, stop), np.clip(case.lengths - start, 0, stop - start)
        y, state, backward = layer.forward(
            case.x[:, steps], state, lengths, resets=case.resets[:, steps]
        )
        outputs.append(y)
        pending.append((steps, backward))
    dstate, results = case.dstate, []
    for steps, backward in reversed(pending):
        dx, dstate, grads = backward(case.dy[:, steps], dstate)
        results.insert(0, {"dx": dx, "grads": grads})
    chunked = {
        "y": np.concatenate(outputs, axis=1),
        "state": state,
        "dx": None if dx is None else np.concatenate([r["dx"] for r in results], axis=1),
        "dstate": dstate,
        "grads": summed_grads(results),
    }
    assert_close(chunked, case.train(layer))


LONG_MODELS = [
    cell("lstm", 3, 64, 2),
    cell("gru", 3, 64, 3, reverse=True),
    cell("rnn", 3, 64, 2, return_sequences=False),
    cell("rnn", 3, 64, 2, reverse=True, return_sequences=False),
    cell("rnn", 3, 32, 2, bidirectional=True),
    model(
        part("Embedding", 9, 64),
        part("RNN", 64, 5),
        part("GRU", 5, 4, reverse=True),
        part("Dense", 4, 2),
    ),
    model(part("Dense", 3, 64), part("RNN", 64, 5), part("MeanPool"), part("Dense", 5, 2)),
]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("make", LONG_MODELS, ids=label)
def test_a_long_input_that_inference_takes_in_windows_gives_the_same_result(make, batch_first):
    case = problem(make, 8, 1100, dtype="float32", ragged=True, resets=True).poisoned()
    case.resets[:, 1::2] = case.resets[::2] = False
    if not batch_first:
        case = case.but(x=case.x.swapaxes(0, 1), resets=case.resets.T)
    layer = case.layer(batch_first=batch_first)
    y, state, _ = layer.forward(case.x, case.state, case.lengths, resets=case.resets)
    assert_close(case.infer(layer), {"y": y, "state": state}, TOLERANCE["float32"])


@pytest.mark.parametrize("make", STACKS, ids=label)
def test_each_episode_between_resets_equals_its_solo_run(make, backend):
    starts = [[0, 3, 4, 7], [0, 2], [0]]
    case = problem(make, 3, 8).but(lengths=[8, 5, 6], state=None, dstate=None)
    case.resets = np.array([[t in own for t in range(8)] for own in starts])
    layer = case.layer(backend=backend)
    whole, solos = case.train(layer), []
    for b, own in enumerate(starts):
        for start, stop in itertools.pairwise([*own, case.lengths[b]]):
            solos.append(piece(case, b, start, stop).train(layer))
            for name in ("y", "dx"):
                assert_close(whole[name][b, start:stop], solos[-1][name][0])
    assert_close(whole["grads"], summed_grads(solos))


@pytest.mark.parametrize("name", ["lstm", "lstm-everything", "gru", "gru-reset-before", "rnn"])
def test_a_reset_stops_nan_from_crossing_episodes(name, backend):
    case = problem(cell(name, bidirectional=True), 2, 6)
    case.resets = np.array([[0, 0, 1, 0, 1, 0], [0] * 6], bool)
    layer = case.layer(backend=backend)
    clean = case.train(layer)
    case.x[0, 2:4] = np.nan
    spoiled = case.train(layer)
    for key in ("y", "dx"):
        assert_same(spoiled[key][:, [0, 1, 4, 5]], clean[key][:, [0, 1, 4, 5]])


@pytest.mark.parametrize("window", [1, 3, 7, 50])
@pytest.mark.parametrize("make", [*SOME, *COMBINATIONS[:6], *MODELS[:3]], ids=label)
def test_truncation_cuts_the_gradient_at_multiples_of_its_window(make, window, backend):
    case = problem(make, 4, 7, resets=window == 3).but(lengths=[6, 7, 3, 4])
    layer = case.layer(backend=backend)
    result = case.train(layer, truncate=window)
    assert_close(result, case.expected(truncate=window))
    assert_close(outputs_of(result), case.infer(layer))


@pytest.mark.parametrize("checkpoint", [True, 1, 4, 100])
@pytest.mark.parametrize("make", [*STACKS, *COMBINATIONS[:10], *MODELS[:4]], ids=label)
def test_checkpointing_changes_no_result(make, checkpoint, backend, checkpoints_at_any_size):
    case = problem(make, 4, 11, ragged=True, resets=True).poisoned()
    layer = case.layer(backend=backend)
    for truncate in (None, 3):
        checkpointed = case.train(layer, checkpoint=checkpoint, truncate=truncate)
        assert_close(checkpointed, case.train(layer, truncate=truncate), context=f"{truncate=}")


@pytest.mark.parametrize(("steps", "recomputes"), [(64, False), (65, True)])
def test_a_small_call_is_not_recomputed_unless_its_window_is_given(steps, recomputes):
    gru, x = lf.GRU(2, 64), np.ones((8, steps, 2), "f")
    for checkpoint, expected in [(True, recomputes), (8, True)]:
        gru.forward(x, checkpoint=checkpoint)
        assert gru._cache.trainer.traced.scope.mode.checkpoints == expected


@pytest.mark.parametrize("split", ["rows", "units"])
def test_checkpointing_changes_no_result_in_a_team(split, backend):
    case = problem(cell("lstm-everything", 3, 19, 2), 9, 10, ragged=True, resets=True)
    plain = case.train(case.layer())
    with engine(threads=3, split=split):
        assert_close(case.train(case.layer(backend=backend), checkpoint=3), plain)


def swap_time_and_batch(array):
    return array if array is None or array.ndim < 3 else array.swapaxes(0, 1)


@pytest.mark.parametrize("shape", [(3, 5), (4, 4)], ids=str)
@pytest.mark.parametrize("make", [*SOME, *COMBINATIONS[:6], *MODELS], ids=label)
def test_time_major_is_batch_first_transposed(make, shape, backend):
    case = problem(make, *shape, ragged=True, resets=True).poisoned()
    swapped = case.but(
        x=case.x.swapaxes(0, 1).copy(), dy=swap_time_and_batch(case.dy).copy(), resets=case.resets.T
    )
    layer = case.layer(batch_first=False, backend=backend)
    assert layer.batch_first is False
    expected = case.train(case.layer())
    expected |= {name: swap_time_and_batch(expected[name]) for name in ("y", "dx")}
    assert_close(swapped.train(layer), expected)
    assert_close(swapped.infer(layer), outputs_of(expected))


@pytest.mark.parametrize("lengths", [[2, 5, 4], [5, 5, 5], [5] * 5, [5]], ids=str)
@pytest.mark.parametrize("make", [cell("gru"), MODELS[0]], ids=label)
def test_a_list_of_arrays_holds_sequences_for_a_time_major_layer_too(make, lengths):
    case = problem(make, len(lengths), 5, resets=True).but(lengths=lengths)
    y = as_list(case).infer(case.layer(batch_first=False))["y"]
    assert_close(y.swapaxes(0, 1), case.infer(case.layer())["y"])


def test_a_model_refuses_to_mix_layouts():
    with pytest.raises(ValueError, match="batch_first"):
        lf.Sequential(lf.LSTM(3, 4), lf.GRU(4, 4, batch_first=False))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("make", [*SOME, *MODELS], ids=label)
def test_input_without_a_batch_axis_is_one_sequence(make, batch_first):
    case = problem(make, 1, 5, resets=True)
    alone = case.but(
        x=case.x[0],
        dy=case.dy[0],
        resets=case.resets[0],
        state=rows_of(case.state, 0),
        dstate=rows_of(case.dstate, 0),
    )
    batched = case.train(case.layer())
    expected = batched | {
        "y": batched["y"][0],
        "dx": None if batched["dx"] is None else batched["dx"][0],
        "state": rows_of(batched["state"], 0),
        "dstate": rows_of(batched["dstate"], 0),
    }
    layer = case.layer(batch_first=batch_first)
    assert_close(alone.train(layer), expected)
    assert_close(alone.infer(layer), outputs_of(expected))


@pytest.mark.parametrize("name", ["lstm-projected", "gru", "rnn"])
def test_the_last_step_of_each_direction_comes_from_its_own_end(name):
    case = problem(cell(name, 3, 6, 2, bidirectional=True), 3, 5).but(lengths=[3, 5, 1], state=None)
    layer = case.layer()
    y = case.infer(layer)["y"]
    half = y.shape[2] // 2
    ends = [[*y[b, n - 1, :half], *y[b, 0, half:]] for b, n in enumerate(case.lengths)]
    assert_close(case.infer(case.layer(return_sequences=False))["y"], np.array(ends))
    assert_close(case.infer(lf.Sequential(layer, lf.LastPool()))["y"], np.array(ends))


def test_max_pooling_gives_a_tie_s_gradient_out_once():
    y, _, backward = lf.MaxPool().forward(np.full((1, 4, 2), -3.0), lengths=[3])
    assert_same(y, np.full((1, 2), -3.0))
    assert_close(backward(np.ones((1, 2)))[0].sum(axis=1), np.ones((1, 2)), 1e-6)


def test_a_dense_layer_takes_any_leading_axes():
    case = problem(model(part("Dense", 5, 3)), 4, 6)
    expected = case.expected()
    for axes in [(24,), (2, 3, 4)]:
        shaped = case.but(x=case.x.reshape(*axes, 5), dy=case.dy.reshape(*axes, 3))
        result = shaped.train(case.layer())
        assert_close(result["y"], expected["y"].reshape(*axes, 3))
        assert_close(result["dx"], expected["dx"].reshape(*axes, 5))
        assert_close(result["grads"], expected["grads"])
    assert_close(case.layer()(case.x[0, 0])[0], expected["y"][0, 0])


@pytest.mark.parametrize("make", [*STACKS, *COMBINATIONS[:8]], ids=label)
def test_trace_gives_every_gate_and_state_at_every_step(make, backend, dtype):
    case = problem(make, 3, 4, dtype=dtype, ragged=True, resets=True)
    arguments = (case.x, case.state, case.lengths)
    expected = case.reference().trace(*arguments, resets=case.resets)
    traced = case.layer(backend=backend).trace(*arguments, resets=case.resets)
    assert_close(traced, expected, TOLERANCE[dtype])


def test_trace_has_batch_and_time_as_its_input_does():
    case = problem(cell("lstm"), 3, 4)
    traced = case.layer(batch_first=False).trace(case.x.swapaxes(0, 1))
    expected = case.layer().trace(case.x)
    assert_close(traced, {name: array.swapaxes(1, 2) for name, array in expected.items()})
    alone = case.layer().trace(case.x[1])
    assert_close(alone, {name: array[:, 1] for name, array in expected.items()})


@pytest.mark.parametrize("make", [*STACKS, *COMBINATIONS[:12], *MODELS[1:4]], ids=label)
def test_nan_shows_in_its_own_sequence_and_in_no_other(make, backend, dtype):
    case = problem(make, 5, 3, dtype=dtype)
    layer = case.layer(backend=backend)
    clean = case.train(layer)
    case.x[2, 1, 0] = np.nan
    spoiled, others = case.train(layer), [0, 1, 3, 4]
    for y in (spoiled["y"], case.infer(layer)["y"]):
        assert np.isnan(y[2, 1] if y.ndim == 3 else y[2]).all()
        assert_close(y[others], clean["y"][others], TOLERANCE[dtype])
    assert_same(spoiled["dx"][others], clean["dx"][others])
    assert_same(rows_of(spoiled["state"], others), rows_of(clean["state"], others))


@pytest.mark.parametrize("name", ["lstm", "lstm-diagonal", "gru", "gru-reset-before", "rnn"])
def test_huge_inputs_saturate_the_gates_without_overflow(name, backend, dtype):
    case = problem(cell(name), 3, 4, dtype=dtype)
    case.x *= 1e30
    layer = case.layer(backend=backend)
    assert_close(case.infer(layer), case.infer(case.reference()), TOLERANCE[dtype])
    assert all(np.isfinite(array).all() for array in arrays(case.train(layer)).values())


@pytest.mark.parametrize("pool", [lf.LastPool, lf.MeanPool, lf.MaxPool])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"batch_first": False}], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_pooling_window_by_window_equals_pooling_the_whole(pool, options, ragged):
    rnn = lf.GRU(2, 128, dtype="float64", seed=0, **options)
    model = lf.Sequential(rnn, lf.Dropout(0.0), pool())
    # Inference takes these in windows of 32 steps, and training whole.
    x = np.random.default_rng(0).standard_normal((64, 70, 2))
    x = x if rnn.batch_first else x.swapaxes(0, 1)
    lengths = np.r_[0:34, 41:71] if ragged else None
    assert_close(model(x, lengths=lengths), model.forward(x, lengths=lengths)[:2])
