"""layout: the same values, laid out otherwise in memory, must give the same result."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import Check, Effort, Option
from opcheck.checks.selection import has_moderate_values, raggedest
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.endings import Skip
from opcheck.model.kinds import Family, SkipKind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import is_plain
from opcheck.trial.comparison import require_same
from opcheck.trial.trial import Trial

CONJUGATED_CALLS = 8  # an op that ignores the flag is wrong on nearly any call, so a few are enough


class LayoutCheck(Check):
    name = "layout"
    rule = "the same values with other strides must give the same result"
    options = {
        "conjugated": Option("complex inputs are lazy conjugates"),
        "windows": Option("the rows of {} overlap, as after unfold", str, family=Family.LAYOUT),
    }

    def run(self, trial: Trial, case: Case) -> None:
        if "conjugated" in case.options:
            _compare_conjugated(trial)
            return
        if "windows" in case.options:
            _compare_windows(trial, str(case.options["windows"]))
            return
        if trial.simplest_layouts == trial.call:
            raise Skip("every input is contiguous", SkipKind.NOTHING_TO_VARY)
        try:
            expected = trial.eager_on_simplest_layouts
        except Exception as error:
            raise Skip("the op raises on contiguous copies too") from error
        require_same(trial, trial.eager, expected, " as on contiguous copies")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if "conjugated" in case.options:
            usual, varied = "inputs()", f"{script.use(lazily_conjugated)}(inputs(), {script.spec.mutated!r})"
        elif name := case.options.get("windows"):
            usual, varied = "inputs()", f"inputs() | {{{name!r}: {script.use(as_windows)}(inputs()[{name!r}])}}"
        else:
            contiguous = script.inputs("contiguous_inputs", with_simplest_layouts(script.spec, case.call))
            usual, varied = f"{contiguous}()", "inputs()"
        return f"expected = run(op, {usual})\ngot = run(op, {varied})\n{script.assertion(failed, 'expected')}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        suitable = (call for call in calls if _has_complex(call) and has_moderate_values(call))
        for call in itertools.islice(suitable, CONJUGATED_CALLS):
            yield Case(self.name, (call,), {"conjugated": True})
        for call in raggedest(calls):
            for name in _may_be_windows(spec, call):
                windows = Dense.of(as_windows(call.tensors[name].tensor()).contiguous())
                varied = with_simplest_layouts(spec, call).with_inputs({name: windows})
                yield Case(self.name, (varied,), {"windows": name})


def lazily_conjugated(inputs: dict[str, Any], mutated: Collection[str]) -> dict[str, Any]:
    """The same values, with each complex tensor stored as its conjugate and flagged, as `z.conj()` leaves it."""
    changed = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.is_complex() and is_plain(value) and name not in mutated:
            changed[name] = value.conj_physical().conj()
    return changed


def _compare_conjugated(trial: Trial) -> None:
    try:
        got = trial.run(lazily_conjugated(trial.inputs(), trial.spec.mutated))
    except Exception as error:  # as torch's own view_as_real and numpy do
        raise Skip("raises on a lazy conjugate, such as z.conj()", SkipKind.LIMIT) from error
    require_same(trial, got, trial.eager, " as on resolved conjugates")


def as_windows(tensor: torch.Tensor) -> torch.Tensor:
    """Rows that each start one element after the last. The first row and the last column keep their values."""
    signal = torch.cat([tensor[..., 0, :], tensor[..., 1:, -1]], -1)
    return signal.unfold(-1, tensor.shape[-1], 1)


def _may_be_windows(spec: Spec, call: Call) -> list[str]:
    """The matrices whose values may repeat, as they do where stride 0 is allowed."""
    names = []
    for name in spec.plain_tensors:
        param, tensor = spec.tensors[name], call.tensors.get(name)
        if tensor and len(tensor.shape) > 1 and min(tensor.shape[-2:]) > 1 and tensor.dtype.is_floating_point:
            if param.pattern is None and "expanded" in param.usable_layouts:
                names.append(name)
    return names


def _compare_windows(trial: Trial, name: str) -> None:
    inputs = trial.inputs()
    if name not in _may_be_windows(trial.spec, trial.call) or not as_windows(inputs[name]).equal(inputs[name]):
        raise Skip("the rows are no windows of one signal", SkipKind.NOTHING_TO_VARY)
    try:
        expected, got = trial.eager, trial.run(inputs | {name: as_windows(inputs[name])})
    except Exception as error:
        raise Skip("the op refuses rows that overlap") from error
    require_same(trial, got, expected, " as on contiguous copies")


def _has_complex(call: Call) -> bool:
    return any(tensor.dtype.is_complex for tensor in call.tensors.values())
