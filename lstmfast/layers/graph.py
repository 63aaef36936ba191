"""A model that is any graph of values."""

from __future__ import annotations

from .base import Layer


class Graph(Layer):
    """Nodes over named inputs and outputs. One of them is an array, and several are a dict by name.

    `from_onnx` makes one, with the file's own shapes.
    """
