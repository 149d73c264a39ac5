"""This machine's cores, memory, speed and cache folder. Container limits are respected."""

import math
import os
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil
from rich.filesize import decimal

from drod._utils.errors import DrodError

_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CGROUP_CPU_QUOTAS = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
_WARM_UP = 3
_REPEATS = 21


def usable_cores() -> int:
    """Physical cores that this process may use, heeding its affinity and a container's CPU quota."""
    processors = os.cpu_count() or 1
    limits = [psutil.cpu_count(logical=False) or processors]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity() or ()) or processors)
    for paths in _CGROUP_CPU_QUOTAS:
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join(Path(path).read_text() for path in paths).split())
            limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS") and (own := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(own)
    return min(limits)


def require_memory(needed: int, what: str, hint: str, available: int | None = None) -> None:
    """Raise if `needed` bytes exceed the memory, before the operating system would kill the process."""
    available = memory_bytes() if available is None else available
    if needed > available:
        raise DrodError(
            f"{what} needs about {decimal(needed)} of memory, and there is {decimal(available)}. {hint}"
        )


def cache_folder() -> Path:
    return Path(os.environ.get("DROD_CACHE") or platformdirs.user_cache_dir("drod"))


def median_milliseconds(work: Callable[[], object]) -> float:
    """The time that one call of `work` takes, after a few to warm up."""
    seconds = timeit.repeat(work, repeat=_WARM_UP + _REPEATS, number=1)
    return 1000 * sorted(seconds[_WARM_UP:])[_REPEATS // 2]
