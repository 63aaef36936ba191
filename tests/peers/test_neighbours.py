"""In one process with libraries that bring their own OpenMP runtime."""

from importlib.util import find_spec

import pytest
from processes import needs_linux, run

pytestmark = [pytest.mark.peer, needs_linux]


@pytest.mark.parametrize("library", ["torch", "sklearn"])
@pytest.mark.parametrize(
    "steps",
    [
        ["import lstmfast", "{}", "fork", "lstmfast", "{}", "fork"],
        ["{}", "fork", "import lstmfast", "fork", "lstmfast", "{}", "fork"],
    ],
    ids=["ours-first", "theirs-first"],
)
def test_either_import_order_works_and_forked_children_finish(library, steps):
    # The import itself takes seconds, and only the fresh process needs it.
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    steps = [step.format(library) for step in steps]
    run("hosts.in_order", *steps, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
