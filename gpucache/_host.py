"""How much of this machine the process may use."""

import math
import os
from pathlib import Path


def usable_cpus() -> int:
    """The cores that affinity and the container's quota allow."""
    return _share_of_cpus(1)


def cpus_per_rank() -> int:
    """This rank's share of the cores, when several ranks run on the host."""
    names = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    for name in names:
        ranks = os.environ.get(name, "")
        if ranks.isdigit():
            return _share_of_cpus(max(int(ranks), 1))
    return _share_of_cpus(1)


def _share_of_cpus(ranks: int) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(allowed, cpu_quota()) / ranks))


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The container's limit in cores, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join((cgroup / name).read_text() for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return quota / period
    return math.inf
