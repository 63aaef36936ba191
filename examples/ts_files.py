"""Reads the .ts files of the UCR, UEA and Monash archives, as aeon and sktime ship them."""

from pathlib import Path

import numpy as np


def read_ts(folder: Path, split: str) -> tuple[list[np.ndarray], np.ndarray]:
    """The (time, channels) series of `folder/<its name>_<split>.ts`, and their targets as text."""
    lines = (folder / f"{folder.resolve().name}_{split}.ts").read_text(encoding="utf-8")
    series, targets = [], []
    for line in lines.splitlines():
        if line.strip() and line[0] not in "#@%":
            *channels, target = line.strip().split(":")
            series.append(np.array([channel.split(",") for channel in channels], float).T)
            targets.append(target)
    return series, np.array(targets)
