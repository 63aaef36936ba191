"""Running a function in a fresh interpreter, where it may fork, hang or be killed."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
PATIENCE_SECONDS = 60

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def started(function, *arguments, **environment):
    """The process that runs "module.function" of this folder. It ends with all its children."""
    module = function.rpartition(".")[0]
    # A hang ends with every thread's traceback, even if the tests themselves have been killed.
    watchdog = (
        "import faulthandler, signal; faulthandler.register(signal.SIGALRM, chain=True); "
        f"signal.alarm({PATIENCE_SECONDS})"
    )
    code = f"{watchdog}; import {module}; {function}(*{arguments!r})"
    paths = [str(TESTS), *map(os.path.abspath, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env={name: value for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(function, *arguments, **environment):
    """What the function printed. It must end without an error."""
    with started(function, *arguments, **environment) as process:
        output, _ = process.communicate(timeout=2 * PATIENCE_SECONDS)
    assert process.returncode == 0, output
    return output.strip()
