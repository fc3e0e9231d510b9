"""Questions about one call, answered in a worker: is it valid, and does the op handle it?"""

from __future__ import annotations

import contextlib
import dis
import functools
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opcheck.case import Call, Case
from opcheck.checks.schema import undeclared_changes
from opcheck.checks.trial import Trial
from opcheck.compat import CustomOpWatcher, TorchDispatchMode
from opcheck.engine import Settings
from opcheck.engine.execute import Executor
from opcheck.engine.steps import reraise_if_users_interrupt
from opcheck.errors import UsageError
from opcheck.infer.example import Example
from opcheck.kinds import Fatal
from opcheck.outcome import Failed, Outcome, Raised, Skipped, is_torch_or_python
from opcheck.tensors import bits, inexact, tensors_in, widen
from opcheck.workers.limits import Died, Limits
from opcheck.workers.subject import Subject

INFERENCE_SHARE = 1 / 2  # of a time budget


@dataclass(frozen=True)
class Answer:
    raised: Raised | None = None
    finite: bool = True
    fatal: bool = False
    shapes: tuple[torch.Size, ...] = ()
    peak: int = 0  # elements of the largest tensor made
    steps: int = 0  # ops run
    fingerprint: int = 0  # of the results
    mutates: bool = False


@dataclass(frozen=True)
class Facts:
    """What the op does on the example."""

    raised: Raised | None = None
    mutated: list[str] = field(default_factory=list)
    stock: bool = False


class Prober:
    def __init__(self, example: Example, mutated: Sequence[str], settings: Settings) -> None:
        self.example, self.settings, self.has_reference = example, settings, example.reference is not None
        self.strict = False  # the reference refuses some input on purpose, so what it accepts is meant too
        self.partial = False  # the reference ignores an argument that the op needs, such as an output buffer
        self.stock = False
        self.mutated = list(mutated)
        self.out_of_time = False
        self._broken = False
        self._ends = settings.ends.share(INFERENCE_SHARE)
        self._hangs = 0
        self._cleanup = contextlib.ExitStack()
        self.executor = self._executor()

    def _executor(self) -> Executor:
        workers = self._cleanup.enter_context(self.settings.workers(self.example.open_spec(self.mutated)))
        return Executor(workers, self._limits(patience=0.25))

    def _limits(self, patience: float) -> Limits:
        return replace(self.settings.limits, seconds=patience * self.settings.timeout)

    def _answers(self, task: Callable[..., Iterator[Any]], *args: Any, patience: float = 0.25) -> list[Any]:
        return list(self.executor.worker.run(functools.partial(task, *args), self._limits(patience)))

    @property
    def broken(self) -> bool:
        """Whether there is no more to learn: the op crashes or hangs on the example, or the time is up."""
        self.out_of_time = self._ends.passed
        return self._broken or self.out_of_time

    @property
    def loose(self) -> bool:
        return self.has_reference and not self.strict

    @property
    def trusts_torch(self) -> bool:
        """At the edges, one of torch's own functions says better what is right than a short formula does."""
        return self.stock and self.loose

    def close(self) -> None:
        self._cleanup.close()

    def study(self, call: Call) -> None:
        """Run the example. It is the user's word that it works, so an exception here is a wrong call."""
        if self.has_reference and ((answer := self.ask(call, patience=5)).raised or answer.fatal):
            raise UsageError(
                f"the reference fails on the example: {answer.raised.text if answer.raised else 'it crashes or hangs'}"
            )
        try:
            (facts,) = self._answers(_facts, call, patience=5)
        except Died:
            self._broken = True
            return
        if facts.raised and facts.raised.is_device_error:
            self._broken = True
        elif facts.raised:
            where = f" (at {facts.raised.where})" if facts.raised.where else ""
            raise UsageError(f"the op raises on the example itself: {facts.raised.text}{where}")
        self.stock = facts.stock
        if {*facts.mutated} - {*self.mutated}:
            self.mutated += facts.mutated
            self.executor.worker.close()
            self.executor = self._executor()

    def ask(self, call: Call, measure: bool = False, patience: float = 0.25) -> Answer:
        """Run the reference, or without one the op."""
        try:
            (answer,) = self._answers(_answer, call, measure, patience=patience)
        except Died as death:
            self._hangs += death.kind == Fatal.HANG
            return Answer(fatal=True)
        if answer.raised and answer.raised.is_device_error:
            self.executor.worker.close()
            return Answer(fatal=True)
        if answer.raised and self.has_reference and answer.raised.deliberate and not answer.raised.by_torch:
            self.strict = True
        return answer

    def accepts(self, call: Call, finite: bool = False, guessing: bool = True) -> bool:
        """Whether a call is in the domain.

        Without a reference, the op's silence is weak evidence: a kernel that checks nothing reads past a tensor that
        is too short. So while `guessing` at structure, the run must be clean. Otherwise a crash is the op's fault.
        """
        if self.broken or (self._hangs > 2 and not self.has_reference):
            return False
        answer = self.ask(call)
        if answer.fatal:
            return not (self.has_reference or guessing)
        if answer.raised or (finite and not answer.finite):
            return False
        if guessing and (self.partial or not self.has_reference):
            return self.handles(call) and (self.has_reference or self._stays_inside(call))
        if self.trusts_torch:
            outcome = self.outcome(call)
            return not (isinstance(outcome, Failed) and outcome.raised and outcome.raised.by_torch)
        return True

    def _stays_inside(self, call: Call) -> bool:
        with contextlib.suppress(Died):
            return all(self._answers(_ignores_surroundings, call))
        return False

    def outcome(self, call: Call) -> Outcome:
        """How the op does on a call that the reference accepts."""
        if self._hangs > 2:
            return Skipped("the op hangs")
        outcome = self.executor.run(Case("dense" if self.has_reference else "memory", (call,)))
        self._hangs += isinstance(outcome, Failed) and outcome.kind == Fatal.HANG
        return outcome

    def handles(self, call: Call) -> bool:
        return not isinstance(self.outcome(call), Failed)

    def refuses(self, call: Call) -> bool:
        outcome = self.outcome(call)
        return isinstance(outcome, Failed) and bool(outcome.raised or outcome.fatal)

    def extends(self, calls: Sequence[Call]) -> list[bool]:
        """Which calls belong in the domain, of a family that references often accept by accident, such as broadcasts.

        The op shows that it is meant to take them by handling one. Failing that, only a strict reference counts, and
        only against wrong results.
        """
        accepted = [self.accepts(call) for call in calls]
        if not self.has_reference:
            return accepted
        outcomes = [self.outcome(call) if ok else None for call, ok in zip(calls, accepted)]
        meant = self.strict or any(outcome and not isinstance(outcome, Failed) for outcome in outcomes)
        refused = [isinstance(outcome, Failed) and bool(outcome.raised or self.trusts_torch) for outcome in outcomes]
        return [ok and meant and not refusal for ok, refusal in zip(accepted, refused)]


def _answer(call: Call, measure: bool, subject: Subject) -> Iterator[Answer]:
    trial, meter = Trial(subject.spec, call, subject.device), _Meter()
    try:
        with meter if measure else contextlib.nullcontext():
            results = trial.expected if subject.spec.reference else trial.eager
        finite = all(bool(widen(result).isfinite().all()) for result in results.values() if inexact(result))
        shapes = tuple(result.shape for result in results.values())
        fingerprint = zlib.crc32(b"".join(data for result in results.values() for data in bits(result)[-1]))
        mutates = bool(subject.spec.reference and {*trial.reference_mutated} - {*subject.spec.mutated})
        yield Answer(
            finite=finite, shapes=shapes, peak=meter.peak, steps=meter.steps, fingerprint=fingerprint, mutates=mutates
        )
    except BaseException as error:
        reraise_if_users_interrupt(error)
        yield Answer(Raised.of(error))


def _ignores_surroundings(call: Call, subject: Subject) -> Iterator[bool]:
    """A wrong guess overruns by whole rows: far past the `memory` check's guard, into what upsets its tolerance."""
    trial = Trial(subject.spec, call, subject.device)
    guard = 4 * max((tensor.numel for tensor in call.tensors.values()), default=0)
    try:
        clean, again, *poisoned = (trial.run(trial.inputs(padding=p, guard=guard)) for p in (0, 0, math.nan, 113))
        same = [all(bits(run[name]) == bits(clean[name]) for name in clean) for run in (again, *poisoned)]
    except BaseException as error:
        reraise_if_users_interrupt(error)
        yield False
    else:
        yield all(same) or not same[0]  # an op that does not repeat itself shows nothing


class _Meter(TorchDispatchMode):
    peak = steps = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, *(tensor.numel() for tensor in tensors_in(output).values()), 0)
        self.steps += 1
        return output


def _facts(call: Call, subject: Subject) -> Iterator[Facts]:
    trial = Trial(subject.spec, call, subject.device)
    inputs = trial.inputs()
    before = {name: bits(tensor) for name, tensor in trial.tensors(inputs).items()}
    try:
        returns = bool(tensors_in(trial.invoke(inputs)))
        changed = [name for name in before if bits(inputs[name]) != before[name]]
        if subject.device.startswith("cuda"):
            torch.cuda.synchronize()
    except BaseException as error:
        reraise_if_users_interrupt(error)
        yield Facts(Raised.of(error))
        return
    facts = Facts(mutated=changed)
    with contextlib.suppress(Exception):  # a fault here is for the search to report
        facts = replace(facts, stock=_is_one_torch_call(trial))
    if subject.spec.reference and returns and changed:
        undeclared = changed
        with contextlib.suppress(Exception):
            inputs = trial.inputs()
            undeclared = undeclared_changes(lambda: trial.invoke(inputs), inputs, ())
        trial.require_domain()
        facts = replace(
            facts, mutated=[name for name in changed if name not in undeclared or name in trial.reference_mutated]
        )
    yield facts


def _is_one_torch_call(trial: Trial) -> bool:
    """Whether the op is one of torch's functions, or a wrapper around one that has no logic of its own."""
    code_run: set[CodeType] = set()
    made: list[tuple[str, Any]] = []
    custom: list[Any] = []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            output = func(*args, **(kwargs or {}))
            made.extend([(getattr(func, "__name__", ""), output)] if tensors_in(output) else [])
            return output

    def visit(op: Any, args: Any, kwargs: Any) -> Any:
        custom.append(op)
        return op(*args, **kwargs)

    args, kwargs = trial.spec.arguments(trial.inputs())
    with CustomOpWatcher(visit), Calls():
        trial.spec.op(*args, **kwargs)
    args, kwargs = trial.spec.arguments(trial.inputs())
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, _: code_run.add(frame.f_code) if event == "call" else None)
    try:
        trial.spec.op(*args, **kwargs)
    finally:
        sys.setprofile(profiler)
    own = [code for code in code_run if not is_torch_or_python(code.co_filename)]
    has_backward = torch.autograd.Function.apply.__code__ in code_run
    if (
        has_backward
        or len(own) > 1
        or any(step.opcode in dis.hasjrel for code in own for step in dis.get_instructions(code))
    ):
        return False
    allocates = ("empty", "new_", "zeros", "ones", "full", "clone", "contiguous", "from_")  # for a kernel to fill
    return not custom and len(made) == 1 and not made[0][0].startswith(allocates)
