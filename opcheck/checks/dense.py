"""dense: the op, run eagerly, against the reference in float64."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from opcheck.case import Call, Case
from opcheck.case.dense import dtype_name
from opcheck.checks.base import Check, Effort, Option
from opcheck.checks.selection import (
    example_apart,
    largest_call,
    largest_plain_calls,
    raggedest,
    with_a_spike,
    with_long_masks,
    with_other_indices,
)
from opcheck.compare import Results
from opcheck.compare.noise import is_half
from opcheck.compare.oracle import Comparison
from opcheck.inputs.edits import elements
from opcheck.inputs.magnitudes import with_the_examples_magnitudes
from opcheck.model.endings import MAY_BE_RANDOM, Fault, Outside, Skip
from opcheck.model.kinds import Kind, Wrong
from opcheck.model.outcome import Failed
from opcheck.model.raised import Origin, Raised
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.comparison import require_right
from opcheck.trial.precision import precisions
from opcheck.trial.trial import Trial
from opcheck.trial.unread import with_nan_where_unread

LARGEST_MEASURED = 2**19  # elements of an example whose sharpness is measured
EXAMPLES_FOR_A_ROUND = 50  # of four masks and one spike
_HALF_PRECISION = torch.float16, torch.bfloat16


class DenseFault(Kind):
    RANDOM = "random"  # and the reference is not


class DenseCheck(Check):
    name = "dense"
    rule = "the result must match the reference's, up to rounding"
    options = {
        "sharpness": Option(essential=True, counts=False),  # only measure how small an error would have failed
        "unread": Option(essential=True, counts=False),  # only plan a call with NaN where the reference does not read
    }

    def run(self, trial: Trial, case: Case) -> None:
        if trial.spec.reference is None:
            raise Skip("there is no reference")
        if trial.spec.stock:
            leave_out_what_torch_refuses(trial)
        if "sharpness" in case.options:
            _measure_sharpness(trial)
        elif "unread" in case.options:
            if not trial.random and (call := with_nan_where_unread(trial)) is not trial.call:
                trial.leads.append(Case(self.name, (call,)))
        else:
            judge(trial, trial.eager)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        return f"got = run(op, inputs())\n{script.assertion(failed)}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if not spec.reference or spec.stock:
            return
        if not effort.quick:
            rounds = effort.examples // EXAMPLES_FOR_A_ROUND
            masked = itertools.islice(with_long_masks(spec, calls), 4 * rounds)
            scaled = with_the_examples_magnitudes(spec, [*raggedest(calls), *largest_call(spec, calls)])
            spiked = itertools.islice(with_a_spike(spec, calls), rounds)
            yield from (Case(self.name, (call,)) for call in itertools.chain(masked, scaled, spiked))
            indexed = [call for call in with_other_indices(spec, calls) if elements(call) <= LARGEST_MEASURED]
            yield from (Case(self.name, (call,), {"unread": True}) for call in indexed)
        example, others = example_apart(spec, calls)
        for call in [*(call for call in example if elements(call) <= LARGEST_MEASURED), *largest_plain_calls(others)]:
            yield Case(self.name, (call,), {"sharpness": True})


def judge(trial: Trial, got: Results) -> None:
    """Hold results against the reference. One of torch's own ops may round to half precision between its steps."""
    try:
        require_right(trial, got)
    except Fault as fault:
        if fault.kind == Wrong.VALUES and trial.op_is_random:
            message = f"is random, and the reference is not: {fault}"
            raise Fault(DenseFault.RANDOM, message, fault.evidence, MAY_BE_RANDOM) from None
        has_half = any(tensor.dtype in _HALF_PRECISION for tensor in trial.call.tensors.values())
        if trial.spec.stock and has_half and _is_right_in_float32(trial):
            raise Skip("torch rounds to half precision along the way") from None
        raise


def _measure_sharpness(trial: Trial) -> None:
    for name, own in trial.own_names(trial.eager).items() if not trial.random else ():
        got = trial.eager[own]
        oracle = trial.oracle
        if got.dtype == torch.float32 and (limit := next((each for each in precisions(trial) if each.is_limit), None)):
            oracle = oracle.with_tolerance(limit.tolerance)
        if share := Comparison(oracle, name, got).sharpness():
            # A result in float32 is known no better than the inputs' half precision allows.
            dtypes = [tensor.dtype for tensor in trial.call.tensors.values() if is_half(tensor.dtype)]
            dtype = dtype_name(dtypes[0] if dtypes and not is_half(got.dtype) else got.dtype)
            trial.sharpness[dtype] = max(share, trial.sharpness.get(dtype, 0))


def leave_out_what_torch_refuses(trial: Trial) -> None:
    try:
        trial.eager_on_simplest_layouts  # noqa: B018
    except Exception as error:
        if Raised.of(error).origin in (Origin.CALL, Origin.STATEMENT):
            raise Outside("torch refuses the input") from error


def _is_right_in_float32(trial: Trial) -> bool:
    widened = {
        name: tensor.with_values(tensor.tensor().float())
        for name, tensor in trial.call.tensors.items()
        if tensor.dtype in _HALF_PRECISION
    }
    wider = Trial(trial.spec, trial.call.with_inputs(widened), trial.device)
    try:
        require_right(wider, wider.eager)
    except Exception:
        return False
    return True
