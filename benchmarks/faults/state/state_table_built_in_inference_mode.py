"""Weights each step of a sequence by a decay table that is cached for each length. If `broken` first meets a length
under inference_mode it caches an inference tensor, and every later training call at that length raises."""

import functools

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x):
    _floats(x)
    _require(x.dim() == 3, "expected (batch, steps, width)")


def _table(steps):
    return (torch.arange(steps, dtype=torch.float64)[:, None] / -64).exp2()


def _make(faulty):
    @functools.lru_cache(maxsize=16)
    def cached(steps):
        with torch.inference_mode(faulty and torch.is_inference_mode_enabled()):
            return _table(steps)

    def decay(x):
        _check(x)
        traced = torch.compiler.is_compiling() or type(x) is not Tensor
        return (x.double() * (_table if traced else cached)(x.shape[1])).to(x.dtype)

    return decay


broken, fixed = _make(True), _make(False)


def reference(x):
    _check(x)
    return (x.double() * 0.5 ** (torch.arange(x.shape[1]).double()[:, None] / 64)).to(x.dtype)


def example():
    return (torch.randn(2, 10, 6),)


def _gradients(fn, *args):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    outs = fn(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in outs]
    return torch.autograd.grad(outs, [a for a in args if getattr(a, "requires_grad", False)], seeds)


def prove(op):
    x = torch.ones(1, 37, 2)
    with torch.inference_mode():
        op(x)
    try:
        actual = _gradients(op, x)
    except RuntimeError as error:
        raise AssertionError("training fails after an inference call") from error
    torch.testing.assert_close(actual, _gradients(reference, x))
