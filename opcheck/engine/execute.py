"""From cases to outcomes: the worker's half, and the parent's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case, Dense
from opcheck.checks import CHECKS
from opcheck.checks.base import Fault, Outside, Skip
from opcheck.checks.trial import Trial
from opcheck.isolation.worker import Died, Subject, Worker
from opcheck.outcome import Failed, Outcome, Passed, Raised, Skipped, is_own_error
from opcheck.spec import Spec

COMPILE_SECONDS = 600.0  # a cold C++ or Triton build can take minutes on a busy machine
BLOCKED = Skipped("another check failed on this call")


class Executor:
    """Runs cases of one spec, and turns the death of a worker into an outcome."""

    def __init__(self, spec: Spec, worker: Worker, timeout: float) -> None:
        self.spec, self.worker, self.timeout = spec, worker, timeout

    @contextlib.contextmanager
    def fresh(self) -> Iterator[Executor]:
        """An executor whose process has run nothing."""
        with contextlib.closing(self.worker.another()) as worker:
            yield Executor(self.spec, worker, self.timeout)

    def run_fresh(self, case: Case) -> Outcome:
        with self.fresh() as executor:
            return executor.run(case)

    def run(self, case: Case) -> Outcome:
        return self.run_all([case])[0]

    def run_all(self, cases: Sequence[Case], first: bool = False) -> list[Outcome]:
        """The outcome of each case. They all end in the same call, and share the runs that they have in common."""
        timeout = max(self.timeout, COMPILE_SECONDS) if any(map(compiles, cases)) else self.timeout
        timeout *= 5 if first or cases[0].check == "leak" else 1  # a first call may build the op's kernels
        answers: list[Outcome] = []
        try:
            fresh = self._first_results(cases[0].call) if wants_fresh_results(self.spec, cases[0]) else None
            for answer in self.worker.stream(run_cases, cases, fresh, timeout=timeout):
                answers.append(answer)  # one by one, to keep what came before a death
        except Died as death:
            if not answers and self.spec.reference:
                answers.append(Skipped(f"the reference {'hangs' if death.kind == 'hang' else 'crashes'}", outside=True))
            else:
                answers = [*(answers or [Passed()]), Failed(death.kind, str(death))]
        if any(isinstance(answer, Failed) and answer.fatal for answer in answers):
            self.worker.close()  # after a device error, every later input would look guilty
        domain, *outcomes = answers
        if isinstance(domain, Skipped) and domain.raised and is_device_error(domain.raised):
            self.worker.close()
        rest = outcomes[-1] if outcomes and _is_outside(outcomes[-1]) else BLOCKED if outcomes else domain
        return outcomes + [rest] * (len(cases) - len(outcomes))

    def _first_results(self, call: Call) -> dict[str, Dense]:
        with contextlib.closing(self.worker.another()) as worker:
            return dict(worker.stream(_results, call, timeout=self.timeout))


def compiles(case: Case) -> bool:
    return case.check == "compile" or "compiled" in case.options


def wants_fresh_results(spec: Spec, case: Case) -> bool:
    sequence = case.check == "state" and len(case.calls) > 1
    return sequence and spec.reference is None and "outputs_only" not in case.options


def _is_outside(outcome: Outcome) -> bool:
    return isinstance(outcome, Skipped) and outcome.outside


def is_device_error(raised: Raised) -> bool:
    signs = ("AcceleratorError", "CUDA error", "Error [CUDA]", "CUDA_ERROR", "illegal memory access", "cudaError")
    return any(sign in raised.text for sign in signs)


def _results(subject: Subject, call: Call) -> Iterator[tuple[str, Dense]]:
    with contextlib.suppress(Exception):  # then the call is outside the domain, which the case itself will say
        yield from ((name, Dense.of(t)) for name, t in Trial(subject.spec, call, subject.device).eager.items())


def run_cases(subject: Subject, cases: Sequence[Case], fresh: dict[str, Dense] | None) -> Iterator[Outcome]:
    """Whether the call is in the domain, then an outcome for each case until there is no use in going on."""
    results = None if fresh is None else {name: dense.tensor() for name, dense in fresh.items()}
    trial = Trial(subject.spec, cases[0].call, subject.device, results)
    # The first results from a fresh process already show that the call is valid, and running it would prime a cache.
    domain = Passed() if fresh else _attempt(trial, trial.require_domain)
    if isinstance(domain, Skipped) and domain.raised and is_device_error(domain.raised) and not trial.spec.reference:
        yield from (Passed(), Failed("device error", f"raises {domain.raised.text}", raised=domain.raised))
        return
    yield domain
    failed: set[str] = set()
    for case in cases if isinstance(domain, Passed) else ():
        check = CHECKS[case.check]
        outcome = BLOCKED if failed & {*check.needs} else _attempt(trial, check.run, trial, case)
        yield outcome
        if _is_outside(outcome) or (isinstance(outcome, Failed) and outcome.fatal):
            return
        if isinstance(outcome, Failed) or outcome is BLOCKED:
            failed.add(case.check)


def _attempt(trial: Trial, function: Any, *args: Any) -> Outcome:
    try:
        try:
            function(*args)
        finally:
            if trial.device.startswith("cuda"):
                torch.cuda.synchronize(trial.device)  # a kernel's error belongs to the case that launched it
    except Fault as fault:
        if fault.__cause__ and is_device_error(raised := Raised.of(fault.__cause__)):
            return Failed("device error", f"raises {raised.text}", raised=raised)
        return Failed(fault.kind, str(fault), fault.evidence)
    except Skip as skip:
        return Skipped(str(skip), isinstance(skip, Outside), Raised.of(skip.__cause__) if skip.__cause__ else None)
    except (Exception, SystemExit) as error:
        raised = Raised.of(error)
        if function == trial.require_domain:
            return Skipped(f"the {'reference' if trial.spec.reference else 'op'} raises", True, raised)
        if is_own_error(error) and not is_device_error(raised):
            return Skipped(f"there is nothing to compare, since opcheck fails on these tensors: {raised.text[:120]}")
        kind = "device error" if is_device_error(raised) else f"raises {type(error).__name__}"
        return Failed(kind, f"raises {raised.text}" + (f"\nat {raised.where}" if raised.where else ""), raised=raised)
    return Passed()
