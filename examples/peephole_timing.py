"""Peepholes on a timing task: after a pulse, wait as many steps as its height says, then fire.

The cell state can count the steps, but without peepholes the gates see it only through h, which
the output gate and tanh have squashed. The score is the share of sequences timed to the very step.
"""

import numpy as np
from experiment import draw_curves, read_options, train
from matplotlib import pyplot

import lstmfast as lf
from lstmfast import plots

STEPS, SHORTEST, LONGEST, LR = 50, 10, 30, 0.01


def timing(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """(size, STEPS, 1) pulses, and the (size, STEPS, 1) spikes that should follow them."""
    rows, starts = np.arange(size), rng.integers(10, size=size)
    delays = rng.integers(SHORTEST, LONGEST + 1, size)
    pulses, spikes = np.zeros((2, size, STEPS, 1), np.float32)
    pulses[rows, starts, 0] = delays / SHORTEST
    spikes[rows, starts + delays] = 1
    return pulses, spikes


def loss(logits: np.ndarray, spikes: np.ndarray) -> tuple[float, np.ndarray]:
    """Cross-entropy, with the steps as the classes."""
    value, gradient = lf.losses.cross_entropy(logits[..., 0], spikes[..., 0].argmax(axis=1))
    return value, gradient[..., None]


def score(logits: np.ndarray, spikes: np.ndarray) -> float:
    return loss(logits, spikes)[0]


def on_time(model: lf.Layer) -> float:
    pulses, spikes = timing(np.random.default_rng(0), 2000)
    return float(np.mean(model(pulses)[0].argmax(axis=1) == spikes.argmax(axis=1)))


def build(units: int, peephole: str | None, seed: int) -> lf.Sequential:
    lstm = lf.LSTM(1, units, peephole=peephole, forget_bias=3, seed=seed)
    return lf.Sequential(lstm, lf.Dense(units, 1, seed=seed))


if __name__ == "__main__":
    options = read_options(__doc__, updates=4000, seeds=5)
    figure, panels = pyplot.subplots(1, 4, figsize=(11, 3.5), sharey=True, layout="constrained")
    trained = {}
    for units, axes in zip((1, 2, 4, 16), panels, strict=True):
        for peephole in (None, "diagonal", "full"):
            models = trained[units, peephole] = [
                build(units, peephole, seed) for seed in range(options.seeds)
            ]
            curves = [
                train(model, timing, loss, score, LR, options.updates, seed)[0]
                for seed, model in enumerate(models)
            ]
            shares = " ".join(f"{on_time(model):4.0%}" for model in models)
            print(f"{units:2} units, peephole={peephole!s:8} on time: {shares}", flush=True)
            draw_curves(axes, f"peephole={peephole}", curves)
        axes.set(title=f"hidden_size={units}", yscale="log")
    panels[0].set_ylabel("validation cross-entropy")
    panels[0].legend()
    figure.savefig(options.output / "peephole_timing.png", dpi=80)

    pulse = timing(np.random.default_rng(0), 1)[0][0]
    figure = plots.gates(trained[4, "diagonal"][0], pulse)
    figure.savefig(options.output / "peephole_gates.png", dpi=70)
