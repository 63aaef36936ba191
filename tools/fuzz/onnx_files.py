"""`lf.from_onnx` on our own exports and on PyTorch's, with ONNX Runtime as a second opinion."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import Message
from onnx import helper, numpy_helper

import lstmfast as lf
from lstmfast.onnx.export.description import DESCRIPTION, FINGERPRINT, fingerprint
from lstmfast.onnx.operators import OPERATORS

from .model_files import models
from .mutations import FLOATS, INTEGERS, a_few, mutate_array, mutate_bytes, mutate_json
from .trials import exercise, input_for, inputs_for_graph, may_refuse

ATTRIBUTES = {
    **dict.fromkeys(["axis", "keepdims", "layout", "transA", "transB", "allowzero"], (0, 1, -1)),
    **dict.fromkeys(["input_forget", "linear_before_reset", "noop_with_empty_axes"], (0, 1)),
    **dict.fromkeys(["alpha", "beta", "clip"], (0.5, -0.5, 0.0)),
    **dict.fromkeys(["activation_alpha", "activation_beta"], ([0.5], [0.3, 0.6])),
    "activations": (["Relu"], ["HardSigmoid", "Softsign"], ["Sigmoid", "LeakyRelu", "Tanh"]),
    **dict.fromkeys(["strides", "dilations", "kernel_shape", "output_padding"], ([1], [3], [2, 5])),
    **dict.fromkeys(["ceil_mode", "count_include_pad", "group", "largest"], (0, 1, 2)),
    "pads": ([0, 3], [4, 0, 1, 2]),
    "mode": ("constant", "reflect", "edge", "wrap", "linear"),
    "direction": ("forward", "reverse", "bidirectional"),
    "perm": ([1, 0, 2], [0, 2, 1], [0, 1, 2], [2, 0, 1, 3]),
}


class Classifier(torch.nn.Module):
    def __init__(self, cell: torch.nn.Module, head: str) -> None:
        super().__init__()
        self.embedding, self.cell, self.head = torch.nn.Embedding(5, 3), cell, head
        self.dense = torch.nn.Linear(4, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        y = self.cell(self.embedding(tokens))[0]
        y = y[:, -1] if self.head == "last" else y.mean(1) if self.head == "mean" else y
        return (0.5 * self.dense(y).tanh()).log_softmax(-1)


class Suppressor(torch.nn.Module):
    """Convolutions, norms and moves around a GRU, on (batch, 2, time)."""

    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.encoder = nn.Sequential(
            nn.Conv1d(2, 4, 3, padding=2, dilation=2, padding_mode="reflect"), nn.InstanceNorm1d(4),
            nn.PReLU(4), nn.Conv1d(4, 4, 2, padding=1, groups=4), nn.MaxPool1d(2, ceil_mode=True),
        )  # fmt: skip
        self.cell, self.norm = nn.GRU(4, 3, bidirectional=True), nn.LayerNorm(6)
        self.decoder = nn.Sequential(
            nn.ConvTranspose1d(6, 2, 3, 2), nn.GELU(), nn.AvgPool1d(2, 1, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm(self.cell(self.encoder(x).permute(2, 0, 1))[0])
        weights = torch.einsum("tbc,sbc->bts", y, y).softmax(-1)
        return self.decoder((weights @ y.transpose(0, 1)).transpose(1, 2))


class Shuffler(torch.nn.Module):
    """Indexing and two-dimensional windows, on (2, 2, 6)."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.ConvTranspose2d(2, 4, (2, 3), (2, 3), groups=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.nn.functional.interpolate(x.repeat(1, 1, 2), scale_factor=1.5).cumsum(2)
        y[1, :, 2:8] = x.gather(2, x.topk(6)[1])[0].clamp(-1, 1) ** 2
        y = torch.where(y > 0.3, y, y.flip(2))[:, :, [0, 5, 2, 2, 9, 1]].reshape(2, 2, 2, 3)
        first, second = torch.nn.functional.pixel_shuffle(self.conv(y), 2).split([3, 5], 2)
        return torch.cat([first.logsumexp(2), second.norm(dim=2)], 1)


def write_graphs(folder: Path) -> Iterator[Path]:
    torch.manual_seed(0)
    for module, axes in ((Suppressor(), {"x": {0: "batch", 2: "time"}}), (Shuffler(), None)):
        for opset in (11, 17) if axes is None else (13, 17):
            path = folder / f"{type(module).__name__}_{opset}.onnx"
            torch.onnx.export(
                module.eval(), (torch.randn(2, 2, 6),), path, dynamo=False, input_names=["x"],
                dynamic_axes=axes, opset_version=opset,
            )  # fmt: skip
            yield path


def write_samples(folder: Path) -> Iterator[Path]:
    ours = {name: models()[name] for name in ("lstm", "language", "last")}
    ours["plain"] = lf.Sequential(lf.LSTM(3, 2, peephole="diagonal"), lf.GRU(2, 3), lf.Dense(3, 2))
    for name, model in ours.items():
        lf.to_onnx(model, path := folder / f"{name}.onnx")
        yield path
    yield from write_graphs(folder)
    for head, cell in {
        "last": torch.nn.LSTM(3, 4, 2, batch_first=True),
        "mean": torch.nn.GRU(3, 2, bidirectional=True, batch_first=True),
        "steps": torch.nn.RNN(3, 4),
    }.items():
        torch.onnx.export(
            Classifier(cell, head), (torch.zeros(2, 3, dtype=torch.long),),
            path := folder / f"torch_{head}.onnx", dynamo=False, input_names=["x"],
            dynamic_axes=None if head == "steps" else {"x": {0: "batch", 1: "time"}},
        )  # fmt: skip
        yield path


def messages(message: Message) -> Iterator[Message]:
    yield message
    for field, value in message.ListFields():
        for part in () if not field.message_type else value if field.is_repeated else [value]:
            yield from messages(part)


def mutate_field(model: onnx.ModelProto, rng: Random) -> None:
    """Any field of any message, knowing only protobuf's types."""
    message = rng.choice(list(messages(model)))
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present * 8 + list(message.DESCRIPTOR.fields))
    old = getattr(message, field.name)
    if field.is_repeated and old and rng.random() < 0.5:
        old.insert(rng.randrange(len(old)), rng.choice(old))
        del old[rng.randrange(len(old)) :: rng.choice([len(old), 2])]
    elif field.message_type or rng.random() < 0.2:
        message.ClearField(field.name)
    else:
        names = ["", *(name for node in model.graph.node for name in node.output)]
        choices = {
            field.TYPE_STRING: names,
            field.TYPE_BYTES: [b"", b"\xff", b"Tanh"],
            field.TYPE_FLOAT: FLOATS,
        }.get(field.type, [*INTEGERS, *range(24)])
        if field.is_repeated:
            at = rng.randrange(len(old) + 1)
            old[at : at + 1] = [rng.choice(choices)]
        else:
            setattr(message, field.name, rng.choice(choices))


def mutate_graph(model: onnx.ModelProto, rng: Random) -> None:
    graph, parts = model.graph, list(messages(model))
    node = rng.choice(graph.node)
    match rng.randrange(6):
        case 0:
            node.op_type = rng.choice(sorted(OPERATORS))
        case 1:
            earlier = graph.node[: list(graph.node).index(node)]
            names = [part.name for part in (*graph.input, *graph.initializer)]
            names += [name for other in earlier for name in other.output]
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            name = rng.choice(
                sorted(ATTRIBUTES.keys() & onnx.defs.get_schema(node.op_type).attributes)
            )
            kept = [entry for entry in node.attribute if entry.name != name]
            node.ClearField("attribute")
            node.attribute.extend(
                [*kept, helper.make_attribute(name, rng.choice(ATTRIBUTES[name]))]
            )
        case 3:
            graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(node.output[0]))
        case _:
            tensor = rng.choice([part for part in parts if isinstance(part, onnx.TensorProto)])
            array = mutate_array(numpy_helper.to_array(tensor), rng)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def mutate(sample: Path, path: Path, rng: Random) -> None:
    if rng.random() < 0.1:
        path.write_bytes(mutate_bytes(sample.read_bytes(), rng))
        return
    model, left = onnx.load(sample), len(a_few(rng))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata and rng.random() < 0.2:
        text = json.dumps(mutate_json(json.loads(metadata[DESCRIPTION]), rng))
        metadata[DESCRIPTION], left = text, 0
        metadata[FINGERPRINT] = fingerprint(model.graph, text)
        helper.set_model_props(model, metadata | {"forged": ""})
    for _ in range(20):
        try:
            if left:
                rng.choice([mutate_field, mutate_graph])(model, rng)
                left -= 1
        except Exception:
            continue  # That change does not apply here, so draw another.
    path.write_bytes(model.SerializeToString())


def attempt(sample: Path, path: Path, rng: Random) -> None:
    node = rng.choice([None, None, None, 0])
    with may_refuse():
        model = lf.from_onnx(path, node)
    exercise(model, path.with_name("again"))
    if node is None:
        compare_with_runtime(model, onnx.load(path))


def compare_with_runtime(model: lf.Layer, proto: onnx.ModelProto) -> None:
    """Where the graph is valid and its numbers are tame, both must give the same ones."""
    is_tame = all((np.abs(weight) < 10).all() for weight in model.parameters().values())
    if not is_tame or any(entry.key == "forged" for entry in proto.metadata_props):
        return
    if isinstance(model, lf.Graph):
        x = given = inputs_for_graph(model)
    else:
        x = input_for(model, (2, 3))
        x = np.arange(6).reshape(2, 3) % 2 if model.takes_tokens else x.astype(model.dtype)
        given = {"x": x, "lengths": np.full(2, 3, np.int32)}
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        y = model(x)[0]
        y = next(iter(y.values())) if isinstance(y, dict) else y
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, enable_fallback=0
        )
        feeds = {
            entry.name: np.zeros([n if isinstance(n, int) else 2 for n in entry.shape], model.dtype)
            for entry in session.get_inputs()
            if entry.name.startswith(("h0", "c0"))
        } | given
        expected = session.run(None, {e.name: feeds[e.name] for e in session.get_inputs()})[0]
    except Exception:
        return
    if isinstance(model, lf.Graph) and np.isfinite(expected).all():
        np.testing.assert_allclose(y, expected, 0, 1e-3 * (1 + np.abs(expected).max(initial=0)))
    # Sorted, as a recurrent node's own output has its axes in another order.
    elif expected.size == y.size and np.isfinite(expected).all():
        np.testing.assert_allclose(np.sort(y, None), np.sort(expected, None), 1e-3, 1e-4)
