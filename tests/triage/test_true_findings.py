"""A finding is true, and so are its conditions."""

import os

import torch
import torch.nn.functional as F

import opcheck
from opcheck.case import Call, Case, Dense
from opcheck.checks.registry import BUILT_IN
from opcheck.engine import Settings
from opcheck.triage.investigate import Investigator
from opcheck.workers.execute import Executor
from tests.triage.helpers import check, double


def test_nan_may_spread_within_a_call_that_it_has_reached_and_no_further():
    def by_product(x):
        return x @ torch.eye(x.shape[-1], dtype=x.dtype)  # its zeros carry a NaN along the row

    def counts(x):
        return by_product(x) * 0 + 1

    assert check(by_product, reference=torch.clone, max_examples=40, values=["normal", "nan"]).ok
    (finding,) = check(counts, reference=torch.ones_like, max_examples=40, values=["normal", "nan"]).findings
    assert finding.conditions == ("x holds NaN",)


def test_repeated_values_are_not_blamed_where_the_fault_is_about_something_else():
    def op(x):
        return 2 * x + (x == 1).any()

    (finding,) = check(op, reference=double, max_examples=60).findings
    assert "x holds repeated values" not in finding.conditions


def test_values_are_not_blamed_for_a_crash_that_depends_on_what_the_worker_ran_before():
    ran = []

    def op(x):
        if len(x) >= 40 and not ran:
            os.abort()
        ran.append(True)
        return 2 * x

    size = opcheck.Size("n", min=1, max=64, example=2)
    spec = opcheck.Spec(op, double, args={"x": opcheck.Tensor(size)}, dtypes=[torch.float32])
    case = Case("dense", (Call({"n": 40}, {"x": Dense.of(torch.arange(40.0))}),))
    with Settings().workers(spec, [BUILT_IN["dense"]]) as workers:
        executor, findings = Executor(workers, Settings().limits), []
        Investigator(workers.subject, findings.append).investigate(case, executor.run(case), executor, is_minimal=True)
    assert [finding.conditions for finding in findings] == [("x.shape[0] is 40",)]


def test_values_that_shrinking_has_made_equal_are_no_condition():
    def op(average, x):
        assert x.dim() == 2
        misread = x.as_strided(x.shape, (x.shape[1], 1)) if x.mT.is_contiguous() else x
        return (average - misread) * 0.99 + misread

    def reference(average, x):
        return (0.99 * average.float() + 0.01 * x.float()).to(x.dtype)

    example = torch.randn(2, 64, 128).bfloat16()
    report = check(op, *example, reference=reference, dtypes=[torch.bfloat16], max_examples=40)
    [finding] = report.findings
    assert "x is transposed" in finding.conditions and "repeated" not in finding.when


def test_a_scan_is_not_blamed_for_complex_gates_outside_the_unit_circle():
    def step_by_step(gates, inputs):
        states = [inputs[..., 0]]
        for gate, value in zip(gates.unbind(-1)[1:], inputs.unbind(-1)[1:]):
            states.append(gate * states[-1] + value)
        return torch.stack(states, -1)

    def by_doubling(gates, inputs):
        for step in (2**power for power in range(inputs.shape[-1].bit_length()) if 2**power < inputs.shape[-1]):
            inputs = inputs + gates * F.pad(inputs[..., :-step], (step, 0))
            gates = gates * F.pad(gates[..., :-step], (step, 0), value=1)
        return inputs

    gates = torch.polar(0.9 + torch.rand(4, 64) / 10, 3 * torch.rand(4, 64))
    report = check(by_doubling, gates, torch.randn(4, 64, dtype=torch.cfloat), reference=step_by_step, max_examples=80)
    assert report.ok and "gates being within the unit circle" in str(report)


def test_a_filter_is_not_blamed_where_its_reference_underflows():
    def nonzero_squares(x):
        return (x * x > 0).nonzero().flatten()

    def op(x):
        return nonzero_squares(x.float())

    x = torch.tensor([1, 1e-4, 0, -2], dtype=torch.float16)
    assert len(op(x)) != len(nonzero_squares(x))
    assert not check(op, x, reference=nonzero_squares, scope="example").findings


def test_a_stale_cache_is_no_assumption():
    windows = {}

    def reference(x, window):
        return x * window

    def op(x, window):
        assert window > 0 or x.shape in windows
        return x * windows.setdefault(x.shape, window)

    report = check(op, torch.randn(8, 16), 24, reference=reference, checks=["dense", "state"], max_examples=40, jobs=1)
    assert "state" in [finding.check for finding in report.findings] and not report.assumptions


def test_inputs_that_are_drawn_anew_do_not_become_equal():
    options = {"reference": lambda a, b: (a - b) ** 3, "checks": ["dense"], "raise_exception": False}
    example = torch.randn(4, 8), torch.randn(4, 8)
    [finding] = opcheck.check(lambda a, b: 1.5 * (a - b) ** 3, example, max_examples=5, **options).findings
    assert not finding.conditions
