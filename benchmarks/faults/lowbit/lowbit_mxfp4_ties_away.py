"""MXFP4 quantiser: blocks of 32, a power-of-two scale, two E2M1 codes per byte. `broken` sends every exact midpoint away
from zero; four of the seven should go down to the even code. Random fp32 data never lands on a midpoint; bf16 often does."""

import torch

KIND = "value"
SOURCE = "ROCm/aiter#3992"
COMPILE = False


def _make(bug):
    def quantize_mxfp4(x):
        assert x.dim() == 2 and x.shape[1] % 32 == 0 and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        blocks = x.float().unflatten(1, (x.shape[1] // 32, 32))
        exponent = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) & 0xFF
        scale = (exponent - 2).clamp(min=1)
        size = blocks.abs() * ((254 - scale) << 23).view(torch.float32)
        code = torch.zeros(blocks.shape, dtype=torch.uint8)
        for i, edge in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
            code += (size >= edge) if bug or i % 2 else (size > edge)
        bad = exponent == 255  # a block with inf or NaN gets the NaN scale and zero codes
        code = (code | (blocks.signbit().to(torch.uint8) << 3)).masked_fill(bad, 0).flatten(1)
        return code[:, 0::2] | (code[:, 1::2] << 4), scale.masked_fill(bad, 255)[..., 0].to(torch.uint8)

    return quantize_mxfp4


broken, fixed = _make(True), _make(False)


def reference(x):
    blocks = x.double().unflatten(1, (x.shape[1] // 32, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(-126, 126)
    size = (blocks.abs() / 2**exponent).clamp(max=6)
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    finite = blocks.isfinite().all(-1, keepdim=True)
    code = torch.where(finite, code + 8 * blocks.signbit(), 0).to(torch.uint8).flatten(1)
    return code[:, 0::2] | (code[:, 1::2] << 4), torch.where(finite, exponent + 127, 255)[..., 0].to(torch.uint8)


def example():
    return (torch.randn(16, 128),)


def prove(op):
    x = example()[0].bfloat16()
    torch.testing.assert_close(op(x), reference(x), atol=0, rtol=0)
