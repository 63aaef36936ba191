"""Twin modules, their inputs, and the comparison of their results."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import (  # noqa: E402
    pack_padded_sequence,
)

import lstmfast.torch as fast  # noqa: E402

CELLS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}
OPTIONS = {
    "plain": {},
    "stacked": {"num_layers": 2, "bidirectional": True, "batch_first": True},
    "no bias": {"num_layers": 2, "bias": False},
    "dropout": {"num_layers": 3, "dropout": 0.4, "bidirectional": True, "batch_first": True},
}
FORMS = ("batch", "single", "sorted", "unsorted")


def pair(cell="lstm", **options):
    name, own = CELLS[cell]
    theirs = getattr(nn, name)(4, 5, **own, **options)
    return fast.accelerate(copy.deepcopy(theirs)), theirs


def flat(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in flat(item)]
    return [] if value is None else [value]


def assert_close(ours, theirs):
    assert type(ours) is type(theirs)
    ours, theirs = flat(ours), flat(theirs)
    tolerance = 1e-11 if theirs[0].dtype == torch.float64 else 2e-5
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def agree(modules, work):
    """`work` gives the same for our module and for PyTorch's, from the same seed."""
    results = []
    for module in modules:
        torch.manual_seed(1)
        results.append(work(module))
    assert_close(*results)
    return results


def arguments(module, form="batch", with_state=True):
    dtype = module.weight_ih_l0.dtype
    x = torch.randn(6, 3, 4, dtype=dtype)
    if form == "single":
        x = x[:, 0]
    elif form != "batch":
        lengths = [6, 3, 1] if form == "sorted" else [2, 6, 4]
        x = pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted")
    elif module.batch_first:
        x = x.transpose(0, 1).contiguous()
    leading = (module.num_layers * (1 + module.bidirectional), *[3] * (form != "single"))
    h, c = (torch.randn(*leading, size, dtype=dtype) for size in (module.proj_size or 5, 5))
    state = ((h, c) if module.mode == "LSTM" else h) if with_state else None
    for tensor in floats((x, state)):
        tensor.requires_grad_()
    return x, state


def floats(value):
    return [tensor for tensor in flat(value) if tensor.is_floating_point()]


def loss_of(outputs):
    return sum((tensor * torch.randn(tensor.shape)).sum() for tensor in floats(outputs))


def trained(module, form="batch", with_state=True):
    inputs = arguments(module, form, with_state)
    outputs = module(*inputs)
    module.zero_grad()
    loss_of(outputs).backward()
    return outputs, [tensor.grad for tensor in (*floats(inputs), *module.parameters())]
