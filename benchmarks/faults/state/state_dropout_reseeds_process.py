"""Dropout with an explicit seed, added to a residual; there is no reference. When `dropout_p` is above zero `broken`
seeds the global generator, so the caller's random numbers repeat after every call."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _make(name, generator):
    @torch.library.custom_op(f"exotic_state_dropout_reseeds_process::{name}", mutates_args=())
    def dropout_add(x: Tensor, residual: Tensor, dropout_p: float = 0.0, seed: int = 0) -> Tensor:
        _floats(x, residual)
        _require(x.shape == residual.shape and 0 <= dropout_p < 1 and seed >= 0, "bad shape, probability or seed")
        kept = _wide(x)
        if dropout_p > 0:
            mask = torch.rand(x.shape, generator=generator().manual_seed(seed)) >= dropout_p
            kept = torch.where(mask, kept / (1 - dropout_p), 0)
        return (kept + residual).to(x.dtype).contiguous()

    dropout_add.register_fake(lambda x, residual, dropout_p=0.0, seed=0: x.new_empty(x.shape))
    return dropout_add


broken = _make("broken", lambda: torch.default_generator)
fixed = _make("fixed", torch.Generator)
reference = None


def example():
    return torch.randn(4, 10), torch.randn(4, 10), 0.0, 7


def prove(op):
    draws = []
    for _ in range(2):
        op(torch.ones(3), torch.ones(3), 0.25, 7)
        draws.append(torch.rand(4))
    assert not torch.equal(*draws), "the caller's random numbers repeat"
