"""The layers on frames as plain equations: the reference's own, on frames flattened to vectors."""

import math

import numpy as np
import reference
from autodiff import Value, concatenate


def gather(a, index):
    """`a[index]` of the flattened value, where an index may repeat and -1 gives zero."""

    def scatter(g):
        return np.bincount(index.ravel() + 1, g.ravel(), a.data.size + 1)[1:].reshape(a.data.shape)

    return Value(np.append(a.data, 0)[index], (a, scatter))


class Kernel:
    """Stands for a matrix. Its product is `gates` flattened frames, one after the other."""

    def __init__(self, weight, frame, gates=1):
        self.weight, self.frame, self.gates = weight, frame, gates

    def __matmul__(self, x):
        tall, wide = self.weight.data.shape[2:]
        index = np.arange(x.data.size).reshape(*self.frame[:2], -1)
        index = np.pad(index, [(tall // 2,) * 2, (wide // 2,) * 2, (0, 0)], constant_values=-1)
        patches = gather(x, np.lib.stride_tricks.sliding_window_view(index, (tall, wide), (0, 1)))
        a, w = patches.data, self.weight.data
        y = Value(
            np.tensordot(a, w, ([2, 3, 4], [1, 2, 3])),
            (patches, lambda g: np.tensordot(g, w, 1)),
            (self.weight, lambda g: np.tensordot(g, a, ([0, 1], [0, 1]))),
        )
        order = np.arange(y.data.size).reshape(*self.frame[:2], self.gates, -1)
        return gather(y, np.moveaxis(order, 2, 0).ravel())


def on_each_pixel(weights, frame, gates=1):
    def spread(name, weight):
        if weight.data.ndim == 4:
            return Kernel(weight, frame, gates)
        index = np.arange(weight.data.size).reshape(gates if name == "bias" else 1, -1)
        return gather(weight, np.tile(index, frame[0] * frame[1]).ravel())

    return {name: spread(name, weight) for name, weight in weights.items()}


class ConvLSTM(reference.LSTM):
    def __init__(self, input_shape, hidden_size, num_layers=1, *, kernel_size=3, **options):
        self.frame, self.kernel = input_shape, tuple(np.broadcast_to(kernel_size, 2))
        self.pixel = reference.LSTM(input_shape[2], hidden_size, num_layers, **options)
        units = math.prod(input_shape[:2]) * hidden_size
        super().__init__(math.prod(input_shape), units, num_layers, **options)

    def shapes(self):
        return {k: s + self.kernel * (len(s) == 2) for k, s in self.pixel.shapes().items()}

    def step(self, w, x, h, c):
        return super().step(on_each_pixel(w, self.frame, 4), x, h, c)


class Conv2D(reference.Dense):
    def __init__(self, input_shape, channels, *, kernel_size=3, **options):
        super().__init__(input_shape[2], channels, **options)
        self.frame, self.shape = input_shape, (*self.shape, *np.broadcast_to(kernel_size, 2))

    def output_size(self, input_size):
        return math.prod(self.frame[:2]) * self.shape[0]

    def apply(self, p, x):
        return super().apply(on_each_pixel(p, self.frame), x)


class SpatialPool(reference.Stepwise):
    def __init__(self, input_shape, mode="mean", *, size=None):
        super().__init__()
        height, width, channels = input_shape
        tall, wide = np.broadcast_to(size or (height, width), 2)
        index = np.arange(height * width * channels).reshape(input_shape)
        self.blocks = [
            index[y : y + tall, x : x + wide].reshape(-1, channels)
            for y in range(0, height, tall)
            for x in range(0, width, wide)
        ]
        self.pool = {"mean": reference.MeanPool, "max": reference.MaxPool}[mode]()

    def output_size(self, input_size):
        return len(self.blocks) * self.blocks[0].shape[1]

    def apply(self, p, x):
        return concatenate([self.pool.reduce([x[i] for i in block]) for block in self.blocks])


def Flatten(input_shape):
    return reference.Activation("linear")


def __getattr__(name):
    return getattr(reference, name)
