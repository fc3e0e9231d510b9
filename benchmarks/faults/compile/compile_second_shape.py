"""Largest magnitude in each block of 16 columns. The fake of `broken` shares the kernel's memoised launch
function, which must hash the width: the first compiled call works, and a second width makes it symbolic and fails."""

import functools

import torch
from torch import Tensor

COMPILE = True
SOURCE = "pytorch/pytorch#104797"
BLOCK = 16


@functools.lru_cache(maxsize=64)
def _blocks(width):
    return (width + BLOCK - 1) // BLOCK


def _block_absmax(x):
    blocks = _blocks(x.shape[-1])
    padded = torch.nn.functional.pad(x.abs(), (0, blocks * BLOCK - x.shape[-1]))
    return x.new_empty((*x.shape[:-1], blocks)).copy_(padded.unflatten(-1, (blocks, BLOCK)).amax(-1))


@torch.library.custom_op("a_second_shape::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _block_absmax(x)


@broken.register_fake
def _(x):
    return x.new_empty((*x.shape[:-1], _blocks(x.shape[-1])))


@torch.library.custom_op("a_second_shape::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _block_absmax(x)


@fixed.register_fake
def _(x):
    return x.new_empty((*x.shape[:-1], (x.shape[-1] + BLOCK - 1) // BLOCK))


def reference(x):
    if x.dim() < 1 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError("expected non-empty float rows")
    return torch.stack([block.abs().amax(-1) for block in x.split(BLOCK, dim=-1)], dim=-1)


def example():
    return (torch.randn(8, 64),)


def prove(op):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
    for width in (32, 48):
        x = torch.linspace(-1, 2, 2 * width).view(2, width)
        try:
            actual = compiled(x)
        except RuntimeError as error:
            raise AssertionError(f"does not compile at width {width}") from error
        torch.testing.assert_close(actual, reference(x))
