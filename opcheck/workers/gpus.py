"""Sharing GPUs among processes. It asks nvidia-smi, since a process that asks CUDA keeps memory on the GPU."""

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


@dataclass(frozen=True)
class _Card:
    index: str  # nvidia-smi's, which goes by the PCI bus
    uuid: str
    free_gib: float | None
    model: str


def visible() -> list[Gpu]:
    cards = _installed()
    # CUDA counts the fastest GPU first, so its ordinals are nvidia-smi's indices only among GPUs of one model.
    count_alike = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.model for card in cards}) == 1
    if VISIBLE not in os.environ:
        return [Gpu(card.index if count_alike else card.uuid, card.free_gib) for card in cards]
    gpus = []
    for name in map(str.strip, os.environ[VISIBLE].split(",")):
        found = [card for card in cards if name == card.index or (name and card.uuid.startswith(name))]
        if not found and not name.startswith("MIG-"):
            break  # as CUDA does, at the first name that it does not know
        candidates = cards if name.isdigit() and not count_alike else found
        gpus.append(Gpu(name, min((card.free_gib for card in candidates if card.free_gib is not None), default=None)))
    return gpus


def room_on_each(gib_each: float) -> int | None:
    """For how many users the fullest GPU has memory, or None if that is not known of any."""
    free = [gpu.free_gib for gpu in visible() if gpu.free_gib is not None]
    return int(min(free) // gib_each) if free else None


def room_for_workers(gib_each: float) -> int | None:
    """How many of xdist's workers fit, or None if no GPU sets a limit. They are dealt out evenly."""
    room = room_on_each(gib_each)
    return None if room is None else max(len(visible()) * room, 1)


@functools.cache
def spread() -> None:
    """Put this worker's GPU first, so that `cuda` means that one. The others stay visible, for tests that need two."""
    number = re.fullmatch(r"\D*(\d+)", os.environ.get("PYTEST_XDIST_WORKER", ""))
    if number and len(names := [gpu.name for gpu in visible()]) > 1:
        first = int(number[1]) % len(names)
        os.environ[VISIBLE] = ",".join(names[first:] + names[:first])


def _installed() -> list[_Card]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(\d+), *([^,]+), *([^,\n]*),? *(.*)$", answer, re.MULTILINE)
    return [_Card(index, uuid, int(mib) / 1024 if mib.isdigit() else None, model) for index, uuid, mib, model in rows]
