"""Races lists of cases on each thread count, and prints each result as it comes."""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench.cases.recurrent import Work
from bench.contestants import FLOAT_PEERS, ORT_INT8, OURS, entrants, our_contestant
from bench.harness.arena import Arena, Entry, Mismatch, Timing
from bench.harness.report import describe_machine, microseconds, print_markdown, print_row, times

UNQUANTIZED = "float32"  # lstmfast's own, which integer results are checked against.


class Heat(NamedTuple):
    """Cases that are printed together, and the peers that are invited to them."""

    name: str
    cases: list[Work]
    peers: list[str]
    threads: int | None = None  # None is each count of the run.


@dataclass
class Result:
    heat: str
    title: str
    case: Work
    threads: int
    timings: dict[str, Timing]
    share_of_limit: float | None
    peak_bytes: dict[str, int]

    @property
    def fastest(self) -> str | None:
        """Of the floating-point peers."""
        peers = [name for name in self.timings if name in FLOAT_PEERS]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    def ratio(self, against: str | None = None) -> float | None:
        """A peer's time over ours, by default the fastest's; None if it did not run."""
        theirs = self.timings.get(against or self.fastest or "")
        return theirs and theirs.median / self.timings[OURS].median


class Run(NamedTuple):
    machine: dict[str, Any]
    limits: dict[str, float]  # Of one core, in 10⁹ operations a second.
    results: list[Result]
    mismatches: list[str]  # Of the cases that were not timed.

    def as_json(self) -> dict[str, Any]:
        rows = [vars(r) | {"fastest": r.fastest, "ratio": r.ratio()} for r in self.results]
        return self._asdict() | {"results": rows}


def fail_on(mismatches: list[str]) -> None:
    if mismatches:
        raise SystemExit("\n".join(["not timed, as the results differ:", *mismatches]))


def print_heats(results: list[Result]) -> None:
    """A row for each heat that had a peer, with its geometric mean and its worst ratio."""
    ratios = defaultdict(list)
    for result in filter(Result.ratio, results):
        ratios[result.heat].append(result.ratio())
    rows = [
        {"group": heat, "races": str(len(own)), "mean": times(geometric_mean(own)),
         "worst": times(min(own)), "lost": str(sum(ratio < 1 for ratio in own))}
        for heat, own in ratios.items()
    ]  # fmt: skip
    print_markdown(rows)


def _entries(case: Work, peers: list[str]) -> dict[str, Entry]:
    entries = {UNQUANTIZED: Entry(OURS, case.plain)} if case.precision else {}
    entries[OURS] = Entry(our_contestant(case), case)
    able = [name for name in peers if name in case.peers]
    # These peers have a low precision of their own.
    low = (ORT_INT8, "pytorch") if case.precision == "mixed" else (ORT_INT8,)
    return entries | {name: Entry(name, case if name in low else case.plain) for name in able}


def _arithmetic(case: Work) -> str:
    return "int16" if case.precision == "mixed" else case.precision or case.dtype


def _measure_limits(arena: Arena, heat: Heat, limits: dict[str, float]) -> None:
    """A shared core's speed drifts, so the limit is the highest that the run has seen."""
    for kind in {_arithmetic(case) for case in heat.cases if case.flops()}:
        limit = arena.workers[OURS].request("ask", "multiply_add_limit", kind)
        limits[kind] = max(limit, limits.get(kind, 0))


def _race(arena: Arena, scales: Arena, heat: Heat, run: Run) -> None:
    everyone = {case: _entries(case, heat.peers) for case in heat.cases}
    labels = [n for n in (OURS, UNQUANTIZED, *heat.peers) if any(n in e for e in everyone.values())]
    row = partial(print_row, title_width=max(len(str(case)) for case in [*heat.cases, " " * 30]))
    print(f"\n{heat.name}")
    row(f"{arena.threads} thread(s), µs a call", *labels, "over fastest", "of the limit")
    for case, entries in everyone.items():
        try:
            timings, share = arena.race(entries), None
        except Mismatch as mismatch:
            run.mismatches.append(str(mismatch))
            print(mismatch)
            continue
        if flops := case.flops():
            limit = 1e9 * run.limits[_arithmetic(case)] * arena.threads
            share = flops / timings[OURS].median / limit
        peaks = {
            label: scales.workers[contestant].request("weigh", own, timings[label].variant)
            for label, (contestant, own) in entries.items()
            if scales.workers
        }
        run.results.append(Result(heat.name, str(case), case, arena.threads, timings, share, peaks))
        spent = [microseconds(timings.get(label)) for label in labels]
        row(str(case), *spent, times(run.results[-1].ratio()), f"{share:.0%}" if share else "-")
        if peaks:
            row("  peak MB", *(f"{peaks[n] / 1e6:.1f}" if n in peaks else "-" for n in labels))


def race_heats(heats: list[Heat], arguments: argparse.Namespace, memory: bool = False) -> Run:
    names = [*dict.fromkeys(name for heat in heats for name in entrants(heat.peers, heat.cases))]
    run = Run({}, {}, [], [])
    for threads in arguments.threads:
        with (
            Arena(names, threads, arguments.seconds, arguments.repeats) as arena,
            Arena(names * memory, threads) as scales,
        ):
            arena.clear()
            scales.clear()
            run.machine.update(run.machine or describe_machine(arena))
            for heat in heats:
                if heat.cases and heat.threads in (None, threads):
                    _measure_limits(arena, heat, run.limits)
                    _race(arena, scales, heat, run)
    if limits := [f"{kind} {limit:.0f}" for kind, limit in sorted(run.limits.items())]:
        print(f"\nmultiply-add limits, GOP/s a core: {', '.join(limits)}")
    return run
