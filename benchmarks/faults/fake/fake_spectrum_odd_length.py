"""One-sided Fourier transform of real rows, as a product with a cached table. The fake of `broken` rounds the
half length up, so it reports one bin too many for an odd length."""

import functools
import math

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


@functools.lru_cache(maxsize=4)
def _table(n):
    angle = (torch.arange(n)[:, None] * torch.arange(n // 2 + 1) % n).double() * (-2 * math.pi / n)
    return angle.cos(), angle.sin()


def _check(x):
    _require(x.dtype in (torch.float32, torch.float64), "expected float32 or float64")
    _require(x.dim() >= 1 and x.numel() > 0 and x.shape[-1] <= 1024, "expected rows of 1 to 1024 samples")


def _make(name, bins):
    @torch.library.custom_op(f"exotic_fake_spectrum_odd_length::{name}", mutates_args=())
    def spectrum(x: Tensor) -> Tensor:
        _check(x)
        return torch.complex(*[(x.double() @ part).to(x.dtype) for part in _table(x.shape[-1])]).contiguous()

    spectrum.register_fake(lambda x: x.new_empty((*x.shape[:-1], bins(x.shape[-1])), dtype=x.dtype.to_complex()))
    return spectrum


broken = _make("broken", lambda n: (n + 1) // 2 + 1)
fixed = _make("fixed", lambda n: n // 2 + 1)


def reference(x):
    _check(x)
    _bounded(1e4, x)
    return torch.fft.rfft(x.double()).to(x.dtype.to_complex())


def example():
    return (torch.randn(3, 32),)


def _fake_agrees(op, *args):
    real = op(*args)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = op(*[mode.from_tensor(a, static_shapes=True) if torch.is_tensor(a) else a for a in args])
    real, fake = [[out] if torch.is_tensor(out) else out for out in (real, fake)]
    assert len(real) == len(fake), f"{len(real)} real outputs, {len(fake)} fake ones"
    for r, f in zip(real, fake):
        known = all(not isinstance(m, int) or m == n for n, m in zip(r.shape, f.shape))
        assert r.dim() == f.dim() and known and r.dtype == f.dtype, f"real {r.shape}, fake {f.shape}"


def prove(op):
    _fake_agrees(op, torch.randn(2, 7))
