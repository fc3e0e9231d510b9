"""Full convolution of two signals by FFT, padded in a workspace that only grows. `broken` relies on the zeros from
the allocation, so after a long call a shorter one is padded with the earlier samples."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, taps):
    _floats(x, taps)
    _require(x.dim() == taps.dim() == 1 and len(x) > 0 and len(taps) > 0, "expected two non-empty vectors")


def _make(name, faulty):
    held = [torch.zeros(0, dtype=torch.float64).numpy()]

    @torch.library.custom_op(f"exotic_state_workspace_stale_tail::{name}", mutates_args=())
    def convolve(x: Tensor, taps: Tensor) -> Tensor:
        _check(x, taps)
        length = len(x) + len(taps) - 1
        size = 1 << (length - 1).bit_length()
        if len(held[0]) < size:
            held[0] = torch.zeros(size, dtype=torch.float64).numpy()
        padded = torch.from_numpy(held[0])[:size]
        padded[: len(x)] = x
        if not faulty:
            padded[len(x) :] = 0
        product = torch.fft.rfft(padded) * torch.fft.rfft(taps.double(), size)
        return x.new_empty(length).copy_(torch.fft.irfft(product, size)[:length])

    convolve.register_fake(lambda x, taps: x.new_empty(x.shape[0] + taps.shape[0] - 1))
    return convolve


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, taps):
    _check(x, taps)
    _bounded(1e3, x, taps)
    return F.conv1d(x.double()[None], taps.double().flip(0)[None, None], padding=len(taps) - 1)[0].to(x.dtype)


def example():
    return torch.randn(20), torch.randn(5)


def prove(op):
    taps = torch.ones(3)
    op(torch.ones(12), taps)
    torch.testing.assert_close(op(torch.ones(4), taps), reference(torch.ones(4), taps))
