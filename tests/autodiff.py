"""Just enough reverse-mode differentiation for the reference, in float64.

The reference states only the forward equations. Its gradients come from the chain rule here, so
they share no hand derivation with the kernels that they check.
"""

import itertools

import numpy as np

_clock = itertools.count()


class Value:
    """An array, and for each value it came from a function that carries a gradient back there."""

    __array_ufunc__ = None  # an array on the left defers to the operators below

    def __init__(self, data, *sources):
        self.data = np.asarray(data, dtype=np.float64)
        self.sources = sources
        self.born = next(_clock)

    def __add__(self, other):
        if not isinstance(other, Value):
            return Value(self.data + other, (self, lambda g: g))
        return Value(self.data + other.data, (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other):
        if not isinstance(other, Value):
            return Value(self.data * other, (self, lambda g: g * other))
        a, b = self.data, other.data
        return Value(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other):
        return self + -1.0 * other

    def __rsub__(self, other):
        return other + -1.0 * self

    def __pow__(self, power):
        return self.pointwise(self.data**power, power * self.data ** (power - 1))

    def __matmul__(self, vector):
        w, v = self.data, vector.data
        return Value(w @ v, (self, lambda g: _Outer(g, v)), (vector, lambda g: g @ w))

    def __getitem__(self, index):
        def scatter(g):
            whole = np.zeros_like(self.data)
            whole[index] = g
            return whole

        return Value(self.data[index], (self, scatter))

    def pointwise(self, result, slope):
        return Value(result, (self, lambda g: g * slope))

    def mean(self):
        """The mean of a vector, repeated in every entry."""

        def spread(v):
            return np.full_like(v, v.sum() / v.size)

        return Value(spread(self.data), (self, spread))

    def detach(self):
        return Value(self.data)


class _Outer:
    """An outer product left unevaluated, so that a matrix's many terms sum in one product."""

    def __init__(self, left, right):
        self.left, self.right = left, right


def concatenate(vectors):
    ends = itertools.accumulate(vector.data.size for vector in vectors)
    sources = [
        (vector, lambda g, part=slice(end - vector.data.size, end): g[part])
        for vector, end in zip(vectors, ends, strict=True)
    ]
    return Value(np.concatenate([vector.data for vector in vectors]), *sources)


def _total(terms):
    if isinstance(terms[0], _Outer):
        return np.array([t.left for t in terms]).T @ np.array([t.right for t in terms])
    return sum(terms[1:], terms[0])


def backpropagate(seeds):
    """Given (output, its gradient) pairs, return a function from any value to its gradient."""
    terms = {}
    unvisited = [output for output, _ in seeds]
    while unvisited:
        value = unvisited.pop()
        if value not in terms:
            terms[value] = []
            unvisited += [source for source, _ in value.sources]
    for output, seed in seeds:
        terms[output].append(np.asarray(seed, dtype=np.float64))

    gradients = {}
    for value in sorted(terms, key=lambda value: -value.born):
        gradients[value] = gradient = _total(terms.pop(value))
        for source, carry in value.sources:
            terms[source].append(carry(gradient))
    return lambda value: gradients[value] if value in gradients else np.zeros_like(value.data)
