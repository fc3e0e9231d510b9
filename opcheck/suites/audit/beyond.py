"""The widest scope: the engine's own search over sizes, layouts and dtypes, around a small example of the problem."""

from __future__ import annotations

from dataclasses import replace

from opcheck.case import Dense
from opcheck.compat import tree_map_only
from opcheck.domain import Size, Tensor
from opcheck.engine import Settings, run_spec
from opcheck.errors import UsageError
from opcheck.infer import as_given, infer
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.inputs.simplest import simplest_call
from opcheck.model.findings import Run
from opcheck.model.kinds import Gap
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.source.spec_file import domain_lines
from opcheck.suites.audit.base import pair_of
from opcheck.suites.audit.facts import Facts
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats import format_of
from opcheck.suites.audit.formats.definitions import Defined
from opcheck.suites.audit.formats.gpu_mode import GpuMode
from opcheck.suites.audit.formats.kernelbench import KernelBench

# Extreme values have been tried at the problem's own size. Here their faults would get too far a scope.
ORDINARY_VALUES = ("normal", "positive", "negative", "integers")
# KernelBench asks for a forward under no_grad, and for nothing else.
NOT_ASKED_FOR = ("grad", "modes", "fake", "sparse", "graph", "transforms", "lists", "in_place")
MOST_DECLARED = 2**17  # elements of a definition's tensor at small sizes; past that, only its own inputs are drawn
MOST_PARAMETERS = 2**27  # each new worker builds both models, which past this takes seconds
MOST_PARAMETERS_ON_CPU = 2**14


def search_beyond(run: Run, known: Facts, settings: Settings) -> None:
    """Add what the search finds to a solution's run."""
    assert run.spec is not None
    skip = (*NOT_ASKED_FOR, "scale") if known.can_be_smaller else NOT_ASKED_FOR
    pair = pair_of(run.spec)
    if {*settings.checks} <= {*skip} or (format_of(pair.problem) is GpuMode and not known.is_random):
        return
    if known.example is None:
        run.notes.append("Other shapes were not searched, since the problem's inputs cannot be made small.")
        return
    if known.parameters > MOST_PARAMETERS:
        run.notes.append(f"Other shapes were not searched, since the model has {known.parameters:,} parameters.")
        return
    inputs = tree_map_only(Dense, lambda each: each.build("cpu"), known.example)  # so that no lane starts a GPU
    example = Example.of(run.spec.op, (), inputs, run.spec.reference)
    overrides = Overrides(values=ORDINARY_VALUES, min_size=1, no_grad=[*example.tensors], skip=skip, name=run.op)
    try:
        if format_of(pair.problem) is KernelBench and settings.scope.includes(Scope.BEYOND):
            spec = infer(example, overrides, settings).spec
            if known.parameters > MOST_PARAMETERS_ON_CPU:  # then a call with small inputs is no small call
                spec = replace(spec, reference_runs_on_cpu=False)
        elif declared := _declared(pair, known, example):
            spec = overrides.applied(declared)
        elif known.is_random:
            spec, settings = as_given(example, overrides, settings).spec, replace(settings, scope=Scope.EXAMPLE)
        else:
            return
    except UsageError as error:
        run.notes.append(f"Other shapes were not searched, since {error}")
        if known.is_random:
            run.gap, run.unchecked = Gap.NOTHING_COMPARED, f"the problem is random, and {error}"
        return
    found = run_spec(spec, replace(settings, scope=min(settings.scope, Scope.BEYOND, key=lambda each: each.distance)))
    for finding in found.findings:
        if known.can_be_smaller or finding.scope is Scope.EXTREME:  # the search's example is then not the problem's
            finding.scope = Scope.BEYOND
    run.assumptions += found.assumptions
    run.findings += found.findings
    if run.findings:
        run.gap, run.unchecked = None, ""
    elif found.unchecked:
        run.gap, run.unchecked = found.gap, found.unchecked
    run.interrupted, run.cut_short = found.interrupted, found.cut_short and bool(settings.time_budget)
    run.left_out += found.left_out
    run.tallies |= found.tallies
    # Inference's notes would only say that the constructor has fixed some sizes.
    run.notes += [note for note in found.notes if note not in run.notes]
    run.coverage, run.sharpness, run.domain = found.coverage, found.sharpness, domain_lines(spec)
    for limit in found.limits:
        run.add_limit(limit)


def _declared(pair: Pair, known: Facts, example: Example) -> Spec | None:
    """A definition states its axes, so nothing is inferred. It takes inputs that are all plain random floats."""
    problem, workload = format_of(pair.problem)(pair), known.main.workload
    if (
        not isinstance(problem, Defined)
        or known.is_random
        or not known.other_sizes
        or problem.has_made_inputs(workload)
    ):
        return None
    sizes = {name: Size(name, example=min(size, 8) or 1, min=1) for name, size in problem.variables(workload).items()}
    axes = {name: each["value"] for name, each in problem.definition["axes"].items() if each["type"] == "const"} | sizes
    params = {}
    for name, tensor in example.tensors.items():
        dims = problem.definition["inputs"][name]["shape"] or ()
        if problem.shaping(name) or not tensor.is_floating_point() or any(dim not in axes for dim in dims):
            return None
        params[name] = Tensor(*(axes[dim] for dim in dims), dtype=tensor.dtype, layouts=["contiguous"])
    spec = example.spec(params, inferred=True, tolerance=example.tolerance)
    plain = max((tensor.numel for tensor in simplest_call(spec).tensors.values()), default=0)
    fits = plain <= MOST_DECLARED and not problem.definition.get("constraints") and spec.sizes.keys() == sizes.keys()
    return replace(spec, max_elements=max(spec.max_elements, 4 * plain)) if fits else None
