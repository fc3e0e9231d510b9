"""The problem's results. Those that are slow to compute are kept by the caller, and sent to each solution's worker.

They come from a process that has run no solution. A solution's worker gets copies, and sends none back.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opcheck.case import Dense
from opcheck.compat import version_of
from opcheck.suites.audit.base import load, pair_of, room_for_the_problem
from opcheck.suites.audit.draws import Draw, drawn_inputs
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.models import finish, forward, problem_model
from opcheck.support.tensors import tensors_in
from opcheck.trial.settings import global_settings
from opcheck.workers.subject import Subject

BYTES_PER_SECOND = 10**8  # at which a result gets to another worker's device
MOST_BYTES = 2**26  # for one problem


class Expected(NamedTuple):
    results: dict[str, torch.Tensor]
    written: frozenset[str]  # the inputs that the problem writes to


# By the draw and torch's settings, since a solution that turns TF32 on does so for the problem too.
Kept = dict[tuple[Draw, tuple[Any, ...]], tuple[dict[str, Dense], frozenset[str]]]

_received: Kept = {}


def computed(pair: Pair, device: str, draw: Draw, inputs: list[Any]) -> Expected:
    """Repro scripts embed this."""
    before = {name: version_of(tensor) for name, tensor in tensors_in(inputs, "input").items()}
    results = tensors_in(forward(problem_model(pair, device, draw.parameters), inputs), "output")
    written = [name for name, tensor in tensors_in(inputs, "input").items() if version_of(tensor) != before[name]]
    return Expected(results, frozenset(written))


def kept_or_computed(pair: Pair, device: str, draw: Draw, inputs: list[Any]) -> Expected:
    if (key := _key(draw)) not in _received:
        return computed(pair, device, draw, inputs)
    results, written = _received[key]
    return Expected({name: each.build(device) for name, each in results.items()}, written)


def _key(draw: Draw) -> tuple[Draw, tuple[Any, ...]]:
    return draw, tuple(get() for get, _ in global_settings().values())


@contextlib.contextmanager
def tf32_convolutions(is_on: bool) -> Iterator[None]:
    """It is set in the old way, which a problem or Inductor may read."""
    before = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = is_on
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before == "tf32"


def results_to_keep(benchmarks: Sequence[Draw], ours: Sequence[Draw], subject: Subject) -> Iterator[Kept]:
    """One at a time, for as long as they are quicker to send than to compute."""
    pair, device, room = pair_of(subject.spec), subject.device, MOST_BYTES
    not_worth_it: set[Draw] = set()
    for draws, settings in (benchmarks, tf32_convolutions(True)), (ours, contextlib.nullcontext()):
        with settings:
            for draw in draws:
                if draw.sizes_only in not_worth_it:
                    continue
                try:
                    (results, written), seconds = _timed(pair, device, draw)
                    size = sum(each.nbytes for each in results.values())
                    if size > min(room, seconds * BYTES_PER_SECOND):
                        not_worth_it.add(draw.sizes_only)
                        continue
                    room, copies = room - size, {name: Dense.of(each) for name, each in results.items()}
                except Exception:  # the draw's own case will meet it again, and say what it means
                    continue
                yield {_key(draw): (copies, written)}


def _timed(pair: Pair, device: str, draw: Draw) -> tuple[Expected, float]:
    load(problem_model, pair, device, draw.parameters)
    with room_for_the_problem(pair, device, draw):
        inputs = drawn_inputs(pair, device, draw)
        finish(device)
        start = time.perf_counter()
        expected = computed(pair, device, draw, inputs)
        finish(device)
        return expected, time.perf_counter() - start


def receive(kept: Kept, subject: Subject) -> Iterator[None]:
    _received.update(kept)
    yield
