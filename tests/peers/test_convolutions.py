"""The layers on frames against PyTorch's convolutions, pooling and autograd."""

import numpy as np
import pytest
from support import TOLERANCE, assert_close, generator

import lstmfast as lf

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peer


@pytest.mark.parametrize("kernel_size", [1, 3, (5, 3)])
@pytest.mark.parametrize("channels", [1, 12])
def test_a_frame_model_matches_pytorch(kernel_size, channels, backend, dtype):
    options = {"kernel_size": kernel_size, "backend": backend, "dtype": dtype, "seed": 0}
    model = lf.Sequential(
        lf.ConvLSTM((6, 8, 3), 8, peephole="diagonal", **options),
        lf.Conv2D((6, 8, 8), channels, **options),
        lf.SpatialPool((6, 8, channels), "max", size=2),
    )
    rng = generator("frames")
    x, dy = rng.standard_normal((2, 5, 6, 8, 3)), rng.standard_normal((2, 5, 3, 4, channels))
    y, _, backward = model.forward(x)
    dx, _, grads = backward(dy)

    arrays = {"x": x} | model.parameters()
    p = {k: torch.tensor(a.astype(np.float64), requires_grad=True) for k, a in arrays.items()}
    peep = {gate: p[f"0.peephole_{gate}_l0"][:, None, None] for gate in "ifo"}
    h = c = torch.zeros(2, 8, 6, 8, dtype=torch.float64)
    steps = []
    for frame in p["x"].permute(1, 0, 4, 2, 3):
        sums = torch.conv2d(frame, p["0.weight_ih_l0"], p["0.bias_l0"], padding="same")
        i, f, g, o = (sums + torch.conv2d(h, p["0.weight_hh_l0"], padding="same")).chunk(4, 1)
        c = (f + peep["f"] * c).sigmoid() * c + (i + peep["i"] * c).sigmoid() * g.tanh()
        h = (o + peep["o"] * c).sigmoid() * c.tanh()
        read_out = torch.conv2d(h, p["1.weight"], p["1.bias"], padding="same")
        steps.append(torch.max_pool2d(read_out, 2).permute(0, 2, 3, 1))
    wanted = torch.stack(steps, 1)
    wanted.backward(torch.tensor(dy))
    assert_close(y, wanted.detach(), TOLERANCE[dtype])
    assert_close({"x": dx} | grads, {k: tensor.grad for k, tensor in p.items()}, TOLERANCE[dtype])
