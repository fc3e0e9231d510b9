"""In an inferred domain, what the op cleanly refuses is a limit. These follow docs/guides/kernel.md."""

import json
import runpy
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import opcheck
from opcheck import Size, Spec, Tensor
from opcheck.case import Case, Layout
from opcheck.checks.base import Needs
from opcheck.checks.dense import DenseCheck
from opcheck.engine import Settings, log, run_spec
from opcheck.engine.search import DETOUR, Search
from opcheck.inputs.simplest import simplest_call
from opcheck.model.kinds import Fatal
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.model.raised import Origin, Raised
from opcheck.triage import asserts
from opcheck.workers.execute import Executor
from opcheck.workers.limits import Deadline
from opcheck.workers.steps import Cases, damages_the_worker
from opcheck.workers.subject import Subject

BF16 = torch.bfloat16


def double(x):
    return 2 * x


def check(op, x=None, **options):
    torch.manual_seed(0)
    x = torch.randn(8, 16) if x is None else x
    defaults = {"reference": double, "checks": ["dense", "grad"], "max_examples": 50}
    return opcheck.check(op, (x,), raise_exception=False, **defaults | options)


def picky(x):
    assert x.is_contiguous() and x.dtype in (torch.float16, BF16)
    return (2 * x.view(-1, x.shape[-1])).view(x.shape)  # raises by accident on an empty tensor


def test_each_cause_of_a_refusal_is_one_limit():
    report = check(picky, torch.randn(8, 16, dtype=BF16))
    assert report.ok and report.exit_status == 0
    assert sorted(limit.family for limit in report.limits) == ["dtype", "empty", "layout"]
    # Without pytest's rewriting of asserts, two of them have one text and share a line.
    assert all(part in str(report) for limit in report.limits for part in (*limit.conditions, limit.text))
    assert report.runs[0].tallies["dense"].passed >= 50  # none of the search was used up


@pytest.mark.slow
def test_strict_makes_findings_of_them():
    report = check(picky, torch.randn(8, 16, dtype=BF16), strict=True)
    assert {finding.kind for finding in report.findings} == {"raises AssertionError", "raises RuntimeError"}
    assert not report.limits


def test_a_written_spec_is_a_promise():
    run = run_spec(Spec(picky, double, args={"x": Tensor(Size("n", min=1))}), Settings(max_examples=2))
    assert run.findings and not run.limits


def failing_backward(when):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, gradient):
            assert not when(gradient)
            return 2 * gradient

    return Double.apply


def raising(when, error):
    def op(x):
        if when(x):
            error()
        return 2 * x

    return op


def refuse():
    raise ValueError("not for this")


def stumble():
    return {}["missing"]


def fault():
    raise RuntimeError("an illegal memory access was encountered")


def decline():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic(...)`")


def is_strided(x):
    return not x.is_contiguous()


LIMITS = {
    "its own raise": raising(is_strided, refuse),
    "a CUDA library's status": raising(is_strided, decline),
    "torch._check": raising(is_strided, lambda: torch._check(False)),
    "an accident on an empty tensor": raising(lambda x: not x.numel(), stumble),
    "an accident on a whole dtype": raising(lambda x: x.dtype == BF16, stumble),
    "an accident at another rank": raising(lambda x: x.dim() > 2, stumble),
    "a backward on a whole dtype": failing_backward(lambda gradient: gradient.dtype == BF16),
}
FINDINGS = {
    "an accident on a layout": raising(is_strided, stumble),
    "torch's complaint about a layout": lambda x: (2 * x.view(-1)).view(x.shape),
    "an accident on a size": raising(lambda x: x.shape[-1] == 1, stumble),
    "an accident on a layout of one dtype": raising(lambda x: x.dtype == torch.float32 and is_strided(x), stumble),
    "an illegal access on an empty tensor": raising(lambda x: not x.numel(), fault),
    "a wrong shape on an empty tensor": lambda x: 2 * x if x.numel() else x.new_zeros(1),
    "an assert in the backward": failing_backward(is_strided),
    "no gradient on some calls": lambda x: 2 * (x.detach() if x.shape[-1] == 1 else x),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit(name):
    report = check(LIMITS[name])
    assert report.ok and len(report.limits) == 1, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding(name):
    report = check(FINDINGS[name])
    assert len(report.findings) == 1, str(report)


def test_an_input_that_never_gets_a_gradient_is_a_limit_and_one_of_zeros_is_a_finding():
    def verdict(frozen):
        args = torch.randn(4, 8), torch.randn(4, 8)
        options = {"reference": torch.mul, "checks": ["grad"], "max_examples": 6, "raise_exception": False}
        report = opcheck.check(lambda x, w: x * frozen(w), args, name="op", **options)
        return [limit.message for limit in report.limits], len(report.findings)

    assert verdict(lambda w: w.detach()) == (["op: gives w no gradient"], 0)
    assert verdict(lambda w: w.detach() + 0 * w) == ([], 1)


@pytest.mark.parametrize("step", [8, 64])
def test_a_limit_does_not_hide_a_fault(step):
    def op(x):
        assert x.dtype == BF16 and x.shape[-1] % step == 0
        return 2 * x + (x.shape[-1] > 128)

    (finding,) = check(op, torch.randn(8, 64, dtype=BF16), checks=["dense"]).findings
    assert finding.args[0].shape[-1] == 128 + step


def test_a_count_that_the_reference_only_clamps_may_be_refused():
    def largest(x, k):
        return x.sort(descending=True).values[..., :k]

    report = opcheck.check(lambda x, k: x.topk(k).values, (torch.randn(4, 9), 3), reference=largest, checks=["dense"])
    assert any("out of range" in limit.message for limit in report.limits)


def cublas_finds_no_memory():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), cublas_finds_no_memory], ids=["torch", "cuBLAS"])
def test_running_out_of_memory_is_a_skip(allocate):
    report = check(raising(lambda x: x.numel() > 1000, allocate))
    assert report.ok and not report.limits
    assert "elements or more" in str(report) and "not enough memory" in report.verbose()


@pytest.mark.slow
def test_limits_are_in_every_format_and_a_known_failure_that_has_become_one_fails_nothing(cli, project):
    (project / "printed.py").write_text(check(picky, torch.randn(8, 16, dtype=BF16), max_examples=1).spec_source())
    entry = '[[tool.opcheck.known-failures]]\nop = "picky"\ncheck = "layout"\nreason = "contiguous only"\n'
    (project / "pyproject.toml").write_text(entry)
    options = ["--max-examples", 20, "--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    status, printed = cli("run", "printed.py", *options)
    assert status == 0 and "Limit: picky" in printed
    limits = json.loads((project / "r.json").read_text())["limits"]
    assert limits and all(limit.keys() == {"op", "message"} for limit in limits)
    in_junit = [each.text for each in ElementTree.parse(project / "r.xml").iter("skipped")]
    assert all(limit["message"] in in_junit for limit in limits)
    assert 'id="limits"' in (project / "r.html").read_text()
    (project / "pyproject.toml").unlink()
    assert cli("run", "printed.py", "--max-examples", 20, "--strict")[0] == 1
    replayed = {cli("replay", case)[0] for case in project.glob(".opcheck/*.json")}
    assert replayed == {1}


def test_an_assert_of_several_lines_is_quoted_whole_and_once(project):
    source = "def op(x):\n    assert (x.is_contiguous()\n        and x.itemsize == 4)\n    return 2 * x"
    (project / "picky.py").write_text(source)  # pytest would rewrite an assert in this file
    op = runpy.run_path(str(project / "picky.py"))["op"]
    report = opcheck.check(op, (torch.randn(4, 8),), reference=lambda x: 2 * x, checks=["dense"], max_examples=30)
    assert len(report.limits) > 1 and str(report).count("assert x.is_contiguous() and x.itemsize == 4") == 1, str(
        report
    )


@pytest.mark.slow
def test_what_inductor_cannot_build_is_a_limit():
    def op(x):
        if x.shape[-1] == 1:
            from torch._inductor import list_mode_options

            list_mode_options("no such mode")
        return 2 * x

    report = check(op)
    assert report.ok and any("no such mode" in limit.message for limit in report.limits)


def test_the_nearest_calls_run_even_if_the_refused_ones_have_used_up_their_time(monkeypatch):
    def op(x):
        assert x.is_contiguous()
        return 2 * x

    def detour_and_run_out_of_time(self, *args):
        if found := detour(self, *args):
            self.stage.ends = Deadline(0)
        return found

    detour, recorded = Search._detour, []
    monkeypatch.setattr(Search, "_detour", detour_and_run_out_of_time)
    monkeypatch.setattr(log, "ran", lambda why, *_: recorded.append(why))
    assert check(op, jobs=1).runs[0].cut_short and DETOUR in recorded


DEVICE_ASSERT = "CUDA error: device-side assert triggered"


def asserts_on_the_device(x):
    if not x.is_contiguous():
        raise RuntimeError(DEVICE_ASSERT)
    return 2 * x


@pytest.mark.parametrize("is_compiled", [True, False])
def test_an_assert_on_the_device_is_a_limit_only_of_an_op_without_python(monkeypatch, is_compiled, tmp_path):
    monkeypatch.setattr(asserts, "inspect", SimpleNamespace(isbuiltin=lambda op: is_compiled))
    report = check(asserts_on_the_device, folder=tmp_path / "found")
    limits = [limit.conditions for limit in report.limits if DEVICE_ASSERT in limit.message]
    assert limits == [("x is transposed",)] * is_compiled
    assert report.ok == is_compiled == (not report.findings) == (not any(tmp_path.glob("found/*.json")))


def test_an_assert_on_one_layout_hides_no_wrong_value_on_another(monkeypatch):
    def op(x):
        if x.dim() > 1 and x.stride(-2) < x.stride(-1) and x.stride(-2):
            raise RuntimeError(DEVICE_ASSERT)
        return 2 * x + (x.storage_offset() > 0)

    monkeypatch.setattr(asserts, "inspect", SimpleNamespace(isbuiltin=lambda op: True))
    report = check(op, checks=["dense"])
    assert [finding.conditions for finding in report.findings] == [("x has a storage offset",)]
    assert any(DEVICE_ASSERT in limit.message for limit in report.limits)


def test_an_assert_on_an_incoming_gradient_ends_few_workers(monkeypatch, tmp_path):
    log = tmp_path / "asserts"
    log.touch()

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, incoming):
            if incoming.storage_offset():
                log.write_text(log.read_text() + ".")
                raise RuntimeError(DEVICE_ASSERT)
            return 2 * incoming

    monkeypatch.setattr(asserts, "inspect", SimpleNamespace(isbuiltin=lambda op: True))
    report = check(lambda x: Doubling.apply(x), checks=["grad"], jobs=1, max_examples=200)
    assert report.ok and 0 < len(log.read_text()) < 8, str(report)


def test_a_known_assert_stays_a_limit_when_the_driver_has_other_words_for_it():
    spec = Spec(torch.clone, args={"x": Tensor(4, 8)}, inferred=True)
    known, executor = asserts.DeviceAsserts(mock.Mock(), spec), mock.Mock(run=lambda case: Passed())
    executor.subject = Subject("cpu", spec, (DenseCheck(),))
    plain = simplest_call(spec)
    transposed = plain.with_inputs({"x": plain.tensors["x"].with_layout(Layout.named("transposed", 2))})

    def is_refusal(call, text):
        failed = Failed(Fatal.DEVICE_ERROR, text, raised=Raised(text, Origin.DEVICE))
        return known.is_refusal(Case("dense", (call,)), failed, executor)

    assert not is_refusal(transposed, "unspecified launch failure") and is_refusal(transposed, DEVICE_ASSERT)
    assert is_refusal(transposed, "unspecified launch failure") and not is_refusal(plain, "unspecified launch failure")


@pytest.mark.parametrize(("last", "outcome"), [("invoke", Failed), ("invoke_reference", Skipped)])
def test_an_assert_on_the_device_belongs_to_the_function_that_ran_last(last, outcome):
    class Tripping(DenseCheck):
        name = "tripping"

        def run(self, trial, case):
            getattr(trial, last)(trial.inputs())
            raise RuntimeError(DEVICE_ASSERT)  # it shows only at the next wait

    spec = Spec(double, double, args={"x": Tensor(Size("n"))})
    step = Cases((Case("tripping", (simplest_call(spec),)),) * 2, Needs())
    _, only = step(Subject("cpu", spec, (Tripping(),)))
    assert isinstance(only, outcome) and damages_the_worker(only)


def test_attempts_at_the_nearest_call_ask_the_reference_once_it_has_refused_a_call(monkeypatch):
    def reference(x):
        assert x.shape[-1] > 1
        return 2 * x

    attempts = []
    for name in ("call_only", "call_unasked"):
        usual = getattr(Executor, name)
        monkeypatch.setattr(Executor, name, lambda *args, name=name, usual=usual: attempts.append(name) or usual(*args))
    assert check(picky, torch.randn(8, 16, dtype=BF16), reference=reference, sizes={"x_1": {"min": 1}}).ok
    assert attempts[0] == "call_unasked" and attempts[-1] == "call_only"
