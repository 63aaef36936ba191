"""The guarantees that the benchmarks' figures rest on."""

import os

import numpy as np
import pytest

from bench.arena import Arena, Entry, checked_error
from bench.cases import Case, Shape
from bench.contestants import OURS
from bench.regimes import REGIMES, random_shapes

CASE = Case(Shape(2, 3, 4, 5))


@pytest.mark.parametrize(
    "results", [{"y": np.full(3, 1.001)}, {"y": np.full(3, np.nan)}, {"y": np.ones(1)}, {}]
)
def test_different_work_stops_the_race(results):
    with pytest.raises(RuntimeError, match="peer"):
        checked_error("peer", CASE, results, {"y": np.ones(3)})


def test_an_idle_worker_is_suspended_and_ends_with_its_arena():
    with Arena([OURS], threads=1, seconds=0.001, repeats=2) as arena:
        timings = arena.race({"first": Entry(OURS, CASE), "second": Entry(OURS, CASE)})
        process = arena.workers[OURS].process
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    assert process.returncode is not None
    assert timings["second"].error == 0 and len(timings["second"].samples) == 2


def test_fresh_shapes_follow_their_seed_and_cover_the_inference_regimes():
    shapes = random_shapes(5, 0, "inference")
    assert shapes == random_shapes(5, 0, "inference") != random_shapes(5, 1, "inference")
    for regime in REGIMES[:4]:
        assert any(regime.holds(Case(shape)) for shape in shapes), regime.name
