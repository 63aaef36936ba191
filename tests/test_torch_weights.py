"""`from_torch` on arrays and safetensors files, which needs no PyTorch."""

import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from safetensors.numpy import load_file, save_file
from support import TOLERANCE, assert_close, assert_same, generator

import lstmfast as lf


def state_dict(gates, suffixes=("_l0",), prefix="", dtype=np.float32):
    """Random weights of a layer with 3 inputs and 5 units, under PyTorch's names."""
    rng, rows = generator("state dict"), 5 * gates
    shapes = {"weight_ih": (rows, 3), "weight_hh": (rows, 5), "bias_ih": rows, "bias_hh": rows}
    return {
        prefix + name + suffix: rng.uniform(-1, 1, shape).astype(dtype)
        for suffix in suffixes
        for name, shape in shapes.items()
    }


def whole_model():
    return (
        state_dict(4, prefix="encoder.rnn.")
        | state_dict(3, prefix="encoder.rnn2.")
        | {
            "embed.weight": np.arange(6, dtype=np.float32).reshape(2, 3),
            "head.weight": np.ones((2, 5), np.float32),
            "head.bias": np.ones(2, np.float32),
            "norm.num_batches_tracked": np.array([7]),
        }
    )


def test_a_gru_s_two_biases_act_where_pytorch_puts_them():
    w, rng = state_dict(3, dtype=np.float64), generator("gru step")
    x, h = rng.standard_normal(3), rng.standard_normal(5)
    from_x = (w["weight_ih_l0"] @ x + w["bias_ih_l0"]).reshape(3, 5)
    from_h = (w["weight_hh_l0"] @ h + w["bias_hh_l0"]).reshape(3, 5)
    r, z = 1 / (1 + np.exp(-from_x[:2] - from_h[:2]))
    expected = z * h + (1 - z) * np.tanh(from_x[2] + r * from_h[2])
    assert_close(lf.from_torch(w, batch_first=True)(x[None], h[None])[0][0], expected)


@pytest.mark.parametrize(("gates", "kind"), [(4, lf.LSTM), (3, lf.GRU), (1, lf.RNN)])
@pytest.mark.parametrize("suffixes", [[""], ["_l0"], ["_l0", "_l0_reverse"]], ids=str)
def test_the_shapes_tell_the_cell_and_the_names_tell_the_directions(gates, kind, suffixes):
    options = {"nonlinearity": "relu"} if kind is lf.RNN else {}
    layer = lf.from_torch(state_dict(gates, suffixes), batch_first=False, backend="blas", **options)
    wanted = {
        "bidirectional": len(suffixes) == 2,
        "batch_first": False,
        "backend": "blas",
    } | options
    assert type(layer) is kind
    assert {name: layer.config()[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("stored", "asked", "result"),
    [
        ("float16", None, "float32"),
        ("float32", None, "float32"),
        ("float64", None, "float64"),
        ("float64", "float32", "float32"),
    ],
)
def test_the_dtype_follows_the_weights_unless_asked(stored, asked, result):
    assert lf.from_torch(state_dict(4, dtype=stored), batch_first=True, dtype=asked).dtype == result


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_prefix_picks_one_layer_out_of_a_model(on_disk, tmp_path):
    source = weights = whole_model()
    if on_disk:
        save_file(weights, source := tmp_path / "model.safetensors")
    alone = lf.from_torch(state_dict(4), batch_first=True).parameters()
    for prefix in ("encoder.rnn", "encoder.rnn."):
        assert_same(lf.from_torch(source, prefix=prefix, batch_first=True).parameters(), alone)
    embedding = lf.from_torch(source, prefix="embed", kind="embedding")
    assert_same(embedding([1])[0], weights["embed.weight"][1:])
    assert_same(
        lf.from_torch(source, prefix="embed", kind="linear")(np.ones(3))[0], np.array([3, 12])
    )
    assert_same(lf.from_torch(source, prefix="head")(np.ones(5))[0], np.array([6, 6]))
    for prefix in ("", "encoder", "decoder"):
        with pytest.raises(ValueError, match=r"prefix.*'encoder.rnn', 'encoder.rnn2'"):
            lf.from_torch(source, prefix=prefix, batch_first=True)


def test_bfloat16_files_load_exactly(tmp_path):
    values = np.array([[1.5, -0.15625], [2.0**100, 0]], np.float32)
    entry = {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}
    header = json.dumps({"weight": entry}).encode()
    data = values.astype("<f4").view("<u2")[:, 1::2].tobytes()
    (path := tmp_path / "half.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + data
    )
    assert_same(lf.from_torch(str(path), kind="embedding").parameters()["weight"], values)


def without(weights, name):
    return {key: weight for key, weight in weights.items() if key != name}


LSTM = state_dict(4)
REFUSALS = {
    "layout-unknown": (LSTM, {"batch_first": None}, "batch_first"),
    "layout-as-text": (LSTM, {"batch_first": "False"}, "batch_first"),
    "nonlinearity-unknown": (state_dict(1), {}, "nonlinearity"),
    "nonlinearity-of-lstm": (LSTM, {"nonlinearity": "relu"}, "nonlinearity"),
    "kind-unknown": ({"weight": np.ones((2, 3))}, {}, "kind"),
    "kind-misspelt": ({"weight": np.ones((2, 3))}, {"kind": "dense"}, "kind.*dense"),
    "missing-weight": (without(LSTM, "weight_hh_l0"), {}, "weight_hh_l0.*missing"),
    "missing-bias": (without(LSTM, "bias_hh_l0"), {}, "bias_hh_l0.*missing"),
    "missing-layer": (state_dict(4, ["_l0", "_l2"]), {}, "_l1.*missing"),
    "extra-weight": (LSTM | {"weight_ci_l0": np.ones(5)}, {}, "weight_ci_l0"),
    "extra-layer": (LSTM | {"norm.weight": np.ones(5)}, {}, "'norm'"),
    "short-bias": (LSTM | {"bias_hh_l0": np.ones(1)}, {}, r"bias_hh_l0.*\(20,\).*\(1,\)"),
    "two-gates": (state_dict(2), {}, "weight_hh_l0.*10 rows"),
    "convolution": ({"weight": np.ones((2, 3, 3)), "bias": np.ones(2)}, {}, "weight.*matrix"),
    "integers": (state_dict(4, dtype=np.int8), {}, "weight_ih_l0.*int8"),
    "checkpoint": ({"epoch": 3, "model": LSTM}, {}, "'model'"),
    "empty": ({}, {}, "nothing"),
    "list": (list(LSTM.values()), {}, "source.*list"),
}


@pytest.mark.parametrize(("source", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_nothing_is_guessed_or_ignored(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lf.from_torch(source, **{"batch_first": True} | options)


class MakesAFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_refused_unopened(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(pickle.dumps(MakesAFolderWhenUnpickled(tmp_path / "unpickled")))
    with pytest.raises(ValueError, match=r"safetensors.*weights_only"):
        lf.from_torch(path, batch_first=True)
    assert not (tmp_path / "unpickled").exists()


def test_damaged_and_absent_files_are_named(tmp_path):
    save_file(LSTM, path := tmp_path / "cut.safetensors")
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"cut\.safetensors.*damaged"):
        lf.from_torch(path, batch_first=True)
    with pytest.raises(FileNotFoundError, match="absent"):
        lf.from_torch(tmp_path / "absent.safetensors", batch_first=True)
    with pytest.raises(IsADirectoryError, match="safetensors file"):
        lf.from_torch(tmp_path, batch_first=True)


WITHOUT_TORCH_SCRIPT = """
import sys
sys.modules["torch"] = None  # makes importing it fail
import lstmfast as lf
lstm = lf.from_torch(sys.argv[1], batch_first=True)
try:
    lf.to_torch_state_dict(lstm)
except ImportError as error:
    print(type(lstm).__name__, error)
"""


def test_files_load_without_pytorch_and_the_way_back_names_the_extra(tmp_path):
    save_file(LSTM, path := tmp_path / "lstm.safetensors")
    command = [sys.executable, "-c", WITHOUT_TORCH_SCRIPT, path]
    printed = subprocess.check_output(command, cwd=Path(lf.__file__).parents[1], text=True)
    assert printed.startswith("LSTM")
    assert "extra" in printed


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (lf.LSTM, "peephole", "diagonal"),
        (lf.LSTM, "layer_norm", "recurrent"),
        (lf.LSTM, "forget_gate", "coupled"),
        (lf.LSTM, "cell_clip", 3.0),
        (lf.LSTM, "output_activation", "linear"),
        (lf.LSTM, "reverse", True),
        (lf.GRU, "reset_after", False),
        (lf.GRU, "gate_activation", "hard_sigmoid"),
        (lf.GRU, "activation", "relu"),
        (lf.RNN, "gate_clip", 3.0),
        (lf.RNN, "nonlinearity", "sigmoid"),
    ],
)
def test_the_way_back_refuses_what_pytorch_cannot_compute(kind, name, value):
    with pytest.raises(ValueError, match=f"{name}=.*'1'"):
        lf.to_torch_state_dict(lf.Sequential(lf.Dense(2, 3), kind(3, 4, **{name: value})))


def test_the_silero_voice_detector_s_cell_imports():
    if "LSTMFAST_DATA" not in os.environ:
        pytest.skip("LSTMFAST_DATA does not name the folder that holds models/")

    path = Path(os.environ["LSTMFAST_DATA"], "models/silero_vad/silero_vad_16k.safetensors")
    stored, expected = load_file(path), reference.LSTM(128, 128)
    expected.load_parameters(
        {
            "weight_ih_l0": stored["lstm_cell.weight_ih"],
            "weight_hh_l0": stored["lstm_cell.weight_hh"],
            "bias_l0": stored["lstm_cell.bias_ih"] + stored["lstm_cell.bias_hh"],
        }
    )
    x = generator("silero").random((2, 20, 128), np.float32)
    lstm = lf.from_torch(path, prefix="lstm_cell", batch_first=True)
    assert_close(lstm(x), expected(x), TOLERANCE["float32"])
