"""What the checks of an audit share. Their tensors are too large for a case, which only says how to draw them."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Check, CostlyCheck, Failure, Needs, Option, RunCase
from opcheck.checks.scale.room import WAIT_SECONDS, room_for
from opcheck.compat.triton import before_interpreted_bfloat16, before_interpreted_blocks
from opcheck.model.outcome import Failed
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.suites.audit.draws import EXTREME_VALUES, OTHER_VALUES, Draw, largest_tensor, parameter_count
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.models import AS_BUILT, problem_forward, solution_forward
from opcheck.suites.audit.without_gpu import NeedsGpu, skipping_what_needs_a_gpu
from opcheck.support.interpreter import is_interpreted
from opcheck.workers import child
from opcheck.workers.messages import MoreTime

INTERPRETER_SECONDS = 30  # for one launch
PARAMETERS_PER_SECOND = 10**7  # a tenth of what one idle core draws


def scope_of(draw: Draw) -> Scope:
    if draw.values in EXTREME_VALUES:
        return Scope.EXTREME
    return (
        Scope.BEYOND if draw.small or draw.other else Scope.VALUES if draw.values or draw.parameters else Scope.EXAMPLE
    )


def spec_of(pair: Pair, name: str, strict: bool = False) -> Spec:
    op, reference = (functools.partial(each, tuple(pair)) for each in (solution_forward, problem_forward))
    return Spec(op, reference, name=name, strict=strict)


def pair_of(spec: Spec) -> Pair:
    assert isinstance(spec.op, functools.partial)
    return Pair(*spec.op.args[0])


def case_of(check: Check, draw: Draw) -> Case:
    return Case(check.name, (Call({}, {}),), {name: value for name, value in draw._asdict().items() if value})


def draw_of(case: Case) -> Draw:
    return Draw(**case.options)  # type: ignore[arg-type]


class AuditCheck(CostlyCheck):
    options = {
        "seed": Option(values=int),
        "values": Option(values=tuple(OTHER_VALUES)),
        "parameters": Option(),
        "small": Option(),
        "workload": Option(values=int),
        "other": Option(values=int),
        "random": Option(),
        "repeats": Option(values=int),
    }

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(own_inputs=True)

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure:
        return case, failed  # the cases come nearest first


def load(model: Callable[..., torch.nn.Module], pair: Pair, device: str, drawn: bool = AS_BUILT) -> torch.nn.Module:
    """Build `problem_model` or `solution_model`, with the time that its parameters take."""
    allow_seconds(parameter_count(pair) / PARAMETERS_PER_SECOND)
    with skipping_what_needs_a_gpu(device):
        return model(pair, device, drawn)


@contextlib.contextmanager
def room_for_the_problem(pair: Pair, device: str, draw: Draw) -> Iterator[None]:
    """On a GPU, a large problem waits for its turn. Load the solution first, or others would wait for its build."""
    elements = max(largest_tensor(pair, draw), parameter_count(pair))  # the tolerance rule widens weights too
    allow_seconds(WAIT_SECONDS + 10)
    with room_for(elements, "the problem", device), skipping_what_needs_a_gpu(device), _patience_with_the_interpreter():
        restart_the_timeout()
        yield


@contextlib.contextmanager
def _patience_with_the_interpreter() -> Iterator[None]:
    """A kernel that goes from block to block does not hang, though it may take too long to wait for."""
    launched = time.monotonic()

    def visit(is_first: bool) -> None:
        nonlocal launched
        launched = time.monotonic() if is_first else launched
        if time.monotonic() > launched + INTERPRETER_SECONDS:
            raise NeedsGpu(f"its kernel takes the interpreter over {INTERPRETER_SECONDS} seconds, so it needs a GPU")
        restart_the_timeout()

    def refuse() -> None:
        raise NeedsGpu("its kernel computes in bfloat16, which the interpreter cannot, so it needs a GPU")

    with contextlib.ExitStack() as watchers:
        if is_interpreted() and "triton" in sys.modules:
            watchers.enter_context(before_interpreted_blocks(visit))
            watchers.enter_context(before_interpreted_bfloat16(refuse))
        yield


def restart_the_timeout() -> None:
    """It holds for one forward, and a case has several."""
    allow_seconds(0)


def allow_seconds(seconds: float) -> None:
    if child.serving:
        child.tell(MoreTime(seconds))
