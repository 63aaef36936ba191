"""Operations on symbols mean what they do in NumPy, and mistakes are named where they are made."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from support import generator, refusing

import lstmfast as lf
from lstmfast import ops
from lstmfast.storage import read_file, write_file

SAVED = Path(__file__).parent / "saved/graph_0.2.0/branching.safetensors"
MATRIX = generator("matrix").normal(size=(4, 2))
# Each is written once, for a sequence x of (batch, time, 3, 4) and a static s of (batch, 3, 4).
AS_IN_NUMPY = """
    x[..., 1:3]; x[:, :, -1]; x[:, :, ::-2, None, 0]; x[:, -1, 1]; x[:, 0]; x[:, ::-1, :2]
    x[..., [3, 0, 0]]; x[:, :, None, [1, -1]]; s[:, None]; s[:, 1, 2]; x[:, np.int64(-1)]
    x[:, 1:] - x[:, :-1]; x[:, 2:-3:2]; x[:, 3]; x[:, -4]; x[:, 1:6:2]; x[:, :20]; x[:, -3:]
    x[:, -7:-2:3]; x[:, -20:]; x[:, 6:1:-2]; x[:, -2::-3]; x[:, :-4:-1]; x[:, :4] * x[:, 5:]
    x - s[:, None]; 2 / (3 + abs(x)); -x * MATRIX[:, 0]; MATRIX[:, 0] - s; x ** 3; 2 ** x
    abs(x) ** s[:, None]; (x > 0) * x; (x <= s[:, None]) * 1.0; (x != x[:, ::-1]) * 1.0
    x * np.ones((1, 1, 3, 1)); x @ MATRIX; MATRIX[:3].T @ x; x[:, :, 0, :3] @ s; s @ MATRIX[:, 0]
    xp.concatenate([x, x[..., :1]], -1); xp.concatenate([s, s[:, :1]], 1); xp.stack([x, -x], 3)
    xp.split(x, 2, -1)[1]; xp.split(x, [1], 2)[1]; xp.transpose(x, (0, 1, 3, 2))
    xp.expand_dims(s, 1); xp.squeeze(x[:, :, :1], 2); xp.where(x > 0, x, 2.0); xp.clip(x, -1, 0.5)
    xp.sum(x, 1); xp.mean(x, (1, 3), keepdims=True); xp.max(x, -1); xp.min(x, (1, 2)); xp.sum(s, 1)
    x - xp.mean(x, 1, keepdims=True); xp.maximum(x, s[:, None]); xp.minimum(0.3, x); xp.square(s)
    xp.sqrt(xp.exp(x)); xp.log(xp.abs(x)); xp.log1p(xp.expm1(x)); xp.sin(x) * xp.cos(xp.tanh(x))
"""
OTHERS = {
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "erf": special.erf,
    "relu": lambda x: x * (x > 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "softmax": lambda x: special.softmax(x, -1),
    "log_softmax": lambda x: special.log_softmax(x, -1),
}


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


def symbols_and_arrays():
    rng = generator("arrays")
    x, s = lf.Input((9, 3, 4), dtype="float64"), lf.Input((3, 4), time=False)
    return {"x": x, "s": s}, {"x": rng.normal(size=(2, 9, 3, 4)), "s": rng.normal(size=(2, 3, 4))}


@pytest.mark.parametrize("text", cases(AS_IN_NUMPY))
def test_an_expression_means_what_it_does_in_numpy(text, tmp_path):
    symbols, arrays = symbols_and_arrays()
    y, expected = (
        eval(text, globals(), symbols | {"xp": ops}),
        eval(text, globals(), arrays | {"xp": np}),
    )
    assert y.shape == (None, *expected.shape[1:])
    lf.save(lf.Graph(symbols, y), tmp_path / "model")
    np.testing.assert_allclose(
        lf.load(tmp_path / "model")(arrays)[0], expected, 1e-11, 1e-11, strict=True
    )


def test_each_operation_in_a_file_of_0_2_0_keeps_its_meaning():
    """An output of that file is named by its expression, or by its formula."""
    model, arrays = lf.load(SAVED), symbols_and_arrays()[1]
    x, weights = arrays["x"], model.parameters()
    layers = {
        "layers": lambda x: np.tanh(x @ weights["dense.weight"].T) @ weights["matrix.weight"],
        "attention": lambda x: special.softmax(x @ x.swapaxes(1, 2), -1) @ x,
        "softmax over time": lambda x: special.softmax(x, 1),
        "mask": lambda x: 1.0 * (x[..., 0] > 0),
    }
    assert len(model.outputs) > 50
    for name, y in model(arrays)[0].items():
        formula = (OTHERS | layers).get(name)
        expected = formula(x[:, :, 0]) if formula else eval(name, globals(), arrays | {"xp": np})
        np.testing.assert_allclose(y, expected, 1e-11, 1e-11, err_msg=name)


@pytest.mark.parametrize("name", OTHERS)
def test_an_activation_has_its_formula(name):
    x, numbers = lf.Input(5, dtype="float64"), 4 * generator(name).normal(size=(6, 5))
    y = lf.Graph(x, getattr(ops, name)(x))(numbers)[0]
    np.testing.assert_allclose(y, OTHERS[name](numbers), 1e-11, 1e-11)


def test_arithmetic_takes_token_ids_as_numbers():
    ids, one = lf.Input((None,), dtype="int32"), lf.Input((), dtype=int)
    model = lf.Graph([ids, one], ops.sum(ids != 0, 1) + one)
    assert model([np.array([[4, 0, 70000]], np.int32), [5]])[0] == 7


def test_a_constant_is_copied_and_a_parameter_is_shared():
    x, constant, scale = lf.Input(2), np.ones(2), lf.Parameter(2.0, name="scale")
    first, second = lf.Graph(x, x * constant * scale), lf.Graph(x, x + scale)
    constant[:] = 0
    second.load_parameters({"scale.weight": 3})
    assert (first([1, 2])[0] == [3, 6]).all()
    assert scale.value == 3


def test_a_parameter_on_the_right_of_a_product_is_packed():
    x, matrix = lf.Input((None, 4)), lf.Parameter(MATRIX)
    jobs = str(lf.Graph(x, x @ matrix @ matrix.T).plan())
    assert jobs.count("product dense") == len(jobs.splitlines()) == 2


def test_dense_layers_and_parameters_take_the_last_axis_of_any_step():
    x, dense = lf.Input((None, 2, 3, 4)), lf.Dense(4, 2, dtype="float64")
    matrix = lf.Parameter(MATRIX, dtype="float64")
    flat = lf.Input((None, 4))
    models = [lf.Graph(own, dense(own) * (own @ matrix)) for own in (x, flat)]
    steps = generator("steps").normal(size=(2, 5, 2, 3, 4))
    results = []
    for model, given in zip(models, (steps, steps.reshape(2, -1, 4)), strict=True):
        y, _, backward = model.forward(given)
        dx, _, grads = backward(y)
        results.append(np.concatenate([y, dx, *grads.values()], axis=None))
    np.testing.assert_allclose(*results, 1e-11, 1e-11)


def test_inputs_outputs_and_layers_get_their_names():
    x, s = lf.Input((None, 3), name="load"), lf.Input(3)
    heads = [lf.Dense(3, 1)(x, name="peak"), lf.Dense(3, 1)(s), lf.Dense(3, 1)(s) + 1]
    model = lf.Graph([x, s], heads)
    assert ([*model.inputs], [*model.outputs]) == (["load", "x1"], ["peak", "y1", "y2"])
    assert [*model.layers] == ["peak", "dense", "dense_1"]
    assert str(model.outputs["peak"]) == "float32 (batch, time, 1)"


def test_thousands_of_operations_need_no_recursion(tmp_path):
    h = x = lf.Input(1)
    for _ in range(1500):
        h = h + 1
    lf.save(lf.Graph(x, h), tmp_path / "model")
    assert lf.load(tmp_path / "model")([0])[0] == 1500


MISTAKES = {
    "lf.Input((None, None, 3))": "leave out the batch",
    "lf.Input((None, 0))": "at least 1",
    "lf.Input((None, 2), dtype=int)": "an Input of its own",
    "lf.Input(3, dtype='float16')": "float32 or float64",
    "lf.Dense(4, 1)(x)": r"Dense takes 4 features, but gets shape \(None, None, 3\)",
    "lf.LSTM(5, 1)(s)": "LSTM needs a time axis",
    "lf.LSTM(3, 1, batch_first=False)(x)": "batch_first=True",
    "lf.Embedding(5, 3)(x)": 'dtype="int64"',
    "lf.Dense(3, 1)(ids)": "only an Embedding",
    "lf.LSTM(3, 4)(x, state=(s, s))": r"state of shape \(None, 4\)",
    "lf.LSTM(3, 5)(x, state=s)": "each of its 2 parts",
    "lf.GRU(3, 5, 2)(x, state=s)": "each of its 2 levels",
    "lf.GRU(3, 5)(x, state=np.zeros((1, 1, 5)))": "state must list a symbol",
    "lf.Dense(3, 1)(x, state=s)": "has no state",
    "lf.GRU(3, 5)(x, lengths=[1])": "give them to the Graph",
    "lf.GRU(3, 5)(np.zeros((1, 3)), return_state=True)": "are for symbols",
    "lf.GRU(3, 5)([x, x])": "has no numbers yet",
    "lf.LastPool()(lf.GRU(3, 1, bidirectional=True)(x)[..., ::-1])": "mix both directions",
    "[*lf.GRU(3, 5)(x)]": "return_state=True",
    "np.concatenate([x, x])": "use lf.ops",
    "bool(x > 0)": "ops.where",
    "ops.relu(np.ones(3))": "takes symbols",
    "x + s": r"add cannot take shapes \(None, None, 3\) and \(None, 5\)",
    "x + np.ones((7, 3))": "do not go together",
    "x + 'a'": "real numbers",
    "x @ x": "ops.attention",
    "x[0]": "is the batch",
    "x[..., 3]": "out of range",
    "x[..., 2:2]": "would be empty",
    "x[:, :, :, :]": "no index for 3 axes",
    "x[..., [True, False, True]]": "list of numbers",
    "x[:, -3:5]": "also stop from the end",
    "x[:, [0, 1]]": "a number or a slice",
    "x[:, 4:2]": "at least 1",
    "x[:, :2] + x[:, :3]": "different counts of steps",
    "lf.Graph(x, lf.Masking()(x)[:, 1:])": "masked sequence cannot be cut",
    "lf.Graph(x, x + x[:, 1:])(good['x'])": "steps",
    "lf.Repeat()(s)": "comes from 0 sequences",
    "lf.Masking()(s)": "needs a time axis",
    "x.T": "batch must stay",
    "ops.sum(x, 0)": "is the batch",
    "ops.concatenate([x, x], 1)": "is time",
    "ops.concatenate(x, x)": "list of symbols",
    "ops.split(x, 2)": "must divide",
    "ops.attention(x, s)": "needs a time axis",
    "lf.Graph(x, s)": "not among the inputs",
    "lf.Graph(x + 1, x)": "must be an lf.Input",
    "lf.Graph({'a': x, 'b': x}, x)": "each Input once",
    "lf.Graph(x, lf.Dense(3, 1))": "must be a symbol",
    "lf.Graph(x, [])": "one or more",
    "lf.Graph(ids, ids)": "must be floats",
    "lf.Graph(x, lf.Dense(3, 1, dtype='float64')(x) * lf.Parameter(1))": "share one dtype",
    "lf.Sequential(model)": "one input and one output",
    "model(np.zeros((2, 7, 3)))": r"dict or a list of \['x', 's', 'ids'\]",
    "model({'x': 1})": "must have the names",
    "model(good | {'s': np.zeros((2, 4))})": r"s must have shape \(batch, 5\) or \(5,\)",
    "model(good | {'s': np.zeros((3, 5))})": "2 in x, 3 in s",
    "model(good | {'s': np.zeros(5)})": "2 in x, no batch in s",
    "model(good | {'ids': np.zeros((2, 6), int)})": "must have 7 steps, got 6",
    "model(good | {'ids': np.full((2, 7), 5)})": "ids must hold token ids from 0 to 4",
    "model(good, lengths={'s': [1, 1]})": "names among",
    "model(good, lengths={'x': [1, 1], 'ids': [1, 2]})": "must have the lengths",
    "model(good, lengths=[8, 1])": "from 0 to 7",
    "model.forward(good)[2]({'z': 1})": "dy must have names among",
    "model.stream().step({'x': [0] * 3, 's': [0] * 5, 'ids': -1})": "ids must hold token ids",
    "model.stream().run({'x': [[0] * 3], 's': [0] * 5, 'ids': [0, 1]})": "one count of steps",
    "apart([good['x'], good['x']], lengths=[1, 1])": "lengths must be a dict",
    "apart([good['x'], good['x']], resets=np.ones((2, 7)))": "count the input's steps",
    "lookup(np.array([0, -1]))": "x must hold token ids from 0 to 4",
}


@pytest.mark.parametrize(("text", "cause"), MISTAKES.items())
def test_a_mistake_is_named(text, cause):
    x, s, ids = lf.Input((None, 3)), lf.Input(5), lf.Input((None,), dtype=int)
    model = lf.Graph({"x": x, "s": s, "ids": ids}, x + lf.Embedding(5, 3)(ids) + s[:, :3])
    good = {"x": np.zeros((2, 7, 3)), "s": np.zeros((2, 5)), "ids": np.zeros((2, 7), int)}
    other, gru, one = lf.Input((None, 3)), lf.GRU(3, 1), lf.Input((), dtype=int)
    apart = lf.Graph([x, other], gru(x)[:, -1] - gru(other)[:, -1])
    lookup = lf.Graph(one, lf.Embedding(5, 3)(one))
    # So that the compiled path, too, meets each mistake.
    (
        model(good),
        apart([good["x"]] * 2),
        lookup([0]),
        model.stream().step({k: v[0, 0] if k != "s" else v[0] for k, v in good.items()}),
    )
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        eval(text)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"tanh"', '"__import__"'),
        ('"tanh"', '"add"'),
        ('"tanh", [1]', '"tanh", [3]'),
        ('"tanh", [1]', '"tanh", [null]'),
        ('"tanh", [1]', '"attention", [2, 2, 2]'),
        ('"layer", [0]', '"layer", []'),
        ('"layer", [0]', '"layer", [0, 0]'),
        ('"name": "gru"', '"name": "other"'),
        ("[null, 3]", "[null, 5]"),
        ("[null, 3]", "[null, 3, 1000000000000]"),
        ('"y": 3', '"y": -1'),
    ],
)
def test_a_file_with_wrong_nodes_is_refused(old, new, tmp_path):
    x, path = lf.Input((None, 3)), tmp_path / "model"
    lf.save(lf.Graph(x, ops.tanh(lf.GRU(3, 4)(x))), path)
    description, arrays = read_file(path, "model")
    text = json.dumps(description)
    assert old in text
    write_file(path, "model", json.loads(text.replace(old, new)), arrays)
    with refusing("damaged"):
        lf.load(path)


def test_a_small_file_cannot_ask_for_a_huge_graph(tmp_path):
    x, path = lf.Input((None, 1)), tmp_path / "model"
    lf.save(lf.Graph(x, lf.RNN(1, 1, 100)(x)), path)
    description, arrays = read_file(path, "model")
    description["config"]["nodes"] *= 300
    write_file(path, "model", description, arrays)
    with refusing("calls must be at most"):
        lf.load(path)


def test_a_summary_counts_shared_weights_once_and_their_work_each_time(capsys):
    x, s, gru = lf.Input((None, 3), name="x"), lf.Input(5, name="s"), lf.GRU(3, 3)
    h = gru(gru(x)) @ lf.Parameter(np.ones((3, 2)), name="mix")
    lf.Graph([x, s], ops.mean(h, 1) + lf.Dense(5, 2)(s)).summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[4:9] == [
        "gru (GRU) (batch, time, 3) 66 54",
        "gru@2 (GRU) (batch, time, 3) 54",
        "mix (Weight) (3, 2) 6",
        "matmul (batch, time, 2) 6",
        "mean (batch, 2)",
    ]
    assert lines[-1] == "total 84 114 10"


def test_a_stream_of_an_autoencoder_is_refused_for_its_repeat():
    model = lf.Sequential(lf.GRU(3, 4, return_sequences=False), lf.Repeat(5), lf.GRU(4, 3))
    with pytest.raises(ValueError, match="cannot stream: Repeat needs the whole sequence"):
        model.stream()
