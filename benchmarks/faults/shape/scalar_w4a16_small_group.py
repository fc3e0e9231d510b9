"""GEMM with 4-bit weights, eight to an int32, and a scale for each group of rows. `broken` loads one scale row per
K tile of 64, so groups of 32 use their neighbour's scale for half the tile."""

import torch
from torch import Tensor

SOURCE = "vllm-project/vllm#39705"
SHIFTS = torch.arange(0, 32, 4)


def _kernel(a, b_q, scales, group_size, bug):
    (M, K), N = a.shape, b_q.shape[1] * 8
    assert b_q.dtype == torch.int32 and len(b_q) == K and a.dtype == scales.dtype
    assert group_size in (32, 64, 128, 256) and K % group_size == 0 and scales.shape == (K // group_size, N)
    tile, acc = 64 if bug else min(64, group_size), torch.zeros(M, N)
    for i in range(0, K, tile):
        w = ((b_q[i : i + tile, :, None] >> SHIFTS & 15).flatten(1) - 8).to(a.dtype) * scales[i // group_size]
        acc += a[:, i : i + tile].float() @ w.float()
    return acc.to(a.dtype)


@torch.library.custom_op("r_scalar_w4a16_small_group::broken", mutates_args=())
def broken(a: Tensor, b_q: Tensor, scales: Tensor, group_size: int) -> Tensor:
    return _kernel(a, b_q, scales, group_size, bug=True)


@torch.library.custom_op("r_scalar_w4a16_small_group::fixed", mutates_args=())
def fixed(a: Tensor, b_q: Tensor, scales: Tensor, group_size: int) -> Tensor:
    return _kernel(a, b_q, scales, group_size, bug=False)


@broken.register_fake
@fixed.register_fake
def _(a, b_q, scales, group_size):
    return a.new_empty(a.shape[0], b_q.shape[1] * 8)


def reference(a, b_q, scales, group_size):
    w = ((b_q[..., None] >> SHIFTS & 15).flatten(1) - 8) * scales.float().repeat_interleave(group_size, 0)
    return (a.float() @ w).to(a.dtype)


def example(group_size=128):
    return (
        torch.randn(16, 512).half(),
        torch.randint(-(2**31), 2**31, (512, 32), dtype=torch.int32),
        (torch.rand(512 // group_size, 256) * 0.05).half(),
        group_size,
    )


def prove(op):
    args = example(32)
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
