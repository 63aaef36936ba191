"""lstmfast's single parts."""

from functools import partial
from typing import Any

import numpy as np

import lstmfast as lf
from bench.cases.parts import CRF, DROPOUT, LAYERS, LOSSES, OPTIMIZERS, QUANTILE, RATE, PartCase
from bench.contestants import Variant, numbered


def _layer(case: PartCase, x: Any, y: Any, weight: Any = None) -> Variant:
    layer = {
        "softmax": lf.Softmax,
        "tanh": partial(lf.Activation, "tanh"),
        "dropout": partial(lf.Dropout, DROPOUT),
        "attention pool": partial(lf.AttentionPool, case.width, parameters={"query": weight}),
    }[case.name]()
    rng = np.random.default_rng(0)

    def call() -> tuple:
        output, _, backward = layer.forward(x, rng=rng)
        dx, _, grads = backward(y)
        return output, dx, *grads.values()

    return Variant(call, numbered)


def _crf(case: PartCase, x: Any, y: Any, weight: Any) -> Variant:
    ends = dict.fromkeys(["start", "end"], np.zeros(case.width))
    crf = lf.CRF(case.width, parameters={"transitions": weight, **ends})
    if case.name == "crf loss":
        return Variant(partial(crf.loss, x, y), lambda o: numbered([*o[:2], o[2]["transitions"]]))
    return Variant(partial(getattr(crf, case.name.split()[1]), x), lambda out: numbered([out]))


def _optimizer(case: PartCase) -> Variant:
    model = lf.LSTM(case.width, case.width, 2, parameters=(grads := case.weights()))
    kind = lf.Adam if case.name.startswith("adam") else lf.SGD
    optimizer = kind(model, lr=RATE, **OPTIMIZERS[case.name])
    return Variant(partial(optimizer.step, grads), lambda _: model.parameters())


def _variant(case: PartCase) -> Variant:
    if case.name in OPTIMIZERS:
        return _optimizer(case)
    data = case.data()
    if case.name in LOSSES:
        options = {"quantiles": QUANTILE} if case.name == "quantile" else {}
        return Variant(partial(getattr(lf.losses, case.name), *data.values(), **options), numbered)
    if case.name in (*LAYERS, *CRF):
        return (_crf if case.name in CRF else _layer)(case, **data)
    return Variant(partial(getattr(lf.ctc, case.name.split()[1]), data["x"]), numbered)


def part_variants(case: PartCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    return {"auto": _variant(case)}
