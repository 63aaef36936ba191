"""The networks of bench/cases/networks.py in lstmfast."""

from functools import partial
from typing import Any

import lstmfast as lf
from bench.cases.networks import NetworkCase
from bench.cases.recurrent import LEARNING_RATE, Arrays
from bench.contestants import Variant


def network_of(case: NetworkCase) -> lf.Layer:
    """A link's parameters start with its index."""
    links, layers = case.links(), []
    for index, link in enumerate(links):
        layers.append(layer := getattr(lf, link.kind)(*link.arguments, **link.options or {}))
        shapes = {name: array.shape for name, array in layer.parameters().items()}
        layer.load_parameters(case.weights(index, shapes))
    if not any(link.is_residual for link in links):
        return lf.Sequential(layers)
    y = x = lf.Input((None, case.input))
    for index, (link, layer) in enumerate(zip(links, layers, strict=True)):
        y = y + layer(y, name=str(index)) if link.is_residual else layer(y, name=str(index))
    return lf.Graph(x, y)


def network_variants(case: NetworkCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    model, x = network_of(case), case.x()
    if case.mode == "inference":
        return {"auto": Variant(partial(model, x), lambda output: {"y": output[0]})}
    dy = case.numbers("dy", model(x)[0].shape)
    optimizer = lf.Adam(model, lr=LEARNING_RATE) if case.mode == "update" else None

    def call() -> tuple:
        y, _, backward = model.forward(x)
        if optimizer is None:
            dx, _, grads = backward(dy)
            return y, grads | {"dx": dx}
        grads = backward(lf.losses.mse(y, dy)[1], input_grad=False, state_grad=False)[2]
        optimizer.step(grads)
        return y, grads

    def results(output: Any) -> Arrays:
        return {"y": output[0]} | {k: own for k, own in output[1].items() if "running" not in k}

    return {"auto": Variant(call, results)}
