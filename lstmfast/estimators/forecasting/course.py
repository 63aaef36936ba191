"""Whether and how the network is trained, from the forecaster's options and the amount of data."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from ...layers import Layer
from ...optimizers import Optimizer
from ..base import count_or_auto
from . import pretrained
from .features import STEP_FEATURES
from .inputs import input_sizes
from .network import Network
from .panel import Panel

# With fewer values than this and no covariates, training is not worth trying.
ENOUGH_VALUES = 1000
# The values that call for an epoch, and the fewest and most epochs. More would learn them by heart.
FINE_TUNING, FROM_SCRATCH = (60_000, 2, 8), (150, 2, 24)


class Course(NamedTuple):
    """How the network is trained."""

    start: Callable[[], Network]
    # For a part of the network, and the number of updates.
    optimizer: Callable[[Layer, int], Optimizer]
    epochs: int
    steps_per_epoch: int
    # Windows in a batch, or 0 for as many as suit the amount of data.
    batch_size: int
    # The epochs without a better loss after which training stops or its rate halves; 0 for never.
    stop_after: int
    halve_after: int
    precision: str | None
    verbose: bool
    # Whether the result is kept, whatever held-out time shows.
    forced: bool


def is_pretrained(options: BaseEstimator) -> bool:
    own = options.cell, options.hidden_size, options.num_layers
    return own == ("lstm", pretrained.HIDDEN_SIZE, pretrained.LAYERS)


def is_rich(panel: Panel) -> bool:
    """Whether it may teach the packaged network something."""
    return _values(panel) >= ENOUGH_VALUES or input_sizes(panel) != pretrained.read().input_sizes


def plan_course(options: BaseEstimator, panel: Panel, rng: np.random.Generator) -> Course | None:
    """None where there is to be no training."""
    is_auto = isinstance(options.fine_tune, str)
    forced = not is_pretrained(options) or (not is_auto and bool(options.fine_tune))
    if not (forced or (is_auto and (is_rich(panel) or options.epochs != "auto"))):
        return None

    def start() -> Network:
        steps, leads = input_sizes(panel)
        source = pretrained.read()
        if not is_pretrained(options):
            source = Network.around(options._recurrent(STEP_FEATURES, rng), rng)
        network = Network.around(options._recurrent(steps, rng), rng, leads, options.dropout)
        return network.like(source)

    def optimizer(part: Layer, updates: int) -> Optimizer:
        made: Optimizer = options._new_optimizer(part)
        made.lr = options._rate(updates)
        return made

    each, fewest, most = FINE_TUNING if is_pretrained(options) else FROM_SCRATCH
    usual = int(np.clip(_values(panel) // each, fewest, most))
    return Course(
        start,
        optimizer,
        count_or_auto("epochs", options.epochs, usual),
        options.steps_per_epoch,
        batch_size=count_or_auto("batch_size", options.batch_size, 0),
        stop_after=options.patience if options.early_stopping else 0,
        halve_after=max(options.patience // 2, 1) * (options.schedule == "plateau"),
        precision=options.precision,
        verbose=bool(options.verbose),
        forced=forced,
    )


def _values(panel: Panel) -> int:
    return int((~np.isnan(panel.targets)).sum())
