"""PyTorch modules in the ways that tutorials write them, from import to training."""

import numpy as np
import pytest
from support import assert_close
from torch_modules import nn, torch

import lstmfast as lf

pytestmark = pytest.mark.peer


class Masked(nn.Module):
    def forward(self, x, lengths):
        is_live = torch.arange(x.size(1))[None] < lengths[:, None]
        return (x * is_live[..., None]).sum(1)


class Sorted(nn.Module):
    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        return (x[order].sum(1) / lengths[:, None])[order.argsort()]


class Squeezed(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.pool, self.gru = nn.MaxPool1d(3), nn.GRU(3, 4, batch_first=True)
        self.head = nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.gru(self.pool(x.mT).mT)[0][:, -1]).squeeze()


@pytest.mark.parametrize("kind", [Masked, Sorted])
def test_the_batch_is_free_in_an_example_of_two_whose_inputs_broadcast_or_index(kind):
    graph = lf.from_torch(kind(), example=(torch.randn(2, 6, 3), torch.tensor([6, 4])))
    x, lengths = torch.randn(5, 9, 3), torch.tensor([9, 1, 4, 2, 7])
    assert_close(graph({"x": x, "lengths": lengths})[0], kind()(x, lengths).numpy(), 2e-5)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_squeezed_output_trains_with_a_last_batch_of_one(outputs):
    module, x = Squeezed(outputs), torch.randn(7, 9, 3)
    graph, y = lf.from_torch(module, example=(x,)), np.ones(module(x).shape, "f")
    before = lf.evaluate(graph, x.numpy(), y, batch_size=3)
    assert before == pytest.approx((module(x) - 1).square().mean().item(), 1e-5)
    lf.fit(graph, x.numpy(), y, batch_size=3, epochs=3, progress=False)
    assert lf.evaluate(graph, x.numpy(), y) < before


def test_a_summary_finds_a_length_that_the_pool_fits(capsys):
    lf.from_torch(Squeezed(2), example=(torch.randn(2, 9, 3),)).summary()
    assert "head.weight" in capsys.readouterr().out
