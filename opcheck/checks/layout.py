"""layout: the same values, laid out otherwise in memory, must give the same result."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Check, Effort, Skip, always, is_tame
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed
from opcheck.spec import Spec
from opcheck.strategies.edits import with_plain_layouts
from opcheck.tensors import is_plain

if TYPE_CHECKING:
    from opcheck.source.script import Script

NOTHING_TO_VARY = "every input is contiguous"


def lazily_conjugated(inputs: dict[str, Any], mutated: Collection[str]) -> dict[str, Any]:
    """The same values, with each complex tensor stored as its conjugate and flagged, as `z.conj()` leaves it."""
    names = [n for n, t in inputs.items() if isinstance(t, torch.Tensor) and t.is_complex() and is_plain(t)]
    return inputs | {name: inputs[name].conj_physical().conj() for name in names if name not in mutated}


def run(trial: Trial, case: Case) -> None:
    if "conjugated" in case.options:
        try:
            got = trial.run(lazily_conjugated(trial.inputs(), trial.spec.mutated))
        except Exception as error:  # as torch's own view_as_real and numpy do
            raise Skip("the op refuses lazy conjugates") from error
        return trial.require_same(got, trial.eager, " as on resolved conjugates")
    if trial.plain == trial.call:
        raise Skip(NOTHING_TO_VARY)
    try:
        expected = trial.eager_plain
    except Exception as error:
        raise Skip("the op raises on contiguous copies too") from error
    trial.require_same(trial.eager, expected, " as on contiguous copies")


def afterwards(spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
    with_complex = (call for call in calls if any(t.dtype.is_complex for t in call.tensors.values()) and is_tame(call))
    return (Case("layout", (call,), {"conjugated": True}) for call in itertools.islice(with_complex, 8))


def repro(script: Script, case: Case, failed: Failed) -> str:
    if "conjugated" in case.options:
        given = f"{script.use(lazily_conjugated)}(inputs(), {script.spec.mutated!r})"
        return f"expected = run(op, inputs())\ngot = run(op, {given})\n{script.assertion(failed, 'expected')}"
    contiguous = script.inputs("contiguous_inputs", with_plain_layouts(script.spec, case.call))
    return f"expected = run(op, {contiguous}())\ngot = run(op, inputs())\n{script.assertion(failed, 'expected')}"


CHECK = Check("layout", run, repro, on_each=always, afterwards=afterwards, group="result")
