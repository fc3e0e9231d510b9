"""How many cases run side by side, where the user has not said."""

from __future__ import annotations

import os

import torch

from opcheck.workers.lanes import usable_cores
from opcheck.workers.limits import memory_for_each

MOST_JOBS = 4  # outcomes are recorded in order, so more would mostly wait
CORES_FOR_EACH_JOB = 4  # the rest are for the caller, the spare workers and the user's other work
# On the GPU, the contexts of a job and its spare take about 1 GiB, which must stay a small share. On the host, the jobs
# divide one limit among them, and each must still have room for a large example.
MEMORY_FOR_EACH_JOB = 8 * 2**30


def jobs_that_fit(device: str) -> int:
    """On a GPU, most of a run goes to compiling kernels and to waiting for results. Several workers overlap both."""
    # Asking for the free memory must not be what starts CUDA. xdist's workers have taken the cores already.
    if not device.startswith("cuda") or not torch.cuda.is_initialized() or "PYTEST_XDIST_WORKER" in os.environ:
        return 1
    free_on_the_gpu, _ = torch.cuda.mem_get_info(device)
    jobs = min(MOST_JOBS, usable_cores() // CORES_FOR_EACH_JOB, free_on_the_gpu // MEMORY_FOR_EACH_JOB)
    return next((count for count in range(jobs, 1, -1) if memory_for_each(count) >= MEMORY_FOR_EACH_JOB), 1)
