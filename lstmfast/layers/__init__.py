"""Layers: they check arguments and hold weights, and run as chains of compiled stages."""

from .base import Layer
from .dropout import Dropout
from .embedding import Embedding
from .masking import Masking
from .pointwise import Activation, Dense, Softmax
from .pooling import LastPool, MaxPool, MeanPool
from .rearranging import Flip, Merge
from .recurrent import GRU, LSTM, RNN
from .sequential import Sequential
from .stream import Stream, step_many

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Dense",
    "Dropout",
    "Embedding",
    "Flip",
    "LastPool",
    "Layer",
    "Masking",
    "MaxPool",
    "MeanPool",
    "Merge",
    "Sequential",
    "Softmax",
    "Stream",
    "step_many",
]
