"""The verdict of a solution's own benchmark, made by that benchmark's rule, and the reason for a rejection."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.model.endings import Skip
from opcheck.model.raised import Raised
from opcheck.suites.audit.base import load, pair_of, restart_the_timeout, room_for_the_problem
from opcheck.suites.audit.draws import Draw, drawn_inputs, largest_tensor
from opcheck.suites.audit.facts import Facts
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats import problem_of
from opcheck.suites.audit.formats.base import other_outline
from opcheck.suites.audit.judge import worst_element
from opcheck.suites.audit.models import AS_BUILT, differently_made, finish, forward, problem_model, solution_model
from opcheck.suites.audit.references import kept_or_computed, tf32_convolutions
from opcheck.support.tensors import tensors_in
from opcheck.workers.subject import Subject

ACCEPTED, REJECTED = "accepted", "rejected"
DRAWS = 5  # over all the workloads, and at least one for each
REPEATS = 16  # of a draw on which the solution's results vary

VARIES = "The same call gives another result when it is repeated, so it may have a race."
PROBLEM_IN_TF32 = (
    "That rejection is false: here the problem's own convolutions run in TF32. Against float32 it is accepted."
)
RANDOM = "The problem is random, so opcheck compares distributions."


@dataclass(frozen=True)
class Verdict:
    word: str = ""  # empty if the benchmark's check cannot run here
    reason: str = ""
    cause: str = ""  # of the difference that it objects to, if that is known
    draw: Draw | None = None  # whose result it objects to
    made_otherwise: tuple[str, ...] = ()  # the weights that the same seed gives other values


def draws_of(known: Facts) -> list[Draw]:
    starts = [Draw(workload=index) for index in known.fitting] or [known.main]
    return [each._replace(seed=seed) for seed in range(-(-DRAWS // len(starts))) for each in starts]


def verdict_on(draws: Sequence[Draw], is_random: bool, subject: Subject) -> Iterator[Verdict]:
    pair, device = pair_of(subject.spec), subject.device
    try:
        load(solution_model, pair, device)
        largest = max(draws, key=functools.partial(largest_tensor, pair))
        with room_for_the_problem(pair, device, largest), tf32_convolutions(True):  # as torch has it by default
            rejection = next(filter(None, (_rejection(pair, device, draw, is_random) for draw in draws)), None)
        if rejection:
            names = differently_made(solution_model(pair, device, AS_BUILT), problem_model(pair, device, AS_BUILT))
            rejection = replace(rejection, made_otherwise=tuple(names))
    except Skip:
        yield Verdict()
    except (Exception, SystemExit) as error:
        raised = Raised.of(error)
        yield Verdict() if raised.out_of_memory else Verdict(REJECTED, f"it raises {raised.text.splitlines()[0]}")
    else:
        yield rejection or Verdict(ACCEPTED)


def _rejection(pair: Pair, device: str, draw: Draw, is_random: bool) -> Verdict | None:
    inputs = functools.partial(drawn_inputs, pair, device, draw)

    def solved() -> Any:
        restart_the_timeout()
        output = forward(solution_model(pair, device, AS_BUILT), inputs())
        finish(device)  # as the benchmarks do, which also waits for other streams
        return output

    def expected() -> dict[str, torch.Tensor]:
        restart_the_timeout()
        return kept_or_computed(pair, device, draw, inputs()).results

    got = solved()
    objection = functools.partial(problem_of(pair).objection, draw.workload, device, got, expected, inputs)
    if not (reason := objection()):
        return None
    if is_random:
        return Verdict(REJECTED, reason, RANDOM, draw._replace(random=True))
    with tf32_convolutions(False):
        if not objection():
            return Verdict(REJECTED, reason, PROBLEM_IN_TF32, draw)
    first = {name: each.clone() for name, each in tensors_in(got).items()}  # it may use its buffer again
    if _differ(first, tensors_in(solved())):
        return Verdict(REJECTED, reason, VARIES, draw._replace(repeats=REPEATS))
    return Verdict(REJECTED, reason, "", draw)


def _differ(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    """By more than the order of atomic sums explains."""
    pairs = zip(first.values(), second.values())
    return bool(other_outline(first, second)) or any(worst_element(*pair)[1] > 1 for pair in pairs)
