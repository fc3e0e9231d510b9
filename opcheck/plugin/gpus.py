"""Sharing GPUs among xdist's workers. It asks nvidia-smi, since a process that asks CUDA keeps memory on the GPU."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from dataclasses import dataclass

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    free_gib: float | None  # unknown for a MIG slice, and where memory is shared with the CPU


def visible() -> list[Gpu]:
    installed = _installed()
    if VISIBLE not in os.environ:
        return [Gpu(index, free) for index, _, free in installed]
    gpus = []
    for name in map(str.strip, os.environ[VISIBLE].split(",")):
        found = [free for index, uuid, free in installed if name == index or (name and uuid.startswith(name))]
        if not found and not name.startswith("MIG-"):
            break  # as CUDA does, at the first name that it does not know
        gpus.append(Gpu(name, found[0] if found else None))
    return gpus


def room_for_workers(gib_each: float) -> int | None:
    """How many workers fit, or None if no GPU sets a limit. They are dealt out evenly, so the fullest GPU decides."""
    gpus = visible()
    free = [gpu.free_gib for gpu in gpus if gpu.free_gib is not None]
    return max(len(gpus) * int(min(free) // gib_each), 1) if free else None


@functools.cache
def spread() -> None:
    """Put this worker's GPU first, so that `cuda` means that one. The others stay visible, for tests that need two."""
    number = re.fullmatch(r"\D*(\d+)", os.environ.get("PYTEST_XDIST_WORKER", ""))
    if number and len(names := [gpu.name for gpu in visible()]) > 1:
        first = int(number[1]) % len(names)
        os.environ[VISIBLE] = ",".join(names[first:] + names[:first])


def _installed() -> list[tuple[str, str, float | None]]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(\d+), *([^,]+), *(.*?)\s*$", answer, re.MULTILINE)
    return [(index, uuid, int(mib) / 1024 if mib.isdigit() else None) for index, uuid, mib in rows]
