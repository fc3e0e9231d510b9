"""Shrinking a large case to the least amount at which it fails."""

from __future__ import annotations

from collections.abc import Iterable

from opcheck.checks.base import Failure, RunCase
from opcheck.checks.scale.enlargement import INT32_LIMIT, Enlargement
from opcheck.model.kinds import SkipKind
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.model.spec import Spec

# A run that ends its worker, or is given up, costs seconds. So the search then stops at a coarser threshold.
MOST_RUNS, MOST_COSTLY_RUNS, NEAR_ENOUGH = 40, 3, 1e-3
GRID_LIMIT = 2**16
_GIVEN_UP = SkipKind.NOT_BUILT, SkipKind.TOO_LARGE


def threshold(spec: Spec, enlargement: Enlargement, failure: Failure, run: RunCase) -> tuple[Failure, int | None]:
    """The failure at the least amount that was found, and the largest amount below it that passed."""
    case = failure[0]
    search = _Search(spec, enlargement, failure, run)
    # Limits lie at powers of two, in the amount or in the elements, and most at the one that the case aimed past.
    units = {1, *enlargement.elements_for_each(spec, case)}
    aims = [GRID_LIMIT, *(INT32_LIMIT // unit for unit in units)]
    search.among(sorted(aim - 1 for aim in aims if aim <= search.high)[-1:])
    search.among(2**power // unit + extra for power in range(8, 35) for unit in units for extra in (-1, 0, 1, 2))
    for step in (128, 16, 1):  # an op may refuse all but round sizes, or need another kernel for them
        search.between_multiples_of(step)
    return search.failure, search.low or None


class _Search:
    def __init__(self, spec: Spec, enlargement: Enlargement, failure: Failure, run: RunCase) -> None:
        self.spec, self.enlargement, self.failure, self.run = spec, enlargement, failure, run
        self.case = failure[0]
        self.low, self.high = 0, enlargement.amount(self.case)  # what has passed, and what has failed
        self.runs = self.costly_runs = 0

    def among(self, amounts: Iterable[int]) -> None:
        untried = sorted(set(amounts))
        while (untried := [each for each in untried if self.low < each < self.high]) and self._can_afford_more():
            # Nearer the low end, since a pass is cheaper than a failure.
            self._attempt(untried.pop(len(untried) * 2 // 5))

    def between_multiples_of(self, step: int) -> None:
        while (amounts := range(self.low // step * step + step, self.high, step)) and self._can_afford_more():
            if not self._attempt(amounts[len(amounts) // 2]):
                return

    def _can_afford_more(self) -> bool:
        is_near_enough = self.failure[1].ends_the_worker and self.high - self.low <= NEAR_ENOUGH * self.high
        return self.runs < MOST_RUNS and self.costly_runs < MOST_COSTLY_RUNS and not is_near_enough

    def _attempt(self, amount: int) -> bool:
        """Returns whether it had a verdict."""
        if (case := self.enlargement.with_amount(self.spec, self.case, amount)) is None:
            return False
        outcome = self.run(case)
        self.runs += 1
        if isinstance(outcome, Passed):
            self.low = amount
        elif isinstance(outcome, Failed) and not outcome.was_stopped:
            self.high, self.failure = amount, (case, outcome)
            self.costly_runs += outcome.ends_the_worker
        else:
            self.costly_runs += not isinstance(outcome, Skipped) or outcome.kind in _GIVEN_UP
        return amount in (self.low, self.high)
