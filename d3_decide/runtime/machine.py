"""The cores and the memory that this process can really use."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from pathlib import Path


def default_threads() -> int:
    """Physical cores, within the affinity mask and the container's CPU quota."""
    if sys.platform == "linux":
        return linux_threads(os.sched_getaffinity(0))
    return _physical_cores()


def linux_threads(cpus: set[int], root: Path = Path("/")) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def usable_memory() -> int:
    """Bytes of RAM, within the container's limit."""
    if sys.platform == "win32":
        kilobytes = ctypes.c_uint64()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 or sys.maxsize  # some virtual machines do not say
    mount = Path("/sys/fs/cgroup")
    limits = [
        _read(file)
        for level in _cgroup_levels(Path("/"))
        for file in (mount / level / "memory.max", mount / "memory" / level / "memory.limit_in_bytes")
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def _cgroup_levels(root: Path) -> set[Path]:
    """This process's cgroups and their ancestors."""
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(root / "proc/self/cgroup").splitlines()}
    return {Path(), *groups, *(parent for group in groups for parent in group.parents)}


def _quotas(root: Path) -> list[int]:
    """Whole CPUs allowed by cgroups of version 1 or 2."""
    mount, quotas = root / "sys/fs/cgroup", []
    for level in _cgroup_levels(root):
        old = [_read(mount / "cpu" / level / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for pair in (_read(mount / level / "cpu.max").split(), old):
            if len(pair) == 2 and all(map(str.isdigit, pair)):
                quotas.append(int(pair[0]) // int(pair[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""


@cache
def _physical_cores() -> int:
    cores = 0
    if sys.platform == "darwin":
        # Performance cores only, where there are two kinds: a product waits for its slowest thread.
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        cores = int(next(iter(subprocess.run(command, capture_output=True, check=False).stdout.split()), 0))
    elif sys.platform == "win32":
        # SYSTEM_LOGICAL_PROCESSOR_INFORMATION on 64-bit Windows: a mask, a relation (0 is a core) and 20 more bytes.
        words, size = (ctypes.c_uint32 * 8192)(), ctypes.c_uint32(4 * 8192)
        if ctypes.windll.kernel32.GetLogicalProcessorInformation(words, ctypes.byref(size)):
            cores = words[2 : size.value // 4 : 8].count(0)
    return cores or os.cpu_count() or 1
