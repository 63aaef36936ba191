"""What the kernels cannot do goes to PyTorch, or is refused by name."""

import re
import warnings

import numpy as np
import pytest
from dropin_support import (
    agree,
    assert_close,
    pair,
    trained,
)

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import (  # noqa: E402
    PackedSequence,
    pack_sequence,
)

import lstmfast.torch as fast  # noqa: E402

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]


def forward_mode(module, x):
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        return ad.unpack_dual(module(ad.make_dual(x, torch.ones_like(x)))[0]).tangent


def functional_gradient(module, x):
    def loss(weights):
        return torch.func.functional_call(module, weights, x)[0].sum()

    return list(torch.func.grad(loss)(dict(module.named_parameters())).values())


BEYOND_OUR_KERNELS = {
    "bfloat16": lambda module, x: module.bfloat16()(x.bfloat16()),
    "forward mode": forward_mode,
    "torch.func": functional_gradient,
    "empty batch": lambda module, x: module(x[:, :0]),
    "negated view": lambda module, x: module(torch.complex(x, x).conj().imag),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False)(2 * x),
    "script": lambda module, x: torch.jit.script(nn.Sequential(module))(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", BEYOND_OUR_KERNELS)
def test_what_our_kernels_cannot_do_goes_to_pytorch(way, passes):
    agree(pair("gru"), lambda module: BEYOND_OUR_KERNELS[way](module, torch.randn(6, 3, 4)))
    assert not passes


@pytest.mark.filterwarnings("ignore")
def test_export_and_compile_give_pytorchs_results():
    ours, theirs = pair("gru")
    x = torch.randn(2, 3, 4)
    assert_close(torch.export.export(ours, (x,)).module()(2 * x), theirs(2 * x))
    compiled = torch.compile(lambda x: ours(x.sin())[0].cos(), backend="eager")
    for _ in range(2):
        assert_close(compiled(x), theirs(x.sin())[0].cos())
        for module in (ours, theirs):
            module.weight_hh_l0.data *= 2


def test_other_devices_go_to_pytorch_and_a_default_device_does_not(passes):
    assert fast.LSTM(4, 5, device="meta")(torch.empty(6, 3, 4, device="meta"))[0].is_meta
    assert not passes
    with torch.device("cpu"):
        agree(pair(), trained)
    assert passes


def test_batched_gradients_go_to_pytorch():
    def work(module):
        x = torch.randn(2, 1, 4)
        return torch.autograd.functional.jacobian(lambda x: module(x)[0], x, vectorize=True)

    agree(pair("gru"), work)


class Tagged(torch.Tensor):
    pass


UNUSUAL_TENSORS = {
    "zero": lambda t: torch._efficientzerotensor(t.shape),
    "part of zero": lambda t: torch._efficientzerotensor((2, *t.shape))[1],
    "negated": lambda t: torch._neg_view(t),
    "part of a conjugate": lambda t: torch.complex(t, t).conj().imag,
    "expanded": lambda t: t[:1].expand(t.shape),
    "subclass": lambda t: t.as_subclass(Tagged),
}


@pytest.mark.parametrize("role", ["input", "state", "weight", "gradient", "state's gradient"])
@pytest.mark.parametrize("kind", UNUSUAL_TENSORS)
def test_tensors_are_read_by_value_and_not_by_memory(kind, role):
    def work(module):
        def draw(name, *shape):
            # Freed memory that is not zeros.
            [np.full(shape, 1e6, "f") for _ in range(8)]
            tensor = torch.randn(shape)
            return UNUSUAL_TENSORS[kind](tensor) if name == role else tensor

        del module.weight_ih_l0
        module.weight_ih_l0 = draw("weight", 15, 4)
        outputs = module(draw("input", 6, 3, 4), draw("state", 1, 3, 5))
        seeds = draw("gradient", 6, 3, 5), draw("state's gradient", 1, 3, 5)
        return outputs, torch.autograd.grad(outputs, list(module.parameters()), seeds)

    agree(pair("gru"), work)


def test_saved_tensors_may_come_back_as_negated_views():
    def work(module):
        with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
            return trained(module)

    agree(pair("gru"), work)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_accelerate_says_when_it_finds_nothing():
    with pytest.warns(UserWarning, match=r"changed nothing.*TorchScript"):
        fast.accelerate(torch.jit.script(nn.Sequential(nn.GRU(4, 5))))
    with pytest.warns(UserWarning, match=r"changed nothing.*Quantized"):
        fast.accelerate(nn.Linear(4, 5))
    with warnings.catch_warnings(action="error"):
        fast.accelerate(fast.accelerate(nn.GRU(4, 5)))


def test_a_batch_that_is_nearly_all_padding_is_not_padded(passes, monkeypatch):
    monkeypatch.setattr("lstmfast.torch.sequences.MOST_PADDED_NUMBERS", 1000)
    x = pack_sequence([torch.randn(length, 4) for length in [50] + [1] * 50])
    agree(pair(), lambda module: module(x))
    assert not passes


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fx_and_scripted_subclasses_are_refused_by_name():
    class Own(fast.GRU):
        pass

    with pytest.raises(TypeError, match=r"torch\.fx.*accelerate"):
        torch.fx.symbolic_trace(nn.Sequential(fast.GRU(4, 5)))
    with pytest.raises(TypeError, match=r"torch\.jit\.script cannot compile Own"):
        torch.jit.script(Own(4, 5))
    traced = fast.accelerate(torch.fx.symbolic_trace(nn.Sequential(nn.GRU(4, 5))))
    assert "Recurrence" in traced(torch.ones(2, 1, 4))[0].grad_fn.name()


@pytest.mark.parametrize(
    "inputs",
    [
        lambda x, h: (x[..., :3],),
        lambda x, h: (x[None],),
        lambda x, h: (x[:0],),
        lambda x, h: (x.double(),),
        lambda x, h: (x.long(),),
        lambda x, h: (x.numpy(),),
        lambda x, h: (x, h),
        lambda x, h: (x, (h, h[:, :2])),
        lambda x, h: (x, (h, None)),
        lambda x, h: (x[:, 0], (h, h)),
        lambda x, h: (PackedSequence(x[0], torch.tensor([3, 3])),),
    ],
)
def test_wrong_arguments_get_pytorchs_errors(inputs):
    ours, theirs = pair()
    given = inputs(torch.ones(6, 3, 4), torch.ones(1, 3, 5))
    with pytest.raises(Exception) as expected:
        theirs(*given)
    with pytest.raises(expected.type, match=re.escape(str(expected.value).splitlines()[0])):
        ours(*given)
