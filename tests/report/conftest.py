"""A report made by hand, so that these tests do not move when the search does."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from opcheck import Finding, Report, Size, Spec, Tensor
from opcheck.case import Call, Case, Dense
from opcheck.model.outcome import Failed, Mismatch
from opcheck.report.digest import Digest
from opcheck.report.digesting import digest_of
from opcheck.report.report import Run, Tally


def make_run(name, **tallies):
    spec = Spec(torch.neg, args={"x": Tensor(Size("m"), Size("n"))}, name=name)
    return Run(spec, "cpu", 0, {check: Tally(*counts) for check, counts in tallies.items()})


def make_report(name, message):
    x = torch.tensor([[1.0, 3.0], [2.0, 4.0]]).t()
    call = Call({"m": 2, "n": 2}, {"x": Dense.of(x)})
    evidence = Mismatch("output", *map(Dense.of, (2 * x.t(), 2 * x.contiguous(), torch.zeros(2, 2))))
    wrong = make_run(name, dense=(90, 9), layout=(30, 10, Counter({"every input is contiguous": 60})), leak=(0, 4))
    wrong.coverage.add(call)
    wrong.coverage.add(Call({"m": 0, "n": 129}, {"x": Dense((0, 129), torch.float16)}))
    case = Path(".opcheck/scale-layout-0123abcd.json").absolute()
    case.parent.mkdir(exist_ok=True)
    case.with_suffix(".py").write_text(f"# {message}\ndef main():\n    assert 1 < 2\n", errors="replace")
    failure, script = Failed("values", message, evidence), case.with_suffix(".py")
    minimal = Case("layout", (call,))
    wrong.findings = [Finding(wrong.spec, "cpu", minimal, failure, ("x is transposed",), case=case, script=script)]
    leak = Failed("growth", "leaks 16 bytes on each call")
    wrong.known = [Finding(wrong.spec, "cpu", Case("leak", (call,)), leak, known="the cache is never emptied")]
    right = make_run("shift", dense=(100,), sparse=(0, 0, Counter({"no result is sparse": 100})))
    right.notes = ["The size n could not be varied."]
    return Report([wrong, right], stale=["[dense] shift: wrong on NaN"])


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name="scale", message="output[0, 1]: got 6, expected 4": make_report(name, message)


@pytest.fixture
def digested():
    return lambda report: Digest([digest_of(run) for run in report.runs], report.stale)
