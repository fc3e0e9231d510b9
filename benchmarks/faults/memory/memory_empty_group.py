"""Sums the rows that belong to each group. `broken` allocates with empty and visits only the groups that
occur, so a group with no rows is left holding whatever was in that memory."""

import torch
from torch import Tensor

SOURCE = "tgale96/grouped_gemm#36"


def _sum_groups(out, x, group):
    for g in group.unique().tolist():
        out[g] = x[group == g].double().sum(0)
    return out


@torch.library.custom_op("a_empty_group::broken", mutates_args=())
def broken(x: Tensor, group: Tensor, groups: int) -> Tensor:
    return _sum_groups(x.new_empty(groups, x.shape[1]), x, group)


@torch.library.custom_op("a_empty_group::fixed", mutates_args=())
def fixed(x: Tensor, group: Tensor, groups: int) -> Tensor:
    return _sum_groups(x.new_zeros(groups, x.shape[1]), x, group)


@broken.register_fake
@fixed.register_fake
def _(x, group, groups):
    return x.new_empty(groups, x.shape[1])


def reference(x, group, groups):
    if x.dim() != 2 or not x.is_floating_point() or group.shape != x.shape[:1] or group.dtype != torch.int64:
        raise ValueError("expected a float matrix and an int64 group for each row")
    if not 0 < groups <= 65536 or ((group < 0) | (group >= groups)).any():
        raise ValueError("group out of range")
    if (x.double().abs() > 1e6).any():
        raise ValueError("magnitudes above 1e6 make the sum depend on its order")
    return x.new_zeros(groups, x.shape[1], dtype=torch.float64).index_add(0, group, x.double()).to(x.dtype)


def example():
    return torch.randn(32, 16), torch.arange(32) % 4, 4


def prove(op):
    args = torch.ones(3, 2), torch.tensor([0, 2, 2]), 3
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # fills fresh memory with NaN
    try:
        actual = op(*args)
    finally:
        torch.set_deterministic_debug_mode(previous)
    torch.testing.assert_close(actual, reference(*args))
