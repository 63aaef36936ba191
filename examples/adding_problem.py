"""The adding problem: add the two marked numbers of a sequence of 500, one from each half.

Always answering 1 has a squared error of 1/6. To do better, a model must carry a number across
hundreds of steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from experiment import draw_curves, read_options, train
from matplotlib import pyplot

import lstmfast as lf
from lstmfast import plots

STEPS, UNITS, SOLVED = 500, 32, 0.01


def identity_rnn(*sizes: int, **options: Any) -> lf.RNN:
    """A relu RNN that starts out keeping its state, and adding little to it."""
    rnn = lf.RNN(*sizes, nonlinearity="relu", **options)
    weights = rnn.parameters()
    start = {"weight_hh_l0": np.eye(UNITS), "weight_ih_l0": weights["weight_ih_l0"] / 100}
    rnn.load_parameters(weights | start)
    return rnn


# Each cell with the initialisation that is meant for long gaps, and its learning rate.
CELLS = {
    "LSTM": (partial(lf.LSTM, init="chrono", chrono_steps=STEPS), 0.02),
    "GRU": (partial(lf.GRU, init="chrono", chrono_steps=STEPS), 0.02),
    "RNN": (partial(lf.RNN, init="orthogonal"), 0.002),
    "RNN, relu": (identity_rnn, 0.0001),
    "LSTM, default init": (lf.LSTM, 0.02),
    "GRU, default init": (lf.GRU, 0.02),
}


def adding(
    rng: np.random.Generator, size: int, steps: int = STEPS
) -> tuple[np.ndarray, np.ndarray]:
    """(size, steps, 2) numbers and marks, and their (size, 1) sums."""
    numbers = rng.random((size, steps), np.float32)
    marked = rng.integers([0, steps // 2], [steps // 2, steps], (size, 2))
    marks = np.zeros_like(numbers)
    np.put_along_axis(marks, marked, 1, axis=1)
    return np.stack([numbers, marks], axis=2), (numbers * marks).sum(axis=1, keepdims=True)


def build(cell: Callable, seed: int) -> lf.Sequential:
    recurrent = cell(2, UNITS, return_sequences=False, seed=seed)
    return lf.Sequential(recurrent, lf.Dense(UNITS, 1, seed=seed))


def squared_error(outputs: np.ndarray, targets: np.ndarray) -> float:
    return lf.losses.mse(outputs, targets)[0]


def compare(cells: dict, steps: int, updates: int, seeds: int) -> None:
    """Train each cell, print its results, and plot its first gradients and its curves."""
    task = partial(adding, steps=steps)
    _, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    untrained = {label: build(cell, 0) for label, (cell, _) in cells.items()}
    plots.gradients(untrained, task(np.random.default_rng(0), 64)[0], axes=left)
    for label, (cell, lr) in cells.items():
        runs = [
            train(build(cell, seed), task, lf.losses.mse, squared_error, lr, updates, seed)
            for seed in range(seeds)
        ]
        curves, errors = zip(*runs, strict=True)
        solved = [next((k for k, error in c.items() if error < SOLVED), "never") for c in curves]
        print(f"{label:20} test error", *(f"{error:.5f}" for error in errors), end="; ")
        print(f"updates to {SOLVED}:", *solved, flush=True)
        draw_curves(right, label, curves)
    left.set(title="Before training", ylim=(1e-20, 1))
    right.axhline(1 / 6, color="grey", linestyle=":", zorder=0)
    right.set(title=f"Adding across {steps} steps", yscale="log", ylabel="validation squared error")


if __name__ == "__main__":
    options = read_options(__doc__, updates=2000, seeds=3)
    compare(CELLS, STEPS, options.updates, options.seeds)
    pyplot.savefig(options.output / "adding_problem.png", dpi=80)
