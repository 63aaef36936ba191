"""The networks of bench/cases/networks.py in PyTorch, each layer in the layout that suits it."""

import io
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bench.cases.networks import Link, NetworkCase
from bench.cases.recurrent import LEARNING_RATE, Arrays
from bench.contestants import Variant
from bench.contestants.pytorch_models import settings

# The order of batch, time and features that a layer takes. The others take any with features last.
LAYOUTS = dict.fromkeys(["Conv1D", "MaxPool1D", "AveragePool1D", "BatchNorm"], "bft")
LAYOUTS["LSTM"] = "tbf"
ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}
ACTIVATIONS["softplus"] = nn.Softplus


def _module(link: Link, as_image: bool) -> nn.Module:
    """As images one pixel high, the layers can take their channels last."""
    arguments, options = link.arguments, link.options or {}
    if link.kind == "Activation":
        return ACTIVATIONS[arguments[0]]()
    if link.kind not in LAYOUTS or link.kind == "LSTM":
        plain = {"Dense": nn.Linear, "Repeat": nn.Identity}
        return (plain.get(link.kind) or getattr(nn, link.kind))(*arguments)
    name = link.kind.removesuffix("1D").replace("Average", "Avg")
    if as_image and name != "BatchNorm":
        arguments = (*arguments[:-1], (1, arguments[-1]))
        options = {
            key: value if key == "groups" else (int(key != "padding"), value)
            for key, value in options.items()
        }
    return getattr(nn, f"{name}{1 + as_image}d")(*arguments, **options)


def _turned(x: Any, layout: str, wanted: str) -> Any:
    return x if layout == wanted or x.ndim < 3 else x.permute(*map(layout.index, wanted))


class Network(nn.Module):
    def __init__(self, case: NetworkCase, as_image: bool) -> None:
        super().__init__()
        self.links, self.as_image = case.links(), as_image
        self.layers = nn.ModuleList([_module(link, as_image) for link in self.links])
        self.layouts = [next((LAYOUTS[k.kind] for k in self.links if k.kind in LAYOUTS), "btf")]
        for link in self.links:
            self.layouts.append(LAYOUTS.get(link.kind, self.layouts[-1]))
        # By lstmfast's names, and in its shapes.
        self.trained: dict[str, torch.Tensor] = {}
        for index, layer in enumerate(self.layers):
            self._load(case, index, layer)
        self.train(case.mode != "inference")
        if as_image:
            self.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def _load(self, case: NetworkCase, index: int, layer: nn.Module) -> None:
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if name in ("bias_hh_l0", "num_batches_tracked"):
                tensor.requires_grad_(False).zero_()
                continue
            name, shape = name.replace("bias_ih", "bias"), _without_height(tensor).shape
            values = case.weights(index, {name: tuple(shape)})[name]
            tensor.copy_(torch.tensor(values).reshape(tensor.shape))
            if tensor.requires_grad:
                self.trained[f"{index}.{name}"] = tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index, (link, layer) in enumerate(zip(self.links, self.layers, strict=True)):
            x = _turned(x, *self.layouts[index : index + 2])
            if link.kind == "LSTM":
                y, (h, _) = layer(x)
                y = h[0] if link.options else y
            elif link.kind == "Repeat":
                y = x.expand(link.arguments[0], *x.shape)
            elif self.as_image and link.kind in LAYOUTS:
                y = layer(x.unsqueeze(2)).squeeze(2)
            else:
                y = layer(x)
            x = x + y if link.is_residual else y
        return x

    def taken(self, array: np.ndarray, end: int) -> torch.Tensor:
        """A batch-first array, laid out for the network's first or last `end`."""
        tensor = _turned(torch.tensor(array), "btf", self.layouts[end])
        return tensor if self.as_image and self.layouts[end] == "bft" else tensor.contiguous()

    def given(self, tensor: Any, end: int) -> np.ndarray:
        return _turned(torch.as_tensor(tensor).detach(), self.layouts[end], "btf").numpy()


def _without_height(weight: torch.Tensor) -> torch.Tensor:
    return weight.squeeze(2) if weight.ndim == 4 else weight


def _variant(case: NetworkCase, as_image: bool) -> Variant:
    network = Network(case, as_image)
    x, leaves = network.taken(case.x(), 0), dict(network.trained)
    if case.mode == "inference":
        return Variant(partial(network, x), lambda y: {"y": network.given(y, -1)})
    shape = network.given(Network(case, as_image)(x), -1).shape
    dy = network.taken(case.numbers("dy", shape), -1)
    if case.mode == "train":
        leaves["dx"] = x.requires_grad_()
    tensors = [*leaves.values()]
    optimizer = torch.optim.Adam(tensors, LEARNING_RATE, fused=True)

    def train() -> tuple:
        y = network(x)
        return y, torch.autograd.grad(y, tensors, dy)

    def update() -> tuple:
        optimizer.zero_grad()
        functional.mse_loss(y := network(x), dy).backward()
        optimizer.step()
        return y, [tensor.grad for tensor in tensors]

    def results(output: Any) -> Arrays:
        grads = {
            name: network.given(own, 0) if name == "dx" else _without_height(own).numpy()
            for name, own in zip(leaves, output[1], strict=True)
        }
        return grads | {"y": network.given(output[0], -1)}

    return Variant(train if case.mode == "train" else update, results)


def network_variants(case: NetworkCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    has_channels = any(LAYOUTS.get(link.kind) == "bft" for link in case.links())
    found = {}
    for as_image in (False, True)[: 1 + has_channels]:
        for onednn in (True, False):
            name = ("channels last" if as_image else "module") + " without oneDNN" * (not onednn)
            context = partial(settings, case, onednn)
            found[name] = _variant(case, as_image)._replace(context=context)
    return found


def exported(case: NetworkCase) -> tuple[bytes, Arrays, tuple[int, ...], Network]:
    """The file that PyTorch writes for these sizes, its input, and the shape of its output."""
    network, file = Network(case, as_image=False), io.BytesIO()
    x = network.taken(case.x(), 0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    return file.getvalue(), {"x": x.numpy()}, tuple(network(x).shape), network
