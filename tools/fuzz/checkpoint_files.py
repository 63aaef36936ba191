"""`lf.fit` resuming from its checkpoint."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

import lstmfast as lf

from .containers import mutate as mutate
from .trials import may_refuse

X = np.random.default_rng(0).normal(size=(4, 6, 2))
RUNS = {
    "plain": {},
    "windows": {"truncate": 2, "checkpoint_every": 1},
    "validated": {"validation_data": (X, X), "checkpoint_every": 1},
}


class Interruption(lf.Callback):
    is_saved = False

    def on_update(self, run: lf.training.Run, loss: float) -> None:
        if run.epoch == 1 and run.updates % 2 == 0:
            raise KeyboardInterrupt


def train(name: str, path: Path, *callbacks: lf.Callback) -> None:
    model = lf.LSTM(2, 2, recurrent_dropout=0.1, seed=0)
    lf.fit(
        model, X, X, optimizer=lf.Adam(model), epochs=2, batch_size=2, seed=0, progress=False,
        callbacks=[lf.EarlyStopping(), lf.ReduceOnPlateau(), *callbacks], checkpoint_path=path,
        **RUNS[name],
    )  # fmt: skip


def write_samples(folder: Path) -> Iterator[Path]:
    for name in RUNS:
        with contextlib.suppress(KeyboardInterrupt):
            train(name, path := folder / f"{name}.checkpoint", Interruption())
        yield path


def attempt(sample: Path, path: Path, rng: Random) -> None:
    # Training goes on to write the file, and a finding needs it as it was.
    copy = path.with_name("resumed")
    copy.write_bytes(path.read_bytes())
    # Weights may be NaN or huge, or the rest of an epoch empty, and then training says so.
    with (
        contextlib.suppress(FloatingPointError),
        may_refuse(naming="cannot (load|resume)|no target that counts"),
    ):
        train(sample.stem, copy)
