"""Returns a row softmax and its log-sum-exp, the latter in at least float32. The fake of `broken` gives
both outputs the input dtype, so the second is wrong for half-precision inputs only."""

import torch
from torch import Tensor

SOURCE = "pytorch/TensorRT#4624"


def _statistic(x):
    return x.new_empty(x.shape[:-1], dtype=torch.promote_types(x.dtype, torch.float32))


def _softmax_with_lse(x):
    wide = x.double()
    return x.new_empty(x.shape).copy_(wide.softmax(-1)), _statistic(x).copy_(wide.logsumexp(-1))


@torch.library.custom_op("a_statistic_dtype::broken", mutates_args=())
def broken(x: Tensor) -> tuple[Tensor, Tensor]:
    return _softmax_with_lse(x)


@broken.register_fake
def _(x):
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1])


@torch.library.custom_op("a_statistic_dtype::fixed", mutates_args=())
def fixed(x: Tensor) -> tuple[Tensor, Tensor]:
    return _softmax_with_lse(x)


@fixed.register_fake
def _(x):
    return x.new_empty(x.shape), _statistic(x)


def reference(x):
    if x.dim() < 1 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError("expected non-empty float rows")
    lse = x.double().logsumexp(-1).to(torch.promote_types(x.dtype, torch.float32))
    return x.double().softmax(-1).to(x.dtype), lse


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.zeros(2, 4, dtype=torch.bfloat16)
    promised, actual = op(x.to("meta"))[1].dtype, op(x)[1].dtype
    assert promised == actual, f"fake dtype {promised}, real dtype {actual}"
