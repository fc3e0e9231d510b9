"""determinism: with `deterministic=True`, a call gives the same bits every time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, Cost, CostlyCheck, Effort, Failure, Needs, RunCase
from opcheck.checks.race import PERSISTENT_REPEATS, PERSISTENT_SECONDS, REPEATS, THREADS, repeated_runs
from opcheck.checks.selection import largest_call, raggedest, typical_calls
from opcheck.checks.with_gradients import WITH_GRADIENTS, run_source
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import other_bits
from opcheck.trial.backward import gradients_of
from opcheck.trial.gradient_oracle import NO_BACKWARD, has_backward
from opcheck.trial.randomness import with_fixed_draws
from opcheck.trial.trial import Trial, differentiable

SECONDS = 0.3
VARIED_CALLS = 4


class DeterminismFault(Kind):
    BITS = "other bits"


class DeterminismCheck(CostlyCheck):
    name = "determinism"
    rule = "a call must give the same bits every time"
    blocked_by = (*FORWARD, "race")
    options = {"grad": WITH_GRADIENTS}

    def suits(self, spec: Spec) -> bool:
        return spec.deterministic

    def run(self, trial: Trial, case: Case) -> None:
        op = with_fixed_draws(trial.spec.op)
        run = functools.partial(trial.run, function=op)
        if "grad" in case.options:
            if not has_backward(trial):
                raise Skip(NO_BACKWARD)
            run = functools.partial(gradients_of, lambda given: trial.invoke(given, op), leaves=trial.differentiable)
        require_the_same_bits(lambda: run(trial.inputs()), REPEATS, SECONDS)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        run = run_source(script, case, f"{script.use(with_fixed_draws)}(op)")
        return f"{script.use(require_the_same_bits)}(lambda: {run}, {PERSISTENT_REPEATS}, {PERSISTENT_SECONDS})"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        for call in [*typical_calls(spec, calls, VARIED_CALLS), *largest_call(spec, calls), *raggedest(calls)]:
            yield Case(self.name, (call,))
            if differentiable(spec, call):
                yield Case(self.name, (call,), {"grad": True})

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(shrinking=Cost(each=30))

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        """A smaller call may repeat itself by chance, so a pass there would prove nothing."""
        return (case, failed) if failed.kind == DeterminismFault.BITS else None


def require_the_same_bits(run: Callable[[], dict[str, torch.Tensor]], most: int, seconds: float) -> None:
    with contextlib.closing(repeated_runs(run, most, seconds, THREADS)) as runs:
        first = next(runs)
        for got in runs:
            for name, expected in first.items():
                if difference := other_bits(got[name], expected):
                    raise Fault(DeterminismFault.BITS, f"is not deterministic: between two runs, {name}{difference}")
