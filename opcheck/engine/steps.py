"""A step is what a worker is asked to do at a time: some checks on one call. This is the worker's half."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import Needs
from opcheck.checks.endings import Fault, Skip
from opcheck.checks.trial import Trial
from opcheck.kinds import Fatal, Raises, SkipKind
from opcheck.outcome import Failed, Outcome, Passed, Raised, Skipped, is_own_error
from opcheck.workers import child
from opcheck.workers.subject import Subject

BLOCKED = Skipped("another check failed on this call", SkipKind.BLOCKED)


class Step(Protocol):
    @property
    def checks(self) -> Sequence[str]: ...

    @property
    def needs(self) -> Needs: ...

    def __call__(self, subject: Subject) -> Iterator[Any]:
        """Yield whether the call is in the domain, then an outcome for each check while there is use in going on."""


@dataclass(frozen=True)
class Cases:
    """The step for cases that end in the same call. They share the runs of the op that they have in common."""

    cases: tuple[Case, ...]
    needs: Needs
    baseline: Mapping[str, Dense] | None = None

    @property
    def checks(self) -> list[str]:
        return [case.check for case in self.cases]

    @property
    def call(self) -> Call:
        return self.cases[0].call

    def __call__(self, subject: Subject) -> Iterator[Outcome]:
        baseline = None if self.baseline is None else {name: dense.tensor() for name, dense in self.baseline.items()}
        trial = Trial(subject.spec, self.call, subject.device, baseline)
        # A baseline already shows that the call is valid, and running it once more would prime a cache.
        domain = Passed() if baseline else _domain_outcome(trial)
        if isinstance(domain, Failed):  # there is no reference, so this is the op's doing
            yield from (Passed(), domain)
            return
        yield domain
        if isinstance(domain, Skipped):
            return
        failed: set[str] = set()
        for case in self.cases:
            check = subject.check(case.check)
            if failed.intersection(check.blocked_by):
                outcome: Outcome = BLOCKED
            else:
                outcome = outcome_of(functools.partial(check.run, trial, case), trial.device)
            yield outcome
            if ends_the_step(outcome):
                return
            if isinstance(outcome, Failed) or outcome is BLOCKED:
                failed.add(case.check)


def ends_the_step(outcome: Outcome) -> bool:
    return (isinstance(outcome, Skipped) and outcome.outside) or (isinstance(outcome, Failed) and outcome.fatal)


def baseline_results(call: Call, subject: Subject) -> Iterator[tuple[str, Dense]]:
    try:
        results = {name: Dense.of(t) for name, t in Trial(subject.spec, call, subject.device).eager.items()}
    except BaseException as error:  # then the call is outside the domain, which the case itself will say
        reraise_if_users_interrupt(error)
    else:
        yield from results.items()


def _domain_outcome(trial: Trial) -> Outcome:
    outcome = outcome_of(trial.require_domain, trial.device)
    if isinstance(outcome, Passed):
        return outcome
    if outcome.raised and outcome.raised.is_device_error and not trial.spec.reference:
        return _device_error(outcome.raised)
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
    except Skip as skip:
        return Skipped(str(skip), skip.kind, Raised.of(skip.__cause__) if skip.__cause__ else None)
    except Fault as fault:
        if fault.__cause__ and (raised := Raised.of(fault.__cause__)).is_device_error:
            return _device_error(raised)
        return Failed(fault.kind, str(fault), fault.evidence, causes=_exception_chain(fault))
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
    message = f"raises {raised.text}" + (f"\nat {raised.where}" if raised.where else "")
    if raised.is_device_error:
        return Failed(Fatal.DEVICE_ERROR, message, raised=raised)
    if is_own_error(error):
        reason = f"there is nothing to compare, since opcheck fails on these tensors: {raised.text[:120]}"
        return Skipped(reason, SkipKind.NOTHING_TO_COMPARE)
    return Failed(Raises.of(error), message, raised=raised, causes=_exception_chain(error))


def _device_error(raised: Raised) -> Failed:
    return Failed(Fatal.DEVICE_ERROR, f"raises {raised.text}", raised=raised)


def _exception_chain(error: BaseException | None) -> tuple[str, ...]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return tuple(type(each).__name__ for each in chain)
