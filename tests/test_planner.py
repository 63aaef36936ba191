"""Whatever the planner picks, the work is all done once and the results are the same."""

import itertools

import numpy as np
import pytest
from cases import cell
from processes import needs_linux, run
from support import (
    NEVER,
    ON_A_STALL,
    TOLERANCE,
    assert_close,
    assert_same,
    engine,
    generator,
    needs_openmp,
    outputs_of,
    problem,
    taking,
)

import lstmfast as lf
from lstmfast import _planner
from lstmfast._blas import BLAS
from lstmfast.cells.wiring import compile_cell

pytestmark = pytest.mark.usefixtures("integers_at_any_size")

TEAM_SIZES = (1, 2, 3, 5, 8, 13, 16, 32, 64)


def plan(hidden, sequences, steps, threads, **work):
    lstm = lf.LSTM(8, hidden)
    program = compile_cell(lstm._cell, 8, lstm.dtype, lstm._isa, (), False, False)[0]
    return _planner.describe(program, sequences, steps, threads, **work)


@pytest.fixture
def force():
    yield _planner.force
    _planner.force()


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("training", [False, True])
def test_a_plan_stays_within_its_threads_and_its_work(directions, training):
    for hidden, sequences, steps in generator().integers(1, [400, 300, 200], (12, 3)).tolist():
        for threads in TEAM_SIZES:
            found = plan(
                hidden, sequences, steps, threads, directions=directions, training=training
            )
            assert 1 <= found["slices"] <= found["threads"] <= threads
            assert found["threads"] % found["slices"] == 0
            assert found["threads"] <= directions * found["parts"] * found["slices"]
            assert 1 <= found["parts"] <= sequences
            assert 1 <= found["group_size"] <= found["chunk_rows"]


@pytest.mark.parametrize("threads", TEAM_SIZES)
def test_large_batches_take_most_threads_and_small_calls_one(threads):
    assert plan(64, 2048, 100, threads)["threads"] >= 0.75 * threads
    assert plan(16, 2, 5, threads)["threads"] == 1


@needs_openmp
@pytest.mark.parametrize("split", ["rows", "units"])
@pytest.mark.parametrize("threads", [5, 13, 32, 64])
def test_up_to_64_threads_share_the_work_without_a_gap_or_an_overlap(threads, split):
    batch, hidden = (131, 9) if split == "rows" else (3, 530)
    case = problem(cell("gru", 5, hidden, bidirectional=True), batch, 3, ragged=True)
    layer = case.layer(backend="packed")
    with engine():
        alone, rounded = case.infer(layer), lf.quantize(layer, "int8")
        rounded_alone = case.infer(rounded)
    with engine(None, threads, split):
        assert_same(case.infer(layer), alone)
        assert_same(case.infer(rounded), rounded_alone)
        assert_close(case.train(layer), case.expected())


@needs_linux
@needs_openmp
@pytest.mark.parametrize("disbands", [NEVER, ON_A_STALL])
def test_a_forced_split_runs_though_its_threads_lose_their_core(disbands):
    taken = run("hosts.share_one_core", disbands).split(",")
    assert "slices" in taken
    assert ("disbanding" in taken) == (disbands == ON_A_STALL)


@needs_openmp
@pytest.mark.parametrize("meeting", range(1, 6))
@pytest.mark.parametrize("name", ["lstm", "lstm-everything", "gru-reset-before"])
def test_threads_may_disband_at_any_meeting(name, meeting, backend):
    case = problem(cell(name, 5, 37), 4, 4, ragged=True)
    layer, expected = case.layer(backend=backend), case.expected()
    with engine(threads=3, split="units", disbands=meeting):
        with taking("disbanding", "rerun"):
            assert_close(case.infer(layer), outputs_of(expected))
        with taking("disbanding"):
            y, state, backward = layer.forward(case.x, case.state, case.lengths)
        with taking("disbanding"):
            dx, dstate, grads = backward(case.dy, case.dstate)
    assert_close({"y": y, "state": state, "dx": dx, "dstate": dstate, "grads": grads}, expected)


@needs_openmp
def test_threads_may_disband_in_a_later_chunk():
    case = problem(cell("lstm", 3, 37), 1, 700)
    layer = case.layer(backend="packed")
    alone = case.infer(layer)
    with engine(threads=2, split="units", disbands=600), taking("rerun"):
        assert_same(case.infer(layer), alone)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_phase_in_blocks_of_units_matches_the_reference(name, dtype, each_isa):
    case = problem(cell(name, 3, 71), 67, 2, dtype=dtype)
    with taking("unit blocks"):
        assert_close(case.train(case.layer(backend="packed")), case.expected(), TOLERANCE[dtype])


@pytest.mark.parametrize(("path", "batch"), [("blas blocks", 67), ("blas rows", 5)])
def test_blas_products_in_pieces_match_the_reference(path, batch, dtype, request):
    case = problem(cell("lstm", 269, 263), batch, 3, dtype=dtype)
    request.addfinalizer(lambda: BLAS.force_small_products(None))
    BLAS.force_small_products(path == "blas blocks")
    with engine(), taking(path):
        assert_close(case.train(case.layer(backend="blas")), case.expected(), TOLERANCE[dtype])


# Smaller weights than these never overlap.
@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *itertools.product(["lstm", "lstm-coupled", "lstm-diagonal", "gru"], [81, 130, 277]),
        ("rnn", 130),
        ("rnn", 277),
    ],
)
def test_overlapping_steps_give_the_same_bits(name, hidden, dtype, each_isa, force):
    make = cell(name, 3, hidden, bidirectional=True)
    for case in (problem(make, 1, 7, dtype=dtype), problem(make, 4, 9, dtype=dtype, ragged=True)):
        layer = case.layer(backend="packed")
        force(overlaps=False)
        with taking() as taken:
            apart = case.train(layer)
        assert "overlap" not in taken
        force(overlaps=True)
        with taking("overlap"):
            assert_same(case.train(layer), apart)
        with taking("overlap"):
            assert_same(case.infer(layer), outputs_of(apart))
        assert_close(apart, case.expected(), TOLERANCE[dtype])


def test_a_long_sequence_overlaps_across_chunks_and_equals_its_stream(force):
    layer = lf.LSTM(3, 150, backend="packed", seed=0)
    x, stream = generator().standard_normal((1101, 3), np.float32), layer.stream()
    force(overlaps=True)
    assert plan(150, 1, 1101, 1)["overlaps"]
    with engine(), taking("overlap"):
        y = layer(x)[0]
    assert_same(y, np.array([stream.step(step) for step in x]))


@needs_openmp
@pytest.mark.parametrize("disbands", [NEVER, 1])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn", "lstm-diagonal"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 9), (1, 70), (3, 20)])
def test_threads_that_take_turns_give_the_same_bits(name, batch, hidden, disbands, dtype, force):
    case = problem(cell(name, 11, hidden), batch, 150, dtype=dtype, ragged=batch > 1)
    layer = case.layer(backend="packed")
    alone = case.infer(layer)
    force(takes_turns=True)
    # A forced split gets its team under any load, and turns overrule it.
    with engine(threads=2, split="rows", disbands=disbands, divisible=False), taking("turns"):
        assert_same(case.infer(layer), alone)


@pytest.mark.parametrize("widest", range(1, 9))
def test_every_tile_width_gives_the_same_bits(widest, force):
    case = problem(cell("gru", 20, 70), 3, 4, dtype="float32", ragged=True)
    expected = case.train(layer := case.layer(backend="packed"))
    force(widest)
    assert_same(case.train(layer), expected)


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize(("batch", "time", "hidden"), [(64, 30, 64), (4, 150, 32), (3, 8, 200)])
def test_training_gives_the_same_bits_whatever_caches_are_reported(
    batch, time, hidden, threads, backend, request
):
    request.addfinalizer(_planner.force_caches)
    case = problem(cell("lstm", 4, hidden), batch, time, dtype="float32")
    layer, results, plans = case.layer(backend=backend), [], []
    for kilobytes in [(48, 1280), (32, 2048), (16, 128)]:
        _planner.force_caches(*(size << 10 for size in kilobytes))
        plans.append(plan(hidden, batch, 1000, 1)["chunk_rows"])
        with engine(threads=threads):
            results.append([case.train(layer), case.infer(layer)])
    assert len(set(plans)) > 1, "inference should follow the caches"
    assert_same(results, results[:1] * 3)
