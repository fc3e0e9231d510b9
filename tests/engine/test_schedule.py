"""The scheduler, with executors that only pretend to run steps."""

import pytest

from opcheck.engine.schedule import Scheduler
from opcheck.model.kinds import Fatal, SkipKind, Wrong
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.workers.execute import outcomes_from
from opcheck.workers.limits import Died
from opcheck.workers.steps import BLOCKED


class Echo:
    """Its outcome is the step itself."""

    is_outdated = False

    def __init__(self, log):
        self.log, self.step = log, None

    def submit(self, step):
        assert self.step is None
        self.step = step
        self.log.append(("submit", step))

    def collect(self):
        step, self.step = self.step, None
        self.log.append(("collect", step))
        return [step]

    def abandon(self):
        self.step = None


class Numbers:
    """Once 3 is recorded, even steps are doubled. Once 7 is, nothing more runs."""

    def __init__(self):
        self.recorded = []

    def stages(self):
        yield range(1, 6)
        yield range(max(self.recorded) - 2, 12)

    def revised(self, step):
        if 7 in self.recorded:
            return None
        return 2 * step if 3 in self.recorded and step % 2 == 0 else step

    def record(self, step, outcomes, executor):
        assert outcomes == [step] and executor.step is None
        self.recorded.append(step)


@pytest.mark.parametrize("jobs", [1, 2, 3, 16])
def test_any_number_of_workers_records_the_same_steps(jobs):
    plan, log = Numbers(), []
    executors = [Echo(log) for _ in range(jobs)]
    Scheduler(plan, executors).run()
    assert plan.recorded == [1, 2, 3, 8, 5, 12, 7]
    assert all(executor.step is None for executor in executors)


def test_steps_run_side_by_side():
    log = []
    Scheduler(Numbers(), [Echo(log) for _ in range(3)]).run()
    assert log[:4] == [("submit", 1), ("submit", 2), ("submit", 3), ("collect", 1)]


CRASH, CRASHED = Died(Fatal.CRASH, "dies"), Failed(Fatal.CRASH, "dies")
OUTSIDE, WRONG = Skipped("refused", SkipKind.OUTSIDE), Failed(Wrong.VALUES, "wrong")


@pytest.mark.parametrize(
    ("answers", "death", "has_reference", "outcomes"),
    [
        ([Passed(), WRONG, Passed(), Passed()], None, True, [WRONG, Passed(), Passed()]),
        ([OUTSIDE], None, True, [OUTSIDE] * 3),
        ([Passed(), Passed(), OUTSIDE], None, True, [Passed(), OUTSIDE, OUTSIDE]),
        ([Passed(), Passed()], CRASH, True, [Passed(), CRASHED, BLOCKED]),
        ([Passed()] * 4, CRASH, True, [Passed(), Passed(), CRASHED]),
        ([], CRASH, False, [CRASHED, BLOCKED, BLOCKED]),
        ([], CRASH, True, [Skipped("the reference crashes", SkipKind.OUTSIDE)] * 3),
    ],
)
def test_a_death_is_charged_to_whatever_was_running(answers, death, has_reference, outcomes):
    assert outcomes_from(answers, death, 3, has_reference) == outcomes
