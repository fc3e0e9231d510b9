"""The parameters of an op that is a module, as further inputs whose gradients `grad` compares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, is_plain

PREFIX = "the parameter "


def parameters_of(op: Any) -> dict[str, torch.Tensor]:
    """Those that are trained, by names that no argument has."""
    named = op.named_parameters() if isinstance(op, torch.nn.Module) else ()
    return {f"the parameter {name}": tensor for name, tensor in named if tensor.requires_grad}


def paired_parameters(spec: Spec) -> dict[str, str]:
    """For each of the op's parameters, the reference's name for the one that has the same values.

    A reference that is no module may read the op's own.
    """
    own = {name: t for name, t in parameters_of(spec.op).items() if is_plain(t) and inexact(t) and t.itemsize > 1}
    if not isinstance(spec.reference, torch.nn.Module):
        return {name: name.removeprefix(PREFIX) for name in own}
    paired = {}
    for name, tensor in own.items():
        equal = [other for other, values in spec.reference.named_parameters() if _are_equal(tensor, values)]
        if name.removeprefix(PREFIX) in equal:
            paired[name] = name.removeprefix(PREFIX)
        elif len(equal) == 1 and sum(_are_equal(tensor, each) for each in own.values()) == 1:
            paired[name] = equal[0]
    return paired


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return is_plain(other) and one.shape == other.shape and torch.equal(one, other.to(one))


def with_parameters(spec: Spec, values: Mapping[str, torch.Tensor], run: Callable[[], Any]) -> Any:
    """Run the reference while it has these values in place of its parameters, by its own names for them."""
    owner = spec.reference if isinstance(spec.reference, torch.nn.Module) else spec.op
    return torch.func.functional_call(_Holder(owner), {f"owner.{name}": t for name, t in values.items()}, (run,))


class _Holder(torch.nn.Module):
    def __init__(self, owner: Any) -> None:
        super().__init__()
        self.owner = owner

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()
