"""The worker's half: it holds the database, and runs an entry's calls through the engine's checks until one fails."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opcheck.case import Call, Case
from opcheck.checks.compile import compilable
from opcheck.checks.trial import Trial
from opcheck.engine.execute import run_cases
from opcheck.errors import UsageError
from opcheck.isolation.worker import Subject
from opcheck.outcome import Failed, Outcome, Passed, Raised, Skipped
from opcheck.report import Coverage
from opcheck.source.spec_file import spec_source
from opcheck.sweep.causes import cause
from opcheck.sweep.excuses import excuse, never_run
from opcheck.sweep.samples import Sample, database, samples

NO_SAMPLES = "it has no samples"


@dataclass(frozen=True)
class Request:
    entry: str
    seed: int
    max_calls: int | None
    graphs: int  # calls to compile


@dataclass(frozen=True)
class Step:
    sample: Sample
    call: Call
    checks: tuple[str, ...]


@functools.lru_cache(maxsize=1)
def _steps(request: Request, device: str) -> list[Step]:
    """The same in every process, so that a position in it names a call even after a crash."""
    given = samples(request.entry, device, request.seed)
    steps = [Step(sample, call, ("layout", "fake")) for sample in given for call in sample.calls()]
    if request.max_calls and len(steps) > request.max_calls:
        # At random, since an even step could meet the same layout of every sample.
        steps = [steps[at] for at in sorted(random.Random(request.seed).sample(range(len(steps)), request.max_calls))]
    if request.graphs and steps:
        some = {id(step.call): step for step in steps[:: max(len(steps) // 100, 1)]}
        chosen = itertools.islice(compilable(given[0].spec, [step.call for step in some.values()]), request.graphs)
        steps += [replace(some[id(call)], checks=("layout", "compile")) for call in chosen]
    return steps


def entries(subject: Subject) -> Iterator[list[str] | UsageError]:
    try:
        yield list(database())
    except UsageError as error:
        yield error


def plan(subject: Subject, request: Request) -> Iterator[tuple[list[tuple[str, ...]], Coverage] | str]:
    """The checks of each step and what the steps cover, or why there are none."""
    try:
        steps = _steps(request, subject.device)
    except Exception as error:
        yield f"its samples cannot be made: {Raised.of(error).text}"[:300]
        return
    coverage = Coverage()
    for step in steps:
        coverage.add(step.call)
    yield ([step.checks for step in steps], coverage) if steps else f"{NO_SAMPLES} for {subject.device}"


def scan(subject: Subject, request: Request, start: int, wanted: Sequence[str]) -> Iterator[tuple[int, str, Outcome]]:
    """The outcome of each wanted check of each step from `start`. It ends after a step that has failed."""
    for position, step in enumerate(_steps(request, subject.device)[start:], start):
        failed = False
        for check, outcome in _outcomes(step, [check for check in step.checks if check in wanted], subject.device):
            failed |= isinstance(outcome, Failed)
            yield position, check, outcome
        if failed:
            return


def _outcomes(step: Step, checks: list[str], device: str) -> Iterator[tuple[str, Outcome]]:
    if not checks:
        return
    if reason := never_run(step.sample.entry, checks[-1]):
        yield from _outcomes(step, checks[:-1], device)
        yield checks[-1], Skipped(reason)
        return
    outcomes = run_cases(Subject(step.sample.spec, device), [Case(check, (step.call,)) for check in checks], None)
    domain = next(outcomes)
    for index, outcome in zip(range(len(checks)), outcomes if isinstance(domain, Passed) else itertools.repeat(domain)):
        trial = Trial(step.sample.spec, step.call, device)
        if isinstance(outcome, Failed) and (reason := excuse(trial, checks[index], outcome)):
            yield checks[index], Skipped(reason)
            yield from _outcomes(step, checks[index + 1 :], device)  # which the engine would hold back
            return
        yield checks[index], outcome


def export(subject: Subject, request: Request, position: int, check: str, failed: Failed) -> Iterator[object]:
    """A failing step for a process that has no database: its spec's source, its call, and the likely cause."""
    step = _steps(request, subject.device)[position]
    spec, call = step.sample.spec, step.call
    likely = cause(Trial(spec, call, subject.device), check, failed)
    if not failed.fatal and (check == "fake" or failed.raised):
        spec, call = step.sample.resizable(call)
    yield from (spec_source(spec, placeholders=True), call, likely)
