"""Fast recurrent networks for CPUs."""

from importlib.util import find_spec as _find_spec

# Python finds a clone's folder before an installed copy, and would blame a circular import.
if _find_spec(f"{__name__}._runtime") is None:
    raise ImportError(
        f"lstmfast in {__path__[0]} is not compiled for this Python. To use an installed copy, "
        "start Python outside that clone; to use the clone, run `pip install -e .` in it"
    )

from . import ctc, losses, ops, plots, schedules
from .config import __version__, get_config, show_config
from .graph.streams import Stream, step_many
from .keras import from_keras
from .language import generate, perplexity
from .layers import (
    CRF,
    GRU,
    LSTM,
    RNN,
    Activation,
    AttentionPool,
    AveragePool1D,
    BatchNorm,
    Conv1D,
    Conv2D,
    ConvLSTM,
    Crop1D,
    CustomRNN,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Flip,
    Graph,
    JoinedPool,
    LastPool,
    Layer,
    LayerNorm,
    Masking,
    MaxPool,
    MaxPool1D,
    MeanPool,
    Merge,
    Pad1D,
    Parameter,
    Repeat,
    Reshape,
    Seq2Seq,
    Sequential,
    Softmax,
    SpatialPool,
    TiedDense,
    Upsample1D,
    WordDropoutEmbedding,
)
from .onnx.models import from_onnx, to_onnx
from .optimizers import SGD, Adam
from .quantization import quantize
from .storage import load, save
from .symbols.inputs import Input
from .symbols.symbol import Symbol
from .threads import get_num_threads, set_num_threads
from .torch.export import to_torch_state_dict
from .torch.importer import from_torch
from .training import Callback, EarlyStopping, Minibatch, ReduceOnPlateau, evaluate, fit

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Activation",
    "Adam",
    "AttentionPool",
    "AveragePool1D",
    "BatchNorm",
    "Callback",
    "Conv1D",
    "Conv2D",
    "ConvLSTM",
    "Crop1D",
    "CustomRNN",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "Flip",
    "Graph",
    "Input",
    "JoinedPool",
    "LastPool",
    "Layer",
    "LayerNorm",
    "Masking",
    "MaxPool",
    "MaxPool1D",
    "MeanPool",
    "Merge",
    "Minibatch",
    "Pad1D",
    "Parameter",
    "ReduceOnPlateau",
    "Repeat",
    "Reshape",
    "Seq2Seq",
    "Sequential",
    "Softmax",
    "SpatialPool",
    "Stream",
    "Symbol",
    "TiedDense",
    "Upsample1D",
    "WordDropoutEmbedding",
    "__version__",
    "ctc",
    "evaluate",
    "fit",
    "from_keras",
    "from_onnx",
    "from_torch",
    "generate",
    "get_config",
    "get_num_threads",
    "load",
    "losses",
    "ops",
    "perplexity",
    "plots",
    "quantize",
    "save",
    "schedules",
    "set_num_threads",
    "show_config",
    "step_many",
    "to_onnx",
    "to_torch_state_dict",
]
