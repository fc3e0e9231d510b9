"""How many cases a run has side by side, and how many solutions an audit has, unless the user says."""

from __future__ import annotations

import os

import psutil

from opcheck.support.cores import usable_cores
from opcheck.workers import gpus
from opcheck.workers.limits import LEAST_MEMORY

MOST_JOBS = 4  # one process draws the calls and records the outcomes, and keeps no more workers busy
GPU_GIB_FOR_EACH_JOB = 6  # its worker and a spare have a CUDA context each, and the rest is for large calls
MOST_LANES = 16
SECONDS_TO_LOOK = 0.05
CORES_FOR_A_SURE_JOB = 4  # a look may fall on another run's burst of builds, and must not slow this one to its end


def default_jobs(device: str | None) -> int:
    """The free cores that there is memory for, of this process's share under xdist."""
    sharers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if (share := usable_cores() // sharers) < 2:
        return 1
    free = round(sum(1 - busy / 100 for busy in psutil.cpu_percent(SECONDS_TO_LOOK, percpu=True)))
    return _with_room(min(share, max(free, share // CORES_FOR_A_SURE_JOB), MOST_JOBS), device, sharers)


def default_lanes(device: str) -> int:
    return _with_room(min(usable_cores(), MOST_LANES), device, sharers=1)


def _with_room(wanted: int, device: str | None, sharers: int) -> int:
    limits = [wanted, psutil.virtual_memory().available // LEAST_MEMORY]
    if not str(device or "cpu").startswith("cpu"):
        limits.append(gpus.room_on_each(GPU_GIB_FOR_EACH_JOB * sharers) or 1)
    return max(min(limits), 1)
