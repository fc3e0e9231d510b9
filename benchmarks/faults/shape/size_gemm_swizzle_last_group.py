"""Int8 GEMM with per-token and per-channel scales, its tiles visited in groups of 4 rows for L2 reuse. `broken` does
not shrink the last group, so some of its tiles are never computed. Trigger: more than 4 row tiles of 32 and a tile
count that is no multiple of 4 (M = 160), with N > 64."""

import torch
from torch import Tensor

BM, BN, GROUP = 32, 64, 4


def _kernel(a, w, a_scale, w_scale, bug):
    assert (
        a.dim() == w.dim() == 2
        and a.dtype == w.dtype == torch.int8
        and a.shape[1] == w.shape[1]
        and a.shape[1] % 16 == 0
    )
    assert (
        a_scale.shape == a.shape[:1]
        and w_scale.shape == w.shape[:1]
        and a_scale.dtype == w_scale.dtype == torch.float32
    )
    out = torch.zeros(len(a), len(w), dtype=torch.bfloat16)
    nm, nn = -(-len(a) // BM), -(-len(w) // BN)
    for pid in range(nm * nn):
        first, local = pid // (GROUP * nn) * GROUP, pid % (GROUP * nn)
        size = min(nm if bug else nm - first, GROUP)
        m, n = (first + local % size) * BM, local // size * BN
        acc = a[m : m + BM].float() @ w[n : n + BN].float().T
        out[m : m + BM, n : n + BN] = acc * a_scale[m : m + BM, None] * w_scale[n : n + BN]
    return out


@torch.library.custom_op("b_size_gemm_swizzle_last_group::broken", mutates_args=())
def broken(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> Tensor:
    return _kernel(a, w, a_scale, w_scale, bug=True)


@torch.library.custom_op("b_size_gemm_swizzle_last_group::fixed", mutates_args=())
def fixed(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> Tensor:
    return _kernel(a, w, a_scale, w_scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(a, w, a_scale, w_scale):
    return a.new_empty(a.shape[0], w.shape[0], dtype=torch.bfloat16)


def reference(a, w, a_scale, w_scale):
    return (a.float() @ w.float().T * a_scale[:, None] * w_scale).bfloat16()


def example(M=64):
    return (
        torch.randint(-127, 128, (M, 128), dtype=torch.int8),
        torch.randint(-127, 128, (256, 128), dtype=torch.int8),
        torch.rand(M) * 0.02 + 0.01,
        torch.rand(256) * 1e-3 + 1e-3,
    )


def prove(op):
    args = example(160)
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
