"""Counts the tokens sent to each expert in persistent counters. `broken` clears as many counters as the previous
call asked for, so counts from two calls back survive a large, small, large sequence."""

import torch
from torch import Tensor

_scratch = {"counts": torch.zeros(4096, dtype=torch.int64), "used": 0}


@torch.library.custom_op("h_state_expert_counter_reset::broken", mutates_args=())
def broken(ids: Tensor, experts: int) -> Tensor:
    counts = _scratch["counts"]
    counts[: min(experts, _scratch["used"])] = 0
    _scratch["used"] = experts
    counts[:experts] += torch.bincount(ids.flatten(), minlength=experts)
    return counts[:experts].clone()


@torch.library.custom_op("h_state_expert_counter_reset::fixed", mutates_args=())
def fixed(ids: Tensor, experts: int) -> Tensor:
    return torch.bincount(ids.flatten(), minlength=experts)


@broken.register_fake
@fixed.register_fake
def _(ids, experts):
    return ids.new_empty(experts, dtype=torch.int64)


def reference(ids, experts):
    if not (ids.dtype in (torch.int32, torch.int64) and 0 < experts <= 4096):
        raise ValueError("expected integer ids and at most 4096 experts")
    if not (((ids >= 0) & (ids < experts)).all()):
        raise ValueError("expected ids in range")
    return (ids.reshape(-1, 1) == torch.arange(experts)).sum(0)


def example():
    return torch.randint(8, (16, 2)), 8


def prove(op):
    for experts in (8, 2, 8):
        torch.testing.assert_close(op(torch.arange(experts), experts), torch.ones(experts, dtype=torch.int64))
