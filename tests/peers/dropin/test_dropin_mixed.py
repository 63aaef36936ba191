"""The drop-in in mixed precision, when asked for and under autocast."""

import copy
import pickle

import pytest
from dropin_support import fast, flat, nn, pack_padded_sequence, torch
from support import taking

pytestmark = pytest.mark.peer


def assert_near(ours, theirs):
    for found, wanted in zip(flat(ours), flat(theirs), strict=True):
        assert found.dtype == wanted.dtype
        assert (found.double() - wanted).norm() <= 1e-3 * wanted.double().norm()


def trained(module, x):
    module.zero_grad()
    outputs = module(x)
    flat(outputs)[0].square().sum().backward()
    return outputs, [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_it_is_near_pytorch_and_is_kept_by_copies(kind):
    theirs, x = getattr(nn, kind)(70, 80, 2), torch.randn(12, 8, 70)
    built = getattr(fast, kind)(70, 80, 2, precision="mixed")
    built.load_state_dict(theirs.state_dict())
    accelerated = fast.accelerate(copy.deepcopy(theirs), precision="mixed")
    for ours in (built, pickle.loads(pickle.dumps(accelerated))):
        with taking("mixed"):
            assert_near(trained(ours, x), trained(theirs, x))
        with torch.no_grad(), taking("mixed"):
            assert_near(ours(x), theirs(x))


@pytest.mark.parametrize("is_packed", [False, True])
def test_under_autocast_it_takes_bfloat16_and_gives_float32(is_packed):
    theirs, x = nn.LSTM(70, 80), torch.randn(12, 8, 70).bfloat16()
    ours = fast.accelerate(copy.deepcopy(theirs))
    if is_packed:
        x = pack_padded_sequence(x, range(12, 4, -1))
    with torch.autocast("cpu"), taking("mixed"):
        found = trained(ours, x)
    assert_near(found, trained(theirs, x.float()))
    with taking() as taken:
        ours(x.float())
    assert "mixed" not in taken


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be"):
        fast.accelerate(nn.GRU(3, 4), precision="bfloat16")
