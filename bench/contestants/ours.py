"""lstmfast through its public interface, in its default layout."""

import copy
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

import lstmfast as lf
from bench.cases.convlstm import FrameCase
from bench.cases.estimators import EstimatorCase, ForecastCase
from bench.cases.recurrent import LEARNING_RATE, STATES, Arrays, Case, make_data
from bench.cases.seq2seq import BEAM_WIDTH, PairsCase
from bench.cases.text import TEXT_CASE, Text
from bench.contestants import Variant
from bench.contestants.ours_files import file_variants as file_variants
from bench.contestants.ours_language import ctc_variants as ctc_variants
from bench.contestants.ours_language import generation_variants as generation_variants
from bench.contestants.ours_language import perplexity_variants as perplexity_variants
from bench.contestants.ours_models import case_names, model_of, recurrent_layer, with_weights
from bench.contestants.ours_networks import network_variants as network_variants
from bench.contestants.ours_parts import part_variants as part_variants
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


def _step(case: Case, model: Any, data: Arrays) -> Variant:
    names, x, place = STATES[case.cell], data["x"], int(bool(case.tokens))

    def state_of(rows: Any) -> Any:
        parts = tuple(data[name][:, rows] for name in names)
        own = parts if case.cell == "lstm" else parts[0]
        return (
            [own if k == place else None for k in range(len(model.layers))]
            if case.is_network
            else own
        )

    def results(y: np.ndarray, states: list[Any]) -> Arrays:
        states = [state[place] if case.is_network else state for state in states]
        parts = zip(*(state if case.cell == "lstm" else [state] for state in states), strict=True)
        found = {
            name: np.stack(part, 1).reshape(data[name].shape)
            for name, part in zip(names, parts, strict=True)
        }
        return found | ({"y": y.reshape(len(x), 1, -1)} if case.is_network else {})

    if case.interface == "call" or not (case.is_stream or case.interface == "step_many"):
        call = partial(model, x, state_of(slice(None)))
        return Variant(call, lambda out: results(out[0], [out[1]]))
    streams = [model.stream(state_of(row)) for row in range(len(x))]
    call = {
        "step_many": partial(lf.step_many, streams, x[:, 0]),
        "out=": partial(streams[0].step, x[0, 0], np.empty(model.output_size, case.dtype)),
    }.get(case.interface, partial(streams[0].step, x[0, 0]))
    return Variant(call, lambda y: results(y, [stream.state for stream in streams]))


def as_steps(y: np.ndarray) -> np.ndarray:
    """A pooled output as a sequence of one step."""
    return y.reshape(len(y), -1, y.shape[-1])


def _inference(case: Case, model: Any, data: Arrays) -> Variant:
    if case.is_step:
        return _step(case, model, data)
    if case.interface == "run":
        return Variant(partial(model.stream().run, data["x"][0]), lambda y: {"y": y[None]})
    arguments = data["x"], None, case.lengths()
    if case.interface == "list":
        arguments = ([x[:length] for x, length in zip(data["x"], case.lengths(), strict=True)],)
    return Variant(partial(model, *arguments), lambda out: {"y": as_steps(out[0])})


def _train(case: Case, model: Any, data: Arrays) -> Variant:
    x, lengths, rng = data["x"], case.lengths(), np.random.default_rng(0)
    dy = data["dy"][:, 0] if case.pools else data["dy"]

    def call() -> Any:
        y, _, backward = model.forward(
            x, None, lengths, rng, checkpoint=case.checkpoint, precision=case.precision
        )
        dx, _, grads = backward(dy)
        return y, dx, grads

    def results(output: Any) -> Arrays:
        y, dx, grads = output
        found = {name: grads[own] for own, name in case_names(model).items()}
        return found | {"y": as_steps(y)} | ({} if case.tokens else {"dx": dx})

    return Variant(call, results)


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
        precision=case.precision,
        shuffle=False,
        progress=False,
    )
    return Variant(call, lambda _: {"predictions": model(data["x"])[0]})


def variants(case: Case, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    build = {"inference": _inference, "train": _train, "fit": _fit}[case.mode]
    return {case.backend: build(case, model_of(case), make_data(case))}


def frame_variants(case: FrameCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    (x, targets), shape = case.frames(), case.shape
    options: dict[str, Any] = {"kernel_size": shape.kernel}
    lstm = lf.ConvLSTM(x.shape[2:], shape.hidden, shape.layers, **options)
    model = lf.Sequential(lstm, lf.Conv2D(lstm.output_shape, shape.channels, **options))
    model.load_parameters(weights := case.weights())

    def train() -> Arrays:
        model.load_parameters(weights)  # An update would make it pack them again.
        y, _, backward = model.forward(x)
        return backward(lf.losses.mse(y, targets)[1], input_grad=False)[2] | {"y": y}

    call = train if case.mode == "train" else lambda: {"y": model(x)[0]}
    return {"auto": Variant(call, dict)}


def character_model(text: Text, precision: str | None, threads: int) -> Variant:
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
        logits, state, backward = model.forward(x, state if position else None, precision=precision)
        _, dlogits = lf.losses.cross_entropy(logits, y)
        optimizer.step(backward(dlogits, input_grad=False)[2])

    def validate(_: None) -> Arrays:
        x, y = text.validation
        return {"loss": np.asarray(lf.losses.cross_entropy(model(x)[0], y)[0])}

    return Variant(step, validate)


def _as_the_peers_run(model: lf.Layer, network: Case, _: Any) -> Arrays:
    """Shows that the peers' network is the estimator's own."""
    model = with_weights(copy.deepcopy(model), network)
    y = as_steps(model(make_data(network)["x"], None, network.lengths())[0])
    return {"y": y[:, -1:] if network.pools else y}


def estimator_variants(case: EstimatorCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    fitted, data = case.job.fitted(), case.job.data(case.network.shape.batch)
    results = partial(_as_the_peers_run, fitted.model_, case.network)
    if case.mode == "fit":
        return {"auto": Variant(partial(case.job.estimator().fit, *data), results)}
    return {"auto": Variant(partial(fitted.predict, data[0]), results)}


def forecast_variants(case: ForecastCase, threads: int) -> dict[str, Variant]:
    from lstmfast.estimators import LSTMForecaster

    lf.set_num_threads(threads)
    histories = case.histories()
    fitted = LSTMForecaster(case.horizon, season=12, fine_tune=False).fit(histories[0])
    results = partial(_as_the_peers_run, fitted.model_, case.plain)
    return {"auto": Variant(partial(fitted.predict, histories), results)}


def seq2seq_variants(case: PairsCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    model, batches = case.model(), case.batches()
    optimizer = lf.Adam(model, lr=LEARNING_RATE)

    def search() -> list[Any]:
        decode = partial(model.decode, max_length=case.longest, beam_width=BEAM_WIDTH)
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
