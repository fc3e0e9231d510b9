"""dense: the op, run eagerly, against the reference in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from opcheck.case import Call, Case
from opcheck.case.dense import dtype_name
from opcheck.checks import advice
from opcheck.checks.advice import Advice
from opcheck.checks.base import Effort, Failure, Option, ResultCheck, RunCase
from opcheck.checks.selection import example_apart, largest_plain_calls
from opcheck.compare import Results
from opcheck.compare.noise import is_half
from opcheck.compare.oracle import Comparison
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.endings import Fault, Outside, Skip
from opcheck.model.findings import Condition
from opcheck.model.kinds import Kind, Wrong
from opcheck.model.outcome import Failed, Imprecise, Passed
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.comparison import require_right
from opcheck.trial.precision import precisions
from opcheck.trial.trial import Trial

_HALF_PRECISION = torch.float16, torch.bfloat16


class DenseFault(Kind):
    RANDOM = "random"  # and the reference is not


class DenseCheck(ResultCheck):
    name = "dense"
    options = {"sharpness": Option(essential=True)}  # only measure how small an error would have failed
    screens_calls = True

    def run(self, trial: Trial, case: Case) -> None:
        if trial.spec.reference is None:
            raise Skip("there is no reference")
        if trial.spec.stock:
            leave_out_what_torch_refuses(trial)
        if "sharpness" in case.options:
            _measure_sharpness(trial)
        else:
            judge(trial, trial.eager)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        return f"got = run(op, inputs())\n{script.assertion(failed)}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if spec.reference and not spec.stock:
            example, others = example_apart(spec, calls)
            for call in [*largest_plain_calls(example), *largest_plain_calls(others)]:
                yield Case(self.name, (call,), {"sharpness": True})

    def counts_as_pass(self, case: Case) -> bool:
        return "sharpness" not in case.options

    def compares_results(self, spec: Spec) -> bool:
        return spec.reference is not None

    def diagnose(self, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        return deeper_cause(case, failed, run)

    def refine(self, spec: Spec, case: Case, run: RunCase) -> Failure | None:
        """A wrong result that needs a layout, even at its smallest, belongs to `layout`."""
        as_layout = Case("layout", case.calls)
        outcome = run(as_layout)
        if not isinstance(outcome, Failed):
            return None
        contiguous = case.with_calls(with_simplest_layouts(spec, case.call))
        return (as_layout, outcome) if isinstance(run(contiguous), Passed) else None

    def advice(self, spec: Spec, case: Case, failed: Failed, conditions: Sequence[Condition]) -> Iterator[Advice]:
        if failed.raised and not failed.fatal:
            yield from advice.on_refusal(spec, failed.raised, conditions)
        elif failed.kind == DenseFault.RANDOM:
            yield advice.declare(spec, "If the op is meant to be random", "random", True)
        elif isinstance(failed.evidence, Imprecise):
            yield advice.on_precision(spec, failed.evidence.tolerance)


def deeper_cause(case: Case, failed: Failed, run: RunCase) -> Failure | None:
    """A wrong result may come from an invalid sparse tensor, stray memory, a race or state. Their checks say so."""
    if failed.fatal or failed.raised:
        return as_check("sparse", case, run)
    found = as_check("sparse", case, run) or as_check("memory", case, run)
    return found or as_race(case, run) or as_check("state", case, run)


def as_check(name: str, case: Case, run: RunCase, **options: bool) -> Failure | None:
    """A check that only runs into an exception or a crash has nothing to add."""
    candidate = Case(name, (case.call,), options)
    outcome = run(candidate)
    return (candidate, outcome) if isinstance(outcome, Failed) and not outcome.fatal and not outcome.raised else None


def as_race(case: Case, run: RunCase) -> Failure | None:
    """State makes repeats differ too, but in the same way in every fresh process."""
    if not as_check("race", case, run):
        return None
    one, other = (as_check("race", case, run, persistent=True) for _ in range(2))
    return one if one and other and one[1] != other[1] else None


def judge(trial: Trial, got: Results) -> None:
    """Hold results against the reference. One of torch's own ops may round to half precision between its steps."""
    try:
        require_right(trial, got)
    except Fault as fault:
        if fault.kind == Wrong.VALUES and trial.random:
            raise Fault(DenseFault.RANDOM, f"is random, and the reference is not: {fault}", fault.evidence) from None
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
        if Raised.of(error).by_torch:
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
