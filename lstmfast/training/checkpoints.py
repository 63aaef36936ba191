"""A run's whole state in a file, and the check that a file belongs to this run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import MALFORMED, Array
from ..storage import read_file, write_file
from .fingerprints import find_difference, fingerprint
from .loop import Run, as_text
from .sweep import Cursor

KIND = "training checkpoint"
# In a model's text from 0.1.0, which took a dropout on one layer and ignored it.
UNUSED_DROPOUT = re.compile(r"(num_layers=1(?:, \w+=(?:True|False))*), dropout=[^,)]+")
# The settings that a file of 0.1.0 lacks.
BEFORE_GRAPHS = {"loss_weights": "{}", "metrics": "[]"}


class Checkpoints:
    """Rank 0 alone reads and writes the file, which also holds what is each other rank's own."""

    def __init__(
        self, run: Run, path: str | os.PathLike[str], every: int | None, seed: object
    ) -> None:
        self.run, self.path, self.every = run, Path(path), every
        # Better to learn of this now than after the first epoch.
        if not run.rank and not self.path.parent.is_dir():
            raise FileNotFoundError(f"checkpoint_path must be in a folder that exists, got {path}")
        self.settings = _settings(run, seed)
        self.fingerprint = fingerprint(run.source.parts())
        if run.validation is not None:
            validation = fingerprint(run.validation.parts())
            self.fingerprint |= {f"validation_data's {k}": sums for k, sums in validation.items()}
            # A loader's values cannot be read here, but its length tells most others from it.
            if count := run.validation.describe().get("number of batches"):
                self.fingerprint["validation_data"] = np.array([count])

    def resume(self) -> None:
        """Put the run where the file left it, if there is a file."""
        run, content = self.run, None
        if not run.rank and self.path.exists():
            content = read_file(self.path, KIND)
        if (content := run.ranks.share(content)[0]) is None:
            return
        weights, optimizer = run.model.parameters(), run.optimizer.state()
        try:
            saved = _join(*content)
            parts = [saved, *saved.get("other ranks", ())]
            if not (reason := self._mismatch(parts)):
                run.load_state(parts[run.rank]["run"], saved["run"])
        except MALFORMED as error:
            run.model.load_parameters(weights)
            run.optimizer.load_state(optimizer)
            raise self._refusal(f"it is damaged or of another version ({error!r:.300})") from error
        if reason:
            raise self._refusal(reason)

    def _mismatch(self, parts: list[Any]) -> str | None:
        """Why the file, which has a part for each rank, is not this run's."""
        run = self.run
        if len(parts) != run.ranks.size:
            return f"its number of ranks is {len(parts)}, and this run's is {run.ranks.size}"
        own = parts[run.rank]
        settings = BEFORE_GRAPHS | own["settings"]
        settings |= {"model": UNUSED_DROPOUT.sub(r"\1", own["settings"]["model"])}
        for name, value in self.settings.items():
            if (theirs := settings.get(name)) != value:
                return f"its {name} is {theirs}, and this run's is {value}"
        if "fingerprint" in own:
            if argument := find_difference(self.fingerprint, own["fingerprint"]):
                return f"it was trained with other values of {argument}"
        # A file of 0.1.0. Loosely, as another machine may round the data's preparation differently.
        elif not np.allclose(own["probe"], run.source.probe(), rtol=1e-4, atol=0, equal_nan=True):
            return "it was trained on other values of x or y"
        position = own["run"]["position"]
        begun = position["epoch"] + Cursor(**position["cursor"]).has_moved
        if begun > run.epochs:
            return f"it has reached epoch {begun}, and epochs is {run.epochs}"
        return None

    def save(self, epoch_ended: bool) -> None:
        run = self.run
        if epoch_ended or (self.every and run.updates % self.every == 0):
            own = {"settings": self.settings, "fingerprint": self.fingerprint, "run": run.state()}
            others = run.ranks.share(own if run.rank else None)[1:]
            if not run.rank:
                arrays: dict[str, Array] = {}
                write_file(self.path, KIND, _split(own | {"other ranks": others}, arrays), arrays)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"cannot resume from {self.path}: {reason}. To start afresh, delete the file or "
            "choose another checkpoint_path"
        )


def _settings(run: Run, seed: object) -> dict[str, str]:
    """All that decides the weights, besides the number of epochs."""
    validation = {} if run.validation is None else run.validation.describe()
    settings = {
        **run.settings(),
        "kind of data": type(run.source).__name__,
        **run.source.describe(),
        "validation_data": validation.get("shape of x", bool(validation)),
        "seed": int(seed) if isinstance(seed, int | np.integer) else None,
        "checkpoint": run.recompute,
        "callbacks": [(type(c).__name__, c.config()) for c in run.callbacks if c.is_saved],
    }
    return as_text(settings)


def _split(value: Any, arrays: dict[str, Array]) -> Any:
    """What JSON can hold of a nested value. Its arrays go to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": {key: _split(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_split(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _join(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [_join(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    return {key: _join(item, arrays) for key, item in value["dict"].items()}
