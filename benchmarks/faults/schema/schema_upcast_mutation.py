"""Softmax with a temperature. `broken` upcasts and then divides in place; the upcast copies nothing for
float32 and float64, so a temperature other than 1 overwrites the logits, which the schema says are only read."""

import torch
from torch import Tensor

SOURCE = "NVIDIA/Megatron-LM#1594"


def _widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("a_upcast_mutation::broken", mutates_args=())
def broken(logits: Tensor, temperature: float) -> Tensor:
    scaled = _widen(logits)
    if temperature != 1.0:
        scaled /= temperature
    return logits.new_empty(logits.shape).copy_(scaled.softmax(-1))


@torch.library.custom_op("a_upcast_mutation::fixed", mutates_args=())
def fixed(logits: Tensor, temperature: float) -> Tensor:
    scaled = _widen(logits)
    if temperature != 1.0:
        scaled = scaled / temperature
    return logits.new_empty(logits.shape).copy_(scaled.softmax(-1))


@broken.register_fake
@fixed.register_fake
def _(logits, temperature):
    return logits.new_empty(logits.shape)


def reference(logits, temperature):
    if logits.dim() < 1 or not logits.is_floating_point() or not 0.01 <= temperature <= 100:
        raise ValueError("expected float rows and a temperature between 0.01 and 100")
    if (logits.isfinite() & (logits.double().abs() > 1e30)).any():
        raise ValueError("scaled logits would overflow")
    return (_widen(logits) / temperature).softmax(-1).to(logits.dtype)


def example():
    return torch.randn(8, 16), 1.0


def prove(op):
    logits = torch.arange(6.0).view(2, 3)
    before = logits.clone()
    op(logits, 0.5)
    torch.testing.assert_close(logits, before)
