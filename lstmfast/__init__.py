"""Fast recurrent networks for CPUs."""

from . import losses, plots, schedules
from .config import __version__, get_config, show_config
from .interop import from_keras, from_onnx, from_torch, to_onnx, to_torch_state_dict
from .layers import (
    GRU,
    LSTM,
    RNN,
    Activation,
    Dense,
    Dropout,
    Embedding,
    Flip,
    LastPool,
    Layer,
    Masking,
    MaxPool,
    MeanPool,
    Merge,
    Sequential,
    Softmax,
    Stream,
    step_many,
)
from .optimizers import SGD, Adam
from .storage import load, save
from .threads import get_num_threads, set_num_threads
from .training import Callback, EarlyStopping, Minibatch, ReduceOnPlateau, evaluate, fit

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Activation",
    "Adam",
    "Callback",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flip",
    "LastPool",
    "Layer",
    "Masking",
    "MaxPool",
    "MeanPool",
    "Merge",
    "Minibatch",
    "ReduceOnPlateau",
    "Sequential",
    "Softmax",
    "Stream",
    "__version__",
    "evaluate",
    "fit",
    "from_keras",
    "from_onnx",
    "from_torch",
    "get_config",
    "get_num_threads",
    "load",
    "losses",
    "plots",
    "save",
    "schedules",
    "set_num_threads",
    "show_config",
    "step_many",
    "to_onnx",
    "to_torch_state_dict",
]
