"""An exception is told by where it was raised, and not by its words. No worker starts."""

import pytest
import torch
import torch.nn.functional as F

from opcheck import Size, Spec, Tensor
from opcheck.case import Case, Layout
from opcheck.inputs.simplest import simplest_call
from opcheck.model.raised import Raised
from opcheck.trial.refusals import is_refusal
from opcheck.trial.trial import Trial

b, n = Size("b", example=3), Size("n", example=8)


def is_a_limit(op, dtype=None, layout="contiguous", **sizes):
    spec = Spec(op, torch.clone, args={"x": Tensor(b, n, n)}, dtypes=[torch.float32, torch.bfloat16], inferred=True)
    call = simplest_call(spec, {"b": 3, "n": 8} | sizes, dtype)
    call = call.with_inputs({"x": call.tensors["x"].with_layout(Layout.named(layout, 3))})
    trial = Trial(spec, call, "cpu")
    with pytest.raises(Exception) as caught:
        trial.invoke(trial.inputs())
    return is_refusal(Raised.of(caught.value), trial, Case("dense", (call,)), lambda other: other.output)


def asserting(x):
    assert x.shape[-1] == 8


def reworded(x):
    try:
        return x.view(-1)
    except RuntimeError as error:
        raise ValueError("x must be contiguous") from error


def reworded_without_from(x):
    try:
        return x.view(-1)
    except RuntimeError:
        raise ValueError("the kernel failed") from None


def looking_up(x):
    try:
        return {8: torch.neg}[x.shape[-1]](x)
    except KeyError:
        raise ValueError("no kernel for this size") from None


def falling_back(x):
    try:
        import no_such_package  # noqa: F401
    except ImportError:
        asserting(x)


@torch.library.custom_op("origins::pooled", mutates_args=())
def pooled(x: torch.Tensor) -> torch.Tensor:
    return F.avg_pool1d(x, 4)


LIMITS = {
    "an assert": (asserting, {"n": 5}),
    "a failed lookup that is put into words": (looking_up, {"n": 5}),
    "an assert of a fallback": (falling_back, {"n": 5}),
    "a kernel of torch that got the input": (lambda x: x.topk(6), {"n": 5}),
    "the same inside a custom op": (pooled, {"n": 2}),
    "the same after a reshape that every call has": (lambda x: x.flatten(0, 1).topk(6), {"n": 5}),
    "a whole dtype": (lambda x: x.numpy(), {"dtype": torch.bfloat16}),
    "an empty tensor": (lambda x: x.view(0, -1), {"b": 0}),
}
FAULTS = {
    "a squeeze that drops a batch of one": (lambda x: torch.bmm(x.squeeze(), x), {"b": 1}),
    "a view": (lambda x: x.view(-1), {"layout": "transposed"}),
    "a view that is raised again": (reworded, {"layout": "transposed"}),
    "the same with its cause hidden": (reworded_without_from, {"layout": "transposed"}),
    "a broadcast": (lambda x: x * torch.ones(8), {"n": 5}),
    "a kernel that got a part of the input": (
        lambda x: x[..., :4] @ x[..., :4, :][..., : x.shape[-1] // 2, :],
        {"n": 6},
    ),
    "a failed lookup": (lambda x: {8: 0}[x.shape[-1]], {"n": 5}),
    "a typo on a whole dtype": (lambda x: x.dtype == torch.float32 or x.reshpe(), {"dtype": torch.bfloat16}),
    "a typo on an empty tensor": (lambda x: x.numel() or undefined, {"b": 0}),  # noqa: F821
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit(name):
    op, call = LIMITS[name]
    assert is_a_limit(op, **call)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault(name):
    op, call = FAULTS[name]
    assert not is_a_limit(op, **call)
