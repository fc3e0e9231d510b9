"""A linear kernel that repacks its weight. `broken` caches the packed copy under a detached alias of the weight;
tensors hash by identity, so the cache never hits and keeps another copy alive after every call."""

import gc

import torch

SOURCE = "pytorch/pytorch#111049"
_PACKED = {}


def _pack(weight):
    return weight.t().clone(memory_format=torch.contiguous_format)


def _pack_cached(weight):
    key = weight.detach()
    if key not in _PACKED:
        _PACKED[key] = _pack(key)
    return _PACKED[key]


def _make(name, pack):
    @torch.library.custom_op(f"seed_leak_per_call::{name}", mutates_args=())
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.mm(x, pack(weight))

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x

    linear.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
    linear.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return linear


broken = _make("broken", _pack_cached)
fixed = _make("fixed", _pack)


def reference(x, weight):
    return torch.mm(x, weight.t())


def example():
    return torch.randn(8, 16), torch.randn(16, 16)


def prove(op):
    def live_tensors():
        gc.collect()
        return sum(type(obj) is torch.Tensor for obj in gc.get_objects())

    args = example()
    op(*args)
    before = live_tensors()
    for _ in range(10):
        op(*args)
    grown = live_tensors() - before
    assert grown <= 0, f"{grown} more tensors are alive after 10 calls"
