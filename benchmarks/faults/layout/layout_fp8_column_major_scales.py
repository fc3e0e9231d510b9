"""FP8 GEMM with 1x128 activation scales and 128x128 weight scales. `broken` addresses the activation scales as row-
major whatever their strides. Trigger: column-major a_scale, as TMA-aligned quantisers return it."""

import torch
from torch import Tensor


def _kernel(a, a_scale, w, w_scale, bug):
    assert (
        a.dim() == w.dim() == 2
        and a.dtype == w.dtype == torch.float8_e4m3fn
        and a.is_contiguous()
        and w.is_contiguous()
    )
    (M, K), N = a.shape, len(w)
    assert w.shape[1] == K and K % 128 == 0 and N % 128 == 0 and a_scale.dtype == w_scale.dtype == torch.float32
    assert a_scale.shape == (M, K // 128) and w_scale.shape == (N // 128, K // 128)
    assert a_scale.is_contiguous() or a_scale.T.is_contiguous()
    s = a_scale.as_strided(a_scale.shape, (K // 128, 1)) if bug else a_scale
    out = torch.empty(M, N, dtype=torch.bfloat16)
    for n in range(0, N, 128):
        acc = torch.zeros(M, 128)
        for k in range(0, K, 128):
            part = a[:, k : k + 128].float() @ w[n : n + 128, k : k + 128].float().T
            acc += part * s[:, k // 128, None] * w_scale[n // 128, k // 128]
        out[:, n : n + 128] = acc
    return out


@torch.library.custom_op("b_layout_fp8_column_major_scales::broken", mutates_args=())
def broken(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    return _kernel(a, a_scale, w, w_scale, bug=True)


@torch.library.custom_op("b_layout_fp8_column_major_scales::fixed", mutates_args=())
def fixed(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    return _kernel(a, a_scale, w, w_scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(a, a_scale, w, w_scale):
    return a.new_empty(a.shape[0], w.shape[0], dtype=torch.bfloat16)


def reference(a, a_scale, w, w_scale):
    x = a.float() * a_scale.repeat_interleave(128, 1)
    return (x @ (w.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)).T).bfloat16()


def example():
    a, w = ((torch.randn(n, 512) * 100).clamp(-448, 448).to(torch.float8_e4m3fn) for n in (32, 256))
    return a, torch.rand(32, 4) * 0.01 + 0.005, w, torch.rand(2, 4) * 5e-4 + 2e-4


def prove(op):
    a, s, w, ws = example()
    args = a, s.T.contiguous().T, w, ws
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
