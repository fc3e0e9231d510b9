"""transforms: under autocast, checkpointing, vmap, a second derivative and torch.export.

A silently wrong value or first gradient is a finding. Few ops promise more, so anything else is a limit.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import FORWARD, CostlyCheck, Effort, Needs, Option
from opcheck.checks.compile import COMPILING
from opcheck.checks.other_values import with_other_values, writable
from opcheck.checks.selection import typical_calls
from opcheck.checks.with_gradients import WITH_GRADIENTS
from opcheck.compare import Results
from opcheck.compat import tree_map_only
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Family, Kind, SkipKind, Wrong
from opcheck.model.outcome import Failed, Mismatch
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import changes_noted, inexact, tensors_in, widen
from opcheck.trial.backward import attached, gradients_of, incoming_gradient, reached
from opcheck.trial.comparison import outline_of, require_outline, require_same
from opcheck.trial.gradient_oracle import gradient_comparer, usual_gradients
from opcheck.trial.trial import Trial, differentiable

SAMPLES = 3  # in a batch under vmap
ROUNDINGS_UNDER_AUTOCAST = 4  # times what it does to the reference
SECOND_DERIVATIVE_SHARE = 0.1
Forward = Callable[[dict[str, Any]], Any]


class TransformFault(Kind):
    SECOND_DERIVATIVE = "second derivative"


class TransformsCheck(CostlyCheck):
    name = "transforms"
    rule = "the op must stay right under autocast, checkpointing, vmap and export"
    blocked_by = (*FORWARD, "schema", "modes", "fake", "grad", "state")
    options = {
        "under": Option("", ("autocast", "checkpoint", "vmap", "second derivative", "export"), essential=True),
        "grad": WITH_GRADIENTS,
        "last": Option("the batch is the last dimension", family=Family.LAYOUT),
        "one": Option("only the first argument is batched"),
    }

    def run(self, trial: Trial, case: Case) -> None:
        if trial.random:
            raise Skip("the op is random", SkipKind.RANDOM)
        _RUNS[str(case.options.get("under", "autocast"))](trial, case)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        spec, under = script.spec, case.options.get("under", "autocast")
        leaves, forward = differentiable(spec, case.call), "lambda given: invoke(op, given)"
        if under == "vmap":
            makers = [script.inputs(f"sample_{i}", call) for i, call in enumerate(_samples(spec, case, script.device))]
            arguments = f"{forward}, [{'(), '.join(makers)}()], {_batched(spec, case, script.device)!r}, {_dim(case)}"
            return f"""\
for make, output in zip([{", ".join(makers)}], {script.use(vmapped)}({arguments})):
    got, expected = outcome(output, make()), run(op, make())
    {script.assertion(failed, "expected", any_shape=True)}"""
        if under == "second derivative":
            return (
                f"got = {script.use(second_derivatives)}({forward}, inputs(), {leaves!r})\n{script.assertion(failed)}"
            )
        if under == "export":
            traced = script.inputs("traced_inputs", with_other_values(spec, case.call, script.device, 1))
            output = f"{script.use(exported)}({forward}, {traced}(), {[*case.call.tensors]!r})(given := inputs())"
            return (
                f"got, expected = outcome({output}, given), run(op, inputs())\n{script.assertion(failed, 'expected')}"
            )
        function = f"{script.use(checkpointed)}(op)"
        if under == "autocast":
            function = f"{script.use(under_autocast)}(op, {script.device!r})"
        run = "run({}, inputs())"
        if under == "checkpoint" or "grad" in case.options:
            run = f"{script.use(gradients_of)}(lambda given: invoke({{}}, given), inputs(), {leaves!r})"
        return f"expected = {run.format('op')}\ngot = {run.format(function)}\n{script.assertion(failed, 'expected')}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if spec.stock or effort.quick:
            raise Skip("the effort is quick" if effort.quick else "torch tests these itself")
        plain = [with_simplest_layouts(spec, call) for call in typical_calls(spec, calls, 0)]
        is_dense = [all(isinstance(tensor, Dense) for tensor in call.tensors.values()) for call in plain]
        for call in plain if all(is_dense) else ():
            cases: list[dict[str, Any]] = []
            if spec.reference and not spec.autocast:
                cases += [{"under": "autocast"}, {"under": "autocast", "grad": True}]
            if call is plain[-1] and not spec.mutated:
                cases += [{"under": "checkpoint"}, {"under": "second derivative"}]
                cases += [{"under": "vmap", **more} for more in ({}, {"last": True}, {"one": True})]
                cases += [{"under": "export"}] * bool(effort.graphs)
            yield from (Case(self.name, (call,), options) for options in cases)

    def needs(self, spec: Spec, case: Case) -> Needs:
        return COMPILING if case.options.get("under") == "export" else Needs(builds=2.0)


@contextlib.contextmanager
def _raising_is_a_limit(text: str) -> Iterator[None]:
    """Also with `strict`, since no kernel has promised to work under a transform."""
    try:
        yield
    except (Fault, Skip):
        raise
    except Exception as error:
        if Raised.of(error).is_device_error:
            raise
        raise Skip(f"{text}: it raises an exception", SkipKind.LIMIT) from error


@contextlib.contextmanager
def _if_the_reference_can(trial: Trial) -> Iterator[Forward]:
    try:
        yield trial.invoke_reference if trial.spec.reference else lambda _: torch.zeros(())
    except Exception as error:
        raise Skip("the reference does not work under that transform either") from error


def _require_same_but_for_dtypes(trial: Trial, got: Results, under: str) -> None:
    try:
        require_same(trial, got, trial.eager, f" as without {under}")
    except Fault as fault:
        if fault.kind == Wrong.DTYPE:
            raise Skip(f"returns another dtype under {under}", SkipKind.LIMIT) from None
        raise


# Autocast.


def under_autocast(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            return function(*args, **kwargs)

    return run


def _autocast(trial: Trial, case: Case) -> None:
    """An op may work in bfloat16 there. It may not lose much more than rounding its inputs or the reference does."""
    assert trial.spec.reference is not None

    def measured(function: Any, **options: Any) -> Results:
        inputs = trial.inputs(**options)
        if "grad" in case.options:
            return gradients_of(lambda given: trial.invoke(given, function), inputs, trial.differentiable)
        return trial.run(inputs, function)

    usual = usual_gradients(trial)[0] if "grad" in case.options else trial.eager
    with _raising_is_a_limit("does not work under autocast"):
        got = measured(under_autocast(trial.spec.op, trial.device))
    if outline_of(got) == outline_of(usual) and all(torch.equal(widen(got[n]), widen(usual[n])) for n in got):
        return
    require_outline({name: t.to(usual.get(name, t).dtype) for name, t in got.items()}, outline_of(usual), " as usual")
    with _if_the_reference_can(trial):
        theirs = measured(trial.spec.reference), measured(under_autocast(trial.spec.reference, trial.device))
        shaken = [measured(None, transform=functools.partial(_off_by_a_rounding, seed)) for seed in range(4)]
    for plain, cast, (own, value) in zip(theirs[0].values(), theirs[1].values(), usual.items()):
        if inexact(value) and value.numel() and plain.shape == cast.shape:
            moves = [_distance(plain, cast), *(_distance(value, each[own]) for each in shaken)]
            bound = ROUNDINGS_UNDER_AUTOCAST * (max(moves) + 2**-8 * _distance(value, torch.zeros_like(value)))
            if (error := _distance(value, got[own])) > bound:
                evidence = Mismatch(own, *map(Dense.of, (got[own], value, torch.full(value.shape, bound))))
                message = f"{own} is off by up to {error:.2g} under autocast, where bfloat16 explains {bound:.2g}"
                raise Fault(Wrong.VALUES, message, evidence)
            if got[own].dtype not in (value.dtype, cast.dtype):
                trial.limits.append("returns another dtype than the reference under autocast")


def _off_by_a_rounding(seed: int, values: torch.Tensor) -> torch.Tensor:
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed)).to(values.device) - 0.5
    return (widen(values) * (1 + noise * 2**-6)).to(values.dtype)


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest, over the elements of `one` that are finite."""
    distances = (widen(one) - widen(other)).abs().nan_to_num(torch.inf, torch.inf)
    return float(distances.masked_fill(~widen(one).isfinite(), 0).max())


# Activation checkpointing.


def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(lambda: function(*args, **kwargs), use_reentrant=False)

    return run


def _checkpoint(trial: Trial, case: Case) -> None:
    require_as_usual, function = gradient_comparer(trial, " as without checkpointing"), checkpointed(trial.spec.op)
    inputs = trial.inputs()
    with changes_noted(trial.tensors(inputs)) as written:
        attached(trial.invoke, inputs, trial.differentiable)
    if written:  # and so its second run would get other values
        raise Skip("the op writes to an input, which `schema` reports")
    with _raising_is_a_limit("does not work under activation checkpointing"):
        got = gradients_of(lambda given: trial.invoke(given, function), trial.inputs(), trial.differentiable)
    require_as_usual(got)


# vmap.


def vmapped(forward: Forward, samples: Sequence[dict[str, Any]], names: Sequence[str], dim: int) -> list[Any]:
    """The output for each sample. The samples differ only in the inputs that are named."""
    batches = [torch.stack([sample[name] for sample in samples], dim) for name in names]
    output = torch.vmap(lambda *tensors: forward(samples[0] | dict(zip(names, tensors))), in_dims=dim)(*batches)
    return [tree_map_only(torch.Tensor, operator.itemgetter(index), output) for index in range(len(samples))]


def _dim(case: Case) -> int:
    return -1 if "last" in case.options else 0


def _batched(spec: Spec, case: Case, device: str) -> list[str]:
    floats = [name for name in writable(spec, case.call, device) if inexact(case.call.tensors[name].dtype)]
    return floats[: 1 if "one" in case.options else None]


def _samples(spec: Spec, case: Case, device: str) -> list[Call]:
    others = (with_other_values(spec, case.call, device, seed) for seed in range(1, SAMPLES))
    names = _batched(spec, case, device)
    return [case.call, *(case.call.with_inputs({name: other.inputs[name] for name in names}) for other in others)]


def _vmap(trial: Trial, case: Case) -> None:
    if not (names := _batched(trial.spec, case, trial.device)):
        raise Skip("no input can be batched")
    trials = [Trial(trial.spec, call, trial.device) for call in _samples(trial.spec, case, trial.device)]
    with _if_the_reference_can(trial) as reference:
        vmapped(reference, [each.inputs() for each in trials], names, _dim(case))
    with _raising_is_a_limit("does not work under vmap"):
        outputs = vmapped(trial.invoke, [each.inputs() for each in trials], names, _dim(case))
    for each, output in zip(trials, outputs):
        _require_same_but_for_dtypes(each, each.results(output, each.inputs()), "vmap")


# A second derivative.


def second_derivatives(forward: Forward, inputs: dict[str, Any], leaves: Sequence[str]) -> dict[str, torch.Tensor]:
    """The gradients of a weighted sum of the gradients. What autograd has lost track of counts as zeros."""
    wanted = [inputs[name].requires_grad_() for name in leaves]
    found: Any = tensors_in(forward(inputs)).values()
    for create_graph in (True, False):
        sources = [each for each in found if each.requires_grad]
        seeds = [incoming_gradient(each, "contiguous") for each in sources]
        found = [torch.zeros_like(each) for each in wanted]
        if sources:
            found = torch.autograd.grad(sources, wanted, seeds, create_graph=create_graph, materialize_grads=True)
    return {f"second derivative in {name}": each.detach().cpu() for name, each in zip(leaves, found)}


def _second_derivative(trial: Trial, case: Case) -> None:
    first = usual_gradients(trial)[0]
    if trial.spec.reference is None:
        raise Skip("there is no reference")
    leaves = reached(trial.invoke, trial.inputs(), trial.differentiable)
    with _if_the_reference_can(trial) as reference:
        expected = second_derivatives(reference, trial.inputs(), leaves)
    with _raising_is_a_limit("has no second derivative"):
        got = second_derivatives(trial.invoke, trial.inputs(), leaves)
    noise = sum(float(widen(each).norm()) for each in first.values()) / 100
    for name, value in expected.items():
        bound = SECOND_DERIVATIVE_SHARE * float(widen(value).norm()) + noise
        if (widen(got[name]) - widen(value)).norm() > bound:
            gives = "wrong values" if got[name].any() else "zeros"
            message = f"does not support a second derivative: it gives {gives}, and raises no error"
            if not trial.spec.strict:
                raise Skip(message, SkipKind.LIMIT)
            bounds = torch.full(value.shape, bound / value.numel() ** 0.5)
            raise Fault(
                TransformFault.SECOND_DERIVATIVE, message, Mismatch(name, *map(Dense.of, (got[name], value, bounds)))
            )


# torch.export.


def exported(forward: Forward, inputs: dict[str, Any], names: Sequence[str]) -> Forward:
    class Program(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            return forward(inputs | dict(zip(names, tensors)))

    program = torch.export.export(Program(), tuple(inputs[name] for name in names)).module()
    return lambda given: program(*(given[name] for name in names))


def _export(trial: Trial, case: Case) -> None:
    """It is traced on other values, in case it keeps any."""
    other = Trial(trial.spec, with_other_values(trial.spec, trial.call, trial.device, 1), trial.device)
    other.require_domain()
    with _raising_is_a_limit("does not work under torch.export"):
        output = exported(trial.invoke, other.inputs(), [*trial.call.tensors])(inputs := trial.inputs())
    _require_same_but_for_dtypes(trial, trial.results(output, inputs), "torch.export")


_RUNS = {
    "autocast": _autocast,
    "checkpoint": _checkpoint,
    "vmap": _vmap,
    "second derivative": _second_derivative,
    "export": _export,
}
