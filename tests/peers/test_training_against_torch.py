import numpy as np
import pytest

import lstmfast as lf

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peer
functional = torch.nn.functional
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lf.losses.mse, functional.mse_loss),
        (lf.losses.mae, functional.l1_loss),
        (lf.losses.huber, functional.huber_loss),
        (lf.losses.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
        (lf.losses.cross_entropy, functional.cross_entropy),
    ],
)
def test_losses_match(ours, theirs, dtype):
    rng = np.random.default_rng(0)
    outputs = 3 * rng.standard_normal((50, 65), dtype)
    labelled = ours is lf.losses.cross_entropy
    targets = rng.integers(65, size=50) if labelled else rng.random(outputs.shape, dtype)
    tensor = torch.tensor(outputs, requires_grad=True)
    (expected := theirs(tensor, torch.tensor(targets))).backward()
    loss, gradient = ours(outputs, targets)
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE[dtype])
    assert abs(gradient - tensor.grad.numpy()).max() < TOLERANCE[dtype] * abs(gradient).max()


@pytest.mark.parametrize(
    ("kind", "options", "clipping"),
    [
        ("SGD", {}, {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.01}, {"clip_value": 0.01}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {"clip_norm": 0.05}),
        ("Adam", {}, {}),
        ("Adam", {"weight_decay": 0.01}, {"clip_norm": 0.05}),
        ("AdamW", {"weight_decay": 0.1}, {}),
    ],
)
def test_ten_steps_on_an_lstm_match(kind, options, clipping, dtype):
    torch.manual_seed(0)
    module = torch.nn.LSTM(5, 11, batch_first=True, dtype=getattr(torch, dtype))
    module.bias_hh_l0.requires_grad_(False).zero_()
    trained = {
        k.replace("bias_ih", "bias"): p for k, p in module.named_parameters() if p.requires_grad
    }
    model = lf.LSTM(5, 11, dtype=dtype, parameters=trained)
    theirs = getattr(torch.optim, kind)(trained.values(), lr=0.01, **options)
    decoupled = {"decoupled": True} if kind == "AdamW" else {}
    ours = getattr(lf, kind.rstrip("W"))(model, 0.01, **options, **clipping, **decoupled)
    for _ in range(10):
        x, y = (torch.randn(4, 7, width, dtype=getattr(torch, dtype)) for width in (5, 11))
        theirs.zero_grad()
        functional.mse_loss(module(x)[0], y).backward()
        for name, limit in clipping.items():
            clip = getattr(torch.nn.utils, name.replace("clip", "clip_grad") + "_")
            clip(trained.values(), limit)
        theirs.step()
        outputs, _, backward = model.forward(x)
        ours.step(backward(lf.losses.mse(outputs, y)[1])[2])
    for name, weights in model.parameters().items():
        error = abs(weights - trained[name].detach().numpy()).max()
        assert error < TOLERANCE[dtype] * abs(weights).max()
