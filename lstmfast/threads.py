"""How many threads a call may use."""

import math
import os
from collections.abc import Iterator

from . import _runtime
from .checks import check_count

MAX_THREADS = 1024
# In the flags of /proc/self/stat: the process was forked and has not called exec since.
FORKED_WITHOUT_EXEC = 0x40


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads. Small calls stay on the calling thread.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)
    """
    _runtime.set_thread_limit(check_count("the thread count", n, maximum=MAX_THREADS))


def get_num_threads() -> int:
    """The most threads that a call uses; always 1 in a build without OpenMP."""
    return _runtime.get_thread_limit()


def default_thread_count() -> int:
    """OMP_NUM_THREADS if it is set, and otherwise the cores that affinity and quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: a team that outruns its quota is frozen for the rest of the period.
    return max(1, math.floor(min([cores or 1, MAX_THREADS, *cpu_quotas()])))


def cpu_quotas(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> list[float]:
    """The limits, in cores, of this process's control groups (v1 or v2) and their ancestors."""
    quotas = []
    for folder in _cpu_groups(membership, root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(_read(f"{folder}/{name}") for name in files).split()
        if len(words) == 2 and words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _cpu_groups(membership: str, root: str) -> Iterator[str]:
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            steps = path.rstrip("/").split("/")
            for depth in range(len(steps)):
                yield os.path.join(root, controllers, *steps[1 : depth + 1])


def _read(path: str) -> str:
    """Empty where the system has no such file."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _inherited_by_fork() -> bool:
    """Another library may have used OpenMP in a parent that had not yet imported this one."""
    fields = _read("/proc/self/stat").rpartition(")")[2].split()
    return bool(fields) and bool(int(fields[6]) & FORKED_WITHOUT_EXEC)


_runtime.start(_inherited_by_fork())
set_num_threads(default_thread_count())
