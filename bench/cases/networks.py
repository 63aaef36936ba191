"""Networks with convolutions, pools, norms and branches, as lists that each contestant builds."""

import zlib
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from bench.cases.recurrent import Arrays, Work

MODELS = ("conv lstm", "autoencoder", "residual")
LAYERS = (
    "conv", "strided conv", "dilated conv", "grouped conv", "depthwise conv", "max pool",
    "average pool", "layer norm", "batch norm", "elu", "gelu", "silu", "softplus",
)  # fmt: skip
RESIDUAL_BLOCKS = 3


class Link(NamedTuple):
    """A layer, by the name and the arguments that it has in lstmfast."""

    kind: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] | None = None
    # Whether its input is added to its output.
    is_residual: bool = False


@dataclass(frozen=True)
class NetworkCase(Work):
    """One of `MODELS`, or one of `LAYERS` alone, which takes `hidden` features.

    "train" is forward and backward to the input and every weight. "update" is a training step:
    forward, squared error, backward to every weight, and Adam.
    """

    name: str
    mode: Literal["inference", "train", "update"]
    batch: int
    time: int
    input: int
    hidden: int
    kernel: int

    builder: ClassVar = "network_variants"

    @property
    def peers(self) -> tuple[str, ...]:
        return ("pytorch", "ort") if self.mode == "inference" else ("pytorch",)

    def links(self) -> list[Link]:
        features, hidden, kernel = self.input, self.hidden, self.kernel
        last = {"return_sequences": False}
        block = [Link("LSTM", (hidden, hidden), is_residual=True), Link("LayerNorm", (hidden,))]

        def conv(width: int = hidden, **options: Any) -> Link:
            return Link("Conv1D", (width, width, kernel), options)

        return {
            "conv lstm": [
                Link("Conv1D", (features, hidden, kernel), {"padding": kernel // 2}),
                Link("Activation", ("relu",)),
                Link("MaxPool1D", (2,)),
                Link("LSTM", (hidden, hidden), last),
                Link("Dense", (hidden, 1)),
            ],
            "autoencoder": [
                Link("LSTM", (features, hidden), last),
                Link("Repeat", (self.time,)),
                Link("LSTM", (hidden, hidden)),
                Link("Dense", (hidden, features)),
            ],
            "residual": [
                Link("Dense", (features, hidden)),
                *block * RESIDUAL_BLOCKS,
                Link("Dense", (hidden, features)),
            ],
            "conv": [Link("Conv1D", (features, hidden, kernel), {"padding": kernel // 2})],
            "strided conv": [conv(stride=2, padding=kernel // 2)],
            "dilated conv": [conv(dilation=4, padding=2 * (kernel - 1))],
            "grouped conv": [conv(hidden // 4 * 4, groups=4, padding=kernel // 2)],
            "depthwise conv": [conv(groups=hidden, padding=kernel // 2)],
            "max pool": [Link("MaxPool1D", (2,))],
            "average pool": [Link("AveragePool1D", (3,), {"stride": 2})],
            "layer norm": [Link("LayerNorm", (hidden,))],
            "batch norm": [Link("BatchNorm", (hidden,))],
        }.get(self.name, [Link("Activation", (self.name,))])

    def x(self) -> np.ndarray:
        first = self.links()[0]
        width = first.arguments[0] if first.kind in ("Conv1D", "LSTM", "Dense") else self.hidden
        return self.numbers("x", (self.batch, self.time, width))

    def numbers(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The same in every process. "dy" serves as the output's gradient, or as the targets."""
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return rng.uniform(-1, 1, shape).astype(np.float32)

    def weights(self, index: int, shapes: dict[str, tuple[int, ...]]) -> Arrays:
        """For one link, by lstmfast's names."""
        return {
            name: self.numbers(f"{index}.{name}", shape) / np.float32(np.prod(shape[1:]) ** 0.5)
            + 2 * (name == "running_var")
            for name, shape in shapes.items()
        }

    def is_comparable(self, result: str) -> bool:
        """Rounding decides which step of a tie, or which side of a ReLU, gets the gradient."""
        return self.name != "conv lstm" or not result.startswith("0.")

    def __str__(self) -> str:
        sizes = self.batch, self.time, self.input, self.hidden
        taps = f", {self.kernel} taps" * ("conv" in self.name)
        return f"{self.mode} {self.name} {','.join(map(str, sizes))}{taps}"
