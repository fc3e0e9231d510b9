"""Planning by what a call costs. A quick op gets the same cases on any machine, and a slow one gets what fits."""

from __future__ import annotations

from collections.abc import Sequence

from opcheck.case import Case

SLOW_CALL = 0.1  # seconds, for one call of the op and one of the reference
VERY_SLOW_CALL = 0.5  # up to here each check gets one of its later cases, even past the aim
SLOW_STEP = 4.0  # seconds, for all the runs of the reference that the checks of one drawn call make
CALLS_IN_A_STEP = 40  # or the time of so many calls, if that is more
AIM = 60.0  # seconds for the search, unless the user has said how hard to search; a quick op needs a fraction of that
SHARE_IF_SLOW = 1 / 2  # of those; a slow op's inference, examples and findings take long too


def thinned(cases: Sequence[Case], index: int) -> list[Case]:
    """The first check, which takes one call of the op, and one of the others in turn. So more calls get a verdict."""
    first, *others = cases
    return [first, *others[index % len(others) :][:1]] if others else [first]
