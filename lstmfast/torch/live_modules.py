"""Layers from live `torch.nn` modules, and the refusal of those we cannot reproduce."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from ..conversion import quote
from ..layers import Activation, Dropout, Layer, Sequential, Softmax
from .weights import Weights, dense_layer, embedding_layer, recurrent_layer

_STACKS = ("LSTM", "GRU", "RNN")
_CELLS = ("LSTMCell", "GRUCell", "RNNCell")
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_MODES = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}
_ACTIVATIONS: dict[str, Any] = {
    "Identity": "linear",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "Softsign": "softsign",
    "Hardsigmoid": ("hard_sigmoid", 1 / 6),
}
_SUPPORTED = (
    *_STACKS,
    *_CELLS,
    *("Sequential", "Linear", "Embedding", "Dropout", "LeakyReLU", "Softmax", "LogSoftmax"),
    *_ACTIVATIONS,
)
_EXAMPLE_ADVICE = "Pass example=(x,), its arguments in one call, to import it as a Graph"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ModuleImporter:
    """Converts a module and its children under one set of `from_torch` arguments."""

    def __init__(
        self,
        batch_first: bool | None,
        nonlinearity: str | None,
        dtype: DTypeLike | None,
        backend: str,
    ) -> None:
        self.batch_first, self.nonlinearity = batch_first, nonlinearity
        self.dtype, self.backend = dtype, backend
        self.caveats: list[str] = []  # settings that change training but not outputs
        # By a tensor's id. Holding the tensor keeps that id from being used again.
        self._first_uses: dict[int, tuple[str, Any]] = {}

    def convert(self, module: Any, prefix: str) -> Layer:
        where = type(module).__name__ + (f" at {prefix[:-1]!r}" if prefix else "")
        kind = _supported_kind(module, prefix, where)
        if kind == "Sequential":
            # Not named_children(), which skips the second use of a module.
            children = module._modules.items()
            return Sequential(*(self.convert(child, f"{prefix}{n}.") for n, child in children))
        if kind in _STACKS + _CELLS:
            return self._recurrent(module, prefix, where, is_cell=kind in _CELLS)
        if kind == "Linear":
            weights = self._weights(module, prefix, ("weight", "bias"))
            return dense_layer(weights, self.dtype, self.backend)
        if kind == "Embedding":
            return self._embedding(module, prefix, where)
        if kind == "Dropout":
            return Dropout(module.p)
        if kind.endswith("Softmax"):
            if module.dim != -1:
                raise ValueError(f"cannot reproduce {where}: dim must be -1, got {module.dim}")
            return Softmax(log=kind == "LogSoftmax")
        if kind == "LeakyReLU":
            return Activation(("leaky_relu", module.negative_slope))
        return Activation(_ACTIVATIONS[kind])

    def _embedding(self, module: Any, prefix: str, where: str) -> Layer:
        if module.max_norm is not None:
            raise ValueError(
                f"cannot reproduce {where}: max_norm={module.max_norm} rescales the rows it reads"
            )
        self.caveats += embedding_caveats(module, where)
        return embedding_layer(self._weights(module, prefix, ("weight",)), self.dtype)

    def _recurrent(self, module: Any, prefix: str, where: str, is_cell: bool) -> Layer:
        # nn.RNN reads its mode, and ignores a later change of its nonlinearity.
        nonlinearity = getattr(module, "nonlinearity", None) if is_cell else _MODES.get(module.mode)
        settings = {
            "batch_first": getattr(module, "batch_first", None),
            "nonlinearity": nonlinearity,
        }
        for name, recorded in settings.items():
            given = getattr(self, name)
            if None not in (given, recorded) and given != recorded:
                raise ValueError(f"got {name}={given!r}, but {where} has {name}={recorded!r}")
        if is_cell:  # A cell has no time axis, so there is no layout of the source's to keep.
            batch_first, dropout = self.batch_first is not False, 0.0
        else:
            batch_first = bool(module.batch_first)
            dropout = module.dropout if module.num_layers > 1 else 0.0
        layer = recurrent_layer(
            self._weights(module, prefix, _CELL_WEIGHTS if is_cell else module._flat_weights_names),
            nonlinearity,
            self.dtype,
            batch_first=batch_first,
            dropout=dropout,
            backend=self.backend,
        )
        for name in () if is_cell else ("num_layers", "bidirectional", "bias"):
            if getattr(module, name) != layer.config()[name]:
                raise ValueError(
                    f"cannot reproduce {where}: it has {name}={getattr(module, name)!r}, "
                    f"but the weights for {name}={layer.config()[name]!r}"
                )
        return layer

    def _weights(self, module: Any, prefix: str, names: Sequence[str]) -> Weights:
        # The tensors that forward reads: a state dict's hooks can rename or change them.
        tensors = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        tensors |= dict(module.named_parameters(recurse=False, remove_duplicate=False))
        # A weight may also be a plain attribute or a property.
        tensors |= {name: t for name in names if (t := getattr(module, name, None)) is not None}
        for name, tensor in tensors.items():
            first, _ = self._first_uses.setdefault(id(tensor), (prefix + name, tensor))
            if first != prefix + name:
                self.caveats.append(
                    f"{prefix + name!r} is tied to {first!r}: the outputs are the same, "
                    "but training here updates them separately"
                )
        return Weights(tensors, prefix)


def embedding_caveats(module: Any, where: str) -> list[str]:
    return [
        f"{where} has {name}={getattr(module, name)}: the outputs are the same, "
        "but training here gives every row its plain gradient"
        for name, unset in (("padding_idx", None), ("scale_grad_by_freq", False))
        if getattr(module, name) is not unset
    ]


def _supported_kind(module: Any, prefix: str, where: str) -> str:
    """The name of the `torch.nn` class whose computation `module` is sure to have."""
    from torch import jit, nn
    from torch.nn.utils.parametrize import is_parametrized

    if isinstance(module, jit.ScriptModule):
        raise ValueError(
            f"cannot reproduce {where}: it is TorchScript. {_EXAMPLE_ADVICE}. Or pass the whole "
            "model's state_dict(), with prefix= and batch_first=, to take one layer's weights"
        )
    kind = next((name for name in _SUPPORTED if isinstance(module, getattr(nn, name))), None)
    if kind is None:
        inside = [
            prefix + name
            for name, child in module.named_modules()
            if isinstance(child, nn.RNNBase | nn.RNNCellBase)
        ]
        hint = f". Or choose a recurrent layer inside it with prefix=: {quote(inside)}"
        raise ValueError(
            f"cannot reproduce {where}: the supported modules are {', '.join(_SUPPORTED)}. "
            + _EXAMPLE_ADVICE
            + (hint if inside else "")
        )
    # `accelerate` gives a module a class that computes what its old one did.
    own_class = vars(type(module)).get("_lstmfast_original", type(module))
    for method in ("forward", "__call__"):
        inherited = getattr(own_class, method) is getattr(getattr(nn, kind), method)
        if not inherited or method in vars(module):
            raise ValueError(
                f"cannot reproduce {where}: it overrides nn.{kind}.{method}. {_EXAMPLE_ADVICE}. "
                "Or pass its state_dict() to take the weights alone"
            )
    if is_parametrized(module):
        raise ValueError(
            f"cannot reproduce {where}: it has parametrizations on {quote(module.parametrizations)}"
            ". Fold them in with torch.nn.utils.parametrize.remove_parametrizations"
        )
    for hooks in _HOOKS:
        if getattr(module, hooks):
            raise ValueError(
                f"cannot reproduce {where}: it has {hooks[1:].replace('_', ' ')}, which may change "
                "its results (pruning and weight norm add them too). Remove them first"
            )
    return kind
