"""Time a classifier's whole `fit` against the same model in PyTorch, and `predict`'s overhead."""

import argparse
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import lstmfast as lf
from bench.arena import Arena, Timing, add_run_arguments, positive
from bench.contestants import OURS, entrants
from bench.report import describe_machine, microseconds, print_row, times, write_json
from bench.text import TEXT_CASE
from lstmfast.estimators import LSTMClassifier

SAMPLES, BATCH, CLASSES = 256, 16, 5


class Job(NamedTuple):
    steps: int
    channels: int
    hidden: int
    cell: str = "lstm"
    ragged: bool = False

    def __str__(self) -> str:
        shape = f"{'up to ' * self.ragged}{self.steps} × {self.channels}"
        return f"{shape}, {self.cell.upper()} {self.hidden}"

    def data(self) -> tuple[Any, np.ndarray]:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((SAMPLES, self.steps, self.channels))
        if self.ragged:
            X = [x[: rng.integers(self.steps // 4, self.steps + 1)] for x in X]
        return X, rng.integers(CLASSES, size=SAMPLES)


JOBS = [
    Job(24, 1, 32),
    Job(100, 6, 64),
    Job(400, 1, 64),
    Job(100, 6, 128),
    Job(29, 12, 64, ragged=True),
    Job(100, 6, 64, "gru"),
]


def in_turns(
    arena: Arena, entries: list[tuple[str, str]], calls: int, repeats: int
) -> list[Timing]:
    """Time each (contestant, label)."""
    timings = [Timing(label, None, []) for _, label in entries]
    for _ in range(repeats):
        for (name, label), timing in zip(entries, timings, strict=True):
            timing.samples.append(arena.workers[name].request("sample", label, calls, calls // 5))
    return timings


def race(arena: Arena, job: Job, epochs: int, repeats: int) -> dict[str, Timing]:
    X, y = job.data()
    options = {"hidden_size": job.hidden, "cell": job.cell, "batch_size": BATCH, "random_state": 0}
    fitted = LSTMClassifier(**options, epochs=1).fit(X, y)
    # PyTorch gets its inputs scaled and patched, off the clock.
    x, lengths = fitted._inputs(fitted._read_fitted(X), np.arange(SAMPLES))
    weights = [lf.to_torch_state_dict(fitted.model_[index]) for index in (0, -1)]
    settings = fitted.get_params() | {"epochs": epochs}
    ours, theirs = arena.workers[OURS], arena.workers["pytorch"]
    ours.request("adopt", "fit", "method_call", LSTMClassifier(**settings), "fit", (X, y))
    ours.request("adopt", "predict", "method_call", fitted, "predict", (X[:1],))
    ours.request("adopt", "model", "method_call", fitted.model_, "__call__", (x[:1, : lengths[0]],))
    weights = [{name: tensor.numpy() for name, tensor in part.items()} for part in weights]
    theirs.request("adopt", "fit", "classifier_fit", settings, weights, x, lengths, y)
    found = theirs.request("results", "fit")["probabilities"]
    if not (error := np.abs(found - fitted.predict_proba(X)).max()) < 2e-4:
        raise RuntimeError(f"{job}: PyTorch's model differs by {error:.1e}")

    fits = in_turns(arena, [(OURS, "fit"), ("pytorch", "fit")], 1, repeats)
    calls = in_turns(arena, [(OURS, "predict"), (OURS, "model")], 100, repeats)
    return dict(zip((OURS, "pytorch", "predict", "model"), fits + calls, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.estimators", description=__doc__)
    add = parser.add_argument
    add("--epochs", type=positive, default=8, help="of 16 updates each (%(default)s)")
    add("--repeats", type=positive, default=3, help="turns for each measurement (%(default)s)")
    add_run_arguments(parser)
    arguments, runs = parser.parse_args(), []
    for threads in arguments.threads:
        with Arena(entrants(["pytorch"], [TEXT_CASE]), threads) as arena:
            machine, ratios = describe_machine(arena), []
            titles = "fit", "PyTorch", "ratio", "predict", "overhead"
            print_row(f"{threads} thread(s), µs", *titles, width=16)
            for job in JOBS:
                found = race(arena, job, arguments.epochs, arguments.repeats)
                ratios.append(found["pytorch"].median / found[OURS].median)
                overhead = 1e6 * (found["predict"].median - found["model"].median)
                print_row(
                    str(job), microseconds(found[OURS]), microseconds(found["pytorch"]),
                    times(ratios[-1]), microseconds(found["predict"]), f"{overhead:.0f}", width=16,
                )  # fmt: skip
                runs.append({"threads": threads, **job._asdict(), "timings": found})
        print(f"fit: mean {times(geometric_mean(ratios))}, lowest {times(min(ratios))}")
    write_json(arguments.json, machine=machine, runs=runs)


if __name__ == "__main__":
    main()
