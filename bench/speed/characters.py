"""Train a 2 × 128 character model in lstmfast and PyTorch, from the same weights and batches."""

import argparse
from pathlib import Path
from typing import NamedTuple

from bench.cases.text import TEXT_CASE, Text, prepare_text
from bench.contestants import OURS, entrants
from bench.harness.arena import Arena, add_run_arguments, positive
from bench.harness.report import describe_machine, print_row, times, write_json


class Point(NamedTuple):
    step: int
    seconds: float  # Of training alone; validation is off the clock.
    loss: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench characters", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    add("--target", type=float, default=1.65, help="validation loss to stop at (%(default)s nats)")
    add("--steps", type=positive, default=2500, help="the most steps to take (%(default)s)")
    add("--every", type=positive, default=50, help="steps between validations (%(default)s)")
    add("--peers", nargs="*", choices=["pytorch"], default=["pytorch"])
    add("--precision", choices=["mixed"], help="for lstmfast")
    add_run_arguments(parser)
    return parser.parse_args()


def train(
    arena: Arena, text: Text, target: float, steps: int, every: int, precision: str | None
) -> dict[str, list[Point]]:
    """Train the models in turns, until all have reached the target."""
    for worker in arena.workers.values():
        worker.request("adopt", "model", "character_model", text, precision)
    curves: dict[str, list[Point]] = {name: [] for name in arena.workers}
    for done in range(0, steps, every):
        count = min(every, steps - done)
        for name, curve in curves.items():
            seconds = count * arena.workers[name].request("sample", "model", count)
            loss = float(arena.workers[name].request("results", "model")["loss"])
            curve.append(Point(done + count, seconds + (curve[-1].seconds if curve else 0), loss))
        latest = (
            f"{curve[-1].loss:.4f} at {curve[-1].seconds:5.1f} s" for curve in curves.values()
        )
        print_row(f"step {done + count}", *latest, width=20)
        if all(arrival(curve, target) for curve in curves.values()):
            break
    return curves


def arrival(curve: list[Point], target: float) -> Point | None:
    return next((point for point in curve if point.loss <= target), None)


def summarize(curves: dict[str, list[Point]], target: float) -> None:
    arrivals = {name: arrival(curve, target) for name, curve in curves.items()}
    for name, point in arrivals.items():
        outcome = f"at step {point.step}, after {point.seconds:.1f} s" if point else "not reached"
        print(f"{name}: loss {target} {outcome}")
    if "pytorch" not in curves:
        return
    ours, theirs = curves[OURS], curves["pytorch"]
    gap = max(abs(a.loss - b.loss) for a, b in zip(ours, theirs, strict=True))
    print(f"widest gap between the curves: {gap:.5f} nats")
    print(f"PyTorch's time over ours, a step: {times(theirs[-1].seconds / ours[-1].seconds)}")
    if (first := arrivals[OURS]) and (second := arrivals["pytorch"]):
        print(f"PyTorch's time over ours, to the target: {times(second.seconds / first.seconds)}")


def main() -> None:
    arguments = parse_arguments()
    try:
        text = prepare_text(arguments.text.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{arguments.text}: {error}") from None
    runs = []
    for threads in arguments.threads:
        with Arena(entrants(arguments.peers, [TEXT_CASE]), threads) as arena:
            machine = describe_machine(arena)
            print_row(f"{threads} thread(s), validation loss", *arena.workers, width=20)
            curves = train(
                arena, text, arguments.target, arguments.steps, arguments.every, arguments.precision
            )
        summarize(curves, arguments.target)
        points = {name: [point._asdict() for point in curve] for name, curve in curves.items()}
        runs.append({"threads": threads, "curves": points})
    write_json(arguments.json, machine=machine, runs=runs)
