"""The linear forecast that the network is blended with: a ridge regression on the scaled window."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...checks import Array
from ...layers import Dense
from .windows import Panel, Shape, fill, scale, thin

MOST_FEATURES, MOST_WINDOWS = 768, 20_000
FOLDS = 5
# As shares of a feature's mean square.
PENALTIES = np.logspace(-7, 1.5, 18)


def fit_linear(panel: Panel, cutoffs: Array) -> tuple[Dense, Array]:
    """The regression, and the (future covariates, targets) effects that are taken out first.

    Cross-validation over blocks of time picks the penalty. It needs only sums of products, so the
    windows pass through in chunks.
    """
    shape, cutoffs = panel.shape, thin(cutoffs, MOST_WINDOWS)
    effects = _fit_effects(panel, cutoffs)
    grams, crosses = [], []
    for fold in np.array_split(cutoffs, min(FOLDS, len(cutoffs))):
        gram = cross = np.zeros(())
        for x, y, weights in _examples(panel, fold):
            features, offset = _features(x, effects, shape)
            features = features * weights
            gram = gram + features.T @ features
            cross = cross + features.T @ ((y - offset).reshape(len(y), -1) * weights)
        grams.append(gram)
        crosses.append(cross)
    gram, cross = np.sum(grams, axis=0), np.sum(crosses, axis=0)
    penalties = PENALTIES * (gram.trace() / len(gram) or 1)
    errors = np.zeros(len(penalties))
    for own_gram, own_cross in zip(grams, crosses, strict=True):
        values, vectors = np.linalg.eigh(gram - own_gram)
        rest = vectors.T @ (cross - own_cross)
        # The fold's squared error is a quadratic form in each direction's shrinkage.
        shrink = 1 / (values + penalties[:, None])
        square = (vectors.T @ own_gram @ vectors) * (rest @ rest.T)
        errors += ((shrink @ square - 2 * (rest * (vectors.T @ own_cross)).sum(1)) * shrink).sum(1)
    weight = np.linalg.solve(gram + penalties[errors.argmin()] * np.eye(len(gram)), cross)
    return Dense(*weight.shape, bias=False, parameters={"weight": weight.T}), effects


def predict_linear(linear: tuple[Dense, Array], x: Array, shape: Shape) -> Array:
    features, offset = _features(x, linear[1], shape)
    forecast: Array = linear[0](features)[0].reshape(len(x), shape.steps, shape.targets) + offset
    return forecast


def _examples(panel: Panel, cutoffs: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Scaled spans, their complete targets, and weights that undo the scaling within a series."""
    shape = panel.shape
    for spans, deviations in panel.spans(cutoffs):
        scaled = scale(spans, shape)
        values = spans[:, : shape.window + shape.steps, : shape.targets]
        present = 1 - np.isnan(values[:, shape.window :]).mean(axis=(1, 2))
        weights = (scaled.scale / deviations).min(axis=2) * present[:, None]
        yield scaled.x, scaled.apply(fill(values, shape.season)[:, shape.window :]), weights


def _fit_effects(panel: Panel, cutoffs: Array) -> Array:
    """Regress changes on changes, as two trends would seem to explain each other."""
    shape = panel.shape
    gram, cross = np.zeros((shape.future, shape.future)), np.zeros((shape.future, shape.targets))
    for x, _, weights in _examples(panel, cutoffs) if shape.future else ():
        changes = np.diff(x[:, : shape.window], axis=1) * weights[:, None]
        causes = _future(changes, shape).reshape(-1, shape.future)
        gram += causes.T @ causes
        cross += causes.T @ changes[..., : shape.targets].reshape(len(causes), -1)
    return np.linalg.solve(gram + 1e-3 * np.diag(gram.diagonal() + 1e-9), cross)


def _future(x: Array, shape: Shape) -> Array:
    return x[..., shape.targets + shape.past :][..., : shape.future]


def _features(x: Array, effects: Array, shape: Shape) -> tuple[Array, Array | float]:
    """What the regression sees, and the part of the forecast that it need not explain."""
    window, targets = shape.window, shape.targets
    reach = min(window, max(MOST_FEATURES // (targets + shape.past), 1))
    recent = x[:, window - reach : window, : targets + shape.past]
    offset: Array | float = 0.0
    if shape.future:
        effect = np.einsum("stc,ck->stk", _future(x, shape), effects)
        effect -= effect[:, :window].mean(axis=1, keepdims=True)
        recent, offset = recent.copy(), effect[:, window:]
        recent[..., :targets] -= effect[:, window - reach : window]
    # A larger feature is penalised less: the latest value least, and old ones most.
    faded = recent * np.arange(reach, 0, -1, dtype=np.float32)[:, None] ** -0.25
    static = x[:, window - 1, x.shape[2] - shape.static :]
    bias = np.full((len(x), 1), 0.3, np.float32)
    parts = faded.reshape(len(x), -1), 3 * recent[:, -1, :targets], static, bias
    return np.concatenate(parts, axis=1), offset
