"""Compiling kernels side by side, before they are needed. That only fills Triton's cache, and changes no verdict.

Triton's front end holds the GIL, so this takes processes. They are forks, since a kernel's source cannot be pickled.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import replace

from opcheck.compat.triton.compiles import KERNEL_PRICE, Compilation, TritonBuild, watched
from opcheck.support.cores import usable_cores

AHEAD = "ahead of need"  # the key under which a watcher sees all of them
MOST_PROCESSES = 8

_inherited: list[tuple[Compilation, TritonBuild]] = []


def compile_ahead(compilations: Sequence[Compilation], budget: float) -> Sequence[Compilation]:
    """In order, until their prices are likely to reach the budget. Returns those that were begun."""
    if not compilations or budget <= 0:
        return []
    count = min(MOST_PROCESSES, usable_cores(), len(compilations))
    waiting, running, prices = deque(range(len(compilations))), set[Future[float]](), list[float]()

    def can_afford_more() -> bool:
        return (len(prices) + len(running)) * statistics.mean(prices or [KERNEL_PRICE]) < budget

    # A compiler that aborts breaks the pool. That shows again when the kernel is needed.
    with watched(AHEAD) as build, contextlib.suppress(BrokenExecutor):
        _inherited[:] = [(each, replace(build)) for each in compilations]
        with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as forks:
            while running or (waiting and can_afford_more()):
                while waiting and len(running) < count and can_afford_more():
                    running.add(forks.submit(_compile, waiting.popleft()))
                done, running = wait(running, return_when=FIRST_COMPLETED)
                prices += [each.result() for each in done]
    return compilations[: len(compilations) - len(waiting)]


def _compile(index: int) -> float:
    compilation, build = _inherited[index]
    with contextlib.suppress(BaseException):  # also a watcher's refusal
        compilation.run(build)
    return build.price
