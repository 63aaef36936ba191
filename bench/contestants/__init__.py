"""The contestants. Each module is imported only in its own process, and has

- `variants(case, threads)`: the ways it can do a case, by name;
- `version()`;
- for each other kind of case that it enters, the function that the case's `builder` names.

lstmfast and PyTorch also have `character_model(text, precision, threads)`, whose call is a
training step. PyTorch's stays in float32.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from bench.cases.recurrent import Arrays, Work

OURS, DROP_IN, ORT_INT8 = "lstmfast", "lstmfast.torch", "ort-int8"


class Variant(NamedTuple):
    call: Callable[[], Any]  # All that is timed.
    results: Callable[[Any], Arrays]  # A call's output in lstmfast's names and layout.
    context: Callable[[], AbstractContextManager] = nullcontext


def numbered(outputs: Iterable[Any]) -> Arrays:
    return {f"output {k}": np.asarray(output) for k, output in enumerate(outputs)}


class Contestant(NamedTuple):
    module: str
    package: str


CONTESTANTS = {
    OURS: Contestant("ours", "lstmfast"),
    DROP_IN: Contestant("accelerated", "torch"),
    "pytorch": Contestant("pytorch", "torch"),
    "ort": Contestant("ort", "onnxruntime"),
    "openvino": Contestant("vino", "openvino"),
    "jax": Contestant("xla", "jax"),
    ORT_INT8: Contestant("ort_int8", "onnxruntime"),
    "tract": Contestant("sonos_tract", "tract"),
}
PEERS = [name for name in CONTESTANTS if name not in (OURS, DROP_IN)]
FLOAT_PEERS = [name for name in PEERS if name != ORT_INT8]


def our_contestant(case: Work) -> str:
    """lstmfast's own process loads no other framework."""
    return DROP_IN if case.interface.startswith(("drop-in", "from_")) else OURS


def entrants(peers: Iterable[str], cases: Iterable[Work]) -> list[str]:
    """lstmfast, then those of the peers that can do any of the cases."""
    cases = list(cases)
    names = [*dict.fromkeys([OURS, *map(our_contestant, cases)])]
    names += [name for name in peers if any(name in case.peers for case in cases)]
    if missing := [name for name in names if not find_spec(CONTESTANTS[name].package)]:
        raise SystemExit(f"not installed: {', '.join(missing)}; run `make peers` or use --peers")
    return names
