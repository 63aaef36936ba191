"""Layers: they check arguments and hold weights, and each adds its nodes to a model's graph."""

from .base import Layer
from .convolutional import Conv2D, ConvLSTM
from .crf import CRF
from .custom import CustomRNN
from .dropout import Dropout
from .embedding import Embedding
from .graph import Graph
from .imported import ImportedGraph
from .joined_pooling import AttentionPool, JoinedPool
from .masking import Masking
from .norms import BatchNorm, LayerNorm
from .parameter import Parameter, Weight
from .pointwise import Activation, Dense, Softmax
from .pooling import LastPool, MaxPool, MeanPool
from .rearranging import Flip, Merge
from .recurrent import GRU, LSTM, RNN
from .resampling import AveragePool1D, Crop1D, MaxPool1D, Pad1D, Upsample1D
from .reshaping import Flatten, Repeat, Reshape
from .seq2seq import Seq2Seq
from .sequential import Sequential
from .spatial import SpatialPool
from .temporal import Conv1D
from .tying import TiedDense
from .word_dropout import WordDropoutEmbedding

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "AttentionPool",
    "AveragePool1D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "ConvLSTM",
    "Crop1D",
    "CustomRNN",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "Flip",
    "Graph",
    "ImportedGraph",
    "JoinedPool",
    "LastPool",
    "Layer",
    "LayerNorm",
    "Masking",
    "MaxPool",
    "MaxPool1D",
    "MeanPool",
    "Merge",
    "Pad1D",
    "Parameter",
    "Repeat",
    "Reshape",
    "Seq2Seq",
    "Sequential",
    "Softmax",
    "SpatialPool",
    "TiedDense",
    "Upsample1D",
    "Weight",
    "WordDropoutEmbedding",
]
