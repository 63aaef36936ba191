"""A user's cell against the same equations in PyTorch, and exported to ONNX Runtime."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from onnx_models import onnx, run
from own_cells import OTHERS, random_cell
from support import BACKENDS, DTYPES, TOLERANCE, assert_close, assert_same
from test_custom_cells import problem_for

import lstmfast as lf

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
functional = torch.nn.functional
EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 16))

TORCH = SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in ["abs", "exp", "log", "sqrt", "sin", "erf", "tanh", "sigmoid", "where"]
    },
    **{
        name: getattr(functional, name)
        for name in ["relu", "elu", "gelu", "silu", "softplus", "softmax"]
    },
    log_sigmoid=functional.logsigmoid,
    concatenate=torch.cat,
    expand_dims=torch.unsqueeze,
    transpose=torch.permute,
    split=lambda x, parts: x.chunk(parts, -1),
    reshape=lambda x, shape: x.reshape(1, *shape),
    maximum=lambda a, b: torch.maximum(a, torch.as_tensor(b, dtype=a.dtype)),
    max=lambda x, axis, keepdims: x.max(axis, keepdims)[0],
    mean=lambda x, axis, keepdims: x.mean(axis, keepdims),
    sum=lambda x, axis, keepdims: x.sum(axis, keepdims),
)


def in_pytorch(equations, case):
    """Two levels in both directions, one sequence and one step at a time, in float64."""

    def leaves(arrays):
        return [torch.tensor(np.asarray(a, np.float64), requires_grad=True) for a in arrays]

    def listed(state):
        return [*state] if isinstance(state, tuple | list) else [state]

    def public(arrays):
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def weight(suffix, name, *shape):
        """The layer lacks those that no state depends on."""
        return weights.get(name + suffix, torch.zeros(shape, dtype=x.dtype))

    (x,), initial = leaves([case.x]), leaves(listed(case.state))
    weights = dict(zip(case.weights, leaves(case.weights.values()), strict=True))
    y, final = torch.zeros(case.dy.shape, dtype=x.dtype), [torch.zeros_like(h) for h in initial]
    for row, length in enumerate(case.lengths):
        steps = [x[row, t][None] for t in range(length)]
        for level in range(2):
            halves = []
            for way, suffix in enumerate((f"_l{level}", f"_l{level}_reverse")):
                state, outputs = [h[2 * level + way, row][None] for h in initial], []
                for step in steps[::-1] if way else steps:
                    state = listed(equations(TORCH, partial(weight, suffix), step, *state))
                    outputs.append(state[0])
                halves.append(outputs[::-1] if way else outputs)
                for array, h in zip(final, state, strict=True):
                    array[2 * level + way, row] = h[0]
            steps = [torch.cat(pair, -1) for pair in zip(*halves, strict=True)]
        for t, step in enumerate(steps):
            y[row, t] = step[0]
    seeds = leaves([case.dy, *listed(case.dstate)])
    wanted = [x, *initial, *weights.values()]
    dx, *rest = [
        g.numpy() for g in torch.autograd.grad([y, *final], wanted, seeds, materialize_grads=True)
    ]
    return {
        "y": y.detach().numpy(),
        "state": public([h.detach().numpy() for h in final]),
        "dx": dx,
        "dstate": public(rest[: len(initial)]),
        "grads": dict(zip(weights, rest[len(initial) :], strict=True)),
    }


def joined(result):
    """A gradient that is zero in theory has no size of its own to measure an error by."""
    return result | {"grads": np.concatenate([*result["grads"].values()], axis=None)}


@pytest.mark.parametrize("name", [*OTHERS, *range(EXAMPLES)])
def test_outputs_and_all_gradients_match_pytorch(name):
    equations, sizes = OTHERS.get(name) or random_cell(name)
    case = problem_for(equations, sizes)
    expected = in_pytorch(equations, case)
    for dtype, backend in zip(DTYPES, BACKENDS[:: (-1) ** len(sizes)], strict=True):
        layer = case.but(dtype=dtype).layer(backend=backend)
        assert_close(joined(case.train(layer)), joined(expected), TOLERANCE[dtype], dtype)
        assert_close(layer(case.x, case.state, case.lengths)[0], expected["y"], TOLERANCE[dtype])


@pytest.mark.parametrize("name", [*OTHERS, *range(EXAMPLES // 4)])
def test_it_exports_as_a_scan_that_onnx_runtime_and_from_onnx_read(name, tmp_path):
    equations, sizes = OTHERS.get(name) or random_cell(name)
    case = problem_for(equations, sizes, zoneout=0.1).but(dtype="float32")
    lf.to_onnx(layer := case.layer(), tmp_path / "cell.onnx", lengths=True)
    model, state = onnx.load(tmp_path / "cell.onnx"), case.state
    floats = [array.astype(np.float32) for array in (state if len(sizes) > 1 else [state])]
    arrays = [case.x.astype(np.float32), case.lengths.astype(np.int32), *floats]
    feeds = {entry.name: x for entry, x in zip(model.graph.input, arrays, strict=True)}
    y, final = layer(case.x, state, case.lengths)
    expected = [y, *(final if len(sizes) > 1 else [final])]
    assert_close(run(model, feeds), expected, TOLERANCE["float32"])
    assert_same(lf.from_onnx(model)(case.x, state, case.lengths), (y, final))

    del model.metadata_props[:]
    graph = lf.from_onnx(model)
    assert str(graph.plan(feeds)).count("recur custom") == 4
    assert_close([*graph(feeds)[0].values()], expected, TOLERANCE["float32"])
