"""A handwritten digit slides across a frame: predict the next frame, name the motion, caption it.

The digits are the 1,797 images of 8 × 8 pixels that come with scikit-learn, from the UCI data set
"Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak). Training, validation and
test clips are made from separate images.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits

import lstmfast as lf

SIDE, STEPS, BATCH_SIZE, LR = 24, 7, 16, 0.01
FRAME = (SIDE, SIDE, 1)
MOTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = np.array([*DIGITS, *MOTIONS, "moves"])


class Clips(NamedTuple):
    frames: np.ndarray  # (clips, STEPS, *FRAME)
    motions: np.ndarray
    captions: np.ndarray  # (clips, 3) indices of WORDS


def read_digits(path: Path | None) -> list[np.ndarray]:
    """The training, validation and test images, as rows of 64 pixels and a label."""
    if path:
        rows = np.loadtxt(path, delimiter=",")
    else:
        rows = np.column_stack(load_digits(return_X_y=True))
    rows = np.random.default_rng(0).permutation(rows)
    return np.split(rows, [len(rows) * 7 // 10, len(rows) * 8 // 10])


def make_clips(digits: np.ndarray, count: int, rng: np.random.Generator) -> Clips:
    """Each has one digit, at one or two pixels a step, on any path that stays in the frame."""
    rows, motions = rng.choice(digits, count), rng.integers(len(MOTIONS), size=count)
    velocities = np.array([*MOTIONS.values()])[motions] * rng.integers(1, 3, (count, 1))
    paths = velocities[:, None] * np.arange(STEPS)[:, None]
    paths += rng.integers(-paths.min(1), SIDE - 7 - paths.max(1))[:, None]
    frames = np.zeros((count, STEPS, *FRAME), np.float32)
    for clip, row, path in zip(frames, rows, paths, strict=True):
        for frame, (y, x) in zip(clip, path, strict=True):
            frame[y : y + 8, x : x + 8, 0] = row[:64].reshape(8, 8) / 16
    words = [rows[:, 64].astype(int), np.full(count, len(WORDS) - 1), len(DIGITS) + motions]
    return Clips(frames, motions, np.column_stack(words))


def train(model: lf.Layer, pair: Callable, loss: str, digits: np.ndarray, updates: int) -> None:
    """Adam on fresh clips. `pair` takes a batch's inputs and targets from them."""
    rng = np.random.default_rng(0)
    batches = (pair(make_clips(digits, BATCH_SIZE, rng)) for _ in range(updates))
    optimizer = lf.Adam(model, lr=lf.schedules.Cosine(LR, updates), clip_norm=1.0)
    lf.fit(model, batches, loss=loss, optimizer=optimizer, seed=0, progress=False)


def size_of(model: lf.Layer) -> int:
    return sum(weight.size for weight in model.parameters().values())


def convolutional_predictor() -> lf.Layer:
    lstm = lf.ConvLSTM(FRAME, 16, seed=0)
    return lf.Sequential(lstm, lf.Conv2D(lstm.output_shape, 1, seed=0))


def dense_predictor(units: int) -> lf.Layer:
    return lf.Sequential(
        lf.Flatten(FRAME), lf.LSTM(SIDE**2, units, seed=0), lf.Dense(units, SIDE**2, seed=0)
    )


def classifier() -> lf.Layer:
    lstm = lf.ConvLSTM(FRAME, 8, return_sequences=False, seed=0)
    pool = lf.SpatialPool(lstm.output_shape, "max")
    return lf.Sequential(lstm, pool, lf.Dense(8, len(MOTIONS), seed=0))


def captioner() -> lf.Seq2Seq:
    strokes = lf.Conv2D(FRAME, 16, kernel_size=5, seed=0)
    halve = lf.SpatialPool(strokes.output_shape, "max", size=2)
    lstm = lf.ConvLSTM(halve.output_shape, 32, seed=0)
    pool = lf.SpatialPool(lstm.output_shape, "max")
    encoder = lf.Sequential(strokes, halve, lf.Activation("relu"), lstm, pool)
    return lf.Seq2Seq(encoder, lf.LSTM(16, 64, seed=0), len(WORDS), attention="bilinear", seed=0)


def predict(model: lf.Layer, digits: np.ndarray, updates: int, x: np.ndarray) -> np.ndarray:
    """Train a predictor, and give its guess at each frame of `x` after the first."""

    def pair(clips: Clips) -> tuple[np.ndarray, np.ndarray]:
        following = clips.frames[:, 1:].reshape(BATCH_SIZE, STEPS - 1, *model.output_shape or [-1])
        return clips.frames[:, :-1], following

    train(model, pair, "mse", digits, updates)
    return model(x[:, :-1])[0].reshape(x[:, 1:].shape)


def error(guesses: np.ndarray, frames: np.ndarray) -> float:
    """Squared error a frame, from the third on: it takes two to show the motion."""
    return float(np.square(guesses[:, 1:] - frames[:, 2:]).sum((2, 3, 4)).mean())


def draw(rows: dict[str, np.ndarray], title: str, path: Path) -> None:
    figure, panels = pyplot.subplots(len(rows), figsize=(8, 1.1 * len(rows)), layout="constrained")
    for axes, (name, frames) in zip(panels, rows.items(), strict=True):
        framed = np.pad(frames[..., 0], [(0, 0), (0, 0), (0, 1)], constant_values=0.3)
        axes.imshow(np.hstack(framed), cmap="gray_r", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="UCI's optdigits.tes, or one like it")
    parser.add_argument("--quick", action="store_true", help="a few updates, to see that it runs")
    parser.add_argument("--validation", action="store_true", help="score these, not the test clips")
    parser.add_argument("--output", type=Path, default="build", help="the folder for the plot")
    options = parser.parse_args()
    updates, count = (4, 8) if options.quick else (1000, 1000)
    digits, validation, test = read_digits(options.data)
    held = make_clips(validation if options.validation else test, count, np.random.default_rng(1))

    convolutional = convolutional_predictor()
    units = next(n for n in range(1, 99) if size_of(dense_predictor(n)) >= size_of(convolutional))
    guesses = {"the last frame": held.frames[:, :-1]}
    print(f"the last frame: error {error(held.frames[:, :-1], held.frames):.2f}")
    for name, model in [
        (f"LSTM of {units} units", dense_predictor(units)),
        ("LSTM of 256 units", dense_predictor(256)),
        ("ConvLSTM", convolutional),
    ]:
        guesses[name] = predict(model, digits, updates, held.frames)
        print(f"{name}: error {error(guesses[name], held.frames):.2f}, {size_of(model):,} weights")

    model = classifier()
    train(model, lambda c: (c.frames, c.motions), "cross_entropy", digits, updates // 4)
    print(f"motions named: {np.mean(model(held.frames)[0].argmax(1) == held.motions):.1%}")

    model = captioner()
    train(model, lambda c: (c.frames, c.captions), "cross_entropy", digits, updates)
    captions = model.decode(held.frames, max_length=5).tokens
    print(f"captions right: {np.mean([*map(np.array_equal, captions, held.captions)]):.1%}")

    rows = {"the next frame": held.frames[0, 1:]} | {k: v[0] for k, v in guesses.items()}
    draw(rows, f"“{' '.join(WORDS[captions[0]])}”", options.output / "moving_digits.png")
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
