"""A whole ONNX file in lstmfast, through a session, a stream or many streams."""

from functools import partial

import numpy as np

import lstmfast as lf
from bench.cases.published import PublishedCase
from bench.contestants import Variant, numbered


def published_variants(case: PublishedCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    entry, inputs, session = case.entry, case.one_input(), lf.onnx.InferenceSession(case.file)
    if case.interface == "session":
        inputs |= {name: np.array(value) for name, value in entry["constants"].items()}
        return {"run": Variant(partial(session.run, None, inputs), numbered)}

    graph = lf.from_onnx(
        case.file, **{key: entry.get(key) for key in ("state", "time", "constants")}
    )
    graph = lf.quantize(graph, case.precision) if case.precision else graph
    streams = [graph.stream() for _ in range(case.streams)]
    x, call = {name: inputs[name] for name in graph.inputs}, streams[0].step
    if case.interface == "step_many":
        x = {name: np.stack([array] * case.streams) for name, array in x.items()}
        call = partial(lf.step_many, streams)

    def by_name(names, arrays) -> dict:
        return arrays if len(names) > 1 else dict.fromkeys(names, arrays)

    def results(y) -> dict:
        state, found = by_name(graph.states, streams[-1].state), by_name(graph.outputs, y)
        if case.interface == "step_many":
            found = {name: stacked[-1] for name, stacked in found.items()}
        found |= {after: state[before] for after, before in entry["state"].items()}
        return numbered(case.batched(own.name, found[own.name]) for own in session.get_outputs())

    return {"step": Variant(partial(call, x if len(x) > 1 else x.popitem()[1]), results)}
