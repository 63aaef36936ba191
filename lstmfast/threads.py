"""How many threads a call may use."""

import math
import os
import re
import sys
from collections.abc import Iterator

from . import _runtime
from .checks import check_count

MAX_THREADS = 1024
STACK_VARIABLES = ("OMP_STACKSIZE", "OMP_STACKSIZE_ALL", "GOMP_STACKSIZE", "KMP_STACKSIZE")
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
    # Rounded down: a team that outruns its quota is frozen for the rest of the period.
    return max(1, math.floor(min([len(usable_cores()), MAX_THREADS, *cpu_quotas()])))


def usable_cores() -> set[int]:
    """Where OpenMP binds threads, it has narrowed this one's affinity to the first of them."""
    if bound := _runtime.bound_cores():
        return bound
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def worker_stack_bytes() -> int:
    """The largest stack that the environment asks OpenMP to give its threads, or 0."""
    sizes = [0]
    for name in STACK_VARIABLES:
        if size := re.fullmatch(r"\s*\+?(\d+)\s*([bkmgt]?)b?\s*", os.environ.get(name, "").lower()):
            sizes.append(int(size[1]) * 1024 ** "bkmgt".index(size[2] or "k"))
    return min(max(sizes), sys.maxsize)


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
            # Some kernels list a mount's controllers in another order than its name has them.
            names = (controllers, ",".join(sorted(controllers.split(","))), "cpu")
            mount = next(filter(os.path.isdir, (os.path.join(root, name) for name in names)), root)
            for depth in range(len(steps)):
                yield os.path.join(mount, *steps[1 : depth + 1])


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


_runtime.start(
    was_forked=_inherited_by_fork(),
    waits_passively=os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive",
    stack_bytes=worker_stack_bytes(),
)
set_num_threads(default_thread_count())
