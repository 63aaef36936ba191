"""Small ONNX models for tests: by hand, from the onnx package's cases, and at random."""

import importlib
import itertools
import warnings

import numpy as np
import pytest

onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
helper = onnx.helper


def described(name, array):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape)


def model_of(nodes, feeds, constants, outputs, opset=17):
    graph = helper.make_graph(
        nodes,
        "test",
        [described(*item) for item in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def runtime_session(source):
    """ONNX Runtime on one thread, running each node as it is written."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_proto = isinstance(source, onnx.ModelProto)
    return ort.InferenceSession(source.SerializeToString() if is_proto else source, options)


def run(model, feeds):
    return runtime_session(model).run(None, feeds)


def node_cases(modules):
    """Importing a module of cases registers them. Collecting all of them would take a minute."""
    package = importlib.import_module("onnx.backend.test.case.node")
    for module in modules:
        if module not in _cases:
            before = len(package._NodeTestCases)
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                importlib.import_module(f"{package.__name__}.{module}")
            _cases[module] = package._NodeTestCases[before:]
    return [case for module in modules for case in _cases[module]]


_cases = {}


class RandomModel:
    """Each node is drawn for the shape that ONNX Runtime gives its input."""

    UNARY = (
        *("Abs", "Neg", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Elu", "Selu", "Softplus"),
        *("Softsign", "HardSigmoid", "Sin", "Cos", "Identity"),
    )

    def __init__(self, seed):
        self.rng, self.count = np.random.default_rng(seed), itertools.count()
        self.opset = self.choose([9, 11, 13, 17, 19, 21])
        shape = [self.choose([1, 2, 3]), self.choose([1, 4, 6, 17])]
        shape += [self.choose([1, 2, 5, 8, 19]) for _ in range(self.choose([1, 1, 2]))]
        self.feeds = {"x": self.rng.normal(size=shape).astype("f")}
        self.nodes, self.constants, self.values = [], {}, dict(self.feeds)
        steps = [self.unary, self.binary, self.where, self.softmax, self.matmul, self.einsum]
        steps += [self.conv, self.conv_transpose, self.pool, self.reduce, self.norm, self.recur] * 2
        steps += [self.reshape, self.transpose, self.slice, self.concat, self.pad, self.gather]
        steps += [self.scatter, self.tile, self.arg_max, self.split, self.power]
        wanted = self.rng.integers(2, 8)
        while len(self.values) <= wanted:
            name = [*self.values][-1] if self.rng.random() < 0.8 else self.choose([*self.values])
            self.attempt(self.choose(steps), name)
        self.outputs = [*self.values][1:][-2:]
        self.model = model_of(self.nodes, self.feeds, self.constants, self.outputs, self.opset)

    def attempt(self, step, name):
        """A draw that ONNX Runtime refuses, or that gives wild numbers, is dropped."""
        self.shape, nodes, constants = self.values[name].shape, [*self.nodes], {**self.constants}
        try:
            y = step(name)
            new = {k: v for k, v in self.constants.items() if k not in constants}
            model = model_of(self.nodes[len(nodes) :], self.values, new, [y], self.opset)
            (array,) = run(model, self.values)
        except Exception:
            array = np.zeros(0)
        if 0 < array.size < 20_000 and 0 < array.ndim < 6 and 0.01 < np.abs(array).max() < 100:
            self.values[y] = array
        else:
            self.nodes, self.constants = nodes, constants

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def some(self, options, count):
        return [self.choose(options) for _ in range(count)]

    def axis(self):
        return int(self.rng.integers(-len(self.shape) * (self.opset >= 11), len(self.shape)))

    def constant(self, array):
        self.constants[name := f"c{next(self.count)}"] = array
        return name

    def weight(self, *shape, scale=0.4, mean=0):
        return self.constant(np.asarray(self.rng.normal(mean, scale, shape), "f"))

    def add(self, kind, *inputs, outputs=1, since=None, **attributes):
        """`since` is an opset, and the attributes that became inputs in it."""
        if since and self.opset >= since[0]:
            inputs += tuple(self.constant(np.int64(attributes.pop(key))) for key in since[1:])
        names = [f"v{next(self.count)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return self.choose(names)

    def like(self):
        if self.rng.random() < 0.5:
            return self.choose([k for k, v in self.values.items() if v.shape == self.shape])
        return self.weight(*[self.choose([1, n]) for n in self.shape[self.axis() :]])

    def unary(self, x):
        return self.add(self.choose([*self.UNARY, "Gelu", "HardSwish", "Mish"]), x)

    def binary(self, x):
        return self.add(self.choose(["Add", "Sub", "Mul", "Min", "Max", "PRelu"]), x, self.like())

    def power(self, x):
        exponent = self.constant(np.float32(self.choose([2, 3, 0.5, -0.5, -1, 1.3])))
        base = self.add("Add", self.add("Abs", x), self.constant(np.float32(0.5)))
        return self.add("Div", x, self.add("Pow", base, exponent))

    def where(self, x):
        return self.add("Where", self.add("Greater", x, self.weight()), x, self.like())

    def softmax(self, x):
        return self.add(self.choose(["Softmax", "LogSoftmax"]), x, axis=self.axis())

    def matmul(self, x):
        *outer, depth = self.shape
        kind, columns = self.rng.integers(4), self.choose([1, 5, 20])
        if kind == 0:
            order = [*range(len(outer) - 1), len(outer), len(outer) - 1]
            return self.add("MatMul", x, self.add("Transpose", self.add("Tanh", x), perm=order))
        if kind == 1:
            return self.add("MatMul", self.weight(columns, outer[-1]), x)
        batch = [self.choose([1, n]) for n in outer[:-1]] if kind == 2 else []
        return self.add("MatMul", x, self.weight(*batch, depth, columns))

    def einsum(self, x):
        left = "abcde"[: len(self.shape)]
        sizes = dict(zip(left, self.shape, strict=True)) | {"z": 3}
        right, result = (
            "".join(self.rng.permutation([*sizes])[: self.choose([2, 3])]) for _ in "12"
        )
        weight = self.weight(*[sizes[label] for label in right], scale=0.2)
        return self.add("Einsum", x, weight, equation=f"{left},{right}->{result}")

    def window(self, strides=(1, 1, 2, 3), dilations=(1, 1, 2, 3)):
        count = len(self.shape) - 2
        found = {
            "kernel_shape": self.some([1, 2, 3, 5], count),
            "strides": self.some(strides, count),
        }
        if self.rng.random() < 0.2:
            return found | {"auto_pad": self.choose(["SAME_UPPER", "SAME_LOWER", "VALID"])}
        pads = self.some([0, 0, 1, 2, 4], 2 * count)
        return found | {"pads": pads, "dilations": self.some(dilations, count)}

    def conv(self, x, transposed=False):
        channels, own = self.shape[1], self.window((1, 2, 2, 3, 5) if transposed else (1, 1, 2, 3))
        groups = self.choose([n for n in (1, 1, 2, channels) if channels % n == 0])
        outputs = groups * self.choose([1, 2, 8])
        sizes = (channels, outputs // groups) if transposed else (outputs, channels // groups)
        weights = [self.weight(*sizes, *own["kernel_shape"], scale=0.2), self.weight(outputs)]
        if transposed:
            own["output_padding"] = [int(self.rng.integers(stride)) for stride in own["strides"]]
        kind = "ConvTranspose" if transposed else "Conv"
        return self.add(kind, x, *weights[: self.choose([1, 2])], group=groups, **own)

    def conv_transpose(self, x):
        return self.conv(x, transposed=True)

    def pool(self, x):
        kind, own = self.choose(["MaxPool", "AveragePool"]), self.window(dilations=(1, 1, 2))
        spans = zip(own["kernel_shape"], own["strides"], self.shape[2:], strict=True)
        # Runtimes disagree on windows that are wider than the axis, or that skip part of it.
        if any(not stride <= size <= (length + 1) // 2 for size, stride, length in spans):
            own = {"kernel_shape": [min(2, length) for length in self.shape[2:]]}
        if "pads" in own:
            sizes = zip(own["pads"], own["kernel_shape"] * 2, strict=True)
            own["pads"] = [min(width, size - 1) for width, size in sizes]
            own["ceil_mode"] = self.choose([0, 1])
        if kind == "AveragePool":
            own["count_include_pad"] = self.choose([0, 1])
            if self.opset < 19 or (own["count_include_pad"] and own.get("ceil_mode")):
                own.pop("dilations", None)
        return self.add(kind, x, **own)

    def reduce(self, x):
        kind = self.choose(["Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare"])
        axes = sorted({axis % len(self.shape) for axis in (self.axis(), self.axis())})
        since = (13 if kind == "Sum" else 18, "axes")
        return self.add(f"Reduce{kind}", x, axes=axes, keepdims=self.choose([0, 1, 1]), since=since)

    def arg_max(self, x):
        # On the input, as ties after arithmetic would depend on its rounding.
        self.shape = self.feeds["x"].shape
        return self.add(
            "Cast", self.add(self.choose(["ArgMax", "ArgMin"]), "x", axis=self.axis()), to=1
        )

    def norm(self, x):
        kind, axis = self.choose(["Batch", "Instance", "Layer", "Group"]), self.axis()
        shape = self.shape[axis:] if kind == "Layer" else [self.shape[1]]
        own = {"Layer": {"axis": axis}, "Group": {"num_groups": self.choose([1, 2])}}.get(kind, {})
        weights = [
            self.weight(*shape, scale=0.2, mean=1) for _ in range(4 if kind == "Batch" else 2)
        ]
        return self.add(f"{kind}Normalization", x, *weights, epsilon=0.1, **own)

    def recur(self, x):
        kind, gates, roles = self.choose([("LSTM", 4, 3), ("GRU", 3, 2), ("RNN", 1, 1)])
        direction, units = (
            self.choose(["forward", "reverse", "bidirectional"]),
            self.choose([3, 16]),
        )
        (steps, batch, width), ways = self.shape, 1 + (direction == "bidirectional")
        inputs = [self.weight(ways, gates * units, n, scale=0.2) for n in (width, units)]
        lengths = self.constant(self.rng.integers(steps + 1, size=batch, dtype=np.int32))
        optional = [self.weight(ways, 2 * gates * units), lengths]
        optional += [self.weight(ways, batch, units) for _ in range(1 + (kind == "LSTM"))]
        optional += [self.weight(ways, 3 * units)] * (kind == "LSTM")
        inputs += [name * (self.rng.random() < 0.6) for name in optional]
        own = {"direction": direction, "hidden_size": units}
        if self.rng.random() < 0.4:
            own["activations"] = self.some(
                ["Sigmoid", "Tanh", "Softplus", "Softsign"], roles * ways
            )
        if self.rng.random() < 0.2:
            own["clip"] = 0.5
        if flag := {"LSTM": "input_forget", "GRU": "linear_before_reset"}.get(kind):
            own[flag] = self.choose([0, 1])
        return self.add(kind, x, *inputs, outputs=2 + (kind == "LSTM"), **own)

    def reshape(self, x):
        sizes = self.choose([[0, -1], [-1, 0], [0, 0, -1], [0, 2, -1], [-1, 1, self.shape[-1]]])
        shape = self.constant(np.int64(sizes)) if self.rng.random() < 0.8 else self.add("Shape", x)
        return self.add("Reshape", self.transpose(x) if self.rng.random() < 0.3 else x, shape)

    def transpose(self, x):
        return self.add("Transpose", x, perm=self.rng.permutation(len(self.shape)).tolist())

    def slice(self, x):
        starts, ends = ([self.choose([0, 1, 2, -1, -3, 99, -99])] for _ in "12")
        own = {"starts": starts, "ends": ends, "axes": [self.axis()]}
        own |= {"steps": [self.choose([1, 2, -1, -2])]} if self.opset >= 10 else {}
        return self.add("Slice", x, since=(10, *own), **own)

    def split(self, x):
        size = self.shape[axis := self.axis()]
        return self.add("Split", x, outputs=2, axis=axis, split=[1, size - 1], since=(13, "split"))

    def concat(self, x):
        return self.add("Concat", x, self.like(), self.add("Tanh", x), axis=self.axis())

    def pad(self, x):
        mode = self.choose(["constant", "reflect", "edge", "wrap"])
        pads = self.some([0, 0, 1, 2, -1][: 5 if mode == "constant" else 4], 2 * len(self.shape))
        limits = zip(pads, self.shape * 2, strict=True)
        pads = [min(width, size - 1) if width > 0 else width * (size > 2) for width, size in limits]
        return self.add("Pad", x, mode=mode, pads=pads, since=(11, "pads"))

    def gather(self, x):
        size = self.shape[axis := self.axis()]
        indices = self.rng.integers(-size, size, self.choose([(), (2,), (5,), (2, 3)]))
        return self.add("Gather", x, self.constant(np.int64(indices)), axis=axis)

    def scatter(self, x):
        leading = self.shape[: (depth := self.choose([1, 2]))]
        places = np.argwhere(np.ones(leading))
        places = self.choose([places[:2], places[-3:], self.rng.permutation(places)[:3]])
        updates = self.weight(len(places), *self.shape[depth:])
        return self.add("ScatterND", x, self.constant(places), updates)

    def tile(self, x):
        if self.rng.random() < 0.5:
            return self.add(
                "Tile", x, self.constant(np.int64(self.some([1, 1, 2], len(self.shape))))
            )
        return self.add(
            "Expand", x, self.constant(np.int64([3 if n == 1 else 1 for n in self.shape]))
        )
