"""Activations and softmax."""

from __future__ import annotations

import functools
from typing import Literal

from ...graph import activations, reductions
from ...graph.activations import scaled
from ...graph.moves import check_axis
from ...graph.primitives import apply
from ...graph.values import Tensor
from .. import recurrent
from .arithmetic import binary
from .table import add_operators, operator

add_operators(
    Relu=activations.relu,
    PRelu=binary("leaky"),
    Softplus=activations.softplus,
    Softsign=activations.softsign,
    HardSwish=lambda x: apply("multiply", x, activations.hard_sigmoid(x, 1 / 6, 0.5)),
    Mish=lambda x: apply("multiply", x, apply("tanh", activations.softplus(x))),
    LeakyRelu=lambda x, *, alpha=0.01: apply("leaky", x, alpha),
    Elu=lambda x, *, alpha=1.0: activations.elu(x, alpha),
    Celu=lambda x, *, alpha=1.0: activations.elu(x, alpha, alpha),
    Selu=lambda x, *, alpha=1.6732632, gamma=1.050701: scaled(activations.elu(x, alpha), gamma),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: activations.hard_sigmoid(x, alpha, beta),
    ThresholdedRelu=lambda x, *, alpha=1.0: apply("where", apply("less", alpha, x), x, 0),
    Affine=lambda x, *, alpha=1.0, beta=0.0: scaled(x, alpha, beta),
    ScaledTanh=lambda x, *, alpha=1.0, beta=1.0: recurrent.MAPS["scaled_tanh"](x, alpha, beta),
    Swish=lambda x, *, alpha=1.0: apply("multiply", x, apply("sigmoid", scaled(x, alpha))),
)


@operator("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activations.gelu(x, approximate == "tanh")


def _softmax(log: bool, x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset >= 13:
        return reductions.softmax(x, [-1 if axis is None else axis], log)
    first = check_axis(1 if axis is None else axis, x.ndim)
    return reductions.softmax(x, range(first, x.ndim), log)


add_operators(
    Softmax=functools.partial(_softmax, False), LogSoftmax=functools.partial(_softmax, True)
)
