"""lstmfast.torch sees every change of its weights."""

import copy

import pytest
from dropin_support import (
    agree,
    assert_close,
    pair,
    trained,
)

import lstmfast as lf

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import lstmfast.torch as fast  # noqa: E402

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
    builds, build = [], lf.LSTM._build_stages
    monkeypatch.setattr(lf.LSTM, "_build_stages", lambda *a: builds.append(1) or build(*a))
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


def test_changed_attributes_and_dtypes_take_effect():
    def work(module):
        first = trained(module)
        module.batch_first, module.dropout = True, 1.0
        return first, trained(module), trained(module.double())

    agree(pair("gru", num_layers=2), work)
