"""race: repeats of one call, also on several CPU threads, may differ only as the order of a sum would make them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Cost, CostlyCheck, Effort, Needs, Option
from opcheck.checks.selection import largest_call, raggedest, typical_calls
from opcheck.checks.with_gradients import WITH_GRADIENTS, run_source
from opcheck.model.endings import MAY_BE_RANDOM, Fault, Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.backward import gradients_of
from opcheck.trial.comparison import require_same
from opcheck.trial.gradient_oracle import gradient_comparer
from opcheck.trial.trial import Trial, differentiable

THREADS = 3  # few sizes split evenly among them
# Repeats end with the count or the time. A replay goes on far longer than the search did, so that it fails too.
REPEATS, PERSISTENT_REPEATS = 250, 10_000
SECONDS_ON_CPU, SECONDS_ON_GPU, PERSISTENT_SECONDS = 0.02, 0.2, 3.0
LEAST_REPEATS = 2
_AS_USUAL = " as in the first run"


class RaceCheck(CostlyCheck):
    name = "race"
    rule = "repeats of one call must agree"
    options = {
        "threads": Option("torch has several CPU threads"),
        "grad": WITH_GRADIENTS,
        "persistent": Option(),
    }

    def run(self, trial: Trial, case: Case) -> None:
        if "grad" in case.options:
            require_as_usual = gradient_comparer(trial, _AS_USUAL)
            run = functools.partial(gradients_of, trial.invoke, leaves=trial.differentiable)
        else:
            require_as_usual = functools.partial(require_same, trial, other=trial.eager, source=_AS_USUAL)
            run = functools.partial(trial.run)
        limits = REPEATS, SECONDS_ON_CPU if trial.device == "cpu" else SECONDS_ON_GPU
        if "persistent" in case.options:
            limits = PERSISTENT_REPEATS, PERSISTENT_SECONDS
        runs = repeated_runs(lambda: run(trial.inputs()), *limits, THREADS if "threads" in case.options else 1)
        with contextlib.closing(runs):
            for number, got in enumerate(runs, 2):
                try:
                    require_as_usual(got)
                except Fault as fault:
                    if "grad" not in case.options:
                        _skip_if_strides_are_misread(trial)
                    message = f"run {number} of the same call differs: {fault}"
                    advice = None if "threads" in case.options else MAY_BE_RANDOM  # it may have a generator of its own
                    raise Fault(fault.kind, message, fault.evidence, advice) from None

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        run = run_source(script, case)
        limits = f"{PERSISTENT_REPEATS}, {PERSISTENT_SECONDS}, threads={THREADS if 'threads' in case.options else 1}"
        return f"""\
torch.set_num_threads(1)
expected = {run}
for got in {script.use(repeated_runs)}(lambda: {run}, {limits}):
    {script.assertion(failed, "expected")}"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        # Work is split among threads or blocks only where there is much of it.
        chosen = [*typical_calls(spec, calls, 0)[:1], *largest_call(spec, calls), *raggedest(calls)]
        options = {} if effort.on_gpu else {"threads": True}
        for index, call in enumerate(chosen[: 1 if effort.quick else None]):
            yield Case(self.name, (call,), options)
            if index < 2 and differentiable(spec, call) and not effort.quick:
                yield Case(self.name, (call,), options | {"grad": True})

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(fresh_worker="persistent" in case.options, shrinking=Cost(each=12))


def _skip_if_strides_are_misread(trial: Trial) -> None:
    """Such an op reads whatever lies beside its input, which changes from run to run."""
    try:
        if trial.simplest_layouts != trial.call:
            require_same(trial, trial.eager, trial.eager_on_simplest_layouts, "")
    except Fault:
        raise Skip("the strides are misread, which `layout` reports") from None


def repeated_runs(run: Callable[[], Any], most: int, seconds: float, threads: int) -> Generator[Any, None, None]:
    before, end = torch.get_num_threads(), time.monotonic() + seconds
    torch.set_num_threads(threads)
    try:
        for count in range(most):
            if count >= LEAST_REPEATS and time.monotonic() > end:
                return
            yield run()
    finally:
        torch.set_num_threads(before)
