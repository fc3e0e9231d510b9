"""The elements of the inputs that the reference never reads, such as the slots of a cache past a sequence's length.

They may hold anything that `torch.empty` has left. A kernel that loads them and multiplies by 0 passes on a NaN.
"""

from __future__ import annotations

import math

import torch

from opcheck.case import Call
from opcheck.support.tensors import tensors_in, unlike
from opcheck.trial.backward import incoming_gradient
from opcheck.trial.trial import Trial

# The reference must give the same for each. It may swallow a NaN that it does read, as a comparison does.
FILLERS = (math.nan, 200.0, -200.0)


def with_nan_where_unread(trial: Trial) -> Call:
    """The call itself, if the reference reads everything."""
    call = trial.call
    for name, places in _without_a_gradient(trial).items():
        fillings = [_filled(call, name, places, value) for value in FILLERS]
        if places.any() and not places.all() and all(_has_the_same_results(trial, each) for each in fillings):
            call = fillings[0]
    return call


def _without_a_gradient(trial: Trial) -> dict[str, torch.Tensor]:
    """One backward through the reference names the candidates."""
    names = [name for name in trial.call.tensors if _may_hold_nan(trial, name)]
    inputs = trial.inputs()
    try:
        leaves = [inputs[name].requires_grad_() for name in names]
        output = trial.invoke_reference(inputs), [inputs[name] for name in trial.spec.mutated]
        results = [result for result in tensors_in(output).values() if result.requires_grad]
        incoming = [incoming_gradient(result, "contiguous") for result in results]
        gradients = torch.autograd.grad(results, leaves, incoming, allow_unused=True)
        return {name: (gradient == 0).cpu() for name, gradient in zip(names, gradients) if gradient is not None}
    except Exception:  # a reference need not be differentiable
        return {}


def _may_hold_nan(trial: Trial, name: str) -> bool:
    param = trial.spec.tensors[name]
    is_free = name in trial.spec.plain_tensors and not (param.mutated or param.pattern)
    return is_free and "nan" in param.values and trial.call.tensors[name].dtype.is_floating_point


def _filled(call: Call, name: str, places: torch.Tensor, value: float) -> Call:
    tensor = call.tensors[name]
    values = tensor.tensor().double().masked_fill(places, value).to(tensor.dtype)
    return call.with_inputs({name: tensor.with_values(values)})


def _has_the_same_results(trial: Trial, call: Call) -> bool:
    try:
        results = Trial(trial.spec, call, trial.device).expected
        return not any(unlike(results[name], expected).any() for name, expected in trial.expected.items())
    except Exception:  # it refuses such values, or gives other shapes
        return False
