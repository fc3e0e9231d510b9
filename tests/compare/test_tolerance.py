"""The tolerance rule passes honest rounding and fails small real errors."""

import pytest
import torch

import opcheck
from opcheck import Size, Spec, Tensor
from opcheck.case import Dense
from opcheck.compare.oracle import Comparison
from opcheck.engine import Settings, run_spec
from opcheck.inputs.simplest import simplest_call
from opcheck.model.endings import Fault
from opcheck.trial.gradient_oracle import gradient_oracle
from opcheck.trial.trial import Trial

m, k, n = Size("m"), Size("k"), Size("n")


def product(op, multilinear):
    args = {"a": Tensor(m, k), "b": Tensor(k, n)}
    spec = Spec(
        op,
        lambda a, b: a.double() @ b.double(),
        args=args,
        dtypes=(torch.float16, torch.bfloat16),
        multilinear=multilinear,
    )
    return run_spec(spec, Settings(checks=["dense", "layout"], max_examples=150))


def split_k(a, b):
    """Rounds twice, as correct half-precision kernels may."""
    half = a.shape[1] // 2
    return (a[:, :half].float() @ b[:half].float()).to(a.dtype) + (a[:, half:].float() @ b[half:].float()).to(a.dtype)


def half_accumulator(a, b):
    total = a.new_zeros(a.shape[0], b.shape[1])
    for columns, rows in zip(a.split(4, 1), b.split(4)):
        total += columns @ rows
    return total


def drops_one_term_of_many(a, b):
    kept = a.shape[1] - (a.shape[1] > 250)
    return (a[:, :kept].float() @ b[:kept].float()).to(a.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("multilinear", [True, False])
def test_rounding_twice_passes_and_a_half_accumulator_fails(multilinear):
    assert product(split_k, multilinear).ok
    assert [finding.kind for finding in product(half_accumulator, multilinear).findings][:1] == ["values"]


def test_one_dropped_term_shows_in_a_multilinear_op():
    assert product(drops_one_term_of_many, multilinear=True).findings[0].args[0].shape == (1, 251)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "reference", "right"),
    [
        (lambda x: x * 1.0001 + 0, lambda x: x, False),
        (lambda x: torch.where(x > 0, x, 0), torch.relu, False),  # it swallows NaN
        (lambda x: (x + 0.5).floor(), torch.round, False),
        (lambda x: (x.float() * 0.1).floor().to(x.dtype), lambda x: (x.float() * 0.1).floor().to(x.dtype), True),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), torch.nn.functional.gelu, True),
        (lambda x: 2 * torch.sigmoid(2 * x.float()).double() - 1, lambda x: x.double().tanh(), True),
    ],
)
def test_small_differences(op, reference, right):
    torch.manual_seed(0)
    assert opcheck.check(op, (torch.randn(8, 16),), reference=reference, raise_exception=False).ok == right


def test_what_is_added_between_equal_terms_that_cancel_may_be_lost():
    a, b = torch.tensor([[6e4, 4, -6e4, -6e4, 6e4]]), torch.tensor([[6e4], [1], [6e4], [-6e4], [-6e4]])

    def in_order(a, b):
        return sum(a[:, i, None] * b[i] for i in range(len(b)))

    spec = Spec(in_order, lambda a, b: (a.double() @ b.double()).float(), args={"a": Tensor(1, 5), "b": Tensor(5, 1)})
    trial = Trial(spec, simplest_call(spec).with_inputs({"a": Dense.of(a), "b": Dense.of(b)}), "cpu")
    assert (trial.eager["output"], trial.expected["output"]) == (0, 4)
    assert trial.oracle.compare("output", trial.eager["output"])
    with pytest.raises(Fault):
        trial.oracle.compare("output", torch.tensor([[6e4]]))


def softmax_oracle(columns, reference=lambda x: x.softmax(-1)):
    spec = Spec(reference, reference, args={"x": Tensor(2, columns)}, dtypes=[torch.float32])
    return Trial(spec, simplest_call(spec), "cpu").oracle


def test_a_result_within_the_floor_costs_no_further_run_of_the_reference():
    runs = []
    oracle = softmax_oracle(64, lambda x: runs.append(x.dtype) or x.softmax(-1))
    assert oracle.compare("output", oracle.trusted.native["output"] + 2e-6)
    assert runs == [torch.float32]


@pytest.mark.parametrize("columns", [8, 1000, 50_000])
def test_the_short_cut_passes_only_what_the_rule_would(columns):
    oracle = softmax_oracle(columns)
    right = oracle.trusted.native["output"]
    errors = [10.0 ** (-exponent / 2) for exponent in range(4, 20)]
    results = [changed for error in errors for changed in (right + error, right * (1 + error))]
    passed = [got for got in results if oracle.is_plainly_right("output", got)]
    assert 0 < len(passed) < len(results)
    assert all(Comparison(oracle, "output", got).require_right() for got in passed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_the_bounds_on_a_gpu_are_those_on_the_cpu(dtype):
    spec = Spec(torch.square, torch.square, args={"x": Tensor(64)}, dtypes=[dtype])

    def bounds_on(device):
        trial = Trial(spec, simplest_call(spec), device)
        errors = gradient_oracle(trial, ["x"], [0], {}).trusted.errors("gradient of x", 8)
        return trial.oracle.trusted.reach("output", 8), torch.stack(errors).abs().mean()

    (reach, spread), (reach_on_cpu, spread_on_cpu) = bounds_on("cuda"), bounds_on("cpu")
    assert reach.any() and spread > 0
    torch.testing.assert_close(reach, reach_on_cpu)
    torch.testing.assert_close(spread, spread_on_cpu, rtol=0.5, atol=0)  # its noise is drawn on the device


@pytest.mark.parametrize(
    "layer", [torch.nn.Conv1d(4, 4, 3), torch.nn.ConvTranspose1d(4, 4, 3), torch.nn.LayerNorm(8)], ids=str
)
def test_a_reference_that_holds_its_weights_is_run_in_float64(layer):
    def reference(x):
        return layer(x)[0].detach()

    spec = Spec(reference, reference, args={"x": Tensor(2, 4, 8)}, dtypes=[torch.float32])
    trusted = Trial(spec, simplest_call(spec), "cpu").oracle.trusted
    assert trusted.exact["output"].dtype == torch.float64 and trusted.errors("output", 1)[0].any()
