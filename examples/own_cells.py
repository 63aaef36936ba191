"""Two cells that the library does not have, each written as its equations.

Both learn to repeat their input two steps later.
"""

import argparse
from typing import Any

import numpy as np

import lstmfast as lf
from lstmfast import Symbol, ops


def slstm(x: Symbol, h: Symbol, c: Symbol, n: Symbol, m: Symbol) -> tuple[Symbol, ...]:
    """Beck et al., 2024."""
    inputs, units = x.shape[-1], h.shape[-1]
    sums = lf.Dense(inputs, 4 * units)(x) + lf.Dense(units, 4 * units, bias=False)(h)
    return exponential_gates(ops, sums, c, n, m)


def exponential_gates(ops: Any, sums: Any, c: Any, n: Any, m: Any) -> tuple[Any, ...]:
    """The sLSTM's next states, in any library's `ops`. m keeps the gates from overflowing."""
    i, f, z, o = ops.split(sums, 4)
    kept = ops.log_sigmoid(f) + m
    m = ops.maximum(kept, i)
    i, f = ops.exp(i - m), ops.exp(kept - m)
    c, n = f * c + i * ops.tanh(z), f * n + i
    return ops.sigmoid(o) * c / n, c, n, m


def min_gru(x: Symbol, h: Symbol) -> Symbol:
    """Feng et al., 2024. No matrix reads h, so all its products are taken before the steps."""
    z, candidate = ops.split(lf.Dense(x.shape[-1], 2 * h.shape[-1])(x), 2)
    return h + ops.sigmoid(z) * (candidate - h)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    x = np.random.default_rng(0).standard_normal((1280, 30, 1))
    y = np.pad(x, [(0, 0), (2, 0), (0, 0)])[:, :30]
    for step in (slstm, min_gru):
        cell = lf.CustomRNN(step, 1, 32, num_layers=3, seed=0)
        model = lf.Sequential(cell, lf.Dense(32, 1, seed=0))
        optimizer = lf.Adam(model, 0.01)
        lf.fit(model, x[:1024], y[:1024], optimizer=optimizer, epochs=10, seed=0, progress=False)
        error = np.mean((model(x[1024:])[0] - y[1024:]) ** 2)
        print(f"{step.__name__}: squared error {error:.3f}, where zeros have {y[1024:].var():.3f}")
