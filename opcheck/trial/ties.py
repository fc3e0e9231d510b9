"""Torch leaves open which of two equal elements `topk` or an unstable sort puts first, so a correct op may differ."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.compat import TorchDispatchMode, schema
from opcheck.support.tensors import differs

aten = torch.ops.aten
# `argmax` and `max` promise the first of equals, and are not among these.
_OPEN = (
    aten.topk.default,
    aten.sort.default,
    aten.sort.stable,
    aten.kthvalue.default,
    aten.median.dim,
    aten.mode.default,
)


@dataclass
class Retied:
    """A reference that breaks its open ties as the op did, where the op's results show that, or else by position."""

    reference: Callable[..., Any]
    results: Iterable[torch.Tensor]
    last_first: bool
    changed: bool = False  # some call of it has taken other elements than torch would

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Breaker(self):
            return self.reference(*args, **kwargs)


class _Breaker(TorchDispatchMode):
    def __init__(self, rule: Retied) -> None:
        super().__init__()
        self.rule = rule

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func not in _OPEN or not args[0].dim() or not args[0].numel():
            return output
        given: dict[str, Any] = {argument.name: argument.default_value for argument in schema(func).arguments}
        given |= dict(zip(given, args)) | (kwargs or {})
        if given.get("stable"):
            return output
        x, dim, shape = args[0], given["dim"], output[0].shape
        values, indices = (t if t.dim() == x.dim() else t.unsqueeze(dim) for t in output)
        shown = (t for t in self.rule.results if t.dtype in (torch.int64, torch.int32, torch.int16))
        choices = [t.reshape(indices.shape).to(indices) for t in shown if t.numel() == indices.numel()]
        descending = given.get("largest") or given.get("descending", False)
        choices.append(_by_position(x, dim, descending, self.rule.last_first).narrow(dim, 0, indices.shape[dim]))
        chosen = next((each for each in choices if _selects(each, x, dim, values, given.get("sorted", True))), indices)
        self.rule.changed |= not torch.equal(chosen, indices)
        return x.gather(dim, chosen).reshape(shape), chosen.reshape(shape).contiguous()


def _by_position(x: torch.Tensor, dim: int, descending: bool, last_first: bool) -> torch.Tensor:
    order = (x.flip(dim) if last_first else x).argsort(dim=dim, descending=descending, stable=True)
    return x.shape[dim] - 1 - order if last_first else order


def _selects(indices: torch.Tensor, x: torch.Tensor, dim: int, values: torch.Tensor, in_order: bool) -> bool:
    """Whether these are distinct places that hold those values."""
    if ((indices < 0) | (indices >= x.shape[dim])).any() or not indices.sort(dim).values.diff(dim=dim).all():
        return False
    taken = x.gather(dim, indices)
    return not differs(*(t if in_order else t.sort(dim).values for t in (taken, values))).any()
