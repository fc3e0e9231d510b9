"""Sums each packed sequence given by `cu_seqlens`; rows past the last offset are padding. The backward of `broken`
allocates with empty and writes only the sequences, so the gradient of the padding is whatever was in that memory."""

import itertools

import torch
from torch import Tensor

SOURCE = "fla-org/flash-linear-attention#892"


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


def _spans(x, cu_seqlens):
    _floats(x)
    _require(x.dim() == 2 and cu_seqlens.dim() == 1 and len(cu_seqlens) > 0, "expected rows and offsets")
    _require(cu_seqlens.dtype in (torch.int32, torch.int64), "expected integer offsets")
    offsets = cu_seqlens.tolist()
    _require(offsets[0] == 0 and offsets == sorted(offsets) and offsets[-1] <= len(x), "bad offsets")
    return list(itertools.pairwise(offsets))


def _make(name, allocate):
    @torch.library.custom_op(f"exotic_memory_slack_rows_gradient::{name}", mutates_args=())
    def pool(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        spans = _spans(x, cu_seqlens)
        out = x.new_empty(len(spans), x.shape[1])
        for i, (start, end) in enumerate(spans):
            out[i] = sum(tile.double().sum(0) for tile in x[start:end].split(4))
        return out

    @torch.library.custom_op(f"exotic_memory_slack_rows_gradient::{name}_backward", mutates_args=())
    def spread(grad: Tensor, cu_seqlens: Tensor, rows: int) -> Tensor:
        out = allocate(grad, (rows, grad.shape[1]))
        for i, (start, end) in enumerate(_spans(out, cu_seqlens)):
            out[start:end] = grad[i]
        return out

    def save(ctx, inputs, output):
        ctx.rows = inputs[0].shape[0]
        ctx.save_for_backward(inputs[1])

    pool.register_fake(lambda x, cu_seqlens: x.new_empty(cu_seqlens.shape[0] - 1, x.shape[1]))
    spread.register_fake(lambda grad, cu_seqlens, rows: grad.new_empty(rows, grad.shape[1]))
    pool.register_autograd(lambda ctx, grad: (spread(grad, *ctx.saved_tensors, ctx.rows), None), setup_context=save)
    return pool


broken = _make("broken", lambda like, shape: like.new_empty(shape))
fixed = _make("fixed", lambda like, shape: like.new_zeros(shape))


def reference(x, cu_seqlens):
    count = len(_spans(x, cu_seqlens))
    owner = torch.repeat_interleave(cu_seqlens.long().diff())
    _bounded(1e6, x[: len(owner)])
    return x.double().new_zeros(count, x.shape[1]).index_add(0, owner, x[: len(owner)].double()).to(x.dtype)


def example():
    return torch.randn(14, 6), torch.tensor([0, 3, 9, 14], dtype=torch.int32)


def _gradients(fn, *args):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    outs = fn(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in outs]
    return torch.autograd.grad(outs, [a for a in args if getattr(a, "requires_grad", False)], seeds)


def prove(op):
    args = torch.ones(6, 2), torch.tensor([0, 1, 4], dtype=torch.int32)
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # fills fresh memory with NaN
    try:
        actual = _gradients(op, *args)
    finally:
        torch.set_deterministic_debug_mode(previous)
    torch.testing.assert_close(actual, _gradients(reference, *args))
