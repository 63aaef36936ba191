"""Seeded random branching models, against PyTorch on each sequence alone."""

import os
from typing import NamedTuple

import numpy as np
import pytest
from support import TOLERANCE, generator

import lstmfast as lf
from lstmfast import ops

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
F = torch.nn.functional

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", "60"))
STEPS, LENGTHS = 9, np.array([9, 4, 7])
ACTIVATIONS = [
    "tanh",
    "sigmoid",
    "elu",
    "gelu",
    "silu",
    "softplus",
    "softsign",
    "leaky_relu",
    "relu",
]


class Both(NamedTuple):
    """A symbol, and each sequence's (time, features) or (features,) in PyTorch."""

    symbol: lf.Symbol
    tensors: list

    @property
    def width(self):
        return self.symbol.shape[-1]

    @property
    def steps(self):
        return [len(x) for x in self.tensors] if self.symbol.ndim == 3 else None


class Writer:
    """Each method whose name starts with "add" writes one more part in both libraries.

    With `norms_batches` it may write a batch norm, and PyTorch's results are those of training.
    """

    def __init__(self, seed, dtype, norms_batches=False):
        self.norms_batches = norms_batches
        self.rng, self.dtype = generator("graph", seed), dtype
        self.inputs, self.arrays, self.leaves, self.weights = {}, {}, {}, {}
        self.values, self.used, self.reusable = [], set(), []
        self.input("x", (STEPS, self.size()), LENGTHS)
        if self.rng.random() < 0.6:
            self.input("static", (self.size(),), None)
        if self.rng.random() < 0.3:
            self.input("other", (STEPS - 2, self.size()), np.array([5, 7, 6]))
        if self.rng.random() < 0.3:
            self.tokens()
        methods = [getattr(self, name) for name in vars(Writer) if name.startswith("add")]
        for _ in range(self.rng.integers(4, 14)):
            self.values += filter(None, [self.choose(methods)()])

    def size(self):
        return int(self.rng.choice([2, 3, 5, 8, 19]))

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def numbers(self, *shape, scale=1.0):
        return (scale * self.rng.normal(size=shape)).astype(self.dtype)

    def input(self, name, shape, lengths):
        self.inputs[name] = lf.Input(
            shape if lengths is None else (None, shape[1]), dtype=self.dtype
        )
        self.arrays[name] = self.numbers(len(LENGTHS), *shape)
        leaf = self.leaves[name] = torch.tensor(self.arrays[name]).double().requires_grad_()
        rows = (
            list(leaf) if lengths is None else [x[:n] for x, n in zip(leaf, lengths, strict=True)]
        )
        self.values.append(Both(self.inputs[name], rows))

    def tokens(self):
        layer = lf.Embedding(6, self.size(), dtype=self.dtype)
        ids = self.arrays["ids"] = self.rng.integers(6, size=(len(LENGTHS), STEPS))
        self.inputs["ids"], table = lf.Input((None,), dtype="int64"), self.own(layer)["weight"]
        rows = [table[own[:n]] for own, n in zip(torch.tensor(ids), LENGTHS, strict=True)]
        self.values.append(Both(layer(self.inputs["ids"]), rows))

    def own(self, layer):
        """Gives the layer random weights, and returns PyTorch's copy of them."""
        arrays = {
            name: self.numbers(*own.shape, scale=np.prod(own.shape[1:] or 4) ** -0.5)
            for name, own in layer.parameters().items()
        }
        layer.load_parameters(arrays)
        self.weights[layer] = {
            n: torch.tensor(w).double().requires_grad_() for n, w in arrays.items()
        }
        return self.weights[layer]

    def parameter(self, *shape):
        symbol = lf.Parameter(np.zeros(shape), dtype=self.dtype)
        return symbol, self.own(symbol._layer)["weight"]

    def pick(self, fits=lambda x: True):
        if not (fitting := [x for x in self.values if fits(x)]):
            return None
        x = self.choose(fitting[-3:] if self.rng.random() < 0.6 else fitting)
        self.used.add(x.symbol)
        return x

    def sequence(self, least=1):
        return self.pick(lambda x: x.steps and min(x.steps) >= least)

    def pair(self):
        a = self.pick()
        return a, self.pick(lambda b: not (a.steps and b.steps) or a.steps == b.steps)

    def mapped(self, ours, theirs, *operands):
        rows = zip(*[x.tensors for x in operands], strict=True)
        return Both(ours(*[x.symbol for x in operands]), [theirs(*own) for own in rows])

    def layered(self, layer, theirs, x):
        self.reusable.append((layer, theirs))
        return self.mapped(layer, theirs, x)

    def dense(self, x, width):
        w = self.own(layer := lf.Dense(x.width, width, dtype=self.dtype))
        return self.layered(layer, lambda x: F.linear(x, w["weight"], w["bias"]), x)

    def add_dense(self):
        return self.dense(self.pick(), self.size())

    def add_layer_again(self):
        layer, theirs = self.choose(self.reusable or [(None, None)])
        x = layer and self.pick(lambda x: min(x.steps or [0]) >= 4 * layer.uses_time)
        if x is None:
            return None
        return self.mapped(layer, theirs, self.dense(x, layer.input_size))

    def cell(self, x, width, **options):
        w = self.own(layer := lf.LSTM(x.width, width, dtype=self.dtype, **options))
        module = torch.nn.LSTM(x.width, width, dtype=torch.float64, **options)
        own = {name.replace("bias", "bias_ih"): tensor for name, tensor in w.items()}
        own |= {name.replace("bias", "bias_hh"): 0 * w[name] for name in w if "bias" in name}
        return layer, lambda *given: torch.func.functional_call(module, own, given)

    def add_lstm(self):
        x, options = self.sequence(), self.choose([{}, {"bidirectional": True}, {"num_layers": 2}])
        layer, theirs = self.cell(x, self.size(), **options)
        return self.layered(layer, lambda x: theirs(x)[0], x)

    def add_encoder_and_decoder(self):
        source, target, width = self.sequence(), self.sequence(), self.size()
        (encoder, encode), (decoder, decode) = self.cell(source, width), self.cell(target, width)
        return self.mapped(
            lambda x, y: decoder(y, state=encoder(x, return_state=True)[1]),
            lambda x, y: decode(y, encode(x)[1])[0],
            source,
            target,
        )

    def add_convolution(self):
        if (x := self.sequence(4)) is None:
            return None
        groups, stride = self.choose([1, 1, x.width]), self.choose([1, 1, 2])
        padding, sides = self.choose([("causal", (2, 0)), (1, (1, 1)), ("valid", (0, 0))])
        options = {"stride": stride, "groups": groups}
        width = self.size() if groups == 1 else groups
        w = self.own(
            layer := lf.Conv1D(x.width, width, 3, padding=padding, dtype=self.dtype, **options)
        )
        return self.layered(
            layer, lambda x: F.conv1d(F.pad(x.T, sides), *w.values(), **options).T, x
        )

    def add_resampling(self):
        ours, theirs = self.choose([
            (lf.AveragePool1D(2), lambda x: F.avg_pool1d(x.T, 2).T),
            (lf.MaxPool1D(2, stride=1), lambda x: F.max_pool1d(x.T, 2, 1).T),
            (lf.MaxPool1D(3, stride=2, padding=1), lambda x: F.max_pool1d(x.T, 3, 2, 1).T),
            (lf.Pad1D(1, 2), lambda x: F.pad(x, (0, 0, 1, 2))),
            (lf.Upsample1D(2), lambda x: x.repeat_interleave(2, 0)),
            (lambda x: x[:, 1:] - x[:, :-1], lambda x: x.diff(dim=0)),
            (lambda x: x[:, ::-1], lambda x: x.flip(0)),
            (lambda x: x[:, -2:], lambda x: x[-2:]),
        ])  # fmt: skip
        return self.mapped(ours, theirs, self.sequence(2))

    def add_layer_norm(self):
        x = self.pick()
        w = self.own(layer := lf.LayerNorm(x.width, eps=0.1, dtype=self.dtype))
        return self.layered(layer, lambda x: F.layer_norm(x, x.shape[-1:], *w.values(), 0.1), x)

    def add_reshape(self):
        x = self.sequence(2)
        size = self.choose([1, 2 * x.width, x.width + 1])
        return self.mapped(lf.Reshape((-1, size)), lambda x: x.ravel().unfold(0, size, size), x)

    def add_batch_norm(self):
        if not self.norms_batches:
            return None
        x = self.pick()
        w = self.own(layer := lf.BatchNorm(x.width, eps=0.1, dtype=self.dtype))
        rows = [own.reshape(-1, x.width) for own in x.tensors]
        y = F.batch_norm(torch.cat(rows), None, None, w["weight"], w["bias"], True, eps=0.1)
        ys = zip(y.split([*map(len, rows)]), x.tensors, strict=True)
        return Both(layer(x.symbol), [own.view_as(like) for own, like in ys])

    def add_activation(self):
        name = self.choose(ACTIVATIONS)
        return self.mapped(getattr(ops, name), getattr(F, name), self.pick())

    def add_arithmetic(self):
        a, b = self.pair()
        formula = self.choose([
            lambda a, b: a + b, lambda a, b: a * b - 0.5 * a, lambda a, b: a / (1 + b**2)
        ])  # fmt: skip
        b = b if a.width == b.width else self.dense(b, self.choose([1, a.width]))
        return self.mapped(formula, formula, a, b)

    def add_concatenation(self):
        def theirs(*parts):
            steps = max(x.shape[:-1] for x in parts)
            return torch.cat([x.expand(*steps, -1) for x in parts], -1)

        return self.mapped(lambda *parts: ops.concatenate(parts), theirs, *self.pair())

    def add_slice(self):
        cut = self.choose([slice(1), slice(-2, None), slice(None, None, 2), [0, -1, 0]])
        return self.mapped(*[lambda x: x[..., cut]] * 2, self.pick())

    def add_parameters(self):
        x, width = self.pick(), self.size()
        (matrix, w), (gain, g) = self.parameter(x.width, width), self.parameter(x.width)
        return self.mapped(
            lambda x: ops.tanh(x @ matrix) @ matrix.T * ops.exp(gain),
            lambda x: torch.tanh(x @ w) @ w.T * g.exp(),
            x,
        )

    def add_summary(self):
        ours, theirs = self.choose([
            (lambda x: x[:, -1], lambda x: x[-1]),
            (lambda x: ops.mean(x, 1), lambda x: x.mean(0)),
            (lambda x: ops.max(x, 1), lambda x: x.max(0).values),
            (lambda x: ops.sum(ops.softmax(x, 1) * x, 1), lambda x: (x.softmax(0) * x).sum(0)),
        ])  # fmt: skip
        return self.mapped(ours, theirs, self.sequence())

    def add_softmax(self):
        return self.mapped(ops.log_softmax, lambda x: x.log_softmax(-1), self.pick())

    def add_repeat(self):
        if (x := self.pick(lambda x: not x.steps)) is None:
            return None
        if self.rng.random() < 0.5:
            return self.mapped(lf.Repeat(5), lambda x: x.expand(5, -1), x)
        return self.mapped(lf.Repeat(), lambda x, like: x.expand(len(like), -1), x, self.sequence())

    def add_attention(self):
        keys = self.sequence()
        queries, values = self.dense(self.pick(), keys.width), self.dense(keys, self.size())
        return self.mapped(
            ops.attention, lambda q, k, v: (q @ k.T).softmax(-1) @ v, queries, keys, values
        )


def padded(tensors, shape):
    array = np.zeros(shape)
    for row, x in zip(array, tensors, strict=True):
        row[: len(x)] = x.detach()
    return array


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_outputs_and_all_gradients_match_pytorch(seed, dtype):
    writer = Writer(seed, dtype, norms_batches=seed % 2)
    ends = [x for x in writer.values[:-1] if x.symbol not in writer.used] + writer.values[-1:]
    outputs = {f"y{index}": x for index, x in enumerate([*ends, writer.pick()])}
    model = lf.Graph(writer.inputs, {name: x.symbol for name, x in outputs.items()})
    lengths = {"x": LENGTHS, "ids": LENGTHS, "other": np.array([5, 7, 6])}
    lengths = {name: own for name, own in lengths.items() if name in writer.inputs}
    x = writer.arrays

    y, _, backward = model.forward(x, None, lengths, checkpoint=[False, False, 2][seed % 3])
    dy = {name: writer.numbers(*own.shape) for name, own in y.items()}
    dx, _, grads = backward(dy)
    sum(
        (row * torch.tensor(own[: len(row)])).sum()
        for name, both in outputs.items()
        for row, own in zip(both.tensors, dy[name], strict=True)
    ).backward()

    leaves = {f"{name}.{own}": w for name, layer in model.layers.items()
              for own, w in writer.weights.get(layer, {}).items()}  # fmt: skip
    assert leaves.keys() == grads.keys()
    expected = {name: padded(both.tensors, y[name].shape) for name, both in outputs.items()}
    for name, leaf in (leaves | writer.leaves).items():
        expected[name] = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
    found = grads | (dx if isinstance(dx, dict) else {"x": dx})
    # The second call takes the compiled path.
    has_norm = any(isinstance(layer, lf.BatchNorm) for layer in model.layers.values())
    for results in (y, *[model(x, None, lengths)[0] for _ in range(0 if has_norm else 2)]):
        for name, own in expected.items():
            error = np.abs((found | results)[name] - own).max()
            assert error <= TOLERANCE[dtype] * max(1, np.abs(own).max()), name


def test_a_saved_model_streams_pytorchs_outputs_or_refuses(tmp_path):
    streamed = 0
    for seed in range(EXAMPLES):
        writer = Writer(seed, "float64")
        both = writer.choose(writer.values[len(writer.inputs) :] or writer.values)
        lf.save(lf.Graph(writer.inputs, both.symbol), tmp_path / "model")
        try:
            stream = lf.load(tmp_path / "model").stream()
        except ValueError as error:
            assert "cannot stream" in str(error)
            continue
        if "other" not in writer.inputs:
            # The first sequence has no padding.
            parts = [
                {n: x[0] if n == "static" else x[0, cut] for n, x in writer.arrays.items()}
                for cut in (slice(4), slice(4, None))
            ]
            y = np.concatenate([stream.run(part) for part in parts])
            np.testing.assert_allclose(
                y if both.steps else y[-1], both.tensors[0].detach(), 1e-11, 1e-11
            )
            streamed += 1
    assert streamed > EXAMPLES // 8
