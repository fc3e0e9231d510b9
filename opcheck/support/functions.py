"""What there is to know about an `autograd.Function` that is given by its `apply`."""

from __future__ import annotations

from typing import Any

import torch


def class_of_apply(op: Any) -> type[torch.autograd.Function] | None:
    owner = getattr(op, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def takes_a_context(function: type[torch.autograd.Function]) -> bool:
    """As the first argument of its forward."""
    return function.setup_context is torch.autograd.Function.setup_context
