"""Functions that generated files embed, to reach objects that a plain import cannot."""

from __future__ import annotations

import ast
import base64
import io
import pathlib
import pickle
import re
import resource
import sys
import types
from typing import Any


def definitions(filename: str, name: str, source: str | None = None, given: dict[str, Any] | None = None) -> Any:
    """The global `name` of a script, running only its imports, its op registrations and what `name` is made of.

    `given` are the globals that running it again would not give back.
    """
    tree = ast.parse(pathlib.Path(filename).read_bytes() if source is None else source, filename)
    module = sys.modules.setdefault(f"script_{abs(hash(filename))}", types.ModuleType(f"script_{abs(hash(filename))}"))
    scope = vars(module)
    scope.update(given or {}, __file__=filename)
    done = scope.setdefault("__done__", set())
    kept, _, _ = statements_for(tree, name, {*(given or ())})
    fresh = [node for index, node in enumerate(tree.body) if node in kept and index not in done]
    done.update(tree.body.index(node) for node in fresh)
    exec(compile(ast.Module(fresh, []), filename, "exec", dont_inherit=True), scope)
    return scope[name] if name else None


def statements_for(tree: ast.Module, name: str, given: set[str]) -> tuple[list[ast.stmt], set[str], set[str]]:
    """Those that `name` needs, the names that they use, and the names that only one run of the script has.

    The last come from the command line, or from a statement that runs opcheck, as a loop's variable does.
    """

    def names(node: ast.AST, context: type) -> set[str]:
        return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}

    # A statement that calls one of these functions sets the globals that the function does.
    setters = {
        node.name: {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
    }

    def binds(node: ast.stmt) -> set[str]:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            return {node.name}
        called = [setters.get(name, set()) for name in names(node, ast.Load)]
        inner = {n.name for n in ast.walk(node) if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
        inner |= {(n.asname or n.name).partition(".")[0] for n in ast.walk(node) if isinstance(n, ast.alias)}
        filled = [names(target, ast.Load) for target in getattr(node, "targets", ())]
        changes = r"(\w+)\S*\.(append|extend|add|insert|setdefault|eval|to|cuda|half|load_state_dict|\w+_)\("
        if isinstance(node, ast.Expr) and (method := re.match(changes, ast.unparse(node))):
            inner.add(method[1])
        return names(node, ast.Store).union(inner, *filled, *called)

    def sets_up(node: ast.stmt) -> bool:
        header = node.decorator_list if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else [node]
        signs = r"^import |^from |library\.|register_\w+|\.define\(|\.impl\(|custom_op|load_library|sys\.path"
        signs += r"|add_safe_globals|\.update\(|implements|manual_seed"
        # A decorator may enter its function in a table, as a subclass's handlers do.
        decorated = isinstance(node, ast.FunctionDef) and any("pytest" not in ast.unparse(part) for part in header)
        return decorated or any(re.search(signs, ast.unparse(part)) for part in header)

    def is_guard(node: ast.stmt) -> bool:
        return isinstance(node, ast.If) and "__name__" in names(node.test, ast.Load)

    tree.body = [inner for node in tree.body for inner in (node.body if is_guard(node) else [node])]  # type: ignore[attr-defined]
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    tester = {"opcheck"}.union(*(binds(node) for node in imports if ast.unparse(node).split()[1].startswith("opcheck")))
    for node in imports:  # `import torch, opcheck` keeps its first half
        if isinstance(node, ast.Import):
            tester |= {alias.asname for alias in node.names if alias.asname and alias.name.startswith("opcheck")}
            node.names = [alias for alias in node.names if not alias.name.startswith("opcheck")] or node.names
    steps = [
        node for node in tree.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom))
    ]
    unusable = [node for node in tree.body if tester & (names(node, ast.Load) | binds(node))]
    unusable += [node for node in steps if re.search(r"\bargv\b|\.parse_\w*args\(", ast.unparse(node))]
    passing: set[str] = set()
    for step in steps:
        if step in unusable or names(step, ast.Load) & passing:
            passing |= binds(step)
    unusable += [node for node in steps if names(node, ast.Store) & given]
    usable = [node for node in tree.body if node not in unusable]
    needed, kept = {name}, [node for node in usable if sets_up(node)]
    while True:
        needed = needed.union(*(names(node, ast.Load) for node in kept))
        if not (more := [node for node in usable if node not in kept and binds(node) & needed]):
            break
        kept += more
    return kept, needed, passing


def in_project(path: str, witness: str, original_root: str) -> str:
    """A path in the project that this file is in now, which may be another clone than the one it was written in."""
    roots = [*pathlib.Path(__file__).resolve().parents, pathlib.Path.cwd()]
    return str(next((root for root in roots if (root / witness).is_file()), pathlib.Path(original_root)) / path)


def unpickled(data: str, references: list[Any]) -> Any:
    """An object that has no source, such as a module with its weights. `references` are the code that it uses."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return references[index]

    return Unpickler(io.BytesIO(base64.b64decode(data))).load()


def limit_memory(more_bytes: int) -> None:
    """Make allocations fail once this process has grown by so much."""
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[5])  # the field for data
    limit = pages * resource.getpagesize() + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def missing(what: str) -> Any:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        raise SystemExit(f"This file cannot import {what}. Put it in place of missing(...), or define it in a module.")

    return stand_in
