"""Trains the forecaster's packaged network: python -m tools.pretraining

It takes about 11 minutes on one core. The same seed, build and processor give the same weights.
"""

import argparse
import pickle
import time
from pathlib import Path

import numpy as np

import lstmfast as lf
from lstmfast.estimators.forecasting.features import STEP_FEATURES
from lstmfast.estimators.forecasting.network import Network
from lstmfast.estimators.forecasting.pretrained import HIDDEN_SIZE, LAYERS, WEIGHTS, write

from .curriculum import draw_lesson
from .soap import Soap

UPDATES, LEARNING_RATE, WEIGHT_DECAY = 10_000, 2e-3, 0.03
# The rate rises over so many updates, and falls over this share of them at the end.
WARMUP, COOLING = 100, 0.4
REPORT_EVERY = 500


def pretrain(updates: int, seed: int, checkpoint: Path | None) -> Network:
    rng = np.random.default_rng(seed)
    network = Network.around(lf.LSTM(STEP_FEATURES, HIDDEN_SIZE, LAYERS, seed=rng), rng)
    optimizers = [Soap(part, WEIGHT_DECAY, HIDDEN_SIZE) for part in network]
    if checkpoint and checkpoint.exists():
        network, optimizers, rng = pickle.loads(checkpoint.read_bytes())
    total = 0.0
    for update in range(optimizers[0].steps + 1, updates + 1):
        share = min(update / WARMUP, 1, (updates + 1 - update) / (COOLING * updates))
        loss, gradients = draw_lesson(rng).learn(network, rng)
        for optimizer, own in zip(optimizers, gradients, strict=True):
            optimizer.step(own, share * LEARNING_RATE)
        total += loss
        if update % REPORT_EVERY == 0:
            mean, total, seconds = total / REPORT_EVERY, 0.0, time.process_time()
            print(f"update {update}: loss {mean:.4f}, {seconds:.0f} CPU seconds", flush=True)
            if checkpoint:
                checkpoint.write_bytes(pickle.dumps((network, optimizers, rng)))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    parser.add_argument(
        "--checkpoint", type=Path, help="a file to keep the run in, and resume from"
    )
    arguments = parser.parse_args()
    lf.set_num_threads(1)
    write(pretrain(arguments.updates, arguments.seed, arguments.checkpoint), arguments.output)


if __name__ == "__main__":
    main()
