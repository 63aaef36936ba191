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


def on_time(logits: np.ndarray, spikes: np.ndarray) -> float:
    return float(np.mean(logits.argmax(axis=1) == spikes.argmax(axis=1)))


if __name__ == "__main__":
    options = read_options(__doc__, updates=4000, seeds=5)
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    shown = None
    for units, axes in zip((4, 16), panels, strict=True):
        for peephole in (None, "diagonal", "full"):
            runs = []
            for seed in range(options.seeds):
                lstm = lf.LSTM(1, units, peephole=peephole, forget_bias=3, seed=seed)
                model = lf.Sequential(lstm, lf.Dense(units, 1, seed=seed))
                runs.append(train(model, timing, loss, on_time, LR, options.updates, seed))
                if peephole and shown is None:
                    shown = model
            curves, scores = zip(*runs, strict=True)
            label = f"peephole={peephole}"
            print(
                f"{units:2} units, {label:18} on time:", *(f"{s:.0%}" for s in scores), flush=True
            )
            draw_curves(axes, label, curves)
        axes.set_title(f"{units} units")
    panels[0].set_ylabel("share of validation spikes on time")
    panels[1].legend()
    figure.savefig(options.output / "peephole_timing.png", dpi=80)

    pulse = timing(np.random.default_rng(0), 1)[0][0]
    plots.gates(shown, pulse).savefig(options.output / "peephole_gates.png", dpi=70)
