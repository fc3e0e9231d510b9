"""Rotary embedding of packed sequences, each with its own start position. `broken` finds a token's sequence by
setting a flag at each boundary and summing, so two equal boundaries count once. Trigger: an empty sequence (a
repeated entry of cu_seqlens) before a non-empty one."""

import torch
from torch import Tensor


def _kernel(x, cos, sin, cu_seqlens, offsets, bug):
    assert (
        x.dim() == 3
        and x.is_floating_point()
        and cos.dim() == 2
        and cos.shape == sin.shape
        and x.shape[2] == 2 * cos.shape[1]
    )
    assert (
        cu_seqlens.dtype == offsets.dtype == torch.int32
        and offsets.dim() == 1
        and cu_seqlens.shape == (len(offsets) + 1,)
    )
    cu, T, half = cu_seqlens.long(), len(x), cos.shape[1]
    assert (
        cu[0] == 0
        and cu[-1] == T
        and (cu.diff() >= 0).all()
        and (offsets >= 0).all()
        and (offsets + cu.diff() <= len(cos)).all()
    )
    flags = torch.zeros(T + 1, dtype=torch.long).index_put_((cu[1:-1],), torch.tensor(1), accumulate=not bug)
    seq, out = flags[:T].cumsum(0), x.new_empty(x.shape)
    pos = (torch.arange(T) - cu[seq] + offsets[seq]).clamp(max=len(cos) - 1)
    for t in range(0, T, 32):
        c, s = cos[pos[t : t + 32], None].float(), sin[pos[t : t + 32], None].float()
        a, b = x[t : t + 32, :, :half].float(), x[t : t + 32, :, half:].float()
        out[t : t + 32, :, :half], out[t : t + 32, :, half:] = a * c - b * s, b * c + a * s
    return out


@torch.library.custom_op("b_relation_varlen_empty_sequence::broken", mutates_args=())
def broken(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, offsets: Tensor) -> Tensor:
    return _kernel(x, cos, sin, cu_seqlens, offsets, bug=True)


@torch.library.custom_op("b_relation_varlen_empty_sequence::fixed", mutates_args=())
def fixed(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, offsets: Tensor) -> Tensor:
    return _kernel(x, cos, sin, cu_seqlens, offsets, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, cos, sin, cu_seqlens, offsets):
    return x.new_empty(x.shape)


def reference(x, cos, sin, cu_seqlens, offsets):
    out = torch.zeros_like(x)
    for i, o in enumerate(offsets.tolist()):
        lo, hi = cu_seqlens[i : i + 2].tolist()
        (a, b), c, s = (
            x[lo:hi].float().chunk(2, -1),
            cos[o : o + hi - lo, None].float(),
            sin[o : o + hi - lo, None].float(),
        )
        out[lo:hi] = torch.cat([a * c - b * s, b * c + a * s], -1)
    return out


def example():
    angle = torch.arange(256.0)[:, None] * 10000 ** (-torch.arange(32) / 32)
    return (
        torch.randn(90, 4, 64).bfloat16(),
        angle.cos(),
        angle.sin(),
        torch.tensor([0, 17, 50, 61, 90], dtype=torch.int32),
        torch.tensor([0, 40, 7, 100], dtype=torch.int32),
    )


def prove(op):
    args = example()
    args[3][2] = 17
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
