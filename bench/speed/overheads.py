"""What small work costs beyond its arithmetic, each case beside the plain one that it varies."""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import lstmfast as lf

# A name, the work, and how many calls or steps that is. The first of a group is the plain case.
Case = tuple[str, Callable[[], Any], int]

INPUTS, UNITS, STEPS = 16, 32, 64


def tagger(*before: lf.Layer) -> lf.Sequential:
    return lf.Sequential(*before, lf.LSTM(INPUTS, UNITS, seed=0), lf.Dense(UNITS, 4, seed=0))


def ones(*shape: int) -> Any:
    return np.ones((*shape, INPUTS), np.float32)


def calls() -> Iterator[Case]:
    model, x, lengths = tagger(), ones(2, 8), np.array([8, 7])
    # As many steps on average, and a shape that is never the last one.
    shapes = itertools.cycle([ones(2, steps) for steps in range(1, 16)])
    yield "a call on 2 × 8 steps", lambda: model(x), 1
    yield "with lengths", lambda: model(x, None, lengths), 1
    yield "with changing shapes", lambda: model(next(shapes)), 1
    yield "in float64, converted", lambda: model(x.astype(float)), 1


def steps() -> Iterator[Case]:
    x, chunk, other = ones(), ones(STEPS), tagger()
    plain, masked = tagger().stream(), tagger(lf.Masking()).stream()
    merged = lf.Sequential(lf.LSTM(INPUTS, UNITS), lf.Merge(UNITS // 2), lf.Dense(UNITS // 2, 4))
    merging, streams = merged.stream(), [other.stream() for _ in range(STEPS)]
    yield "a stream's step", lambda: plain.step(x), 1
    yield "with Masking", lambda: masked.step(x), 1
    yield "with Merge", lambda: merging.step(x), 1
    yield f"each of {STEPS} in run", lambda: plain.run(chunk), STEPS
    yield f"each of {STEPS} in step_many", lambda: lf.step_many(streams, chunk), STEPS


def updates() -> Iterator[Case]:
    x, stream, other = ones(), tagger().stream(), lf.Dense(1, 1, bias=False)
    weights = other.parameters()
    yield "an update of another model", lambda: other.load_parameters(weights), 1
    yield "and a stream's step", lambda: (other.load_parameters(weights), stream.step(x)), 1


def training() -> Iterator[Case]:
    model, x, lengths = tagger(), ones(2, 8), np.array([8, 7])
    trained, dy = tagger(), np.ones((2, 8, 4), np.float32)
    optimizer, many, targets = lf.Adam(trained), ones(64, 8), np.zeros((64, 8, 4), np.float32)
    yield "forward and backward", lambda: model.forward(x)[2](dy), 1
    yield "with lengths", lambda: model.forward(x, None, lengths)[2](dy), 1
    yield "with Adam's step", lambda: optimizer.step(trained.forward(x)[2](dy)[2]), 1
    yield "a batch of fit", lambda: lf.fit(trained, many, targets, batch_size=2, progress=False), 32


def least_times(cases: list[Case], seconds: float) -> list[float]:
    """For one call or step. The cases take turns, so that all meet the same load."""
    best, deadline = [math.inf] * len(cases), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for index, (_, work, count) in enumerate(cases):
            repeats, began = max(30 // count, 1), time.perf_counter()
            for _ in range(repeats):
                work()
            best[index] = min(best[index], (time.perf_counter() - began) / (repeats * count))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench overheads", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each group of cases")
    seconds = parser.parse_args().seconds
    lf.set_num_threads(1)
    print(f"LSTM({INPUTS}, {UNITS}) and a Dense layer on one thread: µs, and over the plain case")
    for group in (calls, steps, updates, training):
        cases = list(group())
        times = least_times(cases, seconds)
        for index, ((name, _, _), own) in enumerate(zip(cases, times, strict=True)):
            print(f"{'  ' * bool(index) + name:<32}{1e6 * own:9.2f}{own / times[0]:8.2f}×")
