"""A private copy of a PyTorch module, as a function from named arrays to named arrays."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from ...checks import Arrays
from ...conversion import Unsupported

PACKED_ADVICE = "have forward take and give padded tensors and their lengths, and pack within it"


class FlatModule(nn.Module):
    """Takes the example's tensors in order, and gives the module's in order.

    The example's other values stay as they are. Tensors are named by the argument that holds them,
    with any keys or indices that lead to them.
    """

    def __init__(self, module: nn.Module, example: Any) -> None:
        super().__init__()
        self.module = _private_copy(module)
        if isinstance(example, Mapping):
            args, keywords = (), dict(example)
        else:
            is_listed = isinstance(example, tuple | list) and not isinstance(
                example, PackedSequence
            )
            args, keywords = tuple(example) if is_listed else (example,), {}
        names = _argument_names(self.module, len(args))
        found = list(_leaves("example", dict(zip(names, args, strict=True)) | keywords))
        tensors = {name: _as_tensor(x) for name, x in found if _is_array(x)}
        if not tensors or len(tensors) < sum(_is_array(x) for _, x in found):
            raise ValueError(
                "example must be a tuple of forward's arguments, with at least one tensor and a "
                f"name of its own for each, got {example!r:.100}"
            )
        self.example: Arrays = {name: x.numpy().copy() for name, x in tensors.items()}
        self._leaves, self._structure = pytree.tree_flatten((args, keywords))
        # What is in force while the module itself runs.
        self.watching: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.eval()

    def _arguments(self, *tensors: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        leaves = [next(given) if _is_array(x) else x for x in self._leaves]
        args, keywords = pytree.tree_unflatten(leaves, self._structure)
        return args, keywords

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._outputs(*tensors).values())

    def run(self, arrays: Arrays) -> Arrays:
        """On copies, as a module may change its arguments in place."""
        outputs = self._outputs(*as_tensors(arrays))
        return {name: y.detach().numpy().copy() for name, y in outputs.items()}

    def _outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        args, keywords = self._arguments(*tensors)
        with self.watching():
            result = self.module(*args, **keywords)
        has_names = isinstance(result, Mapping) or hasattr(result, "_fields")
        found = [(k, y) for k, y in _leaves("the module's result", result) if y is not None]
        if not found or not all(torch.is_tensor(y) and not y.is_complex() for _, y in found):
            raise Unsupported(f"the module must give real tensors, got {result!r:.100}")
        if not has_names:
            names = [f"output_{k}" for k in range(len(found))] if len(found) > 1 else ["output"]
            found = [(name, y) for name, (_, y) in zip(names, found, strict=True)]
        return {name + "_out" * (name in self.example): y for name, y in found}


def as_tensors(arrays: Arrays) -> tuple[torch.Tensor, ...]:
    return tuple([torch.from_numpy(np.array(x)) for x in arrays.values()])


def _private_copy(module: nn.Module) -> nn.Module:
    # Results of earlier calls and of weight norm have a history, and refuse to be copied with it.
    attributes = [[*vars(part).values()] for part in module.modules()]
    memo = {
        id(x): x.detach().clone()
        for x in pytree.tree_leaves(attributes)
        if torch.is_tensor(x) and not x.is_leaf
    }
    with torch.no_grad():
        module = copy.deepcopy(module, memo).cpu()
    for x in itertools.chain(module.parameters(), module.buffers()):
        if x.dtype in (torch.float16, torch.bfloat16):
            x.data = x.data.float()
    for x in module.parameters():
        # Attention otherwise takes a fused path, which has no ONNX form.
        x.requires_grad_(x.is_floating_point())
    return module


def _argument_names(module: Any, count: int) -> list[str]:
    if hasattr(module.forward, "schema"):  # TorchScript
        names = [argument.name for argument in module.forward.schema.arguments[1:]]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]
    return [*names, *[f"input_{index}" for index in range(len(names), count)]][:count]


def _leaves(what: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Each with the keys and indices that lead to it."""
    for path, leaf in pytree.tree_leaves_with_path(tree, lambda x: isinstance(x, PackedSequence)):
        if isinstance(leaf, PackedSequence):
            raise Unsupported(f"{what} holds a PackedSequence: {PACKED_ADVICE}")
        yield "_".join([str(key).strip(".[]'") for key in path]), leaf


def _is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray)


def _as_tensor(x: Any) -> torch.Tensor:
    tensor = x.detach().cpu() if torch.is_tensor(x) else torch.from_numpy(np.array(x))
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
