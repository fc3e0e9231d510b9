"""distribution: many draws of a random op against as many of the reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case, Input
from opcheck.checks.base import CostlyCheck, Effort, Failure, Needs, RunCase
from opcheck.checks.selection import largest_call, of_other_forms, raggedest, typical_calls
from opcheck.compare.samples import sample_difference, smallest_bias
from opcheck.inputs.edits import elements, with_simplest_layouts
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind, SkipKind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.clock import busy_seconds
from opcheck.support.tensors import inexact
from opcheck.support.text import percent
from opcheck.trial.randomness import with_other_seeds
from opcheck.trial.trial import Trial

# A draw is two calls in a row, so that numbers which one call shares with the next show too.
MOST_DRAWS, FEWEST_DRAWS = 1024, 64
MOST_VALUES = 2**20  # of a sample
MOST_ELEMENTS = 1024  # that are kept of one call
TILE = 64  # those are the same places in every tile of this size
SECONDS = 2.0  # after which the draws of a slow op end
MOST_SCALARS, MOST_FORMS = 4, 3  # calls
FINEST_UNIT = 2**-10  # of rounding, which allows for TF32

Draw = Callable[[], dict[str, torch.Tensor]]


class DistributionFault(Kind):
    DISTRIBUTION = "distribution"


class DistributionCheck(CostlyCheck):
    name = "distribution"
    rule = "the op's random draws must be distributed as the reference's"

    def suits(self, spec: Spec) -> bool:
        return not spec.stock

    def run(self, trial: Trial, case: Case) -> None:
        if not trial.random:
            raise Skip("the op is not random")
        if trial.spec.reference and not trial.reference_is_random:
            raise Skip("the reference is not random", SkipKind.RANDOM)
        torch.manual_seed(0)
        got, expected = _draws_of_the_op(trial), _trusted_draws(trial)
        names = trial.own_names(got()) if trial.spec.reference else {name: name for name in got()}
        if not (samples := samples_of(got, expected, names)):
            raise Skip("the results have no fixed shape, or no elements", SkipKind.RANDOM)
        units = [torch.finfo(t.dtype).eps for t in trial.call.tensors.values() if inexact(t.dtype)]
        allowance = max(units, default=0), trial.spec.tolerance.rtol, trial.spec.tolerance.atol
        if difference := first_difference(samples, *allowance):
            if _is_unstable(trial, names, allowance):
                raise Skip("a rounding error changes the reference's distribution", SkipKind.RANDOM)
            raise Fault(DistributionFault.DISTRIBUTION, difference, (names, allowance))
        if trial.call == trial.spec.example or not trial.spec.example:
            draws, count = max((each.got.shape for each in samples), key=math.prod)
            trial.notes.append(f"A bias of about {percent(smallest_bias(draws, count))} in a probability would show.")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if failed.evidence is None:
            return f"for _ in range({2 * MOST_DRAWS}):\n    invoke(op, inputs())"
        names, allowance = failed.evidence
        reference = script.spec.for_call(case.call).reference
        trusted = script.module.or_placeholder(reference) if reference else "op"
        plain = script.inputs("plain_inputs", with_simplest_layouts(script.spec, case.call))
        seeded = f"{script.use(with_other_seeds)}({{}}(), {[*script.spec.seeds]!r})"
        return f"""\
torch.manual_seed(0)
got = lambda: run(op, {seeded.format("inputs")})
expected = lambda: run({trusted}, {seeded.format(plain)})
difference = {script.use(first_difference)}({script.use(samples_of)}(got, expected, {names!r}), *{allowance!r})
assert not difference, difference"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        typical = typical_calls(spec, calls, 0)
        chosen = [*typical, *raggedest(calls), *largest_call(spec, calls), *of_other_forms(calls)[:MOST_FORMS]]
        for call in sorted(typical, key=elements)[:1]:
            chosen += map(call.with_inputs, itertools.islice(_other_scalars(spec, calls), MOST_SCALARS))
        for call in chosen[: 1 if effort.quick else None]:
            yield Case(self.name, (call,))

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(patience=5)

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        """A bias needs many elements to show, so a pass on fewer would prove nothing."""
        return (case, failed) if failed.kind == DistributionFault.DISTRIBUTION else None


def _other_scalars(spec: Spec, calls: Sequence[Call]) -> Iterator[dict[str, Input]]:
    """One argument at a time, and each in turn, with the values that the op has taken."""
    taken = [
        [{name: value} for value in scalar.choices[1:] if any(call.inputs[name] == value for call in calls)]
        for name, scalar in spec.scalars.items()
    ]
    return (change for changes in itertools.zip_longest(*taken) for change in changes if change)


def _draws_of_the_op(trial: Trial, call: Call | None = None) -> Draw:
    inputs = _supply(trial, call or trial.call)
    return lambda: trial.run(inputs())


def _trusted_draws(trial: Trial, **options: Any) -> Draw:
    """The reference's, or without one the op's own on contiguous copies."""
    if trial.spec.reference is None:
        return _draws_of_the_op(trial, trial.simplest_layouts)
    inputs = _supply(trial, trial.simplest_layouts, **options)
    return lambda: trial.results(trial.invoke_reference(given := inputs()), given)


def _supply(trial: Trial, call: Call, **options: Any) -> Callable[[], dict[str, Any]]:
    first = trial.inputs(call, **options)
    return lambda: with_other_seeds(trial.inputs(call, **options) if trial.spec.mutated else first, trial.spec.seeds)


def _is_unstable(trial: Trial, names: dict[str, str], allowance: tuple[float, float, float]) -> bool:
    """Of two equal logits at the edge of the top k, for one, either may be kept."""

    def nudged(values: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.rand(values.shape, generator=generator).to(values.device) - 0.5
        return values.to(torch.promote_types(values.dtype, torch.float32)) * (1 + torch.finfo(values.dtype).eps * noise)

    for seed in range(2) if trial.spec.reference else ():  # noqa: B007
        try:
            samples = samples_of(_trusted_draws(trial, transform=nudged), _trusted_draws(trial), {n: n for n in names})
        except Exception:  # it does not take the wider dtype
            return False
        if first_difference(samples, *allowance):
            return True
    return False


class Samples:
    """Many draws of one result, from the op and from the reference. Of a large result, only some elements."""

    def __init__(self, name: str, first: torch.Tensor) -> None:
        self.name, self.shape, self.dtype = name, first.shape, first.dtype
        places = torch.arange(first.numel())
        kept_of_a_tile = max(TILE * MOST_ELEMENTS // first.numel(), 1)
        self.places = places[places * 27 % TILE < kept_of_a_tile][: 2 * MOST_ELEMENTS]
        self.rows: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []

    @property
    def got(self) -> torch.Tensor:
        return self._table(self.rows[0])

    @property
    def expected(self) -> torch.Tensor:
        return self._table(self.rows[1])

    def _table(self, rows: list[torch.Tensor]) -> torch.Tensor:
        values = torch.stack(rows).view(len(rows) // 2, -1)
        return (values.real + values.imag if values.is_complex() else values).double().nan_to_num(3e38, 2e38, -2e38)

    def element(self, column: int) -> str:
        call, place = divmod(column, len(self.places))
        index = [int(each) for each in torch.unravel_index(self.places[place], self.shape)]
        return f"{self.name}{index or ''}{' of the next call' if call else ''}"


def samples_of(got: Draw, expected: Draw, names: dict[str, str]) -> list[Samples]:
    """`names` has the op's name for each of the reference's results. One whose shape is random is left out."""
    first = got()
    found = {name: Samples(own, first[own]) for name, own in names.items() if first[own].numel()}
    count = MOST_VALUES // max([1, *(2 * len(each.places) for each in found.values())])
    ends = busy_seconds() + SECONDS
    for draw in range(min(max(count, FEWEST_DRAWS), MOST_DRAWS)):
        if not found or (draw >= FEWEST_DRAWS and busy_seconds() > ends):
            break
        for side, results in ((0, got()), (0, got()), (1, expected()), (1, expected())):
            for name, samples in list(found.items()):
                result = results.get(name if side else samples.name)
                if result is None or result.shape != samples.shape:
                    del found[name]
                else:
                    samples.rows[side].append(
                        (result.float() if result.itemsize == 1 else result).flatten()[samples.places]
                    )
    return [*found.values()]


def first_difference(samples: Sequence[Samples], unit: float, rtol: float, atol: float) -> str | None:
    """`unit` is the rounding of the coarsest input."""
    for each in samples:
        got, expected = each.got, each.expected
        pilot = expected[: len(expected) // 4]
        sizes = pilot.abs().masked_fill(pilot.abs() > 1e38, 0).amax(0)
        own_unit = torch.finfo(each.dtype).eps if inexact(each.dtype) else 0
        slack = (2 * max(unit, own_unit, FINEST_UNIT) * bool(own_unit) + rtol) * (sizes + sizes.mean() / 4) + atol
        if own_unit > unit > 0:  # the op may choose between two neighbours in a narrower format, which is the point
            spans = pilot.amax(0) - pilot.amin(0)
            slack = torch.where((spans > 0) & (spans < 2 * slack), spans / 8, slack)
        if difference := sample_difference(got, expected, slack, each.element):
            return difference if each.name in difference else f"{each.name}: {difference}"
    return None
