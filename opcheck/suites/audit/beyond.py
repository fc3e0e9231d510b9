"""The widest scope: the engine's own search over sizes, layouts and dtypes, around a small example of the problem."""

from __future__ import annotations

from opcheck.case import Dense
from opcheck.engine import Settings, run_spec
from opcheck.errors import UsageError
from opcheck.infer import infer
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Run
from opcheck.model.scope import Scope
from opcheck.source.spec_file import domain_lines
from opcheck.suites.audit.facts import Facts

# Extreme values have been tried at the problem's own size. Here their faults would get too far a scope.
ORDINARY_VALUES = ("normal", "positive", "negative", "integers")
# KernelBench asks for a forward under no_grad, and for nothing else.
NOT_ASKED_FOR = ("grad", "modes", "fake", "sparse", "graph")
MOST_PARAMETERS = 2**27  # each new worker builds both models, which past this takes seconds


def search_beyond(run: Run, known: Facts, settings: Settings) -> None:
    """Add what the search finds to a solution's run."""
    assert run.spec is not None
    skip = (*NOT_ASKED_FOR, "scale") if known.can_be_smaller else NOT_ASKED_FOR
    overrides = Overrides(values=ORDINARY_VALUES, min_size=1, skip=skip, name=run.op)
    if {*settings.checks} <= {*skip}:
        return
    if known.example is None:
        run.notes.append("Other shapes were not searched, since the problem's inputs cannot be made small.")
        return
    if known.parameters > MOST_PARAMETERS:
        run.notes.append(f"Other shapes were not searched, since the model has {known.parameters:,} parameters.")
        return
    inputs = {name: each.build(run.device) if isinstance(each, Dense) else each for name, each in known.example.items()}
    try:
        inference = infer(Example.of(run.spec.op, (), inputs, run.spec.reference), overrides, settings)
    except UsageError as error:
        run.notes.append(f"Other shapes were not searched, since {error}")
        return
    found = run_spec(inference.spec, settings)
    for finding in found.findings:
        if known.can_be_smaller or finding.scope is Scope.EXTREME:  # the search's example is then not the problem's
            finding.scope = Scope.BEYOND
    run.assumptions += found.assumptions
    run.findings += found.findings
    if run.findings:
        run.gap, run.unchecked = None, ""
    elif found.unchecked:
        run.gap, run.unchecked = found.gap, found.unchecked
    run.interrupted, run.cut_short = found.interrupted, found.cut_short
    run.tallies |= found.tallies
    # Inference's notes would only say that the constructor has fixed some sizes.
    run.notes += [note for note in found.notes if note not in run.notes]
    run.coverage, run.sharpness, run.domain = found.coverage, found.sharpness, domain_lines(inference.spec)
    for limit in found.limits:
        run.add_limit(limit)
