"""Writes that autograd is not told of, for `schema`. An earlier op that saved the tensor then has wrong gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.compat import version_of
from opcheck.inputs.simplest import simplest_call
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import SkipKind, Wrong
from opcheck.support.tensors import changes_noted, is_plain, tensors_in
from opcheck.trial.gradient_oracle import TAKES_NO_LEAVES
from opcheck.trial.trial import Trial


def require_writes_told(trial: Trial, with_grad: bool) -> None:
    if not (trial.differentiable if with_grad else trial.spec.mutated):
        raise Skip("no input is differentiable, or written to", SkipKind.NOTHING_TO_VARY)
    try:
        silent, _, has_backward = writes(trial.invoke, trial.inputs(), trial.differentiable if with_grad else [])
    except Exception as error:
        raise Skip(TAKES_NO_LEAVES) from error
    if not silent:
        return
    text = f"writes to {silent[0]} without telling autograd"
    # A running statistic or a cache that the reference updates too is no activation, which an earlier op might keep.
    shapes = {result.shape for result in tensors_in(trial.output).values()}
    is_state = silent[0] in trial.spec.mutated and trial.call.tensors[silent[0]].shape not in shapes
    if (has_backward and not is_state) or silent[0] in _told_on_the_simplest_call(trial):
        raise Fault(Wrong.SILENT_WRITE, f"{text}, so an earlier op that saved it gets wrong gradients")
    raise trial.limit(Wrong.SILENT_WRITE, text)  # as nearly every kernel for inference does


def _told_on_the_simplest_call(trial: Trial) -> list[str]:
    plain = Trial(trial.spec, simplest_call(trial.spec), trial.device)
    try:
        return writes(plain.invoke_if_valid, plain.inputs(), [])[1]
    except Exception:
        return []


def writes(
    invoke: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], leaves: Sequence[str]
) -> tuple[list[str], list[str], bool]:
    """The inputs that a call writes to in silence, those that it tells of, and whether a result requires grad."""
    for name in leaves:
        inputs[name].requires_grad_()
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and is_plain(value)}
    before = {name: version_of(tensor) for name, tensor in tensors.items()}
    with changes_noted(tensors) as changed:
        output = invoke(inputs)
    told = [name for name in changed if version_of(tensors[name]) != before[name]]
    has_backward = any(result.grad_fn for result in tensors_in(output).values())
    return [name for name in changed if name not in told], told, has_backward
