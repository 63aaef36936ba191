"""The planner's choice against every choice that can be forced, and against one thread."""

import argparse
import time
from collections.abc import Callable
from itertools import cycle
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import lstmfast as lf
from bench.cases.recurrent import CELLS, Shape
from bench.cases.regimes import random_shapes
from bench.harness.arena import Timing, add_timing_arguments, positive
from bench.harness.report import print_row, times, write_json
from lstmfast import _planner, _runtime

# Long enough for the team to wake, and for the planner to measure its meetings.
_SETTLING_SECONDS = 0.003


class Choice(NamedTuple):
    alone: bool = False
    split: str | None = None
    overlaps: bool | None = None
    fuses: bool | None = None
    takes_turns: bool | None = None
    widest: int = 0
    backend: str = "auto"


CHOICES = {
    "planned": Choice(),
    "1 thread": Choice(alone=True),
    "by rows": Choice(split="rows"),
    "by units": Choice(split="units"),
    "overlapped": Choice(alone=True, overlaps=True),
    "apart": Choice(overlaps=False),
    "by turns": Choice(split="rows", takes_turns=True),
    "fused": Choice(fuses=True),
    "unfused": Choice(fuses=False),
    "3 strips": Choice(widest=3),
    "4 strips": Choice(widest=4),
    "8 strips": Choice(widest=8),
    "blas": Choice(backend="blas"),
}


def _work(shape: Shape, cell: str, mode: str, backend: str) -> Callable[[], Any]:
    layer = getattr(lf, cell.upper())(*shape[2:], backend=backend, seed=0)
    if mode.startswith("int"):
        layer = lf.quantize(layer, mode)
    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal((*shape[:2], n), np.float32) for n in shape[2:4])
    return (lambda: layer.forward(x)[2](dy)) if mode == "train" else lambda: layer(x)


def _seconds_a_call(work: Callable[[], Any], seconds: float) -> float:
    samples, end = [], time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return float(np.median(samples))


def measure(
    shape: Shape, cell: str, mode: str, threads: int, seconds: float, repeats: int
) -> dict[str, Timing]:
    works = {backend: _work(shape, cell, mode, backend) for backend in ("auto", "blas")}
    timings = {name: Timing(name, None, []) for name in CHOICES}
    for _ in range(repeats):
        for name, choice in CHOICES.items():
            lf.set_num_threads(1 if choice.alone else threads)
            _runtime.force_split(choice.split)
            _planner.force(choice.widest, choice.overlaps, choice.fuses, choice.takes_turns)
            _seconds_a_call(works[choice.backend], _SETTLING_SECONDS)
            timings[name].samples.append(_seconds_a_call(works[choice.backend], seconds / repeats))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench planner", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=Shape.parse, help="each as batch,time,input,hidden[,layers]")
    add("--random", type=positive, default=15, metavar="N", help="fresh shapes for each mode (15)")
    add("--seed", type=int, default=0, help="of the fresh shapes")
    modes = ["inference", "train", "int8"]
    add("--mode", nargs="+", choices=[*modes, "int16"], default=modes)
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    threads, rows = max(arguments.threads), []
    print_row(f"µs a call, {threads} threads", *CHOICES, "over best", width=11, title_width=34)
    for mode in arguments.mode:
        family = "train" if mode == "train" else "inference"
        shapes = arguments.shapes or random_shapes(arguments.random, arguments.seed, family)
        for shape, cell in zip(shapes, cycle(CELLS)):
            timings = measure(shape, cell, mode, threads, arguments.seconds, arguments.repeats)
            medians = {name: timing.median for name, timing in timings.items()}
            row = {
                "over the best choice": medians["planned"] / min(medians.values()),
                "over one thread": medians["planned"] / medians["1 thread"],
            }
            cells = [f"{1e6 * median:,.1f}" for median in medians.values()]
            title, excess = f"{mode} {cell} {shape}", times(row["over the best choice"])
            print_row(title, *cells, excess, width=11, title_width=34)
            rows.append(row | {"case": title, "timings": timings})
    for name in ("over the best choice", "over one thread"):
        values = [row[name] for row in rows]
        summary = f"mean {times(geometric_mean(values))}, worst {times(max(values))}"
        misses = sum(value > 1.1 for value in values)
        print(f"planned time {name}: {summary}, {misses} of {len(rows)} over 1.10×")
    write_json(arguments.json, results=rows)
