"""Runs contestants in processes of their own, one at a time, checks them and times them."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from bench.cases.recurrent import Arrays, Work

# Relative to the largest value of each array. These catch different work, not lost digits.
_TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "int16": 2e-3, "int8": 8e-2, "mixed": 8e-2}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # Its ONNX exporter would write into the tables.
_WAKING_SECONDS = 0.02  # The first few calls after a pause are slow, unless each is this long.


class Mismatch(RuntimeError):
    """A contestant did not do the same work."""


class Entry(NamedTuple):
    contestant: str
    case: Work


@dataclass
class Timing:
    variant: str
    error: float | None  # Against the first entry with the same plain case.
    samples: list[float]

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2 / self.median


class Worker:
    """A contestant's process. It is suspended between requests, so its pools cannot spin."""

    def __init__(self, contestant: str, threads: int) -> None:
        self.contestant = contestant
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "bench.harness.worker",
                    contestant,
                    str(threads),
                    str(theirs.fileno()),
                ],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[2],
                env=_QUIET | os.environ | dict.fromkeys(_THREAD_LIMITS, str(threads)),
                stdin=subprocess.DEVNULL,
                # If we are killed, the system hangs up on a suspended group that we orphan.
                process_group=0,
            )

    def request(self, method: str, *arguments: Any) -> Any:
        self.process.send_signal(signal.SIGCONT)
        try:
            self.connection.send((method, arguments))
            answer, failure = self.connection.recv()
        except (EOFError, ConnectionError):
            failure = f"its process ended with status {self.process.wait()}"
        if failure:
            raise RuntimeError(f"{self.contestant} failed: {failure}")
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Arena:
    """Long-lived workers that all have the same cores."""

    def __init__(
        self, contestants: Iterable[str], threads: int, seconds: float = 0.1, repeats: int = 7
    ) -> None:
        self.threads, self.seconds, self.repeats = threads, seconds, repeats
        self.workers = {name: Worker(name, threads) for name in contestants}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers.values():
            worker.close()

    def clear(self) -> None:
        """Drop the workers' cases, and wait until all are imported and suspended."""
        for worker in self.workers.values():
            worker.request("clear")

    def race(self, entries: dict[str, Entry]) -> dict[str, Timing]:
        """Time labelled entries in turns."""
        self.clear()
        timings, estimates = self._prepare(entries)
        labels = list(timings)
        for repeat in range(self.repeats):
            first = repeat % len(labels)
            for label in labels[first:] + labels[:first]:
                calls = max(1, round(self.seconds / self.repeats / estimates[label]))
                warm_up_calls = min(4, int(_WAKING_SECONDS / estimates[label])) + calls // 5
                worker = self.workers[entries[label].contestant]
                timings[label].samples.append(worker.request("sample", label, calls, warm_up_calls))
        return timings

    def _prepare(self, entries: dict[str, Entry]) -> tuple[dict[str, Timing], dict[str, float]]:
        cases = [entry.case.plain for entry in entries.values()]
        expected: dict[Work, Arrays] = {}
        timings, estimates = {}, {}
        for label, (contestant, case) in entries.items():
            # Each contestant draws its own dropout masks, so those results cannot be compared.
            compare = cases.count(case.plain) > 1 and not case.is_random
            worker = self.workers[contestant]
            variant, estimates[label], results = worker.request("prepare", label, case, compare)
            error = None
            if case.plain in expected:
                who = f"{contestant} ({variant})"
                error = checked_error(who, case, results, expected[case.plain])
            elif compare:
                expected[case.plain] = results
            timings[label] = Timing(variant, error, [])
        return timings, estimates


def checked_error(who: str, case: Work, results: Arrays, expected: Arrays) -> float:
    """The worst relative difference; raises unless the two did the same work."""
    shapes = [{name: a.shape for name, a in arrays.items()} for arrays in (results, expected)]
    if shapes[0] != shapes[1]:
        raise Mismatch(f"{case}: {who} gave {shapes[0]}, expected {shapes[1]}")
    errors = []
    for name in filter(case.is_comparable, expected):
        values = expected[name]
        errors.append(float(np.abs(results[name] - values).max() / (np.abs(values).max() or 1)))
        if not errors[-1] <= _TOLERANCE[case.precision or case.dtype]:
            raise Mismatch(f"{case}: {name} of {who} differs by {errors[-1]:.1e}")
    return max(errors)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    cores = range(1, usable_cores() + 1)
    add = parser.add_argument
    add("--threads", type=int, nargs="+", choices=cores, default=list(cores[:2]), metavar="N")
    add("--json", type=Path, metavar="FILE", help="write every sample here")


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--seconds", type=float, default=0.1, help="timed for each measurement (%(default)s)")
    add("--repeats", type=positive, default=7, help="turns that share those seconds (%(default)s)")
