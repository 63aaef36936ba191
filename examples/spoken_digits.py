"""Read strings of spoken digits with a bidirectional LSTM and CTC.

The data is the Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0): the folder
recordings/ of https://github.com/Jakobovski/free-spoken-digit-dataset, or a tar archive of it. One
speaker's clips are joined into strings. Takes 0 to 4 are the test set, and 5 and 6 validate.
"""

import functools
import io
import itertools
import re
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from experiment import data_parser, read_data_options
from matplotlib.figure import Figure
from scipy.io import wavfile

import lstmfast as lf

Clip = tuple[str, int, np.ndarray]  # The speaker, the digit and the sound.

RATE, WINDOW, HOP, MELS, FRAMES_A_STEP = 8000, 200, 80, 40, 3
BLANK, DIGITS_A_STRING, BATCH_SIZE = 10, 5, 8
# Triangles over the spectrum's bins, evenly spaced on the mel scale.
EDGES = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), MELS + 2))
FILTERS = np.array(
    [np.interp(np.fft.rfftfreq(256, 1 / RATE), EDGES[k : k + 3], [0, 1, 0]) for k in range(MELS)]
)


def read_clips(path: Path) -> dict[str, list[Clip]]:
    if path.is_dir():
        files = {file.name: file.read_bytes() for file in path.rglob("*.wav")}
    else:
        with tarfile.open(path) as archive:
            files = {
                Path(m.name).name: archive.extractfile(m).read() for m in archive if m.isfile()
            }
    clips = {"training": [], "validation": [], "test": []}
    for name in sorted(files):
        if match := re.fullmatch(r"(\d)_(\w+)_(\d+)\.wav", name):
            take, sound = int(match[3]), wavfile.read(io.BytesIO(files[name]))[1]
            split = "test" if take < 5 else "validation" if take < 7 else "training"
            clips[split].append((match[2], int(match[1]), sound))
    if not all(clips.values()):
        sys.exit(f"{path} must hold files like 3_theo_7.wav, with takes 0-4, 5-6 and 7 or more")
    return clips


def features(sound: np.ndarray) -> np.ndarray:
    """Standardised log-mel frames, several to a step."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW)
    mels = np.log(np.abs(np.fft.rfft(frames, 256)) ** 2 @ FILTERS.T + 1)
    mels = (mels - mels.mean(axis=0)) / mels.std()
    return mels[: len(mels) // FRAMES_A_STEP * FRAMES_A_STEP].reshape(-1, FRAMES_A_STEP * MELS)


def strings(clips: list[Clip], seed: int, vary: bool = False) -> Iterator[tuple[np.ndarray, list]]:
    """Each clip once, in random strings. `vary` also changes each one's speed and loudness."""
    rng = np.random.default_rng(seed)
    shuffled = sorted((clips[k] for k in rng.permutation(len(clips))), key=lambda clip: clip[0])
    for _, own in itertools.groupby(shuffled, key=lambda clip: clip[0]):
        while chosen := list(itertools.islice(own, DIGITS_A_STRING + rng.integers(-2, 3))):
            sounds = []
            for _, _, sound in chosen:
                speed, gain = rng.uniform((0.88, 0.6), (1.12, 1.6)) if vary else (1, 1)
                times = np.arange(0, len(sound), speed)
                sounds.append(gain * np.interp(times, np.arange(len(sound)), sound))
            yield features(np.concatenate(sounds)), [digit for _, digit, _ in chosen]


def edit_distance(found: np.ndarray, spoken: list[int]) -> int:
    row = list(range(len(spoken) + 1))
    for digit in found:
        above, row = row, [row[0] + 1]
        for k, wanted in enumerate(spoken):
            row.append(min(row[k] + 1, above[k + 1] + 1, above[k] + (digit != wanted)))
    return row[-1]


def report(model: lf.Layer, split: str, clips: list[Clip]) -> None:
    x, y = zip(*(pair for seed in range(5) for pair in strings(clips, seed)), strict=True)
    logits, lengths = model(x)[0], [len(steps) for steps in x]
    searched = [best.labels for (best,) in lf.ctc.beam_search(logits, lengths, blank=BLANK)]
    greedy = lf.ctc.greedy(logits, lengths, blank=BLANK)
    for name, found in ("greedy", greedy), ("beam", searched):
        errors, digits = sum(map(edit_distance, found, y)), sum(map(len, y))
        print(f"{split} digit error, {name}: {errors / digits:.2%} ({errors} of {digits})")


def draw(model: lf.Layer, x: np.ndarray, digits: list[int]) -> Figure:
    figure = Figure((8, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    seconds = len(x) * FRAMES_A_STEP * HOP / RATE
    above.imshow(x.reshape(-1, MELS).T, origin="lower", aspect="auto", extent=(0, seconds, 0, MELS))
    above.set(title=f"spoken: {' '.join(map(str, digits))}", ylabel="mel band")
    probabilities, times = lf.losses.softmax(model(x)[0]), np.linspace(0, seconds, len(x))
    below.plot(times, probabilities[:, :BLANK], label=list("0123456789"))
    below.plot(times, probabilities[:, BLANK], ":", color="grey", label="blank")
    below.set(xlabel="seconds", ylabel="probability")
    figure.legend(loc="outside right center")
    return figure


def main() -> None:
    parser = data_parser(__doc__, "a folder of recordings, or a tar archive", epochs=100)
    parser.add_argument("--test", action="store_true", help="score the test set too")
    options = read_data_options(parser)
    clips = read_clips(options.data)

    def batches(epoch: int) -> Iterator[tuple]:
        """Fresh strings each epoch: the model would learn fixed ones by heart."""
        pairs = list(strings(clips["training"], epoch, vary=True))
        order = np.random.default_rng(epoch).permutation(len(pairs))
        for start in range(0, len(pairs), BATCH_SIZE):
            yield tuple(zip(*(pairs[k] for k in order[start : start + BATCH_SIZE]), strict=True))

    model = lf.Sequential(
        lf.LSTM(FRAMES_A_STEP * MELS, 96, num_layers=2, bidirectional=True, dropout=0.2, seed=0),
        lf.Dropout(0.2),
        lf.Dense(2 * 96, BLANK + 1, seed=1),
    )
    updates = options.epochs * (len(clips["training"]) // (DIGITS_A_STRING * BATCH_SIZE) + 1)
    x, y = zip(*strings(clips["validation"], seed=0), strict=True)
    lf.fit(
        model, batches, loss=functools.partial(lf.losses.ctc, blank=BLANK), seed=0,
        optimizer=lf.Adam(model, lf.schedules.Cosine(5e-3, updates), clip_norm=5.0),
        epochs=options.epochs, validation_data=(x, y), steps_per_epoch=2 if options.quick else None,
    )  # fmt: skip
    for split in ["validation", "test"] if options.test else ["validation"]:
        report(model, split, clips[split])
    draw(model, x[0], y[0]).savefig(options.output / "spoken_digits.png")


if __name__ == "__main__":
    main()
