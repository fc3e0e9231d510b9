"""Watching the launches of Triton kernels, compiled or interpreted."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

_KERNEL_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}

# It gets the kernel's name, the values that the kernel is compiled for, and a function that does the launch.
LaunchWatcher = Callable[[str, dict[str, Any], Callable[[], Any]], Any]


@contextlib.contextmanager
def around_triton_launches(watcher: LaunchWatcher) -> Iterator[None]:
    def run(self: Any, usual_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(usual_run, self, *args, **kwargs)
        if kwargs.get("warmup"):
            return launch()
        given = dict(zip(self.arg_names, args)) | kwargs
        constants = {name: given[name] for name in (*_constexprs(self.fn), "num_warps") if name in given}
        return watcher(self.fn.__name__, constants, launch)

    classes = [getattr(sys.modules[module], name) for module, name in _KERNEL_CLASSES.items() if module in sys.modules]
    usual_runs = {each: each.run for each in classes}
    for each, usual_run in usual_runs.items():
        each.run = functools.partialmethod(run, usual_run)
    try:
        yield
    finally:
        for each, usual_run in usual_runs.items():
            each.run = usual_run


@functools.cache
def _constexprs(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if "constexpr" in str(each.annotation)]


@contextlib.contextmanager
def around_interpreted_grids(watcher: Callable[[int], None]) -> Iterator[None]:
    """The watcher gets the number of programs before Triton's interpreter runs them, which it does one by one."""
    if not (interpreter := sys.modules.get("triton.runtime.interpreter")):
        yield
        return
    usual = interpreter.InterpreterBuilder.set_grid_dim

    def set_grid_dim(self: Any, *grid: int) -> None:
        watcher(math.prod(grid))
        usual(self, *grid)

    with mock.patch.object(interpreter.InterpreterBuilder, "set_grid_dim", set_grid_dim):
        yield
