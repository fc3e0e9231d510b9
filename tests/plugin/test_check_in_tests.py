"""`opcheck.check` inside ordinary tests."""

import pytest

TESTS = """
import pytest
import torch
from kernels import *

import opcheck

X = torch.ones(3, 4)


def test_wrong():
    opcheck.check(double_by_rows, (X,), reference=reference)


def test_misspelt():
    opcheck.check(double, (X,), refrence=reference)


def test_a_fault_that_is_expected():
    with pytest.raises(opcheck.ConformanceError):
        opcheck.check(double_by_rows, (X,), reference=reference, name="expected")


def test_options_of_the_run():
    (run,) = opcheck.check(double, (X,), reference=reference).runs
    assert (run.seed, run.tallies["dense"].passed) == (5, 24)
    assert list(run.tallies) == ["dense", "layout", "schema", "distribution", "seed"]


@pytest.mark.opcheck(max_examples=9, seed=1)
def test_arguments_then_options_then_markers():
    (run,) = opcheck.check(double, (X,), reference=reference, checks=["dense"]).runs
    assert (run.seed, run.tallies["dense"].passed, list(run.tallies)) == (5, 9, ["dense", "distribution", "seed"])
    assert opcheck.check(double, (X,), seed=2).runs[0].seed == 2


@pytest.mark.opcheck(efort="quick")
def test_bad_marker():
    pass
"""


@pytest.mark.slow
def test_check_takes_the_options_and_fails_in_the_callers_frame(project):
    project.write("test_ops.py", TESTS)
    ran = project.pytest("--opcheck-seed=5")
    assert ran.having("failed") == {"test_wrong", "test_misspelt", "test_bad_marker"}
    assert len(ran.having("passed")) == 3
    ran.result.stdout.fnmatch_lines(
        [
            "E*Fails when x is transposed, and passes without that.",
            "test_ops.py:12: ConformanceError",
            "E*unknown option 'refrence'. Did you mean 'reference'?*",
            "test_ops.py:16: UsageError",
            "FAILED test_ops.py::test_wrong - [[]layout] double_by_rows: output*",
        ]
    )
    assert "unknown key 'efort'. Did you mean 'effort'?" in ran.output
    assert "opcheck/" not in ran.output.replace(".opcheck/", "")
    assert [finding["op"] for finding in ran.report["findings"]] == ["double_by_rows"]
