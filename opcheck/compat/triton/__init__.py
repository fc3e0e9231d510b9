"""Every private name of Triton that opcheck relies on. Triton is optional, so nothing here imports it at once."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy


def is_triton_kernel(value: Any) -> bool:
    """Or a function that kernels call as they are compiled."""
    return type(value).__module__ == "triton.runtime.jit" and type(value).__name__ in (
        "JITFunction",
        "ConstexprFunction",
    )


def is_a_static_assert(error: BaseException) -> bool:
    return type(error).__name__ == "CompileTimeAssertionFailure"


def triton_kernel_recipe(kernel: Any) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which make the kernel again without what it has compiled."""
    if type(kernel).__name__ == "ConstexprFunction":
        return type(kernel), (kernel.fn,)
    specialization = kernel.do_not_specialize, kernel.do_not_specialize_on_alignment
    options = kernel.debug, kernel.noinline, kernel._repr, kernel.launch_metadata
    return type(kernel), (kernel.fn, kernel.version, *specialization, *options)


@contextlib.contextmanager
def preloading_triton(has_gpu: bool) -> Iterator[None]:
    """Before its first kernel, Triton hashes its own libraries and compiles some C. That runs beside the block."""
    with ThreadPoolExecutor(2) as threads:
        with contextlib.suppress(Exception):  # it is only a saving, and Triton may be missing
            from triton.backends.nvidia.driver import CudaUtils
            from triton.runtime.cache import triton_key

            threads.submit(triton_key)
            if has_gpu:
                threads.submit(CudaUtils)  # which does not start CUDA
        yield


def before_interpreted_blocks(visit: Callable[[bool], None]) -> contextlib.AbstractContextManager[Any]:
    """Under Triton's interpreter, `visit` is called as each block begins, and told whether it is a launch's first."""
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    begin = builder.set_grid_idx

    def visiting(self: Any, *index: int) -> None:
        visit(not any(index))
        begin(self, *index)

    return mock.patch.object(builder, "set_grid_idx", visiting)


def before_interpreted_bfloat16(visit: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """The interpreter keeps bfloat16 as its bits, and does arithmetic on those. `visit` is called before it does."""
    if not (interpreter := sys.modules.get("triton.runtime.interpreter")):
        return contextlib.nullcontext()
    builder = interpreter.InterpreterBuilder

    def visiting(usual: Any) -> Any:
        def run(self: Any, first: Any, *more: Any) -> Any:
            if first.dtype.scalar.is_bf16():
                visit()
            return usual(self, first, *more)

        return run

    return mock.patch.multiple(builder, binary_op=visiting(builder.binary_op), create_dot=visiting(builder.create_dot))


def before_interpreted_accesses(visit: Callable[[Any, bool], None]) -> contextlib.AbstractContextManager[Any]:
    """Under Triton's interpreter, `visit` gets the addresses that each load or store touches, and whether it writes."""
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder

    def visiting(usual: Any, pointers_at: int, mask_at: int, writes: bool) -> Any:
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            pointers, mask = numpy.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            visit(pointers[mask.astype(bool)], writes)
            return usual(self, *args, **kwargs)

        return run

    return mock.patch.multiple(
        builder,
        create_masked_load=visiting(builder.create_masked_load, 0, 1, writes=False),
        create_masked_store=visiting(builder.create_masked_store, 0, 2, writes=True),
        create_atomic_rmw=visiting(builder.create_atomic_rmw, 1, 3, writes=True),
    )
