"""Each check finds its kind of fault, and its saved case and script fail until the op is mended."""

import secrets

import pytest
import torch

import opcheck

FAULTS = [
    ("drops_tail", "dense", "values"),
    ("wrong_dtype", "dense", "dtype"),
    ("ignores_strides", "layout", "values"),
    ("segfaults", "layout", "crash"),
    ("reads_past_the_end", "memory", "read"),
    ("writes_past_the_end", "memory", "write"),
    ("skips_zeros", "memory", "unwritten"),
    ("mutates_halves", "schema", "mutation"),
    ("needs_grad_mode", "modes", "values"),
    ("keeps_input_order", "fake", "strides"),
    ("flat_backward", "grad", "values"),
    ("reuses_its_output", "state", "overwritten"),
    ("caches_by_address", "state", "values"),
    ("keeps_a_copy", "leak", "growth"),
    ("claims_coalesced", "sparse", "coalesced"),
]


def check(op, **options):
    torch.manual_seed(0)
    return opcheck.check(op, (torch.randn(8, 16),), raise_exception=False, **{"max_examples": 70} | options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "by", "kind"), FAULTS)
def test_a_fault_is_found_once_and_stops_failing_when_mended(name, by, kind, faulty, standalone, cli, monkeypatch):
    op = getattr(faulty, name)
    (finding,) = check(op, reference=faulty.double).findings
    assert (finding.check, finding.kind) == (by, kind)
    assert name in finding.message
    assert finding.args[0].numel() <= 33
    failed = standalone(finding.script)
    assert failed.returncode < 0 if kind == "crash" else "Fault" in failed.stderr or "AssertionError" in failed.stderr
    assert cli("replay", finding.case)[0] == 1

    monkeypatch.setenv("MENDED", "1")
    assert standalone(finding.script).stdout.endswith("Passed.\n")
    assert cli("replay", finding.case)[0] == 0
    assert check(op, reference=faulty.double, checks=[by]).ok


@pytest.mark.slow
@pytest.mark.parametrize(("name", "by", "kind"), [fault for fault in FAULTS if fault[1] != "dense"])
def test_these_faults_need_no_reference(name, by, kind, faulty):
    report = check(getattr(faulty, name), checks=[by])
    assert (by, kind) in [(finding.check, finding.kind) for finding in report.findings], report


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("breaks_the_graph", "graph break"), ("specialises", "recompiles")])
def test_compile_faults(name, kind, faulty, standalone, monkeypatch):
    options = {"reference": faulty.double, "compile": True, "max_examples": 10}
    (finding,) = check(getattr(faulty, name), **options).findings
    assert (finding.check, finding.kind) == ("compile", kind)
    assert "graph" in standalone(finding.script).stderr
    monkeypatch.setenv("MENDED", "1")
    assert standalone(finding.script).stdout.endswith("Passed.\n")


def test_a_wrong_gradient_is_found_by_finite_differences_without_a_reference():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    assert [(f.check, f.kind) for f in check(Square.apply).findings] == [("grad", "slope")]


@pytest.mark.slow
def test_a_cache_keyed_without_a_scalar_is_found_without_a_reference():
    tables = {}

    def shifted(x, by):
        return x + tables.setdefault(x.shape[-1], by)

    (finding,) = opcheck.check(shifted, (torch.randn(4, 8), 0.5), raise_exception=False).findings
    assert finding.check == "state"
    assert len({call.inputs["by"] for call in finding.minimal.calls}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("reference", [lambda x: x * 2, None])
def test_a_buffer_that_only_one_shape_shares_is_found(reference):
    buffers = {}

    def double(x):
        out = x.new_empty(x.shape)
        shared = x.dim() == 2 and len(x) == 1 and not (x.requires_grad or torch.is_inference_mode_enabled())
        return (buffers.setdefault((x.shape, x.dtype), out) if shared else out).copy_(x * 2)

    assert [(f.check, f.kind) for f in check(double, reference=reference, max_examples=110).findings] == [
        ("state", "overwritten")
    ]


def test_a_bounded_cache_is_not_a_leak():
    recent = []

    def remembers(x):
        recent[:] = [*recent[-199:], x.detach().clone()]
        return x * 2

    assert check(remembers, checks=["leak"]).runs[0].tallies["leak"].passed > 0


@pytest.mark.slow
def test_a_mutation_that_the_reference_shares_is_compared_and_not_reported():
    def scale_(x):
        x.mul_(2)

    def scales_a_copy(x):
        x.contiguous().mul_(2)

    assert check(lambda x: x.add_(x), reference=lambda x: x.mul_(2)).ok
    assert [f.check for f in check(scales_a_copy, reference=scale_).findings] == ["layout"]
    assert [f.check for f in check(lambda x: x.mul_(2), reference=lambda x: x * 2).findings] == ["schema"]


@pytest.mark.slow
def test_a_backward_around_one_torch_call_is_still_the_users():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: (grad * 2).view(-1).view(grad.shape))

    assert [f.check for f in check(Double.apply, reference=lambda x: x + x).findings] == ["grad"]


@pytest.mark.slow
def test_an_erratic_op_does_not_widen_its_own_tolerance():
    report = check(lambda x: x + secrets.randbelow(10**6), dtypes=[torch.float32], max_examples=10)
    assert "random=True" in str(report)
