"""Resamples each row to `size` points with aligned corners, rounding positions down. `broken` divides by size - 1
in native integer arithmetic, which traps when one point is asked for."""

import faulthandler
import multiprocessing
import resource
import signal

import torch
from torch import Tensor


def _divide(numerator, denominator):
    if denominator == 0:
        signal.raise_signal(signal.SIGFPE)  # what a native integer division does
    return numerator // denominator


@torch.library.custom_op("h_crash_resize_single_sample::broken", mutates_args=())
def broken(x: Tensor, size: int) -> Tensor:
    source = _divide(torch.arange(size) * (x.shape[-1] - 1), size - 1)
    return x.new_empty(*x.shape[:-1], size).copy_(x[..., source])


@torch.library.custom_op("h_crash_resize_single_sample::fixed", mutates_args=())
def fixed(x: Tensor, size: int) -> Tensor:
    source = _divide(torch.arange(size) * (x.shape[-1] - 1), max(size - 1, 1))
    return x.new_empty(*x.shape[:-1], size).copy_(x[..., source])


@broken.register_fake
@fixed.register_fake
def _(x, size):
    return x.new_empty(*x.shape[:-1], size)


def reference(x, size):
    if not (x.dim() >= 1 and x.shape[-1] and 0 < size <= 65536):
        raise ValueError("expected non-empty rows and a positive size")
    return x[..., [i * (x.shape[-1] - 1) // (size - 1) if i else 0 for i in range(size)]]


def example():
    return torch.randn(4, 16), 8


def _in_child(op, *args):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.testing.assert_close(op(*args), reference(*args))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"


def prove(op):
    _in_child(op, torch.randn(2, 5), 1)
