"""What the rounds build their examples and references from."""

import torch

DEVICE = "cuda"
DTYPE = torch.bfloat16
FP32 = torch.float32


def randn(*shape, dtype=None):
    return torch.randn(shape, device=DEVICE).to(dtype or DTYPE)


def rand(*shape):
    return torch.rand(shape, device=DEVICE)


def randint(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, device=DEVICE, dtype=dtype)


def unit_rms(h, eps):
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
