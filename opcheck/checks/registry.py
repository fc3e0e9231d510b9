"""Every check by name: the built-in ones in the order in which they run, then those that users define."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from opcheck.checks.base import Check
from opcheck.checks.compile import CompileCheck
from opcheck.checks.config import ConfigCheck
from opcheck.checks.defined import DefinedCheck
from opcheck.checks.dense import DenseCheck
from opcheck.checks.determinism import DeterminismCheck
from opcheck.checks.distribution import DistributionCheck
from opcheck.checks.fake import FakeCheck
from opcheck.checks.grad import GradCheck
from opcheck.checks.graph import GraphCheck
from opcheck.checks.in_place import InPlaceCheck
from opcheck.checks.invariance import InvarianceCheck
from opcheck.checks.layout import LayoutCheck
from opcheck.checks.leak import LeakCheck
from opcheck.checks.lists import ListsCheck
from opcheck.checks.memory import MemoryCheck
from opcheck.checks.modes import ModesCheck
from opcheck.checks.module import ModuleCheck
from opcheck.checks.race import RaceCheck
from opcheck.checks.scale import ScaleCheck
from opcheck.checks.schema import SchemaCheck
from opcheck.checks.seed import SeedCheck
from opcheck.checks.sparse import SparseCheck
from opcheck.checks.state import StateCheck
from opcheck.checks.stream import StreamCheck
from opcheck.checks.transforms import TransformsCheck
from opcheck.checks.underflow import UnderflowCheck
from opcheck.errors import UsageError, unknown

ENTRY_POINT_GROUP = "opcheck.checks"
Function = TypeVar("Function", bound=Callable[[Any], None])

BUILT_IN: dict[str, Check] = {
    check.name: check
    for check in (
        DenseCheck(),
        LayoutCheck(),
        SparseCheck(),
        MemoryCheck(),
        SchemaCheck(),
        ModesCheck(),
        FakeCheck(),
        GradCheck(),
        DistributionCheck(),
        SeedCheck(),
        ModuleCheck(),
        ListsCheck(),
        InPlaceCheck(),
        UnderflowCheck(),
        StateCheck(),
        LeakCheck(),
        RaceCheck(),
        DeterminismCheck(),
        InvarianceCheck(),
        StreamCheck(),
        GraphCheck(),
        TransformsCheck(),
        ConfigCheck(),
        ScaleCheck(),
        CompileCheck(),
    )
}
DENSE = BUILT_IN["dense"]  # it runs even where it is not selected, to keep faulty calls from the later cases
COMPILE = BUILT_IN["compile"]  # it runs only when asked for
DISTRIBUTION = BUILT_IN["distribution"]  # it takes the place of `dense` for the values of a random op
MAY_COMPILE = ("grad", "transforms", "compile")
# Whoever asks for the values or the gradients to be compared wants that for any sort of op.
_PARTS = {"dense": ("distribution", "seed", "module", "lists"), "grad": ("in_place", "underflow")}

_defined: dict[str, Check] = {}
_special: dict[str, Check] = {}  # for one kind of spec, and so run only by the way in that makes such specs


def define_check(function: Function) -> Function:
    """Add a check, named after the function, to every later run. It is returned as it is.

    The function takes a trial, with `op`, `reference`, `device` and `arguments()`. An `AssertionError` is a finding,
    and `opcheck.Skip("why")` leaves a call out. Defining a name again replaces the earlier check.

    Examples:
        >>> @opcheck.define_check
        ... def returns_a_tensor(trial):
        ...     args, kwargs = trial.arguments()
        ...     assert torch.is_tensor(trial.op(*args, **kwargs))
    """
    check = check_from(function)
    _defined[check.name] = check
    return function


def check_from(function: Any) -> Check:
    if not isinstance(function, FunctionType) or not function.__name__.isidentifier():
        raise UsageError(f"a check is a function that has a name, not {function!r}")
    name = function.__name__
    if name in BUILT_IN:
        raise UsageError(f"{name!r} is a built-in check; give the function another name")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"the check {name} is a generator or a coroutine, so calling it would check nothing")
    try:
        inspect.signature(function).bind("trial")
    except TypeError:
        raise UsageError(f"the check {name} must take one argument, as in def {name}(trial)") from None
    return DefinedCheck(function)


def all_checks() -> dict[str, Check]:
    _load_entry_points()
    return BUILT_IN | _defined


def is_asked_for(check: Check) -> bool:
    """Whether the user has asked for it in particular, so that a run in which it never ran is no pass."""
    return check is COMPILE or isinstance(check, DefinedCheck | DeterminismCheck | InvarianceCheck)


def with_their_parts(names: Sequence[str]) -> list[str]:
    return [each for name in names for each in (name, *_PARTS.get(name, ()))]


def add_special_checks(*checks: Check) -> None:
    _special.update({check.name: check for check in checks})


def check_names() -> list[str]:
    return [*all_checks(), *_special]


def check_named(name: str) -> Check:
    check = BUILT_IN.get(name) or all_checks().get(name) or _special.get(name)
    if check is None:
        raise unknown("check", name, all_checks())
    return check


@functools.cache
def _load_entry_points() -> None:
    """An entry point names a function, or a module that defines checks as it is imported."""
    for entry_point in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            loaded = entry_point.load()
            if not isinstance(loaded, ModuleType):
                define_check(loaded)
        except Exception as error:
            place = f"{entry_point.name} = {entry_point.value} in {ENTRY_POINT_GROUP}"
            raise UsageError(f"cannot load the entry point {place}: {type(error).__name__}: {error}") from None
