"""A model as a server calls it: now and then, from many threads, and on a busy machine."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np

from bench.cases.recurrent import BUILT_IN, Case, Shape
from bench.contestants import CONTESTANTS, OURS, entrants
from bench.harness.arena import Arena, Entry, positive, usable_cores
from bench.harness.report import describe_machine, print_row, times, write_json

CORES = usable_cores()
THREAD_COUNTS = sorted({1, CORES})
REQUESTS_PER_SECOND = 10
# It ends with its parent, however that ends.
BUSY_LOOP = (
    "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
)

Call = Callable[[], Any]
Row = dict[str, Any]


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, so that no other library's threads are around."""
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def warm_calls(contestant: str, case: Case, threads: int) -> dict[str, Call]:
    module = import_module(f"bench.contestants.{CONTESTANTS[contestant].module}")
    variants = module.variants(case, threads)
    for variant in variants.values():
        variant.call()
    # A variant owns the buffers of its call, so the call keeps it alive.
    return {name: lambda variant=variant: variant.call() for name, variant in variants.items()}


def call_for(call: Call, callers: int, seconds: float) -> Row:
    """Each of the threads calls again as soon as it has its answer."""
    gate = Barrier(callers)

    def stamps(_: int) -> list[float]:
        gate.wait()
        found = [time.perf_counter()]
        while found[-1] - found[0] < seconds:
            call()
            found.append(time.perf_counter())
        return found

    with ThreadPoolExecutor(callers) as pool:
        found = list(pool.map(stamps, range(callers)))
    waits = np.concatenate([np.diff(own) for own in found])
    elapsed = max(own[-1] for own in found) - min(own[0] for own in found)
    median, p99, worst = np.percentile(waits, [50, 99, 100])
    return {"rate": len(waits) / elapsed, "median": median, "p99": p99, "worst": worst}


def in_turns(runs: dict[Any, Callable[[float], Row]], seconds: float, repeats: int) -> dict:
    """Each run's median figures over turns that alternate, and its worst call in any of them."""
    turns = [{k: run(seconds / repeats) for k, run in runs.items()} for _ in range(repeats)]
    return {
        key: {
            name: float((max if name == "worst" else np.median)([t[key][name] for t in turns]))
            for name in turns[0][key]
        }
        for key in runs
    }


def idle_share(contestant: str, case: Case, seconds: float) -> float:
    call = next(iter(warm_calls(contestant, case, CORES).values()))
    time.sleep(min(seconds, 0.3))  # NumPy's BLAS threads spin for a while after they start.
    began, used = time.perf_counter(), time.process_time()
    for _ in range(max(1, round(seconds * REQUESTS_PER_SECOND))):
        call()
        time.sleep(1 / REQUESTS_PER_SECOND)
    return (time.process_time() - used) / (time.perf_counter() - began)


def idle(case: Case, arguments: argparse.Namespace) -> Iterator[Row]:
    print_row(f"{case}: ten calls a second", "of a core", "target")
    for name in arguments.contestants:
        share = isolated(idle_share, name, case, 3 * arguments.seconds)
        print_row(f"  {name}, {CORES} thread(s)", f"{share:.2%}", "under 2%" * (name == OURS))
        yield {"contestant": name, "share": share}


def compare_callers(case: Case, threads: int, seconds: float, repeats: int) -> dict:
    (call,) = warm_calls(OURS, case, threads).values()
    return in_turns({n: partial(call_for, call, n) for n in (1, 2)}, seconds, repeats)


def callers(case: Case, arguments: argparse.Namespace) -> Iterator[Row]:
    print_row(f"{case}: calls a second", "one caller", "two callers", "gain", "target")
    for threads in THREAD_COUNTS:
        found = isolated(compare_callers, case, threads, arguments.seconds, arguments.repeats)
        one, two = found[1]["rate"], found[2]["rate"]
        # With more threads, one caller may already fill the cores.
        target = "1.80×" * (threads == 1)
        print_row(f"  {threads} thread(s)", f"{one:,.0f}", f"{two:,.0f}", times(two / one), target)
        yield {"threads": threads, "one": one, "two": two}


def latencies(contestant: str, case: Case, threads: int, seconds: float) -> dict[int, Row]:
    calls = warm_calls(contestant, case, threads)
    alone = [call_for(call, 1, seconds) | {"variant": name} for name, call in calls.items()]
    # Bound buffers cannot be shared, so a crowd takes the first variant, the plain call.
    name, call = next(iter(calls.items()))
    crowd = call_for(call, 4 * CORES, seconds) | {"variant": name}
    return {1: min(alone, key=lambda row: row["median"]), 4 * CORES: crowd}


def latency(case: Case, arguments: argparse.Namespace) -> Iterator[Row]:
    print_row(f"{case}: latency", "median µs", "99th µs", "calls a second", width=16)
    found = {
        (name, threads): isolated(latencies, name, case, threads, arguments.seconds)
        for name in arguments.contestants
        for threads in THREAD_COUNTS
    }
    for count in (1, 4 * CORES):
        for (name, threads), rows in found.items():
            row = rows[count]
            figures = 1e6 * row["median"], 1e6 * row["p99"], row["rate"]
            title = f"  {count} caller(s), {name} ({row['variant']}), {threads} thread(s)"
            print_row(title, *(f"{figure:,.0f}" for figure in figures), width=16)
            yield row | {"contestant": name, "threads": threads, "callers": count}


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", BUSY_LOOP]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def compare_under_load(case: Case, seconds: float, repeats: int) -> dict:
    import lstmfast as lf

    (call,) = warm_calls(OURS, case, CORES).values()

    def run(threads: int, seconds: float) -> Row:
        lf.set_num_threads(threads)
        return call_for(call, 1, seconds)

    with busy_processes(2 * CORES):
        return in_turns({n: partial(run, n) for n in THREAD_COUNTS}, 2 * seconds, repeats)


def load(case: Case, arguments: argparse.Namespace) -> Iterator[Row]:
    print_row(f"{case}: {2 * CORES} busy processes", "mean µs", "worst µs", "over serial", "target")
    found = isolated(compare_under_load, case, arguments.seconds, arguments.repeats)
    for threads, row in found.items():
        figures = f"{1e6 / row['rate']:,.0f}", f"{1e6 * row['worst']:,.0f}"
        ratio = [times(found[1]["rate"] / row["rate"]), "at most 3×"] * (threads > 1)
        print_row(f"  {threads} thread(s)", *figures, *ratio)
        yield row | {"threads": threads}


SMALL, MEDIUM, BATCH = Shape(1, 50, 8, 32), Shape(1, 100, 64, 128), Shape(32, 100, 32, 128)
# One sequence of a wide layer is split by units, so its threads meet at every step.
WIDE = Shape(1, 100, 256, 512)
MEASUREMENTS = {
    "idle": (idle, [SMALL, MEDIUM, BATCH]),
    "callers": (callers, [SMALL, MEDIUM, BATCH]),
    "latency": (latency, [SMALL, MEDIUM, BATCH]),
    "load": (load, [WIDE, BATCH]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench serving", description=__doc__)
    add = parser.add_argument
    add("measurement", choices=[*MEASUREMENTS, "all"])
    add("--shapes", nargs="+", type=Shape.parse, help="each as batch,time,input,hidden[,layers]")
    add("--cell", choices=list(BUILT_IN), default="lstm")
    add("--backend", choices=["auto", "packed", "blas"], default="auto")
    add("--peers", nargs="*", choices=["ort"], default=["ort"], help="with no name, none")
    add("--seconds", type=float, default=1.0, help="scales each measurement (%(default)s)")
    add("--repeats", type=positive, default=5, help="turns in `callers` and `load` (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    arguments = parser.parse_args()
    work = [
        (name, measure, Case(shape, arguments.cell, backend=arguments.backend))
        for name, (measure, shapes) in MEASUREMENTS.items()
        for shape in arguments.shapes or shapes
        if arguments.measurement in (name, "all")
    ]
    cases = list(dict.fromkeys(case for _, measure, case in work if measure in (idle, latency)))
    arguments.contestants = entrants(arguments.peers, cases)
    with Arena(arguments.contestants, 1, seconds=0, repeats=1) as arena:
        machine = describe_machine(arena)
        for case in cases:  # Stops unless they all give the same answers.
            arena.race({name: Entry(name, case) for name in arguments.contestants})
    rows = []
    for name, measure, case in work:
        print()
        rows += [row | {"measurement": name, "case": case} for row in measure(case, arguments)]
    write_json(arguments.json, machine=machine, results=rows)
