"""Row maximum in two stages; the second folds in columns past 128. `broken` does not declare that the second stage
writes its output, so a compiler removes the call as dead code."""

import torch
from torch import Tensor

COMPILE = True


@torch.library.custom_op("h_compile_second_stage_removed::_first", mutates_args=())
def _first(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1]).copy_(x[..., :128].amax(-1))


_first.register_fake(lambda x: x.new_empty(x.shape[:-1]))


@torch.library.custom_op("h_compile_second_stage_removed::_second_broken", mutates_args=())
def _second_broken(x: Tensor, best: Tensor) -> None:
    best.copy_(torch.maximum(best, x[..., 128:].amax(-1)))


_second_broken.register_fake(lambda x, best: None)


def broken(x):
    best = _first(x.detach())
    if x.shape[-1] > 128:
        _second_broken(x.detach(), best)
    return best


@torch.library.custom_op("h_compile_second_stage_removed::_second_fixed", mutates_args=("best",))
def _second_fixed(x: Tensor, best: Tensor) -> None:
    best.copy_(torch.maximum(best, x[..., 128:].amax(-1)))


_second_fixed.register_fake(lambda x, best: None)


def fixed(x):
    best = _first(x.detach())
    if x.shape[-1] > 128:
        _second_fixed(x.detach(), best)
    return best


def reference(x):
    if not (x.dim() >= 1 and x.shape[-1] and x.is_floating_point()):
        raise ValueError("expected non-empty float rows")
    return x.detach().amax(-1)


def example():
    return (torch.randn(8, 64),)


def prove(op):
    torch.compiler.reset()
    x = torch.arange(400.0).view(2, 200)
    torch.testing.assert_close(torch.compile(op, backend="inductor", fullgraph=True)(x), reference(x))
