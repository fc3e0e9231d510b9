"""The Euclidean norm of each tensor in a list, as one float32 vector. `broken` leaves empty tensors out of the launch
and numbers the results by launch slot, so every norm after an empty tensor lands one place early."""

import torch
from torch import Tensor

SOURCE = None
CHUNK = 32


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


def _check(tensors):
    _require(len(tensors) > 0, "empty list")
    _floats(*tensors)


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_shape_empty_member_shifts_norms::{name}", mutates_args=())
    def norms(tensors: list[Tensor]) -> Tensor:
        _check(tensors)
        squares = torch.zeros(len(tensors), dtype=torch.float64)
        launched = [(place, t) for place, t in enumerate(tensors) if t.numel()]
        for slot, (place, t) in enumerate(launched):
            for chunk in t.flatten().split(CHUNK):
                squares[slot if faulty else place] += chunk.double().square().sum()
        return squares.sqrt().float()

    norms.register_fake(lambda tensors: tensors[0].new_empty(len(tensors), dtype=torch.float32))
    return norms


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(tensors):
    _check(tensors)
    _bounded(1e15, *tensors)
    return torch.stack([torch.linalg.vector_norm(t.double()) for t in tensors]).float()


def example():
    return ([torch.randn(5, 9), torch.randn(7), torch.randn(2, 3, 4)],)


def prove(op):
    tensors = [torch.ones(4), torch.ones(0), torch.ones(9)]
    torch.testing.assert_close(op(tensors), reference(tensors))
