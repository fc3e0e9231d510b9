"""Searching, shrinking and telling causes apart, with a rule in place of the op and of its worker."""

import contextlib
import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import opcheck.engine
from opcheck import Size, Spec, Tensor
from opcheck.case import Case, Dense, Layout
from opcheck.checks.compile import CompileFault
from opcheck.checks.memory import MemoryFault
from opcheck.checks.registry import BUILT_IN
from opcheck.engine import Settings
from opcheck.engine.schedule import Scheduler
from opcheck.engine.search import Search
from opcheck.inputs.corners import corners
from opcheck.inputs.simplest import simplest_call
from opcheck.model.kinds import Fatal, Wrong
from opcheck.model.outcome import Failed, Mismatch, Passed
from opcheck.triage import minimize
from opcheck.triage.causes import Cause
from opcheck.triage.changes import Trait, changes
from opcheck.triage.conditions import conditions_of
from opcheck.triage.shrink import OutOfAttempts
from opcheck.workers.builds import Bill, Ledger
from opcheck.workers.execute import Executor
from opcheck.workers.pool import Pool
from opcheck.workers.steps import Variant
from opcheck.workers.subject import Subject

SPEC = Spec(torch.clone, torch.clone, args={"x": Tensor(Size("m"), Size("n"))}, dtypes=[torch.float32, torch.float16])


class Pretending:
    """An executor for which a case fails with the kind that `rule(case, x)` gives, if it gives one."""

    def __init__(self, settings, rule, fresh_rule, log):
        self.subject, self.limits = Subject("cpu", SPEC, tuple(settings.selected_checks(SPEC))), settings.limits
        self.ledger, self.workers = Ledger(), mock.Mock(at_hand=range, subject=self.subject)
        self.variant, self.worker = Variant(), mock.Mock(has_explored=False, has_ended=False)
        self.settings, self.rule, self.fresh_rule, self.log = settings, rule, fresh_rule or rule, log

    allowance_for = Executor.allowance_for

    def outcome(self, rule, case):
        kind = rule(case, case.call.tensors["x"])
        self.log.append((case, kind))
        return Failed(kind, "fails") if kind else Passed()

    def run(self, case):
        return self.outcome(self.rule, case)

    def run_fresh(self, case):
        return self.outcome(self.fresh_rule, case)

    run_first = run_fresh

    def fresh(self):
        return contextlib.nullcontext(Pretending(self.settings, self.fresh_rule, None, self.log))

    def under(self, variant):
        return self

    def with_worker(self, worker):
        return copy.copy(self)

    def begin(self, step, allowance):
        result = [self.run(case) for case in step.cases], Bill()
        return mock.Mock(executor=self, worker=mock.Mock(connections=[]), seconds=1, finish=lambda: result)


@pytest.fixture
def search(tmp_path):
    def run(rule, checks, fresh_rule=None, jobs=1, **settings):
        run.log, settings = [], Settings(checks=checks, folder=tmp_path, max_examples=40, **settings)
        executor = Pretending(settings, rule, fresh_rule, run.log)
        plan = Search(executor, settings, corners(SPEC, 0), None)
        plan.investigator.on_finding = []  # nothing is saved
        Scheduler(plan, Pool(executor, jobs)).run()
        return plan.concluded()

    return run


def found(run):
    return [(finding.check, finding.kind, finding.conditions) for finding in run.findings]


def is_transposed(x):
    return "transposed" in x.traits and min(x.shape) > 1


def test_one_cause_that_fails_three_checks_is_one_finding(search):
    run = search(lambda case, x: is_transposed(x) and Wrong.VALUES, ["dense", "layout", "grad"])
    assert found(run) == [("layout", "values", ("x is transposed",))]
    assert run.findings[0].args[0].shape == (2, 2)


@pytest.mark.parametrize("jobs", [1, 4])
def test_two_causes_are_two_findings(search, jobs):
    def rule(case, x):
        return Fatal.CRASH if x.dtype == torch.float16 else is_transposed(x) and Wrong.VALUES

    assert found(search(rule, ["dense"], jobs=jobs)) == [
        ("dense", "values", ("x is transposed",)),
        ("dense", "crash", ("the dtype is float16",)),
    ]


def test_the_search_keeps_clear_of_a_known_crash(search):
    run = search(lambda case, x: x.traits != ("contiguous",) and Fatal.CRASH, ["dense"])
    assert (run.tallies["dense"].failed, run.tallies["dense"].passed) == (1, 39)


def test_the_check_that_says_most_gets_the_finding(search):
    def rule(case, x):
        return MemoryFault.READ if case.check == "memory" else Wrong.VALUES

    assert found(search(rule, ["dense", "memory"])) == [("memory", "read", ())]
    assert found(search(rule, ["dense"])) == [("dense", "values", ())]


def test_a_failure_that_needs_an_earlier_call_becomes_a_sequence(search):
    def in_a_used_worker(case, x):
        return case.check == "dense" and x.dtype == torch.float16 and Wrong.VALUES

    def in_a_fresh_one(case, x):
        return any(call.tensors["x"].dtype != x.dtype for call in case.calls) and Wrong.VALUES

    (finding,) = search(in_a_used_worker, ["dense", "state"], in_a_fresh_one).findings
    assert (finding.check, len(finding.minimal.calls)) == ("state", 2)
    assert "it follows the earlier call shown" in finding.conditions


def test_each_key_is_one_finding_whichever_sizes_show_it(search):
    def causes(fails):
        run = search(lambda case, x: x.numel and fails(x.shape[1]) and Wrong.VALUES, ["dense"])
        return sorted(finding.cause for finding in run.findings)

    assert causes(lambda n: n == 1) == ["size 1"]
    assert causes(lambda n: n % 8) == ["uneven size"]
    assert causes(lambda n: n > 16) == ["large size"]
    assert causes(lambda n: n == 1 or n > 16) == ["large size", "size 1"]


def cause_of(got=(1.0, 2.0), expected=(2.0, 2.0), **sizes):
    case = Case("dense", (simplest_call(SPEC, {"m": 8, "n": 8} | sizes),))
    wrong = Mismatch("output", *(Dense.of(torch.tensor(each)) for each in (got, expected, (0.0, 0.0))))
    conditions = [each for each in changes(SPEC, {}, case, with_values=False) if each.argument in sizes][:1]
    failure = Failed(Wrong.VALUES, "fails", wrong)
    finding = mock.Mock(check="dense", spec=SPEC, minimal=case, failure=failure, cause=conditions[0].trait)
    return Cause(finding, conditions)


def test_a_size_that_is_too_short_is_one_cause_also_at_zero():
    assert cause_of(n=1).explains(BUILT_IN["dense"], cause_of(n=0))
    assert not cause_of(n=1).explains(BUILT_IN["dense"], cause_of(m=0))


def test_a_misplaced_mask_is_a_wrong_number_and_no_overflow():
    masked = cause_of(got=(-torch.inf, 2.0), expected=(2.0, -torch.inf), m=7)
    assert cause_of(n=1).explains(BUILT_IN["dense"], masked)
    assert not cause_of(n=1).explains(BUILT_IN["dense"], cause_of(got=(-torch.inf, 2.0), m=7))


def test_every_layout_that_is_misread_is_one_cause_whatever_comes_of_it(search):
    def rule(case, x):
        return Fatal.CRASH if "expanded" in x.traits else x.traits != ("contiguous",) and Wrong.VALUES

    assert [finding.cause for finding in search(rule, ["dense", "layout"]).findings] == ["layout"]


def test_a_crash_in_another_check_has_the_known_cause_too_and_is_then_avoided(search):
    def rule(case, x):
        if case.check == "schema":
            return {"padded", "stepped", "offset", "expanded"} & {*x.traits} and Fatal.CRASH
        return is_transposed(x) and Wrong.VALUES

    assert [finding.cause for finding in search(rule, ["dense", "schema"]).findings] == ["layout"]
    assert [kind for _, kind in search.log].count(Fatal.CRASH) == 1


def test_the_conditions_of_a_crash_cost_one_more_crash_however_many_changes_it_has():
    odd = simplest_call(SPEC, {"m": 3, "n": 1}, torch.float16)
    case = Case("dense", (odd.with_inputs({"x": odd.tensors["x"].with_layout(Layout(offset=1))}),))
    crash, outcomes = Failed(Fatal.CRASH, "dies"), []

    def run(case):
        outcomes.append(crash if case.call.tensors["x"].layout.offset else Passed())
        return outcomes[-1]

    [condition] = conditions_of(SPEC, case, crash, [*changes(SPEC, {}, case)], run)
    assert condition.phrase == "x has a storage offset" and outcomes.count(crash) == 1


def test_findings_come_by_harm_and_then_by_scope(search):
    def rule(case, x):
        if x.dtype == torch.float16:
            return Fatal.CRASH
        return (not x.numel or is_transposed(x)) and Wrong.VALUES

    run = search(rule, ["dense"])
    assert [(finding.kind, finding.scope) for finding in run.findings] == [
        ("values", "beyond"),
        ("values", "extreme"),
        ("crash", "beyond"),
    ]


def test_a_condition_that_passed_once_by_luck_is_not_stated(search):
    lucky = []

    def rule(case, x):
        is_first_pass = x.dtype == torch.float32 and is_transposed(x) and not lucky
        lucky.extend([case] * is_first_pass)
        return is_transposed(x) and not is_first_pass and Wrong.VALUES

    assert [finding.conditions for finding in search(rule, ["dense"]).findings] == [("x is transposed",)]


def test_failures_that_never_come_back_are_neither_findings_nor_a_pass(search):
    run = search(lambda case, x: x.traits != ("contiguous",) and Wrong.VALUES, ["dense"], lambda case, x: None)
    assert not run.findings and not run.ok


def test_a_wrong_fake_explains_wrong_compiled_code_but_not_a_graph_break(search):
    for kind, checks in [(Wrong.VALUES, ["fake"]), (CompileFault.GRAPH_BREAK, ["fake", "compile"])]:

        def rule(case, x, kind=kind):
            return kind if case.check == "compile" else case.check == "fake" and is_transposed(x) and Wrong.STRIDES

        assert [finding.check for finding in search(rule, ["fake", "compile"], compile=True).findings] == checks


def test_nothing_more_is_compiled_once_compiled_code_is_wrong(search):
    run = search(lambda case, x: case.check == "compile" and Wrong.VALUES, ["grad", "compile"], compile=True)
    assert (run.tallies["compile"].failed, run.tallies["compile"].passed) == (1, 0)
    assert not any("compiled" in case.options for case, _ in search.log)


def test_the_engine_names_no_check_and_no_option():
    settings = {"compile", "seed"}  # of the same names as checks
    names = {*BUILT_IN, *(option for check in BUILT_IN.values() for option in check.options)} - settings
    for path in Path(opcheck.engine.__file__).parent.rglob("*.py"):
        assert not names & {*re.findall(r'"(\w+)"', path.read_text())}, path


def test_undoing_a_small_size_beside_a_long_one_makes_no_huge_call():
    spec = Spec(torch.clone, args={"x": Tensor(Size("m"), Size("n", example=4096))})
    case = Case("dense", (simplest_call(spec, {"m": 65_536, "n": 1}),))
    assert max(change.undo(case).call.tensors["x"].numel for change in changes(spec, {}, case, False)) < 2**22


def test_repeats_that_half_precision_has_by_chance_are_no_trait():
    def traits(kind):
        spec = Spec(torch.clone, args={"x": Tensor(64, 64)}, dtypes=[torch.bfloat16])
        return {change.trait for change in changes(spec, {}, Case("dense", (simplest_call(spec, kind=kind),)))}

    assert Trait.REPEATS in traits("integers") - traits("normal")


def test_a_finding_whose_inquiry_runs_out_of_time_says_how_it_was_seen(search, monkeypatch):
    monkeypatch.setattr(minimize.Minimizer, "run", mock.Mock(side_effect=OutOfAttempts))
    [finding] = search(lambda case, x: "twice" in case.options and Wrong.VALUES, ["grad"]).findings
    assert "It was seen when the backward runs a second time." in finding.message and not finding.conditions


@pytest.mark.parametrize("kind", [Fatal.CRASH, Fatal.HANG])
def test_a_death_whose_conditions_run_out_of_time_is_a_finding_and_does_not_end_the_search(search, monkeypatch, kind):
    monkeypatch.setattr(minimize.Minimizer, "run", mock.Mock(side_effect=OutOfAttempts))
    monkeypatch.setattr(minimize.Minimizer, "_seconds_for_a_first_call", lambda self: 0)
    run = search(lambda case, x: is_transposed(x) and kind, ["dense"])
    assert {finding.kind for finding in run.findings} == {kind} and run.tallies["dense"].passed > 3


def test_a_size_that_is_undone_to_avoid_a_cause_stays_so_where_the_call_would_grow_too_large():
    heads, length = Size("heads", example=2), Size("length", example=512)
    spec, dense = Spec(torch.clone, args={"x": Tensor(heads, length)}, max_elements=2048), BUILT_IN["dense"]
    small, wide = (Case("dense", (simplest_call(spec, {"heads": each, "length": 3}),)) for each in (2, 256))
    condition = [change for change in changes(spec, {}, small, with_values=False) if change.trait is Trait.UNEVEN_SIZE]
    avoided = Cause(mock.Mock(), condition).avoided(spec, dense, wide)
    assert condition and avoided.call.sizes["length"] == 128
