"""How small Hypothesis makes a case, and in how many attempts."""

import pytest
import torch

from opcheck import OneOf, Size, Spec, Tensor, batch
from opcheck.case import Case, Layout
from opcheck.checks.registry import BUILT_IN, DENSE
from opcheck.inputs.simplest import simplest_call
from opcheck.triage.shrink import OutOfAttempts, shrink
from opcheck.triage.shrink.lowering import lowest

m, n = Size("m"), Size("n")
SPEC = Spec(
    print,
    args={"x": Tensor(*batch(1), m, n), "bias": Tensor(n, optional=True), "scale": OneOf(1.0, 2.0)},
    dtypes=[torch.float32, torch.bfloat16],
)


def awkward(rows=70, columns=515):
    """No strategy drew this call, as none draws the example or a corner."""
    call = simplest_call(SPEC, {"batch0": 3, "m": rows, "n": columns}, torch.bfloat16)
    x = call.inputs["x"].with_layout(Layout(order=(-1, -3, -2), pad=8, offset=3))
    return call.with_inputs({"x": x, "scale": 2.0})


def shrunk(holds, call=None):
    return shrink(
        SPEC, DENSE, Case("dense", (call or awkward(),)), lambda case: holds(case.call.tensors["x"], case.call)
    ).call


@pytest.mark.parametrize(
    ("holds", "smallest"),
    [
        (lambda x, call: True, "float32[1, 1]"),
        (lambda x, call: x.shape[-1] >= 300, "float32[1, 300]"),
        (lambda x, call: x.shape[-1] > 64 and x.shape[-1] % 64, "float32[1, 65]"),
        (lambda x, call: x.shape[-1] % 2 and x.shape[-2] % 2 == 0, "float32[2, 1]"),
        (lambda x, call: x.numel // x.shape[-1] > 100, "float32[101, 1]"),
        (lambda x, call: x.dtype == torch.bfloat16 and len(x.shape) == 3, "bfloat16[1, 1, 1]"),
        (lambda x, call: x.layout.offset, "float32[1, 1] strides (1, 1) offset 1"),
        (lambda x, call: x.strides[-1] > x.strides[-2] and min(x.shape[-2:]) > 1, "float32[2, 2] strides (1, 2)"),
    ],
)
def test_a_call_shrinks_to_what_the_fault_needs(holds, smallest):
    call = shrunk(holds)
    assert call.describe() == {"x": smallest, "bias": "None", "scale": "1.0"}


def test_sizes_that_must_stay_equal_shrink_together():
    assert shrunk(lambda x, call: x.shape[-1] == x.shape[-2] > 4, awkward(70, 70)).tensors["x"].shape == (5, 5)


def test_the_value_that_matters_is_kept():
    call = awkward()
    needle = call.tensors["x"].tensor()[0, 41, 333]
    values = call.tensors["x"].tensor().masked_fill(call.tensors["x"].tensor() == needle, 0)
    values[0, 41, 333] = torch.nan
    call = call.with_inputs({"x": call.tensors["x"].with_values(values)})
    assert shrunk(lambda x, call: x.tensor().isnan().any(), call).tensors["x"].shape == (1, 1)


def test_a_mask_shrinks_to_the_elements_that_it_selects():
    spec = Spec(print, args={"mask": Tensor(n, dtype=torch.bool)})
    call = simplest_call(spec, {"n": 400})
    call = call.with_inputs({"mask": call.tensors["mask"].with_values(torch.arange(400) % 5 > 0)})
    smallest = shrink(spec, DENSE, Case("dense", (call,)), lambda case: case.call.tensors["mask"].tensor().sum() >= 256)
    assert smallest.call.sizes == {"n": 256}


def test_a_long_sequence_shrinks_to_the_calls_that_matter():
    calls = tuple(simplest_call(SPEC, {"batch0": None, "m": 1, "n": 1}, seed=seed) for seed in range(200))
    culprit = calls[57].with_inputs({"scale": 2.0})
    case = Case("state", (*calls[:57], culprit, *calls[58:]))
    smallest = shrink(
        SPEC, BUILT_IN[case.check], case, lambda case: any(call.inputs["scale"] == 2 for call in case.calls[:-1])
    )
    assert [call.inputs["scale"] for call in smallest.calls] == [2, 1]


def test_an_option_goes_unless_the_test_would_be_another_without_it():
    case = Case("grad", (awkward(),), {"compiled": True, "incoming": "transposed"})
    assert shrink(SPEC, BUILT_IN[case.check], case, lambda case: True).options == {"compiled": True}


def test_a_few_attempts_get_most_of_the_way():
    attempts = []

    def fails(case):
        if len(attempts) == 5:
            raise OutOfAttempts
        attempts.append(case)
        return min(case.call.tensors["x"].shape) > 1

    assert shrink(SPEC, DENSE, Case("dense", (awkward(),)), fails).call.tensors["x"].numel <= 8


def test_the_same_case_always_shrinks_by_the_same_attempts():
    def attempts():
        tried = []
        lowest((9, 300, 4), lambda settings: tried.append(settings) or sum(settings) % 7 == 5)
        return tried

    assert attempts() == attempts()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_in_an_attempt_is_not_taken_for_the_failure(error):
    def fails(settings):
        raise error

    with pytest.raises(error):
        lowest((5, 5), fails)
