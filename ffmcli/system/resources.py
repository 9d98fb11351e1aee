"""The CPU and memory limits of this process, including those of a container."""

import ctypes
import math
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from ffmcli.errors import UsageError

_UNITS = "BKMGT"
_M_ARENA_MAX, _ARENA_BYTES = -8, 64 << 20  # glibc's mallopt parameter, and an arena's mapping
_STATM_FIELDS = "size", "resident", "shared", "text", "lib", "data"
_PROCESS_CGROUP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_core_count() -> int:
    """Return the number of cores that the affinity mask and the container's CPU quota allow."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([core_count, *_read_cpu_quotas()])


def resolve_thread_count(requested: int | None) -> int:
    """Return `requested` capped at the core count, or the core count if it is None."""
    return min(requested or sys.maxsize, get_core_count())


def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limit and the address space, in bytes.

    The first two include what the process already holds. So the last is the free address space plus
    the resident data, which leaves out libraries, stacks and allocators' unused reservations.
    """
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 or 8 << 30
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_memory_quotas()]
    if free_bytes := get_free_address_space():
        limits.append(free_bytes + _read_statm("resident") - _read_statm("shared"))
    return min(limits)


def get_free_address_space() -> int | None:
    """Return the bytes that `ulimit -v` and `ulimit -d` still allow, or None if neither is set.

    These limits count every mapping, even one whose pages are never written.
    """
    if sys.platform == "win32":
        return None
    import resource

    free_sizes = [
        max(limit - _read_statm(field), 1)
        for limit_type, field in ((resource.RLIMIT_AS, "size"), (resource.RLIMIT_DATA, "data"))
        if (limit := resource.getrlimit(limit_type)[0]) != resource.RLIM_INFINITY
    ]
    return min(free_sizes, default=None)


def _read_statm(field: str) -> int:
    """Return a field of Linux's /proc/self/statm in bytes, or 0 on a system without it."""
    with suppress(OSError):
        page_counts = Path("/proc/self/statm").read_text().split()
        return int(page_counts[_STATM_FIELDS.index(field)]) * os.sysconf("SC_PAGE_SIZE")
    return 0


@cache
def limit_malloc_arenas() -> None:
    """Keep glibc's arenas to a sixteenth of a limited address space.

    By default each thread maps a separate arena, so 64 threads would take 4 GB.
    """
    free_bytes = get_free_address_space() if sys.platform == "linux" else None
    if free_bytes and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, min(max(free_bytes // (16 * _ARENA_BYTES), 1), 8 * get_core_count()))


@cache
def retain_freed_memory() -> None:
    """Make glibc reuse freed chunk buffers instead of returning them to the operating system.

    Freeing a block of this size raises the trim threshold to twice the size (see mallopt(3)). That
    reduces the time to read a file by a fifth.
    """
    bytes(12 << 20)


def release_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def parse_size(text: str) -> int:
    """Return the number of bytes in a size such as `256M` or `1.5GB`."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise UsageError(f"'{text}' is not a size; write it like 256M or 4G")
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2] or "B"))


def format_size(size: float) -> str:
    """Format `size`, in bytes, with a unit such as MB."""
    power = min(int(math.log(max(size, 1), 1024)), len(_UNITS) - 1)
    return f"{size / 1024**power:,.1f} {_UNITS[power]}B" if power else f"{size:.0f} B"


@cache
def _read_cpu_quotas() -> list[int]:
    quotas, periods = (
        _read_cgroup_values(f"cpu.cfs_{name}_us", "cpu") for name in ("quota", "period")
    )
    pairs = [value.split() for value in _read_cgroup_values("cpu.max")] + [
        [quota, period] for quota, period in zip(quotas, periods, strict=False)
    ]
    return [
        math.ceil(int(pair[0]) / int(pair[1]))
        for pair in pairs
        if len(pair) == 2 and pair[0].isdigit()
    ]


@cache
def _read_memory_quotas() -> list[int]:
    values = _read_cgroup_values("memory.max") + _read_cgroup_values(
        "memory.limit_in_bytes", "memory"
    )
    return [int(value) for value in values if value.isdigit()]


def _read_cgroup_values(name: str, controller: str = "") -> list[str]:
    """Return the contents of the control file `name` in this process's cgroup and its ancestors.

    Cgroups v1 has one hierarchy per `controller`; v2 has a single one, selected by an empty string.
    """
    values, group = [], PurePosixPath(".")
    with suppress(OSError):
        for line in _PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
    for directory in (group, *group.parents):
        with suppress(OSError):
            values.append((_CGROUP_ROOT / controller / directory / name).read_text().strip())
    return values
