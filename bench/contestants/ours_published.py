"""A whole ONNX file in lstmfast, through a session or a stream."""

from functools import partial

import numpy as np

import lstmfast as lf
from bench.contestants import Variant, numbered
from bench.published_cases import PublishedCase


def published_variants(case: PublishedCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    entry, inputs, session = case.entry, case.inputs(), lf.onnx.InferenceSession(case.file)
    if case.interface == "session":
        inputs |= {name: np.array(value) for name, value in entry["constants"].items()}
        return {"run": Variant(partial(session.run, None, inputs), numbered)}

    graph = lf.from_onnx(case.file, state=entry["state"], constants=entry["constants"])
    stream, x = graph.stream(), {name: inputs[name] for name in graph.inputs}

    def by_name(names, arrays) -> dict:
        return arrays if len(names) > 1 else dict.fromkeys(names, arrays)

    def results(y) -> dict:
        state = by_name(graph.states, stream.state)
        found = by_name(graph.outputs, y) | {k: state[v] for k, v in entry["state"].items()}
        return numbered(found[output.name] for output in session.get_outputs())

    return {"step": Variant(partial(stream.step, x if len(x) > 1 else x.popitem()[1]), results)}
