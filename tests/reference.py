"""Every layer as plain float64 equations, one sequence and one step at a time.

The classes take the constructor arguments of their lstmfast namesakes and follow the same
protocol, on batch-first padded arrays and without dropout. So `make(lstmfast)` and
`make(reference)` give a layer and its check from one description.
"""

import math

import numpy as np
from autodiff import Value, backpropagate, concatenate


def clip(a, low, high):
    return a.pointwise(np.clip(a.data, low, high), (low < a.data) & (a.data < high))


def clip_size(a, limit):
    return a if limit is None else clip(a, -limit, limit)


def tanh(a):
    return a.pointwise(np.tanh(a.data), 1 - np.tanh(a.data) ** 2)


def sigmoid(a):
    s = np.exp(-np.logaddexp(0, -a.data))
    return a.pointwise(s, s * np.exp(-np.logaddexp(0, a.data)))


def softsign(a):
    return a.pointwise(a.data / (1 + abs(a.data)), 1 / (1 + abs(a.data)) ** 2)


def gelu(a):
    below = (1 + np.vectorize(math.erf)(a.data / math.sqrt(2))) / 2
    return a * a.pointwise(below, np.exp(-(a.data**2) / 2) / math.sqrt(2 * math.pi))


def elu(a, alpha=1.0):
    below = alpha * a.pointwise(np.expm1(a.data), np.exp(a.data))
    return a * (a.data > 0) + below * (a.data <= 0)


ACTIVATIONS = {
    "elu": elu,
    "selu": lambda a: 1.0507009873554805 * elu(a, 1.6732632423543772),
    "gelu": gelu,
    "gelu_tanh": lambda a: 0.5 * a * (1 + tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
    "silu": lambda a: a * sigmoid(a),
    "softplus": lambda a: a.pointwise(np.logaddexp(0, a.data), sigmoid(a).data),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "softsign": softsign,
    "relu": lambda a: a * (a.data > 0),
    "leaky_relu": lambda a, slope: a * np.where(a.data > 0, 1, slope),
    "linear": lambda a, scale=1.0, offset=0.0: scale * a + offset,
    "hard_sigmoid": lambda a, slope=0.2, offset=0.5: clip(slope * a + offset, 0, 1),
    "scaled_tanh": lambda a, outer, inner: outer * tanh(inner * a),
}


def activate(spec, a):
    name, *constants = (spec,) if isinstance(spec, str) else spec
    return ACTIVATIONS[name](a, *constants)


def normalise(a, gain):
    centred = a - a.mean()
    return gain * centred * ((centred * centred).mean() + 1e-5) ** -0.5


def map_state(function, state, *others):
    """Apply `function` to every array of a state: None, an array, or a tuple or list of states."""
    if state is None:
        return None
    if isinstance(state, tuple | list):
        groups = zip(state, *others, strict=True)
        return type(state)(map_state(function, *group) for group in groups)
    return function(state, *others)


def fill_state(state, zeros):
    """`state`, with the matching part of `zeros` wherever it is None."""
    if state is None:
        return zeros
    if isinstance(zeros, tuple | list):
        return type(zeros)(map(fill_state, state, zeros))
    return state


class Layer:
    """Runs a batch through `run`, which a subclass writes for a single sequence.

    `run(p, steps, state, resets, truncate)` takes a list with a vector per step, and returns such
    a list (or one vector, if it pools) and the final state.
    """

    def __init__(self):
        self.weights = {}

    def shapes(self):
        return {}

    def zero_state(self, batch):
        return None

    def output_size(self, input_size):
        return input_size

    def output_steps(self, length):
        return length

    def load_parameters(self, weights):
        self.weights = {name: np.array(weights[name], np.float64) for name in self.shapes()}

    def __call__(self, x, state=None, lengths=None, *, resets=None):
        return self.forward(x, state, lengths, resets=resets)[:2]

    def forward(self, x, state=None, lengths=None, *, resets=None, truncate=None):
        batch, time = x.shape[:2]
        lengths = [time] * batch if lengths is None else lengths
        resets = np.zeros((batch, time), bool) if resets is None else resets
        zeros, width = self.zero_state(batch), self.output_size(x.shape[-1])
        p = {name: Value(weight) for name, weight in self.weights.items()}
        initial = map_state(lambda a: Value(np.ravel(a)), fill_state(state, zeros))

        # Each entry: where a vector belongs in x or y, and the vector.
        inputs, outputs, finals = [], [], []
        for b, length in enumerate(lengths):
            steps = [Value(x[b, t]) for t in range(length)]
            own = map_state(lambda flat, like, b=b: _rows(flat, like.shape, b), initial, zeros)
            result, final = self.run(p, steps, own, resets[b], truncate)
            pooled = isinstance(result, Value)
            inputs += [((b, t), step) for t, step in enumerate(steps)]
            outputs += [(b, result)] if pooled else [((b, t), v) for t, v in enumerate(result)]
            finals.append(final)

        y = np.zeros((batch, *([] if pooled else [self.output_steps(time)]), width))
        for index, vector in outputs:
            y[index] = vector.data
        final = map_state(lambda _, *rows: concatenate(_by_layer(rows)), zeros, *finals)

        def backward(dy, dstate=None):
            seeds = [(vector, dy[index]) for index, vector in outputs]
            map_state(lambda v, d: seeds.append((v, np.ravel(d))), final, fill_state(dstate, zeros))
            gradient = backpropagate(seeds)
            dx = np.zeros(x.shape)
            for index, step in inputs:
                dx[index] = gradient(step)
            return (
                dx if x.ndim == 3 else None,
                map_state(lambda v, like: gradient(v).reshape(like.shape), initial, zeros),
                {name: gradient(value) for name, value in p.items()},
            )

        return y, map_state(lambda v, like: v.data.reshape(like.shape), final, zeros), backward


class _Rows(dict):
    """One sequence's part of a state array: a vector for each layer and direction."""


def _rows(flat, shape, b):
    indices = np.arange(flat.data.size).reshape(shape)
    return _Rows({k: flat[indices[k, b]] for k in range(shape[0])})


def _by_layer(sequences):
    return [rows[k] for k in sequences[0] for rows in sequences]


class Recurrent(Layer):
    """Stacking, directions, resets and truncation around a subclass's `step`."""

    def __init__(
        self,
        input_size,
        hidden_size,
        num_layers=1,
        *,
        bias=True,
        bidirectional=False,
        reverse=False,
        return_sequences=True,
        gate_clip=None,
        zoneout=0.0,
        dtype=None,
        backend=None,
    ):
        super().__init__()
        self.zoneout = zoneout
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.gate_clip, self.return_sequences = bias, gate_clip, return_sequences
        self.directions = {"": False, "_reverse": True} if bidirectional else {"": reverse}
        self.state_sizes = {"h": hidden_size}
        self.history = None  # while tracing: (layer and direction, step, named vectors)

    def output_size(self, input_size):
        return len(self.directions) * self.state_sizes["h"]

    def cell_shapes(self, input_size):
        rows = len(self.gates) * self.hidden_size
        shapes = {"weight_ih": (rows, input_size), "weight_hh": (rows, self.state_sizes["h"])}
        return shapes | ({"bias": (rows,)} if self.bias else {})

    def shapes(self):
        return {
            f"{name}_l{layer}{suffix}": shape
            for layer in range(self.num_layers)
            for suffix in self.directions
            for name, shape in self.cell_shapes(
                self.output_size(None) if layer else self.input_size
            ).items()
        }

    def zero_state(self, batch):
        count = self.num_layers * len(self.directions)
        arrays = tuple(np.zeros((count, batch, size)) for size in self.state_sizes.values())
        return arrays if len(arrays) > 1 else arrays[0]

    def split(self, sums):
        size = self.hidden_size
        return {gate: sums[k * size : (k + 1) * size] for k, gate in enumerate(self.gates)}

    def squash(self, spec, total):
        return activate(spec, clip_size(total, self.gate_clip))

    def run(self, p, steps, state, resets, truncate):
        initial = state if isinstance(state, tuple) else (state,)
        final = tuple(_Rows() for _ in initial)
        k = 0
        for layer in range(self.num_layers):
            outputs, last = [], []
            for suffix, backwards in self.directions.items():
                w = {name: p[f"{name}_l{layer}{suffix}"] for name in self.cell_shapes(0)}
                carried = [rows[k] for rows in initial]
                hs, carried = self.scan(k, w, steps, carried, backwards, resets, truncate)
                for rows, vector in zip(final, carried, strict=True):
                    rows[k] = vector
                outputs.append(hs)
                last.append(carried[0])
                k += 1
            steps = [concatenate(parts) for parts in zip(*outputs, strict=True)]
        result = steps if self.return_sequences else concatenate(last)
        return result, final if isinstance(state, tuple) else final[0]

    def scan(self, k, w, steps, carried, backwards, resets, truncate):
        length = len(steps)
        hs = [None] * length
        for t in reversed(range(length)) if backwards else range(length):
            crossed = t + 1 if backwards else t  # boundary n lies between steps n - 1 and n
            if crossed < length and resets[crossed]:
                carried = [Value(np.zeros_like(v.data)) for v in carried]
            if truncate and 0 < crossed < length and crossed % truncate == 0:
                carried = [v.detach() for v in carried]
            named = self.step(w, steps[t], *carried)
            rates = np.broadcast_to(self.zoneout, len(carried)).tolist()
            for name, old, rate in zip(self.state_sizes, carried, rates, strict=True):
                named[name] = rate * old + (1 - rate) * named[name] if rate else named[name]
            carried = [named[name] for name in self.state_sizes]
            hs[t] = named["h"]
            if self.history is not None:
                self.history.append((k, t, named))
        return hs, carried

    def trace(self, x, state=None, lengths=None, *, resets=None):
        batch, time = x.shape[:2]
        count = self.num_layers * len(self.directions)
        traces = {}
        for b in range(batch):
            self.history, row = [], slice(b, b + 1)
            self(
                x[row],
                map_state(lambda a, row=row: a[:, row], state),
                None if lengths is None else lengths[row],
                resets=None if resets is None else resets[row],
            )
            for k, t, named in self.history:
                for name, vector in named.items():
                    shape = (count, batch, time, vector.data.size)
                    traces.setdefault(name, np.zeros(shape))[k, b, t] = vector.data
        self.history = None
        return traces


class RNN(Recurrent):
    gates = "h"

    def __init__(self, *sizes, nonlinearity="tanh", **shared):
        super().__init__(*sizes, **shared)
        self.nonlinearity = nonlinearity

    def step(self, w, x, h):
        total = w["weight_ih"] @ x + w["weight_hh"] @ h + w.get("bias", 0.0)
        return {"h": self.squash(self.nonlinearity, total)}


class GRU(Recurrent):
    gates = "rzn"

    def __init__(
        self, *sizes, reset_after=True, gate_activation="sigmoid", activation="tanh", **shared
    ):
        super().__init__(*sizes, **shared)
        self.reset_after = reset_after
        self.gate_activation, self.activation = gate_activation, activation

    def cell_shapes(self, input_size):
        extra = {"bias_hn": (self.hidden_size,)} if self.bias and self.reset_after else {}
        return super().cell_shapes(input_size) | extra

    def step(self, w, x, h):
        from_x = self.split(w["weight_ih"] @ x + w.get("bias", 0.0))
        from_h = self.split(w["weight_hh"] @ h)
        r = self.squash(self.gate_activation, from_x["r"] + from_h["r"])
        z = self.squash(self.gate_activation, from_x["z"] + from_h["z"])
        if self.reset_after:
            recalled = r * (from_h["n"] + w.get("bias_hn", 0.0))
        else:
            recalled = self.split(w["weight_hh"] @ (r * h))["n"]
        n = self.squash(self.activation, from_x["n"] + recalled)
        return {"r": r, "z": z, "n": n, "h": z * h + (1 - z) * n}


class LSTM(Recurrent):
    def __init__(
        self,
        *sizes,
        proj_size=0,
        forget_gate=True,
        peephole=None,
        peephole_gates="ifo",
        layer_norm=False,
        cell_clip=None,
        gate_activation="sigmoid",
        activation="tanh",
        output_activation=None,
        **shared,
    ):
        super().__init__(*sizes, **shared)
        self.proj_size, self.forget_gate = proj_size, forget_gate
        self.layer_norm, self.cell_clip = layer_norm, cell_clip
        self.gates = "ifgo" if forget_gate is True else "igo"
        self.peephole = peephole
        self.peeping = [gate for gate in self.gates if peephole and gate in peephole_gates]
        self.gate_activation, self.activation = gate_activation, activation
        self.output_activation = output_activation or activation
        self.state_sizes = {"h": proj_size or self.hidden_size, "c": self.hidden_size}

    def cell_shapes(self, input_size):
        size, rows = self.hidden_size, len(self.gates) * self.hidden_size
        shapes = super().cell_shapes(input_size)
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, size)
        for gate in self.peeping:
            shapes[f"peephole_{gate}"] = (size, size) if self.peephole == "full" else (size,)
        if self.layer_norm:
            shapes["gain_hh"] = (rows,)
        if self.layer_norm is True:
            shapes |= {"gain_ih": (rows,), "gain_c": (size,)}
            shapes |= {"bias_c": (size,)} if self.bias else {}
        return shapes

    def step(self, w, x, h, c):
        from_x, from_h = w["weight_ih"] @ x, w["weight_hh"] @ h
        if "gain_ih" in w:
            from_x = normalise(from_x, w["gain_ih"])
        if "gain_hh" in w:
            from_h = normalise(from_h, w["gain_hh"])
        sums = self.split(from_x + from_h + w.get("bias", 0.0))

        def gate(name, cell):
            total = sums[name]
            if name in self.peeping:
                peephole = w[f"peephole_{name}"]
                total = total + (peephole @ cell if self.peephole == "full" else peephole * cell)
            return self.squash(self.gate_activation, total)

        i = gate("i", c)
        if self.forget_gate is True:
            f = gate("f", c)
        else:
            f = 1 - i if self.forget_gate == "coupled" else Value(np.ones(self.hidden_size))
        g = self.squash(self.activation, sums["g"])
        c = clip_size(f * c + i * g, self.cell_clip)
        o = gate("o", c)
        shown = normalise(c, w["gain_c"]) + w.get("bias_c", 0.0) if "gain_c" in w else c
        h = o * activate(self.output_activation, shown)
        if self.proj_size:
            h = w["weight_hr"] @ h
        return {"i": i, "f": f, "g": g, "o": o, "c": c, "h": h}


class Stepwise(Layer):
    """Applies `apply` to each step, or to the one vector that pooling left."""

    def run(self, p, steps, state, resets, truncate):
        if isinstance(steps, Value):
            return self.apply(p, steps), None
        return [self.apply(p, step) for step in steps], None


class Dense(Stepwise):
    def __init__(self, input_size, output_size, *, bias=True, dtype=None, backend=None):
        super().__init__()
        self.shape, self.bias = (output_size, input_size), bias

    def shapes(self):
        return {"weight": self.shape} | ({"bias": self.shape[:1]} if self.bias else {})

    def output_size(self, input_size):
        return self.shape[0]

    def apply(self, p, x):
        return p["weight"] @ x + p.get("bias", 0.0)


class Embedding(Stepwise):
    def __init__(self, num_embeddings, embedding_dim, *, dtype=None):
        super().__init__()
        self.shape = (num_embeddings, embedding_dim)

    def shapes(self):
        return {"weight": self.shape}

    def output_size(self, input_size):
        return self.shape[1]

    def apply(self, p, token):
        return p["weight"][int(token.data)]


class Activation(Stepwise):
    def __init__(self, spec):
        super().__init__()
        self.spec = spec

    def apply(self, p, x):
        return activate(self.spec, x)


class Pool(Layer):
    size = None  # of the input, which an empty sequence cannot tell

    def output_size(self, input_size):
        self.size = input_size
        return input_size

    def run(self, p, steps, state, resets, truncate):
        return self.reduce(steps) if steps else Value(np.zeros(self.size)), None


class MeanPool(Pool):
    def reduce(self, steps):
        return sum(steps) * (1 / len(steps))


class MaxPool(Pool):
    def reduce(self, steps):
        winner = np.argmax([step.data for step in steps], axis=0)
        return sum(step * (winner == t) for t, step in enumerate(steps))


class LastPool(Pool):
    backwards = (False,)  # for each equal part of the features: whether it was computed in reverse

    def reduce(self, steps):
        from_start = np.repeat(self.backwards, self.size // len(self.backwards))
        return steps[0] * from_start + steps[-1] * ~from_start


class Sequential(Layer):
    def __init__(self, *layers):
        super().__init__()
        self.layers = layers
        backwards = (False,)
        for layer in layers:
            if isinstance(layer, Recurrent):
                backwards = tuple(layer.directions.values())
            elif isinstance(layer, LastPool):
                layer.backwards = backwards

    def shapes(self):
        return {
            f"{k}.{name}": shape
            for k, layer in enumerate(self.layers)
            for name, shape in layer.shapes().items()
        }

    def zero_state(self, batch):
        return [layer.zero_state(batch) for layer in self.layers]

    def output_size(self, input_size):
        for layer in self.layers:
            input_size = layer.output_size(input_size)
        return input_size

    def output_steps(self, length):
        steps = length
        for layer in self.layers:
            layer.input_length = length
            steps = layer.output_steps(steps)
        return steps

    def run(self, p, steps, state, resets, truncate):
        final = []
        self.output_steps(len(steps))
        for k, (layer, own) in enumerate(zip(self.layers, state, strict=True)):
            weights = {name: p[f"{k}.{name}"] for name in layer.shapes()}
            if not resets.any() and isinstance(steps, list):
                resets = np.zeros(len(steps), bool)
            steps, own = layer.run(weights, steps, own, resets, truncate)
            final.append(own)
        return steps, final
