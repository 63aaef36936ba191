"""The estimator."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from sklearn.exceptions import NotFittedError

from ...checks import Array, check_choice, check_count, check_flag, check_number
from ..base import RecurrentEstimator, count_or_auto
from ..tables import (
    Form,
    Reading,
    Roles,
    Series,
    as_names,
    check_keys,
    check_orientation,
    read,
    write,
)
from . import legacy, pretrained, wild
from .backtest import Backtest, run_backtest, run_score
from .course import is_pretrained, is_rich, plan_course
from .distribution import LOSSES, check_levels, check_not_levels
from .effects import Effects
from .linear import LONGEST_WINDOW, Linear
from .model import Model
from .network import Network
from .panel import Panel, side_by_side
from .plot import plot_forecast
from .predictor import Predictor, report_discontinued
from .seasons import check_seasons, choose_seasons, default_window, whole_cycles
from .tuning import Tuner

# Fitted records are kept as plain tuples, which a model file can hold.
Plain: TypeAlias = tuple[Any, ...]
LONGEST_HORIZON = 100_000


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMForecaster(RecurrentEstimator):
    """Forecasts the next `horizon` steps of one series or many, with quantiles for each.

    Its LSTM comes trained on simulated series, so a short series is forecast at once. With more
    data, or covariates, `fit` trains it further and tries a ridge regression beside it. Each is
    kept only if it does better on the last `validation_fraction` of each series.

    horizon: may be changed after a fit.
    window: the most steps of history that a forecast reads.
    season: the length of the cycle in steps, or of two cycles; 1 for none.
    loss: what `predict` minimises. "mse" gives the expected value, and "mae" the median; "huber"
        lies between them, and "smape" is for percentage errors.
    quantiles: the levels that `predict_quantiles` gives by default.
    allow_negative: whether a series that was never negative may get negative forecasts and bounds.
        Setting it also leaves out the forecast by the logarithm, which a positive series gets.
    keep_outliers: whether wild values count. By default they are named in a warning, and skipped.
    fine_tune: True always keeps the trained network, and False never trains. Another `cell`,
        `hidden_size` or `num_layers` than the default is trained from random weights.
    network_weight: the network's share of the blend; 1 does without the regression.
    joint: forecasts several targets from each other's past, rather than each from its own.
    refit: whether what was kept also learns from the held-out part.
    steps_per_epoch: an epoch is this many batches of windows, drawn at random.
    target_columns: by name, or by position in arrays. By default, all that have no other part.
    past_columns, future_columns, static_columns: covariates that are known up to the cutoff, known
        over the horizon too, or constant in each series. Text and categoricals are categories.
    time_column, id_column: in frames. Dates are found unaided, in the index or in one column.
    date_format: such as "%d/%m/%Y", for text that is ambiguous.
    freq: such as "D". Times that lack a row are then missing values, rather than an error.
    fill_value: what the targets hold at a time without a row instead, such as 0 for sales.

    The other options are those of `RecurrentEstimator`, but for `patch_size` and `bidirectional`.
    Fitting also sets `window_`, `seasons_`, `season_` (the shorter one, or 1), `fine_tuned_` and
    `network_weight_`.

    >>> y = np.sin(np.arange(200) * np.pi / 6) + np.arange(200) / 10
    >>> forecaster = LSTMForecaster(horizon=3).fit(y)
    >>> forecaster.predict().round(), forecaster.season_
    (array([19., 19., 19.]), 12)
    >>> lower, upper = forecaster.predict_interval(y[:100], coverage=0.9)
    """

    horizon: int = dataclasses.field(default=1, kw_only=False)
    window: int | str = "auto"
    season: int | Sequence[int] | str = "auto"
    loss: str = "mse"
    quantiles: Sequence[float] = ()
    allow_negative: bool = False
    keep_outliers: bool = False
    fine_tune: bool | str = "auto"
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
    hidden_size: int = pretrained.HIDDEN_SIZE
    num_layers: int = pretrained.LAYERS
    learning_rate: float = 1e-3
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
            check_not_levels(history)
            quantiles = self.quantiles if np.size(self.quantiles) else (0.05, 0.5, 0.95)
        levels = check_levels("quantiles", quantiles)
        return dict(zip(levels, self._predict(history, future, levels)[1:], strict=True))

    def predict_interval(
        self, history: Any = None, coverage: float = 0.9, *, future: Any = None
    ) -> tuple[Any, Any]:
        """The lower and upper bounds, each like `predict`'s forecast."""
        _, lower, upper = self._predict(history, future, self._bounds(coverage))
        return lower, upper

    def score(self, y: Any) -> float:
        """Minus the mean absolute error on `y`, the steps that follow the training data.

        It is forecast a horizon at a time. This is what a search with `TimeSeriesSplit` passes.
        """
        return run_score(self, y)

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
        tails, _, lines = self._answer(history, future, self._bounds(coverage))
        number = check_count("series", series, 0, len(tails) - 1)
        names = list(tails[number].columns)
        name = names[0] if target is None else check_choice("target", target, names)
        own = [line[number][:, names.index(name)] for line in lines]
        return plot_forecast(tails[number], name, own, coverage, ax)

    @property
    def season_(self) -> int:
        self._check_fitted()
        return min(self.seasons_, default=1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "history_")

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this LSTMForecaster is not fitted yet: call fit first")

    def _check_options(self) -> None:
        super()._check_options()
        check_count("horizon", self.horizon, maximum=LONGEST_HORIZON)
        check_count("window", count_or_auto("window", self.window, 2), 2)
        check_seasons(self.season)
        check_count("steps_per_epoch", self.steps_per_epoch)
        check_choice("loss", self.loss, LOSSES)
        check_levels("quantiles", self.quantiles)
        if isinstance(self.freq, numbers.Real):
            check_number("freq", self.freq, above=0)
        if self.fill_value is not None:
            check_number("fill_value", self.fill_value)
        check_keys(self.id_column, self.time_column)
        for name in ("joint", "refit", "early_stopping", "allow_negative", "keep_outliers"):
            check_flag(name, getattr(self, name))
        weight = self.network_weight
        if weight != "auto" and check_number("network_weight", weight, minimum=0) > 1:
            raise ValueError(f"network_weight must be 'auto' or from 0 to 1, got {weight}")
        if self.bidirectional or self.patch_size not in ("auto", 1):
            raise ValueError(
                "the forecaster reads forwards, a step at a time: leave out bidirectional and "
                "patch_size"
            )
        trains = self.fine_tune == "auto" or check_flag("fine_tune", self.fine_tune)
        if not (trains or is_pretrained(self)):
            raise ValueError("fine_tune=False needs the default cell, hidden_size and num_layers")

    def _saved_options(self) -> dict[str, Any]:
        if self.freq is None:
            return super()._saved_options()
        from ..tables.calendars import plain_freq

        return super()._saved_options() | {"freq": plain_freq(self.freq)}

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return legacy.migrate(fields) if "shape_" in fields else fields

    def _try_out(self) -> None:
        tails, panel, _ = self._training_data()
        check_count("the window", self.window_, 2)
        if check_seasons(self.seasons_) != self.seasons_ or len(tails) != len(panel.static):
            raise ValueError("the fitted attributes do not belong together")
        if isinstance(model := self._model(), Model):
            check_number("stretch_", model.stretch, above=0)
            if model.linear is not None:
                longest = min(self.window_, LONGEST_WINDOW)
                check_count("the regression's window", model.linear.window, maximum=longest)
                check_choice("the regression's season", model.linear.season, [model.season])
        self._predictor().forecast(panel, panel.ends().take(slice(1)), [0.5])

    def _for_export(self, has_state: bool) -> NoReturn:
        raise TypeError(
            "an LSTMForecaster cannot be exported, as its features are computed outside its "
            "network; write it with lstmfast.save"
        )

    def _read(self, name: str, data: Any, lookup: bool = False) -> tuple[list[Series], Form]:
        options = self.time_column, self.id_column, self.date_format, self.freq
        roles = self.past_columns, self.future_columns, self.static_columns
        covariates = tuple(column for names in roles for column in as_names(names))
        usual = getattr(self, "freq_", None)
        parts = covariates, tuple(as_names(self.target_columns))
        series, form = read(name, data, Reading(*options, usual, lookup, self.fill_value, *parts))
        if not (lookup or self.keep_outliers or hasattr(self, "legacy_")):
            series = wild.clean_covariates(series, [*as_names(roles[0]), *as_names(roles[1])])
        return series, form

    def _fit(self, series: list[Series], form: Form) -> LSTMForecaster:
        covariates = self.past_columns, self.future_columns, self.static_columns
        roles = Roles.learn(series, self.target_columns, covariates, self.joint)
        panel, seasons = Panel.of(series, roles), check_seasons(self.season)
        if seasons is None:
            seasons = choose_seasons(panel, max(series, key=lambda one: one.steps).seasons())
        seasons = whole_cycles(seasons)
        self.seasons_: tuple[int, ...] = seasons
        self.window_: int = count_or_auto("window", self.window, default_window(seasons))
        panel = self._cleaned(panel, series, roles)

        model, rng = Model(pretrained.read(), self.window_, seasons), self._generator()
        weight = None if self.network_weight == "auto" else float(self.network_weight)
        course = plan_course(self, panel, rng)
        tuner = Tuner(panel.signed() if self.allow_negative else panel, self.horizon, rng)
        if course or is_rich(panel) or weight not in (None, 1):
            model = tuner.tune(model, course, weight, self.validation_fraction, self.refit)

        # A copy, as users may train `model_`.
        self.model_, *rest = model.network if tuner.trained else copy.deepcopy(model.network)
        self.head_: Plain = tuple(rest)
        self.regressions_: Plain = tuple(
            part and tuple(part) for part in (model.effects, model.linear)
        )
        self.network_weight_, self.stretch_ = model.weight, model.stretch
        self.fine_tuned_, self.n_iter_ = tuner.trained, len(tuner.curve)
        self.loss_curve_, self.validation_loss_curve_ = tuner.curve, tuner.held_out_curve
        self.roles_: Plain = tuple(roles)
        self.freq_ = (series[0].calendar or {}).get("freq")
        tails = [tuple(tail) for tail in self._tails(series, roles)]
        self.history_: Plain = tails, tuple(panel.tails(self.window_)), form
        return self

    def _model(self) -> Model | legacy.LegacyModel:
        if hasattr(self, "legacy_"):
            return legacy.LegacyModel.of(self.model_, self.legacy_, self.network_weight_)
        network, (effects, linear) = Network(self.model_, *self.head_), self.regressions_
        return Model(
            network, self.window_, self.seasons_, effects and Effects(*effects),
            linear and Linear(*linear), self.network_weight_, self.stretch_,
        )  # fmt: skip

    def _predictor(self) -> Predictor:
        return Predictor(self._model(), self.window_, self.horizon, self.loss, self.allow_negative)

    def _bounds(self, coverage: float) -> list[float]:
        tail = (1 - check_number("coverage", coverage, above=1e-6, below=1 - 1e-6)) / 2
        return check_levels("coverage", [tail, 1 - tail])

    def _tails(self, series: list[Series], roles: Roles) -> list[Series]:
        """Each series' last window of targets."""
        return [one._replace(columns=roles.target_values(one)).tail(self.window_) for one in series]

    def _cleaned(self, panel: Panel, series: list[Series], roles: Roles) -> Panel:
        if not (self.keep_outliers or hasattr(self, "legacy_")):
            panel, found = wild.clean_panel(panel, self.seasons_)
            wild.warn_of(found, panel, series, roles)
        return panel

    def _training_data(self) -> tuple[list[Series], Panel, Form]:
        self._check_fitted()
        tails, panel, form = self.history_
        return [Series(*tail) for tail in tails], Panel(*panel), form

    def _answer(
        self, history: Any, future: Any, levels: list[float]
    ) -> tuple[list[Series], Form, list[list[Array]]]:
        """The series' tails, their form, and a (horizon, targets) array by line and series."""
        self._check_fitted()
        self._check_options()
        roles = Roles(*self.roles_)
        if history is None:
            tails, panel, form = self._training_data()
        else:
            series, form = self._read("history", history)
            count = len(roles.targets) + len(roles.past | roles.future | roles.static)
            check_orientation(series, form, count, self.window_)
            panel = self._cleaned(Panel.of(series, roles), series, roles)
            tails = self._tails(series, roles)
        if (future is None) == bool(roles.future):
            raise ValueError(
                f"future must have the columns {list(roles.future)} for the next {self.horizon} "
                "steps, got None" if roles.future else "future needs a fit with future_columns"
            )  # fmt: skip
        ahead = None
        if roles.future:
            known = self._read("future", future, lookup=True)[0]
            ahead = np.stack(roles.future_values(tails, known, self.horizon))
        predictor = self._predictor()
        lines = predictor.forecast(panel, panel.ends(), levels, ahead)
        report_discontinued(np.isnan(lines[0, :, 0]), panel, tails, predictor.longest_gap)
        edges = list(itertools.pairwise(panel.owners.searchsorted(np.arange(len(tails) + 1))))
        return tails, form, [[side_by_side(line[a:b]) for a, b in edges] for line in lines]

    def _predict(self, history: Any, future: Any, levels: list[float]) -> list[Any]:
        tails, form, lines = self._answer(history, future, levels)
        return [write(line, tails, form) for line in lines]
