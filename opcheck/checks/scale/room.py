"""The memory and the time that a large case may take."""

from __future__ import annotations

import contextlib
import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.checks.scale.locks import PLACES, take_places
from opcheck.model.endings import Skip
from opcheck.model.kinds import SkipKind
from opcheck.model.raised import Raised
from opcheck.support.clock import busy_seconds
from opcheck.support.gpu_memory import taking_at_most
from opcheck.trial.trial import Trial

GPU_SHARE = 2 / 3  # of the memory that is free when the case begins
MOST_WITHOUT_A_TURN = 2**26  # elements of one tensor, which is less than a CUDA context takes
BYTES_FOR_EACH_ELEMENT = 32  # of the largest tensor: eight like it in float32, for inputs, results and scratch
WAIT_SECONDS = 120  # for the large cases of other processes


def too_large(what: str, why: str) -> Skip:
    return Skip(f"{what} {why}", SkipKind.TOO_LARGE)


def require_within_ceiling(trial: Trial, elements: int, what: str, default: float = float("inf")) -> None:
    if elements > (trial.spec.max_elements_at_scale or default):
        raise too_large(what, "would be past max_elements")


@contextlib.contextmanager
def room_for(elements: int, what: str, device: str) -> Iterator[None]:
    """For tensors of so many elements. Running out of memory inside is a skip that names `what`."""
    takes_turns = device.startswith("cuda") and elements > MOST_WITHOUT_A_TURN
    with _share_of_the_gpu(elements, what, device) if takes_turns else contextlib.nullcontext():
        try:
            yield
        except Exception as error:
            if Raised.of(error).out_of_memory:
                traceback.clear_frames(error.__traceback__)  # or they would keep the large tensors
                raise too_large(what, "would not fit in memory") from None
            raise


@contextlib.contextmanager
def _share_of_the_gpu(elements: int, what: str, device: str) -> Iterator[None]:
    """Processes take turns, so that all of them together keep to the share."""
    gpu = torch.cuda.get_device_properties(device)
    places = math.ceil(PLACES * elements * BYTES_FOR_EACH_ELEMENT / (GPU_SHARE * gpu.total_memory))
    try:
        give_back = take_places(str(gpu.uuid), places, WAIT_SECONDS)
    except TimeoutError:
        raise too_large(what, "had to wait too long for the GPU's memory") from None
    try:
        with taking_at_most(GPU_SHARE, device):
            yield
    finally:
        torch.cuda.synchronize(device)  # after a device error this raises, and the places stay taken with the memory
        give_back()


def seconds_of(run: Callable[[], Any], device: str) -> float:
    start = busy_seconds()
    run()
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return busy_seconds() - start


def require_quick_enough(run: Callable[[int], Any], amounts: Sequence[int], what: str, device: str) -> None:
    """Run all but the last of some rising amounts, for as long as each shows that the next would be quick."""
    limit = 0.5 if device == "cpu" else 10.0

    def timed(amount: int) -> float:
        return seconds_of(lambda: run(amount), device)

    overhead = timed(amounts[0]) if len(amounts) > 2 else 0
    for amount, following in itertools.pairwise(amounts[1:]):
        # Twice if need be, since the first run may have built a kernel.
        if all((timed(amount) - overhead) * following / amount > limit for _ in range(2)):
            raise too_large(what, "would take too long")
