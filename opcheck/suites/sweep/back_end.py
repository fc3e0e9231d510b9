"""A back end that is on only while the op under test runs. Repro scripts embed this.

Were it left on, it would also compute the inputs, the reference and the comparison.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from opcheck.compat import scoped_library, take_dispatch_modes, tree_map_only


class Setup(NamedTuple):
    module: str
    function: str
    folder: str  # to import from


class BackEnd(NamedTuple):
    """What a setup function has done, of the things that can be undone."""

    kernels: list[Any]  # the arguments of `Library.impl`
    modes: list[Any]
    kept: Any  # what it returned

    @property
    def can_be_turned_off(self) -> bool:
        return bool(self.kernels or self.modes)


@functools.cache
def captured_back_end(setup: Setup) -> BackEnd:
    kernels, register = [], torch.library.Library.impl

    def hold_back(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        if library.ns != "aten":
            return register(library, op_name, fn, dispatch_key, **options)
        kernels.append((op_name, fn, dispatch_key or library.dispatch_key, options))

    sys.path.insert(0, setup.folder)
    with mock.patch.object(torch.library.Library, "impl", hold_back):
        returned = getattr(importlib.import_module(setup.module), setup.function)()
        modes = take_dispatch_modes()
        if isinstance(returned, contextlib.AbstractContextManager) and returned not in modes:
            returned.__enter__()
    return BackEnd(kernels, modes + take_dispatch_modes(), returned)


@contextlib.contextmanager
def turned_on(back_end: BackEnd) -> Iterator[None]:
    with scoped_library("aten") as library, contextlib.ExitStack() as modes:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            for name, kernel, key, options in back_end.kernels:
                library.impl(name, kernel, key, **options)
        for mode in back_end.modes:
            modes.enter_context(mode)
        yield


def on_the_back_end(setup: tuple[str, ...], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with turned_on(captured_back_end(Setup(*setup))):
        return function(*args, **kwargs)


def on_another_device(device: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return function(*args, **kwargs | ({"device": device} if kwargs.get("device") else {}))


class Reached(BaseException):
    """In place of running a kernel of the back end, which might crash or take long to build."""


def first_kernel_reached(back_end: BackEnd, call: Callable[[], Any]) -> str | None:
    def stop(name: Any, *_: Any, **__: Any) -> None:
        raise Reached(str(name).removeprefix("aten::").removeprefix("aten."))

    stubs = [(name, functools.partial(stop, name), key, options) for name, _, key, options in back_end.kernels]
    try:
        with turned_on(BackEnd(stubs, [], None)), contextlib.suppress(Exception):
            call()
    except Reached as reached:
        return f"aten::{reached}"
    return None
