"""GPU MODE: a problem is a `task.yml` with a `reference.py`, and a solution is a file with `custom_kernel(data)`."""

from __future__ import annotations

import functools
import importlib
import math
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml

from opcheck.suites.audit.files import executed, forbid_patches, require_names, written_out
from opcheck.suites.audit.formats.base import Function, Inputs, Problem, Results, awkward_sizes

MOST_SIZES = 3  # that are varied together; a task with more has relations between them


class GpuMode(Problem):
    benchmark = "GPU MODE"
    may_write_inputs = True  # it passes a copy of its data, with the output's buffer in it
    states_dtypes = False  # a reference may return float64, to be more exact

    @functools.cached_property
    def task(self) -> dict[str, Any]:
        return yaml.safe_load(Path(self.pair.problem).read_bytes())

    @functools.cached_property
    def _arguments(self) -> list[dict[str, Any]]:
        return [*(self.task.get("tests") or ()), *(self.task.get("benchmarks") or ())]

    @property
    def workloads(self) -> list[str]:
        return [" and ".join(f"{k} is {v}" for k, v in each.items() if k != "seed") for each in self._arguments]

    @property
    def needs_a_kernel(self) -> bool:
        return False

    @functools.cached_property
    def module(self) -> types.ModuleType:
        """The task's files are put side by side under their listed names, as its runner does."""
        folder = Path(self.pair.problem).parent
        listed = self.task.get("files") or [{"name": each.name, "source": each.name} for each in folder.glob("*.py")]
        files = {each["name"]: (folder / each["source"]).read_bytes() for each in listed if each["source"][0] != "@"}
        sys.path.insert(0, str(written_out(files, self.pair.problem)))
        for name in files:  # the caller may have a `utils` of its own
            sys.modules.pop(Path(name).stem, None)
        module = require_names(importlib.import_module("reference"), "generate_input", "ref_kernel")
        forbid_patches(module)
        return module

    def reference(self, device: str) -> torch.nn.Module:
        return Function(self.module.ref_kernel, device)

    def solution(self, device: str) -> torch.nn.Module:
        _ = self.module
        return Function(require_names(executed(self.pair.solution, None), "custom_kernel").custom_kernel, device)

    def variables(self, workload: int) -> dict[str, Any]:
        return {name: self._arguments[workload][name] for name in self._steps}

    @functools.cached_property
    def _steps(self) -> dict[str, int]:
        """Of the sizes that differ between its workloads, what all of them are a multiple of."""
        names = [name for name in self._arguments[0] if name != "seed"]
        values: dict[str, list[Any]] = {name: [each.get(name) for each in self._arguments] for name in names}
        varied = {name: each for name, each in values.items() if {*map(type, each)} == {int} and len({*each}) > 1}
        return {name: math.gcd(*each) for name, each in varied.items()}

    def other_sizes(self, workload: int, number: int) -> dict[str, Any]:
        """Within the range that its workloads span, since a task promises no other."""
        sizes = awkward_sizes(self._steps, number) if len(self._steps) <= MOST_SIZES else {}
        least = {name: min(each[name] for each in self._arguments) for name in sizes}
        return {
            name: min(least[name] + size, max(each[name] for each in self._arguments)) for name, size in sizes.items()
        }

    def inputs(self, workload: int, sizes: dict[str, Any], device: str) -> list[Any]:
        arguments = self._arguments[workload] | sizes
        if "seed" in arguments:
            arguments["seed"] += torch.initial_seed()
        generate = Function(functools.partial(self.module.generate_input, **arguments), device)
        with self._off_the_gpu(device):
            return [generate()]

    def _off_the_gpu(self, device: str) -> Any:
        """Torch shows no mode the making of a generator."""
        usual = torch.Generator
        return mock.patch.object(torch, "Generator", usual if device.startswith("cuda") else lambda *_, **__: usual())

    def objection(self, workload: int, device: str, got: Any, expected: Results, inputs: Inputs) -> str:
        """Its tasks answer with a message, or with a flag and a message."""
        answer = Function(self.module.check_implementation, device)(*inputs(), got)
        is_good, message = answer if isinstance(answer, tuple) else (not answer, answer)
        return "" if is_good else f"its check_implementation says: {str(message)[:150]}"
