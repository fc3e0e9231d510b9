"""Choosing the config of an autotuned kernel in place of its autotuner."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from opcheck.compat.triton import is_a_static_assert
from opcheck.compat.triton.compiles import Compilation, postponing_compilations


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
    try:
        if compiled := _build(kernel, config, given):  # the interpreter gives none
            compiled._init_handles()
    except Exception as error:
        if is_passed_over_by_autotuning(error):
            return False
        raise
    return True


def _build(kernel: Any, config: Any, given: dict[str, Any]) -> Any:
    arguments = given | config.all_kwargs()
    if config.pre_hook:
        config.pre_hook(arguments)
    return kernel.run(**arguments | {"warmup": True})


def first_triton_configs() -> contextlib.AbstractContextManager[None]:
    """Each autotuned kernel takes its first config, with no build to see whether that fits the GPU."""

    def run(self: Any, usual_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.nargs = dict(zip(self.arg_names, args))
        with mock.patch.object(self, "configs", self.prune_configs(kwargs)[:1] if self.configs[1:] else self.configs):
            return usual_run(self, *args, **kwargs)

    return _autotuners_running(run) if "triton.runtime.autotuner" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def triton_config_forced(kernel: str = "", index: int = 0) -> Iterator[dict[str, dict[int, str]]]:
    """Make the autotuned kernel of this name run one config, in each launch for which its author allows that.

    The dict gets the name of each autotuned kernel that is launched, with the configs that were allowed, by index.
    """
    allowed_by_kernel: dict[str, dict[int, str]] = {}

    def run(self: Any, usual_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) <= 1:
            return usual_run(self, *args, **kwargs)
        name, allowed = self.base_fn.__name__, _allowed_configs(self, args, kwargs)
        allowed_by_kernel.setdefault(name, {}).update({at: _config_text(each) for at, each in allowed.items()})
        configs = [allowed[index]] if name == kernel and index in allowed else self.configs
        with mock.patch.object(self, "configs", configs):
            return usual_run(self, *args, **kwargs)

    with _autotuners_running(run):
        yield allowed_by_kernel


@contextlib.contextmanager
def compilations_of_configs() -> Iterator[dict[tuple[str, int], list[Compilation]]]:
    """The dict gets what each config would compile in its kernel's first launch, by the kernel's name and its index."""
    by_config: dict[tuple[str, int], list[Compilation]] = {}

    def run(self: Any, usual_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.arg_names, args)) | kwargs
        for index, config in _allowed_configs(self, args, kwargs).items() if len(self.configs) > 1 else ():
            if (key := (self.base_fn.__name__, index)) not in by_config:
                # A config that raises does so again when it is forced.
                with contextlib.suppress(Exception), postponing_compilations(by_config.setdefault(key, [])):
                    _build(self.fn, config, given)
        return usual_run(self, *args, **kwargs)

    with _autotuners_running(run):
        yield by_config


@contextlib.contextmanager
def _autotuners_running(run: Callable[..., Any]) -> Iterator[None]:
    """`run` is given the autotuner, its usual method, and the arguments of the launch."""
    with contextlib.ExitStack() as patches:
        for each in autotuner_classes():
            patches.enter_context(mock.patch.object(each, "run", functools.partialmethod(run, each.run)))
        yield


def _allowed_configs(tuner: Any, args: Any, kwargs: dict[str, Any]) -> dict[int, Any]:
    """By index. A pruner may return altered copies, which are numbered after the kernel's own configs."""
    configs = allowed = tuner.configs
    if tuner.early_config_prune:
        allowed = tuner.early_config_prune(list(allowed), dict(zip(tuner.arg_names, args)), **kwargs)
    return {configs.index(each) if each in configs else len(configs) + at: each for at, each in enumerate(allowed)}


def is_passed_over_by_autotuning(error: Exception) -> bool:
    """Whether an autotuner would take this error of a config for a reason to use another."""
    return type(error).__name__ in ("OutOfResources", "PTXASError") or is_a_static_assert(error)


def _config_text(config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())
