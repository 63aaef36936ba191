"""lstmfast.torch against the modules that it stands in for."""

import copy
import io
import itertools
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import lstmfast as lf

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch.nn.utils.rnn import (  # noqa: E402
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)
from torch.utils.checkpoint import checkpoint  # noqa: E402

import lstmfast.torch as fast  # noqa: E402
from lstmfast.torch import function  # noqa: E402

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]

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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def passes(monkeypatch):
    """An entry for each forward pass on our kernels: whether it kept its steps."""
    seen, forward = [], function._forward
    monkeypatch.setattr(function, "_forward", lambda *a: seen.append(a[-1]) or forward(*a))
    return seen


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


def under_autocast(module, x):
    with torch.autocast("cpu"):
        return module(x)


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
    "autocast": under_autocast,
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


class Doubled(nn.GRU):
    def forward(self, x, state=None):
        y, state = super().forward(x, state)
        return 2 * y, state


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", [nn.LSTM, Doubled])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, saved_and_loaded, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copies_stay_accelerated_and_have_their_own_weights(clone, kind, passes):
    theirs = kind(4, 5)
    ours = fast.accelerate(copy.deepcopy(theirs))
    trained(ours)
    copied = clone(ours)
    nn.init.zeros_(ours.weight_hh_l0)
    agree((copied, theirs), trained)
    assert type(copied) is type(ours) and isinstance(copied, kind) and len(passes) == 2


def test_accelerate_keeps_modules_parameters_and_hooks(passes):
    shared, seen = nn.GRU(4, 4), []
    model = nn.ModuleDict({"a": shared, "b": nn.ModuleList([shared, nn.Linear(4, 4)])})
    shared.register_forward_pre_hook(lambda *_: seen.append("before"))
    shared.register_forward_hook(lambda *_: seen.append("after"))
    shared.register_full_backward_hook(lambda *_: seen.append("backward"))
    shared.weight_hh_l0.register_hook(lambda _: seen.append("weight"))
    parameters = list(map(id, model.parameters()))
    assert fast.accelerate(fast.accelerate(model)) is model
    assert model["a"] is model["b"][0] is shared and type(shared) is fast.GRU
    assert list(map(id, model.parameters())) == parameters
    shared(torch.ones(2, 1, 4, requires_grad=True))[0].sum().backward()
    assert sorted(seen) == ["after", "backward", "before", "weight"] and passes == [True]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        fast.accelerate(model.state_dict())


COMPUTED_WEIGHTS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old weight norm": nn.utils.weight_norm,
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "tied": lambda module, name: setattr(module, name + "_reverse", getattr(module, name)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("accelerate_first", [True, False])
@pytest.mark.parametrize("way", COMPUTED_WEIGHTS)
def test_computed_and_tied_weights_train_alike(way, accelerate_first, passes):
    def work(accelerate):
        module = nn.LSTM(4, 5, bidirectional=True)
        COMPUTED_WEIGHTS[way](accelerate(module) if accelerate_first else module, "weight_hh_l0")
        optimizer, results = torch.optim.SGD(accelerate(module).parameters(), 0.1), []
        for _ in range(3):
            results.append(trained(module))
            optimizer.step()
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight_hh_l0")
        return results, trained(module)

    agree((fast.accelerate, lambda module: module), work)
    assert len(passes) == 4


def test_functional_call_uses_the_given_weights(passes):
    def work(module):
        x = torch.randn(6, 3, 4)
        given = {name: 2 * parameter for name, parameter in module.named_parameters()}
        return module(x), torch.func.functional_call(module, given, x), module(x)

    agree(pair(), work)
    assert len(passes) == 3


def test_threads_share_a_module():
    ours, theirs = pair(num_layers=2)
    batches = torch.randn(32, 50, 8, 4)
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(ours, batches)), list(map(theirs, batches)))


def test_a_call_keeps_within_pytorchs_thread_count_and_limits_no_other_caller(monkeypatch):
    seen, forward = [], function._forward

    def watched(*arguments):
        with ThreadPoolExecutor(1) as other:
            seen.extend([lf.get_num_threads(), other.submit(lf.get_num_threads).result()])
        return forward(*arguments)

    monkeypatch.setattr(function, "_forward", watched)
    before = lf.get_num_threads(), torch.get_num_threads()
    try:
        lf.set_num_threads(2)
        limit = lf.get_num_threads()
        torch.set_num_threads(1)
        trained(pair()[0])
        assert seen == [1, limit] and lf.get_num_threads() == limit
    finally:
        lf.set_num_threads(before[0])
        torch.set_num_threads(before[1])


def test_an_accelerated_model_imports_unless_it_overrides_forward():
    class Named(nn.GRU):
        pass

    class Doubling(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    x = torch.randn(5, 2, 3)
    for module in nn.LSTM(3, 4), nn.RNN(3, 4), Named(3, 4):
        expected = module(x)[0].detach()
        imported = lf.from_torch(fast.accelerate(module))
        torch.testing.assert_close(torch.from_numpy(imported(x)[0]), expected)
    with pytest.raises(ValueError, match="overrides"):
        lf.from_torch(fast.accelerate(Doubling(3, 4)))


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(32, 10)
        self.rnn = kind(8, 16, 2, batch_first=True, dropout=0.2, bidirectional=True)

    def forward(self, tokens, lengths):
        x = self.embedding(tokens)
        if lengths is None:
            y = self.rnn(x)[0]
        else:
            y = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0]
            y = pad_packed_sequence(y, True, total_length=tokens.shape[1])[0]
        return self.head(nn.functional.dropout(y, 0.1))


@pytest.mark.parametrize(("kind", "packed"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_a_training_script_follows_the_same_loss_curve(kind, packed, passes):
    def script(accelerate):
        model, losses = Tagger(kind), []
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        accelerate(model)
        for _ in range(40):
            tokens = torch.randint(10, (16, 8))
            logits = model(tokens, torch.randint(5, 9, (16,)) if packed else None)
            loss = nn.functional.cross_entropy(logits[:, 1:].transpose(1, 2), tokens[:, :-1])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
        return losses

    ours, _ = agree((fast.accelerate, lambda model: model), script)
    assert ours[-1] < ours[0] / 2 and len(passes) == 80
