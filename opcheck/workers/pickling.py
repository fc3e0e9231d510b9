"""Sending the caller's op to a clean process. What that process can import goes by name, and the rest by value."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import operator
import pickle
import sys
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

from opcheck import compat
from opcheck.compat import CustomOpDef, OpOverload, OpOverloadPacket, op_name
from opcheck.compat.triton import is_triton_kernel, triton_kernel_recipe
from opcheck.source import lookup
from opcheck.source.namespace import Unreachable
from opcheck.support.tensors import is_plain
from opcheck.workers.module_state import is_users

# What a worker imports a script as, so that the part under its main guard does not run.
SCRIPT_NAME = "__opcheck_main__"
importing = False  # a module that runs opcheck as it is imported must not start workers of its own

_CACHED_FUNCTION = type(functools.cache(print))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


@dataclass(frozen=True)
class Import:
    name: str
    file: str | None = None  # of a module that its name may not find, such as one of pytest's

    def load(self) -> ModuleType:
        global importing
        if self.name in sys.modules and self.file in (None, lookup.file_of(sys.modules[self.name])):
            return sys.modules[self.name]
        importing = True
        try:
            if self.file is None or self._name_finds_file():
                return importlib.import_module(self.name)
            return self._load_file()
        finally:
            importing = False

    def _name_finds_file(self) -> bool:
        try:
            found = importlib.util.find_spec(self.name)
        except (ImportError, ValueError):
            return False
        return found is not None and found.origin == self.file

    def _load_file(self) -> ModuleType:
        found = importlib.util.spec_from_file_location(self.name, self.file)
        assert found is not None and found.loader is not None
        sys.modules[self.name] = module = importlib.util.module_from_spec(found)
        if self.name == SCRIPT_NAME:
            sys.modules["__main__"] = module
        found.loader.exec_module(module)
        return module


@dataclass(frozen=True)
class Pickled:
    pickles: bytes  # the value, and then what it relies on without referring to it
    imports: tuple[Import, ...]
    sources: dict[str, list[str]]  # the lines of notebook cells, which Triton and tracebacks read
    kernels: dict[str, set[str]]  # the dispatch keys of each custom op

    def open(self) -> Any:
        for filename, lines in self.sources.items():
            linecache.cache[filename] = 0, None, lines, filename
        for each in self.imports:
            each.load()
        stream = io.BytesIO(self.pickles)
        unpickler = pickle.Unpickler(stream)
        value = unpickler.load()
        while stream.tell() < len(self.pickles):
            unpickler.load()
        for name, keys in self.kernels.items():
            if missing := keys - compat.dispatch_keys(name):
                raise Unreachable(f"what registers {name} for {', '.join(sorted(missing))}")
        return value


def pack(value: Any, import_script: bool = False, changed: Collection[Any] = ()) -> Pickled:
    """`changed` are objects that importing their module would not give, although it holds them now."""
    stream = io.BytesIO()
    with contextlib.ExitStack() as cleanup:
        packer = _Packer(stream, import_script, changed, cleanup)
        try:
            packer.dump(value)
            while ops := packer.ops_named_in_code():
                packer.dump(ops)
            packer.dump(_Call(_publish, *packer.classes_to_publish()))
        except Unreachable:
            raise
        except Exception as error:
            raise Unreachable(f"an object that the op uses ({error})") from None
    return Pickled(stream.getvalue(), tuple(packer.imports), packer.sources, packer.kernels)


def can_pack(value: Any) -> bool:
    try:
        pack(value, changed=[value])
    except Unreachable:
        return False
    return True


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class _Packer(cloudpickle.Pickler):
    def __init__(
        self, stream: io.BytesIO, import_script: bool, changed: Collection[Any], cleanup: contextlib.ExitStack
    ) -> None:
        super().__init__(stream)
        self.import_script, self.cleanup = import_script, cleanup
        self.changed = {id(each) for each in changed}
        self.imports: dict[Import, None] = {}
        self.sources: dict[str, list[str]] = {}
        self.kernels: dict[str, set[str]] = {}
        self.names: set[str] = set()  # that the code mentions
        self.classes: list[type] = []  # that go by value

    def reducer_override(self, value: Any) -> Any:
        """How to rebuild an object, for all but numbers, strings and the built-in containers."""
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType | type):
            return self._code(value)
        if isinstance(value, CodeType):  # cloudpickle may drop the file's name, which Triton and tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _find_op, (str(value), self._what_registers(value), sorted(torch.ops.loaded_libraries))
        if isinstance(value, CustomOpDef):
            return self._custom_op(value)
        if place := self._importable_place(value):
            return _attribute, place
        if is_triton_kernel(value):
            return triton_kernel_recipe(value)
        if isinstance(value, torch.Tensor) and is_plain(value) and value.is_pinned():
            rebuild, parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return _pinned, (_Call(rebuild, *parts),)
        if type(value) is _CACHED_FUNCTION:
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        if type(value) is ThreadPoolExecutor:
            return ThreadPoolExecutor, (value._max_workers,)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, ctypes.CDLL):
            raise Unreachable(f"{value!r}, a library that the caller has loaded")
        return NotImplemented

    def _can_import(self, module: ModuleType) -> bool:
        return self.import_script if module.__name__ == "__main__" else lookup.is_importable(module)

    def _module(self, module: ModuleType) -> Any:
        name = module.__name__
        if name == "torch.ops" or name.startswith("torch.ops."):
            self.names.add(name.rpartition(".")[2])
            return _attribute, (torch, name.removeprefix("torch."))
        if not self._can_import(module):
            raise Unreachable(f"the module {name}")
        if name not in sys.modules and "." in name:  # a compiled extension's submodule is only an attribute
            parent, _, attribute = name.rpartition(".")
            return _attribute, (sys.modules[parent], attribute)
        if name == "__main__":
            found = Import(SCRIPT_NAME, lookup.file_of(module))
        else:
            found = Import(name, None if lookup.is_installed(module) else lookup.file_of(module))
        self.imports[found] = None
        return Import.load, (found,)

    def _code(self, value: FunctionType | type) -> Any:
        module = sys.modules.get(value.__module__)
        if module and self._can_import(module) and id(value) not in self.changed and _is_at_its_name(value, module):
            if not is_users(module):
                self._module(module)  # so that the import is done ahead
                return NotImplemented
            if isinstance(value, FunctionType):
                self.names |= lookup.names_in(value.__code__)
            return _attribute, (module, value.__qualname__)
        if module and _is_at_its_name(value, module):
            self._send_by_value(module)
        if isinstance(value, type):
            self.classes.append(value)
        else:
            self._note_function(value)
        return super().reducer_override(value)

    def _send_by_value(self, module: ModuleType) -> None:
        """Cloudpickle would take any module in `sys.modules` for importable."""
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    def _note_function(self, function: FunctionType) -> None:
        self.names |= lookup.names_in(function.__code__)
        filename = function.__code__.co_filename
        if filename not in self.sources and (source := lookup.source_of(filename)):
            self.sources[filename] = source.splitlines(keepends=True)
        # Dynamo looks a function's globals up in their module, so they cannot be the bare dict that cloudpickle makes.
        scope = function.__globals__
        name = scope.get("__name__", "unnamed")
        if name not in sys.modules or self._can_import(sys.modules[name]):
            name = f"copy_of_{name.replace('.', '_')}_{id(scope)}"
        about = {key: scope[key] for key in ("__file__", "__package__") if key in scope}
        self.globals_ref.setdefault(id(scope), _Call(_module_scope, name, about))

    def _importable_place(self, value: Any) -> tuple[ModuleType, str] | None:
        """The module and name of a global that is not plain data, such as an autotuned kernel or a thread pool."""
        is_data = isinstance(value, torch.Tensor | torch.nn.Module | functools.partial | MethodType)
        if is_data or id(value) in self.changed or type(value).__module__.startswith("opcheck."):
            return None
        place = self._users_globals.get(id(value))
        if place is None and callable(value):
            place = lookup.global_name(value)
        return place if place and self._can_import(place[0]) else None

    @functools.cached_property
    def _users_globals(self) -> dict[int, tuple[ModuleType, str]]:
        """By id. `sys.modules` lists a module after those that it imports, so the first to hold a value made it."""
        places: dict[int, tuple[ModuleType, str]] = {}
        for module in list(sys.modules.values()):
            if is_users(module) and self._can_import(module):
                for name, value in vars(module).items():
                    if type(value).__module__ != "torch":  # a dtype or a device is anyone's
                        places.setdefault(id(value), (module, name))
        return places

    def _custom_op(self, op: CustomOpDef) -> Any:
        registrations = compat.registrations(op)
        if place := self._importable_place(op):
            # Another module, or the script, may have added a fake or a backward since.
            home = getattr(compat.python_kernel(op), "__module__", None)
            added = {key: each for key, each in registrations.items() if getattr(each, "__module__", home) != home}
            return _attribute, place, added, None, None, compat.register_again
        return *compat.custom_op_recipe(op), registrations, None, None, compat.register_again

    def _what_registers(self, op: OpOverload | OpOverloadPacket) -> list[Any]:
        """The objects whose unpickling defines a dispatcher op. `Pickled.open` checks that they were enough."""
        found: list[Any] = []
        for overload in filter(compat.is_custom, compat.overloads(op)):
            self.kernels[op_name(overload)] = compat.dispatch_keys(op_name(overload))
            if definition := compat.custom_op_definition(overload):
                found.append(definition)
                continue
            modules = lookup.registering_module(overload), compat.module_of_fake(overload)
            found += [module for module in modules if module and self._can_import(module)]
        return found

    def ops_named_in_code(self) -> list[OpOverload]:
        """Code that says `torch.ops.lib.op` holds no reference to that op, but it needs it."""
        ops = []
        for name in sorted(compat.registered_ops() - self.kernels.keys()) if self.names else ():
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if {namespace, packet} <= self.names and namespace not in compat.TORCH_NAMESPACES:
                ops.append(_attribute(torch.ops, f"{namespace}.{packet}.{overload or 'default'}"))
        return ops

    def classes_to_publish(self) -> tuple[list[type], list[type]]:
        """Those that `torch.save` must find by name, and those of them that `torch.load` has been told to trust."""
        named = [each for each in self.classes if _is_at_its_name(each, sys.modules.get(each.__module__))]
        trusted = torch.serialization.get_safe_globals()
        return named, [each for each in named if each in trusted]


def _is_at_its_name(value: Any, module: ModuleType | None) -> bool:
    try:
        return _attribute(module, value.__qualname__) is value
    except AttributeError:
        return False


# The functions below run as a parcel is opened.


def _attribute(owner: Any, dotted_name: str) -> Any:
    return operator.attrgetter(dotted_name)(owner)


def _with_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A pickle leaves it in ordinary memory, where a kernel that is given its address would fault."""
    storage = tensor.untyped_storage().pin_memory()
    tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor


def _module_scope(name: str, about: dict[str, Any]) -> dict[str, Any]:
    scope = vars(sys.modules.setdefault(name, ModuleType(name)))
    scope.update(about)
    return scope


def _find_op(name: str, _registered_by: list[Any], libraries: list[str]) -> Any:
    try:
        return _attribute(torch.ops, name)
    except AttributeError:
        for path in libraries:
            torch.ops.load_library(path)
        return _attribute(torch.ops, name)


def _publish(classes: list[type], trusted: list[Any]) -> None:
    for each in classes:
        _module_scope(each.__module__, {}).setdefault(each.__qualname__, each)
    torch.serialization.add_safe_globals(trusted)
