"""From a `.cpp` file to a loaded library, with the system's C++ compiler. It shares the cache of the CUDA kernels."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from impl.cuda import cache
from impl.cuda.compiler import CompileError, read_headers

# By the instruction set that torch detects. `-march=native` would make a cache unsafe to share between machines.
_VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mfma"]}


def load_library(source: Path, defines: Mapping[str, object]) -> ctypes.CDLL:
    """Raises CompileError if there is no compiler, or if what it makes cannot be loaded."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O3", "-shared", "-fPIC"]
    command += _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    command += [f"-D{name}={value}" for name, value in defines.items()]
    if platform.system() == "Linux":
        command.append("-fopenmp")  # torch has loaded the same runtime, so both use one pool of threads

    text = source.read_text(encoding="utf-8")
    inputs = (text, read_headers(text, source.parent, {}), command, platform.platform())
    key = f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.so"
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / key
            if machine_code := cache.load(key):
                library.write_bytes(machine_code)
            else:
                subprocess.run([*command, str(source), "-o", str(library)], check=True, capture_output=True, text=True)
                cache.store(key, library.read_bytes())
            return ctypes.CDLL(str(library))
    except subprocess.CalledProcessError as error:
        raise CompileError(f"{command[0]} could not compile {source.name}:\n{error.stderr}") from None
    except OSError as error:
        raise CompileError(f"{source.name} needs a C++ compiler, which $CXX can name: {error}") from None
