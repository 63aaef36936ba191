"""What is timed: shapes, cases, and the seeded arrays that every contestant gets."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]

CELLS = ("lstm", "gru")  # Those that have targets.
BUILT_IN = ("lstm", "gru", "rnn")
GATES = {"lstm": 4, "gru": 3, "rnn": 1, "slstm": 4}
STATES = {"lstm": ("h", "c"), "gru": ("h",), "rnn": ("h",), "slstm": ("h", "c", "n", "m")}
FIT_BATCHES = 8
LEARNING_RATE = 2e-3
# How lstmfast is called.
Interface = Literal[
    "default",  # The model, or `stream.step` for one step at batch 1.
    "call",  # The model, also for such a step.
    "out=",  # `stream.step` into a given array.
    "step_many",  # With a stream for each row.
    "run",  # `stream.run` on one sequence.
    "list",  # A ragged batch as a list of sequences.
    "loaded",  # Saved and loaded again.
    "equations",  # The cell as a `CustomRNN`.
    "from_torch",
    "from_onnx",
    "from_keras",
    "drop-in",  # The PyTorch peer's code, with `accelerate`.
]


class Shape(NamedTuple):
    batch: int
    time: int
    input: int
    hidden: int
    layers: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shape":
        sizes = text.split(",")
        if len(sizes) not in (4, 5) or not all(size.isdigit() and int(size) for size in sizes):
            raise argparse.ArgumentTypeError(
                f"expected positive batch,time,input,hidden[,layers], got {text!r}"
            )
        return cls(*map(int, sizes))

    def __str__(self) -> str:
        return ",".join(map(str, self if self.layers > 1 else self[: 3 + self.layers]))


class Work:
    """What the arena knows of any kind of case."""

    builder: ClassVar[str]  # The contestants' function for this kind.
    peers: ClassVar[tuple[str, ...]] = ("pytorch",)  # Those that can do it.
    dtype: ClassVar = "float32"
    precision: ClassVar = None
    interface: ClassVar = "default"
    is_random: ClassVar = False

    @property
    def plain(self) -> "Work":
        """The same work as the peers do it, whose results every contestant must match."""
        return self

    def is_comparable(self, result: str) -> bool:
        return True

    def flops(self) -> float | None:
        return None


@dataclass(frozen=True)
class Case(Work):
    """The work of recurrent layers, if any, with what a `Sequential` may put around them.

    "train" is forward plus backward to the input and every weight.
    """

    shape: Shape
    cell: str = "lstm"
    mode: Literal["inference", "train", "fit"] = "inference"
    dtype: str = "float32"
    backend: str = "auto"
    bidirectional: bool = False
    shortest: int | None = None  # A ragged batch has lengths from this to shape.time.
    peephole: bool = False
    layer_norm: bool = False
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    checkpoint: bool = False
    signal: Literal["ordinary", "decaying", "denormal"] = "ordinary"
    weights_file: str | None = None  # An .npz file of trained weights, in place of random ones.
    precision: Literal["int16", "int8", "mixed"] | None = None
    interface: Interface = "default"
    projection: int = 0
    reset_before: bool = False
    tokens: int = 0  # Of an embedding in front.
    pools: tuple[str, ...] = ()  # Of "last", "mean" and "max", side by side.
    outputs: int = 0  # Of a dense layer at the end.
    by_cell: bool = False  # PyTorch's code calls `nn.LSTMCell` or its kin for each step.

    builder: ClassVar = "variants"

    @property
    def plain(self) -> "Case":
        return replace(self, precision=None, interface="default")

    @property
    def peers(self) -> tuple[str, ...]:
        onnx = (self.mode, self.dtype) == ("inference", "float32")
        onnx = onnx and not (self.layer_norm or self.projection) and self.cell in BUILT_IN
        scan = not (self.mode == "fit" or self.ragged or self.projection or self.reset_before)
        able = {
            "pytorch": not self.reset_before,
            "ort": onnx,
            "openvino": onnx and not self.peephole,
            "jax": scan and not (self.is_step and self.is_network),
            "ort-int8": onnx and (self.precision, self.cell) == ("int8", "lstm"),
        }
        return tuple(name for name in able if able[name])

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def ragged(self) -> bool:
        return self.shortest is not None

    @property
    def is_step(self) -> bool:
        """A single step takes a state and gives the next; longer calls start from zeros."""
        return self.shape.time == 1 and self.mode == "inference"

    @property
    def is_stream(self) -> bool:
        return self.is_step and self.shape.batch == 1 and not self.bidirectional

    @property
    def is_network(self) -> bool:
        return bool(self.tokens or self.pools or self.outputs)

    @property
    def head_size(self) -> int:
        """The width after any pooling."""
        return self.input_size(self.shape.layers) * max(len(self.pools), 1)

    @property
    def is_random(self) -> bool:
        return bool(self.dropout or self.recurrent_dropout)

    @property
    def has_custom_cell(self) -> bool:
        options = self.peephole, self.layer_norm, self.recurrent_dropout
        return any(options) or self.cell not in BUILT_IN

    def is_comparable(self, result: str) -> bool:
        """Where two steps tie for a maximum, rounding decides which of them gets the gradient."""
        return "max" not in self.pools or result.startswith(("y", "head"))

    def suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: self.directions]

    def input_size(self, layer: int) -> int:
        return (
            self.directions * (self.projection or self.shape.hidden) if layer else self.shape.input
        )

    def lengths(self) -> np.ndarray | None:
        """Evenly spread and shuffled, so that the share of padding is the same for any batch."""
        if self.shortest is None:
            return None
        spread = np.linspace(self.shape.time, self.shortest, self.shape.batch)
        return np.random.default_rng(0).permutation(spread.round().astype(np.int64))

    def flops(self) -> float:
        """Of the matrix products alone; the backward pass has two for each forward one."""
        batch, time, _, hidden, layers = self.shape
        lengths = self.lengths()
        steps = batch * time if lengths is None else int(lengths.sum())
        columns = sum(self.input_size(k) + (self.projection or hidden) for k in range(layers))
        step = self.directions * hidden * (GATES[self.cell] * columns + layers * self.projection)
        head = (batch if self.pools else steps) * self.head_size * self.outputs
        passes = {"inference": 1, "train": 3, "fit": 3 * FIT_BATCHES}[self.mode]
        # Nothing in `fit` needs the gradient of the data.
        first = self.directions * hidden * GATES[self.cell] * self.input_size(0)
        skipped = FIT_BATCHES * steps * first if self.mode == "fit" and not self.tokens else 0
        return 2.0 * (passes * (steps * step + head) - skipped)

    def __str__(self) -> str:
        parts = [f"embed {self.tokens}"] * bool(self.tokens)
        parts += ["bi" * self.bidirectional + self.cell] * bool(self.shape.layers)
        parts += [*self.pools, *[f"dense {self.outputs}"] * bool(self.outputs)]
        options = ("peephole", "layer_norm", "projection", "reset_before", "checkpoint")
        options += ("dropout", "recurrent_dropout")
        words = ["step" if self.is_step else self.mode, *["ragged"] * self.ragged, "+".join(parts)]
        words += [name for name in options if getattr(self, name)]
        words += ["by cell"] * self.by_cell
        words += [self.interface] * (self.interface != "default")
        words += [Path(self.weights_file).stem] if self.weights_file else []
        words += [self.precision or self.dtype] * ((self.precision or self.dtype) != "float32")
        words += [self.backend] * (self.backend != "auto")
        return " ".join([*words, str(self.shape)])


def make_weights(case: Case) -> Arrays:
    """The recurrent weights, with lstmfast's names."""
    if case.weights_file:
        return dict(np.load(case.weights_file))
    rng = np.random.default_rng(1)
    hidden = case.shape.hidden
    rows = GATES[case.cell] * hidden
    weights = {}
    for layer in range(case.shape.layers):
        sizes = {
            "weight_ih": (rows, case.input_size(layer)),
            "weight_hh": (rows, case.projection or hidden),
            "bias": (rows,),
        }
        if case.cell == "gru" and not case.reset_before:
            sizes["bias_hn"] = (hidden,)
        if case.projection:
            sizes["weight_hr"] = (case.projection, hidden)
        if case.peephole:
            sizes |= {f"peephole_{gate}": (hidden,) for gate in "ifo"}
        if case.layer_norm:
            sizes |= {"gain_ih": (rows,), "gain_c": (hidden,), "bias_c": (hidden,)}
            sizes |= {"gain_hh": (rows,)}
        for suffix in case.suffixes(layer):
            for name, size in sizes.items():
                values = rng.uniform(-1, 1, size) / np.sqrt(hidden)
                if name.startswith("gain"):
                    # With gains near 1 the recurrence is chaotic, and no two results agree.
                    values = (1 + values) / 4
                if name.startswith("bias") and case.signal != "ordinary":
                    values[:] = 0  # A bias would hold the state away from zero.
                weights[name + suffix] = values.astype(case.dtype)
    return weights


def make_ends(case: Case) -> Arrays:
    """The weights of the embedding and of the dense layer, where the case has them."""
    rng, ends = np.random.default_rng(3), {}
    if case.tokens:
        ends["embedding_weight"] = rng.uniform(-1, 1, (case.tokens, case.shape.input))
    if case.outputs:
        head = rng.uniform(-1, 1, (case.outputs, case.head_size + 1)) / np.sqrt(case.head_size)
        ends |= {"head_weight": head[:, 1:], "head_bias": head[:, 0]}
    return {name: np.ascontiguousarray(values, case.dtype) for name, values in ends.items()}


def make_data(case: Case) -> Arrays:
    """Batch-first "x", with what the mode needs: a state, "dy", or targets and a dense head.

    A pooled output counts as a sequence of one step.
    """
    rng = np.random.default_rng(2)
    batch, time, features, hidden, layers = case.shape
    width = case.outputs or case.head_size
    sizes: dict[str, tuple[int, ...]] = {"x": (batch, time, features)}
    if case.is_step:
        sizes |= dict.fromkeys(STATES[case.cell], (layers * case.directions, batch, hidden))
    if case.mode == "train":
        sizes["dy"] = (batch, 1 if case.pools else time, width)
    if case.mode == "fit":
        samples = FIT_BATCHES * batch
        sizes = {"x": (samples, time, features), "targets": (samples, 1), "head": (1, width)}
    data = {name: 2 * rng.random(size, dtype=case.dtype) - 1 for name, size in sizes.items()}
    if case.tokens:
        data["x"] = rng.integers(case.tokens, size=(batch, time))
    if case.signal == "decaying":
        data["x"][:, 1:] = 0
        if "dy" in data:
            data["dy"][:, :-1] = 0
    if case.signal == "denormal":
        data = {name: values * np.finfo(case.dtype).tiny for name, values in data.items()}
    return data


def time_major(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.swapaxes(0, 1))


def weights_of(weights: dict, suffix: str) -> dict:
    """One layer and direction's weights, without their suffix."""
    return {name.removesuffix(suffix): w for name, w in weights.items() if name.endswith(suffix)}


def two_biases(weights: Arrays) -> Arrays:
    """One direction's weights with the input and recurrent biases that the peers keep."""
    recurrent = np.zeros_like(weights["bias"])
    if "bias_hn" in weights:
        recurrent[-len(weights["bias_hn"]) :] = weights["bias_hn"]
    matrices = {name: weights[name] for name in weights if name.startswith("weight")}
    return matrices | {"bias_ih": weights["bias"], "bias_hh": recurrent}
