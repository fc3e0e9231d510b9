"""What it takes to run the subjects under Triton's interpreter, and to see their accesses there."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


class StrayWrite(BaseException):
    """The interpreter wraps every `Exception` in one of its own."""


def stub_the_gpu():
    torch.cuda.device = torch.cpu.device = lambda index: contextlib.nullcontext()
    torch.library.wrap_triton = lambda kernel: kernel
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    np.seterr(all="ignore")


@contextlib.contextmanager
def checking_bounds():
    """Outside the spans of a launch's tensors, a write raises. A read gives NaN, and is counted in the list yielded."""
    spans, stray_reads, launch, load = [], [], GridExecutor.__call__, InterpreterBuilder.create_masked_load

    def noting_spans(self, *args, **kwargs):
        tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each) and each.numel()]
        last = [sum((size - 1) * step for size, step in zip(t.shape, t.stride())) * t.itemsize for t in tensors]
        spans[:] = [(t.data_ptr(), t.data_ptr() + offset) for t, offset in zip(tensors, last)]
        return launch(self, *args, **kwargs)

    def strays(pointers, mask):
        inside = np.any([(first <= pointers.data) & (pointers.data <= last) for first, last in spans], 0)
        return mask.data.astype(bool) & ~inside

    def checked_load(self, pointers, mask, *rest):
        if not (stray := strays(pointers, mask)).any():
            return load(self, pointers, mask, *rest)
        stray_reads.append(stray.sum())
        loaded = load(self, pointers, TensorHandle(mask.data.astype(bool) & ~stray, mask.dtype), *rest)
        loaded.data[stray] = np.nan if loaded.data.dtype.kind == "f" else 2**30
        return loaded

    def checked_write(name, pointers_at, mask_at):
        write = getattr(InterpreterBuilder, name)

        def checking(self, *args):
            if strays(args[pointers_at], args[mask_at]).any():
                raise StrayWrite
            return write(self, *args)

        return mock.patch.object(InterpreterBuilder, name, checking)

    with (
        mock.patch.object(GridExecutor, "__call__", noting_spans),
        mock.patch.object(InterpreterBuilder, "create_masked_load", checked_load),
        checked_write("create_masked_store", 0, 2),
        checked_write("create_atomic_rmw", 1, 3),
    ):
        yield stray_reads
