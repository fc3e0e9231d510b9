"""Rotary embedding that forms its angles with an fp32 matrix product. Inside an autocast region `broken` lets that product
run in bf16, so positions are rounded to 8 bits and the rotation is wrong."""

import contextlib

import torch

KIND = "dtype"
SOURCE = "huggingface/diffusers#13920"
COMPILE = False


def _make(bug):
    def apply_rope(x, positions, theta=10000.0):
        B, T, D = x.shape
        assert D % 2 == 0 and positions.shape == (B, T) and theta > 0
        inv_freq = theta ** (-torch.arange(0, D, 2, dtype=torch.float32) / D)
        with contextlib.nullcontext() if bug else torch.autocast(x.device.type, enabled=False):
            angles = (positions.float()[..., None] @ inv_freq[None]).float()
        cos, sin = angles.cos(), angles.sin()
        a, b = x[..., : D // 2].float(), x[..., D // 2 :].float()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    return apply_rope


broken, fixed = _make(True), _make(False)


def reference(x, positions, theta=10000.0):
    D = x.shape[-1]
    angles = (positions[..., None].float() * theta ** (-torch.arange(0, D, 2, dtype=torch.float32) / D)).repeat(1, 1, 2)
    a, b = x.float().chunk(2, -1)
    return (x.float() * angles.cos() + torch.cat([-b, a], -1) * angles.sin()).to(x.dtype)


def example():
    return torch.randn(2, 128, 64).bfloat16().requires_grad_(), torch.arange(128).repeat(2, 1)


def prove(op):
    x, positions = example()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(op(x, positions + 4096), reference(x, positions + 4096), atol=2e-2, rtol=2e-2)
