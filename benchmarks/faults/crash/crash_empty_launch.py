"""Elementwise absolute value, launched over blocks of 1024. `broken` also launches for an empty tensor,
and a grid of zero blocks is a fatal error in the launcher: the process aborts."""

import faulthandler
import multiprocessing
import os
import resource

import torch
from torch import Tensor

SOURCE = "flagos-ai/FlagGems#5298"
BLOCK = 1024


def _launch(x):
    grid = (x.numel() + BLOCK - 1) // BLOCK
    if grid < 1:
        os.abort()  # a native launcher's fatal check on its configuration
    source, out = x.flatten(), x.new_empty(x.shape)
    for block in range(grid):
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        out.view(-1)[span] = source[span].abs()
    return out


@torch.library.custom_op("a_empty_launch::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _launch(x)


@torch.library.custom_op("a_empty_launch::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _launch(x) if x.numel() else x.new_empty(x.shape)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape)


def reference(x):
    if not x.is_floating_point():
        raise ValueError("expected a float tensor")
    return x.abs()


def example():
    return (torch.randn(8, 16),)


def prove(op):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = torch.ones(0, 4)
        torch.testing.assert_close(op(x), reference(x))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"
