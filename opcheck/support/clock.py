"""The clock for work whose length decides how much more is done. Repro scripts embed it."""

from __future__ import annotations

import time

import torch


def busy_seconds() -> float:
    """This process's own time, which a busy machine does not stretch. With a GPU, the waits for that count too."""
    return time.monotonic() if torch.cuda.is_initialized() else time.process_time()
