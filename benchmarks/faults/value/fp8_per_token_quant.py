"""Dynamic fp8 (e4m3) quantisation with one scale a token, returning (codes, scales). `broken` takes a token's maximum
over whole vectors of 16 only, so it clips a token whose largest value lies in the tail of a hidden size that is no
multiple of 16. Multiplying by the reciprocal may round a near tie to the neighbouring code."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _kernel(x, bug):
    assert x.dtype in FLOATS and x.dim() == 2 and x.shape[1] > 0, (
        "want a [tokens, hidden > 0] half, bfloat16 or float32 matrix"
    )
    assert x.isfinite().all(), "activations must be finite"
    z, top = x.float().contiguous(), torch.zeros(len(x), 1)
    end = x.shape[1] // 16 * 16 if bug else x.shape[1]
    for j in range(0, end, 1024):
        top = torch.maximum(top, z[:, j : min(j + 1024, end)].abs().amax(1, keepdim=True))
    scales = (top * (1 / 448)).clamp(min=1 / (448 * 512))
    return (z * scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scales


@torch.library.custom_op("b3_fp8_per_token_quant::broken", mutates_args=())
def broken(x: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, bug=True)


@torch.library.custom_op("b3_fp8_per_token_quant::fixed", mutates_args=())
def fixed(x: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[0], 1, dtype=torch.float32)


def reference(x):
    scales = (x.float().abs().amax(1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def example(hidden=256):
    return (torch.randn(64, hidden).half(),)


def prove(op):
    (x,) = example(72)
    x[0, -1] = 9
    (codes, scales), (want_codes, want_scales) = op(x), reference(x)
    torch.testing.assert_close(scales, want_scales, atol=0, rtol=1e-6)
    torch.testing.assert_close(codes.float(), want_codes.float(), atol=2**-9, rtol=0.126)
