"""Accelerated modules inside whole models: copies, hooks, threads and training."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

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
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch.nn.utils.rnn import (  # noqa: E402
    pack_padded_sequence,
    pad_packed_sequence,
)

import lstmfast.torch as fast  # noqa: E402
from lstmfast.torch import function  # noqa: E402

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]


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
