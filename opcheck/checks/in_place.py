"""in_place: the gradients of an op that writes to its inputs, and tells autograd so."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, CostlyCheck, Effort
from opcheck.checks.grad import GradCheck
from opcheck.checks.selection import raggedest, typical_calls
from opcheck.compat import is_write_to_a_leaf, lacks_backward, tree_map_only
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import changes_noted, tensors_in
from opcheck.trial.gradient_oracle import NO_BACKWARD
from opcheck.trial.trial import Trial

VARIED_CALLS = 4


class InPlaceCheck(CostlyCheck):
    name = "in_place"
    rule = "an op that works in place must give the reference's gradients"
    blocked_by = (*FORWARD, "schema", "grad")

    def suits(self, spec: Spec) -> bool:
        return bool(spec.reference) and not spec.stock and any(spec.tensors[name].grad for name in spec.mutated)

    def run(self, trial: Trial, case: Case) -> None:
        with changes_noted(trial.tensors(inputs := trial.inputs())) as written:
            trial.invoke(inputs)
        if not written:
            raise Skip("the op writes nothing on this call")
        own = Trial(_out_of_place(trial.spec), trial.call, trial.device)
        own.require_domain()
        try:
            GradCheck().run(own, Case("grad", case.calls))
        except RuntimeError as error:
            if lacks_backward(error) or is_write_to_a_leaf(error) or not getattr(error, "in_backward", False):
                raise Skip(NO_BACKWARD) from error
            _skip_if_autograd_refuses(error)
            raise

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        script.spec = _out_of_place(spec := script.spec)
        body = GradCheck().repro(script, Case("grad", case.calls), failed)
        script.spec = spec
        return f"global op\nop = {script.use(on_copies)}(op)\n{body}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        for call in [*typical_calls(spec, calls, VARIED_CALLS), *raggedest(calls)]:
            yield Case(self.name, (call,))


def _skip_if_autograd_refuses(error: RuntimeError) -> None:
    """An optimiser's step in plain torch overwrites what its own backward would need, and nobody asks for that."""
    if "modified by an inplace operation" in str(error):
        raise Skip(NO_BACKWARD) from error


def _out_of_place(spec: Spec) -> Spec:
    assert spec.reference is not None
    unwritten = spec.with_params({name: spec.tensors[name].but(mutated=False) for name in spec.mutated})
    return replace(unwritten, op=on_copies(spec.op), reference=on_copies(spec.reference), example=None)


def on_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """It returns the results, or else the copies. One whose change autograd has not recorded is detached."""

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        copies = [*tensors_in((args, kwargs)).values()]
        origins = [each.grad_fn for each in copies]
        results = [*tensors_in(function(*args, **kwargs)).values()] or copies
        return [each.detach() if any(each.grad_fn is origin for origin in origins) else each for each in results]

    return run
