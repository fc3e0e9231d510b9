"""out = beta * out + a @ b, split over the inner dimension. At beta 0 the old contents of `out` must be ignored.
`broken` multiplies them by zero, so NaN or infinity left in the buffer reaches the result."""

import torch
from torch import Tensor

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


def _check(a, b, out, beta):
    _floats(a, b, out)
    _require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "expected (m, k) and (k, n)")
    _require(out.shape == (a.shape[0], b.shape[1]) and abs(beta) <= 1e4, "bad output shape or beta")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_memory_zero_beta_reads_output::{name}", mutates_args=("out",))
    def gemm(a: Tensor, b: Tensor, out: Tensor, beta: float) -> None:
        _check(a, b, out, beta)
        acc = _wide(out) * beta if faulty or beta != 0 else torch.zeros_like(_wide(out))
        for left, right in zip(a.split(8, 1), b.split(8)):
            acc += _wide(left) @ _wide(right)
        out.copy_(acc)

    gemm.register_fake(lambda a, b, out, beta: None)
    return gemm


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(a, b, out, beta):
    _check(a, b, out, beta)
    _bounded(1e4, a, b, *([out] if beta else []))
    with torch.no_grad():
        out.copy_(a.double() @ b.double() + (beta * out.double() if beta else 0))


def example():
    return torch.randn(5, 20), torch.randn(20, 6), torch.zeros(5, 6), 0.0


def prove(op):
    out = torch.full((2, 2), torch.nan)
    op(torch.eye(2), torch.eye(2), out, 0.0)
    torch.testing.assert_close(out, torch.eye(2))
