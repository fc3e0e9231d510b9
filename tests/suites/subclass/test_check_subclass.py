import functools
import importlib
import sys
from pathlib import Path

import pytest
import torch

import impl
import opcheck
from opcheck.engine import Settings, replay
from tests import warm_python

sys.path.insert(0, str(Path(__file__).parent))
wrappers = importlib.import_module("wrappers")


@pytest.fixture
def check(tmp_path):
    def run(make, example=None, **options):
        if example is None:
            example = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
        return opcheck.check_subclass(make, example, **{"raise_exception": False, "folder": tmp_path} | options)

    return run


@pytest.mark.slow
def test_the_two_four_tensor_passes(check, device):
    example = impl.prune_2_4(torch.randn(16, 32, device=device).half())
    report = check(impl.to_sparse_semi_structured, example, compile=True, max_graphs=1)
    assert report.ok, report
    status = {call: row.status for call, row in report.support.items()}
    assert status["w[half:]"] == "unsupported"
    for call in ("w.t()", "module.load_state_dict(state)", "torch.load(weights_only=True)", "F.linear(x, w, b)"):
        assert status[call] == "supported"
    assert sum(run.tallies["compile"].passed for run in report.runs if "compile" in run.tallies) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "dtype"), [(127, torch.bfloat16), (7, torch.float32)])
def test_a_quantized_subclass_raises_no_false_alarm(check, levels, dtype):
    make = functools.partial(wrappers.quantized, levels=levels)
    report = check(make, torch.randn(16, 16).to(dtype), ops=["t", "slice", "to", "copy_", "linear", "addmm"])
    assert report.ok, report
    assert report.loss == pytest.approx(0.5 / levels, rel=1)


def test_torchs_own_limits_on_wrappers_are_no_findings(check):
    ops = ["t", "slice", "clone", "deepcopy", "save", "mm"]
    report = check(wrappers.Passing, to_dense=lambda w: w.inner, ops=ops)
    assert report.ok, report
    deepcopy = report.support["copy.deepcopy(w)"]
    assert "storage offset" in deepcopy.reason or (deepcopy.passed and torch.__version__ >= "2.14")
    assert "inference_mode" in report.support["torch.mm(x, w.t())"].reason


# The fault, the op that is blamed, and the other ops that it takes to show it.
PLANTED = [
    ("make ignores strides", "make", []),
    ("t keeps the shape", "t", []),
    ("t skips a square", "t", []),
    ("t never flips back", "t", []),
    ("slice forgets the flag", "slice", ["t"]),
    ("slice misplaces scales", "slice", []),
    ("clone drops the flag", "clone", ["t"]),
    ("clone shares memory", "clone", []),
    ("clone shares scales", "clone", []),
    ("to ignores the dtype", "to", []),
    ("copy_ forgets the scales", "copy_", []),
    ("flatten drops the flag", "flatten", ["t"]),
    ("unflatten reads values", "fake", []),
    ("linear ignores strides", "linear", []),
    ("linear views its input", "linear", []),
    ("linear drops the bias in inference mode", "linear", []),
    ("linear leaks", "linear", []),
    ("addmm ignores alpha", "addmm", []),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "op", "others"), PLANTED)
def test_a_planted_fault_is_one_finding_that_names_its_op(check, fault, op, others):
    report = check(functools.partial(wrappers.quantized, fault=fault), ops=[op, *others])
    assert [finding.op for finding in report.findings] == [f"Scaled.{op}"], report
    assert report.findings[0].args[0].numel() <= 16


def test_a_graph_break_is_found_only_with_compile(check):
    make = functools.partial(wrappers.exact, fault="linear breaks the graph")
    assert check(make, ops=["linear"]).ok
    [finding] = check(make, ops=["linear"], compile=True).findings
    assert (finding.check, finding.kind) == ("compile", "graph break")


def test_a_finding_replays_and_its_script_needs_no_opcheck(check, tmp_path):
    with pytest.raises(opcheck.ConformanceError, match=r"Scaled.t: w.t\(\) has the shape") as raised:
        check(functools.partial(wrappers.exact, fault="t keeps the shape"), ops=["t"], raise_exception=True)
    [finding] = raised.value.report.findings
    assert replay(finding.case, Settings()).findings
    source = finding.script.read_text()
    assert "import opcheck" not in source and "from opcheck" not in source
    mended = tmp_path / "mended.py"
    mended.write_text(source.replace("'t keeps the shape'", "None"))
    runs = [warm_python.run(s, cwd="/") for s in (finding.script, mended)]
    assert "has the shape" in runs[0].stderr
    assert runs[1].returncode == 0, runs[1].stderr


def test_a_subclass_that_supports_nothing_is_no_pass(check):
    report = check(wrappers.Opaque, to_dense=lambda w: w.inner, ops=["t", "clone", "deepcopy", "linear"])
    assert not report.findings and not report.ok
    assert {row.status for row in report.support.values() if row.op != "make"} == {"unsupported"}
    assert "Opaque has no aten.t.default" in str(report)


def test_a_class_that_safe_loading_refuses_is_a_finding(check):
    [finding] = check(wrappers.Opaque, to_dense=lambda w: w.inner, ops=["save", "safe load"]).findings
    assert "Opaque" in finding.message and "add_safe_globals" in finding.message


def blocks_of_eight(dense):
    assert dense.shape[0] % 8 == 0 and dense.shape[1] % 8 == 0
    return wrappers.exact(dense)


def test_refused_shapes_are_outside_the_domain_and_a_large_example_is_cropped(check):
    report = check(blocks_of_eight, torch.randn(2048, 1024), ops=["t", "linear"], isolation="template")
    assert report.ok, report
    assert not any(run.notes for run in report.runs)
    assert max(report.runs[0].coverage.sizes["d0"]) <= 64


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (3, {}, "make must be a function"),
        (torch.clone, {}, "instance of a tensor subclass"),
        (impl.to_sparse_semi_structured, {}, "make raises on the example"),
        (wrappers.Opaque, {}, "pass a to_dense"),
        (wrappers.exact, {"example": [1.0]}, "plain dense tensor"),
        (wrappers.exact, {"example": torch.zeros(0, 4)}, "needs real values"),
        (wrappers.exact, {"ops": ["liner"]}, "Did you mean 'linear'"),
        (wrappers.exact, {"sead": 1}, "unknown option"),
    ],
)
def test_a_wrong_call_names_its_cause(check, make, options, message):
    with pytest.raises(opcheck.UsageError, match=message):
        check(make, **options)
