"""Whatever PyTorch has gives its outputs and gradients here, and in the reference."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import reference
from cases import recurrent
from reference import map_state
from support import TOLERANCE, assert_close, assert_same, generator, outputs_of, problem

import lstmfast as lf

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def numpy(tensor):
    return tensor.detach().numpy()


def our_gradients(module):
    """The module's gradients under our names. Both of its biases get the gradient of their sum."""
    grads = {}
    for name, parameter in module.named_parameters():
        if "bias_hh" not in name:
            grads[name.replace("bias_ih", "bias")] = numpy(parameter.grad)
        elif isinstance(owner := module.get_submodule(name.rpartition(".")[0]), nn.GRU):
            grads[name.replace("bias_hh", "bias_hn")] = numpy(parameter.grad)[-owner.hidden_size :]
    return grads


def train_in_pytorch(module, case):
    """What `Problem.train` returns, from a recurrent module, packed if the case is ragged."""
    x = torch.tensor(case.x, requires_grad=True)
    initial = map_state(lambda array: torch.tensor(array, requires_grad=True), case.state)
    if case.lengths is None:
        y, final = module(x, initial)
    else:
        layout = module.batch_first
        packed = nn.utils.rnn.pack_padded_sequence(x, case.lengths, layout, enforce_sorted=False)
        y, final = module(packed, initial)
        y, _ = nn.utils.rnn.pad_packed_sequence(y, layout)
    terms = []
    map_state(
        lambda t, d: terms.append((t * torch.tensor(d)).sum()), [y, final], [case.dy, case.dstate]
    )
    sum(terms).backward()
    return {
        "y": numpy(y),
        "state": map_state(numpy, final),
        "dx": numpy(x.grad),
        "dstate": map_state(lambda tensor: numpy(tensor.grad), initial),
        "grads": our_gradients(module),
    }


CELLS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 5}),
    ("GRU", {}),
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
]
STRUCTURES = [{}, {"bias": False}, {"num_layers": 3}, {"num_layers": 2, "bidirectional": True}]
MODULES = [(kind, own | shared) for (kind, own), shared in itertools.product(CELLS, STRUCTURES)]
every_module = pytest.mark.parametrize(("kind", "options"), MODULES, ids=str)


def module_and_case(kind, options, dtype, packed=False, batch_first=True, shape=(5, 7, 3, 13)):
    batch, time, *sizes = shape
    module = getattr(nn, kind)(
        *sizes, **options, batch_first=batch_first, dtype=getattr(torch, dtype)
    )
    case = problem(recurrent(kind, *sizes, **options), batch, time, dtype=dtype)
    if packed:
        rng = generator("packed")
        case.lengths = rng.permutation([time, *rng.integers(1, time + 1, batch - 1)])
    if not batch_first:
        case = case.but(x=case.x.swapaxes(0, 1), dy=case.dy.swapaxes(0, 1))
    return module, case


@every_module
@pytest.mark.parametrize("packed", [False, True])
def test_the_reference_matches_pytorch(kind, options, packed):
    module, case = module_and_case(kind, options, "float64", packed)
    case.weights = lf.from_torch(module).parameters()
    assert_close(case.expected(), train_in_pytorch(module, case), 1e-13)


@every_module
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("batch_first", [True, False])
def test_outputs_and_gradients_match_pytorch(kind, options, packed, batch_first, dtype):
    module, case = module_and_case(kind, options, dtype, packed, batch_first)
    expected = train_in_pytorch(module, case)
    for backend in ("packed", "blas"):
        layer = lf.from_torch(module, backend=backend)
        assert layer.dtype == dtype
        assert_close(case.train(layer), expected, TOLERANCE[dtype], backend)
        assert_close(case.infer(layer), outputs_of(expected), TOLERANCE[dtype], backend)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("shape", "packed"),
    [((32, 64, 64, 128), False), ((137, 9, 33, 257), True), ((1, 700, 40, 96), False)],
    ids=str,
)
def test_models_of_working_size_match_pytorch(kind, shape, packed, dtype):
    module, case = module_and_case(kind, {"num_layers": 2}, dtype, packed, shape=shape)
    expected = train_in_pytorch(module, case)
    for backend in ("packed", "blas"):
        layer = lf.from_torch(module, backend=backend)
        assert_close(case.train(layer), expected, TOLERANCE[dtype], backend)
        assert_close(case.infer(layer), outputs_of(expected), TOLERANCE[dtype], backend)


def test_the_reference_s_layer_norm_is_pytorch_s():
    values, gain, seed = generator("norm").standard_normal((3, 9))
    ours, theirs = reference.Value(values), torch.tensor(values, requires_grad=True)
    result = reference.normalise(ours, gain)
    expected = nn.functional.layer_norm(theirs, (9,), torch.tensor(gain))
    expected.backward(torch.tensor(seed))
    gradient = reference.backpropagate([(result, seed)])(ours)
    assert_close([result.data, gradient], [numpy(expected), numpy(theirs.grad)], 1e-13)


@every_module
def test_weights_go_there_and_back_through_a_state_dict(kind, options):
    module, case = module_and_case(kind, options, "float64", batch_first=False)
    layer = lf.from_torch(module)
    told = {"nonlinearity": module.nonlinearity} if kind == "RNN" else {}
    from_weights = lf.from_torch(module.state_dict(), batch_first=False, **told)
    assert from_weights.config() == layer.config()
    assert_same(from_weights.parameters(), layer.parameters())

    fresh, _ = module_and_case(kind, options, "float64", batch_first=False)
    fresh.load_state_dict(lf.to_torch_state_dict(layer))
    assert_close(train_in_pytorch(fresh, case), train_in_pytorch(module, case))
    assert_same(lf.from_torch(fresh).parameters(), layer.parameters())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTMCell", {}), ("GRUCell", {}), ("RNNCell", {}), ("RNNCell", {"nonlinearity": "relu"})],
    ids=str,
)
def test_a_cell_becomes_a_layer_that_runs_it_over_time(kind, options, bias):
    def run(cell):
        state, outputs = None, []
        for step in x.unbind(1):
            state = cell(step, state)
            outputs.append(state[0] if kind == "LSTMCell" else state)
        return numpy(torch.stack(outputs, 1))

    cell, fresh = (getattr(nn, kind)(3, 5, bias=bias, **options).double() for _ in range(2))
    x = torch.randn(2, 6, 3, dtype=torch.float64)
    layer = lf.from_torch(cell)
    assert_close(layer(x)[0], run(cell))
    time_major = lf.from_torch(cell, batch_first=False)
    assert_close(time_major(x.transpose(0, 1))[0].swapaxes(0, 1), run(cell))
    fresh.load_state_dict(lf.to_torch_state_dict(layer, cell=True))
    assert_close(run(fresh), run(cell))


def run_chain(chain, x):
    for module in chain:
        x = run_chain(module, x) if isinstance(module, nn.Sequential) else module(x)
        x = x[0] if isinstance(x, tuple) else x
    return x


ACTIVATIONS = [
    nn.Identity(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.ReLU(),
    nn.LeakyReLU(0.3),
    nn.Softsign(),
    nn.Hardsigmoid(),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_sequential_matches_pytorch_and_goes_back(activation, dtype):
    def build():
        return nn.Sequential(
            nn.Embedding(11, 4),
            nn.Dropout(0.0),
            nn.LSTM(4, 6, bidirectional=True),
            nn.Sequential(nn.Linear(12, 7), activation),
            nn.GRU(7, 5),
            activation,
            nn.Linear(5, 3, bias=False),
        ).to(getattr(torch, dtype))

    chain, tokens = build(), torch.randint(11, (6, 2))
    expected = run_chain(chain, tokens)
    expected.backward(expected.detach())
    model = lf.from_torch(chain)
    y, _, backward = model.forward(tokens)
    # PyTorch's gradient of its hard sigmoid holds 1/6 in single precision.
    tolerance = max(TOLERANCE[dtype], 1e-7 * isinstance(activation, nn.Hardsigmoid))
    assert_close(y, numpy(expected), TOLERANCE[dtype])
    assert_close(backward(y)[2], our_gradients(chain), tolerance)
    fresh = build()
    fresh.load_state_dict(lf.to_torch_state_dict(model))
    assert_close(numpy(run_chain(fresh, tokens)), numpy(expected), TOLERANCE[dtype])


def test_dropout_rates_carry_over():
    assert lf.from_torch(nn.LSTM(3, 4, 2, dropout=0.25)).config()["dropout"] == 0.25
    assert lf.from_torch(nn.Dropout(0.25)).config()["p"] == 0.25


def test_weights_are_copied_in_both_directions():
    module = nn.GRU(3, 4)
    layer = lf.from_torch(module)
    before = copy.deepcopy(dict(layer.parameters()))
    for tensor in [*module.state_dict().values(), *lf.to_torch_state_dict(layer).values()]:
        tensor.zero_()
    assert_same(layer.parameters(), before)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_half_precision_weights_widen_exactly(narrow, tmp_path):
    from safetensors.torch import save_file

    module = nn.LSTM(3, 4).to(narrow)
    save_file(module.state_dict(), path := tmp_path / "lstm.safetensors")
    layers = [lf.from_torch(module), lf.from_torch(path, batch_first=False)]
    for layer in layers:
        assert_same(layer.parameters(), lf.from_torch(module.float()).parameters())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"rnn": nn.GRU(3, 4)})


def test_a_prefix_picks_a_layer_out_of_a_custom_model_and_puts_it_back():
    tagger, fresh = Tagger(), Tagger()
    layer = lf.from_torch(tagger, prefix="encoder.rnn")
    assert_same(layer.parameters(), lf.from_torch(tagger.encoder.rnn).parameters())
    fresh.load_state_dict(lf.to_torch_state_dict(layer, prefix="encoder.rnn"))
    assert_same(lf.from_torch(fresh.encoder.rnn).parameters(), layer.parameters())


class Doubling(nn.LSTM):
    def forward(self, x, state=None):
        return super().forward(2 * x, state)


def changed(module, change):
    change(module)
    return module


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module)


def prune(module):
    from torch.nn.utils.prune import l1_unstructured

    l1_unstructured(module, "weight_hh_l0", 0.5)


REFUSALS = {
    "custom-model": (Tagger, {}, "Tagger.*prefix.*'encoder.rnn'"),
    "wrong-prefix": (Tagger, {"prefix": "rnn"}, "prefix.*'encoder.rnn'"),
    "unknown-layer": (lambda: nn.Sequential(nn.Linear(2, 2), nn.GELU()), {}, "GELU at '1'"),
    "subclass": (lambda: Doubling(3, 4), {}, "Doubling.*forward"),
    "patched": (lambda: changed(nn.GRU(3, 4), lambda m: setattr(m, "forward", abs)), {}, "forward"),
    "hook": (lambda: changed(nn.GRU(3, 4), lambda m: m.register_forward_hook(max)), {}, "hooks"),
    "pruned": (lambda: changed(nn.GRU(3, 4), prune), {}, "pre hooks"),
    "weight-norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        {},
        "parametrizations on 'weight'",
    ),
    "max-norm": (lambda: nn.Embedding(3, 4, max_norm=1.0), {}, "max_norm"),
    "meta": (lambda: nn.GRU(3, 4, device="meta"), {}, "meta"),
    "complex": (lambda: nn.Linear(3, 4, dtype=torch.complex64), {}, "complex"),
    "script": (lambda: scripted(nn.Sequential(nn.GRU(3, 4))), {"prefix": "0"}, r"state_dict\(\)"),
    "fewer-levels": (
        lambda: changed(nn.GRU(3, 4, 2), lambda m: setattr(m, "num_layers", 1)),
        {},
        "num_layers=1",
    ),
    "other-layout": (lambda: nn.GRU(3, 4), {"batch_first": True}, "batch_first"),
    "other-nonlinearity": (lambda: nn.RNN(3, 4), {"nonlinearity": "relu"}, "nonlinearity"),
    "two-layouts": (
        lambda: nn.Sequential(nn.GRU(3, 4), nn.GRU(4, 4, batch_first=True)),
        {},
        "batch_first",
    ),
}


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_be_reproduced_is_refused_by_name(build, options, message):
    module = build()
    with pytest.raises((ValueError, TypeError), match=message):
        lf.from_torch(module, **options)


def test_a_subclass_that_keeps_forward_imports():
    class Initialised(nn.GRU):
        def reset_parameters(self):
            for parameter in self.parameters():
                nn.init.ones_(parameter)

    assert (lf.from_torch(Initialised(3, 4)).parameters()["weight_hh_l0"] == 1).all()


@pytest.mark.parametrize("as_property", [False, True])
@pytest.mark.parametrize("kind", ["Linear", "Embedding", "GRU", "GRUCell"])
def test_weights_that_are_not_registered_are_imported(kind, as_property):
    module = type(kind, (getattr(nn, kind),), {})(3, 4)
    expected = lf.from_torch(module).parameters()
    for name, parameter in list(module.named_parameters()):
        delattr(module, name)
        if as_property:
            setattr(type(module), name, property(lambda _, own=parameter: own.clone()))
        else:
            setattr(module, name, parameter.detach())
        assert_same(lf.from_torch(module).parameters(), expected, name)


def test_settings_that_pytorch_ignores_are_ignored():
    module, x = nn.RNN(3, 4), torch.randn(5, 2, 3)
    module.nonlinearity, module.dropout = "relu", 0.5
    assert_close(lf.from_torch(module).forward(x, rng=0)[0], numpy(module(x)[0]), 2e-5)


def test_a_padding_row_imports_with_a_warning_about_training():
    module = nn.Embedding(4, 3, padding_idx=0)
    with pytest.warns(UserWarning, match="padding_idx=0"):
        embedding = lf.from_torch(module)
    assert_same(embedding([0, 1, 2, 3])[0], numpy(module.weight))


def test_tied_weights_import_with_a_warning_about_training():
    chain = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    chain[1].weight = chain[0].weight
    with pytest.warns(UserWarning, match=r"'1\.weight' is tied to '0\.weight'"):
        model = lf.from_torch(chain)
    assert_close(model([0, 3])[0], numpy(chain(torch.tensor([0, 3]))), TOLERANCE["float32"])


def test_tensors_are_input_like_any_array():
    case = problem(recurrent("LSTM", 3, 4), dtype="float32", ragged=True, resets=True)
    names = ("x", "state", "dy", "dstate", "lengths", "resets")
    tensors = case.but(**{name: map_state(torch.tensor, getattr(case, name)) for name in names})
    layer = case.layer()
    assert_same(tensors.train(layer), case.train(layer))
    listed = [x[:length] for x, length in zip(tensors.x, case.lengths, strict=True)]
    assert_same(layer(listed), layer(case.x, lengths=case.lengths))
    assert isinstance(layer(tensors.x)[0], np.ndarray)


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax"])
def test_a_softmax_over_features_imports_and_one_over_another_axis_is_refused(kind):
    source = torch.nn.Sequential(torch.nn.Linear(3, 21), getattr(torch.nn, kind)(dim=-1))
    x = torch.linspace(-9, 9, 30).reshape(2, 5, 3)
    np.testing.assert_allclose(lf.from_torch(source)(x)[0], source(x).detach(), atol=1e-5)
    with pytest.raises(ValueError, match="dim must be -1, got 1"):
        lf.from_torch(getattr(torch.nn, kind)(dim=1))


def test_an_accelerated_module_imports():
    from lstmfast.torch import GRU, accelerate

    x = torch.linspace(-1, 1, 30).reshape(5, 2, 3)
    for source in accelerate(torch.nn.LSTM(3, 4)), GRU(3, 4):
        np.testing.assert_allclose(lf.from_torch(source)(x)[0], source(x)[0].detach(), atol=1e-6)


def test_tensors_are_read_in_bfloat16_and_in_lists_that_require_gradients():
    gru, x = lf.GRU(3, 4), torch.randn(2, 5, 3).bfloat16()
    expected = gru(x.float().numpy())
    assert_same(gru(x), expected)
    assert_same(gru(list(x.float().requires_grad_())), expected)
