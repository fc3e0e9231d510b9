"""Multiplies a complex spectrum by a real or complex gain for each bin. The backward of `broken` does not
conjugate the gain, so the spectrum's gradient is wrong once the gain has an imaginary part."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _check(spectrum, gain):
    _require(spectrum.dim() == 2 and gain.shape == spectrum.shape[1:], "expected (frames, bins) and (bins,)")
    _require(spectrum.dtype in (torch.complex64, torch.complex128), "expected a complex spectrum")
    _require(gain.dtype in (spectrum.dtype, spectrum.real.dtype), "the gain must have the spectrum's precision")


def _make(name, adjoint):
    @torch.library.custom_op(f"exotic_autograd_complex_gain_not_conjugated::{name}", mutates_args=())
    def apply_gain(spectrum: Tensor, gain: Tensor) -> Tensor:
        _check(spectrum, gain)
        s, g = spectrum, gain.to(spectrum.dtype)
        return torch.complex(s.real * g.real - s.imag * g.imag, s.real * g.imag + s.imag * g.real).contiguous()

    def backward(ctx, grad):
        spectrum, gain = ctx.saved_tensors
        d_gain = (grad * spectrum.conj_physical()).sum(0)
        return grad * adjoint(gain), d_gain if gain.is_complex() else d_gain.real

    apply_gain.register_fake(lambda spectrum, gain: spectrum.new_empty(spectrum.shape))
    apply_gain.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return apply_gain


broken = _make("broken", lambda gain: gain)
fixed = _make("fixed", torch.conj_physical)


def reference(spectrum, gain):
    _check(spectrum, gain)
    _bounded(1e4, spectrum, gain)
    return spectrum * gain


def example():
    return torch.randn(6, 9, dtype=torch.complex64), torch.randn(9)


def prove(op):
    def gradient(fn):
        spectrum = torch.ones(2, 2, dtype=torch.complex64, requires_grad=True)
        return torch.autograd.grad(fn(spectrum, torch.tensor([1j, 2 + 1j])).real.sum(), spectrum)

    torch.testing.assert_close(gradient(op), gradient(reference))
