"""Sums each sequence of a jagged nested tensor. `broken` takes a sequence to end at the next offset and ignores
lengths(), so it also sums the gaps of a nested tensor that has them, as torch.nested.narrow makes."""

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


def _check(x):
    _require(x.is_nested and x.layout == torch.jagged and x.dim() == 3, "expected a jagged (batch, steps, width)")
    _require(x._ragged_idx == 1, "the steps must be the ragged dimension")
    _floats(x)


def _make(faulty):
    def sum_sequences(x):
        _check(x)
        values, offsets = x.values(), x.offsets()
        start = offsets[:-1]
        end = offsets[1:] if faulty or x.lengths() is None else start + x.lengths()
        row = torch.arange(values.shape[0])
        member = (row >= start[:, None]) & (row < end[:, None])
        return torch.where(member[..., None], values.double(), 0).sum(1).to(x.dtype)

    return sum_sequences


broken, fixed = _make(True), _make(False)


def reference(x):
    _check(x)
    sequences = x.unbind()
    _bounded(1e6, *sequences)
    return torch.stack([sequence.double().sum(0) for sequence in sequences]).to(x.dtype)


def example():
    return (torch.nested.nested_tensor([torch.randn(n, 4) for n in (3, 6, 2)], layout=torch.jagged),)


def prove(op):
    x = torch.nested.narrow(torch.ones(2, 5, 3), 1, torch.tensor([0, 0]), torch.tensor([2, 4]), layout=torch.jagged)
    torch.testing.assert_close(op(x), reference(x))
