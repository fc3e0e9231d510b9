"""A pass has compared what it says, a finding is true, and its advice works."""

import ast
import collections
import functools
import itertools
import os
import re
import types

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.case import Call, Case, Dense
from opcheck.checks.registry import BUILT_IN
from opcheck.engine import Settings
from opcheck.triage.investigate import Investigator
from opcheck.workers.execute import Executor


def check(op, *args, **options):
    torch.manual_seed(0)
    defaults = {"checks": ["dense"], "max_examples": 10}
    return opcheck.check(op, args or (torch.randn(8, 16),), raise_exception=False, **defaults | options)


def double(x):
    return 2 * x


WRAPPERS = {
    "array": lambda t: t.detach().double().numpy(),
    "mapping": lambda t: collections.UserDict(y=t),
    "object": lambda t: types.SimpleNamespace(y=t),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_result_inside_something_else_is_compared(name):
    wrap = WRAPPERS[name]
    (finding,) = check(lambda x: (x + 1, wrap(3 * x)), reference=lambda x: (x + 1, wrap(2 * x))).findings
    assert "output[1]" in finding.message


def test_a_result_that_cannot_be_compared_is_named():
    report = check(lambda x: (x + 1, "fast"), reference=lambda x: (x + 1, "slow"))
    assert report.ok and "output[1] (a str)" in report.runs[0].left_out


def test_results_in_a_dict_are_paired_by_key():
    def op(x):
        return {"b": 2 * x, "a": x + 1}

    assert check(op, reference=lambda x: {"a": x + 1, "b": 2 * x}, checks=["dense", "grad"]).ok


@pytest.mark.slow
def test_a_dtensor_is_compared_by_its_full_tensor(python, project):
    (project / "program.py").write_text(
        "import opcheck, torch, torch.distributed as dist\n"
        "from torch.distributed.tensor import DTensor, Replicate, init_device_mesh\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "mesh = init_device_mesh('cpu', (1,))\n"
        "for factor in (2, 3):\n"
        "    op = lambda x: DTensor.from_local(factor * x, mesh, [Replicate()])\n"
        "    options = dict(reference=lambda x: 2 * x, max_examples=8, raise_exception=False, name=str(factor))\n"
        "    print(opcheck.check(op, (torch.randn(4, 6),), **options).ok)\n"
    )
    done = python("program.py")
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_a_random_op_is_held_to_a_reference_that_is_not():
    (finding,) = check(lambda x: 3 * x + 1e-7 * torch.randn_like(x), reference=double).findings
    assert finding.kind == "random"
    assert check(lambda x: 2 * x + 0 * torch.randn_like(x), reference=double).ok


def test_a_random_op_of_another_shape_is_a_finding():
    assert check(lambda x: torch.rand_like(x)[..., :1], reference=torch.rand_like).findings[0].kind == "shape"


TRIPLE = torch.library.custom_op("true::triple", lambda x: 3 * x, mutates_args=(), schema="(Tensor x) -> Tensor")


@pytest.mark.parametrize(
    ("op", "reference", "is_own"),
    [
        (TRIPLE, lambda x: torch.ops.true.triple(x), True),
        (double, lambda x: double(x), True),
        (double, double, True),
        (double, lambda x: double(x.double()).to(x.dtype), False),
    ],
)
def test_an_op_that_is_its_own_reference_is_named_so(op, reference, is_own):
    assert any("reference calls the op" in note for note in check(op, reference=reference).runs[0].notes) == is_own


def test_nan_may_spread_within_a_call_that_it_has_reached_and_no_further():
    def by_product(x):
        return x @ torch.eye(x.shape[-1], dtype=x.dtype)  # its zeros carry a NaN along the row

    def counts(x):
        return by_product(x) * 0 + 1

    assert check(by_product, reference=torch.clone, max_examples=40, values=["normal", "nan"]).ok
    (finding,) = check(counts, reference=torch.ones_like, max_examples=40, values=["normal", "nan"]).findings
    assert finding.conditions == ("x holds NaN",)


def is_transposed(x):
    return x.dim() > 1 and min(x.shape[-2:]) > 1 and x.stride(-1) > x.stride(-2) > 0


# Two faults of an op that multiplies.
PAIRS = {
    "two kinds of values": (lambda x, w: bool((x == 0).any()), lambda x, w: bool((x.abs() > 100).any())),
    "two sizes": (lambda x, w: x.shape[-2:-1] == (1,), lambda x, w: x.shape[-1] > 128),
    "two faults in one dtype": (
        lambda x, w: x.dtype == torch.float16 and bool((x.abs() > 100).any()),
        lambda x, w: x.dtype == torch.float16 and is_transposed(x),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_two_faults_are_two_findings(name):
    def op(x, w):
        return -x * w - 1 if any(fault(x, w) for fault in PAIRS[name]) else x * w

    dtypes = [torch.float32, torch.float16]
    report = check(op, torch.randn(8, 16), torch.randn(8, 16), reference=torch.mul, max_examples=150, dtypes=dtypes)
    assert len(report.findings) == 2, str(report)


def test_ignoring_the_strides_of_two_arguments_is_one_finding():
    def op(x, w):
        return -x * w - 1 if is_transposed(x) or is_transposed(w) else x * w

    report = check(op, torch.randn(8, 16), torch.randn(8, 16), reference=torch.mul, max_examples=60)
    assert [finding.cause for finding in report.findings] == ["layout"], str(report)


@pytest.mark.slow
def test_an_op_that_ignores_the_strides_of_all_its_inputs_has_one_fault():
    def op(x, w):
        return x * w + (not (x.is_contiguous() and w.is_contiguous()))

    report = check(
        op,
        torch.randn(8, 16),
        torch.randn(8, 16),
        reference=torch.mul,
        checks=["dense", "layout", "grad"],
        max_examples=80,
    )
    assert len(report.findings) == 1, str(report)


def test_wrong_values_on_every_call_do_not_hide_a_write():
    report = check(lambda x: x.add_(1) * 5, reference=double, checks=["dense", "schema"])
    assert [finding.check for finding in report.findings] == ["dense", "schema"]


def test_a_stray_write_does_not_hide_a_wrong_value_in_a_tensor_that_is_meant_to_be_written():
    def step(p, grad):
        p.sub_(grad if p.is_contiguous() else 2 * grad)
        grad.zero_()
        return torch.ones(1)

    def reference(p, grad):
        p.sub_(grad)
        return torch.ones(1)

    example = torch.randn(8, 16), torch.randn(8, 16)
    report = check(step, *example, reference=reference, checks=["dense", "layout", "schema"], max_examples=40)
    assert {finding.check for finding in report.findings} == {"layout", "schema"}


@pytest.mark.slow
def test_a_crash_is_not_found_again_as_the_earlier_call_of_a_sequence():
    def op(x):
        if x.dim() == 2 and x.shape[0] > 1 and x.shape[1] > 64:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return 2 * x

    report = check(op, torch.randn(8, 32), reference=double, checks=["dense", "state"], max_examples=60)
    assert [finding.check for finding in report.findings] == ["dense"]


def test_repeated_values_are_not_blamed_where_the_fault_is_about_something_else():
    def op(x):
        return 2 * x + (x == 1).any()

    (finding,) = check(op, reference=double, max_examples=60).findings
    assert "x holds repeated values" not in finding.conditions


def stumbles(when):
    return lambda x: {False: 2 * x}[bool(when(x))]


ADVISED = {
    "layouts": stumbles(lambda x: not x.is_contiguous()),
    "aligned layouts": stumbles(lambda x: not x.is_contiguous() or x.storage_offset()),
    "sizes": stumbles(lambda x: x.shape[-1] % 4),
    "mutated": lambda x: x.mul_(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADVISED)
def test_following_the_advice_removes_the_finding(name):
    options = {"reference": double, "checks": ["dense", "schema"], "max_examples": 60}
    first = check(ADVISED[name], **options).findings[0]
    option, value = re.search(r"pass (\w+)=(.*)\.$", first.advice).groups()
    assert option == name.split()[-1]
    assert check(ADVISED[name], **options, **{option: ast.literal_eval(value)}).ok


@pytest.mark.slow
def test_advice_to_loosen_the_tolerance_is_for_small_errors():
    def op(a, b):
        return a * b + 1 + (a.shape[-1] == 33)

    report = check(op, torch.randn(8, 16), torch.randn(8, 16), reference=lambda a, b: a * b + 1, max_examples=110)
    assert report.findings and "tolerance=" not in str(report)


def wrong_forward(self, x):
    return F.linear(x, self.weight, self.bias) + 1


def wrapping(layer):
    forward = layer.forward
    return lambda x: forward(x) + 1


PATCHES = {
    "a method": lambda layer: types.MethodType(wrong_forward, layer),
    "a partial": lambda layer: functools.partial(wrong_forward, layer),
    "a closure": wrapping,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PATCHES)
def test_the_script_of_a_model_with_patched_layers_runs(name, python):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.Tanh())

    patched = model()
    patched[0].forward = PATCHES[name](patched[0])
    (finding,) = check(patched, reference=model()).findings
    assert "AssertionError: output is" in python(finding.script).stderr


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


def test_a_fault_that_needs_no_nameable_condition_is_one_finding():
    def op(a):  # it takes the width from the last column that holds an entry
        return a.to_dense()[:, : int(a.col_indices().max()) + 1].t()

    def reference(a):
        assert a.dim() == 2 and a.layout == torch.sparse_csr and a.values().numel()
        return a.to_dense().t()

    example = (torch.randn(5, 8).triu().to_sparse_csr(),)
    report = opcheck.check(op, example, reference=reference, checks=["dense"], raise_exception=False)
    causes = [finding.cause for finding in report.findings]
    assert causes and len(causes) == len(set(causes)), str(report)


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


def test_a_result_whose_shape_follows_the_dtype_is_still_judged():
    def as_bytes(x):
        return x.contiguous().view(torch.uint8)

    assert check(lambda x: as_bytes(x).flip(-1), reference=as_bytes, scope="example").findings


def test_a_maximum_that_keeps_its_first_value_is_one_finding_for_nan_and_for_infinity():
    def op(x):
        lowest = torch.finfo(x.dtype).min
        return x.nan_to_num(lowest, torch.inf, lowest).amax(-1)

    [finding] = check(op, reference=lambda x: x.amax(-1), sizes={"x_1": 1}, max_examples=110).findings
    assert finding.scope == "extreme"


def test_a_launch_that_fails_at_scale_hides_no_wrong_value_at_scale():
    def op(x):
        if x.shape[0] >= 2**16:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return 2 * x + (x.stride(0) > 2**20)

    report = check(op, torch.randn(32, 16), checks=["scale"], max_examples=4)
    assert [finding.kind for finding in report.findings] == ["values", "device error"]


def test_a_zero_in_one_argument_does_not_keep_the_later_cases_from_calls_with_a_zero_in_another():
    def reference(x, lengths, flags):
        return x / lengths.clamp(min=1)[:, None] + flags.sum()

    def op(x, lengths, flags):
        return x / lengths[:, None] + flags.sum()

    domain = {
        "lengths": opcheck.Tensor(8, dtype=torch.int64, low=0, high=9),
        "flags": opcheck.Tensor(3, dtype=torch.int64, low=0, high=0),
    }
    args = torch.randn(8, 16), torch.arange(1, 9), torch.zeros(3, dtype=torch.int64)
    options = {"checks": ["dense", "race"], "domain": domain, "sizes": {"x_0": 8}, "max_examples": 40}
    report = check(op, *args, reference=reference, **options)
    assert [finding.conditions for finding in report.findings] == [("lengths holds a 0",)]
    assert report.runs[0].tallies["race"].passed


def test_a_sum_that_saturates_is_one_finding_for_grad_and_scale():
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, grad):
            rows = grad.reshape(-1, grad.shape[-1])
            return grad, rows[:3000].sum(0)

    options = {"checks": ["grad", "scale"], "max_examples": 110}
    report = check(Shift.apply, torch.randn(8, 16), torch.randn(16), reference=torch.add, **options)
    assert ["gradient of bias" in finding.message for finding in report.findings] == [True]


def test_a_finding_says_what_its_check_demands():
    [finding] = check(torch.abs, reference=double).findings
    assert "rule      dense: the result must match the reference's" in str(finding)
    assert all(each.rule for each in BUILT_IN.values())


def test_a_finding_says_what_passed_in_place_of_each_condition_and_where_to_look():
    def op(x, factor):
        return (x * factor).cumsum(-1)[..., -1] * (1.5 if x.shape[-1] > 100 and x.dtype == torch.bfloat16 else 1)

    [finding] = check(
        op, torch.randn(16), 1.0, reference=lambda x, factor: (x * factor).sum(-1), max_examples=110
    ).findings
    assert finding.passes_when == ("the dtype is float32", "x.shape[0] is 16")
    assert "without any one of them, as when the dtype is float32, or when x.shape[0] is 16." in str(finding)
    assert "look for a sum" in finding.message


def test_a_finding_gives_the_range_of_values_that_matter_and_are_too_many_to_show():
    def op(x):
        return 2 * x.clamp(max=100)

    [finding] = check(op, reference=double, sizes={"x_0": 8, "x_1": 16}, max_examples=60).findings
    low, high = finding.args[0].aminmax()
    assert f"values    x from {low:.4g} to {high:.4g}" in str(finding)


def test_a_stale_cache_is_no_assumption():
    windows = {}

    def reference(x, window):
        return x * window

    def op(x, window):
        assert window > 0 or x.shape in windows
        return x * windows.setdefault(x.shape, window)

    report = check(op, torch.randn(8, 16), 24, reference=reference, checks=["dense", "state"], max_examples=40, jobs=1)
    assert "state" in [finding.check for finding in report.findings] and not report.assumptions


def test_a_fault_on_all_values_but_the_examples_names_the_tensor():
    x = torch.randn(8, 16)
    [finding] = check(lambda y: 2 * x if y.shape == x.shape and y.equal(x) else y + 9, x, reference=double).findings
    assert not finding.conditions and "Your example passes, but fails with other values in y" in finding.message


def test_one_fault_of_short_segments_is_one_finding():
    def reference(x, offsets):
        return torch.stack([x[start:end].sum(0) for start, end in itertools.pairwise(offsets)])

    def op(x, offsets):  # an empty segment gets a row that is not its own
        return reference(x, offsets) + x[:1].sum(0) * (offsets.diff() == 0)[:, None]

    example = torch.randn(32, 4), torch.tensor([0, 5, 20, 32])
    report = opcheck.check(op, example, reference=reference, checks=["dense"], raise_exception=False)
    assert len(report.findings) == 1


def test_a_mix_up_of_two_sizes_is_one_finding():
    example = torch.randn(4, 16), torch.randn(4, 16)

    def op(q, v, scaled_by=1):
        return q.sum(-1, keepdim=True) * v * (q, v)[scaled_by].shape[-1]

    options = {"reference": lambda q, v: op(q, v, 0), "checks": ["dense"], "raise_exception": False}
    assert len(opcheck.check(lambda q, v: op(q, v), example, **options).findings) == 1


def test_inputs_that_are_drawn_anew_do_not_become_equal():
    options = {"reference": lambda a, b: (a - b) ** 3, "checks": ["dense"], "raise_exception": False}
    example = torch.randn(4, 8), torch.randn(4, 8)
    [finding] = opcheck.check(lambda a, b: 1.5 * (a - b) ** 3, example, max_examples=5, **options).findings
    assert not finding.conditions


def test_one_fault_of_a_branch_is_one_finding_whichever_numbers_make_it_plain():
    def reference(x, decay, rate, coupled):
        return x + coupled * (decay + rate)

    def op(x, decay, rate, coupled):
        return x + 0 * coupled

    [finding] = check(op, torch.randn(8), 0.0, 0.0, False, reference=reference, max_examples=110).findings
    assert "coupled is True" in finding.conditions


def test_a_filter_that_overflows_and_underflows_is_one_finding():
    def keep(x, dtype):
        return ((x.to(dtype) ** 2 / x.to(dtype) ** 2) > 0.5).nonzero()

    example = torch.randn(32).half() + 0.01
    op, reference = (functools.partial(keep, dtype=dtype) for dtype in (torch.float16, torch.float64))
    assert len(check(op, example, reference=reference, max_examples=110).findings) == 1


def test_a_report_gives_the_range_of_integers_that_are_too_many_to_show():
    def op(x, positions):
        return x * positions + (len(x) >= 40) * 1e9

    example = torch.randn(40), torch.arange(40).flip(0) + 70_000
    [finding] = check(op, *example, reference=torch.mul, scope="example").findings
    assert re.search(r"values +positions (from \d+ to|all) \d+\n", str(finding))


def test_a_report_says_which_large_tensor_has_changed_since_the_earlier_call():
    def op(x, weight):
        assert weight.shape == (8, 16)
        if not hasattr(weight, "packed"):
            weight.packed = weight.clone()
        return x @ weight.packed

    report = check(op, torch.randn(2, 8), torch.randn(8, 16), reference=torch.matmul, checks=["state"])
    assert "weight has changed: " in str(report) and "x has changed" not in str(report)


def test_a_gradient_that_is_left_unwritten_is_one_finding():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bound):
            ctx.is_inside = x.abs() <= bound
            return x.clamp(-bound, bound)

        @staticmethod
        def backward(ctx, incoming):
            return torch.empty_like(incoming).masked_scatter_(ctx.is_inside, incoming[ctx.is_inside]), None

    options = {"checks": ["dense", "grad", "memory"], "max_examples": 60}
    report = check(Clip.apply, torch.randn(8, 8), 6.0, reference=lambda x, bound: x.clamp(-bound, bound), **options)
    [finding] = report.findings
    assert "never written" in finding.message
