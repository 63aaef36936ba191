"""The modules of pytorch_modules.py in lstmfast: imported, or written again with their weights."""

import os
from functools import partial
from typing import Any

import numpy as np

import lstmfast as lf
from bench.cases.modules import ModuleCase
from bench.cases.recurrent import Arrays
from bench.contestants import Variant, numbered, pytorch_modules
from bench.contestants.pytorch_modules import CLASSES, KERNEL, TOKENS, Branching
from lstmfast import ops


def _from_symbols(case: ModuleCase, module: Branching) -> lf.Graph:
    def imported(name: str, h: lf.Symbol) -> lf.Symbol:
        return lf.from_torch(getattr(module, name))(h)

    x = lf.Input((None, case.input), name="x")
    ids = lf.Input((None,), name="ids", dtype="int64")
    conv = lf.Conv1D(case.input, case.hidden, KERNEL, padding=KERNEL // 2)
    conv.load_parameters({name: w.numpy() for name, w in module.conv.state_dict().items()})
    h = imported("first", ops.concatenate([ops.relu(conv(x)), imported("embedding", ids)]))
    h = lf.LayerNorm(case.hidden)(h + imported("second", h))
    heads = {"tags": imported("tags", h), "label": imported("label", ops.mean(h, axis=1))}
    return lf.Graph([x, ids], heads)


def _from_keras(case: ModuleCase, module: Branching) -> lf.Graph:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    def loaded(name: str, layer: Any, h: Any) -> Any:
        y, weights = layer(h), [w.numpy().T for w in getattr(module, name).state_dict().values()]
        if isinstance(layer, layers.LSTM):
            weights[2:] = [weights[2] + weights[3]]
        layer.set_weights([weights[0].T] if isinstance(layer, layers.Embedding) else weights)
        return y

    x = keras.Input((None, case.input), name="x")
    ids = keras.Input((None,), dtype="int64", name="ids")
    filtered = loaded("conv", layers.Conv1D(case.hidden, KERNEL, 1, "same", activation="relu"), x)
    embedded = loaded("embedding", layers.Embedding(TOKENS, case.input), ids)
    lstm = partial(layers.LSTM, case.hidden, return_sequences=True)
    h = loaded("first", lstm(), layers.Concatenate()([filtered, embedded]))
    h = layers.LayerNormalization(epsilon=module.norm.eps)(h + loaded("second", lstm(), h))
    tags = loaded("tags", layers.Dense(CLASSES), h)
    label = loaded("label", layers.Dense(CLASSES), layers.GlobalAveragePooling1D()(h))
    return lf.from_keras(keras.Model([x, ids], [tags, label]))


def _model(case: ModuleCase) -> lf.Graph:
    module = pytorch_modules.module_of(case)
    if case.interface == "from_torch":
        return lf.from_torch(module, example=(*pytorch_modules.inputs_of(case).values(),))
    if case.interface == "from_onnx":
        return lf.from_onnx(pytorch_modules.exported(case)[0], state={})
    return (_from_keras if case.interface == "from_keras" else _from_symbols)(case, module)


def module_case_variants(case: ModuleCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    model = _model(case)
    inputs = {name: x.numpy() for name, x in pytorch_modules.inputs_of(case).items()}
    x = inputs if len(inputs) > 1 else inputs["x"]

    def listed(y: Any) -> list[np.ndarray]:
        return [*y.values()] if isinstance(y, dict) else [y]

    if case.mode == "inference":
        return {"auto": Variant(partial(model, x), lambda output: numbered(listed(output[0])))}
    gradients = [pytorch_modules.gradient_of(y) for y in listed(model(x)[0])]
    dy = dict(zip(model.outputs, gradients, strict=True)) if gradients[1:] else gradients[0]

    def call() -> tuple:
        y, _, backward = model.forward(x)
        return y, backward(dy)[0]

    def results(output: tuple) -> Arrays:
        y, dx = output
        return numbered([*listed(y), dx["x"] if isinstance(dx, dict) else dx])

    return {"auto": Variant(call, results)}
