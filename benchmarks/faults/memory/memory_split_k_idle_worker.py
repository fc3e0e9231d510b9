"""Matrix product split four ways along the inner dimension. `broken` leaves the workspace uninitialised, and a
worker whose range is empty returns without writing its partial product."""

import torch
from torch import Tensor


@torch.library.custom_op("h_memory_split_k_idle_worker::broken", mutates_args=())
def broken(a: Tensor, b: Tensor) -> Tensor:
    partial = a.new_empty((4, a.shape[0], b.shape[1]), dtype=torch.float64)
    step = (a.shape[1] + 3) // 4
    for worker in range(4):
        if worker * step < a.shape[1]:
            span = slice(worker * step, (worker + 1) * step)
            partial[worker] = a[:, span].double() @ b[span].double()
    return partial.sum(0).to(a.dtype)


@torch.library.custom_op("h_memory_split_k_idle_worker::fixed", mutates_args=())
def fixed(a: Tensor, b: Tensor) -> Tensor:
    partial = a.new_zeros((4, a.shape[0], b.shape[1]), dtype=torch.float64)
    step = (a.shape[1] + 3) // 4
    for worker in range(4):
        if worker * step < a.shape[1]:
            span = slice(worker * step, (worker + 1) * step)
            partial[worker] = a[:, span].double() @ b[span].double()
    return partial.sum(0).to(a.dtype)


@broken.register_fake
@fixed.register_fake
def _(a, b):
    return a.new_empty(a.shape[0], b.shape[1])


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(a, b):
    if not (a.dim() == b.dim() == 2 and _bounded(a, b)):
        raise ValueError("expected bounded float matrices")
    return (a.double() @ b.double()).to(a.dtype)


def example():
    return torch.randn(8, 32), torch.randn(32, 16)


def prove(op):
    args = torch.ones(2, 9), torch.ones(9, 2)
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # fills fresh memory with NaN
    try:
        actual = op(*args)
    finally:
        torch.set_deterministic_debug_mode(previous)
    torch.testing.assert_close(actual, reference(*args))
