"""Forecasts of one time series or many."""

from .backtest import Backtest
from .forecaster import LSTMForecaster

__all__ = ["Backtest", "LSTMForecaster"]
