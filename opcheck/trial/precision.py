"""Which coarser precisions may explain a wrong result. One counts only if the op shows it on ordinary values too."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from opcheck.case.dense import dtype_name
from opcheck.compare import Oracle
from opcheck.compare.formats import TF32, Coarser, coarser_formats
from opcheck.compare.oracle import Comparison
from opcheck.compat.triton.compiles import has_built_a_tf32_kernel
from opcheck.inputs.edits import elements, jittered, refilled
from opcheck.inputs.simplest import simplest_call
from opcheck.model.endings import Fault
from opcheck.model.kinds import Wrong
from opcheck.model.outcome import Drift, Imprecise
from opcheck.model.spec import Spec, Tolerance
from opcheck.support.interpreter import is_interpreted
from opcheck.support.tensors import inexact
from opcheck.support.text import percent
from opcheck.trial import usage
from opcheck.trial.slices import SLICE_ELEMENTS
from opcheck.trial.trial import Trial

TF32_LIMIT = "float32 is right only to about the precision of TF32"

_known_limits: weakref.WeakKeyDictionary[Spec, str] = weakref.WeakKeyDictionary()  # the last that an op has needed


@dataclass(frozen=True)
class Precision:
    tolerance: Tolerance
    message: str
    is_limit: bool = False


def compare(
    trial: Trial,
    oracle: Oracle,
    name: str,
    got: torch.Tensor,
    other: torch.Tensor | None = None,
    label: str = "",
    source: str = "",
) -> bool:
    """As `Oracle.compare`, but an error that a coarser precision explains is named for what it is."""

    def require_right(precision: Precision | None) -> bool:
        judge = oracle.with_tolerance(precision.tolerance) if precision else oracle
        decided = judge.compare(name, got, other, label, source)
        if precision and precision.is_limit:
            trial.limits.append(precision.message)
            _known_limits[trial.spec] = precision.message
        return decided

    def coarser() -> Iterator[Precision]:
        return precisions(trial, oracle.trusted.gradients and oracle.trusted.steps.has_product)

    if oracle.is_plainly_right(name, got, other):  # the usual case, of which the parent need not be told
        return True
    with usage.judging():
        # Failing by the dtypes' own precision takes dozens of runs, and would only show the same limit again.
        known = _known_limits.get(trial.spec)
        if known and (first := next(coarser(), None)) and first.is_limit and first.message == known:
            with contextlib.suppress(Fault):
                return require_right(first)
        try:
            return require_right(None)
        except Fault as error:
            fault = error
        for precision in coarser():
            try:
                decided = require_right(precision)
            except Fault:
                continue
            if precision.is_limit:
                return decided
            mismatch = fault.evidence
            evidence = Imprecise(mismatch.name, mismatch.got, mismatch.expected, mismatch.bound, precision.tolerance)
            if not isinstance(mismatch, Drift):
                raise Fault(Wrong.PRECISION, f"{precision.message}\n{fault}", evidence)
        raise fault


def precisions(trial: Trial, is_backward_of_a_product: bool = False) -> Iterator[Precision]:
    """It is lazy, since measuring a format takes many runs of the reference."""
    spec, tolerance = trial.spec, trial.spec.tolerance
    dtypes = [tensor.dtype for tensor in trial.call.tensors.values() if inexact(tensor.dtype)]
    if tolerance.operands or spec.stock:
        return
    on_gpu = trial.device.startswith("cuda")
    if any(dtype.itemsize == 1 for dtype in dtypes) and tolerance.accumulator == torch.float32:
        message = "adds up float8 products in fewer bits than float32 has, as tensor cores do"
        yield Precision(replace(tolerance, accumulator=torch.float16), message, is_limit=spec.inferred and on_gpu)
    # Triton and cuDNN multiply float32 in TF32 by default, and only the author of a written spec has promised more.
    may_have_limit = spec.inferred and all(dtype.itemsize >= 4 for dtype in dtypes) and not is_interpreted()
    tf32 = Precision(replace(tolerance, operands=TF32), TF32_LIMIT, is_limit=True)
    # A backward may use it, and the forward not. And a sum over many products may hide it on ordinary values.
    if may_have_limit and on_gpu and (is_backward_of_a_product or not spec.reference or has_built_a_tf32_kernel()):
        yield tf32
    dtype_of_each = tuple((name, tensor.dtype) for name, tensor in trial.call.tensors.items())
    coarser = _format_on_plain_calls(spec, trial.device, dtype_of_each)
    if not coarser and may_have_limit and on_gpu:  # a library may use it at some sizes only
        coarser = _format_shown(Trial(spec, refilled(spec, trial.simplest_layouts), trial.device))
    if coarser and coarser.operands is None:
        yield _of_another_formula(trial)
    elif coarser and coarser.operands:
        # A GPU kernel may use a product where its reference multiplies and sums.
        if coarser.operands == TF32 and may_have_limit and (coarser.in_a_product or on_gpu):
            yield tf32
        name = "TF32 or float16" if coarser.operands == TF32 else dtype_name(coarser.operands)
        message = f"is off by {percent(coarser.error)} on ordinary values, as if it computed in {name}"
        yield Precision(replace(tolerance, operands=coarser.operands), message)


def _of_another_formula(trial: Trial) -> Precision:
    """As `(m - g) * beta + g` is for `m * beta + g * (1 - beta)`. It is as good in all, but not in each element."""
    trusted, tolerance = trial.oracle.trusted, trial.spec.tolerance
    tolerance = replace(tolerance, atol=tolerance.atol + 2 * trusted.unit * trusted.peak)
    return Precision(tolerance, "is less precise than the reference where large inputs cancel", is_limit=True)


@functools.lru_cache(maxsize=16)
def _format_on_plain_calls(spec: Spec, device: str, dtypes: tuple[tuple[str, torch.dtype], ...]) -> Coarser | None:
    """The simplest call may be too small to show a format. The example then has the sizes that the op is made for."""
    calls = [simplest_call(spec)]
    if spec.example and elements(spec.example) <= SLICE_ELEMENTS:
        calls.append(refilled(spec, spec.example))
    for call in calls:
        for name, dtype in dtypes:
            if tensor := call.tensors.get(name):
                call = call.with_inputs({name: tensor.with_values(tensor.tensor().to(dtype))})
        if coarser := _format_shown(Trial(spec, call, device)):
            return coarser
    return None


def _format_shown(trial: Trial) -> Coarser | None:
    spec, call = trial.spec, trial.call
    floats = [name for name, tensor in call.tensors.items() if tensor.dtype.is_floating_point]
    with contextlib.suppress(Exception):  # then the call shows nothing, and the failure at hand stands
        if spec.reference and any(result.numel() > SLICE_ELEMENTS for result in trial.expected.values()):
            return None
        nearby = Trial(spec, jittered(spec, call, floats, seed=0), trial.device)
        for name in trial.expected if spec.reference else ():
            if formats := coarser_formats(_comparison(trial, name), functools.partial(_comparison, nearby, name)):
                # On ordinary values, int8 errs much as bfloat16 does. Beside an outlier it loses all the others.
                harder = Trial(spec, refilled(spec, call, "outlier"), trial.device)
                right = (each for each in formats if each.operands and _is_right_in(each.operands, harder, name))
                return next(right, formats[0])
    return None


def _is_right_in(operands: torch.dtype, trial: Trial, name: str) -> bool:
    try:
        got = _comparison(trial, name).got
        trial.oracle.with_tolerance(replace(trial.spec.tolerance, operands=operands)).compare(name, got)
    except Exception:
        return False
    return True


def _comparison(trial: Trial, name: str) -> Comparison:
    trial.require_domain()
    return Comparison(trial.oracle, name, trial.eager[trial.own_names(trial.eager)[name]])
