"""What the experiments share: their options, a training loop, and learning curves over seeds."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import lstmfast as lf

# A task makes that many fresh sequences and their targets.
Task = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
Score = Callable[[np.ndarray, np.ndarray], float]

BATCH_SIZE = 32
CHECKS = 40


def read_options(description: str | None, updates: int, seeds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--updates", type=int, default=updates, help="of each run (%(default)s)")
    parser.add_argument("--seeds", type=int, default=seeds, help="runs of each model (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="a few updates, to see that it runs")
    parser.add_argument("--output", type=Path, default="build", help="the folder for the plots")
    options = parser.parse_args()
    if options.quick:
        options.updates, options.seeds = 2, 1
    if min(options.updates, options.seeds) < 1:
        parser.error("--updates and --seeds must be at least 1")
    options.output.mkdir(parents=True, exist_ok=True)
    return options


def data_parser(description: str | None, data: str, epochs: int) -> argparse.ArgumentParser:
    """The options of an example that trains on a public data set."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--epochs", type=int, default=epochs, help="at most (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="a few updates, to see that it runs")
    parser.add_argument("--output", type=Path, default="build", help="the folder for the results")
    return parser


def read_data_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if not options.data.exists():
        parser.error(f"{options.data} does not exist; --help says where the data comes from")
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    options.epochs = 1 if options.quick else options.epochs
    options.output.mkdir(parents=True, exist_ok=True)
    return options


def train(
    model: lf.Layer, task: Task, loss: Callable, score: Score, lr: float, updates: int, seed: int
) -> tuple[dict[int, float], float]:
    """Adam on fresh batches. Gives the validation score by update, and the final test score."""
    rng, validation_rng, test_rng = np.random.default_rng(seed).spawn(3)
    optimizer = lf.Adam(model, lr=lf.schedules.Cosine(lr, updates), clip_norm=1.0)
    validation_x, validation_y = task(validation_rng, 256)
    curve = {}
    for update in range(1, updates + 1):
        x, y = task(rng, BATCH_SIZE)
        outputs, _, backward = model.forward(x)
        optimizer.step(backward(loss(outputs, y)[1], input_grad=False)[2])
        if update % max(updates // CHECKS, 1) == 0:
            curve[update] = score(model(validation_x)[0], validation_y)
    test_x, test_y = task(test_rng, 2000)
    return curve, score(model(test_x)[0], test_y)


def draw_curves(axes: Axes, label: str, curves: list[dict[int, float]]) -> None:
    """Every seed's curve, in one colour."""
    colour = None
    for curve in curves:
        (line,) = axes.plot(
            list(curve), list(curve.values()), color=colour, lw=1, label=None if colour else label
        )
        colour = line.get_color()
    axes.set_xlabel("updates")
