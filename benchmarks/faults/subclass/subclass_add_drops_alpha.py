"""Merges an adapter delta into a wrapped weight. The dispatch rule of `broken` forwards positional arguments only,
so alpha is lost."""

import torch
from torch import Tensor


class _WideBroken(torch.Tensor):
    def __new__(cls, plain):
        self = torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        self.master = plain.double()
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(*(a.master if isinstance(a, cls) else a for a in args))


@torch.library.custom_op("h_subclass_add_drops_alpha::broken", mutates_args=())
def broken(weight: Tensor, delta: Tensor, alpha: float) -> Tensor:
    merged = torch.add(_WideBroken(weight), delta.double(), alpha=alpha)
    return weight.new_empty(weight.shape).copy_(merged)


class _WideFixed(torch.Tensor):
    def __new__(cls, plain):
        self = torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        self.master = plain.double()
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(*(a.master if isinstance(a, cls) else a for a in args), **(kwargs or {}))


@torch.library.custom_op("h_subclass_add_drops_alpha::fixed", mutates_args=())
def fixed(weight: Tensor, delta: Tensor, alpha: float) -> Tensor:
    merged = torch.add(_WideFixed(weight), delta.double(), alpha=alpha)
    return weight.new_empty(weight.shape).copy_(merged)


@broken.register_fake
@fixed.register_fake
def _(weight, delta, alpha):
    return weight.new_empty(weight.shape)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(weight, delta, alpha):
    if not (weight.shape == delta.shape and _bounded(weight, delta) and abs(alpha) <= 1e4):
        raise ValueError("expected bounded floats of one shape")
    return (weight.double() + alpha * delta.double()).to(weight.dtype)


def example():
    return torch.randn(8, 16), torch.randn(8, 16), 1.0


def prove(op):
    args = torch.ones(2, 2), torch.ones(2, 2), 0.5
    torch.testing.assert_close(op(*args), reference(*args))
