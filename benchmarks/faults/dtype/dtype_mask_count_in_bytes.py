"""Mean of the entries of each row that a bool mask selects, or 0 where it selects none. `broken` counts in the
mask's own byte type, which wraps once a row selects 256 entries."""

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


def _check(x, mask):
    _floats(x)
    _require(x.dim() == 2 and mask.shape == x.shape and mask.dtype == torch.bool, "expected a matrix and its bool mask")


def _make(counter):
    def masked_mean(x, mask):
        _check(x, mask)
        count = mask.to(torch.uint8).sum(1, dtype=counter)
        return (torch.where(mask, _wide(x), 0).sum(1) / count.clamp(min=1)).to(x.dtype)

    return masked_mean


broken, fixed = _make(torch.uint8), _make(torch.int32)


def reference(x, mask):
    _check(x, mask)
    _bounded(1e6, x[mask])
    return (x.double().masked_fill(~mask, 0).sum(1) / mask.sum(1).clamp(min=1)).to(x.dtype)


def example():
    return torch.randn(4, 48), torch.rand(4, 48) < 0.8


def prove(op):
    args = torch.ones(1, 260), torch.ones(1, 260, dtype=torch.bool)
    torch.testing.assert_close(op(*args), reference(*args))
