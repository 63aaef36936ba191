"""PyTorch modules with a `forward` of their own, which lstmfast gets in several ways."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bench.cases.recurrent import Work

# The classes of bench/contestants/pytorch_modules.py.
MODULES = ("LastState", "Attention", "ConvolutionFirst", "Residual", "CellLoop", "Packed")
# This one is also written with lstmfast's symbols and in Keras.
BRANCHING = "Branching"


@dataclass(frozen=True)
class ModuleCase(Work):
    """The mode "train" is forward, and backward to every weight and to the input `x`."""

    name: str
    mode: Literal["inference", "train"]
    batch: int
    time: int
    input: int
    hidden: int
    interface: Literal["from_torch", "from_onnx", "from_keras", "from_symbols"] = "from_torch"

    builder: ClassVar = "module_case_variants"

    @property
    def peers(self) -> tuple[str, ...]:
        if self.mode == "train":
            return ("pytorch",)
        # On a batch of the branching module, OpenVINO 2026.5 differs from the other two.
        return ("pytorch", "ort") if self.name == BRANCHING else ("pytorch", "ort", "openvino")

    def __str__(self) -> str:
        sizes = self.batch, self.time, self.input, self.hidden
        return f"{self.mode} {self.name} {self.interface} {','.join(map(str, sizes))}"
