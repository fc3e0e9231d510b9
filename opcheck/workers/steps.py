"""A step is what a worker is asked to do at a time: some checks on one call. This is the worker's half."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import Check, Needs
from opcheck.inputs.overrides import Overrides
from opcheck.model.endings import Fault, GivenUp, Skip
from opcheck.model.kinds import Fatal, Raises, SkipKind
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.model.raised import Origin, Raised, exception_chain, is_own_error
from opcheck.model.spec import Spec
from opcheck.trial import usage
from opcheck.trial.modules import buffers_restored
from opcheck.trial.refusals import is_refusal
from opcheck.trial.trial import Trial
from opcheck.workers import child
from opcheck.workers.patience import op_limited_to, reference_limited_to
from opcheck.workers.subject import Subject

MOST_CACHED = 2**31  # bytes of the GPU that a worker keeps from the others between steps
REFERENCE_RAISES = "the reference raises on a call that the check made"
BLOCKED = Skipped("another check failed on this call", SkipKind.BLOCKED)


class Step(Protocol):
    @property
    def checks(self) -> Sequence[str]: ...

    @property
    def needs(self) -> Needs: ...

    def __call__(self, subject: Subject) -> Iterator[Any]:
        """Yield whether the call is in the domain, then an outcome for each check while there is use in going on."""


@dataclass(frozen=True)
class Variant:
    """How the spec of a step differs from the worker's."""

    broken: int | None = None  # the index of the property that its call need not have
    changes: tuple[Overrides, ...] = ()  # to look past a finding, or to try a piece of advice

    def of(self, spec: Spec) -> Spec:
        if self.broken is not None:
            spec = spec.without(spec.properties[self.broken])
        if not self.changes:
            return spec
        # The checks remember what they have learnt about a spec, so each variant is made once.
        made = _variants.setdefault(spec, {})
        if (key := repr(self.changes)) not in made:
            made[key] = functools.reduce(lambda changed, change: change.applied(changed), self.changes, spec)
        return made[key]


_variants: WeakKeyDictionary[Spec, dict[str, Spec]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Cases:
    """The step for cases that end in the same call. They share the runs of the op that they have in common."""

    cases: tuple[Case, ...]
    needs: Needs
    baseline: Mapping[str, Dense] | None = None
    variant: Variant = Variant()
    seconds: float = math.inf  # for all the runs of the reference, and as many for the op's
    only_calls: bool = False  # the op is called and nothing is checked, to see whether it takes the call
    is_valid: bool = False  # the reference is not asked about the call

    @property
    def checks(self) -> list[str]:
        return [case.check for case in self.cases]

    @property
    def call(self) -> Call:
        return self.cases[0].call

    def with_call(self, call: Call) -> Cases:
        return replace(self, cases=tuple(case.with_calls(call) for case in self.cases))

    def __call__(self, subject: Subject) -> Iterator[Outcome]:
        with reference_limited_to(self.seconds), op_limited_to(self.seconds):
            yield from self._outcomes(subject)
        if child.serving and subject.device.startswith("cuda") and torch.cuda.memory_reserved() > MOST_CACHED:
            _give_back_gpu_memory()

    def _outcomes(self, subject: Subject) -> Iterator[Outcome]:
        baseline = None if self.baseline is None else {name: dense.tensor() for name, dense in self.baseline.items()}
        spec = self.variant.of(subject.spec)
        trial = Trial(spec, self.call, subject.device, baseline)
        # A baseline already shows that the call is valid, and running it once more would prime a cache.
        first = subject.check(self.checks[0])
        is_in_doubt = not (baseline or self.is_valid or first.needs(spec, self.cases[0]).own_inputs)
        domain = _domain_outcome(trial, first, self.cases[0], not self.only_calls) if is_in_doubt else Passed()
        if isinstance(domain, Failed):  # there is no reference, so this is the op's doing
            yield from (Passed(), domain)
            return
        yield domain
        if isinstance(domain, Skipped):
            return
        failed: set[str] = set()
        has_run = False  # the op, on this call
        for case in self.cases:
            check = subject.check(case.check)
            run = functools.partial(_call_the_op if self.only_calls else check.run, trial, case)
            outcome = BLOCKED if failed.intersection(check.blocked_by) else _checked(run, trial, check, case)
            yield outcome
            if ends_the_step(outcome) or (isinstance(outcome, Skipped) and outcome.turned_away and not has_run):
                return
            has_run = has_run or not isinstance(outcome, Skipped)
            if isinstance(outcome, Failed) or outcome is BLOCKED:
                failed.add(case.check)


def _call_the_op(trial: Trial, case: Case) -> None:
    trial.invoke(trial.inputs())


def _checked(run: Callable[[], None], trial: Trial, check: Check, case: Case) -> Outcome:
    trial.notes, trial.left_out, trial.limits, trial.sharpness, trial.leads = [], [], [], {}, []
    with contextlib.ExitStack() as restored:  # a check may call a module directly, and leave NaN in its buffers
        for each in (trial.spec.op, trial.spec.reference):
            if isinstance(each, torch.nn.Module):
                restored.enter_context(buffers_restored(each))
        outcome = outcome_of(run, trial.device)
    if isinstance(outcome, Passed):
        remarks = tuple(trial.notes), tuple(trial.left_out), tuple(trial.limits)
        return Passed(*remarks, tuple(trial.sharpness.items()), tuple(trial.leads))
    if check.needs(trial.spec, case).may_outgrow_limits and trial.device.startswith("cuda"):
        _give_back_gpu_memory()
    if isinstance(outcome, Failed) and outcome.raised:
        # The tolerance rule changes the reference's inputs, and may so make an index of them that is out of range.
        if outcome.raised.is_device_assert and usage.reference_ran_last():
            return Skipped(REFERENCE_RAISES, SkipKind.COULD_NOT_RUN, outcome.raised)
        return _as_refusal(outcome.raised, trial, check, case) or outcome
    return outcome


def _give_back_gpu_memory() -> None:
    """An exception keeps the tensors of its frames until it has been handled, which is after the check has ended."""
    with contextlib.suppress(RuntimeError):  # after a device error, the worker's end gives it back
        gc.collect()
        torch.cuda.empty_cache()


def _as_refusal(raised: Raised, trial: Trial, check: Check, case: Case) -> Skipped | None:
    try:
        refused = is_refusal(raised, trial, case, lambda plain: check.run(plain, Case(check.name, (plain.call,))))
    except GivenUp as error:
        return Skipped(str(error), error.kind)
    except BaseException as error:  # such as SystemExit, which is no refusal
        reraise_if_users_interrupt(error)
        return None
    return Skipped("the op refuses the call, which is a limit", SkipKind.REFUSED, raised) if refused else None


def ends_the_step(outcome: Outcome) -> bool:
    is_outside = isinstance(outcome, Skipped) and outcome.outside
    return is_outside or (isinstance(outcome, Failed) and outcome.fatal) or damages_the_worker(outcome)


def damages_the_worker(outcome: Outcome) -> bool:
    """After a device error, every later call in that process would look guilty."""
    if isinstance(outcome, Passed):
        return False
    if isinstance(outcome, Failed) and outcome.ends_the_worker:
        return True
    return bool(outcome.raised and outcome.raised.origin is Origin.DEVICE)


def baseline_results(call: Call, variant: Variant, subject: Subject) -> Iterator[tuple[str, Dense]]:
    try:
        results = {name: Dense.of(t) for name, t in Trial(variant.of(subject.spec), call, subject.device).eager.items()}
    except BaseException as error:  # then the call is outside the domain, which the case itself will say
        reraise_if_users_interrupt(error)
    else:
        yield from results.items()


def _domain_outcome(trial: Trial, check: Check, case: Case, reads_results: bool) -> Outcome:
    outcome = outcome_of(functools.partial(trial.require_domain, reads_results), trial.device)
    if isinstance(outcome, Passed):
        return outcome
    if outcome.raised and outcome.raised.is_device_error and not trial.spec.reference:
        return _device_error(outcome.raised)
    if outcome.raised and outcome.raised.origin is Origin.TYPO and not trial.spec.reference:
        return Failed(Raises.named(outcome.raised.name), _message(outcome.raised), raised=outcome.raised)
    if outcome.raised and outcome.raised.origin in (Origin.STATEMENT, Origin.COMPILER) and not trial.spec.reference:
        outcome = _as_refusal(outcome.raised, trial, check, case) or outcome
    if isinstance(outcome, Skipped):
        return outcome
    return Skipped(f"the {'reference' if trial.spec.reference else 'op'} raises", SkipKind.OUTSIDE, outcome.raised)


def outcome_of(function: Callable[[], None], device: str) -> Outcome:
    try:
        try:
            function()
        finally:
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)  # a kernel's error belongs to the case that launched it
    except GivenUp as error:
        return Skipped(str(error), error.kind)
    except Skip as skip:
        return Skipped(str(skip), skip.kind, Raised.of(skip.__cause__) if skip.__cause__ else None)
    except Fault as fault:
        if fault.__cause__ and (raised := Raised.of(fault.__cause__)).is_device_error:
            return _device_error(raised)
        causes = _exception_chain(fault)
        return Failed(fault.kind, str(fault), fault.evidence, None, causes, fault.advice, fault.context)
    except BaseException as error:  # such as SystemExit, or what pytest.fail raises
        reraise_if_users_interrupt(error)
        return _unexpected(error)
    return Passed()


def reraise_if_users_interrupt(error: BaseException) -> None:
    """Ctrl-C never reaches a worker, so there a KeyboardInterrupt is the op's own."""
    if isinstance(error, KeyboardInterrupt) and not child.serving:
        raise error


def _unexpected(error: BaseException) -> Outcome:
    raised = Raised.of(error)
    message = _message(raised)
    if raised.is_device_error:
        return Failed(Fatal.DEVICE_ERROR, message, raised=raised)
    if raised.out_of_memory:
        return Skipped("there is not enough memory at this size", SkipKind.TOO_LARGE)
    if any(frame.f_code is Trial.invoke_reference.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
        return Skipped(REFERENCE_RAISES, SkipKind.COULD_NOT_RUN, raised)
    if is_own_error(error):
        reason = f"there is nothing to compare, since opcheck fails on these tensors: {raised.text[:120]}"
        return Skipped(reason, SkipKind.NOTHING_TO_COMPARE)
    return Failed(Raises.of(error), message, raised=raised, causes=_exception_chain(error))


def _message(raised: Raised) -> str:
    return f"raises {raised.text}" + (f"\nat {raised.where}" if raised.where else "")


def _device_error(raised: Raised) -> Failed:
    return Failed(Fatal.DEVICE_ERROR, f"raises {raised.text}", raised=raised)


def _exception_chain(error: BaseException) -> tuple[str, ...]:
    return tuple(type(each).__name__ for each in exception_chain(error))
