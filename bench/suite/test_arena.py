"""The guarantees that the benchmarks' figures rest on."""

import os
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

from bench.cases.recurrent import Case, Shape
from bench.cases.regimes import REGIMES
from bench.contestants import OURS
from bench.harness.arena import Arena, Entry, checked_error
from bench.harness.results import Heat, fail_on, race_heats

CASE = Case(Shape(2, 3, 4, 5))


@pytest.mark.parametrize(
    "results", [{"y": np.full(3, 1.001)}, {"y": np.full(3, np.nan)}, {"y": np.ones(1)}, {}]
)
def test_different_work_is_refused(results):
    with pytest.raises(RuntimeError, match="peer"):
        checked_error("peer", CASE, results, {"y": np.ones(3)})


def test_an_idle_worker_is_suspended_and_ends_with_its_arena():
    with Arena([OURS], threads=1, seconds=0.001, repeats=2) as arena:
        timings = arena.race({"first": Entry(OURS, CASE), "second": Entry(OURS, CASE)})
        process = arena.workers[OURS].process
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    assert process.returncode is not None
    assert timings["second"].error == 0 and len(timings["second"].samples) == 2


def test_integer_results_get_the_tolerance_of_their_precision():
    results, expected = {"y": np.full(3, 1.01)}, {"y": np.ones(3)}
    assert checked_error("peer", replace(CASE, precision="int8"), results, expected) < 0.011
    with pytest.raises(RuntimeError, match="peer"):
        checked_error("peer", replace(CASE, precision="int16"), results, expected)


def test_a_case_whose_results_differ_is_not_timed_and_fails_the_run(monkeypatch):
    monkeypatch.setattr("bench.harness.arena._TOLERANCE", {"int8": 0})
    heat = Heat("heat", [Case(Shape(2, 3, 64, 64), precision="int8"), CASE], [])
    run = race_heats([heat], Namespace(threads=[1], seconds=0.001, repeats=1))
    assert [result.case for result in run.results] == [CASE]
    with pytest.raises(SystemExit, match="int8 2,3,64,64: y of lstmfast"):
        fail_on(run.mismatches)


def test_peak_memory_counts_the_arrays_of_this_case_and_of_no_earlier_one():
    large = Case(Shape(10, 10_000, 4, 64))
    arrays = 10 * 10_000 * (4 + 64) * 4
    with Arena([OURS], threads=1) as scales:
        peaks = [scales.workers[OURS].request("weigh", case, "auto") for case in (large, CASE)]
    assert 0.95 * arrays < peaks[0] < 1.25 * arrays and peaks[1] < 1e6


@pytest.mark.parametrize("regime", REGIMES.values(), ids=REGIMES)
def test_fresh_cases_follow_their_seed_and_suit_their_regime(regime):
    assert regime.fresh_cases(6, 0) == regime.fresh_cases(6, 0) != regime.fresh_cases(6, 1)
    for seed in range(20):
        cases = regime.fresh_cases(6, seed)
        assert all(map(regime.holds, cases)) and any(case.shape.hidden % 2 for case in cases)
