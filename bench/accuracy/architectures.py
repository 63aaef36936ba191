"""Give an LSTM, a GRU and a PyTorch Transformer the same CPU time on a text, on one thread."""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import lstmfast as lf
from bench.accuracy.transformer import HEAD_WIDTH, Transformer
from bench.cases.text import TEXT_CASE, Batch, Text, prepare_text
from bench.harness.arena import positive
from bench.harness.report import print_row, write_json

TURNS = 20
WARM_UP = 0.03


class Recurrent:
    def __init__(self, cell: Any, tokens: int, layers: int, width: int) -> None:
        self.model = lf.Sequential(
            lf.Embedding(tokens, width, seed=0),
            cell(width, width, layers, seed=1),
            lf.Dense(width, tokens, seed=2),
        )
        self.optimizer, self.state = lf.Adam(self.model, clip_norm=1.0), None
        self.size = sum(array.size for array in self.model.parameters().values())

    def learn(self, batch: Batch, lr: float, is_first: bool) -> None:
        logits, self.state, backward = self.model.forward(
            batch[0], None if is_first else self.state
        )
        self.optimizer.lr = lr
        self.optimizer.step(backward(lf.losses.cross_entropy(logits, batch[1])[1])[2])

    def validate(self, rows: Batch) -> float:
        return lf.evaluate(self.model, *rows, loss="cross_entropy", truncate=256)


def train(learner: Any, text: Text, seconds: float, peak_lr: float) -> Iterator[int]:
    """Yields the updates so far after each turn. The rate rises and falls with the CPU time."""
    batches, spent, updates = itertools.cycle(enumerate(text.training)), 0.0, 0
    for turn in range(1, TURNS + 1):
        while (done := spent / seconds) < turn / TURNS:
            (position, batch), began = next(batches), time.process_time()
            learner.learn(batch, peak_lr * min(done / WARM_UP, 1 - done), not position)
            spent, updates = spent + time.process_time() - began, updates + 1
        yield updates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench architectures", description=__doc__)
    kinds = ["lstm", "gru", "transformer"]
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    add("--models", nargs="+", choices=kinds, default=kinds)
    add("--seconds", type=float, default=60, help="of CPU time for each model (%(default)s)")
    add("--layers", type=positive, default=2)
    add("--widths", type=positive, nargs=2, default=[128, 64], metavar=("RECURRENT", "TRANSFORMER"))
    add("--lr", type=float, default=8e-3, help="at its peak (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results here")
    options = parser.parse_args()
    if not options.seconds > 0 or options.widths[1] % HEAD_WIDTH:
        parser.error(f"expected positive --seconds, and a Transformer's width in {HEAD_WIDTH}s")
    try:
        text = prepare_text(options.text.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{options.text}: {error}") from None

    lf.set_num_threads(1)
    torch.set_num_threads(1)
    sizes = len(text.embedding), options.layers
    learners = {
        name: Transformer(*sizes, options.widths[1], TEXT_CASE.shape.time)
        if name == "transformer"
        else Recurrent(getattr(lf, name.upper()), *sizes, options.widths[0])
        for name in options.models
    }
    # In turns, so that all meet the same conditions on the machine.
    runs = [train(learner, text, options.seconds, options.lr) for learner in learners.values()]
    *_, updates = zip(*runs, strict=True)
    print_row(f"{options.seconds:g} CPU-seconds each", "parameters", "updates", "loss")
    rows = []
    for (name, learner), count in zip(learners.items(), updates, strict=True):
        loss = learner.validate(text.validation)
        print_row(name, f"{learner.size:,}", f"{count:,}", f"{loss:.3f}")
        rows.append({"model": name, "parameters": learner.size, "updates": count, "loss": loss})
    write_json(options.json, results=rows)
