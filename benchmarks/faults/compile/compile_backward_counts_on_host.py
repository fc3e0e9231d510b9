"""Embedding lookup whose gradient can be divided by each token's frequency. With that option the backward of `broken`
branches on tensor data, which works eagerly and cannot be traced: compiling a training step fails."""

import torch
import torch.nn.functional as F
from torch import Tensor

COMPILE = True
SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_compile_backward_counts_on_host::{name}", mutates_args=())
    def embed(table: Tensor, tokens: Tensor, scale_by_frequency: bool = False) -> Tensor:
        return table.index_select(0, tokens.flatten()).view(*tokens.shape, table.shape[1]).contiguous()

    def save(ctx, inputs, output):
        ctx.shape, ctx.scaled = inputs[0].shape, inputs[2]
        ctx.save_for_backward(inputs[1])

    def backward(ctx, grad):
        tokens = ctx.saved_tensors[0].flatten().long()
        rows = grad.double().reshape(tokens.shape[0], ctx.shape[1])
        total = rows.new_zeros(ctx.shape).index_add(0, tokens, rows)
        if ctx.scaled:
            counts = rows.new_zeros(ctx.shape[0]).index_add(0, tokens, rows.new_ones(tokens.shape))
            if not faulty or (counts > 1).any():
                total = total / counts.clamp(min=1)[:, None]
        return total.to(grad.dtype), None, None

    embed.register_fake(lambda table, tokens, scale_by_frequency=False: table.new_empty(*tokens.shape, table.shape[1]))
    embed.register_autograd(backward, setup_context=save)
    return embed


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(table, tokens, scale_by_frequency=False):
    _floats(table)
    _require(table.dim() == 2 and table.numel() > 0, "expected a non-empty table")
    _require(tokens.dtype in (torch.int32, torch.int64), "expected integer tokens")
    return F.embedding(tokens, table.double(), scale_grad_by_freq=scale_by_frequency).to(table.dtype)


def example():
    return torch.randn(11, 8), torch.randint(11, (3, 5)), False


def _gradients(fn, *args):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    outs = fn(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in outs]
    return torch.autograd.grad(outs, [a for a in args if getattr(a, "requires_grad", False)], seeds)


def prove(op):
    torch.compiler.reset()
    args = torch.ones(4, 3), torch.tensor([1, 1, 2]), True
    try:
        actual = _gradients(torch.compile(lambda *a: op(*a), backend="aot_eager", fullgraph=True), *args)
    except RuntimeError as error:
        raise AssertionError("the backward does not compile") from error
    torch.testing.assert_close(actual, _gradients(reference, *args))
