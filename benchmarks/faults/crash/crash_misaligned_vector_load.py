"""Squared ReLU with a vectorised path for contiguous input. `broken` takes that path without checking the alignment
of the first element, and a misaligned load is fatal."""

import faulthandler
import multiprocessing
import os
import resource

import torch


def _aligned(x):
    return x.storage_offset() * x.element_size() % 16 == 0


def _vectorised(x):
    if not _aligned(x):
        os.abort()  # a misaligned 16-byte load
    return x.new_empty(x.shape).copy_(x.relu().square())


def _broken(x):
    if x.numel() and x.is_contiguous():
        return _vectorised(x)
    return x.new_empty(x.shape).copy_(x.relu().square())


def _fixed(x):
    if x.numel() and x.is_contiguous() and _aligned(x):
        return _vectorised(x)
    return x.new_empty(x.shape).copy_(x.relu().square())


_library = torch.library.Library("h_crash_misaligned_vector_load", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor x) -> Tensor")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(
        f"h_crash_misaligned_vector_load::{_name}", lambda x: x.new_empty(x.shape), lib=_library
    )
broken = torch.ops.h_crash_misaligned_vector_load.broken.default
fixed = torch.ops.h_crash_misaligned_vector_load.fixed.default


def reference(x):
    if not (x.is_floating_point()):
        raise ValueError("expected a float tensor")
    return x.clamp(min=0) ** 2


def example():
    return (torch.randn(8, 16),)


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
    _in_child(op, torch.randn(17)[1:])
