"""What the caller has changed in the user's own modules since importing them: a setting, a weight, a patched function.

A clean process imports those modules afresh. It reports a fingerprint of each variable, and is sent those that differ.
"""

from __future__ import annotations

import argparse
import dataclasses
import dis
import enum
import hashlib
import io
import pathlib
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from opcheck.compat import CustomOpDef, python_kernel
from opcheck.compat.triton import is_triton_kernel
from opcheck.source import lookup
from opcheck.source.namespace import Unreachable
from opcheck.support.tensors import is_plain

Place = tuple[str, ...]  # a module and a global, and perhaps one of that global's attributes
Fingerprints = Mapping[Place, str]

_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, pathlib.PurePath, torch.dtype, torch.device)
_CONTAINERS = (list, tuple, set, frozenset, dict)
_OPAQUE = "opaque"  # begins the fingerprint of a value whose contents cannot be compared
_DEEPEST = 6  # settings do not nest further, and a container may hold itself


def is_users(module: Any) -> bool:
    if not issubclass(type(module), ModuleType) or lookup.is_installed(module) or not lookup.file_of(module):
        return False
    # These are not the user's even where they run from a checkout.
    return module.__name__.partition(".")[0] not in ("opcheck", "torch", "triton")


def fingerprints() -> dict[Place, str]:
    """In the clean process."""
    modules = {name: module for name, module in list(sys.modules.items()) if is_users(module)}
    return {place: _fingerprint(value) for name in modules for place, value in _variables(name, modules[name])}


def changes(theirs: Fingerprints, can_send: Callable[[Any], bool]) -> dict[Place, Any]:
    """In the caller: the values that the clean process must take over."""
    changed: dict[Place, Any] = {}
    for name in dict.fromkeys(place[0] for place in theirs):
        if name in sys.modules:
            changed |= _changes_in(name, theirs, can_send)
    return changed


def registering_modules(theirs: Fingerprints) -> list[ModuleType]:
    """In the caller: the user's modules whose code a table holds. One that was imported on first use has filled it."""
    tables = (vars(sys.modules[name]).get(key) for name, key, *rest in theirs if name in sys.modules and not rest)
    names = {name for table in tables if type(table) in _CONTAINERS for name in _homes_of_code_in(table)}
    missing = sorted(names - {place[0] for place in theirs})
    return [sys.modules[name] for name in missing if is_users(sys.modules.get(name))]


def _homes_of_code_in(value: Any, depth: int = 0) -> Iterator[str]:
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type):
        yield str(value.__module__)
    elif depth < _DEEPEST and (kind in _CONTAINERS or (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"))):
        items = value.values() if kind is dict else value if kind in _CONTAINERS else vars(value).values()
        yield from (name for item in items for name in _homes_of_code_in(item, depth + 1))


def apply(changed: Mapping[Place, Any]) -> None:
    """In the clean process. Values change in place where they can, since other objects may refer to them."""
    for (module, *path, name), new in changed.items():
        owner = vars(sys.modules[module])[path[0]] if path else sys.modules[module]
        old: Any = vars(owner).get(name)
        if old is new:
            continue
        if type(old) is type(new) and isinstance(old, dict | set):
            old.clear()
            old.update(new)
        elif type(old) is type(new) and isinstance(old, list):
            old[:] = new
        elif type(old) is type(new) and isinstance(old, torch.nn.Module):
            vars(old).update(vars(new))
        elif _same_sort_of_tensor(old, new):
            old.data = new.data
        elif isinstance(owner, type):
            setattr(owner, name, new)
        else:
            vars(owner)[name] = new


def _same_sort_of_tensor(old: Any, new: Any) -> bool:
    both_plain = all(isinstance(each, torch.Tensor) and is_plain(each) for each in (old, new))
    return both_plain and (old.dtype, old.device, old.requires_grad) == (new.dtype, new.device, new.requires_grad)


def _changes_in(name: str, theirs: Fingerprints, can_send: Callable[[Any], bool]) -> dict[Place, Any]:
    module = sys.modules[name]
    changed: dict[Place, Any] = {}
    left_out: set[Place] = set()
    for place, value in _variables(name, module):
        ours, fresh = _fingerprint(value), theirs.get(place, repr(None))
        if ours == fresh or place[:2] in changed or place[:2] in left_out or _differs_by_pytest(value):
            continue
        was_empty = fresh in map(_fingerprint, (None, [], {}, set()))
        # A cache of compiled kernels holds handles that mean nothing in another process, even if they can be pickled.
        is_cache = isinstance(value, _CONTAINERS) and ours.startswith(_OPAQUE)
        if was_empty and (is_cache or isinstance(value, ModuleType) or not can_send(value)):
            left_out.add(place)  # the module made it on first use, and will do so again
        elif is_triton_kernel(value) and value.fn.__module__ == name and value.fn.__name__ == place[-1]:
            raise Unreachable(f"{'.'.join(place)}, whose file was edited after it was imported")
        else:
            changed[place] = value
    # A flag such as `_loaded` must not be set without what it stands for.
    for names in _globals_set_together(module) if changed and left_out else ():
        if any((name, each) in left_out for each in names):
            changed = {place: value for place, value in changed.items() if place[1] not in names}
    return changed


def _variables(name: str, module: ModuleType) -> Iterator[tuple[Place, Any]]:
    for key, value in _attributes(module):
        yield (name, key), value
        if _has_own_attributes(value, module):
            yield from (((name, key, attribute), item) for attribute, item in _attributes(value))


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in vars(owner).items() if key.isidentifier() and not key.startswith("__")]


def _has_own_attributes(value: Any, module: ModuleType) -> bool:
    """Whether it is a class of this module's, or an object that holds settings."""
    kind = type(value)  # `isinstance` would wake lazy objects
    if issubclass(kind, enum.Enum | enum.EnumType | torch.Tensor | torch.nn.Module | ModuleType):
        return False
    if issubclass(kind, type):
        return value.__module__ == module.__name__
    is_of_users_class = is_users(sys.modules.get(kind.__module__)) and hasattr(value, "__dict__")
    return is_of_users_class or kind in (SimpleNamespace, argparse.Namespace)


def _fingerprint(value: Any, depth: int = 0) -> str:
    """Equal in two processes if, as far as can be told, the values are."""
    kind = type(value)
    opaque = f"{_OPAQUE} {kind.__name__}"
    if issubclass(kind, _SCALARS):
        return repr(value)
    if issubclass(kind, torch.Tensor | torch.nn.Module):
        return uuid.uuid4().hex  # most are drawn at random on import, so they are always sent
    if issubclass(kind, type | ModuleType):
        return value.__name__
    if issubclass(kind, io.TextIOBase):  # each process has its own, and pytest puts others in their place
        return "a stream"
    if depth > _DEEPEST:
        return opaque
    if issubclass(kind, _CONTAINERS):
        items = [_fingerprint(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
        if any(item.startswith(_OPAQUE) for item in items):
            return opaque
        return _hashed(kind.__name__, *(sorted(items) if isinstance(value, set | frozenset) else items))
    if kind is FunctionType:
        captured = [_cell_fingerprint(cell, depth + 1) for cell in value.__closure__ or ()]
        return _hashed(value.__qualname__, _code_fingerprint(value.__code__), *captured)
    if kind in (staticmethod, classmethod):
        return _fingerprint(value.__func__, depth + 1)
    if issubclass(kind, CustomOpDef):
        return _fingerprint(python_kernel(value), depth + 1)
    if is_triton_kernel(value):
        return _code_fingerprint(value.fn.__code__)
    return opaque


def _cell_fingerprint(cell: Any, depth: int) -> str:
    try:
        return _fingerprint(cell.cell_contents, depth)
    except ValueError:  # it has no value yet
        return ""


def _code_fingerprint(code: CodeType) -> str:
    constants = (
        _code_fingerprint(each) if isinstance(each, CodeType) else _fingerprint(each) for each in code.co_consts
    )
    return _hashed(code.co_code.hex(), *code.co_names, *constants)


def _hashed(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _differs_by_pytest(value: Any) -> bool:
    """Pytest rewrites the asserts of a test module. The clean process has the same function without that."""
    if type(value) is not FunctionType or "@pytest_ar" not in lookup.names_in(value.__code__):
        return False
    return "<" not in value.__qualname__ and value.__globals__.get(value.__name__) is value


def _globals_set_together(module: ModuleType) -> Iterator[set[str]]:
    for _, value in _attributes(module):
        if type(value) is FunctionType and value.__globals__ is vars(module):
            yield {step.argval for step in dis.get_instructions(value) if step.opname == "STORE_GLOBAL"}
