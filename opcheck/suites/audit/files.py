"""Executing the files of a problem and of its solution. Repro scripts embed this."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opcheck.model.endings import Fault
from opcheck.model.kinds import SolutionFault
from opcheck.suites.audit.without_gpu import as_if_on_a_gpu


class Pair(NamedTuple):
    solution: str
    problem: str
    copies_parameters: bool = False  # the solution is given the problem's, since it makes others from the same seed


@functools.cache
def problem_module(pair: Pair) -> types.ModuleType:
    module = executed(pair.problem, inherits=None)
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not hasattr(module, name):
            raise AttributeError(f"{Path(pair.problem).name} defines no {name}")
    return module


def solution_module(pair: Pair) -> types.ModuleType:
    # KernelBench runs a solution in its problem's namespace, so it may use the names that are there.
    module = executed(pair.solution, inherits=None if pair.solution == pair.problem else pair.problem)
    if not hasattr(module, "ModelNew"):
        raise AttributeError(f"{Path(pair.solution).name} defines no ModelNew")
    return module


def executed(file: str, inherits: str | None) -> types.ModuleType:
    if isinstance(outcome := executed_once(file, inherits), BaseException):
        raise outcome
    return outcome


@functools.cache
def executed_once(file: str, inherits: str | None) -> types.ModuleType | BaseException:
    """A failure is kept too, since a build that fails can take a minute."""
    torch_as_it_was()
    names = vars(executed(inherits, inherits=None)) if inherits else {}
    module = types.ModuleType(f"audited_{fingerprint(file)}")
    vars(module).update({name: value for name, value in names.items() if not name.startswith("__")}, __file__=file)
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(file).resolve().parent))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(build_folder(file))
    try:
        with as_if_on_a_gpu():
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        return error
    return module


def fingerprint(file: str) -> str:
    return hashlib.sha256(os.fsencode(file) + Path(file).read_bytes()).hexdigest()[:16]


def build_folder(file: str) -> Path:
    """Each solution has its own, since many give their extension the same name."""
    return Path(tempfile.gettempdir(), f"opcheck-builds-{os.getuid()}", fingerprint(file))


@functools.cache
def torch_as_it_was() -> list[tuple[Any, str, Any]]:
    """The functions that a reference or a comparison may call, each with its owner and its name."""
    layers = [each for each in vars(torch.nn).values() if isinstance(each, type) and issubclass(each, torch.nn.Module)]
    owners = torch, torch.Tensor, torch.nn, torch.nn.functional, torch.linalg, torch.special, torch.cuda, torch.testing
    places = [*((owner, name) for owner in owners for name in dir(owner)), *((layer, "forward") for layer in layers)]
    found = [(owner, name, inspect.getattr_static(owner, name, None)) for owner, name in places]
    # Setting the default dtype replaces torch.Storage.
    return [(owner, name, value) for owner, name, value in found if callable(value) and name != "Storage"]


def require_torch_unpatched() -> None:
    private_folders = str(Path(torch.__file__).parent / "_")  # Dynamo wraps a few functions when it is imported
    for owner, name, before in torch_as_it_was():
        now = inspect.getattr_static(owner, name, None)
        if now is not before and not (inspect.isfunction(now) and now.__code__.co_filename.startswith(private_folders)):
            message = f"replaces {owner.__name__}.{name}, so the problem's own model can no longer be trusted"
            raise Fault(SolutionFault.PATCH, message)
