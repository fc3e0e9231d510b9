"""GPTQ int4 GEMM, eight weights to an int32, with g_idx naming each input channel's group. `broken` reads g_idx once
for each packed word. Trigger: an act-order checkpoint, whose g_idx is a permutation and not sorted runs."""

import torch
from torch import Tensor


def _kernel(x, qweight, scales, g_idx, bug):
    assert (
        x.dim() == qweight.dim() == scales.dim() == 2
        and x.dtype == scales.dtype
        and x.dtype in (torch.float16, torch.bfloat16)
    )
    K, N = x.shape[1], qweight.shape[1]
    assert (
        qweight.dtype == g_idx.dtype == torch.int32
        and len(qweight) * 8 == K
        and g_idx.shape == (K,)
        and scales.shape[1] == N
    )
    assert bool(((g_idx >= 0) & (g_idx < len(scales))).all())
    acc = torch.zeros(len(x), N)
    for start in range(0, K, 64):
        k = torch.arange(start, min(start + 64, K))
        q = (qweight[k // 8] >> (k % 8 * 4)[:, None]) & 15
        acc += x[:, k].float() @ ((q - 8) * scales[g_idx[k // 8 * 8 if bug else k].long()].float())
    return acc.to(x.dtype)


@torch.library.custom_op("b_relation_gptq_act_order::broken", mutates_args=())
def broken(x: Tensor, qweight: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    return _kernel(x, qweight, scales, g_idx, bug=True)


@torch.library.custom_op("b_relation_gptq_act_order::fixed", mutates_args=())
def fixed(x: Tensor, qweight: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    return _kernel(x, qweight, scales, g_idx, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, qweight, scales, g_idx):
    return x.new_empty(x.shape[0], qweight.shape[1])


def reference(x, qweight, scales, g_idx):
    q = torch.stack([(qweight >> s) & 15 for s in range(0, 32, 4)], 1).flatten(0, 1)
    return (x.float() @ ((q - 8) * scales[g_idx.long()].float())).to(x.dtype)


def example():
    return (
        torch.randn(8, 512).half(),
        torch.randint(-(2**31), 2**31, (64, 128)).int(),
        (torch.rand(4, 128) * 0.01 + 0.005).half(),
        (torch.arange(512) // 128).int(),
    )


def prove(op):
    *args, g = example()
    g = g[torch.randperm(512)]
    torch.testing.assert_close(op(*args, g), reference(*args, g), atol=1e-2, rtol=1e-2)
