"""The cells, and single steps of the modules, which read PyTorch's weights where they lie."""

import copy
import pickle
import re

import pytest
from dropin_support import agree, assert_close, fast, flat, loss_of, nn, torch
from support import engine, taking

from lstmfast.torch import call, steps

pytestmark = pytest.mark.peer

KINDS = {
    "lstm": (nn.LSTMCell, {}),
    "gru": (nn.GRUCell, {}),
    "tanh": (nn.RNNCell, {}),
    "relu": (nn.RNNCell, {"nonlinearity": "relu"}),
}


@pytest.fixture
def taken(monkeypatch):
    """For each call of a compiled step, whether it took the arguments."""
    seen = []

    def watch(module, name):
        def watched(*arguments, function=getattr(module, name)):  # noqa: B008
            seen.append((result := function(*arguments)) is not None)
            return result

        monkeypatch.setattr(module, name, watched)

    watch(steps, "step_cell"), watch(steps, "step_cell_backward"), watch(call, "step_stack")
    return seen


def pair(kind="lstm", inputs=4, units=5, **options):
    cell, own = KINDS[kind]
    theirs = cell(inputs, units, **own, **options)
    return fast.accelerate(copy.deepcopy(theirs)), theirs


def state_for(cell, *leading):
    h, c = torch.randn(2, *leading, cell.hidden_size, dtype=cell.weight_hh.dtype)
    h, c = h.requires_grad_(), c.requires_grad_()
    return (h, c) if isinstance(cell, nn.LSTMCell) else h


def trained(cell, batch=(3,), with_state=True):
    x = torch.randn(2, *batch, cell.input_size, dtype=cell.weight_hh.dtype, requires_grad=True)
    states = [state_for(cell, *batch) if with_state else None]
    for own in x:
        states.append(cell(own, states[-1]))
    cell.zero_grad()
    loss_of(states[1:]).backward()
    with torch.no_grad():
        inferred = cell(x[0], states[0])
    return states[1:], inferred, [t.grad for t in (x, *flat(states[0]), *cell.parameters())]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [(1, 1), (4, 5), (16, 32), (37, 19)])
def test_outputs_and_gradients_are_pytorchs(kind, sizes, dtype, each_isa, taken):
    for bias, batch, with_state in [
        (True, (), True), (False, (1,), False), (True, (2,), False), (False, (7,), True),
        (True, (53,), True),
    ]:  # fmt: skip
        cells = pair(kind, *sizes, bias=bias, dtype=getattr(torch, dtype))
        agree(cells, lambda cell: trained(cell, batch, with_state))  # noqa: B023
    assert len(taken) == 25 and all(taken)


@pytest.mark.parametrize("kind", KINDS)
def test_threads_share_a_step_and_give_the_same_bits(kind, monkeypatch):
    cell, results = pair(kind, 37, 43)[0], []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(1)
        with engine(threads=2, split="rows", divisible=False), taking() as paths:
            results.append(flat(trained(cell, (5,))))
        assert ("ranges" in paths) == (threads == 2)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (7,)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@torch.no_grad()
def test_a_modules_step_in_inference_is_one_compiled_call(kind, batch, batch_first, taken):
    def work(module):
        results = [(None, None)]
        for _ in range(3):
            x = torch.randn(*batch, 1, 4) if batch_first else torch.randn(1, *batch, 4)
            results.append(module(x, results[-1][1]))
            module.weight_hh_l1.data[-1] += 1
        return results

    theirs = getattr(nn, kind)(4, 9, 3, bias=batch_first, batch_first=batch_first)
    agree([fast.accelerate(copy.deepcopy(theirs)), theirs], work)
    assert taken == [True] * 3


def pruned(cell):
    from torch.nn.utils import prune

    return prune.l1_unstructured(cell, "weight_hh", 0.5)


def hooked(cell):
    cell.register_forward_hook(lambda _, inputs, h: 2 * h)
    return cell


def shadowed(cell):
    vars(cell)["weight_hh"] = 2 * cell.weight_hh
    return cell


def transposed(cell):
    cell.weight_hh.data = cell.weight_hh.data.T.contiguous().T
    return cell


def edited(cell):
    cell(torch.ones(4))
    cell.weight_ih.detach().numpy()[-1] = 2
    return cell


CHANGES = {
    "pickled": lambda cell: pickle.loads(pickle.dumps(cell)),
    "weight norm": lambda cell: nn.utils.parametrizations.weight_norm(cell, "weight_ih"),
    "partly frozen": lambda cell: (cell.weight_hh.requires_grad_(False), cell)[1],
    **{change.__name__: change for change in (pruned, hooked, shadowed, transposed, edited)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_cell_stays_on_our_kernels(change, taken):
    ours, theirs = map(CHANGES[change], pair("gru"))
    agree([ours, theirs], trained)
    assert taken and all(taken) and list(ours.state_dict()) == list(theirs.state_dict())


def test_a_subclass_keeps_its_forward_through_pickles(taken):
    ours = pickle.loads(pickle.dumps(fast.accelerate(copy.deepcopy(theirs := Residual(5, 5)))))
    agree([ours, theirs], trained)
    assert taken and all(taken)


class Residual(nn.GRUCell):
    def forward(self, x, h):
        return x + super().forward(x, h)


def test_strided_arguments_and_gradients_are_read_by_value(taken):
    def work(cell):
        x, h = torch.randn(4, 3, requires_grad=True), torch.randn(1, 9, requires_grad=True)
        new = cell(x.T, (h[:, 2:7].expand(3, 5), h[:, ::2].expand(3, 5)))
        return new, torch.autograd.grad(new[1].sum(), [x, h, *cell.parameters()])

    agree(pair(), work)
    assert taken == [True, True]


def test_what_pytorch_does_not_keep_can_be_edited_in_place():
    def work(cell):
        x, h = torch.randn(3, 4), state_for(cell, 3)
        cell.weight_ih.requires_grad_(False)
        loss = loss_of([part.mul_(2) for part in cell(x, h)[:1]])
        x.zero_()
        return torch.autograd.grad(loss, h)

    agree(pair(), work)


def test_an_edit_of_what_backward_needs_is_an_error():
    cell, x = pair()[0], torch.randn(3, 4)
    loss = cell(x)[0].sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def second_order(cell):
    x, state = torch.randn(4, requires_grad=True), state_for(cell)
    leaves = [x, *cell.parameters()]
    grads = torch.autograd.grad(loss_of(cell(x, cell(x, state))), leaves, create_graph=True)
    return grads, torch.autograd.grad(sum(g.square().sum() for g in grads), leaves[:3])


def with_negated_tapes(cell):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
        return trained(cell, with_state=False)


def with_unaligned_tapes(cell):
    def moved(tensor):
        return torch.cat([torch.zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, moved):
        return trained(cell)


def checkpointed(cell):
    from torch.utils.checkpoint import checkpoint

    state = checkpoint(cell, torch.randn(3, 4), use_reentrant=False)
    return torch.autograd.grad(loss_of(state), list(cell.parameters()))


def jacobian(cell):
    return torch.autograd.functional.jacobian(cell, torch.randn(2, 4), vectorize=True)


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize(
    "work", [second_order, with_negated_tapes, with_unaligned_tapes, checkpointed, jacobian]
)
def test_every_kind_of_backward_is_pytorchs(kind, work):
    agree(pair(kind), work)


BEYOND_OUR_KERNELS = {
    "bfloat16": lambda cell, x: cell.bfloat16()(x.bfloat16()),
    "vmap": lambda cell, x: torch.vmap(cell)(x),
    "empty batch": lambda cell, x: cell(x[:0]),
    "negated view": lambda cell, x: cell(torch._neg_view(x)),
    "zero tensor": lambda cell, x: cell(torch._efficientzerotensor((2, 3, 4))[1]),
    "sparse": lambda cell, x: cell(x.to_sparse()),
    "meta": lambda cell, x: torch.tensor(cell.to("meta")(x.to("meta")).shape),
    "trace": lambda cell, x: torch.jit.trace(cell, x, check_trace=False)(2 * x),
    "script": lambda cell, x: torch.jit.script(nn.Sequential(cell))(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", BEYOND_OUR_KERNELS)
def test_what_our_kernels_cannot_do_goes_to_pytorch(way, taken):
    agree(pair("gru"), lambda cell: BEYOND_OUR_KERNELS[way](cell, torch.randn(3, 4)))
    assert not any(taken)


def test_a_large_step_goes_to_pytorch_and_sooner_in_training(monkeypatch, taken):
    monkeypatch.setattr(steps, "MOST_WORK_IN_TRAINING", 3 * 20 * 9 - 1)
    agree(pair(), trained)
    assert taken == [False, False, True]


def test_under_autocast_it_takes_bfloat16_and_gives_float32():
    (ours, theirs), x = pair(), torch.randn(3, 4).bfloat16()
    with torch.autocast("cpu"):
        found = ours(x, ours(x))
    assert_close(found, theirs(x.float(), theirs(x.float())))


@pytest.mark.parametrize(
    "inputs",
    [
        lambda x, h: (x[:, :3],),
        lambda x, h: (x[None],),
        lambda x, h: (x.double(),),
        lambda x, h: (x.long(),),
        lambda x, h: (x.numpy(),),
        lambda x, h: (x, (h, h[:2])),
        lambda x, h: (x, (h, None)),
        lambda x, h: (x, (None, None)),
        lambda x, h: (x, (h,)),
        lambda x, h: (x, ()),
        lambda x, h: (x[0], (h, h)),
    ],
)
@pytest.mark.parametrize("is_module", [False, True])
def test_wrong_arguments_get_pytorchs_errors(inputs, is_module):
    (ours, theirs), x, h = pair(), torch.ones(3, 4), torch.ones(3, 5)
    given = inputs(x, h)
    if is_module:
        ours, theirs = fast.LSTM(4, 5).requires_grad_(False), nn.LSTM(4, 5)
        given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t[None], given)
    with pytest.raises(Exception) as expected:
        theirs(*given)
    with pytest.raises(expected.type, match=re.escape(str(expected.value).splitlines()[0])):
        ours(*given)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_our_names_cannot_meet_those_of_a_subclass(kind):
    class Own(getattr(nn, kind)):
        def _step(self, x):
            return super().forward(x * self.precision)

        def forward(self, x):
            return self._step(x)

    theirs, x = Own(4, 5), torch.randn(3, 4)
    theirs.precision = nn.Parameter(torch.rand(4))
    ours = fast.accelerate(copy.deepcopy(theirs), precision="mixed")
    assert_close(flat(ours(x)), flat(theirs(x)))
    assert all(name.startswith(("_lstmfast_", "__")) for name in {*dir(ours)} - {*dir(theirs)})


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_weight_that_a_subclass_computes_on_access_is_used(kind, needs_gradient, taken):
    class Scaled(getattr(nn, kind)):
        def __getattr__(self, name):
            value = super().__getattr__(name)
            return 2 * value if name.startswith("weight_ih") and self.training else value

    theirs, x = Scaled(4, 5).eval(), torch.randn(1, 4)
    theirs(x)
    ours = fast.accelerate(copy.deepcopy(theirs))
    with torch.set_grad_enabled(needs_gradient):
        for mode in (False, True, False, True):
            assert_close(ours.train(mode)(x), theirs.train(mode)(x))
    assert taken and all(taken)
