"""Residual add + RMSNorm. `broken` launches 1024 threads per row for fewer than 256 tokens and 256 threads otherwise,
so a row's sum of squares is added in another order in a big batch and a few outputs move by one bf16 step."""

import torch
import torch.nn.functional as F

KIND = "invariance"
SOURCE = "vllm-project/vllm#48391"
COMPILE = False
INVARIANT = {"x": 0, "residual": 0}


def _make(bug):
    def fused_add_rms_norm(x, residual, weight, eps=1e-6):
        assert x.dim() == 2 and x.shape == residual.shape and weight.shape == x.shape[1:]
        assert x.dtype == residual.dtype == weight.dtype and x.shape[1] > 0
        tokens, hidden = x.shape
        threads = 256 if bug and tokens >= 256 else 1024
        summed = (x.float() + residual.float()).to(x.dtype)
        z = summed.float()
        squares = F.pad(z * z, (0, -hidden % threads))
        acc = torch.zeros(tokens, threads)
        for start in range(0, hidden, threads):  # each thread strides over the row
            acc = acc + squares[:, start : start + threads]
        while acc.shape[1] > 1:  # block reduction, neighbours first
            acc = acc[:, 0::2] + acc[:, 1::2]
        return (z / (acc / hidden + eps).sqrt() * weight.float()).to(x.dtype), summed

    return fused_add_rms_norm


broken, fixed = _make(True), _make(False)


def reference(x, residual, weight, eps=1e-6):
    summed = x + residual
    z = summed.float()
    return (z * torch.rsqrt(z.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype), summed


def example(tokens=4):
    return torch.randn(tokens, 2048).bfloat16(), torch.randn(tokens, 2048).bfloat16(), torch.randn(2048).bfloat16()


def prove(op):
    x, residual, weight = example(2048)
    whole = op(x, residual, weight)[0]
    for rows in (128, 7, 1):
        parts = torch.cat([op(a, b, weight)[0] for a, b in zip(x.split(rows), residual.split(rows))])
        assert torch.equal(whole, parts), f"{(whole != parts).sum()} elements depend on the batch"
