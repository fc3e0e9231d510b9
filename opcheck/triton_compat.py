"""Every private name of Triton that opcheck relies on. Triton is optional, so nothing here imports it at once."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock


def is_triton_kernel(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("triton.runtime.jit", "JITFunction")


def triton_kernel_recipe(kernel: Any) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which make the kernel again without what it has compiled."""
    specialization = kernel.do_not_specialize, kernel.do_not_specialize_on_alignment
    options = kernel.debug, kernel.noinline, kernel._repr, kernel.launch_metadata
    return type(kernel), (kernel.fn, kernel.version, *specialization, *options)


def preload_triton() -> None:
    """Before its first kernel, Triton hashes its own libraries. That takes a second, and a fork inherits the result."""
    with contextlib.suppress(Exception):  # it is only a saving
        from triton.runtime.cache import triton_key

        triton_key()


def before_interpreted_blocks(visit: Callable[[bool], None]) -> contextlib.AbstractContextManager[Any]:
    """Under Triton's interpreter, `visit` is called as each block begins, and told whether it is a launch's first."""
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    begin = builder.set_grid_idx

    def visiting(self: Any, *index: int) -> None:
        visit(not any(index))
        begin(self, *index)

    return mock.patch.object(builder, "set_grid_idx", visiting)


def autotuner_classes() -> list[Any]:
    """Triton's, and those that libraries derive from it with a `run` of their own."""
    from triton.runtime.autotuner import Autotuner

    classes = [Autotuner]
    for known in classes:
        classes += [derived for derived in known.__subclasses__() if derived not in classes]
    return [each for each in classes if "run" in vars(each)]


def pin_triton_autotuners() -> None:
    """From now on an autotuned kernel runs its first config that fits the GPU.

    An autotuner is shown only that config. So it times nothing, and no choice reaches a cache of the user's.
    """
    module = sys.modules.get("triton.runtime.autotuner")
    if module is not None and "__init_subclass__" not in vars(module.Autotuner):
        for each in autotuner_classes():
            _pin(each)
        module.Autotuner.__init_subclass__ = classmethod(_pin)  # for a library that is imported later


def _pin(tuner_class: Any) -> None:
    usual_run = vars(tuner_class).get("run")
    if usual_run is None:  # it inherits one that is pinned
        return

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = self.configs
        self.configs = [_pinned_config(self, args, kwargs)] if len(configs) > 1 else configs
        try:
            return usual_run(self, *args, **kwargs)
        finally:
            self.configs = configs

    tuner_class.run = run


def _pinned_config(tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It is chosen once for each key, as in real autotuning."""
    tuner.nargs = dict(zip(tuner.arg_names, args))
    given = tuner.nargs | kwargs
    key = *(given.get(name) for name in tuner.keys), *(getattr(value, "dtype", None) for value in given.values())
    chosen = vars(tuner).setdefault("pinned_configs", {})
    if key not in chosen:
        *configs, last = tuner.prune_configs(kwargs)
        chosen[key] = next((config for config in configs if _fits(tuner.fn, config, given)), last)
    return chosen[key]


def _fits(kernel: Any, config: Any, given: dict[str, Any]) -> bool:
    arguments = given | config.all_kwargs()
    try:
        if config.pre_hook:
            config.pre_hook(arguments)
        if compiled := kernel.run(**arguments | {"warmup": True}):  # the interpreter gives none
            compiled._init_handles()
    except Exception as error:
        if is_passed_over_by_autotuning(error):
            return False
        raise
    return True


@contextlib.contextmanager
def triton_config_forced(kernel: str = "", index: int = 0) -> Iterator[dict[str, dict[int, str]]]:
    """Make the autotuned kernel of this name run one config, in each launch for which its author allows that.

    The dict gets the name of each autotuned kernel that is launched, with the configs that were allowed, by index.
    """
    allowed_by_kernel: dict[str, dict[int, str]] = {}

    def run(self: Any, usual_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, allowed = self.base_fn.__name__, self.configs
        if len(allowed) <= 1:
            return usual_run(self, *args, **kwargs)
        if self.early_config_prune:
            allowed = self.early_config_prune(list(allowed), dict(zip(self.arg_names, args)), **kwargs)
        indices = [position for position, config in enumerate(self.configs) if config in allowed]
        allowed_by_kernel.setdefault(name, {}).update({each: _config_text(self.configs[each]) for each in indices})
        configs = [self.configs[index]] if name == kernel and index in indices else self.configs
        with mock.patch.object(self, "configs", configs):
            return usual_run(self, *args, **kwargs)

    with contextlib.ExitStack() as patches:
        for each in autotuner_classes():
            patches.enter_context(mock.patch.object(each, "run", functools.partialmethod(run, each.run)))
        yield allowed_by_kernel


def is_passed_over_by_autotuning(error: Exception) -> bool:
    """Whether an autotuner would take this error of a config for a reason to use another."""
    return type(error).__name__ in ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


def _config_text(config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


@dataclass
class TritonBuild:
    """One compilation. A tile is counted in elements for each thread."""

    before_lowering: Callable[[int], None]  # gets the tile before the slow part, which a kernel in the cache skips
    tile: int = 0
    length: int = 0  # of the code


TritonWatcher = Callable[[str], contextlib.AbstractContextManager[TritonBuild]]
_triton_watchers: list[TritonWatcher] = []


@contextlib.contextmanager
def around_triton_compiles(watcher: TritonWatcher) -> Iterator[None]:
    """Run each compilation of a jitted kernel inside `watcher(key)`, and fill in what that yields."""
    module = sys.modules.get("triton.compiler")
    if module is not None and not hasattr(module.compile, "watched"):
        # A kernel keeps the function that it first finds here, so this one stays for good.
        module.compile = functools.partial(_compile_watched, module.compile)  # type: ignore[attr-defined]
        module.compile.watched = True
    _triton_watchers.append(watcher)
    try:
        yield
    finally:
        _triton_watchers.remove(watcher)


def _compile_watched(
    compile: Callable[..., Any], source: Any, target: Any = None, options: Any = None, **more: Any
) -> Any:
    if not _triton_watchers or not hasattr(source, "hash"):
        return compile(source, target, options, **more)
    warps, make_ir = (options or {}).get("num_warps") or 4, source.make_ir
    with _triton_watchers[-1](f"{source.hash()} {warps}") as build:

        def make_and_show(*args: Any) -> Any:
            module = make_ir(*args)
            build.before_lowering(_largest_tile(str(module)) // (32 * warps))
            return module

        with mock.patch.object(source, "make_ir", make_and_show):
            kernel = compile(source, target, options, **more)
        build.tile = _largest_tile(kernel.asm.get("ttir", "")) // (32 * warps)
        build.length = len(kernel.asm.get("ptx") or kernel.asm.get("amdgcn") or "")
    return kernel


def _largest_tile(code: str) -> int:
    shapes = set(re.findall(r"tensor<([\dx]+)x", code))
    return max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=0)
