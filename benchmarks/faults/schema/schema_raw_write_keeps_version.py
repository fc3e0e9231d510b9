"""Clamps a tensor in place and returns it. From 512 elements `broken` writes through the raw buffer without raising
the version counter, so autograd goes on to use a saved tensor that has changed, where it should refuse."""

import torch

SOURCE = "linkedin/Liger-Kernel#272"


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, limit):
    _floats(x)
    _require(0 <= limit <= 1e4, "limit out of range")


def _make(faulty):
    def clip_(x, limit):
        _check(x, limit)
        if x.numel() < 512 or x.requires_grad or torch.compiler.is_compiling():
            return x.clamp_(-limit, limit)
        raw = x.data
        raw.copy_(raw.clamp(min=-limit).clamp(max=limit))
        if not faulty and not x.is_inference():
            torch.autograd.graph.increment_version(x)
        return x

    return clip_


broken, fixed = _make(True), _make(False)


def reference(x, limit):
    _check(x, limit)
    return x.clamp_(-limit, limit)


def example():
    return torch.randn(8, 24), 1.5


def prove(op):
    weight, x = torch.ones(600, requires_grad=True), torch.full((600,), 3.0)
    loss = (weight * x).sum()
    op(x, 1.0)
    try:
        loss.backward()
    except RuntimeError:
        return
    raise AssertionError(f"backward used the overwritten tensor and gave {weight.grad[0]}, not 3")
