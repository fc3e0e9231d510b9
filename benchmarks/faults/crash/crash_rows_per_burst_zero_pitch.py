"""Copies rows to unique positions of a zeroed matrix, in bursts of 4096 elements. For more than 16 rows `broken`
sizes a burst by dividing by the source's row stride, and an expanded source makes that a division by zero."""

import faulthandler
import multiprocessing
import os
import resource
import signal

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report
BURST = 4096


def _divide(a, b):
    if b == 0:
        os.kill(os.getpid(), signal.SIGFPE)  # native integer division
    return a // b


def _make(name, pitch):
    @torch.library.custom_op(f"crash_rows_per_burst_zero_pitch::{name}", mutates_args=())
    def place(x: Tensor, index: Tensor, rows: int) -> Tensor:
        out = x.new_zeros(rows, x.shape[1])
        burst = max(1, _divide(BURST, pitch(x))) if len(x) > 16 and x.numel() else 16
        for start in range(0, len(x), burst):
            out[index[start : start + burst]] = x[start : start + burst]
        return out

    place.register_fake(lambda x, index, rows: x.new_empty(rows, x.shape[1]))
    place.register_autograd(
        lambda ctx, grad: (grad.index_select(0, *ctx.saved_tensors), None, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    return place


broken = _make("broken", lambda x: x.stride(0))
fixed = _make("fixed", lambda x: x.shape[1])


def reference(x, index, rows):
    if x.dim() != 2 or not x.is_floating_point() or index.shape != x.shape[:1]:
        raise ValueError("expected a float matrix and a position for each row")
    if index.dtype not in (torch.int32, torch.int64) or not 0 <= rows <= 65536:
        raise ValueError("expected integer positions and at most 65536 rows")
    if ((index < 0) | (index >= rows)).any() or len(index.unique()) != len(index):
        raise ValueError("positions must be unique and in range")
    return x.new_zeros(rows, x.shape[1]).index_copy(0, index.long(), x)


def example():
    return torch.randn(6, 16), torch.randperm(10)[:6], 10


def prove(op):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        args = torch.arange(3.0).expand(17, 3), torch.arange(17), 20
        torch.testing.assert_close(op(*args), reference(*args))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"
