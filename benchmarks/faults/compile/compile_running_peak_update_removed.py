"""Divides by a running peak magnitude, which is first raised in place when `observe` is set. The updating kernel of
`broken` returns nothing and declares no write, so a compiled graph removes it as dead code."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, peak):
    _floats(x, peak)
    _require(x.dim() == 2 and x.shape[0] > 0 and peak.shape == x.shape[1:], "expected rows and a peak for each column")


def _make(name, written):
    @torch.library.custom_op(f"exotic_compile_running_peak_update_removed::{name}", mutates_args=written)
    def update(peak: Tensor, x: Tensor) -> None:
        for rows in x.split(8):
            peak.copy_(torch.maximum(peak, rows.abs().amax(0)))

    update.register_fake(lambda peak, x: None)

    def normalise(x, peak, observe):
        _check(x, peak)
        peak = peak.detach()
        if observe:
            update(peak, x.detach())
        return x / peak.clamp(min=1)

    return normalise


broken, fixed = _make("broken", ()), _make("fixed", ("peak",))


def reference(x, peak, observe):
    _check(x, peak)
    peak = peak.detach()
    if observe:
        peak.copy_(torch.maximum(peak, x.detach().abs().amax(0)))
    return x / peak.clamp(min=1)


def example():
    return torch.randn(12, 6), torch.rand(6) + 1, False


def prove(op):
    torch.compiler.reset()
    x, peak = torch.full((2, 3), 4.0), torch.ones(3)
    out = torch.compile(op, backend="aot_eager", fullgraph=True)(x, peak, True)
    torch.testing.assert_close((out, peak), (torch.ones(2, 3), torch.full((3,), 4.0)))
