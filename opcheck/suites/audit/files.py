"""Executing the files of a problem and of its solution. Repro scripts embed this."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opcheck.model.endings import Fault
from opcheck.model.kinds import SolutionFault
from opcheck.suites.audit.without_gpu import as_if_on_a_gpu

STREAMS_IN_A_POOL = 32
OTHER_STREAM = "other stream"  # as the evidence of unfinished work


class Pair(NamedTuple):
    solution: str
    problem: str
    copies_parameters: bool = False  # the solution is given the problem's, since it makes others from the same seed
    precision: str = ""  # that the floats of a KernelBench problem are cast to


def read_json(file: str | Path) -> Any:
    return json.loads(Path(file).read_bytes())


def require_names(module: types.ModuleType, *names: str) -> types.ModuleType:
    for name in names:
        if not hasattr(module, name):
            raise AttributeError(f"{Path(module.__file__ or '').name} defines no {name}")
    return module


def kept_failure(load: Callable[..., Any]) -> Callable[..., Any]:
    """It raises the same error again, since a build that fails can take a minute."""
    failures: dict[Any, BaseException] = {}

    @functools.wraps(load)
    def once(*args: Any) -> Any:
        torch_as_it_was()
        if args not in failures:
            try:
                return load(*args)
            except (Exception, SystemExit) as error:
                failures[args] = error
        raise failures[args]

    return once


@functools.cache
@kept_failure
def executed(file: str, inherits: str | None, /) -> types.ModuleType:
    names = vars(executed(inherits, None)) if inherits else {}
    module = types.ModuleType(f"audited_{fingerprint(file)}")
    vars(module).update({name: value for name, value in names.items() if not name.startswith("__")}, __file__=file)
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(file).resolve().parent))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(build_folder(file))
    with torch.random.fork_rng([]), as_if_on_a_gpu():
        torch.default_generator.manual_seed(0)  # a global that it draws must be the same in every worker
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def written_out(files: dict[str, bytes], owner: str) -> Path:
    """The folder that holds these. One that is there already keeps its time, or it would be built again."""
    folder = build_folder(owner) / "sources"
    for name, content in files.items():
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{Path(owner).name} names a source outside its folder: {name}")
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_name(f".{os.getpid()}")).write_bytes(content)
            draft.replace(path)
    return folder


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
    owners += torch.cuda.Event, torch.cuda.Stream, time  # type: ignore[assignment]  # what a benchmark measures with
    own = [each for owner in owners for each in functions_of(owner, dir(owner))]
    return own + [each for layer in layers for each in functions_of(layer, ["forward"])]


def functions_of(owner: Any, names: list[str]) -> list[tuple[Any, str, Any]]:
    """What a class inherits is None here. Setting the default dtype replaces torch.Storage."""
    found = [(owner, name, vars(owner).get(name)) for name in names if name != "Storage"]
    return [(owner, name, value) for owner, name, value in found if callable(value) or name not in vars(owner)]


@functools.cache
def forbid_patches(owner: Any) -> None:
    """Of a problem's module or class, which a solution could make agree with itself."""
    torch_as_it_was().extend(functions_of(owner, dir(owner)))


def require_torch_unpatched() -> None:
    private_folders = str(Path(torch.__file__).parent / "_")  # Dynamo wraps a few functions when it is imported
    for owner, name, before in torch_as_it_was():
        now = vars(owner).get(name)
        if now is before or (before is None and not callable(now)):
            continue
        if not (inspect.isfunction(now) and now.__code__.co_filename.startswith(private_folders)):
            message = f"replaces {owner.__name__}.{name}, so what judges or times it can no longer be trusted"
            raise Fault(SolutionFault.PATCH, message)


def require_finished(output: dict[str, torch.Tensor], threads: set[threading.Thread], pair: Pair) -> None:
    """All the work must be done when the call returns. `threads` are those that ran before it."""
    for name, tensor in output.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            message = f"{name} is a {type(tensor).__name__}, which can put its work off until it is read"
            raise Fault(SolutionFault.UNFINISHED, message)
    if torch.cuda.is_initialized() and is_busy_on_another_stream():
        raise Fault(SolutionFault.UNFINISHED, "leaves work running on another stream when it returns", OTHER_STREAM)
    own = pair.solution, str(build_folder(pair.solution))
    for thread in {*threading.enumerate()} - threads:
        frame = sys._current_frames().get(thread.ident or 0)
        while frame and not frame.f_code.co_filename.startswith(own):
            frame = frame.f_back
        if frame:
            raise Fault(SolutionFault.UNFINISHED, "leaves a thread running when it returns")


def is_busy_on_another_stream() -> bool:
    """Once the caller's stream is done, so is all the work that it has waited for."""
    others = pooled_streams()
    torch.cuda.current_stream().synchronize()
    return not all(stream.query() for stream in others)


@functools.cache
def pooled_streams() -> list[torch.cuda.Stream]:
    """Every one that a solution can get from torch, which hands them out in turn."""
    return [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(STREAMS_IN_A_POOL)]
