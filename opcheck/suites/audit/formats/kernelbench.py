"""KernelBench: a problem is a Python file with `Model` and `get_inputs`, and a solution is one with `ModelNew`."""

from __future__ import annotations

import re
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcheck.source.lookup import names_in
from opcheck.suites.audit.files import executed, forbid_patches, require_names
from opcheck.suites.audit.formats.base import (
    Inputs,
    Problem,
    Results,
    count_outside,
    other_outline,
    outside_its_tolerance,
)
from opcheck.suites.audit.without_gpu import as_if_on_a_gpu
from opcheck.support.tensors import tensors_in

BUILD_SEED = 42  # KernelBench's
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class KernelBench(Problem):
    benchmark = "KernelBench"

    @property
    def module(self) -> types.ModuleType:
        module = require_names(executed(self.pair.problem, None), "Model", "get_inputs", "get_init_inputs")
        forbid_patches(module.Model)
        return module

    def reference(self, device: str) -> torch.nn.Module:
        return self._built(self.module.Model, device)

    def solution(self, device: str) -> torch.nn.Module:
        """KernelBench runs a CUDA solution among its problem's names, and imports a Triton one as a module."""
        solution, problem = self.pair.solution, self.pair.problem
        is_triton = re.search(rb"^\s*(import|from) triton", Path(solution).read_bytes(), re.MULTILINE)
        _ = self.module  # before the solution can change it
        module = executed(solution, None if is_triton or solution == problem else problem)
        return self._built(require_names(module, "ModelNew").ModelNew, device)

    def _built(self, model_class: Any, device: str) -> torch.nn.Module:
        torch.manual_seed(BUILD_SEED)
        given = self.module.get_init_inputs()
        torch.manual_seed(BUILD_SEED)
        if device == "meta":
            with torch.device(device):
                return model_class(*given).to(device, PRECISIONS.get(self.pair.precision))
        return model_class(*self._placed(given, device)).to(device, PRECISIONS.get(self.pair.precision))

    def _placed(self, values: Any, device: str) -> list[Any]:
        def placed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, PRECISIONS.get(self.pair.precision) if tensor.is_floating_point() else None)

        return [placed(value) if isinstance(value, torch.Tensor) else value for value in values]

    def variables(self, workload: int) -> dict[str, Any]:
        """The globals that only `get_inputs` reads."""
        read, also_read = (
            names_in(each.__code__) if hasattr(each, "__code__") else set()
            for each in (self.module.get_inputs, self.module.get_init_inputs)
        )
        return {name: value for name, value in vars(self.module).items() if name in read - also_read}

    def inputs(self, workload: int, sizes: dict[str, Any], device: str) -> list[Any]:
        with mock.patch.dict(vars(self.module), sizes), torch.device(device), as_if_on_a_gpu():
            return self._placed(self.module.get_inputs(), device)

    def objection(self, workload: int, device: str, got: Any, expected: Results, inputs: Inputs) -> str:
        ours, theirs = tensors_in(got), expected()
        if outline := other_outline(ours, theirs):
            return outline
        for one, other in zip(ours.values(), theirs.values()):
            is_half = PRECISIONS.get(self.pair.precision, other.dtype) in (torch.float16, torch.bfloat16)
            tolerance = 1e-2 if is_half else 1e-4
            if count := count_outside(other, one, lambda errors, sizes: errors > tolerance * (1 + sizes)):  # noqa: B023
                return outside_its_tolerance(count, other, tolerance)
        return ""
