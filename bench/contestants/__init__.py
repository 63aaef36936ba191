"""The contestants. Each module is imported only in its own process, and has

- `variants(case, threads)`: the ways it can do a case, by name;
- `version()`.

lstmfast and PyTorch also have `character_model(text, threads)`, whose call is a training step.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

from bench.cases import Arrays, Case

OURS, DROP_IN = "lstmfast", "lstmfast.torch"


class Variant(NamedTuple):
    call: Callable[[], Any]  # All that is timed.
    results: Callable[[Any], Arrays]  # A call's output in lstmfast's names and layout.
    context: Callable[[], AbstractContextManager] = nullcontext


class Contestant(NamedTuple):
    module: str
    package: str
    enters: Callable[[Case], bool]


def _onnx_runs(case: Case) -> bool:
    plain = not (case.has_custom_cell or case.ragged)
    return plain and case.mode == "inference" and case.dtype == "float32"


CONTESTANTS = {
    OURS: Contestant("ours", "lstmfast", lambda case: True),
    DROP_IN: Contestant("accelerated", "torch", lambda case: not case.has_custom_cell),
    "pytorch": Contestant("pytorch", "torch", lambda case: True),
    "ort": Contestant("ort", "onnxruntime", _onnx_runs),
    "openvino": Contestant("vino", "openvino", _onnx_runs),
    "jax": Contestant("xla", "jax", lambda case: case.mode != "fit" and not case.ragged),
}
PEERS = [name for name in CONTESTANTS if name not in (OURS, DROP_IN)]


def entrants(peers: Iterable[str], cases: Iterable[Case]) -> list[str]:
    """lstmfast, then those of the peers that can do any of the cases."""
    cases = list(cases)
    names = [name for name in peers if any(map(CONTESTANTS[name].enters, cases))]
    if missing := [name for name in names if not find_spec(CONTESTANTS[name].package)]:
        raise SystemExit(f"not installed: {', '.join(missing)}; run `make peers` or use --peers")
    return [OURS, *names]
