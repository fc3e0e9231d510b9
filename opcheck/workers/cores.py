"""How many cores a run may use."""

from __future__ import annotations

import os

import psutil

from opcheck.workers.limits import LEAST_MEMORY

MOST_JOBS = 4  # one process draws the calls and records the outcomes, and keeps no more workers busy
SECONDS_TO_LOOK = 0.05


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs(device: str | None) -> int:
    """The free cores, of this process's share under xdist. Workers on one GPU only take turns, so it gets one."""
    share = usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if share < 2 or not str(device or "cpu").startswith("cpu"):
        return 1
    free = round(sum(1 - busy / 100 for busy in psutil.cpu_percent(SECONDS_TO_LOOK, percpu=True)))
    return max(min(share, free, MOST_JOBS, psutil.virtual_memory().available // LEAST_MEMORY), 1)
