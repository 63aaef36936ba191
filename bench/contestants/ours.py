"""lstmfast through its public interface, in its default layout."""

from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

import lstmfast as lf
from bench.cases import LEARNING_RATE, STATES, Arrays, Case, make_data, make_weights
from bench.contestants import Variant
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
    return layer


def _inference(case: Case, layer: Any, data: Arrays) -> Variant:
    if not case.is_step:
        return Variant(partial(layer, data["x"], None, case.lengths()), lambda out: {"y": out[0]})

    def results(output: Any) -> Arrays:
        parts = output[1] if case.cell == "lstm" else [output[1]]
        return dict(zip(STATES[case.cell], parts, strict=True))

    state = (data["h"], data["c"]) if case.cell == "lstm" else data["h"]
    return Variant(partial(layer, data["x"], state), results)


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
