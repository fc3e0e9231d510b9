"""Searching around one call of each module that was replaced, as `opcheck.check` does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from opcheck.case import CONTIGUOUS, Call, Dense, Layout
from opcheck.engine import Settings, run_spec
from opcheck.engine.draws import fixed_calls
from opcheck.errors import UsageError
from opcheck.infer import infer
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Finding, Limit, Run, Tally
from opcheck.model.kinds import Family, Wrong
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.report.text import headline
from opcheck.suites.model.judge import TOLERANCE, Pair
from opcheck.support.tensors import inexact
from opcheck.workers.limits import OutOfTime

# A model's activations are ordinary numbers, and its dtype is chosen.
VALUES = ("normal", "positive", "zeros", "integers", "counting")
LAYOUTS = ("transposed", "permuted", "padded", "offset")
OTHER_SIZES = "other sizes of modules that are given a cache or a mask"


def other_inputs_of(pair: Pair) -> str:
    return f"other inputs of {pair.visit.name or 'the model'}"


def search_around(pair: Pair, settings: Settings, run: Run) -> Finding | None:
    """The worst finding. The rest of what the search has learnt goes into the run."""
    modules = pair.functions(incoming=False)
    # As mere functions, their weights are neither varied nor differentiated. Each further worker would need a copy.
    op, reference = [each.forward for each in modules] if pair.has_large_parameters else modules
    settings = replace(settings, jobs=1) if pair.has_large_parameters else settings
    dtypes = [tensor.dtype for tensor in pair.tensors.values() if inexact(tensor)][:1]
    no_grad = [name for name, param in pair.spec.tensors.items() if not param.grad]
    overrides = Overrides(
        dtypes=dtypes,
        values=VALUES,
        min_size=1,
        no_grad=no_grad,
        fixed=[*pair.tensors],
        tolerance=TOLERANCE,
        name=pair.title,
    )
    scope = min(settings.scope, Scope.BEYOND, key=lambda each: each.distance)
    settings = replace(settings, device=pair.device, scope=scope, compile=False)
    try:
        spec = infer(Example.of(op, (), pair.tensors, reference), overrides, settings).spec
        keeps_its_sizes = pair.has_fixed_sizes and scope is Scope.BEYOND
        found = run_spec(spec, settings, calls=_at_its_own_sizes(spec, settings.seed) if keeps_its_sizes else None)
    except (UsageError, OutOfTime) as error:
        run.left_out.append(other_inputs_of(pair))
        why = str(error).partition("\n")[0] if isinstance(error, UsageError) else "its time ran out"
        run.notes.append(f"The search around {pair.title} could not begin: {why}")
        return None
    if not found.findings and (found.cut_short or not found.ok):
        run.left_out.append(f"some {other_inputs_of(pair)}")
    if keeps_its_sizes and OTHER_SIZES not in run.left_out:
        run.left_out.append(OTHER_SIZES)
    run.interrupted |= found.interrupted
    run.coverage.merge(found.coverage)
    run.assumptions += found.assumptions
    for check, tally in found.tallies.items():
        run.tallies.setdefault(check, Tally()).passed += tally.passed
    for limit in [*found.limits, *(_as_limit(each) for each in found.findings if _is_harmless(each))]:
        run.add_limit(limit)
    worst = next((each for each in found.findings if not _is_harmless(each)), None)
    return worst and replace(worst, module=pair.visit.name)


def _at_its_own_sizes(spec: Spec, seed: int) -> Iterator[Call]:
    """The example, in other layouts, and with other values."""
    calls = iter(fixed_calls(spec, Scope.VALUES, seed))
    yield (example := next(calls))
    for (name, tensor), layout in itertools.product(example.tensors.items(), LAYOUTS):
        if isinstance(tensor, Dense) and layout in spec.tensors[name].usable_layouts:
            if (other := Layout.named(layout, len(tensor.shape))) not in (CONTIGUOUS, tensor.layout):
                yield example.with_inputs({name: tensor.with_layout(other)})
    yield from calls


def _is_harmless(finding: Finding) -> bool:
    """In a model: an exception on a layout or a rank that it never makes, or a write that nothing there minds."""
    needs_no_other_size = finding.families is not None and (
        Family.SIZE not in finding.families or "dimensions" in finding.when
    )
    raises_elsewhere = finding.failure.raised is not None and not finding.failure.fatal and needs_no_other_size
    return raises_elsewhere or finding.failure.kind in (Wrong.MUTATION, Wrong.SILENT_WRITE)


def _as_limit(finding: Finding) -> Limit:
    return Limit(finding.op, finding.check, f"{headline(finding)}. That does no harm in this model")
