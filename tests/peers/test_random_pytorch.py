"""Random PyTorch modules and their ONNX exports import with their outputs, or are refused."""

import copy
import functools
import io

import pytest
from seeded_search import pick, search, sometimes, verdict

import lstmfast as lf

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.peer


def recurrent(rng, width, batch_first, projects=True):
    """A module, and the width of its output."""
    kind = pick(rng, nn.LSTM, nn.GRU, nn.RNN)
    options = {"bias": sometimes(rng, 0.8), "bidirectional": sometimes(rng, 0.4)}
    options |= {"num_layers": pick(rng, 1, 1, 2, 3), "dropout": 0.3 * sometimes(rng)}
    if kind is nn.LSTM and projects and sometimes(rng):
        options["proj_size"] = 2
    if kind is nn.RNN:
        options["nonlinearity"] = pick(rng, "tanh", "relu")
    module = kind(width, pick(rng, 3, 4), batch_first=batch_first, **options)
    return module, (1 + module.bidirectional) * (module.proj_size or module.hidden_size)


def stepwise(rng, width):
    if sometimes(rng, 0.5):
        return (
            module := nn.Linear(width, pick(rng, 2, 4), sometimes(rng, 0.8))
        ), module.out_features
    makers = [nn.Tanh, nn.Sigmoid, nn.ReLU, nn.Softsign, nn.Hardsigmoid, nn.Identity, nn.Dropout]
    makers += [lambda: nn.LeakyReLU(pick(rng, 0.0, 0.2, -0.5, 2.0)), nn.ReLU6]
    makers += [lambda: pick(rng, nn.Softmax, nn.LogSoftmax)(pick(rng, -1, -1, -1, 0, 1))]
    return pick(rng, *makers)(), width


def as_attribute(module, name):
    weight = getattr(module, name).detach()
    delattr(module, name)
    setattr(module, name, weight)


def as_buffer(module, name):
    weight = getattr(module, name).detach()
    delattr(module, name)
    module.register_buffer(name, weight, persistent=False)


def with_another_nonlinearity(module, _):
    module.nonlinearity = "relu"


ODDITIES = [
    *(as_attribute, as_buffer, with_another_nonlinearity) * 2,
    lambda module, name: getattr(module, name).requires_grad_(False),
    lambda module, name: nn.utils.parametrize.register_parametrization(module, name, nn.Tanh()),
    lambda module, _: module.register_forward_pre_hook(lambda _, x: (x[0].flip(0),)),
]


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


class Net(nn.Module):
    """Applies its steps in turn, and goes on from the first output of each."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.parts = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x):
        for step in self.steps:
            x = first(step(x))
        return x


def opening(rng):
    """The first modules of a model, and a function that draws its input."""
    torch.manual_seed(rng.integers(1 << 30))
    if sometimes(rng, 0.7):
        return [], lambda *shape: torch.randn(*shape, 3)
    options = pick(rng, {}, {}, {}, {"padding_idx": 0}, {"max_norm": 1.0}, {"sparse": True})
    return [nn.Embedding(9, 3, **options)], lambda *shape: torch.randint(9, shape)


def test_random_modules_match_or_are_refused():
    from lstmfast.torch import accelerate

    @torch.no_grad()
    def attempt(rng):
        (modules, draw), width, batch_first = opening(rng), 3, sometimes(rng, 0.5)
        for _ in range(rng.integers(1, 5)):
            layout = batch_first != sometimes(rng, 0.05)
            module, width = (
                recurrent(rng, width, layout) if sometimes(rng, 0.5) else stepwise(rng, width)
            )
            modules.append(module)
        x, dtype = draw(4, 5), pick(rng, torch.float32, torch.float64)
        x = x.to(dtype) if x.is_floating_point() else x
        for module in modules:
            names = [name for name, _ in module.to(dtype).eval().named_parameters()]
            if names and sometimes(rng, 0.3):
                pick(rng, *ODDITIES)(module, pick(rng, *names))
        expected = Net(copy.deepcopy(modules))(x)
        source = nn.Sequential(*modules)
        if sometimes(rng):
            accelerate(source)
            yield verdict(lambda: Net(modules), lambda net: [(net(x), expected)])
        yield verdict(functools.partial(lf.from_torch, source), lambda m: [(m(x)[0], expected)])

    search(attempt, count=100, least_share=0.5)


def over_time(rng, time):
    """A step that works along the time axis, or by mistake along the batch."""
    axis, n = time if sometimes(rng, 0.85) else 1 - time, pick(rng, 1, 2, 11, 12, 13, 30, 100)

    def cut(where):
        return lambda y: y[(slice(None),) * axis + (where(y.shape[axis]),)]

    return pick(
        rng,
        *(cut(lambda _: -1), cut(lambda _: 0), cut(lambda size: size - 1)) * 2,
        *(lambda y: y.mean(axis), lambda y: y.amax(axis), lambda y: y.flip(axis)) * 2,
        cut(lambda _: slice(None, None, n)),
        cut(lambda _: slice(n)),
        cut(lambda _: slice(-n, None)),
        cut(lambda size: slice(size - n, None)),
        cut(lambda size: slice(size)),
        lambda y: y.sum(axis),
        lambda y: y.mean(axis, keepdim=True),
        lambda y: y.roll(n, axis),
        lambda y: y.transpose(0, 1),
        lambda y: y.reshape(y.shape[1], y.shape[0], -1),
        lambda y: y.flatten(0, 1).relu().reshape(y.shape),
    )


def over_features(rng, width):
    vector = torch.rand(width) + 0.5
    return pick(
        rng,
        *(lambda y: y * vector, lambda y: y / vector, lambda y: y - vector, lambda y: vector - y),
        *(lambda y: 2 * y + 1, lambda y: y * y, lambda y: y + y.tanh(), lambda y: y.flip(-1)),
        *(lambda y: y.unsqueeze(-2).tanh().squeeze(-2), lambda y: y.double().float()),
    )


def final_state(rng, module):
    ways, part = 1 + module.bidirectional, pick(rng, 0, 0, 0, 1)
    levels = pick(rng, slice(-ways, None), slice(-ways, None), slice(ways))

    def step(x):
        state = module(x)[1]
        state = state[part] if isinstance(state, tuple) else state
        return state[levels].transpose(0, 1).flatten(1)

    return step


def random_network(rng):
    (steps, draw), width, batch_first = opening(rng), 3, sometimes(rng, 0.5)
    hidden = []
    for index in range(rng.integers(2, 6)):
        has_time = Net(steps)(draw(3, 4)).ndim == 3
        if has_time and sometimes(rng, 0.35 if index else 0.8):
            step, width = recurrent(rng, width, batch_first != sometimes(rng, 0.05), False)
            if sometimes(rng, 0.2):
                hidden.append(step)
                step = final_state(rng, step)
        elif has_time and sometimes(rng, 0.5):
            step = over_time(rng, int(batch_first))
        elif sometimes(rng, 0.3):
            step = over_features(rng, width)
        else:
            step, width = stepwise(rng, width)
        steps.append(step)
    net = Net(steps)
    net.parts.extend(hidden)
    return net.eval(), draw


def test_random_onnx_exports_match_or_are_refused():
    pytest.importorskip("onnx")

    @torch.no_grad()
    def attempt(rng):
        (net, draw), file = random_network(rng), io.BytesIO()
        shape, free = (
            (pick(rng, 1, 2, 5), pick(rng, 1, 3, 5)),
            pick(rng, [], [0], [1], [0, 1], [0, 1]),
        )
        options = {"opset_version": pick(rng, 11, 13, 17, 20), "input_names": ["x"]}
        options["dynamic_axes"] = {"x": {axis: f"axis_{axis}" for axis in free}}
        options["do_constant_folding"] = sometimes(rng, 0.7)
        try:
            torch.onnx.export(net, (draw(*shape),), file, dynamo=False, **options)
        except RuntimeError:
            yield "refused by PyTorch"
            return

        def compare(model):
            for sizes in (shape, (1, 1), (3, 2), (37, 110), (110, 37)):
                x = draw(*(sizes[axis] if axis in free else shape[axis] for axis in (0, 1)))
                # Axes of size 1 may differ.
                yield model(x)[0].squeeze(), net(x).squeeze()

        yield verdict(functools.partial(lf.from_onnx, file.getvalue()), compare)

    search(attempt, count=20, least_share=0.35)
