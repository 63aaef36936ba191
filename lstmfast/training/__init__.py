"""The one training loop, and what feeds, watches and saves it."""

from .api import evaluate, fit
from .batches import Minibatch
from .callbacks import Callback, EarlyStopping, ReduceOnPlateau
from .loop import Run

__all__ = ["Callback", "EarlyStopping", "Minibatch", "ReduceOnPlateau", "Run", "evaluate", "fit"]
