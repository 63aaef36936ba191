"""`from_onnx` against the onnx package's cases, ONNX Runtime and PyTorch's exporters."""

import copy
import io
import warnings

import numpy as np
import pytest
from onnx_models import model_of, node_cases, run
from support import assert_close, generator

import lstmfast as lf

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
helper, numpy_helper = onnx.helper, onnx.numpy_helper
pytestmark = pytest.mark.peer

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ROLES = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]


def as_operator(layer, values, layout=0):
    """Y, Y_h and Y_c as the operator arranges them."""
    state = [values.get(role) for role in ("initial_h", "initial_c")]
    state = [part if part is None or not layout else part.swapaxes(0, 1) for part in state]
    is_lstm = isinstance(layer, lf.LSTM)
    y, state = layer(values["X"], state if is_lstm else state[0], values.get("sequence_lens"))
    y, state = y.reshape(*y.shape[:2], -1, layer.hidden_size), state if is_lstm else [state]
    return [y, *(part.swapaxes(0, 1) for part in state)] if layout else [y.swapaxes(1, 2), *state]


def recurrent(kind, rng=None, without=(), **attributes):
    """A node with every input, those that are fed, and the constants."""
    rng, ways = rng or generator(kind), 1 + (attributes.get("direction") == "bidirectional")
    rows = GATES[kind] * 4
    shapes = [(5, 3, 2), (ways, rows, 2), (ways, rows, 4), (ways, 2 * rows), 3]
    shapes += [(ways, 3, 4), (ways, 3, 4), (ways, 12)][: 3 if kind == "LSTM" else 1]
    values = {r: rng.uniform(-0.8, 0.8, s).astype("f") for r, s in zip(ROLES, shapes, strict=False)}
    values["sequence_lens"] = np.array([2, 5, 1], np.int32)
    inputs = [role * (role not in without) for role in values]
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]
    node = helper.make_node(kind, inputs, outputs, "cell", **{"hidden_size": 4} | attributes)
    constants = {role: values[role] for role in "WRBP" if role in inputs}
    return node, {r: values[r] for r in inputs if r and r not in constants}, constants


def single(kind, *arguments, **attributes):
    node, feeds, constants = recurrent(kind, *arguments, **attributes)
    return model_of([node], feeds, constants, node.output), feeds


def test_the_onnx_packages_node_cases():
    cases = node_cases(["lstm", "gru", "rnn"])
    assert len(cases) >= (18 if tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 23) else 12)
    for case in cases:
        (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
        values = dict(zip(filter(None, node.input), inputs, strict=True))
        model = copy.deepcopy(case.model)
        model.graph.initializer.extend(
            numpy_helper.from_array(values[role], role) for role in "WRBP" if role in values
        )
        for layer in (lf.from_onnx(model), lf.from_onnx(model, node=0)):
            outputs = as_operator(layer, values, layout=layer.batch_first)
            outputs = [array for array, name in zip(outputs, node.output, strict=False) if name]
            assert_close(outputs, list(expected), 2e-5, case.name)


def random_attributes(kind, rng):
    numbers = {"LeakyRelu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
    names = ["Sigmoid", "Tanh", "Relu", "Softsign", *numbers]
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    attributes, ways = {"direction": direction}, 1 + (direction == "bidirectional")
    if rng.random() < 0.7:
        chosen = rng.choice(names, {"LSTM": 3, "GRU": 2, "RNN": 1}[kind]).tolist()
        attributes["activations"] = chosen * ways
        for count, key in enumerate(["activation_alpha", "activation_beta"]):
            if values := [rng.uniform(0.1, 0.6) for n in chosen if numbers.get(n, 0) > count]:
                attributes[key] = values * ways
    if rng.random() < 0.4:
        attributes["clip"] = rng.uniform(0.2, 1)
    if flag := {"LSTM": "input_forget", "GRU": "linear_before_reset"}.get(kind):
        attributes[flag] = int(rng.integers(2))
    return attributes


@pytest.mark.parametrize("kind", GATES)
def test_every_attribute_and_optional_input_takes_effect(kind, backend):
    for seed in range(80):
        rng = generator(kind, seed)
        attributes = random_attributes(kind, rng)
        without = [role for role in ROLES[3:] if rng.random() < 0.25]
        model, feeds = single(kind, rng, without, **attributes)
        expected = run(model, feeds)
        layer = lf.from_onnx(model, backend=backend)
        assert_close(as_operator(layer, feeds), expected, 2e-5, f"{seed} {attributes}")

        # ONNX Runtime refuses layout=1, which differs in the order of the axes alone.
        model.graph.node[0].attribute.append(helper.make_attribute("layout", 1))
        swapped = {name: a.swapaxes(0, 1) if a.ndim == 3 else a for name, a in feeds.items()}
        y, *state = as_operator(lf.from_onnx(model, "cell"), swapped, layout=1)
        outputs = [y.transpose(1, 2, 0, 3), *(part.swapaxes(0, 1) for part in state)]
        assert_close(outputs, expected, 2e-5, f"{seed} {attributes} layout=1")


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"activations": ["Softplus"]}, "Softplus"),
        ({"activations": ["Elu"]}, "Elu"),
        ({"activations": ["Affine"]}, "activation_alpha"),
        ({"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "same activations"),
        ({"activations": ["Tanh"] * 3}, "1 activations"),
        ({"direction": "sideways"}, "direction"),
        ({"hidden_size": 2**40}, "W must have shape"),
        ({"clip": -1.0}, "clip"),
        ({"layout": 2}, "layout"),
        ({"zoneout": 0.1}, "zoneout"),
    ],
)
def test_attributes_that_cannot_take_effect_are_named(attributes, named):
    with pytest.raises(ValueError, match=f"RNN node 'cell'.*{named}"):
        lf.from_onnx(single("RNN", **attributes)[0], node="cell")


@pytest.mark.parametrize("role", ["sequence_lens", "initial_h", "initial_c"])
def test_constant_lengths_and_states_are_not_dropped_in_silence(role):
    node, feeds, constants = recurrent("LSTM")
    constants[role] = feeds.pop(role)
    model = model_of([node], feeds, constants, node.output)
    with pytest.raises(ValueError, match=f"fixes its {role}"):
        lf.from_onnx(model, "cell")
    assert_close(list(lf.from_onnx(model)(feeds)[0].values()), run(model, feeds), 2e-5)
    for name in (None, "cell"):
        layer = lf.from_onnx(model, name, weights_only=True)
        assert_close(as_operator(layer, feeds | constants), run(model, feeds), 2e-5)


def test_a_node_in_a_subgraph_with_weights_computed_outside_it():
    node, feeds, constants = recurrent("GRU", linear_before_reset=1)
    constants |= {"stored": constants.pop("W")[0].T / 2, "two": np.float32(2), "axes": [0]}
    outputs = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in node.output]
    taken = helper.make_graph(
        [helper.make_node("Unsqueeze", ["turned", "axes"], ["W"]), node], "taken", [], outputs
    )
    other = [helper.make_node("Identity", ["X"], [name]) for name in node.output]
    other = helper.make_graph(other, "other", [], outputs)
    nodes = [
        helper.make_node("Mul", ["stored", "two"], ["scaled"]),
        helper.make_node("Transpose", ["scaled"], ["turned"]),
        helper.make_node("If", ["on"], ["a", "b"], then_branch=taken, else_branch=other),
    ]
    feeds["on"] = np.array([True])
    model = model_of(nodes, feeds, constants, "ab")
    for name in ("cell", "Y_h", 0):
        assert_close(as_operator(lf.from_onnx(model, name), feeds), run(model, feeds), 2e-5)
    for name in ("lstm", 1):
        with pytest.raises(ValueError, match="found 'cell' in the then_branch of the If node 'a'"):
            lf.from_onnx(model, name)
    inner = helper.make_node(
        "If", ["on"], node.output, "inner", then_branch=other, else_branch=taken
    )
    inner = helper.make_graph([inner], "nested", [], outputs)
    nodes[-1] = helper.make_node("If", ["on"], "ab", "rate", then_branch=inner, else_branch=other)
    places = "else_branch of the If node 'inner' in the then_branch of the If node 'rate'$"
    with pytest.raises(ValueError, match=f"found 'cell' in the {places}"):
        lf.from_onnx(model_of(nodes, feeds, constants, "ab"), "lstm")


def test_weights_that_depend_on_an_input_are_refused():
    node, feeds, constants = recurrent("GRU")
    feeds["R"] = constants.pop("R")
    with pytest.raises(ValueError, match="'R' must be computed from constants"):
        lf.from_onnx(model_of([node], feeds, constants, node.output), "cell")


def test_absurd_sizes_are_refused_before_they_are_allocated():
    node, feeds, constants = recurrent("GRU")
    model = model_of([node], feeds, constants, node.output)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**12
    assert lf.from_onnx(model).inputs["X"].shape[0] == 10**12
    model.graph.initializer[0].dims[1] = 10**12
    with pytest.raises(ValueError, match="'W' is damaged"):
        lf.from_onnx(model, "cell")
    del constants["W"]
    nodes = [helper.make_node("ConstantOfShape", ["size"], ["W"]), node]
    with pytest.raises(ValueError, match="too large"):
        lf.from_onnx(model_of(nodes, feeds, constants | {"size": [1, 10**6, 10**6]}, "Y"), "cell")


def test_damaged_files_raise_value_errors(tmp_path):
    content = single("LSTM")[0].SerializeToString()
    for damaged in (b"", b"not a model", content[: len(content) // 2]):
        (tmp_path / "model.onnx").write_bytes(damaged)
        with pytest.raises(ValueError, match="not an ONNX model"):
            lf.from_onnx(tmp_path / "model.onnx")
    rng, refused = generator(), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.integers(-200, 200)] = rng.integers(256)
        try:
            lf.from_onnx(bytes(damaged))
        except ValueError:
            refused += 1
    assert refused > 100
    with pytest.raises(FileNotFoundError):
        lf.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="source must be"):
        lf.from_onnx(3)


def test_external_data_is_read_from_the_models_folder_only(tmp_path):
    (model, feeds), path = single("GRU"), tmp_path / "folder" / "model.onnx"
    expected = run(model, feeds)
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    assert_close(as_operator(lf.from_onnx(path), feeds), expected, 2e-5)
    with pytest.raises(ValueError, match="external file"):
        lf.from_onnx(model)
    outside = (path.parent / "data").rename(tmp_path / "data")
    (path.parent / "link").symlink_to(outside)
    for location in ("../data", str(outside), "link"):
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="damaged"):
            lf.from_onnx(path)


def torch_model(forward, kind="LSTM", width=4, **options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    model.rnn, model.head = getattr(torch.nn, kind)(3, 4, **options), torch.nn.Linear(width, 2)
    model.table, model.start = torch.nn.Embedding(9, 3), torch.nn.Parameter(torch.ones(1, 1, 4))
    return torch, model.eval()


def exported(torch, model, inputs, dynamo=False, free=True):
    """With `free`, the first input has any batch size and length."""
    axes, file = {0: "first", 1: "second"}, io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = (axes,) if free else None
            program = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False)
            return program.model_proto
        options = {"input_names": ["x"], "dynamic_axes": {"x": axes} if free else None}
        # Up to opset 12, axes are attributes and not inputs.
        options["opset_version"] = 17 if free else 11
        torch.onnx.export(model, inputs, file, dynamo=False, **options)
    return file.getvalue()


def joined(h):
    return h[-2:].transpose(0, 1).flatten(1)


FIRST, BOTH = {"batch_first": True}, {"bidirectional": True, "width": 8}
CHAINS = {
    "classifier": (
        lambda m, x: m.head(m.rnn(m.table(x))[0][:, -1]).softmax(-1),
        {"num_layers": 2, **FIRST, **BOTH},
    ),
    "tagger": (lambda m, x: m.head(m.rnn(m.table(x))[0].relu()).log_softmax(2), {"kind": "GRU"}),
    "final h": (lambda m, x: m.head(m.rnn(x)[1][-1]).sigmoid(), {"kind": "RNN", "num_layers": 2}),
    "both final h": (lambda m, x: m.head(joined(m.rnn(x)[1][0])), {"num_layers": 2, **BOTH}),
    "mean": (lambda m, x: m.head(m.rnn(x)[0].mean(1)), FIRST),
    "maximum": (lambda m, x: m.head(m.rnn(x)[0].amax(0)), {"bias": False}),
    "flattened": (
        lambda m, x: m.head(m.rnn(x)[0].reshape(-1, 4)).reshape(*x.shape[:2], 2),
        {"kind": "RNN", "nonlinearity": "relu"},
    ),
    "scaled": (lambda m, x: m.rnn((x - m.table.weight[0]) / m.table.weight[1])[0] * 2 + 1, FIRST),
    "summed": (lambda m, x: (y := m.rnn(x)[0])[..., :4] + y[..., 4:], BOTH),
    "last by length": (lambda m, x: m.rnn(x)[0][:, x.shape[1] - 1], FIRST),
    "cut to length": (lambda m, x: m.rnn(x)[0][:, : x.shape[1]], FIRST),
    "flipped": (lambda m, x: m.rnn(x)[0].flip(1), FIRST),
}


@pytest.mark.parametrize(
    ("name", "dynamo", "free"),
    [(name, False, free) for name in CHAINS for free in (False, True)]
    + [("classifier", True, True), ("tagger", True, False), ("both final h", True, False)],
)
def test_chains_from_pytorchs_exporters(name, dynamo, free):
    torch, model = torch_model(CHAINS[name][0], **CHAINS[name][1])

    def draw(*shape):
        tokens = name in ("classifier", "tagger")
        return torch.randint(9, shape) if tokens else torch.randn(*shape, 3)

    imported = lf.from_onnx(exported(torch, model, (draw(2, 5),), dynamo, free))
    assert not isinstance(imported, lf.Graph)
    for x in (draw(2, 5), draw(7, 1), draw(1, 6)):
        assert_close(imported(x)[0], model(x).detach(), 2e-5)


def assert_graph_matches(forward, *shapes):
    torch, model = torch_model(forward, "GRU")
    graph = lf.from_onnx(exported(torch, model, (torch.randn(40, 2, 3),)))
    assert isinstance(graph, lf.Graph)
    for shape in shapes:
        with torch.no_grad():
            y, expected = graph(x := torch.randn(*shape, 3))[0], model(x)
        assert_close(tuple(y.values()) if isinstance(y, dict) else y, expected, 2e-5)


@pytest.mark.parametrize(
    "cut",
    [
        lambda y: y[::24],
        lambda y: y[:, ::24],
        lambda y: y[y.shape[0] - 30 :].mean(0),
        lambda y: y[: y.shape[1]],
        lambda y: y[y.shape[0] - 11],
        lambda y: y.split([y.shape[0] - 11, 11])[1],
        # A free axis has labels for its two ends, and at a length of 2 these would be layers.
        lambda y: y[:2],
        lambda y: y[1],
        lambda y: y[y.shape[0] - 2],
        lambda y: y[[0, -1]],
        lambda y: y.chunk(2)[0],
        lambda y: y.reshape(2, -1, 4)[0],
        lambda y: y.reshape(y.shape[1], y.shape[0], 4),
    ],
)
def test_cuts_of_a_free_axis_do_not_vanish(cut):
    assert_graph_matches(lambda m, x: cut(m.rnn(x)[0]), (40, 2), (64, 27))


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_stack_keeps_pytorchs_state(dynamo):
    torch, model = torch_model(
        lambda m, x, h, c: m.rnn(x, (h, c)), num_layers=3, bidirectional=True, **FIRST
    )
    x, h, c = torch.randn(1, 1, 3), torch.randn(6, 1, 4), torch.randn(6, 1, 4)
    imported = lf.from_onnx(exported(torch, model, (x, h, c), dynamo, free=False))
    assert (imported.num_layers, imported.batch_first) == (3, True)
    with torch.no_grad():
        assert_close(imported(x, (h, c)), model(x, h, c), 2e-5)


def test_packed_sequences_become_lengths():
    def forward(m, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
        return m.head(torch.nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0])[0])

    torch, model = torch_model(forward, "GRU", **BOTH)
    x, lengths = torch.randn(5, 2, 3), torch.tensor([5, 3])
    with pytest.warns(UserWarning, match="beyond each sequence's length"):
        imported = lf.from_onnx(exported(torch, model, (x, lengths), free=False))
    expected = model(x, lengths).detach().numpy()
    expected[3:, 1] = 0
    assert_close(imported(x, lengths=lengths)[0], expected, 2e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_packed_sequences_in_any_order_keep_their_lengths_as_data(dynamic):
    def forward(m, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, (h, _) = m.rnn(packed)
        return m.head(torch.nn.utils.rnn.pad_packed_sequence(y)[0]), h

    torch, model = torch_model(forward, **BOTH)
    x = torch.randn(5, 4, 3)
    graph = lf.from_onnx(exported(torch, model, (x, torch.tensor([2, 5, 3, 4])), free=dynamic))
    plans = set()
    for lengths in map(torch.tensor, ([2, 5, 3, 4], [5, 1, 5, 1], [1, 2, 3, 5])):
        feeds = dict(zip(graph.inputs, (x, lengths), strict=True))
        plans.add(graph.plan(feeds))
        with torch.no_grad():
            assert_close(tuple(graph(feeds)[0].values()), model(x, lengths), 2e-5)
    assert len(plans) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.rnn(x)[0].exp(),
        lambda m, x: m.rnn(x)[0][..., :3] + x,
        lambda m, x: m.rnn(x[-100:])[0],
        lambda m, x: m.rnn(x)[0][4],
        lambda m, x: m.rnn(x)[0][1:],
        lambda m, x: m.rnn(x)[0][:, -1],
        lambda m, x: m.rnn(x)[0].softmax(0),
        lambda m, x: m.rnn(x)[0].mean(1),
        lambda m, x: m.rnn(x)[0] / x.shape[0],
        lambda m, x: m.rnn(x)[0].transpose(0, 1),
        lambda m, x: (y := m.rnn(x)[0], m.head(y)),
        lambda m, x: m.rnn(x, m.rnn(x)[1])[0],
        lambda m, x: m.rnn(x, m.start.expand(1, x.shape[1], 4))[0],
    ],
)
def test_what_is_no_chain_becomes_a_graph(forward):
    assert_graph_matches(forward, (5, 2), (103, 3))


@pytest.mark.parametrize("kind", ["float16", "int8", "dropout", "float tokens"])
def test_casts_and_narrow_weights_leave_a_chain_a_chain(kind):
    node, feeds, constants = recurrent("GRU", without=ROLES[3:])
    make, nodes, x = helper.make_node, [node], feeds["X"]
    if kind == "float16":
        nodes = [make("Cast", ["x"], ["X"], to=10), node, make("Cast", ["Y"], ["y"], to=1)]
        constants = {name: array.astype("e") for name, array in constants.items()}
    elif kind == "int8":
        constants |= {"q": (100 * constants.pop("W")).astype("i1"), "scale": np.float32(0.01)}
        nodes.insert(0, make("DequantizeLinear", ["q", "scale"], ["W"]))
    elif kind == "dropout":
        nodes.insert(0, make("Dropout", ["x", "", ""], ["X"]))
    else:
        constants["table"], x = x[0], np.float32([[0, 2, 1], [1, 1, 0]])
        nodes[:0] = [make("Cast", ["x"], ["ids"], to=6), make("Gather", ["table", "ids"], ["X"])]
    feeds = {"X" if kind == "int8" else "x": x}
    model = model_of(nodes, feeds, constants, nodes[-1].output[:1])
    layers = lf.from_onnx(model)
    assert not isinstance(layers, lf.Graph)
    assert_close(layers(x)[0], run(model, feeds)[0][:, 0], 2e-3 if kind == "float16" else 2e-5)
