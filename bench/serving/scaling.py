"""Small calls on one model, from one thread and from two. They scale only without the GIL."""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np

import lstmfast as lf
from bench.harness.arena import positive
from bench.harness.report import print_row, times, write_json

CALLS_BETWEEN_CLOCKS = 100

# Each thread calls it once, for a call on inputs and streams of its own.
Caller = Callable[[], Callable[[], Any]]


def callers() -> dict[str, Caller]:
    model = lf.Sequential(lf.LSTM(8, 32, seed=0), lf.Dense(32, 1, seed=0))

    def ones(*shape: int) -> np.ndarray:
        return np.ones((*shape, 8), np.float32)

    return {
        "stream.step": lambda: partial(model.stream().step, ones()),
        "a call of 1 step": lambda: partial(model, ones(1, 1)),
        "a call of 10 steps": lambda: partial(model, ones(1, 10)),
        "step_many of 8": lambda: partial(
            lf.step_many, [model.stream() for _ in range(8)], ones(8)
        ),
    }


def rate(caller: Caller, threads: int, seconds: float) -> float:
    gate = Barrier(threads)

    def run(_: int) -> float:
        call, calls = caller(), 0
        call()
        gate.wait()
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            for _ in range(CALLS_BETWEEN_CLOCKS):
                call()
            calls += CALLS_BETWEEN_CLOCKS
        return calls / elapsed

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(run, range(threads)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench scaling", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="of a turn (%(default)s)")
    parser.add_argument("--repeats", type=positive, default=7, help="turns (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    arguments = parser.parse_args()
    lf.set_num_threads(1)
    has_gil, rows = getattr(sys, "_is_gil_enabled", lambda: True)(), []
    print(f"Python {sys.version.split()[0]}, {'with' if has_gil else 'without'} the GIL")
    print_row("LSTM(8, 32) and Dense: calls a second", "one thread", "two threads", "gain")
    for name, caller in callers().items():
        turns = [
            [rate(caller, threads, arguments.seconds) for threads in (1, 2)]
            for _ in range(arguments.repeats)
        ]
        one, two = np.median(turns, axis=0).tolist()
        print_row(f"  {name}", f"{one:,.0f}", f"{two:,.0f}", times(two / one))
        rows.append({"call": name, "one": one, "two": two})
    write_json(arguments.json, has_gil=has_gil, rows=rows)
