"""`to_onnx` of branching models and of windows of time, against ONNX Runtime."""

import numpy as np
import pytest
import test_branching as branching
from cases import OTHER_WINDOWS, PLAIN_LAYERS, SAME_WINDOWS, label, model, part
from onnx_models import onnx, ort, run
from support import arrays, assert_close, assert_same, generator, map_state, random_weights

import lstmfast as lf
from lstmfast import ops

pytestmark = pytest.mark.peer


def draw(entry, batch, time, rng):
    kind = entry.type.tensor_type
    sizes = {"batch": batch, "target_time": time + 1, "features": 4}
    shape = [axis.dim_value or sizes.get(axis.dim_param, time) for axis in kind.shape.dim]
    if kind.elem_type == onnx.TensorProto.INT64:
        return rng.integers(4, size=shape)
    return rng.normal(size=shape).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))


def assert_runtime_matches(layer, is_ragged, sizes=((1, 9), (5, 14))):
    """A ragged call also has a state, and NaN in its padding."""
    proto, rng = lf.to_onnx(layer, lengths=is_ragged, state=is_ragged), generator()
    onnx.checker.check_model(proto, full_check=True)
    session = ort.InferenceSession(proto.SerializeToString())
    names, entries = [*getattr(layer, "inputs", ["x"])], proto.graph.input
    for batch, time in sizes:
        x = {entry.name: draw(entry, batch, time, rng) for entry in entries[: len(names)]}
        own = [entry.name for entry in entries if entry.name.endswith("lengths")]
        lengths = {
            name: np.int32(rng.permutation([time, 0, 1, 8, time - 1][:batch])) for name in own
        }
        for name, array in x.items():
            counts = lengths.get(f"{name}_lengths", lengths.get("lengths"))
            if counts is not None and array.ndim > 1 and array.shape[1] >= time:
                array[np.arange(array.shape[1]) >= counts[:, None]] = (
                    -99 if array.ndim == 2 else np.nan
                )
        given = x if len(x) > 1 else x[names[0]]
        by_input = {name.removesuffix("_lengths"): counts for name, counts in lengths.items()}
        by_input = by_input.get("lengths", by_input or None)
        state = layer(given, None, by_input)[1] if is_ragged else None
        state = map_state(lambda a: rng.integers(2, size=a.shape).astype(a.dtype), state)
        y, final = layer(given, state, by_input)
        feeds = [*x.values(), *lengths.values(), *arrays(state).values()]
        found = session.run(None, dict(zip([entry.name for entry in entries], feeds, strict=True)))
        expected = [*arrays([y, final if is_ragged else None]).values()]
        assert_close(found, expected, 1e-9 if layer.dtype == "d" else 2e-5, f"{batch}×{time}")
    return proto


def assert_exports(layer):
    shapes = {name: array.shape for name, array in layer.parameters().items()}
    weights = random_weights(shapes, generator(), layer.dtype)
    layer.load_parameters({k: abs(w) if "_var" in k else w for k, w in weights.items()})
    assert_runtime_matches(layer, False)
    back = lf.from_onnx(proto := assert_runtime_matches(layer, True))
    assert repr(back) == repr(layer)
    assert_same(back.parameters(), layer.parameters())
    return {node.op_type for node in proto.graph.node}


MASKED = [
    model(
        part("Masking", tokens=True),
        part("Embedding", 5, 4),
        part("Conv1D", 4, 4, 3, groups=groups, padding=padding),
        part("AveragePool1D", 2, stride=1, padding="same"),
    )
    for groups, padding in [(1, "causal"), (4, "same")]
]


@pytest.mark.parametrize("make", SAME_WINDOWS + OTHER_WINDOWS + MASKED, ids=label)
def test_windows_of_time_run_at_any_size_and_come_back_unchanged(make, dtype):
    layer = make(lf, dtype=dtype)
    kinds = assert_exports(layer)
    has_taps = any(getattr(own, "kernel_size", 1) > 1 for _, own in layer._leaves())
    assert ("Conv" in kinds) == (has_taps and dtype == "float32")


@pytest.mark.parametrize("make", PLAIN_LAYERS, ids=label)
def test_each_plain_layer_runs_at_any_size_and_comes_back_unchanged(make, dtype):
    assert_exports(make(lf, dtype=dtype))


def every_operation(**options):
    x, ids = lf.Input((None, 6), name="x"), lf.Input((None,), name="ids", dtype="int64")
    scale = lf.Parameter(np.ones((2, 1)), **options)
    h = ops.with_mask(lf.Dense(6, 6, **options)(x), ids > 0)
    grid = ops.reshape(h, (2, 3)) * scale
    positive = ops.softplus(h) + 0.1
    parts = [
        ops.reshape(grid @ ops.transpose(grid, (0, 1, 3, 2)), (4,)),
        ops.max(grid, axis=-1) + ops.mean(grid[..., ::-2], axis=-1),
        ops.where(h > 0.2, ops.erf(h), ops.sin(h) / (2 + ops.cos(h))) * ops.mask_of(h)[..., None],
        ops.log_softmax(ops.log1p(positive) + positive**h + ops.sqrt(positive) + ops.expm1(h)),
        ops.clip(ops.leaky_relu(h) + ops.elu(h) - ops.softsign(h), -1, 1),
        ops.stack([ids * 1.0, h[..., 1]], axis=-1),
        ops.mean(h, axis=1),
        ops.attention(h[:, 0], h),
    ]
    return lf.Graph([x, ids], lf.GRU(38, 3, **options)(ops.concatenate(parts)))


@pytest.mark.parametrize("make", [*branching.MODELS, every_operation])
def test_branching_models_run_at_any_size_and_come_back_unchanged(make, dtype):
    kinds = assert_exports(make(dtype=dtype))
    assert ("Scan" in kinds) == (dtype == "float64" and make is not branching.static)


def test_a_graphs_values_are_named_after_its_inputs_outputs_and_layers():
    names = [
        [own.name for own in side]
        for graph in [lf.to_onnx(branching.translator()).graph]
        for side in (graph.input, graph.output)
    ]
    assert names == [
        [
            "source",
            "target",
            "source_lengths",
            "target_lengths",
            "h0_gru",
            "h0_gru_1",
            "started0_gru_1",
        ],
        ["y", "hn_gru", "hn_gru_1", "startedn_gru_1"],
    ]
    x = lf.Input((None, 3), name="lengths")
    with pytest.raises(ValueError, match="two values named 'lengths'"):
        lf.to_onnx(lf.Graph(x, x + 1))


def test_each_crf_of_a_graph_adds_its_best_path():
    x, crf = lf.Input((None, 3)), lf.CRF(3, banned=lf.CRF.bio_bans(["O", "B", "I"]))
    proto = lf.to_onnx(lf.Graph(x, {"mean": ops.mean(x, axis=1), "ner": crf(x)}), lengths=False)
    scores = generator().normal(size=(4, 9, 3)).astype("f")
    assert proto.graph.output[2].name == "ner_tags"
    assert_same(run(proto, {"x": scores})[2], crf.decode(scores))


def test_steps_that_do_not_fit_a_reshape_are_refused_by_the_runtime_too():
    assert_runtime_matches(layer := lf.Flatten((14, 3)), True, [(5, 14), (5, 9)])
    with pytest.raises(Exception, match="check of the steps"):
        run(lf.to_onnx(layer, lengths=False), {"x": np.zeros((2, 15, 3), "f")})
