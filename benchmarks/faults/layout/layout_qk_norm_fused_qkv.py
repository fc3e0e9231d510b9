"""Per-head RMSNorm of queries [tokens, heads, dim]. `broken` flattens tokens and heads into rows of one stride, after
checking only that the last dimension is dense. Trigger: q is a slice of a fused QKV projection, so stride(0) > heads
* dim."""

import torch
from torch import Tensor


def _kernel(q, weight, eps, bug):
    assert q.dim() == 3 and q.shape[2] in (64, 128, 256) and weight.shape == q.shape[2:] and eps > 0
    assert q.stride(2) == 1 and q.dtype in (torch.float16, torch.bfloat16) and weight.dtype == q.dtype
    T, H, D = q.shape
    memory = q.as_strided((q.untyped_storage().nbytes() // 2 - q.storage_offset(),), (1,)) if q.numel() else None
    out = q.new_empty(q.shape)
    for start in range(0, T * H, 64):
        row = torch.arange(start, min(start + 64, T * H))
        base = row * q.stride(1) if bug else row // H * q.stride(0) + row % H * q.stride(1)
        x = memory[(base[:, None] + torch.arange(D)) % len(memory)].float()
        out.view(-1, D)[row] = (x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * weight.float()).to(q.dtype)
    return out


@torch.library.custom_op("b_layout_qk_norm_fused_qkv::broken", mutates_args=())
def broken(q: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _kernel(q, weight, eps, bug=True)


@torch.library.custom_op("b_layout_qk_norm_fused_qkv::fixed", mutates_args=())
def fixed(q: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _kernel(q, weight, eps, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, weight, eps=1e-6):
    return q.new_empty(q.shape)


def reference(q, weight, eps=1e-6):
    x = q.float()
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight.float()).to(q.dtype)


def example():
    return torch.randn(24, 8, 128).bfloat16(), (1 + 0.1 * torch.randn(128)).bfloat16(), 1e-6


def prove(op):
    q, w = torch.randn(24, 12, 128).bfloat16()[:, :8], example()[1]
    torch.testing.assert_close(op(q, w), reference(q, w), atol=2e-2, rtol=2e-2)
