"""Inclusive or exclusive prefix sum, with a traceable fallback for use under compilation. The fallback of `broken`
ignores the exclusive flag."""

import torch
import torch.nn.functional as F

COMPILE = True


def _scan(x, exclusive=False):
    total = x.double().cumsum(-1)
    return (F.pad(total, (1, 0))[..., :-1] if exclusive else total).to(x.dtype).contiguous()


def broken(x, exclusive):
    if torch.compiler.is_compiling():
        return _scan(x)
    return _scan(x.contiguous(), exclusive)


def fixed(x, exclusive):
    if torch.compiler.is_compiling():
        return _scan(x, exclusive)
    return _scan(x.contiguous(), exclusive)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, exclusive):
    if not (x.dim() >= 1 and x.shape[-1] and _bounded(x)):
        raise ValueError("expected bounded non-empty rows")
    shifted = torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1]], -1) if exclusive else x
    return shifted.double().cumsum(-1).to(x.dtype)


def example():
    return torch.randn(4, 16), False


def prove(op):
    torch.compiler.reset()
    args = torch.ones(2, 4), True
    torch.testing.assert_close(torch.compile(op, backend="aot_eager", fullgraph=True)(*args), reference(*args))
