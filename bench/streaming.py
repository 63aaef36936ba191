"""One streaming step from Python, and `step_many`, against each peer's fastest single step."""

import argparse
import os
from functools import partial
from itertools import product
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any

import numpy as np

import lstmfast as lf
from bench.arena import Arena, Entry, add_timing_arguments, positive
from bench.cases import GATES, STATES, Arrays, Case, Shape, make_data
from bench.contestants import FLOAT_PEERS, OURS, Variant, entrants, ours
from bench.report import describe_machine, microseconds, print_row, times, write_json
from bench.worker import Stopwatch

SIZES = [(1, 8), (4, 16), (8, 32), (16, 64), (32, 96), (64, 128), (128, 128)]
MANY = [Shape(4, 1, 8, 32), Shape(64, 1, 8, 32), Shape(16, 1, 64, 128), Shape(256, 1, 64, 128)]
TARGET_MEAN, TARGET_LEAST = 10, 4


def stream_variants(form: str, case: Case, threads: int) -> dict[str, Variant]:
    """A stream for each row of the batch, started from the state that the peers are given."""
    lf.set_num_threads(threads)
    layer, data, names = ours.recurrent_layer(case), make_data(case), STATES[case.cell]
    x, out = data["x"][:, 0], np.empty(case.shape.hidden, case.dtype)
    states = zip(*(data[name].swapaxes(0, 1) for name in names), strict=True)
    streams = [layer.stream(state if case.cell == "lstm" else state[0]) for state in states]

    def results(_: Any) -> Arrays:
        parts = [stream.state if case.cell == "lstm" else [stream.state] for stream in streams]
        return dict(zip(names, np.stack(parts, axis=2), strict=True))

    pairs = list(zip(streams, x, strict=True))
    call = {
        "step": partial(streams[0].step, x[0]),
        "step out=": partial(streams[0].step, x[0], out),
        "step_many": partial(lf.step_many, streams, x),
        "each in turn": lambda: [stream.step(row) for stream, row in pairs],
    }[form]
    return {form: Variant(call, results)}


class StreamWorker(Stopwatch):
    """Takes lstmfast's place in an arena, in this process. An entry's label names its form."""

    def prepare(self, label: str, case: Case, want_results: bool) -> tuple[str, float, Any]:
        self.module = SimpleNamespace(variants=partial(stream_variants, label))
        return super().prepare(label, case, want_results)

    def request(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def close(self) -> None:
        self.clear()


def race_forms(arena: Arena, cases: list[Case], forms: list[str]) -> list[dict[str, Any]]:
    peers = [name for name in arena.workers if name != OURS]
    print()
    print_row(f"{arena.threads} thread(s), µs a call", *forms, *peers, "over fastest")
    rows = []
    for case in cases:
        entries = {form: Entry(OURS, case) for form in forms}
        timings = arena.race(entries | {name: Entry(name, case) for name in peers})
        fastest = min(peers, key=lambda name: timings[name].median)
        ratios = {form: timings[fastest].median / timings[form].median for form in forms}
        verdict = times(ratios[forms[0]]), f"  {fastest} ({timings[fastest].variant})"
        print_row(str(case), *map(microseconds, timings.values()), *verdict)
        rows.append({"case": case, "threads": arena.threads, "timings": timings, "ratios": ratios})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.streaming", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=Shape.parse, help="each as streams,1,input,hidden[,layers]")
    add("--many", action="store_true", help="time `step_many` on the default shapes for it")
    add("--random", type=positive, default=0, metavar="N", help="N fresh sizes, up to 128")
    add("--seed", type=int, default=0, help="of the fresh sizes")
    add("--cell", nargs="+", choices=list(GATES), default=list(GATES))
    add("--peers", nargs="+", choices=FLOAT_PEERS, default=["pytorch", "ort", "openvino"])
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    fresh = np.exp(rng.uniform(np.log([1, 8]), np.log(128), (arguments.random, 2))).round()
    shapes = arguments.shapes + MANY * arguments.many
    shapes += [Shape(1, 1, *size) for size in fresh.astype(int).tolist()]
    shapes = shapes or [Shape(1, 1, *size) for size in SIZES]
    if any(shape.time != 1 for shape in shapes):
        parser.error("a step's time is 1")
    cases = [Case(shape, cell) for cell, shape in product(arguments.cell, shapes)]
    names, cores = entrants(arguments.peers, cases), sorted(os.sched_getaffinity(0))
    steps, batches = [], []
    for threads in arguments.threads:
        os.sched_setaffinity(0, cores)
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            if threads == arguments.threads[0]:
                machine = describe_machine(arena)
            os.sched_setaffinity(0, cores[-threads:])  # Those that the peers' workers have taken.
            arena.workers[OURS].close()
            arena.workers[OURS] = StreamWorker(OURS, threads)
            if alone := [case for case in cases if case.shape.batch == 1]:
                steps += race_forms(arena, alone, ["step", "step out="])
            if many := [case for case in cases if case.shape.batch > 1]:
                batches += race_forms(arena, many, ["step_many", "each in turn"])
    if small := [row["ratios"] for row in steps if row["case"].shape.hidden <= 128]:
        print()
        print_row("over the fastest peer, hidden ≤ 128", "mean", "least", "target")
        for form in small[0]:
            ratios = [row[form] for row in small]
            figures = times(geometric_mean(ratios)), times(min(ratios))
            print_row(form, *figures, f"{TARGET_MEAN} / {TARGET_LEAST}")
    write_json(arguments.json, machine=machine, results=steps + batches)


if __name__ == "__main__":
    main()
