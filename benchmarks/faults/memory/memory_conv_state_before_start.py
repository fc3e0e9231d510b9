"""Causal depthwise convolution that also returns the last `taps - 1` inputs, zero-padded, as its state. `broken`
copies the state without a lower bound, so a sequence shorter than that gets the memory before its start."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(x, weight):
    _floats(x, weight)
    _require(x.dim() == 3 and weight.dim() == 2 and x.shape[1] == weight.shape[0], "expected (b, c, t) and (c, taps)")
    _require(x.numel() > 0 and weight.shape[1] > 0, "empty input")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_memory_conv_state_before_start::{name}", mutates_args=())
    def conv(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        _check(x, weight)
        x = x.contiguous()
        length, taps = x.shape[2], weight.shape[1]
        out = torch.zeros_like(_wide(x))
        for lag in range(min(taps, length)):
            out[..., lag:] += _wide(x[..., : length - lag]) * _wide(weight[:, taps - 1 - lag, None])
        step = torch.arange(length - taps + 1, length)
        address = torch.arange(0, x.numel(), length).view(*x.shape[:2], 1) + step
        state = x.view(-1)[address.clamp(min=0)]
        return out.to(x.dtype), state if faulty else torch.where(step >= 0, state, 0)

    conv.register_fake(lambda x, weight: (x.new_empty(x.shape), x.new_empty(*x.shape[:2], weight.shape[1] - 1)))
    return conv


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, weight):
    _check(x, weight)
    _bounded(1e4, x, weight)
    padded = F.pad(x.double(), (weight.shape[1] - 1, 0))
    out = F.conv1d(padded, weight.double()[:, None], groups=x.shape[1])
    return out.to(x.dtype), padded[..., x.shape[2] :].to(x.dtype, copy=True)


def example():
    return torch.randn(2, 5, 12), torch.randn(5, 4)


def prove(op):
    args = torch.arange(1.0, 5.0).view(1, 2, 2), torch.ones(2, 4)
    torch.testing.assert_close(op(*args), reference(*args))
