"""How many processors this process can keep busy."""

import math
import os
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable() -> int:
    """Those that it may run on, or fewer if a container's CPU quota would throttle that many threads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for group in _control_groups() if (quota := _quota(group))]
    return min([allowed, *quotas])


def _control_groups() -> list[Path]:
    """This process's group and all above it. A container often sees only its own, mounted as the top one."""
    try:
        lines = os.fsdecode(MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        return []
    groups = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all controllers
            tree = CGROUPS
        elif "cpu" in controllers.split(","):
            tree = CGROUPS / "cpu"
        else:
            continue
        own = Path(name.lstrip("/"))
        groups += [tree / part for part in (own, *own.parents)]
    return groups


def _quota(group: Path) -> int | None:
    """In whole processors, rounded up."""
    try:
        if (group / "cpu.max").exists():
            runtime, period = (group / "cpu.max").read_text().split()
        else:
            runtime, period = (group / "cpu.cfs_quota_us").read_text(), (group / "cpu.cfs_period_us").read_text()
    except OSError:
        return None
    if runtime.strip() in ("max", "-1"):
        return None
    return math.ceil(int(runtime) / int(period))
