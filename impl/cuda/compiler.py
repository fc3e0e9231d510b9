"""From a `.cu` file to a cubin, with NVRTC. Needs no GPU, no toolkit and no CUDA headers."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from impl.cuda import cache

_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


class CompileError(RuntimeError):
    """A compiler is missing, or it rejected a source."""


def compile_cubin(source: Path, architecture: str, defines: Mapping[str, object]) -> bytes:
    """The machine code of `source` for a real architecture such as "sm_90a", from the cache if it is there."""
    text = source.read_text(encoding="utf-8")
    headers = read_headers(text, source.parent, {})
    options = [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--generate-line-info",
    ]
    options += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]

    digest = hashlib.sha256(repr((text, headers, options, nvrtc_version())).encode()).hexdigest()
    key = f"{source.stem}-{architecture}-{digest[:32]}.cubin"
    cubin = cache.load(key)
    if cubin is None:
        cubin = _run_nvrtc(source.name, text, headers, options)
        cache.store(key, cubin)
    return cubin


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def supported_capabilities() -> set[tuple[int, int]]:
    _, architectures = _nvrtc().nvrtcGetSupportedArchs()
    return {divmod(number, 10) for number in architectures}


def read_headers(text: str, folder: Path, found: dict[str, str]) -> dict[str, str]:
    """Every file that `text` includes, directly or not. NVRTC sees only these, so the cache key misses none."""
    for name in _INCLUDE.findall(text):
        if name not in found:
            path = folder / name
            found[name] = path.read_text(encoding="utf-8")
            read_headers(found[name], path.parent, found)
    return found


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library itself is only loaded by the first call
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            "impl's CUDA kernels need NVRTC, which comes with torch's CUDA wheels or with "
            f"`pip install cuda-bindings nvidia-cuda-nvrtc`: {error}"
        ) from error
    return nvrtc


def _run_nvrtc(name: str, text: str, headers: dict[str, str], options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    contents, names = [header.encode() for header in headers.values()], [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), contents, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name} with {' '.join(options)}:\n{reason}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        if not cubin:
            raise CompileError(f"{options[0]} gave no machine code for {name}: name a real architecture, like sm_80")
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
