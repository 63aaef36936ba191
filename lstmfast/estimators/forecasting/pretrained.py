"""The network that comes with the package. tools/pretraining makes it."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from ...layers import LSTM
from .features import STEP_FEATURES
from .network import Network

WEIGHTS = Path(__file__).with_name("pretrained.safetensors")
HIDDEN_SIZE, LAYERS = 96, 2


@functools.cache
def read(path: Path = WEIGHTS) -> Network:
    """The file is read on first use. All callers share the result, so none may train it."""
    rng, saved = np.random.default_rng(0), load_file(path)
    network = Network.around(LSTM(STEP_FEATURES, HIDDEN_SIZE, LAYERS, seed=rng), rng)
    for role, part in network._asdict().items():
        part.load_parameters({name: saved[f"{role}.{name}"] for name in part.parameters()})
    return network


def write(network: Network, path: Path) -> None:
    """In half precision, which changes no score in its first three digits."""
    weights = {
        f"{role}.{name}": weight.astype(np.float16)
        for role, part in network._asdict().items()
        for name, weight in part.parameters().items()
    }
    save_file(weights, path)
