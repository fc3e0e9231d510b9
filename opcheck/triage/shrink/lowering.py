"""Letting Hypothesis shrink a case that it did not draw, through its public API.

A choice is one thing about a case that could be simpler, such as a size. Its settings are numbered from the simplest,
and its top setting leaves the case as it is. With every choice at the top we have the known failure, so Hypothesis is
given a strategy that mostly draws just that. It then shrinks the numbers as it would any others.
"""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Callable, Sequence
from functools import partial

from opcheck.case import Case
from opcheck.compat import hypothesis_on_its_own
from opcheck.triage.shrink.state import Shrinking

Choice = Sequence[Callable[[Case], Case]]  # the change for each setting below the top
Settings = tuple[int, ...]

# A setting is drawn from this many times its range, and capped. Most draws are then at the top.
OVERSHOOT = 16


def lower(shrinking: Shrinking, choices: Sequence[Choice]) -> None:
    """Shrink the case as far as these choices allow."""
    choices = [choice for choice in choices if choice]
    start = shrinking.case

    def fails(settings: Settings) -> bool:
        case = start
        for choice, setting in zip(choices, settings):
            if setting < len(choice):
                case = choice[setting](case)
        return shrinking.attempt(case)

    if choices:
        lowest(tuple(map(len, choices)), fails)


def lowest(top: Settings, fails: Callable[[Settings], bool]) -> Settings:
    """The lowest settings that Hypothesis finds to fail, given that `top` does."""
    import hypothesis  # a worker starts sooner without it, and shrinks nothing
    from hypothesis import strategies as st

    best = top
    answers = {top: True}
    stopped_by: list[BaseException] = []

    def is_interesting(settings: Settings) -> bool:
        nonlocal best
        if settings not in answers:
            # Hypothesis would also trade a lower first choice for a higher second one, which is no smaller a case.
            if stopped_by or not all(map(operator.le, settings, best)):
                return False
            try:
                answers[settings] = fails(settings)
            except BaseException as error:  # Hypothesis would take it for the failure to shrink
                stopped_by.append(error)
                return False
            if answers[settings]:
                best = settings
        return answers[settings]

    strategy = st.tuples(*(st.integers(0, OVERSHOOT * most).map(partial(min, most)) for most in top))
    options = hypothesis.settings(
        max_examples=2000,  # drawing stops at the first that fails, usually among the first ten
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
        derandomize=False,
        database=None,
        deadline=None,
    )
    with hypothesis_on_its_own(), contextlib.suppress(hypothesis.errors.NoSuchExample):
        hypothesis.find(strategy, is_interesting, settings=options, random=random.Random(0))
    if stopped_by:
        raise stopped_by[0]
    return best
