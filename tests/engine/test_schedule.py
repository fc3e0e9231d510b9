"""The scheduler, with executors that only pretend to run steps."""

import copy
from types import SimpleNamespace

import pytest

from opcheck.checks.base import Needs
from opcheck.engine.schedule import Scheduler
from opcheck.model.kinds import Fatal, SkipKind, Wrong
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.workers.builds import Bill, Build, Ledger
from opcheck.workers.execute import Executor, outcomes_from
from opcheck.workers.limits import Died
from opcheck.workers.pool import Pool
from opcheck.workers.steps import BLOCKED


class Step(int):
    needs = Needs()


def a_worker(has_explored=False):
    worker = SimpleNamespace(connections=[], has_explored=has_explored, has_ended=False)
    worker.close = lambda: setattr(worker, "has_ended", True)
    return worker


class Echo:
    """Its outcome is the step itself. It takes one step at a time, and `slow` ones end only when waited for."""

    def __init__(self, slow=(), bills=None, seconds=0.001):
        self.ledger, self.worker = Ledger(), a_worker()
        self.workers = SimpleNamespace(at_hand=lambda most: [a_worker() for _ in range(most)])
        self.slow, self.bills, self.log, self.step, self.seconds = slow, bills or {}, [], None, seconds

    def with_worker(self, worker):
        other = copy.copy(self)
        other.worker, other.step = worker, None
        return other

    allowance_for = Executor.allowance_for

    def begin(self, step, allowance):
        assert self.step is None
        self.step = step
        self.log.append(("begin", step))

        def finish():
            self.step = None
            self.log.append(("finish", step))
            built = tuple(Build(key, 1.0) for key in self.bills.get(step, ""))
            if not all(allowance.allows(build.key) for build in built):
                return ["not built"], Bill()
            if self.worker.has_explored:
                return [WRONG], Bill()
            return [step], Bill(built, is_complete=True)

        running = SimpleNamespace(executor=self, worker=self.worker, seconds=self.seconds, finish=finish)
        running.has_finished = lambda: step not in self.slow
        return running


class Listed:
    def __init__(self, count):
        self.count, self.outcomes = count, []

    def stages(self):
        yield map(Step, range(self.count))

    def revised(self, step):
        return step

    def record(self, finished, executor):
        assert executor.step is None
        self.outcomes += finished.outcomes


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
        return Step(2 * step if 3 in self.recorded and step % 2 == 0 else step)

    def record(self, finished, executor):
        assert finished.outcomes == [finished.step] and executor.step is None
        self.recorded.append(finished.step)


@pytest.mark.parametrize("slow", [(), (3, 5), range(30)])
@pytest.mark.parametrize("jobs", [1, 2, 3, 16])
def test_any_number_of_workers_records_the_same_steps(jobs, slow):
    Scheduler(plan := Numbers(), Pool(Echo(slow), jobs)).run()
    assert plan.recorded == [1, 2, 3, 8, 5, 12, 7]


def test_one_slow_step_does_not_hold_up_the_other_workers():
    Scheduler(Listed(40), Pool(echo := Echo(slow=[10]), 2)).run()
    assert echo.log.index(("finish", 20)) < echo.log.index(("finish", 10))


@pytest.mark.parametrize("slow", [(), range(30)])
def test_a_failure_in_a_worker_that_has_explored_does_not_count(slow):
    echo, used = Echo(slow), a_worker(has_explored=True)
    at_hand = [used]
    echo.workers = SimpleNamespace(at_hand=lambda most: [at_hand.pop() for _ in at_hand])
    Scheduler(plan := Listed(20), Pool(echo, 2)).run()
    assert used.has_ended and plan.outcomes == [*range(20)]


@pytest.mark.parametrize(("seconds", "wanted"), [(0.01, set()), (0.3, {4})])
def test_more_workers_are_started_only_if_steps_are_slow(seconds, wanted):
    echo, asked = Echo(seconds=seconds), set()
    echo.workers = SimpleNamespace(prepare=asked.add, at_hand=lambda most: [])
    Scheduler(plan := Listed(20), Pool(echo, 4)).run()
    assert asked == wanted and plan.outcomes == [*range(20)]


@pytest.mark.parametrize("jobs", [1, 2, 4])
def test_a_step_that_ran_ahead_gets_no_kernel_that_its_turn_would_have_denied_it(jobs):
    echo, plan = Echo(bills={10: "a", 11: "b", 12: "c", 13: "a", 14: "bd"}), Listed(16)
    echo.ledger.budget = 2
    Scheduler(plan, Pool(echo, jobs)).run()
    assert plan.outcomes[10:] == [10, 11, "not built", 13, "not built", 15]
    assert echo.ledger.keys == {"a", "b"} and echo.log.count(("begin", 13)) == 1


class Funded(Step):
    """Even and odd steps belong to two checks, each with a budget of its own."""

    needs = Needs(builds=2)
    checks = property(lambda self: [str(self % 2)])


@pytest.mark.parametrize("jobs", [1, 4])
def test_checks_that_run_together_each_keep_to_their_own_budget_for_builds(jobs):
    echo, plan = Echo(bills=dict(enumerate("abcdef"))), Listed(6)
    echo.ledger.budget, plan.stages = 0, lambda: iter([map(Funded, range(6))])
    Scheduler(plan, Pool(echo, jobs)).run()
    assert plan.outcomes == [0, 1, 2, 3, "not built", "not built"] and echo.ledger.spent == 0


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
