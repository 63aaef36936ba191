"""Ridge regression on more features than samples, with each sample's leave-one-out prediction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..checks import Array

# For features that are scaled to a mean squared norm of one.
PENALTIES = np.geomspace(1e-3, 30, 14)
# The squared size of a constant feature, which leaves the intercept nearly free.
CONSTANT = 10.0
# How firmly the set of features with the least error takes over, for each √samples.
SHARPNESS = 2.0


class Ridge(NamedTuple):
    """Predictions are features · coefficients + intercept."""

    coefficients: Array
    intercept: Array
    # For each sample, what the fit without that sample predicts.
    left_out: Array
    penalty: float


def fit_ridge(
    features: Array, targets: Array, weights: Array, judges: Array, parts: Sequence[Array]
) -> Ridge:
    """On centred features. The errors of the samples that `judges` marks make every choice.

    Fits on all the features and on each of `parts`, which are masks, are averaged by their errors.
    A last fit then leans on the features that those used most. Its choice of features has seen
    every sample, so its penalty and `left_out` are from before it.
    """
    roots = np.sqrt(weights / weights.mean())[:, None]
    features, targets = features * roots.astype(features.dtype), targets * roots

    def fit(emphasis: Array, penalties: Iterable[float] = PENALTIES) -> Ridge:
        used = np.flatnonzero(emphasis)
        own = features[:, used] * emphasis[used].astype(features.dtype)
        kernel = own @ own.T
        scale = len(kernel) / (float(np.trace(kernel)) or 1)
        kernel = kernel * scale + CONSTANT * roots * roots.T
        duals, residuals, penalty = _solve(kernel, targets, judges, penalties)
        coefficients = features.T @ duals.astype(features.dtype) * (scale * emphasis**2)[:, None]
        return Ridge(coefficients, CONSTANT * roots[:, 0] @ duals, targets - residuals, penalty)

    fits = [fit(np.ones(features.shape[1])), *[fit(part.astype(float)) for part in parts]]
    errors = np.array([np.square((own.left_out - targets)[judges]).sum() + 1e-300 for own in fits])
    shares = (errors.min() / errors) ** (SHARPNESS * np.sqrt(len(targets)))
    mean = Ridge._make(np.average(own, 0, shares) for own in zip(*fits, strict=True))
    sizes = np.linalg.norm(mean.coefficients, axis=1)
    last = fit(np.sqrt(sizes / (sizes.max() or 1)), [mean.penalty])
    return last._replace(left_out=mean.left_out / roots)


def _solve(
    kernel: Array, targets: Array, judges: Array, penalties: Iterable[float]
) -> tuple[Array, Array, float]:
    """The dual coefficients and the leave-one-out residuals at the best penalty, and that."""
    values, vectors = scipy.linalg.eigh(kernel, overwrite_a=True, driver="evd")
    rotated, squares, trials = vectors.T @ targets, vectors**2, []
    for penalty in penalties:
        inverses = 1 / (np.maximum(values, 0) + penalty)
        duals = vectors @ (rotated * inverses[:, None])
        trials.append((duals, duals / (squares @ inverses)[:, None], penalty))
    # Without judges, the least penalty comes first.
    return min(trials, key=lambda trial: np.square(trial[1][judges]).sum())
