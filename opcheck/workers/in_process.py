"""Running tasks in the caller's own process: for debugging, and for ops that no other process can reach."""

from __future__ import annotations

import contextlib
import copy
import gc
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy
import torch

from opcheck.compat import compiler_settings_kept
from opcheck.workers.limits import Deadline, Limits
from opcheck.workers.messages import MoreTime
from opcheck.workers.subject import Host, Subject, Task


class InProcess:
    """Stands in for a `Process`. It cannot stop the op, so limits do not hold, and the deadline only between tasks."""

    alive = True

    def __init__(self, subject: Host, deadline: Deadline) -> None:
        self.subject, self.deadline = subject, deadline

    def send(self, task: Task, limits: Limits) -> None:
        self.task = task

    def has_finished(self) -> bool:
        return False  # the task runs when its answers are asked for

    def answers(self, limits: Limits, others: object = None) -> Iterator[Any]:
        self.deadline.enforce()
        with caller_undisturbed(self.subject.device):
            answers = list(self.task(self.subject))
        return (answer for answer in answers if not isinstance(answer, MoreTime))

    def get_ready(self) -> None:
        pass

    def kill(self) -> None:
        pass


def with_own_modules(subject: Host) -> Host:
    """A module's forward may write to its buffers, which are the caller's."""
    if not isinstance(subject, Subject):
        return subject
    spec = subject.spec
    return replace(subject, spec=replace(spec, op=_own_copy(spec.op), reference=_own_copy(spec.reference)))


def _own_copy(function: Any) -> Any:
    return copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function


@contextlib.contextmanager
def caller_undisturbed(device: str) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    frozen = gc.get_freeze_count()  # Python 3.12 starts with some
    gpus = [torch.device(device)] if device.startswith("cuda") else []
    with (
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        compiler_settings_kept(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            if gc.get_freeze_count() > frozen:
                gc.unfreeze()
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
