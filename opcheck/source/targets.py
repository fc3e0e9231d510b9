"""Finding specs by what the user typed: a built-in name, FILE.py, FILE.py::NAME, or a module."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from opcheck.case.store import Address
from opcheck.errors import UsageError, unknown
from opcheck.model.spec import Spec

_ROOT = Path(__file__).parents[2]  # where `specs` and `impl` are installed


def built_in() -> dict[str, str]:
    """Each built-in spec's module. Read by path, since the user may have a `specs` of their own."""
    return runpy.run_path(str(_ROOT / "specs" / "__init__.py"))["BUILT_IN"]


def load(target: str) -> list[Spec]:
    source, _, name = target.partition("::")
    if not name and source in built_in():
        return [load_address(Address(source))]
    if source.endswith(".py") or "/" in source:
        path = Path(source).absolute()
        relative = path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else None
        address, module = Address("", file=str(path), project_file=relative), import_file(path)
    else:
        address, module = Address("", module=source), _import_module(source)
    found = _specs_in(module, address)
    if not found:
        raise UsageError(f"{source} defines no spec: it needs a top-level opcheck.Spec(...)")
    if name and name not in found:
        raise unknown(f"spec in {source}:", name, found)
    return [found[name]] if name else list(found.values())


def load_address(address: Address, near: Path | None = None) -> Spec:
    """The spec that a saved case names. Only a `Spec` is ever taken from a module, so a case cannot name other code."""
    if address.file:
        folders = [*(near.absolute().parents if near else ()), *([Path.cwd()] if near else ())]
        moved = [folder / address.project_file for folder in folders] if address.project_file else []
        path = next((path for path in moved if path.is_file()), Path(address.file))
        address, module = replace(address, file=str(path)), import_file(path)
    else:
        module = _import_module(address.module) if address.module else _import_built_in(address.name)
    found = _specs_in(module, address)
    if address.name not in found:
        raise unknown(f"spec in {address.file or module.__name__}:", address.name, found)
    return found[address.name]


def _specs_under(module: ModuleType, variable: str) -> dict[str, Spec]:
    """A global's spec, or those of its list or dict as `variable_0` and so on, unless they are globals themselves."""
    value = vars(module).get(variable)
    if issubclass(type(value), Spec):  # `isinstance` would wake lazy objects
        return {variable: value}  # type: ignore[dict-item]
    members = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()  # type: ignore[arg-type]
    specs = {f"{variable}_{key}": item for key, item in members if issubclass(type(item), Spec)}
    return {label: spec for label, spec in specs.items() if all(spec is not other for other in vars(module).values())}


def _specs_in(module: ModuleType, address: Address) -> dict[str, Spec]:
    """By `name`, or by variable where there is none or two specs share it."""
    specs = {label: spec for variable in [*vars(module)] for label, spec in _specs_under(module, variable).items()}
    found = {}
    for label, spec in specs.items():
        shared = any(spec.name in (other.name, key) for key, other in specs.items() if other is not spec)
        key = label if shared or address.name == label else spec.name or label
        found[key] = replace(spec, name=spec.name or label, address=replace(address, name=key))
    return found


def _import_built_in(name: str) -> ModuleType:
    if name not in built_in():
        raise unknown("spec", name, built_in())
    for package in ("specs", "impl"):
        loaded = getattr(sys.modules.get(package), "__file__", None)
        if loaded and not Path(loaded).is_relative_to(_ROOT / package):
            raise UsageError(f"the built-in spec {name!r} cannot run together with {loaded}; run it on its own")
    sys.path.insert(0, str(_ROOT))
    try:
        importlib.import_module("impl")
        return importlib.import_module(built_in()[name])
    finally:
        sys.path.remove(str(_ROOT))


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # as `python -m` has it
        sys.path.insert(0, str(Path.cwd()))
    with _explaining(name):
        try:
            found = all(map(str.isidentifier, name.split("."))) and importlib.util.find_spec(name)
        except ModuleNotFoundError:
            found = None
        if found and not name.endswith("__main__"):
            return importlib.import_module(name)
    raise unknown("spec", name, built_in())


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} is a folder, not a spec file" if path.is_dir() else f"there is no file {path}")
    path = path.resolve()
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path) and module.__name__ != "__main__":
            return module  # its custom ops cannot be defined twice
    package = [folder.name for folder in _packages(path)]
    root = path.parents[len(package)]
    sys.path[:0] = [folder for folder in {str(root): 0, str(path.parent): 0} if folder not in sys.path]
    name = ".".join([*reversed(package), path.stem])
    if name in sys.modules:
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    found = importlib.util.spec_from_file_location(name, path)
    if found is None:
        raise UsageError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    try:
        with _explaining(str(path)):
            # Compiled afresh: cached bytecode misses an edit of the same length within the same second.
            exec(compile(_migrated(path.read_bytes()), path, "exec", dont_inherit=True), vars(module))
    except UsageError:
        del sys.modules[name]
        raise
    return module


def _migrated(source: bytes) -> bytes:
    """The spec file of a case that version 0.1 saved names the suites where they then were."""
    return re.sub(rb"\bopcheck\.(audit|sweep|subclass)\b", rb"opcheck.suites.\1", source)


def _packages(path: Path) -> Iterator[Path]:
    for folder in path.parents:
        if not (folder / "__init__.py").is_file():
            return
        yield folder


@contextlib.contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        raise UsageError(f"{error.filename or source}, line {error.lineno}: SyntaxError: {error.msg}") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot load {source}{f', line {lines[-1]}' if lines else ''}: {cause}") from None
