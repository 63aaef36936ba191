"""The network: an LSTM reads a history, and a head turns its state into quantiles at any lead."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtri

from ...checks import Array
from ...layers import Activation, Dense, Dropout, Layer, Sequential
from .features import LEAD_FEATURES, TERMS, Leads

LEVELS = np.array([0.005, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.975, 0.995])
# The median's place in a forecast, which has the mean first and then the quantiles.
MEDIAN = 1 + len(LEVELS) // 2
NORMAL = ndtri(LEVELS).astype(np.float32)
HEAD_SIZE = 96
# The head's outputs are a weight for each term, the spread, and a shift for each quantile. Small
# weights make for a calm start, as some terms are many units large.
WEIGHT_SCALE = np.float32(0.25)
# The encoder reads at least this many of the last steps, and less than STRIDE more.
READ, STRIDE = 160, 32

Gradients: TypeAlias = list[dict[str, Array]]


class Network(NamedTuple):
    # From the features of each step to a summary of the history.
    encoder: Layer
    # From the features of a lead to the same size. The two are added, and go to the head.
    entry: Layer
    head: Layer

    @classmethod
    def around(
        cls,
        recurrent: Layer,
        rng: np.random.Generator,
        lead_features: int = LEAD_FEATURES,
        dropout: float = 0,
    ) -> Network:
        """An untrained network, which forecasts the baseline."""
        dtype, width = np.dtype(recurrent.dtype), recurrent.output_size or 0
        outputs = TERMS + 1 + len(LEVELS)
        zeros = {"weight": np.zeros((outputs, HEAD_SIZE)), "bias": np.zeros(outputs)}
        return cls(
            Sequential(
                recurrent,
                *([Dropout(dropout)] if dropout else []),
                Dense(width, HEAD_SIZE, dtype=dtype, seed=rng),
            ),
            Dense(lead_features, HEAD_SIZE, bias=False, dtype=dtype, seed=rng),
            Sequential(
                Activation("relu"),
                Dense(HEAD_SIZE, HEAD_SIZE, dtype=dtype, seed=rng),
                Activation("relu"),
                Dense(HEAD_SIZE, outputs, dtype=dtype, parameters=zeros),
            ),
        )

    @property
    def input_sizes(self) -> tuple[int | None, int | None]:
        """For each step, and for each lead."""
        return self.encoder.input_size, self.entry.input_size

    def like(self, other: Network) -> Network:
        """This one, given the other's weights. Those of inputs that the other lacks become 0."""
        for own, source in zip(self, other, strict=True):
            weights = {name: np.zeros_like(weight) for name, weight in own.parameters().items()}
            for weight, known in zip(weights.values(), source.parameters().values(), strict=True):
                weight[..., : known.shape[-1]] = known
            own.load_parameters(weights)
        return self

    def move_towards(self, other: Network, share: float) -> None:
        for own, goal in zip(self, other, strict=True):
            weights, goals = own.parameters(), goal.parameters()
            own.load_parameters({k: w + share * (goals[k] - w) for k, w in weights.items()})

    def forecast(self, summaries: Array, leads: Leads) -> Array:
        """(series, cutoffs, count, 1 + LEVELS): the mean, then quantiles that may be out of order.

        All are in units from the baseline.
        """
        hidden = self.entry(_rows(leads.features))[0].reshape(*leads.steps.shape, -1)
        hidden += summaries[:, :, None]
        return _decode(self.head(hidden.reshape(-1, HEAD_SIZE))[0], leads)[0]

    def forward(
        self,
        steps: Array,
        cutoffs: slice,
        leads: Leads,
        rng: np.random.Generator,
        precision: str | None = None,
    ) -> tuple[Array, Array, Callable[[Array], Gradients]]:
        """For training: the forecast, its spread, and the way back from its gradient."""
        summaries, _, encoder_back = self.encoder.forward(steps, rng=rng, precision=precision)
        hidden, _, entry_back = self.entry.forward(_rows(leads.features))
        hidden = hidden.reshape(*leads.steps.shape, -1) + summaries[:, cutoffs, None]
        outputs, _, head_back = self.head.forward(hidden.reshape(-1, HEAD_SIZE))
        forecast, spread, shape = _decode(outputs, leads)

        def backward(gradient: Array) -> Gradients:
            gradient = gradient.reshape(len(shape), -1)
            slopes, shifts = np.empty_like(outputs), gradient[:, 1:] * spread.reshape(-1, 1)
            total = WEIGHT_SCALE * np.einsum("pq->p", gradient)
            slopes[:, :TERMS] = (leads.terms.reshape(TERMS, -1) * total).T
            slopes[:, TERMS], slopes[:, TERMS + 1 :] = np.einsum("pq,pq->p", shifts, shape), shifts
            to_hidden, _, of_head = head_back(slopes)
            to_summaries = np.zeros_like(summaries)
            to_summaries[:, cutoffs] = to_hidden.reshape(hidden.shape).sum(axis=2)
            of_encoder = encoder_back(to_summaries, input_grad=False)[2]
            return [of_encoder, entry_back(to_hidden, input_grad=False)[2], of_head]

        return forecast, spread, backward


def first_read(length: int) -> int:
    """The step of a history at which the encoder starts. The features reach further back."""
    return max(length - READ, 0) // STRIDE * STRIDE


def _rows(features: Array) -> Array:
    return np.ascontiguousarray(features.reshape(len(features), -1).T)


def _decode(outputs: Array, leads: Leads) -> tuple[Array, Array, Array]:
    """The forecast, its spread, and the quantiles' distances from the mean in spreads."""
    terms = leads.terms.reshape(TERMS, -1)
    mean = WEIGHT_SCALE * np.einsum("pk,kp->p", outputs[:, :TERMS], terms)
    spread = np.exp(outputs[:, TERMS].clip(-8, 8)) * leads.steps.ravel() ** 0.3
    shape = NORMAL + outputs[:, TERMS + 1 :]
    forecast = np.column_stack([mean, mean[:, None] + spread[:, None] * shape])
    return forecast.reshape(*leads.steps.shape, -1), spread.reshape(leads.steps.shape), shape
