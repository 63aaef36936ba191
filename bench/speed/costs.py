"""What options, own cells, ragged batches, denormals, length and checkpointing cost."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from statistics import geometric_mean
from typing import Any

from bench.cases.recurrent import BUILT_IN, Case, Shape
from bench.contestants import OURS, entrants
from bench.harness.arena import Arena, Entry, add_timing_arguments
from bench.harness.report import describe_machine, microseconds, print_row, times, write_json

Rows = Iterator[dict[str, Any]]

_MODES = ("inference", "train")
_RATE = 0.2
_SHAPES = [Shape(1, 100, 64, 128), Shape(32, 100, 8, 64), Shape(32, 50, 64, 192)]


def _changes(arena: Arena, changes: list[tuple[str, Case, Case]], peers: list[str]) -> Rows:
    """Time each named pair of a plain and a changed case, and the peers on the changed one."""
    print_row("µs a call", "plain", "changed", "cost", *peers, *["over fastest"] * bool(peers))
    costs = defaultdict(list)
    for name, plain, changed in changes:
        entries = {"plain": Entry(OURS, plain)} | {n: Entry(n, changed) for n in [OURS, *peers]}
        timings = arena.race(entries)
        cost = timings[OURS].median / timings["plain"].median
        ratio = min((timings[peer].median / timings[OURS].median for peer in peers), default=None)
        ours, theirs = ([microseconds(timings[n]) for n in ns] for ns in (["plain", OURS], peers))
        print_row(f"{name}: {plain}", *ours, times(cost), *theirs, *[times(ratio)] * bool(peers))
        costs[f"{name}, {plain.mode}"].append(cost)
        yield {"change": name, "case": changed, "timings": timings, "cost": cost, "ratio": ratio}
    for name, values in costs.items():
        print(f"{name}: mean cost {times(geometric_mean(values))}, worst {times(max(values))}")


def _plain_cases(
    arguments: argparse.Namespace, shapes: list[Shape], cells: Any = BUILT_IN
) -> list[Case]:
    choices = product(_MODES, cells, arguments.shapes or shapes)
    return [Case(shape, cell, mode, backend=arguments.backend) for mode, cell, shape in choices]


def options(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """Each LSTM option against the plain cell, and against the same cell in the peers."""
    changes = []
    for plain in _plain_cases(arguments, _SHAPES, ["lstm"]):
        changes.append(("peepholes", plain, replace(plain, peephole=True)))
        changes.append(("layer norm", plain, replace(plain, layer_norm=True)))
        if plain.mode == "train":  # Inference applies no dropout.
            stack = replace(plain, shape=plain.shape._replace(layers=max(2, plain.shape.layers)))
            changes.append(("dropout", stack, replace(stack, dropout=_RATE)))
            changes.append(("recurrent dropout", plain, replace(plain, recurrent_dropout=_RATE)))
    return _changes(arena, changes, [name for name in arena.workers if name != OURS])


def ragged(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """Ragged batches against the same batches padded."""
    changes = []
    for plain in _plain_cases(arguments, [Shape(4, 100, 16, 32), *_SHAPES[1:]]):
        nearly_full = max(1, plain.shape.time - 1)  # All of the bookkeeping and none of the saving.
        changes.append(("half padding", plain, replace(plain, shortest=1)))
        changes.append(("nearly full", plain, replace(plain, shortest=nearly_full)))
    return _changes(arena, changes, [])


def denormals(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """States and gradients that decay, or are denormal throughout, against ordinary ones."""
    cases = _plain_cases(arguments, [Shape(1, 400, 16, 64), Shape(16, 400, 16, 64)])
    pairs = product(cases, ["decaying", "denormal"])
    return _changes(arena, [(name, c, replace(c, signal=name)) for c, name in pairs], [])


def equations(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """An LSTM that is written as equations against the built-in one."""
    cases = _plain_cases(arguments, [Shape(1, 100, 16, 32), *_SHAPES], ["lstm"])
    return _changes(arena, [("equations", c, replace(c, interface="equations")) for c in cases], [])


def _peak_bytes(case: Case, threads: int) -> int:
    with Arena([OURS], threads) as fresh:  # A process that holds no workspace yet.
        return fresh.workers[OURS].request("peak_bytes", case)


def _with_memory(arena: Arena, cases: dict[str, Case]) -> Rows:
    """Time a step of each case, and its memory beyond its results, both against the first case."""
    print_row("", "µs a call", "ns a step", "over first", "peak MB", "over first")
    timings = arena.race({label: Entry(OURS, case) for label, case in cases.items()})
    first = None
    for label, case in cases.items():
        step, peak = timings[label].median / case.shape.time, _peak_bytes(case, arena.threads)
        first = first or (step, peak)
        time_cells = microseconds(timings[label]), f"{1e9 * step:,.1f}", times(step / first[0])
        print_row(label, *time_cells, f"{peak / 1e6:,.3f}", f"{peak / first[1]:.3f}×")
        yield {"case": case, "timing": timings[label], "peak_bytes": peak}


def length(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """Time a step and memory, from a thousandth of the longest sequence up to all of it."""
    for longest in _plain_cases(arguments, [Shape(1, 1_000_000, 8, 16)], ["lstm"]):
        steps = [max(2, longest.shape.time // 10**power) for power in (3, 2, 1, 0)]
        cases = [replace(longest, shape=longest.shape._replace(time=time)) for time in steps]
        yield from _with_memory(arena, {str(case): case for case in cases})


def checkpoint(arena: Arena, arguments: argparse.Namespace) -> Rows:
    """Time and activation memory of forward plus backward, with checkpointing and without."""
    for plain in _plain_cases(arguments, [Shape(4, 20_000, 16, 64)]):
        if plain.mode == "train":
            pair = {str(plain): plain, "  with checkpointing": replace(plain, checkpoint=True)}
            yield from _with_memory(arena, pair)


TOPICS = {
    topic.__name__: topic for topic in (options, equations, ragged, denormals, length, checkpoint)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench costs", description=__doc__)
    add = parser.add_argument
    add("topics", nargs="+", choices=[*TOPICS, "all"])
    add("--shapes", nargs="+", type=Shape.parse, help="each as batch,time,input,hidden[,layers]")
    add("--backend", choices=["auto", "packed", "blas"], default="auto")
    add(
        "--peers",
        nargs="*",
        choices=["pytorch", "jax"],
        default=["pytorch", "jax"],
        help="for options",
    )
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    topics = list(TOPICS) if "all" in arguments.topics else arguments.topics
    names = entrants(arguments.peers * ("options" in topics), [Case(_SHAPES[0])])
    rows = []
    for threads in arguments.threads:
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            machine = describe_machine(arena)
            for topic in topics:
                print(f"\n{TOPICS[topic].__doc__} {threads} thread(s).")
                measured = TOPICS[topic](arena, arguments)
                rows += [{"topic": topic, "threads": threads} | row for row in measured]
    write_json(arguments.json, machine=machine, results=rows)
