"""The estimator."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.exceptions import NotFittedError

from ...checks import Array, check_choice, check_count, check_flag, check_number
from ...layers import Dense, Dropout, Sequential
from ..base import RecurrentEstimator, count_or_auto
from ..tables import Form, Reading, Roles, Series, as_names, check_orientation, read, width, write
from . import columns
from .backtest import Backtest, run_backtest
from .intervals import Calibration, calibrate, check_levels, roughness
from .linear import fit_linear
from .model import SCORED_WINDOWS, Blend
from .objective import LOSSES, Objective
from .plot import plot_forecast
from .seasons import choose_window, find_season
from .windows import CHUNK_VALUES, Panel, Shape, hold_out, thin

# Fitted records are kept as plain tuples, which a model file can hold.
Plain: TypeAlias = tuple[Any, ...]
# How many patches an automatic patch size leaves of a window.
PATCHES = 18
BATCH_SIZE = 32
# The most windows that score each epoch, unless early stopping depends on it.
CURVE_WINDOWS = 256


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMForecaster(RecurrentEstimator):
    """Forecasts the next `horizon` steps of one series or many, with calibrated intervals.

    Each window of history is scaled by its own mean and deviation. A recurrent network and a ridge
    regression both forecast from it. They are first trained without the last `validation_fraction`
    of each series, which sets their blend and the intervals' width, and then on everything.

    window: the steps of history that a forecast reads.
    season: the length of the cycle, in steps; 1 for none.
    strategy: "direct" forecasts the whole horizon at once; "recursive" feeds each step back.
    loss: "mae", "mse", "huber" or "smape".
    quantiles: levels for the network to learn, so that their distance follows the situation.
    network_weight: the network's share of the blend; 1 does without the regression.
    joint: forecasts several targets from each other's past, rather than each from its own.
    refit: whether to train again with the held-out part.
    steps_per_epoch: an epoch is this many batches of windows, drawn at random.
    target_columns: by name, or by position in arrays. By default, all that have no other part.
    past_columns, future_columns, static_columns: covariates that are known up to the cutoff, known
        over the horizon too, or constant in each series. Text and categoricals are categories.
    time_column, id_column: in frames. Dates are found unaided, in the index or in one column.
    date_format: such as "%d/%m/%Y", for text that is ambiguous.
    freq: such as "D". Times that lack a row are then missing values, rather than an error.

    The other options are those of `RecurrentEstimator`. Fitting also sets `window_`, `season_` and
    `network_weight_`.

    >>> y = np.sin(np.arange(200) * np.pi / 6) + np.arange(200) / 10
    >>> forecaster = LSTMForecaster(horizon=3, epochs=2, random_state=0).fit(y)
    >>> forecaster.predict().round(1), forecaster.season_
    (array([19.1, 19.1, 19.3]), 12)
    >>> lower, upper = forecaster.predict_interval(y[:100], coverage=0.9)
    """

    horizon: int = dataclasses.field(default=1, kw_only=False)
    window: int | str = "auto"
    season: int | str = "auto"
    strategy: str = "direct"
    loss: str = "mae"
    quantiles: Sequence[float] = ()
    network_weight: float | str = "auto"
    joint: bool = False
    refit: bool = True
    steps_per_epoch: int = 50
    target_columns: Any = None
    past_columns: Any = None
    future_columns: Any = None
    static_columns: Any = None
    time_column: Any = None
    id_column: Any = None
    date_format: str | None = None
    freq: str | float | None = None
    fill_value: float | None = None
    hidden_size: int = 48
    validation_fraction: float = 0.2

    def fit(self, y: Any) -> LSTMForecaster:
        """Learn from `y`, in which NaN is a missing value.

        It is (time,), (time, columns), (series, time, columns), a pandas or polars series or frame,
        wide or long, or a list of series.
        """
        self._forget()
        self._check_options()
        return self._fit(*self._read("y", y))

    def predict(self, history: Any = None, *, future: Any = None) -> Any:
        """What follows `history`, or else the training data, in the same form and with its times.

        `future` has the `future_columns` over the horizon: a frame, or (horizon, columns).
        """
        return self._predict(history, future, [])[0]

    def predict_quantiles(
        self, history: Any = None, quantiles: Any = None, *, future: Any = None
    ) -> dict[float, Any]:
        """A forecast like `predict`'s for each level; by default the fitted ones or 5, 50, 95%."""
        if quantiles is None:
            quantiles = self.quantiles if len(self.quantiles) else (0.05, 0.5, 0.95)
        levels = check_levels("quantiles", quantiles)
        return dict(zip(levels, self._predict(history, future, levels)[1:], strict=True))

    def predict_interval(
        self, history: Any = None, coverage: float = 0.9, *, future: Any = None
    ) -> tuple[Any, Any]:
        """The lower and upper bounds, each like `predict`'s forecast."""
        _, lower, upper = self._predict(history, future, self._bounds(coverage))
        return lower, upper

    def backtest(
        self,
        y: Any,
        test_size: float = 0.2,
        *,
        stride: int = 1,
        retrain_every: int | None = None,
        coverage: float = 0.9,
    ) -> Backtest:
        """Forecast from every `stride`-th cutoff in the last `test_size` (a share, or steps) of y.

        A copy of this forecaster is fitted on what precedes the first cutoff, and again after each
        `retrain_every` cutoffs. This one stays as it is.
        """
        return run_backtest(self, y, test_size, stride, retrain_every, coverage)

    def plot(
        self,
        history: Any = None,
        *,
        future: Any = None,
        coverage: float = 0.9,
        series: int = 0,
        target: Any = None,
        ax: Any = None,
    ) -> Any:
        """Draw one target's last window, forecast and interval. Returns the matplotlib axes."""
        tails, spans, _ = self._situation(history, future)
        number = check_count("series", series, 0, len(tails) - 1)
        names = list(tails[number].columns)
        name = names[0] if target is None else check_choice("target", target, names)
        found = self._forecast(spans[number], self._bounds(coverage))
        lines = [columns.side_by_side(part)[:, names.index(name)] for part in found]
        return plot_forecast(tails[number], name, lines, coverage, ax)

    @property
    def window_(self) -> int:
        return self._blend().shape.window

    @property
    def season_(self) -> int:
        return self._blend().shape.season

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "calibration_")

    def _check_options(self) -> None:
        super()._check_options()
        check_count("horizon", self.horizon)
        check_count("window", count_or_auto("window", self.window, 2), 2)
        count_or_auto("season", self.season, 1)
        check_count("steps_per_epoch", self.steps_per_epoch)
        check_choice("loss", self.loss, LOSSES)
        if isinstance(self.freq, numbers.Real):
            check_count("freq", self.freq)
        for name in ("time_column", "id_column"):
            if isinstance(given := getattr(self, name), list):
                raise TypeError(f"{name} must name one column, got {given}; join them into one")
        check_flag("joint", self.joint)
        check_flag("refit", self.refit)
        weight = self.network_weight
        if weight != "auto" and check_number("network_weight", weight, minimum=0) > 1:
            raise ValueError(f"network_weight must be 'auto' or from 0 to 1, got {weight}")
        quantiles = check_levels("quantiles", self.quantiles)
        if check_choice("strategy", self.strategy, ("direct", "recursive")) == "recursive":
            if as_names(self.past_columns):
                raise ValueError("past_columns end at the cutoff, so need strategy='direct'")
            if quantiles:
                raise ValueError(
                    "learning quantiles needs strategy='direct'; predict_quantiles works without"
                )

    def _try_out(self) -> None:
        shape, spans = self._blend().shape, self.history_[1][0]
        check_count("the window and horizon", shape.window + shape.horizon, maximum=spans.shape[1])
        check_count("the patch size", shape.patch_size, maximum=self.model_.input_size or 0)
        self._forecast(spans[:1], [0.5])

    def _read(self, name: str, data: Any, lookup: bool = False) -> tuple[list[Series], Form]:
        options = self.time_column, self.id_column, self.date_format, self.freq
        roles = self.past_columns, self.future_columns, self.static_columns
        covariates = tuple(column for names in roles for column in as_names(names))
        usual = getattr(self, "freq_", None)
        parts = covariates, tuple(as_names(self.target_columns))
        return read(name, data, Reading(*options, usual, lookup, self.fill_value, *parts))

    def _fit(self, series: list[Series], form: Form) -> LSTMForecaster:
        covariates = self.past_columns, self.future_columns, self.static_columns
        roles = Roles.learn(series, self.target_columns, covariates, self.joint)
        columns.warn_of_wild(series, roles)
        tracks = [track for one in series for track in columns.tracks(roles, one)[1]]
        shape = self._choose_shape(tracks, roles)
        panel = Panel(tracks, shape)
        cutoffs = panel.cutoffs()
        earlier, later = hold_out(cutoffs, self.validation_fraction, self.horizon)
        if len(earlier) < 2:
            count = max(int((~np.isnan(track[:, 0])).sum()) for track in tracks)
            raise ValueError(
                f"y is too short: horizon {self.horizon} needs a series of at least "
                f"{self.horizon + 4} values, and more if validation_fraction is large, but the "
                f"longest has {count}"
                + (f" (it was read as {len(tracks)} series)" if len(tracks) > 1 else "")
            )
        every = np.concatenate(cutoffs)
        quantiles, rng = check_levels("quantiles", self.quantiles), self._generator()
        objective = Objective(self.loss, quantiles, shape)
        epochs = count_or_auto("epochs", self.epochs, int(np.clip(len(every) // 200, 24, 60)))

        blend = self._train_blend(objective, panel, earlier, later, epochs, rng)
        if self.network_weight == "auto":
            blend = blend._replace(weight=blend.best_weight(objective, panel, later))
        unseen = seen = errors = blend.errors(panel, later)
        if self.refit:
            if self.early_stopping:
                epochs = int(np.argmin(self.validation_loss_curve_)) + 1
            del self.loss_curve_
            final = self._train_blend(objective, panel, every, None, epochs, rng)
            blend = final._replace(weight=blend.weight)
            seen = blend.errors(panel, later)
            errors = blend.errors(panel, every)

        self.linear_, self.network_weight_ = blend.linear, blend.weight
        self.shape_: Plain = tuple(shape)
        self.roles_: Plain = tuple(roles)
        self.freq_ = (series[0].calendar or {}).get("freq")
        ends = [columns.end(roles, one, shape) for one in series]
        self.history_: Plain = [tuple(tail) for tail, _ in ends], [spans for _, spans in ends], form
        share = len(earlier) / len(every)
        self.calibration_: Plain = tuple(calibrate(unseen, seen, errors, share, quantiles))
        return self

    def _choose_shape(self, tracks: list[Array], roles: Roles) -> Shape:
        targets = len(roles.targets) if self.joint else 1
        steps = int(np.median([len(track) for track in tracks]))
        season = count_or_auto("season", self.season, 0)
        season = season or find_season([track[:, :targets] for track in tracks])
        window = count_or_auto("window", self.window, choose_window(steps, self.horizon, season))
        patch_size = count_or_auto("patch_size", self.patch_size, -(-window // PATCHES))
        ahead = self.horizon if self.strategy == "direct" else 1
        widths = map(width, (roles.past, roles.future, roles.static))
        return Shape(window, int(self.horizon), int(ahead), season, patch_size, targets, *widths)

    def _train_blend(
        self,
        objective: Objective,
        panel: Panel,
        cutoffs: Array,
        held_out: Array | None,
        epochs: int,
        rng: np.random.Generator,
    ) -> Blend:
        shape, size = panel.shape, count_or_auto("batch_size", self.batch_size, BATCH_SIZE)
        inputs = shape.patch_size * (shape.targets + shape.past + shape.future) + shape.static + 1
        outputs = shape.patch_size * shape.targets * (1 + len(objective.quantiles))
        network = Sequential(
            self._recurrent(inputs, rng),
            *([Dropout(self.dropout)] if self.dropout else []),
            Dense(self.hidden_size * (1 + self.bidirectional), outputs, dtype=self.dtype, seed=rng),
        )

        def batches() -> Iterator[tuple[Array, Array]]:
            return objective.batches(panel, rng.choice(cutoffs, self.steps_per_epoch * size), size)

        validation = None
        if held_out is not None:
            count = SCORED_WINDOWS if self.early_stopping else CURVE_WINDOWS
            validation = functools.partial(objective.batches, panel, thin(held_out, count), 128)
        self._train(
            network, batches, epochs=epochs, updates=epochs * self.steps_per_epoch, rng=rng,
            loss=objective, validation_data=validation, steps_per_epoch=self.steps_per_epoch,
        )  # fmt: skip
        weight = 1.0 if self.network_weight == "auto" else float(self.network_weight)
        linear = None if self.network_weight == 1 else fit_linear(panel, cutoffs)
        return Blend(network, linear, weight, shape)

    def _blend(self) -> Blend:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this LSTMForecaster is not fitted yet: call fit first")
        return Blend(self.model_, self.linear_, self.network_weight_, Shape(*self.shape_))

    def _bounds(self, coverage: float) -> list[float]:
        tail = (1 - check_number("coverage", coverage, above=1e-6, below=1 - 1e-6)) / 2
        return check_levels("coverage", [tail, 1 - tail])

    def _situation(self, history: Any, future: Any) -> tuple[list[Series], list[Array], Form]:
        """Each series' last window of targets, its spans, and the form to answer in."""
        shape, roles = self._blend().shape, Roles(*self.roles_)
        if history is None:
            saved, spans, form = self.history_
            tails = [Series(*tail) for tail in saved]
        else:
            series, form = self._read("history", history)
            count = len(roles.targets) + len(roles.past | roles.future | roles.static)
            check_orientation(series, form, count, shape.window)
            tails, spans = map(
                list, zip(*(columns.end(roles, one, shape) for one in series), strict=True)
            )
        for tail in tails:
            columns.check_observed(tail)
        if (future is None) == bool(roles.future):
            raise ValueError(
                f"future must have the columns {list(roles.future)} for the next {shape.horizon} "
                "steps, got None" if roles.future else "future needs a fit with future_columns"
            )  # fmt: skip
        if roles.future:
            known = self._read("future", future, lookup=True)[0]
            ahead = roles.future_values(tails, known, shape.horizon)
            spans = columns.with_future(spans, ahead, shape)
        return tails, spans, form

    def _forecast(self, spans: Array, levels: list[float]) -> Array:
        """The forecast and then each quantile: (1 + levels, spans, horizon, targets)."""
        blend, found = self._blend(), []
        size = max(CHUNK_VALUES // spans[0].size, 1)
        for first in range(0, len(spans), size):
            part = spans[first : first + size]
            point, spreads = blend.forecast(part)
            lines = point[None]
            if levels:
                units = roughness(part, blend.shape)
                distances = Calibration(*self.calibration_).distances(levels, spreads, units)
                lines = np.concatenate([lines, point + np.moveaxis(distances, -1, 0)])
            found.append(lines)
        return np.concatenate(found, axis=1)

    def _predict(self, history: Any, future: Any, levels: list[float]) -> list[Any]:
        tails, spans, form = self._situation(history, future)
        ends = np.cumsum([0, *map(len, spans)])
        return [
            write(
                [columns.side_by_side(line[a:b]) for a, b in itertools.pairwise(ends)], tails, form
            )
            for line in self._forecast(np.concatenate(spans), levels)
        ]
