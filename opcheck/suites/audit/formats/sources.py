"""The entry point of a solution that is a JSON file with its sources."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opcheck.model.endings import Skip
from opcheck.model.kinds import SkipKind
from opcheck.suites.audit.files import build_folder, fingerprint, kept_failure, read_json, written_out
from opcheck.suites.audit.without_gpu import NeedsGpu, as_if_on_a_gpu

_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")


def languages_of(solution: dict[str, Any]) -> list[str]:
    return solution["spec"].get("languages") or [solution["spec"]["language"]]


@functools.cache
@kept_failure
def entry_point(file: str) -> Callable[..., Any]:
    """A source with no content stands for the file of that name beside the solution."""
    solution = read_json(file)
    sources = {
        each["path"]: each["content"].encode()
        if each.get("content")
        else (Path(file).parent / each["path"]).read_bytes()
        for each in solution["sources"]
    }
    folder, (path, _, name) = written_out(sources, file), solution["spec"]["entry_point"].partition("::")
    if path.endswith(".py"):
        return getattr(_imported(folder, path, f"audited_{fingerprint(file)}"), name)
    return getattr(_compiled(folder, solution, build_folder(file) / "build"), name)


def _imported(folder: Path, path: str, package: str) -> types.ModuleType:
    """Its files may import each other by their bare names, or as parts of a package."""
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    sys.path.insert(0, str(folder))
    with as_if_on_a_gpu():
        return importlib.import_module(".".join([package, *Path(path).with_suffix("").parts]))


def _compiled(folder: Path, solution: dict[str, Any], build: Path) -> Any:
    spec, files = solution["spec"], sorted(str(each) for each in folder.rglob("*") if each.suffix in _COMPILED)
    on_the_gpu = [each for each in files if each.endswith(".cu")]
    if (on_the_gpu or languages_of(solution) != ["cpp"]) and not torch.cuda.device_count():
        raise NeedsGpu("it has CUDA source, which needs a GPU")
    build.mkdir(parents=True, exist_ok=True)
    named = " ".join([*spec.get("dependencies", ()), *languages_of(solution)]).lower()
    options = spec.get("compile_options") or {}
    flags = [*options.get("ld_flags", ()), *(f"-l{each}" for each in ("cublas", "cudnn") if each in named)]
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))  # where SOL-ExecBench looks for it
    headers = [str(each) for each in (folder, cutlass / "include", cutlass / "tools/util/include")]
    try:
        # FlashInfer-Bench, whose solutions have one `language`, binds through TVM unless it is told otherwise.
        if (spec.get("binding") or ("tvm-ffi" if "language" in spec else "torch")) == "tvm-ffi":
            import tvm_ffi.cpp

            sources = {"cpp_files": [each for each in files if each not in on_the_gpu], "cuda_files": on_the_gpu}
            places = {"extra_include_paths": headers, "build_directory": str(build)}
            return tvm_ffi.load_module(tvm_ffi.cpp.build("solution", extra_ldflags=flags, **sources, **places))
        from torch.utils import cpp_extension

        return cpp_extension.load(
            "solution", files, options.get("cflags"), options.get("cuda_cflags"), None, flags, headers, str(build)
        )
    except RuntimeError as error:
        if missing := re.search(
            r"fatal error: (\S+/\S+|cudnn\S*): No such file|cannot find (-l\S+)|(Ninja) is required", str(error)
        ):
            raise Skip(
                f"it needs {missing[missing.lastindex or 0]}, which is not installed", SkipKind.COULD_NOT_RUN
            ) from None
        raise
