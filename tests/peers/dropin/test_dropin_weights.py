"""lstmfast.torch sees every change of its weights."""

import copy
import gc
import itertools
import sys
import weakref

import pytest
from dropin_support import (
    agree,
    assert_close,
    pair,
    trained,
)

from lstmfast.graph.weights import Matrices

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import lstmfast.torch as fast  # noqa: E402
from lstmfast.torch import stack  # noqa: E402

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]

EDITS = {
    "in place": lambda m, name: nn.init.normal_(getattr(m, name)),
    "data": lambda m, name: getattr(m, name).data.view(-1)[-1].add_(1),
    "numpy": lambda m, name: getattr(m, name).detach().numpy().reshape(-1)[-1:].fill(2),
    "new data": lambda m, name: setattr(getattr(m, name), "data", getattr(m, name).data * 2),
    "new parameter": lambda m, name: setattr(m, name, nn.Parameter(getattr(m, name) * 2)),
    "state dict": lambda m, name: m.load_state_dict({name: -getattr(m, name)}, False, True),
}


@pytest.mark.parametrize("cell", ["projected", "gru"])
@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_of_a_weight_is_seen(edit, cell):
    def work(module):
        x = torch.randn(6, 3, 4)
        results = [module(x)]
        for name in list(module.state_dict()):
            EDITS[edit](module, name)
            results.append(module(x))
        return results

    with torch.no_grad():
        agree(pair(cell, bidirectional=True), work)


def test_unchanged_weights_are_not_packed_again(monkeypatch):
    builds, build = [], Matrices.pack
    monkeypatch.setattr(Matrices, "pack", lambda *a: builds.append(1) or build(*a))
    module, _ = pair()
    module.weight_hh_l0.data[0, 0] = torch.nan
    for _ in range(3):
        trained(module)
    assert len(builds) == 1


def test_a_pending_backward_keeps_the_weights_of_its_forward():
    module, x = fast.GRU(128, 128), torch.randn(3, 2, 128, requires_grad=True)
    (expected,) = torch.autograd.grad(module(x)[0].sum(), x)
    module = copy.deepcopy(module)
    pending = module(x)[0].sum()
    for _ in range(4):
        for parameter in module.parameters():
            parameter.data.normal_(0, 0.1)
        assert_close(module(x), nn.GRU.forward(module, x))
    assert torch.equal(torch.autograd.grad(pending, x)[0], expected)


def interrupted(call, line, interruption):
    """Run `interruption` before the nth line that `call` runs in stack.py, if there is one."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            interruption()
        return trace if frame.f_code.co_filename == stack.__file__ else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return next(lines) > line


@torch.no_grad()
def test_a_reload_at_any_point_of_a_call_leaves_no_stale_weights(passes):
    """The interruption does what another thread or a signal handler could do at that point."""
    module, x, versions = fast.GRU(4, 5), torch.randn(3, 2, 4), [nn.GRU(4, 5) for _ in range(3)]

    def serve(version):
        module.load_state_dict(version.state_dict())
        assert_close(module(x), version(x))

    for last in versions:
        for line in itertools.count():
            serve(versions[0])
            module.load_state_dict(versions[1].state_dict())
            if not interrupted(lambda: module(x), line, lambda: serve(versions[2])):
                break
            serve(last)
        assert line > 10 and passes


def test_old_weights_are_freed_without_the_garbage_collector(monkeypatch):
    layers, layer = [], stack.Stack.layer

    def noted(*arguments):
        layers.append(weakref.ref(found := layer(*arguments)))
        return found

    monkeypatch.setattr(stack.Stack, "layer", noted)
    module, x = fast.LSTM(4, 5), torch.randn(6, 3, 4)
    gc.disable()
    try:
        for _ in range(3):
            module.weight_hh_l0.data += 1
            module(x)[0].sum().backward()
            with torch.no_grad():
                module(x), module(x)
        assert [ref() is not None for ref in layers] == [False] * 6 + [True] * 3
    finally:
        gc.enable()


def test_changed_attributes_and_dtypes_take_effect():
    def work(module):
        first = trained(module)
        module.batch_first, module.dropout = True, 1.0
        return first, trained(module), trained(module.double())

    agree(pair("gru", num_layers=2), work)
