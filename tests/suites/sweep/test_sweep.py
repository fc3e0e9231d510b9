import functools
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opcheck.cli import app
from opcheck.errors import UsageError
from tests import warm_python

sys.path.insert(0, str(Path(__file__).parent))
DATABASE = "torch.testing._internal.common_methods_invocations"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Sweeps the planted database, which forked workers inherit."""
    monkeypatch.setitem(sys.modules, DATABASE, importlib.import_module("planted_database"))
    monkeypatch.setenv("INTERRUPT_MARKER", str(tmp_path / "marker"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        fixed = ["--isolation", "fork", "--folder", str(tmp_path / "saved"), "--json", "report.json"]
        result = CliRunner().invoke(app, ["sweep", "aten", *arguments, *fixed], catch_exceptions=False)
        return result, json.loads((tmp_path / "report.json").read_text())

    return run


def found(report):
    return {finding["op"]: (finding["check"], finding["kind"]) for finding in report["findings"]}


def test_faults_are_found_and_grouped_by_cause(sweep):
    result, report = sweep("--ops", "ignores_strides", "views_by_accident", "wrong_fake", "wrong_fake_too", "sound")
    assert result.exit_code == 1
    assert found(report) == {
        "ignores_strides": ("layout", "values"),
        "views_by_accident": ("layout", "raises RuntimeError"),
        "wrong_fake": ("fake", "strides"),
        "wrong_fake_too": ("fake", "strides"),
    }
    assert "the fake of planted_sweep::copied has the wrong strides: 2 entries" in result.stdout
    assert "4 entries faulty, from 3 causes; 1 entry passed" in result.stdout
    assert report["findings"][2]["call"]["x"] == "float32[2, 2] strides (1, 2)"
    replayed = CliRunner().invoke(app, ["replay", "saved", "--isolation", "fork"], catch_exceptions=False)
    assert "4 findings" in replayed.stdout


@pytest.mark.parametrize(
    ("op", "reason"),
    [("is_a_view", "needs another layout"), ("states_its_needs", "needs another layout"), ("seeded_noise", "random")],
)
def test_what_is_by_design_is_skipped_with_its_reason(sweep, op, reason):
    result, report = sweep("--ops", op)
    assert result.exit_code == 0, result.stdout
    [layout] = [row for row in report["checks"] if row["check"] == "layout"]
    assert layout["passed"] and any(reason in text for text in layout["skips"])


def test_an_op_that_takes_odder_strides_has_no_precondition(sweep):
    assert list(found(sweep("--ops", "mistakes_a_layout")[1])) == ["mistakes_a_layout"]


@pytest.mark.slow
def test_a_crash_and_a_hang_are_findings_and_the_sweep_goes_on(sweep):
    result, report = sweep("--ops", "crashes", "hangs", "sound", "--jobs", "1", "--timeout", "1.5")
    assert found(report) == {"crashes": ("layout", "crash"), "hangs": ("layout", "hang")}, result.stdout
    assert all(row["passed"] for row in report["checks"] if row["op"] == "sound")


@pytest.mark.parametrize("first", ["spoils_the_worker", "jiterator_like"])
def test_one_entry_does_not_cost_the_next_its_verdict(sweep, first):
    result, _ = sweep("--ops", first, "sound", "--jobs", "1")
    assert "2 entries passed" in result.stdout


@pytest.mark.slow
def test_an_interrupted_sweep_keeps_its_findings_and_resumes(sweep, tmp_path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, handler))
    arguments = "--ops", "wrong_fake", "interrupts_once", "sound", "--jobs", "1"
    (tmp_path / "marker").write_text(str(os.getpid()))
    result, before = sweep(*arguments)
    assert "Run the same command for the other 2" in result.stdout and list(found(before)) == ["wrong_fake"]
    saved = Path(before["findings"][0]["case"]).stat().st_mtime_ns
    result, after = sweep(*arguments)
    assert "3 entries, 1 of them resumed" in result.stdout and "2 entries passed" in result.stdout
    assert Path(after["findings"][0]["case"]).stat().st_mtime_ns == saved
    assert "resumed" not in sweep(*arguments)[0].stdout


def test_max_examples_limits_the_calls_of_an_entry(sweep):
    _, report = sweep("--ops", "sound", "--max-examples", "5")
    assert [row["passed"] + row["skipped"] for row in report["checks"]] == [5, 5]


def test_an_entry_without_samples_is_no_pass(sweep):
    result, report = sweep("--ops", "sound.elsewhere")
    assert result.exit_code == 2 and not report["ok"]
    assert "has no samples for cpu" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ops", "suond"], "Did you mean 'sound'"),
        (["sound"], "go after --ops"),
        (["--check", "grad"], "only these checks"),
        (["--jobs", "0"], "at least 1"),
    ],
)
def test_a_wrong_call_names_its_cause(sweep, arguments, message):
    with pytest.raises(UsageError, match=message):
        sweep(*arguments)


def test_a_missing_dependency_says_what_to_install(sweep, monkeypatch):
    monkeypatch.delitem(sys.modules, DATABASE)
    monkeypatch.delitem(sys.modules, "torch.testing._internal.common_utils", raising=False)
    monkeypatch.setitem(sys.modules, "expecttest", None)
    with pytest.raises(UsageError, match="pip install expecttest"):
        sweep("--ops", "add")


@pytest.mark.slow
def test_torchs_own_database_through_template_workers(tmp_path, device):
    ops = "div.floor_rounding", "view", "as_strided", "nn.functional.dropout", "empty_like", "mm"
    command = [sys.executable, "-m", "opcheck", "sweep", "aten", "--ops", *ops, "--device", device, "--jobs", "1"]
    options = ["--isolation", "template", "--folder", tmp_path, "--json", tmp_path / "report"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    report = json.loads((tmp_path / "report").read_text())
    assert {row["op"] for row in report["checks"] if row["passed"]} == {*ops}, done.stdout + done.stderr
    assert {*found(report)} <= {"div.floor_rounding"}  # a true fault, until torch mends it
    for finding in report["findings"]:
        script = warm_python.run(finding["script"], cwd="/")
        assert "strides" in script.stderr
