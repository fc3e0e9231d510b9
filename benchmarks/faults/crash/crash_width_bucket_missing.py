"""Dot product of matching rows, with one kernel for each width rounded up to 32 and a general one above 128.
The table of `broken` has no kernel for 96, so widths 65 to 96 reach the dispatcher's fatal default branch."""

import faulthandler
import multiprocessing
import os
import resource

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _kernel(padded):
    def run(a, b):
        products = F.pad(a.double() * b.double(), (0, padded - a.shape[-1]))
        return products.unflatten(-1, (padded // 32, 32)).sum(-2).sum(-1).to(a.dtype).contiguous()

    return run


def _check(a, b):
    _floats(a, b)
    _require(a.dim() >= 1 and a.shape == b.shape and a.shape[-1] > 0, "expected non-empty rows of one shape")


def _make(name, widths):
    table = {width: _kernel(width) for width in widths}

    @torch.library.custom_op(f"exotic_crash_width_bucket_missing::{name}", mutates_args=())
    def row_dot(a: Tensor, b: Tensor) -> Tensor:
        _check(a, b)
        padded = -(-a.shape[-1] // 32) * 32
        if padded > 128:
            return _kernel(padded)(a, b)
        if padded not in table:
            os.abort()  # the default branch of a native switch
        return table[padded](a, b)

    row_dot.register_fake(lambda a, b: a.new_empty(a.shape[:-1]))
    return row_dot


broken, fixed = _make("broken", (32, 64, 128)), _make("fixed", (32, 64, 96, 128))


def reference(a, b):
    _check(a, b)
    _bounded(1e4, a, b)
    return (a.double() * b.double()).sum(-1).to(a.dtype)


def example():
    return torch.randn(2, 5, 64), torch.randn(2, 5, 64)


def _survives(check):
    def run():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(10)
    if child.is_alive():
        child.kill()
        child.join()
        raise AssertionError("the call did not return")
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"


def prove(op):
    a = torch.ones(2, 80)
    _survives(lambda: torch.testing.assert_close(op(a, a), reference(a, a)))
