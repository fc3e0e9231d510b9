"""Blockwise NF4 quantiser. From block size 1024 each thread packs two bytes instead of one, and `broken` does not clear
the register between them, so every second byte carries the bits of the one before it."""

import torch
import torch.nn.functional as F

KIND = "value"
SOURCE = "bitsandbytes-foundation/bitsandbytes#1721"
COMPILE = False
_NORMAL = torch.distributions.Normal(0.0, 1.0)
_LEVELS = torch.cat([-_NORMAL.icdf(torch.linspace(0.9677, 0.5, 8))[:-1], _NORMAL.icdf(torch.linspace(0.5, 0.9677, 9))])
_LEVELS = _LEVELS / _LEVELS.max()
EDGES = (_LEVELS[1:] + _LEVELS[:-1]) / 2


def _make(bug):
    def quantize_nf4(x, blocksize=64):
        assert blocksize in (64, 128, 256, 512, 1024, 2048, 4096) and x.is_floating_point()
        n = x.numel()
        blocks = F.pad(x.float().flatten(), (0, -n % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        scaled = blocks / absmax.clamp(min=1e-38)[:, None]
        code = torch.full(scaled.shape, 15, dtype=torch.uint8)
        for edge in EDGES:
            code -= (scaled <= edge).to(torch.uint8)
        per_thread = 4 if blocksize >= 1024 else 2
        code = code.view(-1, per_thread)
        packed, register = torch.empty(len(code), per_thread // 2, dtype=torch.uint8), 0
        for j in range(per_thread // 2):
            register = (register if bug else 0) | (code[:, 2 * j] << 4) | code[:, 2 * j + 1]
            packed[:, j] = register
        return packed.flatten()[: (n + 1) // 2].clone(), absmax

    return quantize_nf4


broken, fixed = _make(True), _make(False)


def reference(x, blocksize=64):
    blocks = F.pad(x.float().flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)
    absmax = blocks.abs().amax(1)
    code = torch.bucketize(blocks / absmax.clamp(min=1e-38)[:, None], EDGES).flatten().to(torch.uint8)
    return (code[0::2] * 16 + code[1::2])[: (x.numel() + 1) // 2], absmax


def example():
    return torch.randn(64, 128).half(), 64


def prove(op):
    x = example()[0]
    torch.testing.assert_close(op(x, 1024), reference(x, 1024), atol=0, rtol=0)
