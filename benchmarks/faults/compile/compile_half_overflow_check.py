"""Residual add that saturates in float16. `broken` first asks on the host whether anything overflowed, which breaks
the graph for that dtype only."""

import torch

COMPILE = True


def broken(x, residual):
    out = x + residual
    if out.dtype == torch.float16 and out.isinf().any():
        out = torch.where(out.isinf(), out.detach().clamp(-65504, 65504), out)
    return out


def fixed(x, residual):
    out = x + residual
    if out.dtype == torch.float16:
        out = torch.where(out.isinf(), out.detach().clamp(-65504, 65504), out)
    return out


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, residual):
    if not (x.shape == residual.shape and x.dtype == residual.dtype and _bounded(x, residual)):
        raise ValueError("expected like bounded floats")
    return x + residual


def example():
    return torch.randn(8, 16), torch.randn(8, 16)


def prove(op):
    torch.compiler.reset()
    args = torch.randn(2, 4).half(), torch.randn(2, 4).half()
    torch.testing.assert_close(torch.compile(op, backend="aot_eager", fullgraph=True)(*args), reference(*args))
