"""Feed mutated model files to lf.load, fit's checkpoints and the importers.

A file must give a model that works, or a ValueError or TypeError. Anything else is a finding: a
crash, a hang, a large allocation, another exception, or a model that fails or differs from ONNX
Runtime when it is called. A case's number fixes its mutations. Linux only; needs the peers extra.
"""

import argparse
import importlib
import multiprocessing
import random
import resource
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .trials import Refused

TARGETS = ("model", "estimator", "checkpoint", "torch", "onnx", "graph", "keras")
# What one case, a file of a few kilobytes, may take.
CPU_SECONDS, WALL_SECONDS, MEGABYTES = 10, 120, 256


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def work(target: Any, samples: list[Path], path: Path, pipe: Connection) -> None:
    """Runs the cases whose numbers arrive. The timers' signals end the process."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (2 << 30),) * 2)
    allowed = peak_megabytes() + MEGABYTES
    while True:
        rng = random.Random(pipe.recv())
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        sample = rng.choice(samples)
        try:
            target.mutate(sample, path, rng)
            target.attempt(sample, path, rng)
            outcome = "accepted", ""
        except Refused:
            outcome = "refused", ""
        # A panic in a Rust library is no Exception.
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            outcome = kind, f"from {sample.name}\n{traceback.format_exc(-4)[-1500:]}"
        if peak_megabytes() > allowed:
            outcome = "large allocation", f"from {sample.name}: a peak of {peak_megabytes()} MB"
        pipe.send(outcome)


def fuzz(name: str, first: int, seconds: float, folder: Path, kept: Path) -> bool:
    """Whether nothing was found. The first case of each kind of finding is shown and kept."""
    target = importlib.import_module(f".{name}_files", __package__)
    samples, path = sorted(target.write_samples(folder)), folder / "case"
    counts, worker = Counter[str](), None
    deadline = time.monotonic() + seconds
    while not counts or time.monotonic() < deadline:
        if worker is None:
            pipe, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("fork").Process(
                target=work, args=(target, samples, path, theirs), daemon=True
            )
            worker.start()
            theirs.close()
        pipe.send(number := first + counts.total())
        try:
            kind, detail = pipe.recv()
        except EOFError:
            worker.join()
            is_hang = -worker.exitcode in (signal.SIGPROF, signal.SIGALRM)
            kind, detail = "hang" if is_hang else "crash", f"exit code {worker.exitcode}"
        if detail and not counts[kind]:
            kept.mkdir(parents=True, exist_ok=True)
            print(f"--- {kind}: {shutil.copy(path, kept / f'{name}-{number}')} {detail}")
        counts[kind] += 1
        if kind in ("hang", "crash", "large allocation") or time.monotonic() >= deadline:
            worker = worker.kill()
    print(f"{name}: {counts.total()} cases, {dict(counts.most_common())}", flush=True)
    return counts.keys() <= {"accepted", "refused"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="in all; 0 runs one case")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--keep", type=Path, default="build/fuzz", help="for findings' files")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    seconds, clean = arguments.seconds / len(arguments.targets), True
    for name in arguments.targets:
        with tempfile.TemporaryDirectory() as folder:
            clean &= fuzz(name, arguments.first, seconds, Path(folder), arguments.keep)
    raise SystemExit(not clean)


if __name__ == "__main__":
    main()
