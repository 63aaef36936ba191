"""A case's model in lstmfast."""

import tempfile
from pathlib import Path
from typing import Any

import lstmfast as lf
from bench.cases.recurrent import BUILT_IN, GATES, STATES, Arrays, Case, make_ends, make_weights
from bench.contestants import equations


def recurrent_layer(case: Case) -> Any:
    options = {
        "peephole": case.peephole and "diagonal",
        "layer_norm": case.layer_norm,
        "proj_size": case.projection,
    }
    options = {name: value for name, value in options.items() if value}
    return getattr(lf, case.cell.upper())(
        case.shape.input,
        case.shape.hidden,
        case.shape.layers,
        bidirectional=case.bidirectional,
        return_sequences=case.mode != "fit" and case.pools != ("last",),
        dropout=case.dropout,
        recurrent_dropout=case.recurrent_dropout,
        dtype=case.dtype,
        backend=case.backend,
        parameters=make_weights(case),
        **options | ({"reset_after": False} if case.reset_before else {}),
    )


def _written_as_equations(case: Case) -> lf.CustomRNN:
    """Of a cell whose only weights are its two matrices and its bias."""
    features, hidden = case.shape.input, case.shape.hidden
    rows = GATES[case.cell] * hidden

    def step(x: lf.Symbol, *state: lf.Symbol) -> tuple:
        inputs = lf.Dense(features, rows)(x, name="ih")
        recurrent = lf.Dense(hidden, rows, bias=False)(state[0], name="hh")
        return equations.CELLS[case.cell](lf.ops, {}, inputs, recurrent, state)

    return with_weights(lf.CustomRNN(step, features, [hidden] * len(STATES[case.cell])), case)


def case_names(model: lf.Layer) -> dict[str, str]:
    """For each of the model's parameters, the name that cases give it."""
    if isinstance(model, lf.CustomRNN):
        return {
            "ih_weight_l0": "weight_ih_l0",
            "hh_weight_l0": "weight_hh_l0",
            "ih_bias_l0": "bias_l0",
        }
    if not isinstance(model, lf.Sequential):
        return {name: name for name in model.parameters()}
    ends = {lf.Embedding: "embedding_", lf.Dense: "head_"}
    return {
        f"{index}.{name}": "".join(ends[kind] for kind in ends if isinstance(layer, kind)) + name
        for index, layer in enumerate(model.layers)
        for name in layer.parameters()
    }


def with_weights(model: lf.Layer, case: Case) -> lf.Layer:
    weights: Arrays = make_weights(case) | make_ends(case)
    model.load_parameters({own: weights[name] for own, name in case_names(model).items()})
    return model


def _network(case: Case) -> lf.Layer:
    layers = [lf.Embedding(case.tokens, case.shape.input)] if case.tokens else []
    layers += [recurrent_layer(case)] if case.shape.layers else []
    if case.pools not in ((), ("last",)):
        width, way = case.input_size(case.shape.layers), ("forward", "both")[case.bidirectional]
        alone = {("mean",): lf.MeanPool(), ("max",): lf.MaxPool()}
        layers.append(alone.get(case.pools) or lf.JoinedPool(width, case.pools, direction=way))
    layers += [lf.Dense(case.head_size, case.outputs)] if case.outputs else []
    return with_weights(lf.Sequential(*layers), case)


def model_of(case: Case) -> lf.Layer:
    if case.interface == "equations" or case.cell not in BUILT_IN:
        return _written_as_equations(case)
    model = _network(case) if case.is_network else recurrent_layer(case)
    model = lf.quantize(model, case.precision) if case.precision in ("int16", "int8") else model
    if case.interface != "loaded":
        return model
    with tempfile.TemporaryDirectory() as folder:
        lf.save(model, path := Path(folder, "model.safetensors"))
        return lf.load(path)
