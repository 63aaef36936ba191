"""A whole ONNX file in lstmfast, or the estimator that it was exported from."""

from functools import partial
from typing import Any

import numpy as np

import lstmfast as lf
from bench.cases.files import FileCase
from bench.cases.recurrent import Arrays
from bench.contestants import Variant


def _session(case: FileCase) -> Variant:
    constants = {name: np.array(value) for name, value in case.options.get("constants", {}).items()}
    run = lf.onnx.InferenceSession(case.file).run
    return Variant(partial(run, None, case.inputs() | constants), case.compared)


def _prediction(case: FileCase) -> Variant:
    estimator, texts = lf.load(case.estimator), case.folder / "texts.txt"
    X = texts.read_text().splitlines() if texts.exists() else case.inputs()["x"]
    predict = getattr(estimator, "predict_proba", estimator.predict)
    return Variant(partial(predict, X), lambda y: case.compared([y]))


def _stepping(case: FileCase, streams: list[Any], inputs: Arrays) -> partial:
    call = streams[0].step
    if case.interface == "step_many":
        inputs = {name: np.stack([array] * case.streams) for name, array in inputs.items()}
        call = partial(lf.step_many, streams)
    return partial(call, inputs if len(inputs) > 1 else inputs.popitem()[1])


def _estimator_streams(case: FileCase) -> Variant:
    estimator = lf.load(case.estimator)
    streams = [estimator.stream() for _ in range(case.streams)]
    call = _stepping(case, streams, {"x": case.inputs()["x"][0, 0]})
    return Variant(call, lambda y: case.compared([np.ravel(y)[-1:]]))


def _graph_streams(case: FileCase) -> Variant:
    graph = lf.from_onnx(case.file, **case.options)
    graph = lf.quantize(graph, case.precision) if case.precision else graph
    streams, inputs = [graph.stream() for _ in range(case.streams)], case.inputs()

    def by_name(names: Any, arrays: Any) -> Arrays:
        return arrays if len(names) > 1 else dict.fromkeys(names, arrays)

    def results(y: Any) -> Arrays:
        state, found = by_name(graph.states, streams[-1].state), by_name(graph.outputs, y)
        if case.interface == "step_many":
            found = {name: stacked[-1] for name, stacked in found.items()}
        found |= {after: state[before] for after, before in case.options.get("state", {}).items()}
        outputs = lf.onnx.InferenceSession(case.file).get_outputs()
        return case.compared(found[output.name] for output in outputs)

    return Variant(_stepping(case, streams, {name: inputs[name] for name in graph.inputs}), results)


def file_variants(case: FileCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    streams = _estimator_streams if case.estimator else _graph_streams
    return {
        "auto": {"session": _session, "predict": _prediction}.get(case.interface, streams)(case)
    }
