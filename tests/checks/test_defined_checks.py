"""A check that a user defines is searched, shrunk, saved and replayed like a built-in one."""

import sys

import pytest
import torch

import opcheck
from opcheck.checks import registry

CHECK = """
import os, torch, opcheck

LIMIT = float("inf")

@opcheck.define_check
def finite(trial):
    args, kwargs = trial.arguments()
    assert (trial.op(*args, **kwargs) < LIMIT).all(), "not finite"
"""
OP = """
import os, torch

def clamped(x):
    return x.nan_to_num(0, 0, 0) + (torch.inf if x.shape[-1] > 20 and not os.environ.get("MENDED") else 0)
"""
RUN = """
report = opcheck.check(clamped, (torch.randn(4, 8),), checks=["finite"], raise_exception=False, isolation={!r})
(finding,) = report.findings
print(finding.check, finding.args[0].numel(), finding.case, finding.script)
"""


@pytest.fixture(autouse=True)
def no_check_is_left_defined(monkeypatch):
    monkeypatch.setattr(registry, "_defined", {})


def check(op=torch.sin, **options):
    return opcheck.check(op, (torch.randn(4, 8),), max_examples=30, raise_exception=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("home", "isolation"), [("module", "fork"), ("script", "template")])
def test_from_a_users_file_to_replay(home, isolation, project, python, standalone, monkeypatch):
    (project / "kernels.py").write_text(OP)
    (project / "my_checks.py").write_text(CHECK)
    start = "import torch, opcheck, my_checks" if home == "module" else CHECK
    (project / "program.py").write_text(f"{start}\nfrom kernels import clamped\n{RUN.format(isolation)}")
    done = python("program.py")
    assert done.stdout.startswith("finite 21 "), done.stderr
    *_, case, script = done.stdout.split()
    replayed = python("-m", "opcheck", "replay", case)
    assert (replayed.returncode, "clamped: fails finite: not finite" in replayed.stdout) == (1, True), replayed.stderr
    assert "AssertionError: not finite" in standalone(script).stderr
    monkeypatch.setenv("MENDED", "1")
    assert python("-m", "opcheck", "replay", case).returncode == 0
    assert standalone(script).stdout == "Passed.\n"


def test_a_spec_file_defines_the_check_that_the_command_and_the_project_name(project, cli):
    spec = "spec = opcheck.Spec(clamped, args={'x': opcheck.Tensor(opcheck.Size('n'))})"
    (project / "with_own_check.py").write_text(CHECK + OP + spec)
    (project / "pyproject.toml").write_text("[tool.opcheck]\nmax-examples = 30\n")
    status, printed = cli("run", "with_own_check.py", "--check", "finite", "--write-known")
    assert (status, "x.shape[0] is 21" in printed) == (1, True), printed
    assert cli("run", "with_own_check.py", "--check", "finite")[0] == 0


@pytest.mark.parametrize(("target", "status"), [("plugged:strict", 1), ("plugged:absent", 2)])
def test_an_entry_point(target, status, project, cli, request):
    (project / "plugged.py").write_text("def strict(trial):\n    assert not trial.arguments()[0][0].numel()\n")
    (project / "plugged-1.0.dist-info").mkdir()
    (project / "plugged-1.0.dist-info/METADATA").write_text("Name: plugged\nVersion: 1.0\n")
    (project / "plugged-1.0.dist-info/entry_points.txt").write_text(f"[opcheck.checks]\nstrict = {target}\n")
    (project / "plain.py").write_text("import opcheck\nspec = opcheck.Spec(abs, args={'x': opcheck.Tensor(2)})")
    sys.path.insert(0, str(project))
    registry._load_entry_points.cache_clear()
    request.addfinalizer(registry._load_entry_points.cache_clear)
    code, printed = cli("run", "plain.py", "--max-examples", "2")
    assert code == status
    assert ("[strict] spec: fails strict" if status == 1 else "cannot load the entry point strict") in printed


def test_it_runs_beside_the_built_in_checks_and_may_skip():
    @opcheck.define_check
    def keeps_shape(trial):
        (x,), _ = trial.arguments()
        if not x.is_contiguous():
            raise opcheck.Skip("strided")
        assert trial.op(x).shape == trial.reference(x).shape

    report = check(reference=torch.sin)
    tallies = report.runs[0].tallies
    assert report.ok and tallies["dense"].passed
    assert tallies["keeps_shape"].passed and tallies["keeps_shape"].skips["strided"]


def test_a_check_that_errs_on_most_calls_is_no_pass():
    @opcheck.define_check
    def mostly_errs(trial):
        (x,), _ = trial.arguments()
        x.sum(0 if x.shape == (0, *x.shape[1:]) or not x.is_contiguous() else 7)

    report = check()
    assert report.runs[0].tallies["mostly_errs"].passed and not report.ok
    assert "mostly_errs could not run on most of its calls" in str(report)


def typo(trial):
    assert all(trial.opp for _ in range(2))


def returns(trial):
    return False


@pytest.mark.parametrize(
    ("function", "cause"), [(typo, "itself raises AttributeError at test_defined_checks.py"), (returns, "returns a")]
)
def test_a_mistake_in_the_check_is_neither_a_finding_nor_a_pass(function, cause):
    opcheck.define_check(function)
    report = check()
    assert (report.findings, report.ok) == ([], False)
    assert f"the check {function.__name__} never ran: the check {cause}" in str(report)


def test_pytests_way_to_fail_is_an_assertion_too():
    @opcheck.define_check
    def never(trial):
        pytest.fail("bad")

    (finding,) = check(checks=["never"]).findings
    assert (finding.kind, finding.message) == ("assertion", "sin: fails never: bad")


def test_an_op_that_raises_is_reported_once():
    @opcheck.define_check
    def runs(trial):
        trial.op(*trial.arguments()[0])

    def op(x):
        return x.view(-1).view(x.shape) * 2

    assert [finding.check for finding in check(op, reference=lambda x: x + x).findings] == ["layout"]


def dense(trial): ...
def greedy(trial, more): ...
def lazy(trial):
    yield


@pytest.mark.parametrize(
    ("function", "cause"),
    [(dense, "built-in"), (greedy, "one argument"), (lazy, "generator"), (lambda trial: None, "has a name")],
)
def test_a_function_that_cannot_be_a_check_is_refused(function, cause):
    with pytest.raises(opcheck.UsageError, match=cause):
        opcheck.define_check(function)
