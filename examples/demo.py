"""Train a character model on a text for a while, then let it write."""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np

import lstmfast as lf

ROWS, WINDOW = 32, 64
HELD_OUT = 0.1
# More than this would only slow the validation down.
MOST_HELD_OUT = 50_000
SHORTEST_TEXT = 2000
REPORTS = 10
PEAK_LR = 8e-3


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # Several topics quote the same paragraphs, which would leak into the held-out part.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} must be UTF-8 text, but byte {error.start} is not: save it as UTF-8")
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"{path} must have at least {SHORTEST_TEXT:,} characters, got {len(text):,}")
    return text


def tokenize(text: str) -> tuple[list[str], np.ndarray]:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    present = np.zeros(sys.maxunicode + 1, bool)
    present[codes] = True
    ranks = np.cumsum(present, dtype=np.int32) - 1
    return list(map(chr, np.flatnonzero(present))), ranks[codes]


def as_rows(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Characters and the ones that follow them, as long rows to be read side by side."""
    rows = min(ROWS, len(tokens) // WINDOW)
    used = (len(tokens) - 1) // rows * rows
    return tokens[:used].reshape(rows, -1), tokens[1 : used + 1].reshape(rows, -1)


class Coach(lf.Callback):
    """Trains by the clock: lowers the rate, reports, stops, and keeps the best weights."""

    def __init__(self, seconds: float, x: np.ndarray, held_out: tuple[np.ndarray, np.ndarray]):
        self.seconds, self.shape, self.held_out = seconds, x.shape, held_out
        self.best_loss, self.best_weights = math.inf, {}
        self.reports, self.characters, self.training_seconds = 0, 0, 0.0

    def on_start(self, run: lf.training.Run) -> None:
        print("seconds  updates  validation loss  characters a second")
        self.began = time.perf_counter()
        self.report(run)

    def on_epoch_start(self, run: lf.training.Run) -> None:
        self.column = 0

    def on_update(self, run: lf.training.Run, loss: float) -> None:
        self.characters += self.shape[0] * min(WINDOW, self.shape[1] - self.column)
        self.column += WINDOW
        done = (time.perf_counter() - self.began) / self.seconds
        run.optimizer.lr = PEAK_LR * max(1 - done, 0)
        if done >= min(self.reports / REPORTS, 1):
            self.training_seconds += time.perf_counter() - self.resumed
            self.report(run)
        if done >= 1:
            run.stop()

    def on_end(self, run: lf.training.Run) -> None:
        run.model.load_parameters(self.best_weights)

    def report(self, run: lf.training.Run) -> None:
        loss = lf.evaluate(run.model, *self.held_out, loss="cross_entropy", truncate=WINDOW)
        if loss < self.best_loss:
            self.best_loss, self.best_weights = loss, run.model.parameters()
        rate = f"{self.characters / self.training_seconds:19,.0f}" if self.characters else ""
        self.reports, self.resumed = self.reports + 1, time.perf_counter()
        print(
            f"{self.resumed - self.began:7.1f}  {run.updates:7}  {loss:15.3f}  {rate}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (Python's help topics)")
    parser.add_argument("--seconds", type=float, default=20, help="time to train for (20)")
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < math.inf:
        parser.error(f"--seconds must be a positive number, got {arguments.seconds}")

    alphabet, tokens = tokenize(read_text(arguments.text))
    held_out = min(round(HELD_OUT * len(tokens)), MOST_HELD_OUT)
    x, y = as_rows(tokens[:-held_out])
    model = lf.Sequential(
        lf.Embedding(len(alphabet), 64, seed=0),
        lf.LSTM(64, 128, num_layers=2, dropout=0.1, seed=1),
        lf.Dense(128, len(alphabet), seed=2),
    )
    print(
        f"{len(tokens):,} characters of {len(alphabet)} kinds; the last {held_out:,} are held out"
    )
    print(f"2 x 128 LSTM, {lf.get_config()['isa']}, {lf.get_num_threads()} thread(s)\n")

    coach = Coach(arguments.seconds, x, as_rows(tokens[-held_out:]))
    optimizer = lf.Adam(model, PEAK_LR, clip_norm=1.0)
    try:
        lf.fit(
            model, x, y, loss="cross_entropy", optimizer=optimizer, epochs=sys.maxsize,
            truncate=WINDOW, seed=0, callbacks=[coach], progress=False,
        )  # fmt: skip
    except KeyboardInterrupt:
        print("\nInterrupted. A sample from the weights so far:\n")
    else:
        print(f"\nA sample at the best validation loss, {coach.best_loss:.3f} nats a character:\n")
    sys.stdout.reconfigure(errors="replace")
    sample = lf.generate(model, tokens[-held_out:][:WINDOW], 500, temperature=0.6, seed=0)
    print("".join(alphabet[token] for token in sample))


if __name__ == "__main__":
    main()
