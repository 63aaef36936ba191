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
from lstmfast.onnx.export import DESCRIPTION, FINGERPRINT, fingerprint
from lstmfast.onnx.graph import FOLDED

from .model_files import models
from .mutations import FLOATS, INTEGERS, a_few, mutate_array, mutate_bytes, mutate_json
from .trials import exercise, input_for, may_refuse

OPERATORS = [*sorted(FOLDED), "LSTM", "GRU", "RNN", "Relu", "Softmax", "ReduceMax"]
ATTRIBUTES = {
    **dict.fromkeys(["axis", "keepdims", "layout", "transA", "transB", "allowzero"], (0, 1, -1)),
    **dict.fromkeys(["input_forget", "linear_before_reset", "noop_with_empty_axes"], (0, 1)),
    **dict.fromkeys(["alpha", "beta", "clip"], (0.5, -0.5, 0.0)),
    **dict.fromkeys(["activation_alpha", "activation_beta"], ([0.5], [0.3, 0.6])),
    "activations": (["Relu"], ["HardSigmoid", "Softsign"], ["Sigmoid", "LeakyRelu", "Tanh"]),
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


def write_samples(folder: Path) -> Iterator[Path]:
    ours = {name: models()[name] for name in ("lstm", "language", "last")}
    ours["plain"] = lf.Sequential(lf.LSTM(3, 2, peephole="diagonal"), lf.GRU(2, 3), lf.Dense(3, 2))
    for name, model in ours.items():
        lf.to_onnx(model, path := folder / f"{name}.onnx")
        yield path
    torch.manual_seed(0)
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
            node.op_type = rng.choice(OPERATORS)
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
    x = input_for(model, (2, 3))
    x = np.arange(6).reshape(2, 3) % 2 if model.takes_tokens else x.astype(model.dtype)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        y = model(x)[0]
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, enable_fallback=0
        )
        feeds = {
            entry.name: np.zeros([n if isinstance(n, int) else 2 for n in entry.shape], model.dtype)
            for entry in session.get_inputs()
            if entry.name.startswith(("h0", "c0"))
        } | {"x": x, "lengths": np.full(2, 3, np.int32)}
        expected = session.run(None, {e.name: feeds[e.name] for e in session.get_inputs()})[0]
    except Exception:
        return
    # Sorted, as a recurrent node's own output has its axes in another order.
    if expected.size == y.size and np.isfinite(expected).all():
        np.testing.assert_allclose(np.sort(y, None), np.sort(expected, None), 1e-3, 1e-4)
