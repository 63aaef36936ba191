"""A linear head on the bank's features, and its share in a prediction beside the network's."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from ..checks import Array
from ..layers import Dense, Graph
from ..symbols.inputs import Input
from ..symbols.symbol import Symbol
from .bank import kinds_of_features, pooled_features
from .ridge import Ridge, fit_ridge
from .sequences import Examples, Sequences

# The head's time grows with the cube of its samples, so it takes no more than these.
MAX_SAMPLES = 2000
# Where it must choose, each class first gets this many.
FEWEST_OF_A_CLASS = 10
# A feature that hardly varies is not blown up beyond this share of the usual deviation.
LEAST_DEVIATION = 0.1
# What turns a ridge's scores into logits, until the samples show otherwise.
USUAL_SHARPNESS = 12.0
# The weights of the two sets of logits where the bank tells the classes apart perfectly.
BANK_WEIGHT, LEAST_NETWORK_WEIGHT = 0.8, 0.2
# A bank that saves less than this share of the loss may only have been lucky.
SURE_SKILL = 0.05


class Blend(NamedTuple):
    """The outputs are `network_weight` times the network's, plus the bank's."""

    bank: Graph
    network_weight: float


class Head:
    """A ridge regression on the features of some of the prepared `data`.

    The bank reads the first `channels` of a step, and has `members` LSTMs.
    """

    def __init__(
        self, data: Examples, channels: int, members: int, rng: np.random.Generator
    ) -> None:
        data = _without_copies(data.subset(np.flatnonzero(data.weights > 0)))
        # The network sees all of the data, and so counts for more where the head does not.
        self.reach = min(MAX_SAMPLES / len(data.x), 1) ** 0.5
        self.data = _at_most(data, MAX_SAMPLES, rng)
        values = self.data.x.values
        self._x = Input((None, values.shape[1]), name="x", dtype=values.dtype)
        series = Sequences(values[:, :channels], self.data.x.lengths)
        self._features = pooled_features(self._x[..., :channels], series, members, rng)
        self._graph, self._parts = Graph(self._x, self._features), kinds_of_features(members)

    def features_of(self, x: Sequences) -> Array:
        features = np.empty((len(x), self._features.shape[-1] or 0), x.values.dtype)
        for rows in x.chunks():
            features[rows] = self._graph(x.padded(rows), None, x.lengths[rows])[0]
        return features

    def fit(self, targets: Array, judges: Array) -> Ridge:
        """Its coefficients are for the features less their `mean`."""
        features = self.features_of(self.data.x)
        self.mean = features.mean(axis=0, dtype=np.float64).astype(features.dtype)
        features -= self.mean
        deviations = features.std(axis=0)
        deviations += LEAST_DEVIATION * deviations.mean() + 1e-6
        features /= deviations
        ridge = fit_ridge(features, targets, self.data.weights, judges, self._parts)
        return ridge._replace(coefficients=ridge.coefficients / deviations[:, None])

    def as_graph(self, coefficients: Array, intercept: Array) -> Graph:
        parameters = {"weight": coefficients.T, "bias": intercept}
        dense = Dense(*coefficients.shape, dtype=self.mean.dtype, parameters=parameters)
        outputs: Symbol = dense(self._features - self.mean)
        return Graph(self._x, outputs)


def _without_copies(data: Examples) -> Examples:
    """Copies become one heavier sample, since a copy left in would predict the one left out."""
    firsts: dict[bytes, int] = {}
    owners = np.empty(len(data.x), np.intp)
    for row, values in enumerate(np.split(data.x.values, data.x.starts[1:])):
        digest = hashlib.blake2b(values.tobytes() + data.y[row].tobytes()).digest()
        owners[row] = firsts.setdefault(digest, row)
    return data._replace(weights=np.bincount(owners, data.weights)).subset(np.unique(owners))


def _at_most(data: Examples, count: int, rng: np.random.Generator) -> Examples:
    """Random samples, among which no class is lost and each keeps its total weight."""
    order = rng.permutation(len(data.x))
    if len(order) <= count:
        return data
    labels = data.y if data.y.ndim == 1 else np.zeros(len(order), int)
    by_class, ranks = labels[order].argsort(kind="stable"), np.empty_like(order)
    ordered = labels[order][by_class]
    ranks[by_class] = np.arange(len(order)) - ordered.searchsorted(ordered)
    rows = np.sort(order[ranks.clip(max=FEWEST_OF_A_CLASS).argsort(kind="stable")[:count]])
    chosen, own = data.subset(rows), labels[rows]
    factors = np.bincount(labels, data.weights)[own] / np.bincount(own, chosen.weights)[own]
    return chosen._replace(weights=chosen.weights * factors)


def blend_for_classes(head: Head, classes: int) -> Blend:
    """The network gives way as far as the bank's left-out predictions beat the classes' shares."""
    labels, weights = head.data.y, head.data.weights
    prior = np.bincount(labels, weights, classes) / weights.sum()
    log_prior = np.log(np.maximum(prior, 1e-6))
    # A class's only sample cannot be predicted without itself.
    judges = np.bincount(labels)[labels] > 1
    ridge = head.fit(np.eye(classes)[labels] - prior, judges)
    scores, shares = ridge.left_out[judges], (weights / weights.mean())[judges]

    def loss(sharpness: float) -> float:
        logits = scipy.special.log_softmax(log_prior + sharpness * scores, axis=1)
        return float(-shares @ logits[np.arange(len(logits)), labels[judges]])

    def regularised(logarithm: float) -> float:
        return loss(USUAL_SHARPNESS * np.exp(logarithm)) + logarithm**2

    best = scipy.optimize.minimize_scalar(regularised, bounds=(-5, 2), method="bounded").x
    sharpness = USUAL_SHARPNESS * np.exp(best)
    skill = max(1 - loss(sharpness) / loss(0), 0) if loss(0) else 1.0
    given_up = (1 - LEAST_NETWORK_WEIGHT) * skill**0.5 * head.reach
    scale = BANK_WEIGHT * sharpness * head.reach * min(skill / SURE_SKILL, 1)
    bank = head.as_graph(scale * ridge.coefficients, scale * ridge.intercept + given_up * log_prior)
    return Blend(bank, float(1 - given_up))


def blend_for_numbers(head: Head, judged: Examples | None, network_error: float) -> Blend:
    """The better of the two counts for more. The network's error is on `judged` or in training."""
    ridge = head.fit(head.data.y, np.ones(len(head.data.x), bool))
    data, predicted = head.data, ridge.left_out
    if judged is not None:
        features = head.features_of(judged.x) - head.mean
        data, predicted = judged, features @ ridge.coefficients + ridge.intercept
    error = squared_error(predicted, data)
    # The two tend to err on the same samples, so the worse one gets less than its inverse error.
    share = network_error**2 / ((network_error**2 + error**2) or 1)
    return Blend(head.as_graph(share * ridge.coefficients, share * ridge.intercept), 1 - share)


def squared_error(predicted: Array, data: Examples) -> float:
    return float(np.average(np.square(predicted - data.y).mean(axis=1), weights=data.weights))
