"""Causal depthwise conv1d with SiLU over packed sequences. Each sequence's last width - 1 inputs go to its cache slot.
For a sequence shorter than that, `broken` shifts the slot's old contents along even if has_initial_state is false."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTS = (torch.int32, torch.int64)
LOG2E = 1.4426950408889634


def _kernel(x, weight, bias, cache, cu_seqlens, slots, has_initial_state, bug):
    assert x.dtype in FLOATS and x.dtype == weight.dtype == bias.dtype == cache.dtype, "unsupported dtype"
    assert x.dim() == weight.dim() == 2 and cache.dim() == 3, "bad ranks"
    (T, D), W = x.shape, weight.shape[1]
    assert 2 <= W <= 4 and len(weight) == D and bias.shape == (D,) and cache.shape[1:] == (W - 1, D), "bad shapes"
    assert all(s or n < 2 for s, n in zip(cache.stride(), cache.shape)) or not cache.numel(), "cache overlaps itself"
    assert cu_seqlens.dtype in INTS and slots.dtype in INTS and has_initial_state.dtype == torch.bool, "bad index dtype"
    assert slots.dim() == 1 and has_initial_state.shape == slots.shape and cu_seqlens.shape == (len(slots) + 1,), (
        "bad batch"
    )
    cu, ids = cu_seqlens.tolist(), slots.tolist()
    assert cu[0] == 0 and cu[-1] == T and cu == sorted(cu), "cu_seqlens must rise from 0 to the total"
    assert len(set(ids)) == len(ids) and all(0 <= i < len(cache) for i in ids), "slots must be distinct and in range"
    out, w = x.new_empty(T, D), weight.float()
    for a, b, slot, resume in zip(cu, cu[1:], ids, has_initial_state.tolist()):
        n = b - a
        if n == 0:  # padding: its slot is left alone
            continue
        window, acc = x.new_zeros(n + W - 1, D), bias.float().expand(n, D)
        window[W - 1 :] = x[a:b]
        if resume:
            window[: W - 1] = cache[slot]
        for tap in range(W):
            acc = acc + window[tap : tap + n].float() * w[:, tap]
        assert acc.isfinite().all(), "inputs must be finite and not overflow float32"
        out[a:b] = acc * (1 + (-acc * LOG2E).exp2()).reciprocal()
        if bug:
            window[: W - 1] = cache[slot]
        cache[slot] = window[n:]
    return out


@torch.library.custom_op("b3_varlen_conv1d_state_cache::broken", mutates_args=("cache",))
def broken(
    x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, cu_seqlens: Tensor, slots: Tensor, has_initial_state: Tensor
) -> Tensor:
    return _kernel(x, weight, bias, cache, cu_seqlens, slots, has_initial_state, bug=True)


@torch.library.custom_op("b3_varlen_conv1d_state_cache::fixed", mutates_args=("cache",))
def fixed(
    x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, cu_seqlens: Tensor, slots: Tensor, has_initial_state: Tensor
) -> Tensor:
    return _kernel(x, weight, bias, cache, cu_seqlens, slots, has_initial_state, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, weight, bias, cache, cu_seqlens, slots, has_initial_state):
    return x.new_empty(x.shape)


def reference(x, weight, bias, cache, cu_seqlens, slots, has_initial_state):
    out, cu = x.new_empty(x.shape), cu_seqlens.tolist()
    for i, (a, b) in enumerate(itertools.pairwise(cu)):
        if b > a:
            state = cache[int(slots[i])]
            full = torch.cat([state if has_initial_state[i] else torch.zeros_like(state), x[a:b]])
            out[a:b] = F.silu((full.float().unfold(0, weight.shape[1], 1) * weight.float()).sum(2) + bias.float())
            state.copy_(full[b - a :])
    return out


def example(lens=(20, 12, 32)):
    return (
        torch.randn(sum(lens), 48).half(),
        (torch.randn(48, 4) * 0.5).half(),
        torch.randn(48).half(),
        torch.randn(8, 3, 48).half(),
        torch.tensor([0, *lens]).cumsum(0).int(),
        torch.tensor([5, 0, 2]).int(),
        torch.tensor([True, False, True]),
    )


def prove(op):
    args = example((20, 2, 32))
    want = [a.clone() if isinstance(a, Tensor) else a for a in args]
    torch.testing.assert_close((op(*args), list(args)), (reference(*want), want), atol=1e-2, rtol=1e-2)
