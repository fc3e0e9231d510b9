"""One adapter for each format of problems and solutions. Repro scripts embed them."""

from __future__ import annotations

import functools
from pathlib import Path

from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats.base import Problem
from opcheck.suites.audit.formats.definitions import FlashInferBench, SolExecBench
from opcheck.suites.audit.formats.gpu_mode import GpuMode
from opcheck.suites.audit.formats.kernelbench import KernelBench


def format_of(problem: str) -> type[Problem]:
    path = Path(problem)
    if path.suffix == ".json":
        return SolExecBench if path.name == "definition.json" else FlashInferBench
    return GpuMode if path.suffix in (".yml", ".yaml") else KernelBench


@functools.cache
def problem_of(pair: Pair) -> Problem:
    return format_of(pair.problem)(pair)
