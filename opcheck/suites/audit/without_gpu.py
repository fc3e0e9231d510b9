"""Solutions are written for a GPU. What it takes to run one on the CPU, and to tell when that cannot be done."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcheck.model.endings import Skip
from opcheck.model.kinds import SkipKind
from opcheck.support.interpreter import is_interpreted


class NeedsGpu(BaseException):
    """It passes through a solution's own handlers, which would fall back to torch."""


def as_if_on_a_gpu() -> contextlib.AbstractContextManager[Any]:
    return CpuForCuda() if is_interpreted() else contextlib.nullcontext()


class CpuForCuda(torch.overrides.TorchFunctionMode):
    """Nearly every solution asserts `is_cuda`, or moves a tensor there."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def on_cpu(value: Any) -> Any:
            return self.device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func is torch.Tensor.cuda:
            return args[0]
        args = map(on_cpu, args) if func is not torch.device else args
        return func(*args, **{name: on_cpu(value) for name, value in (kwargs or {}).items()})


@contextlib.contextmanager
def skipping_what_needs_a_gpu(device: str) -> Iterator[None]:
    """Such a failure says nothing about the solution, and nor does a package that is missing."""
    try:
        with _noticing_the_need_for_a_gpu() if device == "cpu" else contextlib.nullcontext():
            yield
    except NeedsGpu as error:
        raise Skip(str(error), SkipKind.COULD_NOT_RUN) from None
    except ModuleNotFoundError as error:
        # An installed package that lacks the module shows a mistake. A namespace, such as `cuda`, has many packages.
        if not error.name or getattr(sys.modules.get(error.name.rpartition(".")[0]), "__file__", None):
            raise
        raise Skip(f"it needs the package {error.name}, which is not installed", SkipKind.COULD_NOT_RUN) from None


@contextlib.contextmanager
def _noticing_the_need_for_a_gpu() -> Iterator[None]:
    from torch.utils import cpp_extension

    load_inline = cpp_extension.load_inline

    def load_without_cuda(*args: Any, **kwargs: Any) -> Any:
        if inspect.signature(load_inline).bind(*args, **kwargs).arguments.get("cuda_sources"):
            raise NeedsGpu("it has CUDA source, which needs a GPU")
        return load_inline(*args, **kwargs)

    try:
        with mock.patch.object(cpp_extension, "load_inline", load_without_cuda):
            yield
    except Exception as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if raised_in.match("triton/runtime/driver.py"):
            raise NeedsGpu("its Triton kernel needs a GPU, or TRITON_INTERPRET=1") from None
        if raised_in.match("torch/cuda/*.py"):
            raise NeedsGpu("it calls torch.cuda, which needs a GPU") from None
        raise
