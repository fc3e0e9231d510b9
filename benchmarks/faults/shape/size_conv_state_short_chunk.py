"""Causal depthwise conv1d with SiLU that continues from a conv state and returns the next state. `broken` fills the
next state from x alone, with zeros where it should keep the old state's newest columns. Trigger: seqlen < width - 1
(1 or 2 tokens)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _kernel(x, weight, state, bug):
    assert x.dim() == 3 and weight.dim() == 2 and weight.shape[1] in (2, 3, 4) and len(weight) == x.shape[1] > 0
    (B, D, T), W = x.shape, weight.shape[1]
    assert state.shape == (B, D, W - 1) and state.dtype == x.dtype and x.is_floating_point() and T > 0
    out, new, prev = x.new_empty(x.shape), x.new_zeros(state.shape), state.float()
    for t in range(0, T, 64):
        tile = torch.cat([prev, x[..., t : t + 64].float()], 2)
        n = tile.shape[2] - (W - 1)
        out[..., t : t + n] = F.silu(sum(tile[..., w : w + n] * weight[:, w, None].float() for w in range(W)))
        prev = tile[..., n:]
    for j in range(W - 1):
        src = T - (W - 1) + j
        if src >= 0:
            new[..., j] = x[..., src]
        elif not bug:
            new[..., j] = state[..., j + T]
    return out, new


@torch.library.custom_op("b_size_conv_state_short_chunk::broken", mutates_args=())
def broken(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, weight, state, bug=True)


@torch.library.custom_op("b_size_conv_state_short_chunk::fixed", mutates_args=())
def fixed(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, weight, state, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, weight, state):
    return x.new_empty(x.shape), x.new_empty(state.shape)


def reference(x, weight, state):
    full = torch.cat([state, x], -1)
    out = F.silu(F.conv1d(full.float(), weight.float()[:, None], groups=len(weight)))
    return out.to(x.dtype), full[..., 1 - weight.shape[1] :].clone()


def example():
    return torch.randn(2, 192, 128).bfloat16(), (torch.randn(192, 4) / 2).bfloat16(), torch.randn(2, 192, 3).bfloat16()


def prove(op):
    x, w, s = example()
    x = x[..., :2].contiguous()
    torch.testing.assert_close(op(x, w, s), reference(x, w, s), atol=2e-2, rtol=2e-2)
