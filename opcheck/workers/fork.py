"""A worker that is a fork of the caller. It has every op that the caller has, but none of its threads, and no GPU
if the caller has started one.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

from opcheck.compat import preload
from opcheck.workers import child
from opcheck.workers.limits import Deadline
from opcheck.workers.process import Process, kill_group
from opcheck.workers.subject import Host

_CUDA_ERROR_NOT_INITIALIZED = 3
# With this, torch counts GPUs without starting CUDA. Importing Inductor counts them.
LEAVE_CUDA_ALONE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def fork_worker(subject: Host, deadline: Deadline) -> Process:
    def launch(connection: Connection, output: int) -> _Child:
        lost_threads = threading.active_count() > 1
        with warnings.catch_warnings(action="ignore"):  # about forking with threads
            pid = os.fork()
        if not pid:
            try:
                child.detach(output)
                child.serve(connection, subject, lost_threads)
            finally:
                os._exit(1)  # whatever happens, the child must not go on into the caller's code
        return _Child(pid)

    return Process(launch, deadline)


class _Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.code: int | None = None

    def kill(self) -> None:
        if self.code is None:
            kill_group(self.pid)
            self.code = 0
            with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD, so there is no status
                self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def exit_code(self) -> int:
        return self.code or 0


def preload_for_forks(compiler: bool) -> None:
    """Do here what each fork would otherwise repeat."""
    with mock.patch.dict(os.environ, LEAVE_CUDA_ALONE):
        if not has_accelerator():
            # The first backward starts a thread for each device, and fake tensors make a CUDA build claim some.
            with torch.inference_mode(False), torch.enable_grad():
                torch.zeros((), device="cpu", requires_grad=True).backward()
        preload(compiler)


def has_autograd_threads() -> bool:
    """Once they have started, torch refuses every backward in a fork."""
    names = []
    for thread in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            names.append(thread.read_text())
    return any(name.startswith("pt_autograd") for name in names)


def has_accelerator() -> bool:
    # Counting CUDA devices, unlike is_available(), leaves the caller free to fork for its own purposes.
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and torch.get_device_module(accelerator).device_count() > 0


def accelerator_started() -> bool:
    """Whether a fork of this process would be unable to use the GPU."""
    if not has_accelerator():
        return False
    if torch.version.cuda is None:  # another vendor's driver cannot be asked
        return True
    # Torch does not know when Triton or an extension has started the driver. This call does not start it.
    count = ctypes.c_int()
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) != _CUDA_ERROR_NOT_INITIALIZED
