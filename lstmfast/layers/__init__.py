"""Layers: they check arguments and hold weights, and each adds its nodes to a model's graph."""

from .base import Layer
from .convolutional import Conv2D, ConvLSTM
from .crf import CRF
from .dropout import Dropout
from .embedding import Embedding
from .graph import Graph
from .imported import ImportedGraph
from .joined_pooling import AttentionPool, JoinedPool
from .masking import Masking
from .parameter import Parameter, Weight
from .pointwise import Activation, Dense, Softmax
from .pooling import LastPool, MaxPool, MeanPool
from .rearranging import Flip, Merge
from .recurrent import GRU, LSTM, RNN
from .seq2seq import Seq2Seq
from .sequential import Sequential
from .spatial import Flatten, SpatialPool
from .tying import TiedDense
from .word_dropout import WordDropoutEmbedding

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "AttentionPool",
    "Conv2D",
    "ConvLSTM",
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
    "Masking",
    "MaxPool",
    "MeanPool",
    "Merge",
    "Parameter",
    "Seq2Seq",
    "Sequential",
    "Softmax",
    "SpatialPool",
    "TiedDense",
    "Weight",
    "WordDropoutEmbedding",
]
