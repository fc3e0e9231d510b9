"""Takes rows from `start` on out of a wrapper that holds a payload and a scale for each row. The slice rule of
`broken` shortens the scales but does not move their start."""

import torch
from torch import Tensor


class _ScaledBroken(torch.Tensor):
    def __new__(cls, payload, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, payload.shape, dtype=payload.dtype)
        self.payload, self.scale = payload, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not torch.ops.aten.slice_copy.Tensor:
            return NotImplemented
        start = args[2] if len(args) > 2 else 0
        payload = args[0].payload[start:]
        return cls(payload, args[0].scale[: len(payload)])


@torch.library.custom_op("h_subclass_shard_keeps_scales::broken", mutates_args=())
def broken(payload: Tensor, scale: Tensor, start: int) -> Tensor:
    shard = torch.slice_copy(_ScaledBroken(payload, scale), 0, start)
    return payload.new_empty(shard.shape).copy_(shard.payload.double() * shard.scale.double()[:, None])


class _ScaledFixed(torch.Tensor):
    def __new__(cls, payload, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, payload.shape, dtype=payload.dtype)
        self.payload, self.scale = payload, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not torch.ops.aten.slice_copy.Tensor:
            return NotImplemented
        start = args[2] if len(args) > 2 else 0
        payload = args[0].payload[start:]
        return cls(payload, args[0].scale[start:])


@torch.library.custom_op("h_subclass_shard_keeps_scales::fixed", mutates_args=())
def fixed(payload: Tensor, scale: Tensor, start: int) -> Tensor:
    shard = torch.slice_copy(_ScaledFixed(payload, scale), 0, start)
    return payload.new_empty(shard.shape).copy_(shard.payload.double() * shard.scale.double()[:, None])


@broken.register_fake
@fixed.register_fake
def _(payload, scale, start):
    return payload.new_empty(payload.shape[0] - start, payload.shape[1])


def reference(payload, scale, start):
    if not (payload.dim() == 2 and scale.shape == payload.shape[:1] and 0 <= start <= len(payload)):
        raise ValueError("expected scaled rows and a start")
    if not (payload.is_floating_point() and scale.is_floating_point()):
        raise ValueError("expected floats")
    return (payload.double() * scale.double()[:, None])[start:].to(payload.dtype)


def example():
    return torch.randn(8, 16), torch.rand(8) + 0.5, 0


def prove(op):
    args = torch.ones(3, 2), torch.arange(3.0), 1
    torch.testing.assert_close(op(*args), reference(*args))
