"""Cells written as equations. `op` is `lstmfast.ops` or its like, and `w` gives a parameter."""

import numpy as np

import lstmfast as lf


def on_symbols(equations, dtype="float64"):
    """A step for `CustomRNN`, whose parameters start as zeros."""

    def step(x, *states):
        made = {}

        def w(name, *shape):
            if name not in made:
                made[name] = lf.Parameter(np.zeros(shape), name=name, dtype=dtype)
            return made[name]

        return equations(lf.ops, w, x, *states)

    return step


def linear(w, name, x, outputs):
    return x @ w(name, outputs, x.shape[-1]).T


def normalised(op, x, gain):
    centred = x - op.mean(x, -1, keepdims=True)
    return gain * centred / op.sqrt(op.mean(centred * centred, -1, keepdims=True) + 1e-5)


def lstm_gates(op, sums, c):
    i, f, g, o = op.split(sums, 4)
    return op.sigmoid(o), op.sigmoid(f) * c + op.sigmoid(i) * op.tanh(g)


# These have the parameters of the built-in cells of the same names in cases.py.


def lstm(op, w, x, h, c):
    rows = 4 * c.shape[-1]
    sums = linear(w, "weight_ih", x, rows) + linear(w, "weight_hh", h, rows) + w("bias", rows)
    o, c = lstm_gates(op, sums, c)
    return o * op.tanh(c), c


def lstm_projected(op, w, x, h, c):
    full, c = lstm(op, w, x, h, c)
    return linear(w, "weight_hr", full, h.shape[-1]), c


def lstm_diagonal(op, w, x, h, c):
    """With one product of x and h side by side."""
    size = c.shape[-1]
    both = op.concatenate(
        [w("weight_ih", 4 * size, x.shape[-1]), w("weight_hh", 4 * size, size)], 1
    )
    i, f, g, o = op.split(op.concatenate([x, h], -1) @ both.T + w("bias", 4 * size), 4)
    i, f = op.sigmoid(i + w("peephole_i", size) * c), op.sigmoid(w("peephole_f", size) * c + f)
    c = f * c + i * op.tanh(g)
    return op.sigmoid(o + w("peephole_o", size) * c) * op.tanh(c), c


def lstm_norm(op, w, x, h, c):
    size, rows = c.shape[-1], 4 * c.shape[-1]
    sums = normalised(op, linear(w, "weight_ih", x, rows), w("gain_ih", rows)) + w("bias", rows)
    sums = sums + normalised(op, linear(w, "weight_hh", h, rows), w("gain_hh", rows))
    o, c = lstm_gates(op, sums, c)
    return o * op.tanh(normalised(op, c, w("gain_c", size)) + w("bias_c", size)), c


def gru(op, w, x, h):
    size = h.shape[-1]
    from_x = linear(w, "weight_ih", x, 3 * size) + w("bias", 3 * size)
    from_h = linear(w, "weight_hh", h, 3 * size)
    r, z = op.split(op.sigmoid(from_x[..., : 2 * size] + from_h[..., : 2 * size]), 2)
    n = op.tanh(from_x[..., 2 * size :] + r * (from_h[..., 2 * size :] + w("bias_hn", size)))
    return z * h + (1 - z) * n


def gru_reset_before(op, w, x, h):
    """With a product for each gate."""
    size = h.shape[-1]
    on_x, on_h = w("weight_ih", 3 * size, x.shape[-1]), w("weight_hh", 3 * size, size)

    def sums(gate, seen):
        rows = slice(gate * size, (gate + 1) * size)
        return x @ on_x[rows].T + seen @ on_h[rows].T + w("bias", 3 * size)[rows]

    r, z = op.sigmoid(sums(0, h)), op.sigmoid(sums(1, h))
    return z * h + (1 - z) * op.tanh(sums(2, r * h))


LIKE_BUILT_IN = {
    "lstm": lstm,
    "lstm-projected": lstm_projected,
    "lstm-diagonal": lstm_diagonal,
    "lstm-norm": lstm_norm,
    "gru": gru,
    "gru-reset-before": gru_reset_before,
}


def slstm_with_heads(op, w, x, h, c, n, m):
    size = h.shape[-1]
    heads = op.reshape(h, (2, 1, size // 2)) @ w("u", 2, size // 2, 2 * size)
    recurrent = op.reshape(op.transpose(op.reshape(heads, (2, 4, size // 2)), (0, 2, 1, 3)), (-1,))
    i, f, z, o = op.split(x @ w("w", x.shape[-1], 4 * size) + recurrent + w("b", 4 * size), 4)
    kept = op.log_sigmoid(f) + m
    m = op.maximum(kept, i)
    i, f = op.exp(i - m), op.exp(kept - m)
    c, n = f * c + i * op.tanh(z), f * op.abs(n) + i
    return op.sigmoid(o) * c / n, c, n, m


def matrix_memory(op, w, x, h, memory, total):
    """Like the mLSTM: an outer product is added to a matrix, which a query reads."""
    size = h.shape[-1]
    q, k, v = op.split(linear(w, "qkv", x, 3 * size), 3)
    f = op.sigmoid(linear(w, "f", op.concatenate([x, h], -1), 1))
    outer = op.expand_dims(v, -1) * op.expand_dims(k, -2)
    memory, total = f * memory + op.reshape(outer, (-1,)), f * total + k
    read = op.reshape(op.reshape(memory, (size, size)) @ op.expand_dims(q, -1), (size,))
    return read / op.maximum(op.abs(op.sum(total * q, -1, keepdims=True)), 1.0), memory, total


def diagonal_decay(op, w, x, y, s):
    """Its decay is a function of parameters, and its output is not read again."""
    s = op.exp(-op.softplus(w("rate", s.shape[-1]))) * s + linear(w, "b", x, s.shape[-1])
    return w("scale", 1) * linear(w, "c", s, y.shape[-1]) + linear(w, "d", x, y.shape[-1]), s


def delay_line(op, w, x, y, past):
    """It has no product of the input itself."""
    past = op.concatenate([past[..., 2:], x[..., :3:2]], -1)
    return op.softmax(linear(w, "taps", past, y.shape[-1]), -1) + op.max(
        past, -1, keepdims=True
    ), past


# Each with the sizes of its states.
OTHERS = {
    "slstm with heads": (slstm_with_heads, (10,) * 4),
    "matrix memory": (matrix_memory, (5, 25, 5)),
    "diagonal decay": (diagonal_decay, (4, 19)),
    "delay line": (delay_line, (9, 6)),
}


def random_cell(seed):
    """Equations that are the same each time they are called, and the sizes of their states."""
    sizes = np.random.default_rng(seed).choice([1, 3, 8, 8, 17, 36], 1 + seed % 4).tolist()

    def equations(op, w, x, *states):
        rng, names = np.random.default_rng(seed), (f"p{k}" for k in range(1000))

        def pick(items):
            return items[rng.integers(len(items))]

        def resized(a, size):
            if a.shape[-1] == size and rng.random() < 0.8:
                return a
            if a.shape[-1] > size and rng.random() < 0.5:
                return a[..., 1 : size + 1]
            return linear(w, next(names), a, size)

        def gates(a, b):
            count, size = pick([2, 3, 5]), pick(sizes)
            sums = linear(w, next(names), a, count * size) + w(next(names), count * size)
            parts = op.split(sums + linear(w, next(names), b, count * size), count)
            pool.extend(pick([op.sigmoid, op.tanh, lambda v: v])(part) for part in parts)
            return op.sigmoid(parts[0]) * op.tanh(parts[-1])

        rules = [
            gates,
            gates,
            lambda a, b: a * op.sigmoid(resized(b, a.shape[-1])),
            lambda a, b: a - resized(b, a.shape[-1]) / 2,
            lambda a, b: a / (2 + op.abs(resized(b, a.shape[-1]))),
            lambda a, b: op.maximum(a, 0.9 * resized(b, a.shape[-1]) + 0.01),
            lambda a, b: op.where(resized(b, a.shape[-1]) < 0.123, a, a * a / 4),
            lambda a, b: op.concatenate([a, b], -1)[..., :50],
            lambda a, b: a * w(next(names), a.shape[-1]) + op.mean(b, -1, keepdims=True),
            lambda a, b: a - op.max(b, -1, keepdims=True) * op.tanh(w(next(names), 1)),
            lambda a, b: op.softmax(a, -1),
            lambda a, b: pick([op.relu, op.elu, op.gelu, op.silu, op.softplus, op.sin, op.erf])(a),
            lambda a, b: op.log(1.5 + op.tanh(a)) + op.sqrt(1 + a * a) * op.exp(-a * a),
        ]
        pool = [x, *states]
        pool.append(gates(x, states[0]))
        for _ in range(8):
            pool.append(pick(rules)(pick(pool[-4:]), pick(pool)))
        return [
            op.tanh(resized(pool[-1 - place], size))
            + resized(pick(pool[: len(sizes) + 2]), size) / 3
            for place, size in enumerate(sizes)
        ]

    return equations, sizes
