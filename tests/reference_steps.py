"""The reference's layers that take windows of steps, change their count, or normalise them."""

import numpy as np
from autodiff import Value, concatenate
from reference import Layer, Stepwise, _Rows


class Sliding(Layer):
    """`combine(p, taps)` gets a window's steps, with None for those in the padding."""

    def __init__(self, size, stride, dilation, padding):
        super().__init__()
        self.size, self.stride, self.dilation, self.padding = size, stride, dilation, padding
        self.span = (size - 1) * dilation + 1

    def output_size(self, input_size):
        self.width = input_size
        return input_size

    def sides(self, length):
        if self.padding == "same":
            count = -(-length // self.stride)
            total = max((count - 1) * self.stride + self.span - length, 0)
            return (total // 2, total - total // 2) if length else (0, 0)
        named = {"valid": (0, 0), "causal": (self.span - 1, 0)}
        return np.broadcast_to(named.get(self.padding, self.padding), 2).tolist()

    def output_steps(self, length):
        return len(range(0, sum(self.sides(length)) + length - self.span + 1, self.stride))

    def run(self, p, steps, state, resets, truncate):
        (before, after), length = self.sides(len(steps)), len(steps)
        earlier = [state[0][k] for k in range(before)] if state else [None] * before
        line = [*earlier, *steps, *[None] * after]
        episodes = np.r_[[0] * before, np.cumsum(resets[:length]), [0] * after]
        stretch = np.maximum(np.arange(len(line)) - before, 0) // (truncate or len(line) + 1)

        def seen(place, own):
            if line[place] is None or (resets.any() and episodes[place] != episodes[own]):
                return None
            return line[place].detach() if state and stretch[place] != stretch[own] else line[place]

        outputs = [
            self.combine(p, [seen(start + k, start + before) for k in self.offsets()])
            for start in range(0, len(line) - self.span + 1, self.stride)
        ]
        if not state:
            return outputs, None
        kept = [seen(place, len(line) - 1) for place in range(length, len(line))]
        return outputs, _Rows({0: concatenate([self.or_zeros(step) for step in kept])})

    def offsets(self):
        return range(0, self.span, self.dilation)

    def or_zeros(self, step):
        return Value(np.zeros(self.width)) if step is None else step


class Conv1D(Sliding):
    def __init__(
        self, input_size, output_size, kernel_size, *, stride=1, dilation=1, groups=1,
        padding="valid", bias=True, dtype=None, backend=None,
    ):  # fmt: skip
        super().__init__(kernel_size, stride, dilation, padding)
        self.input_size = self.width = input_size
        self.outputs, self.groups, self.bias = output_size, groups, bias

    def shapes(self):
        weight = (self.outputs, self.input_size // self.groups, self.size)
        return {"weight": weight} | ({"bias": weight[:1]} if self.bias else {})

    def output_size(self, input_size):
        return self.outputs

    def zero_state(self, batch):
        if self.padding == "causal" and self.stride == 1 and self.size > 1:
            return np.zeros((1, batch, self.span - 1, self.input_size))
        return None

    def combine(self, p, taps):
        outputs = np.split(np.arange(self.outputs), self.groups)
        inputs = np.split(np.arange(self.input_size), self.groups)
        groups = [
            sum(p["weight"][own, :, k] @ self.or_zeros(x)[seen] for k, x in enumerate(taps))
            for own, seen in zip(outputs, inputs, strict=True)
        ]
        return concatenate(groups) + p.get("bias", 0.0)


class AveragePool1D(Sliding):
    def __init__(self, size=2, *, stride=None, padding="valid"):
        super().__init__(size, stride or size, 1, padding)

    def combine(self, p, taps):
        steps = [step for step in taps if step is not None]
        return self.reduce(steps) if steps else self.or_zeros(None)

    def reduce(self, steps):
        return sum(steps) * (1 / len(steps))


class MaxPool1D(AveragePool1D):
    def reduce(self, steps):
        winner = np.argmax([step.data for step in steps], axis=0)
        return sum(step * (winner == t) for t, step in enumerate(steps))


class Rearranging(Layer):
    """`arrange` works on a list of anything, and puts None for a step of zeros."""

    def output_size(self, input_size):
        self.width = input_size
        return input_size

    def output_steps(self, length):
        return len(self.arrange([0] * length))

    def run(self, p, steps, state, resets, truncate):
        return [step or Value(np.zeros(self.width)) for step in self.arrange(steps)], None


class Upsample1D(Rearranging):
    def __init__(self, size=2):
        super().__init__()
        self.arrange = lambda steps: [step for step in steps for _ in range(size)]


class Pad1D(Rearranging):
    def __init__(self, before, after=0):
        super().__init__()
        self.arrange = lambda steps: [None] * before + steps + [None] * after


class Crop1D(Rearranging):
    def __init__(self, before, after=0):
        super().__init__()
        self.arrange = lambda steps: steps[before : max(len(steps) - after, 0)]


class Repeat(Layer):
    # A Sequential sets it before each use.
    input_length = None

    def __init__(self, steps=None):
        super().__init__()
        self.steps = steps

    def output_steps(self, length):
        return self.steps or self.input_length

    def run(self, p, vector, state, resets, truncate):
        return [vector] * self.output_steps(None), None


class Reshape(Layer):
    def __init__(self, shape, input_size=None):
        super().__init__()
        self.shape = shape

    def output_size(self, input_size):
        self.width = input_size
        return self.shape[-1]

    def output_steps(self, length):
        if self.shape[0] < 0:
            return length * self.width // self.shape[1]
        return self.shape[0] if len(self.shape) > 1 else 1

    def run(self, p, steps, state, resets, truncate):
        steps = [steps] if isinstance(steps, Value) else steps
        count, size = self.output_steps(len(steps)), self.shape[-1]
        flat = concatenate([*steps, Value(np.zeros(count * size))])
        rows = [flat[k * size : (k + 1) * size] for k in range(count)]
        return rows if len(self.shape) > 1 else rows[0], None


class LayerNorm(Stepwise):
    running = ()

    def __init__(self, size, *, eps=1e-5, scale=True, bias=True, dtype=None):
        super().__init__()
        self.input_size, self.eps = size, eps
        self.names = ["weight"] * scale + ["bias"] * bias + [*self.running]

    def shapes(self):
        return dict.fromkeys(self.names, (self.input_size,))

    def moments(self, p, x):
        return x.mean(), ((x - x.mean()) * (x - x.mean())).mean()

    def apply(self, p, x):
        mean, variance = self.moments(p, x)
        normal = (x - mean) * (variance + self.eps) ** -0.5
        return normal * p.get("weight", 1.0) + p.get("bias", 0.0)


class BatchNorm(LayerNorm):
    """Only the frozen one takes each sequence alone. tests/test_batch_norm.py has the other."""

    running = ("running_mean", "running_var")

    def __init__(self, size, *, frozen, **options):
        super().__init__(size, **options)

    def moments(self, p, x):
        return [p[name].detach() for name in self.running]
