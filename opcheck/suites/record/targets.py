"""What is recorded, and which op a running Python function stands for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from opcheck.compat import op_name, overloads, registered_ops
from opcheck.errors import UsageError
from opcheck.support.functions import class_of_apply, takes_a_context

WHY_NOT_ATEN = (
    "aten cannot be recorded: torch.add and its like go straight to C++, past the torch.ops objects at which calls"
    " are noted. Use `opcheck sweep aten`, with --setup for a back end"
)


@dataclass(frozen=True)
class Entry:
    """A call that has just begun."""

    target: Any  # the function or the class
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def name_of(target: Any) -> str:
    return f"{target.__module__}.{target.__qualname__.rpartition('<locals>.')[2]}"


class Targets:
    def __init__(self, given: Sequence[Any]) -> None:
        self.names: list[str] = []  # of packages, modules and namespaces
        self.ops: set[str] = set()  # of the dispatcher
        self.objects: dict[CodeType, Any] = {}  # functions, classes and modules, by the code that a call runs
        for each in given:
            self._add(each)
        if not given:
            raise UsageError("say what to record: a package, a module, a callable or a namespace of torch.ops")
        if "aten" in self.names:
            raise UsageError(WHY_NOT_ATEN)

    def _add(self, target: Any) -> None:
        if isinstance(target, str | ModuleType):
            self.names.append(target if isinstance(target, str) else target.__name__.removeprefix("torch.ops."))
        elif found := overloads(target):
            self.ops |= {op_name(each) for each in found}
        elif function := _function_of(target := class_of_apply(target) or target):
            self.objects[function.__code__] = target
        else:
            raise UsageError(f"{target!r} cannot be recorded: it is no package, Python function, module or custom op")

    def holds_op(self, name: str) -> bool:
        return name in self.ops or name.partition("::")[0] in self.names

    @functools.cache  # noqa: B019  (it is asked for every call of a program)
    def holds_module(self, name: str) -> bool:
        """A package's own tests are outside it."""
        is_inside = any(name == each or name.startswith(f"{each}.") for each in self.names)
        return is_inside and not any(part.startswith(("test", "conftest")) for part in name.split(".")[1:])

    def entry(self, frame: FrameType) -> Entry | None:
        """None for a function that is no op, such as a constructor or a backward."""
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        target = self.objects.get(code) or _named(frame.f_globals, code.co_qualname.removesuffix(".forward"))
        is_a_method = code.co_name == "forward" and isinstance(first, torch.nn.Module)
        if not (function := _function_of(type(first) if is_a_method else target)) or function.__code__ is not code:
            return None
        args, kwargs = _arguments(function, frame)
        if is_a_method:
            is_another = isinstance(target, torch.nn.Module) and target is not first
            return None if is_another else Entry(type(first), first, args[1:], kwargs)
        if isinstance(target, type) and issubclass(target, torch.autograd.Function):
            given = _arguments(function, frame, by_position=True)[0]
            return Entry(target, target.apply, given[takes_a_context(target) :], {})
        is_global = code in self.objects or "." not in code.co_qualname
        return Entry(target, target, args, kwargs) if is_global else None

    def public_ops(self) -> dict[str, CodeType | None]:
        """By name, each with the code that a call of it runs. This imports the rest of each package."""
        found: dict[str, CodeType | None] = dict.fromkeys(filter(self.holds_op, registered_ops()))
        found |= {name_of(type(t) if isinstance(t, torch.nn.Module) else t): code for code, t in self.objects.items()}
        for module in (module for name in self.packages for module in self._modules_of(name)):
            for name, value in list(vars(module).items()):
                is_own = isinstance(value, type | FunctionType) and value.__module__ == module.__name__
                if is_own and not name.startswith("_") and (function := _function_of(value)):
                    if isinstance(value, type) or _may_take_tensors(function):
                        found[name_of(value)] = function.__code__
        return found

    @property
    def packages(self) -> list[str]:
        """A name that torch.ops has stands for that namespace."""
        namespaces = {name.partition("::")[0] for name in registered_ops()}
        return [name for name in self.names if name not in namespaces]

    def _modules_of(self, name: str) -> Iterator[ModuleType]:
        with contextlib.suppress(Exception):  # a module may need what this machine lacks
            module = sys.modules.get(name) or importlib.import_module(name)
            yield module
            for each in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
                if self.holds_module(each.name) and (each.name in sys.modules or "._" not in each.name):
                    yield from self._modules_of(each.name)


def is_transparent(code: CodeType) -> bool:
    """A decorator's wrapper, or a module's `__call__`, only leads to the op."""
    return "<locals>" in code.co_qualname or code.co_name in ("__call__", "<lambda>")


def _function_of(target: Any) -> FunctionType | None:
    """The Python function that a call of it runs, inside any decorators."""
    kind = target if isinstance(target, type) else type(target)
    if issubclass(kind, torch.nn.Module | torch.autograd.Function):
        target = kind.forward
    elif isinstance(target, type) or not callable(target):
        return None
    function = inspect.unwrap(target)
    return (
        function
        if isinstance(function, FunctionType) and not function.__module__.startswith("torch.autograd")
        else None
    )


def _named(scope: dict[str, Any], qualified: str) -> Any:
    first, *rest = qualified.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, scope.get(first))


def _arguments(
    function: FunctionType, frame: FrameType, by_position: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Without those that are at their defaults. After the first of these, the rest go by keyword."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    skipped: list[Any] = []
    for name, each in inspect.signature(function).parameters.items():
        value = frame.f_locals[name]
        if each.kind is each.VAR_KEYWORD:
            kwargs |= value
        elif each.kind is each.VAR_POSITIONAL:
            args += [*skipped, *value] if value else []
        elif value is each.default:
            skipped.append(value)
        elif each.kind is each.KEYWORD_ONLY or (skipped and not by_position and each.kind is not each.POSITIONAL_ONLY):
            kwargs[name] = value
        else:
            args, skipped = [*args, *skipped, value], []
    return tuple(args), kwargs


def _may_take_tensors(function: FunctionType) -> bool:
    annotations = [each.annotation for each in inspect.signature(function).parameters.values()]
    return any(each is inspect.Parameter.empty or "Tensor" in str(each) for each in annotations)
