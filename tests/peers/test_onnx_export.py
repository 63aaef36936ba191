"""`to_onnx` against ONNX Runtime, and back through `from_onnx`."""

import numpy as np
import pytest
from onnx_models import run
from support import arrays, assert_close, assert_same, generator, map_state, random_weights

import lstmfast as lf

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.peer

SLOPES = {"gate_activation": ("hard_sigmoid", 1 / 6), "activation": ("scaled_tanh", 1.5, 0.7)}
BOTH = {"bidirectional": True}
CELLS = [
    (lf.LSTM, {}),
    (lf.LSTM, {"num_layers": 3, "dropout": 0.2, "batch_first": False, **BOTH}),
    (lf.LSTM, {"reverse": True, "bias": False, "return_sequences": False}),
    (lf.LSTM, {"peephole": "diagonal", "peephole_gates": "fo", "gate_clip": 0.7}),
    (lf.LSTM, {"forget_gate": "coupled", "peephole": "diagonal", **BOTH}),
    (lf.LSTM, {"output_activation": ("leaky_relu", 0.1), **SLOPES, **BOTH}),
    (lf.LSTM, {"proj_size": 2, "num_layers": 2, "return_sequences": False, **BOTH}),
    (lf.LSTM, {"layer_norm": True, "peephole": "full"}),
    (lf.LSTM, {"layer_norm": "recurrent", "bias": False, "reverse": True}),
    (lf.LSTM, {"forget_gate": False, "cell_clip": 0.6, "gate_clip": 0.9}),
    (lf.GRU, {"reset_after": True, "num_layers": 2, **BOTH}),
    (lf.GRU, {"reset_after": False, "reverse": True}),
    (lf.GRU, {"gate_activation": "hard_sigmoid", "activation": "softsign", "gate_clip": 0.8}),
    (lf.RNN, {"nonlinearity": "relu", **BOTH}),
    (lf.RNN, {"nonlinearity": ("linear", 0.5, 0.1), "reverse": True}),
    (lf.RNN, {"nonlinearity": "linear"}),
]
CHAINS = {
    "language model": lambda: [lf.Embedding(4, 3), lf.Dropout(), lf.LSTM(3, 4), lf.Dense(4, 9)],
    "nested": lambda: [
        lf.Sequential(lf.Dense(3, 2, bias=False), lf.GRU(2, 4, batch_first=False, **BOTH)),
        lf.Merge(4, "mean"),
        lf.Flip(),
        lf.Activation(("hard_sigmoid", 0.3)),
        lf.RNN(4, 2, batch_first=False),
        lf.Softmax(log=True),
    ],
    "last": lambda: [lf.GRU(3, 4, **BOTH), lf.LastPool(), lf.Merge(4, "product"), lf.Softmax()],
    "mean": lambda: [lf.GRU(3, 4), lf.Dense(4, 2), lf.MeanPool()],
    "max": lambda: [lf.GRU(3, 4), lf.MaxPool(), lf.Dense(4, 2)],
    "masked": lambda: [lf.Masking(tokens=True), lf.Embedding(4, 3), lf.LSTM(3, 4, 2, **BOTH)],
    "masked mean": lambda: [lf.Masking(1, tokens=True), lf.Embedding(4, 3), lf.MeanPool()],
    **{
        f"masked, flipped, {pool.__name__}": lambda pool=pool: [
            lf.Masking(1, tokens=True, fill="zeros"),
            lf.Embedding(4, 3),
            lf.Flip(),
            lf.GRU(3, 4, **BOTH),
            pool(),
        ]
        for pool in (lf.MaxPool, lf.LastPool)
    },
    "joined pools": lambda: [
        lf.GRU(3, 4, **BOTH),
        lf.JoinedPool(8, ("last", "mean", "max", "attention"), direction="both"),
    ],
    "masked attention": lambda: [lf.Masking(0.5), lf.RNN(3, 4), lf.AttentionPool(4)],
    "masked, in a Scan": lambda: [lf.Masking(0.5), lf.LSTM(3, 4, proj_size=2, **BOTH)],
    "tied": lambda: [lf.WordDropoutEmbedding(4, 3, [0, 0, 1, 1]), lf.GRU(3, 3), lf.TiedDense(3, 4)],
    "masked once": lambda: [lf.Masking(0.5, fill="zeros", first_only=True), lf.GRU(3, 4, 2)],
}


def randomised(model):
    shapes = {name: array.shape for name, array in model.parameters().items()}
    model.load_parameters(random_weights(shapes, generator(repr(model)), model.dtype))
    return model


def assert_runtime_matches(model, **inputs):
    proto = lf.to_onnx(model, **inputs)
    onnx.checker.check_model(proto, full_check=True)
    dtype = np.dtype(model.dtype or "f")
    session, rng = ort.InferenceSession(proto.SerializeToString()), generator()
    for batch, time in [(1, 1), (4, 7), (9, 2)]:
        if model.takes_tokens:
            x = rng.integers(4, size=(batch, time))
        else:
            x = rng.normal(size=(batch, time, *(model.input_shape or [3]))).astype(dtype)
            x[rng.random((batch, time)) < 0.3] = 0.5
        lengths = state = None
        if inputs.get("lengths", True):
            lengths = rng.permutation([time, 0, *rng.integers(time + 1, size=batch)][:batch])
            x[np.arange(time) >= lengths[:, None]] = 99 if model.takes_tokens else np.nan
            lengths = lengths.astype(np.int32)
        x = x if model.batch_first else x.swapaxes(0, 1)
        if inputs.get("state", True):
            state = model(x, None, lengths)[1]
            state = map_state(lambda a: rng.uniform(-1, 1, a.shape).astype(a.dtype), state)
        y, final = model(x, state, lengths)
        names, given = [i.name for i in session.get_inputs()], arrays([x, lengths, state]).values()
        outputs = session.run(None, dict(zip(names, given, strict=True)))
        expected = list(arrays([y, None if state is None else final]).values())
        assert_close(outputs, expected, 2e-5 if dtype == "f" else 1e-9, f"{batch}×{time}")


def assert_round_trip(model, path):
    lf.to_onnx(model, path)
    back = lf.from_onnx(path)
    assert repr(back) == repr(model)
    assert_same(back.parameters(), model.parameters())


@pytest.mark.parametrize(("cell", "options"), CELLS, ids=str)
def test_cells_run_at_any_size_and_come_back_unchanged(cell, options, dtype, tmp_path):
    layer = randomised(cell(3, 4, dtype=dtype, **options))
    assert_runtime_matches(layer)
    assert_runtime_matches(layer, lengths=False, state=False)
    assert_round_trip(layer, tmp_path / "model.onnx")


@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_chains_run_at_any_size_and_come_back_unchanged(make, tmp_path):
    model = randomised(lf.Sequential(*make()))
    for inputs in ({}, {"lengths": False}, {"state": False}):
        assert_runtime_matches(model, **inputs)
    assert_round_trip(model, tmp_path / "model.onnx")


@pytest.mark.parametrize("pool", [{"size": 2, "mode": "max"}, {}], ids=str)
def test_frames_run_at_any_size_and_come_back_unchanged(pool, dtype, tmp_path):
    layers = [
        lf.ConvLSTM((4, 6, 2), 3, 2, kernel_size=(3, 5), peephole="diagonal", dtype=dtype),
        lf.Conv2D((4, 6, 3), 2, dtype=dtype),
        lf.SpatialPool((4, 6, 2), **pool),
    ]
    model = randomised(lf.Sequential(*layers, *[lf.Flatten((2, 3, 2))] * bool(pool)))
    assert_runtime_matches(model)
    assert_runtime_matches(model, lengths=False, state=False)
    assert_round_trip(model, tmp_path / "model.onnx")


def test_a_model_without_weights_takes_any_width():
    model, x = lf.Sequential(lf.Softmax(), lf.LastPool("both")), generator().normal(size=(2, 3, 10))
    (y,) = run(lf.to_onnx(model), {"x": x.astype("f"), "lengths": np.int32([3, 2])})
    assert_close(y, model(x, None, [3, 2])[0], 2e-5)


@pytest.mark.parametrize("chain", ["masked", "joined pools", "nested"])
def test_cells_are_the_runtimes_own_nodes_and_the_nodes_alone_import(chain):
    model = randomised(lf.Sequential(*CHAINS[chain]()))
    proto, rng = lf.to_onnx(model, state=False), generator()
    kinds = {node.op_type for node in proto.graph.node}
    assert kinds & {"LSTM", "GRU"} and "Scan" not in kinds
    x = rng.integers(4, size=(3, 3)) if model.takes_tokens else rng.normal(size=(3, 3, 3))
    y, _ = lf.from_onnx(proto, state={})({"x": x, "lengths": [3, 0, 2]})
    assert_close(y, model(x, None, [3, 0, 2])[0], 2e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_crf_adds_its_best_path(batch_first, dtype, tmp_path):
    bans = [(None, 0), (1, 1), (2, None)] if batch_first else []
    layers = lf.GRU(3, 5, batch_first=batch_first, dtype=dtype), lf.CRF(5, banned=bans, dtype=dtype)
    model, rng = randomised(lf.Sequential(*layers)), generator()
    assert_round_trip(model, tmp_path / "model.onnx")
    banned = np.where(rng.random((5, 5)) < 0.3, -np.inf, rng.normal(size=(5, 5)))
    model.load_parameters(model.parameters() | {"1.transitions": banned})
    x, lengths = rng.normal(size=(9, 9, 3)).astype(dtype), rng.permutation(9).astype(np.int32)
    turned = (lambda a: a) if batch_first else (lambda a: a.swapaxes(0, 1))
    for given in ({"lengths": lengths}, {}):
        y, tags = run(lf.to_onnx(model, lengths=bool(given), state=False), {"x": x} | given)
        assert_close(y, scores := model(x, **given)[0], 2e-5)
        assert_same(turned(tags), model[1].decode(turned(scores), **given))


@pytest.mark.parametrize("attention", ["additive", "dot", "bilinear", None])
def test_a_seq2seq_gives_the_logits_of_its_targets(attention, tmp_path):
    encoder = lf.Sequential(lf.Masking(tokens=True), lf.Embedding(4, 3), lf.GRU(3, 2, **BOTH))
    model = randomised(lf.Seq2Seq(encoder, lf.LSTM(3, 4, 2), 5, attention=attention, dropout=0.1))
    rng = generator()
    feeds = {"x": rng.integers(4, size=(4, 6)), "targets": rng.integers(5, size=(4, 3))}
    assert_close(run(lf.to_onnx(model, lengths=False), feeds)[0], model(**feeds)[0], 2e-5)
    feeds |= {"lengths": np.int32([6, 0, 3, 1]), "target_lengths": np.int32([1, 2, 0, 3])}
    assert_close(run(lf.to_onnx(model), feeds)[0], model(**feeds)[0], 2e-5)
    assert_round_trip(model, tmp_path / "model.onnx")


def attributes_of(proto):
    (node,) = [node for node in proto.graph.node if node.op_type in ("LSTM", "GRU")]
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


@pytest.mark.parametrize("reset_after", [True, False])
def test_the_node_itself_records_the_reset_convention(reset_after):
    layer = randomised(lf.GRU(3, 4, reset_after=reset_after))
    proto = lf.to_onnx(layer)
    assert attributes_of(proto).get("linear_before_reset", 0) == reset_after
    assert_same(lf.from_onnx(proto, node=0).parameters(), layer.parameters())


@pytest.mark.parametrize(
    ("spec", "slope"), [("hard_sigmoid", 0.2), (("hard_sigmoid", 1 / 6), 1 / 6)]
)
def test_the_slope_of_hard_sigmoid_is_written(spec, slope):
    found = attributes_of(lf.to_onnx(lf.LSTM(3, 4, gate_activation=spec)))
    assert (found["activation_alpha"], found["activation_beta"]) == ([np.float32(slope)], [0.5])


def test_an_edited_graph_is_read_as_it_is_and_not_as_it_was():
    model = randomised(lf.Sequential(lf.GRU(3, 4, 2), lf.Dense(4, 2), lf.Activation("relu")))
    proto, x = lf.to_onnx(model, lengths=False), generator().normal(size=(2, 5, 3))
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Tanh"
    assert_close(lf.from_onnx(proto)(x)[0], np.tanh(lf.Sequential(*model.layers[:2])(x)[0]), 2e-5)


def test_import_can_change_the_dtype_and_the_backend():
    back = lf.from_onnx(lf.to_onnx(lf.GRU(3, 4)), dtype="float64", backend="blas")
    assert (back.dtype, back.backend) == (np.float64, "blas")


def test_an_unknown_layer_is_named():
    class Custom(lf.Dense):
        pass

    with pytest.raises(ValueError, match=r"Custom \(layer 1\)"):
        lf.to_onnx(lf.Sequential(lf.GRU(3, 4), Custom(4, 2)))
