"""`from_torch(module, example=...)` against the module itself."""

import copy
import functools

import numpy as np
import pytest
import torch_modules as modules
from onnx_models import run
from support import assert_close, assert_same
from torch_modules import MODULES, nn, torch

import lstmfast as lf

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("error::UserWarning")]

SCRIPTABLE = [modules.Attention, modules.CellLoop, modules.Unbound]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def flat(tree):
    return [x.detach().numpy() for x in torch.utils._pytree.tree_leaves(tree)]


def called(graph, arguments):
    y = graph(dict(zip(graph.inputs, flat(arguments), strict=True)))[0]
    return list(y.values()) if isinstance(y, dict) else [y]


def used_by(module, arguments):
    module = copy.deepcopy(module)
    names, parameters = zip(*module.named_parameters(), strict=True)
    total = sum(y.sum() for y in torch.utils._pytree.tree_leaves(module(*arguments)))
    grads = torch.autograd.grad(total, parameters, allow_unused=True)
    return {name for name, grad in zip(names, grads, strict=True) if grad is not None}


def assert_matches(graph, module, draw, sizes=((1, 1), (7, 2), (2, 13))):
    module = copy.deepcopy(module).eval()
    for size in sizes:
        arguments = draw(*size)
        assert_close(called(graph, arguments), flat(module(*arguments)), 2e-5, str(size))


@functools.cache
def imported(kind):
    module = kind()
    return module, lf.from_torch(module, example=kind.draw(4, 5))


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_is_matched_at_any_size_and_keeps_its_parameters(kind, tmp_path):
    module, graph = imported(kind)
    assert_matches(graph, module, kind.draw)
    own = {name: x.numpy() for name, x in module.state_dict().items()}
    assert_same(graph.parameters(), {name: own[name] for name in graph.parameters()})
    assert graph.parameters().keys() >= used_by(module, kind.draw(2, 3))
    lf.save(graph, tmp_path / "graph")
    assert_matches(lf.load(tmp_path / "graph"), module, kind.draw, [(3, 4)])
    arguments = kind.draw(3, 6)
    found = run(lf.to_onnx(graph), dict(zip(graph.inputs, flat(arguments), strict=True)))
    assert_close(found, called(graph, arguments), 2e-5)


@pytest.mark.parametrize("kind", MODULES)
def test_gradients_are_pytorchs(kind):
    (module, graph), arguments = imported(kind), kind.draw(3, 5)
    module = copy.deepcopy(module).eval()
    y, _, backward = graph.forward(dict(zip(graph.inputs, flat(arguments), strict=True)))
    grads = backward({k: 2 * v for k, v in y.items()} if isinstance(y, dict) else 2 * y)[2]
    sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(module(*arguments))).backward()
    expected = {
        k: x.grad.numpy() for k, x in module.named_parameters(remove_duplicate=False) if k in grads
    }
    found, wanted = (np.concatenate([own[k] for k in expected], None) for own in (grads, expected))
    assert_close(found, wanted, 2e-5)


@pytest.mark.parametrize(
    ("kind", "size"),
    [(modules.LastState, (1, 1)), (modules.LanguageModel, (1, 1)), (modules.Packed, (3, 3))],
)
def test_an_example_may_have_axes_of_one_or_of_equal_sizes(kind, size):
    module = kind()
    assert_matches(lf.from_torch(module, example=kind.draw(*size)), module, kind.draw)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "is_traced"),
    [(modules.Attention, True), *[(kind, False) for kind in SCRIPTABLE]],
)
def test_torchscript_is_taken(kind, is_traced, tmp_path):
    module, example = kind().eval(), kind.draw(4, 5)
    script = (
        torch.jit.trace(module, example, strict=False) if is_traced else torch.jit.script(module)
    )
    script.save(tmp_path / "script.pt")
    graph = lf.from_torch(torch.jit.load(tmp_path / "script.pt"), example=example)
    assert_matches(graph, module, kind.draw)
    assert graph.parameters().keys() == used_by(module, example)


@pytest.mark.parametrize("kind", modules.LOOPS)
def test_a_python_loop_runs_in_the_time_loop(kind):
    graph = imported(kind)[1]
    short, long = (str(graph.plan((4, time, 3))).splitlines() for time in (10, 500))
    assert len(long) <= len(short) + 2 and any("recur" in job for job in long)


def test_the_module_and_the_random_generator_are_left_as_they_were():
    module, example = modules.ConvolutionsFirst(), modules.ConvolutionsFirst.draw(2, 5)
    module.lstm.eval().requires_grad_(False)
    before, seed = copy.deepcopy(module), torch.get_rng_state()
    with torch.inference_mode():
        lf.from_torch(module, example=example)
    assert_same(flat(module.state_dict()), flat(before.state_dict()))
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert not module.lstm.weight_ih_l0.requires_grad and seed.equal(torch.get_rng_state())


def test_inputs_and_outputs_are_named_and_a_state_streams():
    module, (tokens, hidden) = modules.LanguageModel(), modules.LanguageModel.draw(1, 6)
    pairs = {"output_1": "hidden_0", "output_2": "hidden_1"}
    example = {"hidden": hidden, "tokens": tokens, "log": False}
    graph = lf.from_torch(module, example=example, state=pairs)
    assert (list(graph.inputs), list(graph.outputs)) == (["tokens"], ["output_0"])
    stream = graph.stream()
    found = np.concatenate([stream.step(token[None].numpy()) for token in tokens])
    assert_close(found, flat(module(tokens, log=False))[0], 2e-5)


def test_a_causal_module_streams_along_its_time_axis():
    module, (x,) = Custom(lambda _, y: y.relu()), modules.frames(1, 9)
    stream = lf.from_torch(module, example=(x,), time={"x": 1}).stream()
    pieces = [stream.run(piece.numpy()) for piece in x.split(4, 1)]
    assert_close(np.concatenate(pieces, 1), flat(module(x))[0], 2e-5)


def test_fit_moves_neither_buffers_nor_frozen_parameters():
    module, (x,) = modules.SelfAttention(), modules.frames(8, 5)
    module.gru.requires_grad_(False)
    graph = lf.from_torch(module, example=x)
    before = graph.parameters()
    assert "positions" not in before
    lf.fit(graph, x.numpy(), np.ones((8, 8), "f"), loss="mse", epochs=2)
    moved = {name for name, w in graph.parameters().items() if (w != before[name]).any()}
    assert moved == {name for name in before if name.startswith("attention.")}


def test_float64_keeps_its_digits():
    module, x = modules.Attention().double(), torch.randn(2, 5, 3, dtype=torch.float64)
    assert_close(called(lf.from_torch(module, example=(x,)), x), flat(module(x)), 1e-11)


@pytest.mark.parametrize(
    ("kind", "warning"),
    [(modules.Tagger, "cuts its output"), (modules.PaddedMean, "a plan for each")],
)
def test_padding_past_the_longest_sequence_is_matched_or_only_adds_steps(kind, warning):
    module = kind()
    with pytest.warns(UserWarning, match=f"{warning}.*total_length"):
        graph = lf.from_torch(module, example=kind.draw(4, 5))
    assert_matches(graph, module, kind.draw)
    text, lengths = kind.draw(3, 4)
    (y,), (expected,) = (
        called(graph, (nn.functional.pad(text, (0, 2)), lengths)),
        flat(module(text, lengths)),
    )
    assert_close(y[:, :4], expected, 2e-5)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gru, self.function = nn.GRU(3, 4, batch_first=True), function

    def forward(self, x):
        return self.function(self, self.gru(x)[0])


class Branching(modules.LastState):
    def forward(self, x):
        y = self.lstm(x)[0]
        if x.max() > 50:
            y = -y
        if x.size(1) > 1000:
            y = y[:, :1000]
        return y


def test_branches_that_no_check_reaches_are_kept():
    graph = lf.from_torch(module := Branching(), example=modules.frames(2, 5))
    assert_matches(graph, module, lambda *size: (100 * modules.frames(*size)[0],), [(1, 1002)])


@pytest.fixture
def _without_torch_export(monkeypatch):
    """It takes seconds to fail."""
    monkeypatch.delitem(
        pytest.importorskip("lstmfast.torch.graphs.importer").EXPORTERS, "torch.export"
    )


@pytest.mark.usefixtures("_without_torch_export")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, y: y.lgamma().digamma().nonzero(), "(?=.*lgamma)(?=.*digamma)(?=.*NonZero)"),
        (lambda _, y: y if y.max() < 9 else -y, r"reads the data at .*test_torch_graphs.py:\d+"),
        (lambda _, y: y / float(y.size(0)), r"x of shape.* is off by[\s\S]*free="),
        (lambda _, y: y[:, -64:] if y.size(1) > 64 else y, r"x of shape \(2, 129, 3\)"),
        (lambda _, y: y[:, : min(y.size(1), 50)], r"x of shape \(2, 101, 3\)"),
        (lambda _, y: y + torch.randn_like(y), "draws random numbers"),
        (lambda _, y: nn.utils.rnn.pack_sequence(list(y)), "PackedSequence"),
    ],
)
def test_what_cannot_be_matched_is_refused_with_its_cause(function, cause):
    with pytest.raises(ValueError, match=f"cannot reproduce Custom[\\s\\S]*{cause}"):
        lf.from_torch(Custom(function), example=modules.frames(2, 5))


def test_a_branch_on_a_size_that_only_a_trace_can_take_is_reported():
    module = Custom(lambda _, y: y[:, :9999] if y.size(1) > 9999 else y)
    with pytest.warns(UserWarning, match=r"branches on a size at .*test_torch_graphs.py:\d+"):
        graph = lf.from_torch(module, example=modules.frames(2, 5))
    assert_matches(graph, module, modules.frames)


def test_an_axis_that_is_not_named_as_free_is_fixed():
    module = Custom(lambda _, y: y / float(y.size(0)))
    graph = lf.from_torch(module, example=modules.frames(2, 5), free={"x": [1]})
    assert_matches(graph, module, modules.frames, [(2, 9)])
    with pytest.raises(ValueError, match=r"must be float32 \(2, x_1, 3\)"):
        graph(np.zeros((3, 5, 3)))
    with pytest.raises(ValueError, match="free must map inputs"):
        lf.from_torch(module, example=modules.frames(2, 5), free={"y": [0]})


def test_torch_export_takes_what_torchscript_cannot():
    pytest.importorskip("onnxscript")
    module = Custom(lambda _, y: torch.fft.rfft(y).abs())
    assert_matches(lf.from_torch(module, example=modules.frames(2, 5)), module, modules.frames)
