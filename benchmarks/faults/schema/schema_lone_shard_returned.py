"""Adds up a list of partial results into a new tensor. `broken` starts from the first one without a copy,
so with a list of one it returns its input, and a write to the result changes that input."""

import torch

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


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(parts):
    _require(len(parts) > 0 and all(part.shape == parts[0].shape for part in parts), "expected parts of one shape")
    _floats(*parts)


def _make(faulty):
    def add_parts(parts):
        _check(parts)
        level = [_wide(part) for part in parts]
        while len(level) > 1:
            level = [level[i] + level[i + 1] if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)]
        return level[0].to(parts[0].dtype, copy=not faulty)

    return add_parts


broken, fixed = _make(True), _make(False)


def reference(parts):
    _check(parts)
    _bounded(1e4, *parts)
    return torch.stack(list(parts)).double().sum(0).to(parts[0].dtype)


def example():
    return ([torch.randn(4, 6) for _ in range(3)],)


def prove(op):
    part = torch.ones(3)
    op([part]).zero_()
    torch.testing.assert_close(part, torch.ones(3))
