"""The layers along time, the norms and the activations against PyTorch's."""

import numpy as np
import pytest
from support import TOLERANCE, assert_close, generator

import lstmfast as lf

torch = pytest.importorskip("torch")
functional = torch.nn.functional
pytestmark = pytest.mark.peer

ACTIVATIONS = {
    "elu": functional.elu,
    "selu": functional.selu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "softplus": lambda x: functional.softplus(x, threshold=100),
}


def assert_matches(model, x, function, tolerance):
    """`function` takes (batch, features, time) and the parameters, all in float64."""
    arrays = {"x": x} | model.parameters()
    p = {k: torch.tensor(a.astype(np.float64)) for k, a in arrays.items()}
    leaves = {name: own.requires_grad_() for name, own in p.items() if "running" not in name}
    wanted = function(p["x"].transpose(1, 2), p).transpose(1, 2)
    dy = generator("dy").standard_normal(wanted.shape).astype(x.dtype)
    wanted.backward(torch.tensor(dy))
    y, _, backward = model.forward(x)
    dx, _, grads = backward(dy)
    found = grads | {name: own for name, own in model.parameters().items() if name not in leaves}
    expected = {name: own.grad if name in leaves else own for name, own in p.items()}
    assert_close([y, found | {"x": dx}], [wanted.detach(), expected], tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_pools_and_norms_match_pytorch(seed, dtype):
    rng = generator("temporal", seed)
    size, stride, dilation, before, after = map(int, rng.integers([1, 1, 1, 0, 0], [6, 4, 4, 4, 4]))
    groups, inputs, outputs = [(1, 5, 43), (37, 1, 1), (5, 2, 3), (3, 9, 4)][seed % 4]
    width, activation, is_max = groups * outputs, [*ACTIVATIONS][seed % 6], seed % 5 < 2
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    gains = {"weight": rng.uniform(0.5, 1.5, width), "bias": rng.normal(size=width)}
    running = {"running_mean": rng.normal(size=width), "running_var": rng.uniform(1, 2, width)}
    model = lf.Sequential(
        # Batch norm would leave a bias only rounding errors for a gradient.
        lf.Conv1D(
            groups * inputs, width, size, padding=(before, after), bias=False, dtype=dtype,
            seed=seed, **options,
        ),
        lf.BatchNorm(width, eps=0.1, momentum=0.3, dtype=dtype, parameters=gains | running),
        (lf.MaxPool1D if is_max else lf.AveragePool1D)(3, stride=2, padding=1),
        lf.Activation(activation),
        lf.Upsample1D(2),
        lf.LayerNorm(width, dtype=dtype, parameters=gains),
    )  # fmt: skip

    def function(x, p):
        y = functional.conv1d(functional.pad(x, (before, after)), p["0.weight"], **options)
        statistics = [p[f"1.{name}"] for name in (*running, *gains)]
        y = functional.batch_norm(y, *statistics, training=True, momentum=0.3, eps=0.1)
        if is_max:
            y = functional.max_pool1d(y, 3, 2, 1)
        else:
            y = functional.avg_pool1d(y, 3, 2, 1, count_include_pad=False)
        y = functional.interpolate(ACTIVATIONS[activation](y), scale_factor=2).transpose(1, 2)
        return functional.layer_norm(y, (width,), p["5.weight"], p["5.bias"]).transpose(1, 2)

    x = rng.standard_normal((3, 150, groups * inputs)).astype(dtype)
    assert_matches(model, x, function, TOLERANCE[dtype])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_pytorch_near_zero_and_far_from_it(name, dtype):
    for scale in (1e-4, 3, 60, 1e18):
        x = (np.linspace(-1, 1, 201).reshape(1, -1, 3) * scale).astype(dtype)
        assert_matches(lf.Activation(name), x, lambda x, _: ACTIVATIONS[name](x), TOLERANCE[dtype])
    assert np.isnan(lf.Activation(name)(np.array([np.nan], dtype))[0]).all()
