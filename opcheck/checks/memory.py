"""memory: the op must not read or write outside its inputs' elements, nor leave a result unwritten."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Case
from opcheck.checks.base import Check, Fault, Skip, always
from opcheck.checks.tolerance import Results
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed, Mismatch
from opcheck.tensors import inexact, parts, widen

if TYPE_CHECKING:
    from opcheck.source.script import Script

GUARD = 512  # elements after each input


@contextlib.contextmanager
def new_memory_marked() -> Iterator[None]:
    """In this mode `torch.empty` fills its result with NaN, or the largest integer."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(previous or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


@contextlib.contextmanager
def surroundings_watched(inputs: dict[str, Any]) -> Iterator[None]:
    watched = []
    for name, value in inputs.items():
        for part in parts(value) if isinstance(value, torch.Tensor) else ():
            buffer = torch.empty(0, dtype=torch.uint8, device=part.device).set_(part.untyped_storage())
            watched.append(
                (name, buffer, buffer.clone(), part.itemsize, part.shape, part.stride(), part.storage_offset())
            )
    yield
    for name, buffer, before, itemsize, shape, stride, offset in watched:
        if not torch.equal(buffer[: len(before)], before):
            changed = (buffer[: len(before)] != before).view(-1, itemsize).any(1)
            changed.as_strided(shape, stride, offset).fill_(False)
            if changed.any():
                place = int(changed.nonzero()[0]) - offset
                raise Fault("write", f"writes outside {name}, at {place} elements from its start")


def run(trial: Trial, case: Case) -> None:
    def marked(padding: float) -> Results:
        inputs = trial.inputs(padding=padding, guard=GUARD)
        with surroundings_watched(inputs), new_memory_marked():
            return trial.run(inputs)

    def difference(got: Results, other: Results, source: str = "") -> Fault | None:
        try:
            trial.require_same(got, other, source)
        except Fault as fault:
            return fault
        return None

    poisoned = marked(math.nan)
    if not (unwritten := difference(poisoned, trial.eager)):
        # A maximum or a comparison ignores NaN, but not a large number.
        if not difference(poisoned := marked(113), trial.eager):
            return
    clean = marked(0)
    if difference(marked(0), clean):
        raise Skip("the result changes from call to call, which `state` reports")
    if fault := difference(poisoned, clean, " as with zeros around the inputs"):
        if trial.plain != trial.call and difference(trial.eager, trial.eager_plain):
            raise Skip("the strides are misread, which `layout` reports")
        raise Fault("read", f"reads outside an input: {fault}", fault.evidence)
    if unwritten and isinstance(evidence := unwritten.evidence, Mismatch):
        result, usual = clean[evidence.name], trial.eager[evidence.name]
        marks = _marks(result) & ~_marks(usual)
        if marks.any():
            place = marks.nonzero()[0].tolist()
            message = f"{evidence.name}{place} is left unwritten, or is computed from memory that was never written"
            right = trial.expected.get(evidence.name, usual) if trial.spec.reference else usual
            raise Fault("unwritten", message, replace(evidence, expected=evidence.expected.with_values(right)))
    raise Skip("the result changes with torch's deterministic mode")


def _marks(result: torch.Tensor) -> torch.Tensor:
    if inexact(result):
        return widen(result).isnan()
    return result if result.dtype == torch.bool else result == torch.iinfo(result.dtype).max


def repro(script: Script, case: Case, failed: Failed) -> str:
    watched, marked = script.use(surroundings_watched), script.use(new_memory_marked)
    if failed.kind == "unwritten":
        assert isinstance(failed.evidence, Mismatch)
        name, marks = failed.evidence.name, script.use(_marks)
        return (
            f"with {marked}():\n    got = run(op, inputs())[{name!r}]\n"
            f"unwritten = {marks}(got) & ({script.tensor(failed.evidence.bound)} < float('inf'))\n"
            f"unwritten &= ~{marks}({script.tensor(failed.evidence.expected)})\n"
            "assert not unwritten.any(), f'never written: {unwritten.nonzero().tolist()}'"
        )
    return f"""\
for poison in (float("nan"), 113):
    poisoned = inputs(padding=poison, guard={GUARD})
    with {watched}(poisoned), {marked}():
        got = run(op, poisoned)
        expected = run(op, inputs(guard={GUARD}))
    {script.assertion(failed, "expected")}"""


CHECK = Check("memory", run, repro, needs=("dense", "layout"), on_each=always, group="result")
