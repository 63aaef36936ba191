import numpy as np
import pytest
from support import assert_close, generator

import lstmfast as lf

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("classes", "blank"), [(3, 0), (11, 4), (29, 28), (500, 0)])
def test_ctc_matches_pytorch(classes, blank, each_isa):
    rng = generator(classes)
    logits = 3 * rng.standard_normal((9, 120, classes))
    targets = (blank + rng.integers(1, classes, (9, 50))) % classes
    counts = np.r_[0, 50, rng.integers(1, 50, 7)]
    lengths = rng.integers(2 * counts + 1, 121)
    leaf = torch.tensor(logits, requires_grad=True)
    given = map(torch.tensor, (targets, lengths, counts))
    scores = leaf.log_softmax(2).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(scores, *given, blank, reduction="none").mean()
    expected.backward()
    loss, gradient = lf.losses.ctc(logits, targets, lengths, counts, blank)
    assert abs(loss - expected.item()) < 1e-10
    assert np.abs(gradient - leaf.grad.numpy()).max() < 1e-10


def tied_model(dtype):
    return lf.Sequential(
        lf.Embedding(9, 6, dtype=dtype, seed=0),
        lf.GRU(6, 6, dtype=dtype, seed=1),
        lf.TiedDense(6, 9, dtype=dtype),
    )


def test_a_tied_model_loads_into_pytorch_and_has_its_gradients():
    model, tokens = tied_model("float64"), generator("tied").integers(9, size=(4, 8))
    nn = torch.nn
    peer = nn.Sequential(nn.Embedding(9, 6), nn.GRU(6, 6, batch_first=True), nn.Linear(6, 9))
    peer[2].weight = peer[0].weight
    peer.double().load_state_dict(lf.to_torch_state_dict(model))
    peer[2](peer[1](peer[0](torch.tensor(tokens)))[0]).square().sum().backward()
    logits, _, backward = model.forward(tokens)
    assert_close(backward(2 * logits)[2]["0.weight"], peer[0].weight.grad.numpy())


def test_a_tied_model_goes_to_onnx_with_its_outputs(tmp_path):
    pytest.importorskip("onnx")
    model, tokens = tied_model("float32"), [[1, 8, 3]]
    lf.to_onnx(model, tmp_path / "tied.onnx")
    assert_close(lf.from_onnx(tmp_path / "tied.onnx")(tokens)[0], model(tokens)[0], 1e-6)
