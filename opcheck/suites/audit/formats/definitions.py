"""FlashInfer-Bench and SOL-ExecBench: a problem is a JSON definition with workloads, and a solution is JSON too."""

from __future__ import annotations

import functools
import json
import math
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opcheck.model.endings import Skip
from opcheck.model.kinds import SkipKind
from opcheck.suites.audit.files import executed, read_json, require_names, written_out
from opcheck.suites.audit.formats.base import (
    Function,
    Inputs,
    Problem,
    Results,
    awkward_sizes,
    count_outside,
    other_outline,
    outside_its_tolerance,
)
from opcheck.suites.audit.formats.sources import entry_point, languages_of
from opcheck.support.tensors import tensors_in


def workload_files(definition: Path) -> list[Path]:
    if definition.name == "definition.json":
        return [*definition.parent.glob("workload.jsonl")]
    roots = [each.parent for each in definition.parents if each.name == "definitions"] or [definition.parent]
    every = sorted((roots[0] / "workloads").rglob("*.jsonl"))
    return [each for each in every if each.stem == definition.stem] or every


def workload_lines(file: Path) -> dict[int, str]:
    """Those that are not blank, by their numbers."""
    data = file.read_bytes()
    return {n: line for n, line in enumerate(data.decode(json.detect_encoding(data)).split("\n"), 1) if line.strip()}


class Defined(Problem):
    """What the two have in common."""

    unwritten: float  # what a solution finds in the outputs that it is passed

    @functools.cached_property
    def definition(self) -> dict[str, Any]:
        return read_json(self.pair.problem)

    @functools.cached_property
    def _workloads(self) -> list[dict[str, Any]]:
        files, name = workload_files(Path(self.pair.problem)), self.definition["name"]
        records = [json.loads(line) for file in files for line in workload_lines(file).values()]
        return [each.get("workload", each) for each in records if each.get("definition", name) == name]

    @property
    def workloads(self) -> list[str]:
        return [" and ".join(f"{name} is {size}" for name, size in each["axes"].items()) for each in self._workloads]

    @property
    def needs_a_kernel(self) -> bool:
        return not {*languages_of(read_json(self.pair.solution))} & {"python", "pytorch", "cublas", "cudnn"}

    @functools.cached_property
    def module(self) -> types.ModuleType:
        """From a file, since Triton reads the source of a reference's kernels."""
        folder = written_out({"reference.py": self.definition["reference"].encode()}, self.pair.problem)
        return require_names(executed(str(folder / "reference.py"), None), "run")

    def reference(self, device: str) -> torch.nn.Module:
        def run(*inputs: Any) -> Any:
            results = zip(self._in_order(self.module.run(*inputs), device), self.definition["outputs"].values())
            # One in float64 comes from the tolerance rule.
            return tuple(t if t.dtype == torch.float64 else t.to(_dtype(spec)) for t, spec in results)

        return Function(run, device)

    def solution(self, device: str) -> torch.nn.Module:
        function = entry_point(self.pair.solution)

        def with_its_outputs_passed(*inputs: Any) -> Any:
            axes = self._axes_of(inputs)
            outputs = [self._output(spec, axes, device) for spec in self.definition["outputs"].values()]
            function(*inputs, *outputs)
            return tuple(outputs)

        if read_json(self.pair.solution)["spec"].get("destination_passing_style", True):
            return Function(with_its_outputs_passed, device)
        return Function(lambda *inputs: self._in_order(function(*inputs), device), device)

    def _output(self, spec: dict[str, Any], axes: dict[str, int], device: str) -> torch.Tensor:
        dtype = _dtype(spec)
        filling = self.unwritten if dtype.is_floating_point and dtype.itemsize > 1 else 0
        return torch.full(_shape(spec, axes), filling, dtype=dtype, device=device)

    def _in_order(self, output: Any, device: str) -> tuple[Any, ...]:
        specs = self.definition["outputs"]
        if isinstance(output, dict):
            output = [output[name] for name in specs]
        items = output if isinstance(output, tuple | list) else [output]
        dtypes = [*map(_dtype, specs.values()), *[None] * len(items)]
        return tuple(
            torch.tensor(v, dtype=d, device=device) if isinstance(v, int | float) else v for v, d in zip(items, dtypes)
        )

    def axes(self, given: dict[str, int]) -> dict[str, int]:
        """All of them, from the variable ones."""
        specs = self.definition["axes"]
        found = {name: each["value"] for name, each in specs.items() if each["type"] == "const"} | given
        for name, each in specs.items():
            if each["type"] == "expr":
                found[name] = int(eval(each["expression"], {"__builtins__": {}}, found))
        return found

    def _axes_of(self, inputs: tuple[Any, ...]) -> dict[str, int]:
        """An axis that only the outputs have keeps its value from the inputs that were made last."""
        shapes = zip((spec["shape"] or () for spec in self.definition["inputs"].values()), inputs)
        shown = {axis: size for axes, value in shapes for axis, size in zip(axes, getattr(value, "shape", ()))}
        variables = [name for name, each in self.definition["axes"].items() if each["type"] == "var"]
        known = getattr(self, "_last_axes", self._workloads[0]["axes"]) | shown
        return self.axes({name: known[name] for name in variables})

    def is_drawn(self, workload: int) -> bool:
        """Whether no input is read from a file, or holds indices that would fit no other sizes."""
        given = self._workloads[workload].get("inputs", {})
        for name, spec in self.definition["inputs"].items():
            source = given.get(name, {}).get("type", "random")
            if source == "safetensors" or (
                source == "random" and spec["shape"] and spec["dtype"] in ("int32", "int64")
            ):
                return False
        return True

    def has_made_inputs(self, workload: int) -> bool:
        return any(each["type"] == "custom" for each in self._workloads[workload].get("inputs", {}).values())

    def variables(self, workload: int) -> dict[str, Any]:
        return self._workloads[workload]["axes"] if self.is_drawn(workload) else {}

    def other_sizes(self, workload: int, number: int) -> dict[str, Any]:
        sizes = awkward_sizes(dict.fromkeys(self.variables(workload), 1), number)
        try:
            holds = all(
                eval(each, {"__builtins__": {}}, self.axes(sizes)) for each in self.definition.get("constraints", ())
            )
        except Exception:  # it speaks of the tensors, or an axis is missing
            return {}
        return sizes if holds else {}

    def inputs(self, workload: int, sizes: dict[str, Any], device: str) -> list[Any]:
        self._last_axes = self._workloads[workload]["axes"] | sizes
        axes, given = self.axes(self._last_axes), self._workloads[workload].get("inputs", {})
        scalars = {name: each["value"] for name, each in given.items() if each["type"] == "scalar"}
        made = {}
        if any(each["type"] == "custom" for each in given.values()):
            make = getattr(self.module, self.definition["custom_inputs_entrypoint"])
            made = Function(make, device)(axes | scalars, torch.device(device))

        def value(name: str, spec: dict[str, Any]) -> Any:
            source = given.get(name, {"type": "random"})
            if source["type"] == "safetensors":
                return self._stored(source).to(device)
            if source["type"] != "random":
                found = (scalars | made)[name]
                return found.to(device) if isinstance(found, torch.Tensor) else found
            drawn = _random(_shape(spec, axes), _dtype(spec), device, self.shaping(name))
            return drawn if spec["shape"] is not None else 1 if device == "meta" else drawn.item()

        return [value(name, spec) for name, spec in self.definition["inputs"].items()]

    def shaping(self, name: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """What the benchmark makes of normal values for an input of this name, if anything."""
        is_a_distribution = self.definition.get("op_type") == "sampling" and name == "probs"
        return (lambda values: values.softmax(-1)) if is_a_distribution else None

    def _stored(self, source: dict[str, Any]) -> torch.Tensor:
        from safetensors import SafetensorError, safe_open

        places = [each / source["path"] for each in Path(self.pair.problem).parents]
        if not (path := next((each for each in places if each.is_file()), None)):
            raise Skip(f"its input file {source['path']} is missing", SkipKind.COULD_NOT_RUN)
        try:
            with safe_open(path, "pt") as file:
                return file.get_tensor(source["tensor_key"])
        except SafetensorError as error:
            raise Skip(f"its input file {path} cannot be read: {error}", SkipKind.COULD_NOT_RUN) from None


class FlashInferBench(Defined):
    benchmark = "FlashInfer-Bench"
    unwritten = math.nan  # it passes them as torch.empty leaves them

    def objection(self, workload: int, device: str, got: Any, expected: Results, inputs: Inputs) -> str:
        ours, theirs = tensors_in(got), expected()
        if outline := other_outline(ours, theirs):
            return outline
        for one, other in zip(ours.values(), theirs.values()):
            if count := count_outside(one, other, lambda errors, sizes: errors > 1e-2 * sizes.clamp(min=1)):
                return outside_its_tolerance(count, other, 1e-2)
        return ""


class SolExecBench(Defined):
    benchmark = "SOL-ExecBench"
    unwritten = 0.0

    def shaping(self, name: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """It goes by the name and the description. A norm's weight is 1 there, and is drawn near 1 here."""
        spec = self.definition["inputs"][name]
        about, shape, stem = (spec.get("description") or "").lower(), spec["shape"] or [], name.rstrip("0123456789")
        is_causal = name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)
        is_binary = name in ("x_mask", "text_mask", "aspect_ratio_mask") or (
            name.endswith("_mask") and bool(re.search(r"binary|\{0, 1\}|0 or 1|for valid|for masked", about))
        )
        is_softmax = name in ("attn_weights", "attention_weights", "routing_weights") or (
            "softmax" in about and "output" in about
        )
        lowest = torch.finfo(_dtype(spec)).min if _dtype(spec).itemsize > 1 and _dtype(spec).is_floating_point else 0
        rules: list[tuple[Any, Callable[[torch.Tensor], torch.Tensor]]] = [
            (re.search(r"norm\d*_weight$", name), lambda x: 1 + x.tanh() / 2),
            (re.search(r"norm\d*_bias$", name), lambda x: x.tanh() / 2),
            (is_causal and len(shape) > 1 and shape[-1] == shape[-2], lambda x: torch.full_like(x, lowest).triu(1)),
            (is_binary, lambda x: (x > 0).float()),
            (re.fullmatch(r"(rope_)?cos(_cached)?", name), torch.cos),
            (re.fullmatch(r"(rope_)?sin(_cached)?", name), torch.sin),
            (re.search(r"(^|_)(r?std|var|variance)$", stem), lambda x: x.abs() + 0.1),
            (name == "A_cumsum", lambda x: (-0.1 * x.sigmoid()).cumsum(-1)),
            (name == "A_log", lambda x: -1 - 4 * x.sigmoid()),
            (name == "A", lambda x: -0.001 - 0.999 * x.sigmoid()),
            (name == "g", lambda x: -5 * x.sigmoid()),
            (is_softmax, lambda x: x.softmax(-1)),
            (
                len(shape) > 1 and re.search(r"(^|_)(weights?|projs?|weight_matrix)$", stem),
                lambda x: x / x.shape[-1] ** 0.5,
            ),
        ]
        return next((rule for applies, rule in rules if applies and lowest), super().shaping(name))

    def objection(self, workload: int, device: str, got: Any, expected: Results, inputs: Inputs) -> str:
        ours, theirs = tensors_in(got), expected()
        if outline := other_outline(ours, theirs):
            return outline
        if any(type(each) is not torch.Tensor for each in ours.values()):
            return "it takes no subclass of Tensor"
        given = self._workloads[workload].get("tolerance") or {}
        atol, rtol = given.get("max_atol", 0.01), given.get("max_rtol", 0.01)
        matched, cap = given.get("required_matched_ratio", 0.99), given.get("max_error_cap") or math.inf
        for one, other in zip(ours.values(), theirs.values()):
            count = count_outside(one, other, lambda errors, sizes: errors > atol + rtol * sizes)
            if count > (1 - (matched or 0)) * other.numel():
                return outside_its_tolerance(count, other, atol)
            if count := count_outside(one, other, lambda errors, _: errors >= cap):
                return outside_its_tolerance(count, other, cap)
        return ""


def _dtype(spec: dict[str, Any]) -> torch.dtype:
    return torch.float4_e2m1fn_x2 if spec["dtype"].startswith("float4") else getattr(torch, spec["dtype"])


def _shape(spec: dict[str, Any], axes: dict[str, int]) -> list[int]:
    return [
        axes[axis] if axis in axes else int(eval(str(axis), {"__builtins__": {}}, axes)) for axis in spec["shape"] or ()
    ]


def _random(shape: list[int], dtype: torch.dtype, device: str, shaping: Any) -> torch.Tensor:
    if dtype == torch.float4_e2m1fn_x2:
        return torch.randint(256, shape, dtype=torch.uint8, device=device).view(dtype)
    if not dtype.is_floating_point:
        bound = 2 if dtype == torch.bool else min(torch.iinfo(dtype).max + 1, 1024)
        return torch.randint(0 if dtype == torch.bool else -bound, bound, shape, dtype=dtype, device=device)
    values = torch.randn(shape, device=device, dtype=dtype if dtype.itemsize > 1 and not shaping else torch.float32)
    return (values.clamp(-2, 2) if dtype.itemsize == 1 else shaping(values) if shaping else values).to(dtype)
