"""lstmfast.torch gives the outputs and gradients of the modules that it stands in for."""

import itertools
import tracemalloc

import pytest
from dropin_support import (
    CELLS,
    FORMS,
    OPTIONS,
    agree,
    arguments,
    flat,
    floats,
    loss_of,
    pair,
    trained,
)

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import lstmfast.torch as fast  # noqa: E402

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]


@pytest.mark.parametrize(("cell", "options", "form"), [*itertools.product(CELLS, OPTIONS, FORMS)])
def test_outputs_and_gradients_are_pytorchs(cell, options, form, dtype, passes):
    modules = pair(cell, dtype=getattr(torch, dtype), **OPTIONS[options])
    for with_state in (True, False):
        ours, theirs = agree(modules, lambda m, given=with_state: trained(m, form, given))
        assert type(ours[0][0]) is type(theirs[0][0]) and type(ours[0][1]) is type(theirs[0][1])
    with torch.no_grad():
        agree(modules, lambda m: m(*arguments(m, form)))
        agree(modules, lambda m: m.eval()(*arguments(m, form)))
    levels = 3 if options == "dropout" else 1
    assert passes == [True] * 2 * levels + [False] * (levels + 1)


@pytest.mark.parametrize("cell", CELLS)
def test_a_new_module_is_pytorchs_from_the_same_seed(cell):
    name, own = CELLS[cell]
    modules = []
    for package in (fast, nn):
        torch.manual_seed(0)
        modules.append(getattr(package, name)(4, 5, 2, bidirectional=True, **own))
    ours, theirs = modules
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    agree(modules, trained)


def test_the_output_has_pytorchs_strides():
    x = torch.randn(3, 6, 4)
    ours, theirs = (module(x)[0].stride() for module in pair(batch_first=True))
    assert ours == theirs


@pytest.mark.parametrize("form", ["batch", "unsorted"])
@pytest.mark.parametrize("used", range(3))
def test_any_one_output_can_carry_the_loss(used, form):
    def work(module):
        floats(module(*arguments(module, form)))[used].sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    agree(pair(num_layers=2), work)


def test_strided_inputs_and_weights_are_read_as_they_are(passes):
    def work(module):
        module.weight_hh_l0.data = torch.randn(5, 20).T
        x = torch.randn(4, 3, 12).permute(2, 1, 0)[::2]
        state = torch.randn(1, 1, 1).expand(1, 3, 5)
        with torch.no_grad():
            return module(x, (state, state)), module(x[:1].expand(7, 3, 4))

    agree(pair(), work)
    assert len(passes) == 2


def test_the_callers_tensors_are_left_as_they_were():
    module, _ = pair()
    inputs = arguments(module)
    before = [tensor.clone() for tensor in flat(inputs)]
    loss_of(module(*inputs)).backward()
    assert all(map(torch.equal, flat(inputs), before))
    assert all(t.untyped_storage().resizable() for t in (*flat(inputs), *module.parameters()))


def test_input_and_output_may_be_edited_in_place_as_in_pytorch():
    def work(module):
        x = torch.randn(3, 6, 4)
        x[..., :2] += module(x)[0][..., :2]
        x.square().sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    agree(pair(batch_first=True), work)


def test_an_update_between_forward_and_backward_raises_as_in_pytorch():
    for module in pair():
        loss = loss_of(module(*arguments(module)))
        nn.init.zeros_(module.weight_hh_l0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("frozen", ["", "l0", "l1", "bias_ih", "bias_hh", "weight"])
def test_frozen_parameters_get_no_gradient(frozen, cell):
    def work(module):
        for name, parameter in module.named_parameters():
            parameter.requires_grad = frozen not in name
        results = trained(module)
        assert all((p.grad is None) == (frozen in name) for name, p in module.named_parameters())
        return results

    agree(pair(cell, num_layers=2), work)


def test_retained_graphs_and_carried_states_accumulate():
    def work(module):
        first, state = module(*arguments(module))
        loss = loss_of((first, module(torch.randn(2, 3, 4), state)))
        loss.backward(retain_graph=True)
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return [parameter.grad for parameter in module.parameters()]

    agree(pair(), work)


def test_steps_are_kept_only_while_a_backward_may_come():
    module, x = fast.LSTM(4, 64), torch.randn(200, 16, 4)
    size = 200 * 16 * 64 * 4

    def held(work):
        work()  # What a first call imports or packs is not counted.
        tracemalloc.start()
        try:
            _result = work()
            return tracemalloc.get_traced_memory()[0] / size
        finally:
            tracemalloc.stop()

    def finished():
        (loss := module(x)[0].sum()).backward()
        return loss

    assert held(lambda: module(x)) > 5
    assert held(finished) < 0.5
    assert held(lambda: checkpoint(module, x, use_reentrant=False)) < 1.5
    for mode in (torch.no_grad, torch.inference_mode):
        assert held(mode()(lambda: module(x))) < 1.5
    assert held(lambda: module.requires_grad_(False)(x)) < 1.5


@pytest.mark.parametrize("way", ["reentrant", "checkpoint", "copied"])
def test_checkpoints_and_hooks_on_saved_tensors_keep_the_gradients(way):
    def work(module):
        x = torch.randn(6, 3, 4, requires_grad=True)
        if way == "copied":
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
                y = module(x)[0]
        else:
            y = checkpoint(lambda x: module(x)[0], x, use_reentrant=way == "reentrant")
        loss_of(y).backward()
        return [tensor.grad for tensor in (x, *module.parameters())]

    agree(pair("gru", num_layers=2, dropout=0.3), work)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("form", ["batch", "unsorted"])
def test_double_backward_is_pytorchs(cell, form):
    def work(module):
        x, _ = arguments(module, form)
        leaves = [*floats(x), *module.parameters()]
        loss = loss_of(module(x, module(x)[1]))
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        return grads, torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)

    agree(pair(cell, num_layers=2, dropout=0.3, dtype=torch.float64), work)


@pytest.mark.parametrize("shape", [(1, 4), (1, 1, 4), (1, 3, 4), (1, 49, 4)])
@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "dropout": 0.4}, {"bias": False}])
@pytest.mark.parametrize("cell", CELLS)
def test_a_loop_of_single_steps_is_pytorchs(cell, options, shape, passes):
    def work(module):
        outputs, state = [], None
        for _ in range(3):
            y, state = module(torch.randn(shape), state)
            outputs.append(y)
        assert y.data_ptr() != flat(state)[0].data_ptr()
        loss_of((outputs, state)).backward()
        return outputs, state, [parameter.grad for parameter in module.parameters()]

    agree(pair(cell, **options), work)
    assert bool(passes) == (cell == "projected" or shape == (1, 49, 4))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 4), (6, 3, 4), (6, 4)])
@pytest.mark.parametrize("cell", CELLS)
def test_outputs_can_be_edited_in_place_where_pytorchs_can(cell, shape, batch_first):
    def edited(module):
        outputs = flat(module(torch.randn(shape)))
        loss = loss_of([tensor.mul_(2).relu_() for tensor in outputs])
        return outputs, torch.autograd.grad(loss, list(module.parameters()))

    modules = pair(cell, batch_first=batch_first)
    # oneDNN's LSTM keeps its output for backward, and PyTorch's own does not.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        agree(modules, edited)
        for ours, theirs in zip(*(flat(m(torch.randn(shape))) for m in modules), strict=True):
            assert theirs._is_view() or not ours.detach_().requires_grad


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_dropout_on_one_level_does_nothing_as_in_pytorch(cell, passes):
    with pytest.warns(UserWarning, match="num_layers greater than 1"):
        modules = pair(cell, dropout=0.5)
    agree(modules, trained)
    assert passes
