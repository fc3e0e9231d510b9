"""Rotates complex samples by a phase, working on interleaved real and imaginary parts. `broken` reads the storage
without resolving a lazy conjugate, so for `z.conj()` it rotates `z`."""

import math

import torch

SOURCE = "pytorch/pytorch#59946"


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _check(z, phase):
    _require(z.dtype in (torch.complex64, torch.complex128) and z.dim() >= 1, "expected complex samples")
    _require(-100 <= phase <= 100, "phase out of range")


def _make(faulty):
    def rotate(z, phase):
        _check(z, phase)
        if faulty and not torch.compiler.is_compiling() and z.is_conj():
            z = z.conj()  # the storage as it lies, which is what a raw pointer gives
        re, im = torch.view_as_real(z.clone()).double().unbind(-1)
        cos, sin = math.cos(phase), math.sin(phase)
        return torch.complex(re * cos - im * sin, re * sin + im * cos).to(z.dtype)

    return rotate


broken, fixed = _make(True), _make(False)


def reference(z, phase):
    _check(z, phase)
    _bounded(1e6, z)
    return (z.to(torch.complex128) * complex(math.cos(phase), math.sin(phase))).to(z.dtype)


def example():
    return torch.randn(4, 10, dtype=torch.complex64), 0.7


def prove(op):
    z = torch.tensor([1 + 2j, -3j]).conj()
    torch.testing.assert_close(op(z, 0.7), reference(z, 0.7))
