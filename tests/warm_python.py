"""`python ARGS` in a process that has imported torch already, which saves most tests four seconds a program."""

import atexit
import functools
import gc
import importlib
import multiprocessing.popen_forkserver  # now, since pytester forgets what a test imports, and the server with it
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path
from unittest import mock

TIMEOUT = 600
_SLOW_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "hypothesis.strategies", "pydantic", "rich.console")

if "multiprocessing.forkserver" in " ".join(sys.orig_argv):  # this process is the server
    # Only one that has not touched CUDA can be forked. Asked through NVML, torch leaves it alone.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for _name in _SLOW_IMPORTS:
            importlib.import_module(_name)
    gc.freeze()  # or each program would scan all of that, and pytest does so several times as it ends
_START_PATH = sys.path.copy()


def run(*args, cwd=None):
    """As `subprocess.run` with captured text. The arguments begin with a file, with -m or with -c."""
    args = [str(arg) for arg in args]
    context, server = multiprocessing.get_context("forkserver"), _server(os.environ.get("TRITON_INTERPRET"))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_main, args=(args, cwd or Path.cwd(), dict(os.environ), outputs))
        with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", server.connect_to_new_process):
            process.start()
        process.join(TIMEOUT)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(args, TIMEOUT)
        return subprocess.CompletedProcess(args, process.exitcode, *(path.read_text() for path in outputs))


@functools.cache
def _server(triton_interpret):
    """Triton reads that variable as it is imported, so each of its values has a server of its own."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([__name__])
    return server


def _main(args, cwd, environment, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    first = {"-m": str(cwd), "-c": ""}.get(args[0], str(Path(args[0]).absolute().parent))
    sys.path[:] = [first, *environment["PYTHONPATH"].split(os.pathsep), *_START_PATH[1:]]
    sys.orig_argv = [sys.executable, *args]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    try:
        if args[0] == "-m":
            sys.argv = args[1:]
            runpy.run_module(args[1], run_name="__main__", alter_sys=True)
        elif args[0] == "-c":
            sys.argv = ["-c", *args[2:]]
            exec(compile(args[1], "<string>", "exec"), vars(main))
        else:
            sys.argv, main.__file__ = args, str(Path(args[0]).absolute())
            exec(compile(Path(args[0]).read_bytes(), main.__file__, "exec"), vars(main))
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()
