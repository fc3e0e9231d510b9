"""The worker's half of a sweep. Only workers hold the database, so a call is named by its position in its entry."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opcheck.case import Call, Case
from opcheck.checks.base import Needs
from opcheck.checks.compile import compilable
from opcheck.errors import UsageError
from opcheck.model.coverage import Coverage
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.model.raised import Raised
from opcheck.source.spec_file import spec_source
from opcheck.suites.sweep.back_end import captured_back_end, first_kernel_reached
from opcheck.suites.sweep.causes import cause
from opcheck.suites.sweep.excuses import excuse, never_run
from opcheck.suites.sweep.samples import Sample, Target, database, free_samples, samples
from opcheck.trial.trial import Trial
from opcheck.workers.messages import MoreTime
from opcheck.workers.steps import Cases
from opcheck.workers.subject import Host, Subject

IMPORT_SECONDS = 300.0  # a new worker has the database to load, and samples to make
CALLS_TO_CHOOSE_FROM = 100  # for compiling; choosing takes time in the square of this


@dataclass(frozen=True)
class Request:
    """All that decides the calls of an entry."""

    entry: str
    seed: int
    max_calls: int | None
    graphs: int  # calls to compile
    target: Target


@dataclass(frozen=True)
class Outline:
    """What the parent needs to know of an entry's calls."""

    checks: Sequence[tuple[str, ...]] = ()  # for each call
    coverage: Coverage | None = None
    problem: str = ""  # why its samples cannot be made
    reached: tuple[str, ...] = ()  # the kernels of the back end that they call first
    misses_the_back_end: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Samples:
    to_run: list[Sample]
    reached: tuple[str, ...] = ()
    misses_the_back_end: bool = False


@dataclass(frozen=True)
class _Planned:
    sample: Sample
    call: Call
    checks: tuple[str, ...]


@dataclass(frozen=True)
class SampleStep:
    """The engine's `Step` for one call of an entry. A failure that is by design becomes a skip."""

    request: Request
    position: int
    checks: tuple[str, ...]

    @property
    def needs(self) -> Needs:
        return Needs(compiler="compile" in self.checks)

    def __call__(self, subject: Host) -> Iterator[Outcome | MoreTime]:
        yield MoreTime(IMPORT_SECONDS)
        planned = _calls(self.request, subject.device)[self.position]
        yield Passed()  # a call that is outside the domain says so under each check
        yield from _outcomes(planned, self.checks, subject.device)


@functools.lru_cache(maxsize=1)
def _calls(request: Request, device: str) -> list[_Planned]:
    """The same in every process, so that a position names a call even after a crash."""
    given = _samples(request, device).to_run
    if request.target.is_stock:
        calls = [_Planned(sample, call, ("layout", "fake")) for sample in given for call in sample.calls()]
    else:
        calls = [*_calls_for_a_back_end(given, request.target)]
    if request.max_calls and len(calls) > request.max_calls:
        # At random, since an even step could meet the same layout of every sample.
        positions = random.Random(request.seed).sample(range(len(calls)), request.max_calls)
        calls = [calls[position] for position in sorted(positions)]
    if request.graphs and calls:
        some = {id(each.call): each for each in calls[:: max(len(calls) // CALLS_TO_CHOOSE_FROM, 1)]}
        chosen = itertools.islice(compilable(given[0].spec, [each.call for each in some.values()]), request.graphs)
        calls += [replace(some[id(call)], checks=("layout", "compile")) for call in chosen]
    return calls


@functools.lru_cache(maxsize=1)
def _samples(request: Request, device: str) -> _Samples:
    """With a back end that registers kernels, only those that reach one are run."""
    given = samples(request.entry, device, request.seed, request.target)
    if not (request.target.setup and (back_end := captured_back_end(request.target.setup)).kernels):
        return _Samples(given)
    op, kernels = database()[request.entry].op, []
    for sample in given:
        args, kwargs = sample.spec.arguments(sample.spec.inputs(sample.call, device))
        kernels.append(first_kernel_reached(back_end, functools.partial(op, *args, **kwargs)))
    reached = tuple(dict.fromkeys(filter(None, kernels)))
    return _Samples([*itertools.compress(given, kernels)], reached, misses_the_back_end=bool(given) and not reached)


def _calls_for_a_back_end(given: list[Sample], target: Target) -> Iterator[_Planned]:
    """Each call has one check, so that a fault of layouts is not also one of values."""
    for sample in given:
        as_it_is, *laid_out = sample.calls()
        yield from [_Planned(sample, as_it_is, ("dense",))] if target.against else []
        yield from (_Planned(sample, call, ("layout",)) for call in laid_out)
    for sample in free_samples(given) if target.against else ():
        yield from (_Planned(sample, call, ("dense",)) for call in sample.varied_calls())


def _outcomes(planned: _Planned, checks: Sequence[str], device: str) -> Iterator[Outcome]:
    if not checks:
        return
    if reason := never_run(planned.sample.entry, checks[-1]):
        yield from _outcomes(planned, checks[:-1], device)
        yield Skipped(reason)
        return
    spec, call = planned.sample.spec, planned.call
    outcomes = Cases(tuple(Case(check, (call,)) for check in checks), Needs())(Subject(device, spec))
    domain = next(outcomes)
    if isinstance(domain, Skipped):
        yield from [domain] * len(checks)
        return
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Failed) and (reason := excuse(Trial(spec, call, device), checks[index], outcome)):
            yield Skipped(reason)
            yield from _outcomes(planned, checks[index + 1 :], device)  # which the failure would have blocked
            return
        yield outcome


# The other tasks that a sweep gives its worker.


def entries(target: Target, subject: Host) -> Iterator[list[str] | UsageError]:
    try:
        names = list(database())
        _require_a_back_end(target, subject.device)
    except UsageError as error:
        yield error
    else:
        yield names


def _require_a_back_end(target: Target, device: str) -> None:
    if not (setup := target.setup):
        return
    try:
        back_end = captured_back_end(setup)
    except (Exception, SystemExit) as error:
        raise UsageError(f"the setup {setup.module}:{setup.function} fails: {Raised.of(error).text}") from None
    if device == target.against and not back_end.can_be_turned_off:
        raise UsageError(
            f"{setup.module}:{setup.function} registers no aten kernel through torch.library and enters no dispatch"
            f" mode, so the back end cannot be turned off for a reference on {device}; name another device in --against"
        )


def outline(request: Request, subject: Host) -> Iterator[Outline]:
    try:
        calls = _calls(request, subject.device)
    except Exception as error:
        yield Outline(problem=f"its samples cannot be made: {Raised.of(error).text}"[:300])
        return
    coverage = Coverage()
    for planned in calls:
        coverage.add(planned.call)
    checks, given = [planned.checks for planned in calls], _samples(request, subject.device)
    notes = tuple(_doubts_about(request.target))
    yield Outline(checks, coverage, reached=given.reached, misses_the_back_end=given.misses_the_back_end, notes=notes)


def _doubts_about(target: Target) -> Iterator[str]:
    if (setup := target.setup) and not captured_back_end(setup).can_be_turned_off:
        yield (
            f"{setup.module}:{setup.function} registers no aten kernel through torch.library and enters no dispatch"
            " mode, so nothing shows which calls reach its back end."
        )


def export(step: SampleStep, check: str, failed: Failed, subject: Host) -> Iterator[tuple[str, Call, str]]:
    """A failing call for a process that has no database: its spec's source, the call, and the likely cause."""
    planned = _calls(step.request, subject.device)[step.position]
    spec, call = planned.sample.spec, planned.call
    likely = cause(Trial(spec, call, subject.device), check, failed)
    # No value has a part in these, so sizes may shrink.
    if not failed.fatal and (check == "fake" or failed.raised) and not planned.sample.is_free:
        spec, call = planned.sample.resizable(call)
    yield spec_source(spec, placeholders=True), call, likely
