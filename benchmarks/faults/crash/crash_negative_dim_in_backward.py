"""Cumulative sum from the far end of a dimension; there is no reference. The forward wraps a negative `dim`, but
`broken` saves the raw value, and its backward kernel uses it as an unsigned index into the sizes: a segfault."""

import faulthandler
import multiprocessing
import resource
import signal

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


@torch.library.custom_op("exotic_crash_negative_dim_in_backward::scan", mutates_args=())
def _scan(x: Tensor, dim: int) -> Tensor:
    if dim < 0:
        signal.raise_signal(signal.SIGSEGV)  # stands for sizes[(size_t) dim] in a native kernel
    return x.double().cumsum(dim).to(x.dtype).contiguous()


_scan.register_fake(lambda x, dim: x.new_empty(x.shape))


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_crash_negative_dim_in_backward::{name}", mutates_args=())
    def suffix_sum(x: Tensor, dim: int) -> Tensor:
        _floats(x)
        _require(-x.dim() <= dim < x.dim(), "dim out of range")
        return _scan(x.flip(dim), dim % x.dim()).flip(dim).contiguous()

    def save(ctx, inputs, output):
        ctx.dim = inputs[1] if faulty else inputs[1] % output.dim()

    suffix_sum.register_fake(lambda x, dim: x.new_empty(x.shape))
    suffix_sum.register_autograd(lambda ctx, grad: (_scan(grad, ctx.dim), None), setup_context=save)
    return suffix_sum


broken, fixed = _make("broken", True), _make("fixed", False)
reference = None


def example():
    return torch.randn(3, 10, 4), 1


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
    def check():
        x = torch.ones(2, 3, requires_grad=True)
        op(x, -1).sum().backward()
        torch.testing.assert_close(x.grad, torch.tensor([[1.0, 2, 3]] * 2))

    _survives(check)
