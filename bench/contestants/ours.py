"""lstmfast through its public interface, in its default layout."""

from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

import lstmfast as lf
from bench.cases import LEARNING_RATE, STATES, Arrays, Case, make_data, make_weights
from bench.contestants import Variant
from bench.contestants.ours_language import ctc_variants as ctc_variants
from bench.contestants.ours_language import generation_variants as generation_variants
from bench.frames import FrameCase
from bench.pairs import BEAM_WIDTH, PairsCase
from bench.text import TEXT_CASE, Text
from lstmfast import _runtime


def version() -> str:
    return f"{lf.__version__} ({lf.get_config()['isa']})"


def blas() -> str:
    import scipy.linalg  # noqa: F401  Loads the BLAS that the blas backend calls.

    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    names = {f"{p['internal_api']} {p['version']} ({p.get('architecture')})" for p in pools}
    return ", ".join(sorted(names))


def multiply_add_limit(dtype: str) -> float:
    return max(_runtime.multiply_add_limit(dtype) for _ in range(3))


def recurrent_layer(case: Case) -> Any:
    options: dict[str, Any] = {}
    if case.peephole:
        options["peephole"] = "diagonal"
    if case.layer_norm:
        options["layer_norm"] = True
    layer = {"lstm": lf.LSTM, "gru": lf.GRU}[case.cell](
        case.shape.input,
        case.shape.hidden,
        case.shape.layers,
        bidirectional=case.bidirectional,
        return_sequences=case.mode != "fit",
        dropout=case.dropout,
        recurrent_dropout=case.recurrent_dropout,
        dtype=case.dtype,
        backend=case.backend,
        **options,
    )
    layer.load_parameters(make_weights(case))
    return lf.quantize(layer, case.precision) if case.precision else layer


def _step(case: Case, layer: Any, data: Arrays) -> Variant:
    def results(state: Any) -> Arrays:
        parts = zip(STATES[case.cell], state if case.cell == "lstm" else [state], strict=True)
        return {name: part.reshape(data[name].shape) for name, part in parts}

    x, parts = data["x"], [data[name] for name in STATES[case.cell]]
    if case.is_stream:
        parts = [part[:, 0] for part in parts]
    state = tuple(parts) if case.cell == "lstm" else parts[0]
    if not case.is_stream:
        return Variant(partial(layer, x, state), lambda out: results(out[1]))
    stream = layer.stream(state)
    return Variant(partial(stream.step, x[0, 0]), lambda _: results(stream.state))


def _inference(case: Case, layer: Any, data: Arrays) -> Variant:
    if case.is_step:
        return _step(case, layer, data)
    return Variant(partial(layer, data["x"], None, case.lengths()), lambda out: {"y": out[0]})


def _train(case: Case, layer: Any, data: Arrays) -> Variant:
    x, dy, lengths, rng = data["x"], data["dy"], case.lengths(), np.random.default_rng(0)

    def call() -> Any:
        y, _, backward = layer.forward(x, None, lengths, rng, checkpoint=case.checkpoint)
        dx, _, grads = backward(dy)
        return y, dx, grads

    return Variant(call, lambda out: {"y": out[0], "dx": out[1], **out[2]})


def _fit(case: Case, layer: Any, data: Arrays) -> Variant:
    head = lf.Dense(data["head"].shape[1], 1, bias=False, dtype=case.dtype, backend=case.backend)
    head.load_parameters({"weight": data["head"]})
    model = lf.Sequential(layer, head)
    call = partial(
        lf.fit,
        model,
        data["x"],
        data["targets"],
        loss="mse",
        optimizer=lf.Adam(model, lr=LEARNING_RATE),
        epochs=1,
        batch_size=case.shape.batch,
        shuffle=False,
        progress=False,
    )
    return Variant(call, lambda _: {"predictions": model(data["x"])[0]})


def variants(case: Case, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    build = {"inference": _inference, "train": _train, "fit": _fit}[case.mode]
    return {case.backend: build(case, recurrent_layer(case), make_data(case))}


def frame_variants(case: FrameCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    (x, targets), shape = case.frames(), case.shape
    options: dict[str, Any] = {"kernel_size": shape.kernel, "backend": case.backend}
    lstm = lf.ConvLSTM(x.shape[2:], shape.hidden, shape.layers, **options)
    model = lf.Sequential(lstm, lf.Conv2D(lstm.output_shape, shape.channels, **options))
    model.load_parameters(weights := case.weights())

    def train() -> Arrays:
        model.load_parameters(weights)  # An update would make it pack them again.
        y, _, backward = model.forward(x)
        return backward(lf.losses.mse(y, targets)[1], input_grad=False)[2] | {"y": y}

    call = train if case.mode == "train" else lambda: {"y": model(x)[0]}
    return {case.backend: Variant(call, dict)}


def character_model(text: Text, threads: int) -> Variant:
    lf.set_num_threads(threads)
    embedding, head = lf.Embedding(*text.embedding.shape), lf.Dense(*text.head.shape[::-1])
    embedding.load_parameters({"weight": text.embedding})
    head.load_parameters({"weight": text.head, "bias": text.head_bias})
    model = lf.Sequential(embedding, recurrent_layer(TEXT_CASE), head)
    optimizer = lf.Adam(model, lr=LEARNING_RATE)
    batches, state = cycle(enumerate(text.training)), None

    def step() -> None:
        nonlocal state
        position, (x, y) = next(batches)
        logits, state, backward = model.forward(x, state if position else None)
        _, dlogits = lf.losses.cross_entropy(logits, y)
        optimizer.step(backward(dlogits, input_grad=False)[2])

    def validate(_: None) -> Arrays:
        x, y = text.validation
        return {"loss": np.asarray(lf.losses.cross_entropy(model(x)[0], y)[0])}

    return Variant(step, validate)


def method_call(owner: Any, name: str, arguments: tuple, threads: int) -> Variant:
    lf.set_num_threads(threads)
    return Variant(partial(getattr(owner, name), *arguments), lambda _: {})


def seq2seq_variants(case: PairsCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    model, batches = lf.load(case.model_file), case.batches()
    optimizer = lf.Adam(model, lr=LEARNING_RATE)

    def search() -> list[Any]:
        decode = partial(model.decode, max_length=case.max_length, beam_width=BEAM_WIDTH)
        return [decode(own["x"], own["lengths"]).scores for own in batches]

    def step(x: Any, lengths: Any, y: Any, target_lengths: Any) -> Arrays:
        logits, _, backward = model.forward(
            x, None, lengths, targets=y, target_lengths=target_lengths
        )
        loss, gradient = lf.losses.cross_entropy(logits, *model.labels(y, target_lengths))
        optimizer.step(grads := backward(gradient, input_grad=False)[2])
        # These two come last in the backward pass, so they depend on all the rest.
        tables = {name: grads[name] for name in ("encoder.0.weight", "embedding_weight")}
        return {"loss": np.asarray(loss)} | tables

    if case.mode == "beam":
        return {"auto": Variant(search, lambda found: {"scores": np.concatenate(found)})}
    return {"auto": Variant(partial(step, **batches[0]), lambda results: results)}
