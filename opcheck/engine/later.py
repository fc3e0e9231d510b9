"""The cases that the checks make from the calls that passed: in which order they run, and for how long."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from opcheck.case import Case
from opcheck.checks.base import Check, runs_on_every_call
from opcheck.engine.pace import Pace, Stage
from opcheck.model.endings import Skip
from opcheck.model.findings import Tally
from opcheck.model.kinds import SkipKind
from opcheck.model.outcome import Skipped
from opcheck.model.scope import Scope
from opcheck.triage.scopes import scope_of
from opcheck.workers.execute import step_of
from opcheck.workers.limits import NEVER
from opcheck.workers.scout import Scout
from opcheck.workers.steps import Cases
from opcheck.workers.subject import Subject

OUT_OF_TIME = Skipped("the time budget ran out", SkipKind.OUT_OF_TIME)
OUTSIDE_THE_SCOPE = Skipped("its cases are outside the scope")
NO_SOUND_CALL = Skipped("no call passed the cheaper checks", SkipKind.BLOCKED)

CasesOf = Callable[[Check], list[Case]]


class LaterCases:
    def __init__(self, subject: Subject, pace: Pace, scout: Scout, tallies: Mapping[str, Tally]) -> None:
        self.subject, self.pace, self.scout, self.tallies = subject, pace, scout, tallies
        self.spec, self.settings = subject.spec, pace.settings
        # Those with no other cases go first, since a finding of theirs may make the others' cases mere repeats.
        self.waiting = sorted(filter(self._applies, subject.checks), key=runs_on_every_call)
        self.stages: dict[str, Stage] = {}  # of the checks that are running, or that ran last
        self.unfinished: list[str] = []  # the checks that ran out of time

    def rounds(self, cases_of: CasesOf) -> Iterator[Iterable[Cases]]:
        self._rehearse(cases_of)
        while self.waiting:
            yield from self._rounds_of(self._next_together(cases_of))

    def ran_out_of_time(self) -> None:
        for check in self.waiting:
            stage = self.stages.get(check.name)
            if (stage.leads or stage.done < stage.steps) if stage else not runs_on_every_call(check):
                self._note_unfinished(check)

    def _applies(self, check: Check) -> bool:
        try:
            next(iter(check.later_cases(self.spec, [], self.settings.effort)), None)
        except Skip as skip:
            self.tallies[check.name].add(Skipped(str(skip)))
            return False
        return True

    def _rehearse(self, cases_of: CasesOf) -> None:
        """The scout builds for the checks that have many kernels to build, while the others run."""
        builders = [check for check in self.waiting if check.builds_ahead and self.scout.builds_ahead]
        if steps := [step_of(self.subject, [case]) for check in builders for case in cases_of(check)]:
            self.scout.begin(self.scout.rehearsing(steps))
        else:
            self.scout.worker.close()

    def _next_together(self, cases_of: CasesOf) -> dict[Check, list[Case]]:
        """A check with an allowance for builds runs alone. The others do not wait for each other."""
        together: dict[Check, list[Case]] = {}
        for check in self.waiting:
            cases = cases_of(check)
            if self._builds_for(check, cases):
                return together or {check: cases}
            together[check] = cases
        return together

    def _builds_for(self, check: Check, cases: Sequence[Case]) -> float:
        return check.needs(self.spec, cases[0]).builds if cases else 0

    def _rounds_of(self, planned: dict[Check, list[Case]]) -> Iterator[Iterable[Cases]]:
        """Each round has the cases that the one before has led to."""
        if any(check.builds_ahead for check in planned):
            self.scout.answers(self.pace.ends)
            self.scout.worker.close()
        self.stages = {check.name: Stage(check, 0, NEVER, leads=cases) for check, cases in planned.items()}
        while due := {check: cases for check in planned if (cases := self._take_leads(check))}:
            builds = sum(itertools.starmap(self._builds_for, due.items()))
            with self.pace.ledger.extra(builds) if builds else contextlib.nullcontext():
                yield itertools.chain(*itertools.starmap(self._steps, due.items()))
        for check, cases in planned.items():
            if self.tallies[check.name] == Tally() and not runs_on_every_call(check):
                is_outside = cases and not self.stages[check.name].steps
                self.tallies[check.name].add(OUTSIDE_THE_SCOPE if is_outside else NO_SOUND_CALL)
            self.waiting.remove(check)

    def _take_leads(self, check: Check) -> list[Case]:
        stage = self.stages[check.name]
        cases = [] if check.name in self.unfinished else [*filter(self._is_in_scope, stage.leads)]
        stage.leads, stage.steps = [], stage.steps + len(cases)
        return cases

    def _is_in_scope(self, case: Case) -> bool:
        scope = self.settings.scope
        return scope is Scope.EXTREME or scope.includes(scope_of(self.spec, self.subject.check(case.check), case))

    def _steps(self, check: Check, cases: Sequence[Case]) -> Iterator[Cases]:
        stage, coming = self.stages[check.name], self.waiting[self.waiting.index(check) :]
        if stage.steps == len(cases):  # its share of the time begins with its first round
            stage.ends = self.pace.ends.share(1 / max(sum(not runs_on_every_call(each) for each in coming), 1))
        for index, case in enumerate(cases):
            ends = stage.ends if self.tallies[check.name].passed else self.pace.ends
            if self.pace.is_over or (index and ends.passed):
                self._note_unfinished(check)
                return
            yield step_of(self.subject, [case])

    def _note_unfinished(self, check: Check) -> None:
        if check.name not in self.unfinished:
            self.tallies[check.name].add(OUT_OF_TIME)
            self.unfinished.append(check.name)
