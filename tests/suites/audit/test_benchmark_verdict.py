"""Where a benchmark's verdict differs from ours, and what `check_solutions` keeps between calls."""

from pathlib import Path

import pytest
import torch

import opcheck

PROBLEM = """
import os, time, torch

class Model(torch.nn.Module):
    def forward(self, x):
        {forward}

get_init_inputs, get_inputs = list, lambda: [torch.rand(4, 64)]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        {forward}
"""
SLOW_AND_COUNTED = "time.sleep(0.002); x.is_meta or print(file=open('calls.txt', 'a')); return 2 * x"


def audited(problem, solution, scope="example"):
    Path("problem.py").write_text(PROBLEM.format(forward=problem))
    Path("solution.py").write_text(SOLUTION.format(forward=solution))
    options = {"scope": scope, "checks": ["problem"], "raise_exception": False}
    [run] = opcheck.check_solutions("solution.py", "problem.py", **options).runs
    return run


def its_verdict(run):
    return run.extras["benchmark_verdict"], run.extras["benchmark_reason"]


def test_a_rejection_for_the_problems_own_tf32_says_so(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # as in the workers of a GPU
    run = audited("return 2 * x * (1.001 if torch.backends.cudnn.allow_tf32 else 1)", "return x + x")
    assert run.ok and its_verdict(run)[0] == "rejected"
    [note] = run.notes
    assert "own convolutions run in TF32" in note and "rounding" not in note


def test_a_fault_that_comes_on_some_calls_is_found_and_is_not_called_rounding():
    run = audited("return 2 * x", "y = 2 * x; y[0, 0] += self.calls % 12 == 4; return y")
    [finding] = run.findings
    assert finding.scope == "example" and "fresh process" not in finding.message
    assert "exceeded in 1 of 256 elements. The same call gives another result" in its_verdict(run)[1]


def test_the_draw_that_the_benchmark_rejects_is_judged():
    run = audited("return 2 * x", "return 2 * x + (torch.initial_seed() == 3)")
    assert [finding.scope for finding in run.findings] == ["example"] and not run.notes


def test_rounding_is_given_as_the_cause_once_that_draw_has_passed():
    run = audited("return x + 10_000 - 10_000", "return x.clone()")
    assert run.ok and "on the same inputs, rounding explains the error" in run.notes[0]


def test_a_gross_error_counts_though_a_fresh_process_does_not_show_it():
    run = audited("return 2 * x", "return 2 * x + (self.calls > 5)")
    [finding] = run.findings
    assert "seen once" in finding.message and finding.script.is_file()
    assert run.notes == ["KernelBench accepts it, since it did not meet that error in its own draws."]


def test_the_problem_does_not_run_again_for_a_second_solution():
    assert audited(SLOW_AND_COUNTED, "return x + x", "values").ok
    Path("calls.txt").unlink()
    second = audited(SLOW_AND_COUNTED, "return x * 2", "values")
    assert second.ok and its_verdict(second)[0] == "accepted" and not Path("calls.txt").exists()
    assert audited(SLOW_AND_COUNTED, "return 2 * x.abs()", "values").findings[0].scope == "values"
    assert not audited(SLOW_AND_COUNTED.replace("2 * x", "3 * x"), "return x * 2", "values").ok


def test_a_solution_that_changes_the_problem_does_not_affect_the_next():
    spoils = "Model.forward = lambda _, x: 3 * x; return 3 * x"
    assert "replaces Model.forward" in audited(SLOW_AND_COUNTED, spoils).findings[0].message
    assert audited(SLOW_AND_COUNTED, "return x + x").ok
    assert not audited(SLOW_AND_COUNTED, "return 3 * x").ok


def test_results_that_were_kept_under_other_settings_are_not_used():
    problem = "time.sleep(0.002); return (3 if torch.backends.cuda.matmul.fp32_precision == 'tf32' else 2) * x"
    run = audited(problem, "torch.backends.cuda.matmul.fp32_precision = 'tf32'; return 3 * x")
    assert its_verdict(run)[0] == "accepted"


def test_the_saved_failures_of_a_solution_do_not_run_on_the_next_of_its_name(monkeypatch):
    settings = []
    monkeypatch.setattr("opcheck.suites.audit.solution.search_beyond", lambda *given: settings.append(given[-1]))
    audited("return 2 * x", "return x + x", "beyond")
    assert settings[0].earlier == frozenset()


@pytest.mark.parametrize("patch", ["torch.Tensor.add = torch.Tensor.sub", "torch.nn.Linear.forward = None"])
def test_a_patch_of_an_inherited_or_an_own_method_is_found(patch):
    assert "replaces" in audited("return 2 * x", f"{patch}; return 2 * x").findings[0].message
