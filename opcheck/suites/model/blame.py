"""From the calls of one step to the innermost modules that are at fault."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcheck.case import Case
from opcheck.checks.registry import BUILT_IN
from opcheck.model.findings import Finding, Limit, Run, Tally
from opcheck.model.kinds import SkipKind, Wrong
from opcheck.model.outcome import Failed, Passed
from opcheck.model.scope import Scope
from opcheck.suites.model.call import mapped
from opcheck.suites.model.capture import Visit
from opcheck.suites.model.judge import Error, Pair
from opcheck.suites.model.pairing import code_of, is_replaced, kind_of, variant_of
from opcheck.support.text import counted, percent
from opcheck.workers.steps import outcome_of

# In times the twin's own error. Below the first, a call is as good as its twin's; past the second, it is far off.
SUSPECT, FAR_OFF = 1.5, 4.0
MOST_SUSPECTS = 3  # of one kind of module
GROSS = 0.1  # a relative error that the module around would show, unless it makes up for it
# A stack of layers drifts, and is too large to run in float64. Its own code may be off by so many roundings.
LARGEST_MODULE = 2**29  # parameters
ROUNDINGS_OF_A_STACK = 8


@dataclass
class Verdicts:
    """What is known about a model's modules. It grows with each step that is judged."""

    run: Run
    guilty: dict[Hashable, Finding] = field(default_factory=dict)  # by code
    to_search: dict[Hashable, Pair] = field(default_factory=dict)  # a call of each variant that was replaced
    errors: dict[str, Error] = field(default_factory=dict)  # by module, in the example's step

    def count(self, check: str, outcome: Any) -> None:
        self.run.tallies.setdefault(check, Tally()).add(outcome)

    def blame(self, pair: Pair, case: Case, failed: Failed, scope: Scope, others: int = 0) -> None:
        also = f"\nIt is as far off in {counted(others, 'other call')} of the same code." * bool(others)
        failed = replace(failed, message=failed.message + also)
        finding = Finding(
            pair.spec, pair.device, case, failed, scope=scope, module=pair.visit.name, cause="in the model"
        )
        self.guilty[code_of(pair.own.module)] = finding


class Step:
    """One step of the model, whose calls are judged from the inside out."""

    def __init__(
        self, visits: list[Visit], verdicts: Verdicts, kept: torch.Tensor | None, scope: Scope, with_gradients: bool
    ) -> None:
        self.visits, self.verdicts, self.kept, self.scope = visits, verdicts, kept, scope
        self.with_gradients = with_gradients
        self.errors: dict[Visit, Error] = {}

    def judge(self) -> None:
        changed = self._changed()
        for _ in range(sum(visit.is_paired for visit in self.visits) - len(changed)):
            self.verdicts.count("dense", Passed())  # the same code has given the same bits
        groups: dict[Hashable, list[Visit]] = {}
        for visit in sorted(changed, key=_height):
            groups.setdefault(kind_of(visit.own.module), []).append(visit)
        for group in groups.values():
            self._judge_group([visit for visit in group if not self._is_explained(visit)])
        if self.scope is Scope.EXAMPLE:
            measured = (visit for visit in self.visits if visit in self.errors)
            self.verdicts.errors = {visit.name: self.errors[visit] for visit in measured}

    def _changed(self) -> list[Visit]:
        """The calls whose own code is not their twin's, or that hold a module which cannot answer for itself."""
        changed: dict[Visit, None] = {}
        for visit in self.visits:
            around = [each for each in visit.ancestors() if each.is_paired]
            if not (visit.is_paired and visit.twin):
                changed |= dict.fromkeys(around[:1])
                continue
            if visit.difference[0] or is_replaced(visit.own.module, visit.twin.module):
                changed[visit] = None
            if _overwrites(visit):  # whoever still needs that tensor is not far away
                changed |= dict.fromkeys(around[:2])
        return [*changed]

    def _is_explained(self, visit: Visit) -> bool:
        inside = (visit, *visit.descendants())
        return any(self._is_guilty(each) for each in inside)

    def _is_guilty(self, visit: Visit) -> bool:
        """Code that is wrong with some settings may be right with others, and so hides no other fault there."""
        finding = self.verdicts.guilty.get(code_of(visit.own.module))
        is_far_off = visit not in self.errors or self.errors[visit].ratio > SUSPECT
        return finding is not None and (is_far_off or finding.module == visit.name)

    def _judge_group(self, group: list[Visit]) -> None:
        for visit in filter(_is_a_stack, group):
            self._judge_a_stack(visit)
        if not (group := [visit for visit in group if not _is_a_stack(visit)]):
            return
        for visit in group:
            self.errors[visit] = Pair(visit, self.kept).error(self.with_gradients)
        worst, *others = sorted(group, key=lambda visit: -self.errors[visit].ratio)
        far_off = [visit for visit in others if self.errors[visit].ratio > FAR_OFF]
        suspects = [worst] * (self.errors[worst].ratio > SUSPECT) + far_off[: MOST_SUSPECTS - 1]
        for _ in range(len(group) - len(suspects)):
            self.verdicts.count("dense", Passed())
        for visit in suspects:
            pair = Pair(visit, self.kept)
            if not (failure := self._failure(pair)) and (wider := self._wider_if_no_rounding(pair)):
                pair, failure = wider, self._failure(wider)
            if failure and not self._is_made_up_for(visit):
                pair, failure = self._who_overwrites(visit) or (pair, failure)
                self.verdicts.blame(pair, *failure, self.scope, len({*far_off, worst} - {visit}))
                return
            if failure:
                return
        for visit in (worst, *others) if self.scope is Scope.EXAMPLE else ():
            pair = Pair(visit, self.kept)
            self.verdicts.to_search.setdefault(variant_of(pair.own.module, pair.twin.module), pair)

    def _failure(self, pair: Pair) -> tuple[Case, Failed] | None:
        if self.with_gradients and pair.has_large_parameters:
            self._leave_out("the gradients of large weights")
        for case, outcome in pair.outcomes(self.with_gradients):
            if isinstance(outcome, Failed):
                return case, outcome
            if isinstance(outcome, Passed):
                self.verdicts.count(case.check, outcome)
                for text in outcome.limits:
                    self.verdicts.run.add_limit(Limit(type(pair.own.module).__name__, case.check, text))
            elif outcome.kind is SkipKind.TOO_LARGE:
                self._leave_out(f"{pair.title}, for lack of memory")
        return None

    def _wider_if_no_rounding(self, pair: Pair) -> Pair | None:
        """Half precision may hide another formula among its roundings. Those go away in float32, and that stays."""
        error = self.errors[pair.visit]
        has_halves = any(tensor.itemsize == 2 for tensor in pair.tensors.values())
        if not has_halves or error.ratio < FAR_OFF or pair.has_large_parameters:
            return None
        with contextlib.suppress(Exception):  # it may not be copied, or take no float32
            if error.own / 2 < (wider := pair.in_float32()).error(self.with_gradients).own < math.inf:
                return wider
        return None

    def _is_made_up_for(self, visit: Visit) -> bool:
        """Two modules may share their work otherwise than their twins, as when a scale moves from one to the other."""
        parent = next((each for each in visit.ancestors() if each.is_paired), None)
        if not parent or not parent.twin or _is_a_stack(parent) or self.errors[visit].own < GROSS:
            return False
        has_other_code = any(
            each is not visit and each.twin and is_replaced(each.own.module, each.twin.module)
            for each in (parent, *parent.children)
        )
        return bool(has_other_code) and Pair(parent, self.kept).error(self.with_gradients).ratio < FAR_OFF

    def _who_overwrites(self, visit: Visit) -> tuple[Pair, tuple[Case, Failed]] | None:
        """The module inside it that is at fault, if all is well once that one gets copies of its inputs."""
        for inner in filter(_overwrites, sorted(visit.descendants(), key=_height)):
            with _given_copies(inner.own.module):
                if Pair(visit, self.kept).error(self.with_gradients).ratio > FAR_OFF:
                    continue
            pair = Pair(inner, self.kept)
            trial = pair.trial()
            case = Case("schema", (trial.call,))
            outcome = outcome_of(lambda: BUILT_IN["schema"].run(trial, case), pair.device)  # noqa: B023
            if isinstance(outcome, Failed):
                message = f"{outcome.message}\n{visit.name or 'The model'} still needs that tensor, and goes wrong."
                return pair, (case, replace(outcome, message=message))
        return None

    def _judge_a_stack(self, visit: Visit) -> None:
        """Its children have given the reference their own results, so what differs is its own doing."""
        difference, where = visit.difference
        units = [torch.finfo(each.dtype).eps for each in visit.own.module.parameters() if each.is_floating_point()]
        if difference <= ROUNDINGS_OF_A_STACK * max([*units, 2**-10]) or self._follows_a_convention(visit):
            self.verdicts.count("dense", Passed())
            if self.with_gradients and visit.twin and is_replaced(visit.own.module, visit.twin.module):
                self._leave_out(f"the backward of the code between the modules of {visit.name or 'the model'}")
            return
        pair = Pair(visit, self.kept)
        message = f"{where} is off by {percent(min(difference, 1e6))}, though the modules inside it are right"
        self.verdicts.blame(pair, Case("dense", (pair.trial().call,)), Failed(Wrong.VALUES, message), self.scope)

    def _follows_a_convention(self, visit: Visit) -> bool:
        """It may hand its children other things than its twin does, as long as its results come out the same."""
        pair = Pair(visit, self.kept)
        with torch.no_grad(), contextlib.suppress(Exception):
            got, expected = (function(**pair.tensors) for function in pair.functions(incoming=False))
            errors = (
                float((got[name] - expected[name]).float().norm() / expected[name].float().norm()) for name in got
            )
            return max(errors) < min(visit.difference[0], 1) / 8
        return False

    def _leave_out(self, what: str) -> None:
        if what not in self.verdicts.run.left_out:
            self.verdicts.run.left_out.append(what)


def _height(visit: Visit) -> int:
    return 1 + max(map(_height, visit.children), default=0)


def _overwrites(visit: Visit) -> bool:
    return bool(visit.twin and len(visit.own.overwritten) > len(visit.twin.overwritten))


def _is_a_stack(visit: Visit) -> bool:
    """Whether it holds several layers that were each judged, or is too large to be judged whole."""
    layers = [type(each.own.module) for each in visit.descendants() if each.is_paired and _height(each) > 2]
    is_huge = sum(each.numel() for each in visit.own.module.parameters()) > LARGEST_MODULE
    return len(layers) > len({*layers}) or (is_huge and any(each.is_paired for each in visit.children))


@contextlib.contextmanager
def _given_copies(module: torch.nn.Module) -> Iterator[None]:
    def copy(_: Any, args: Any, kwargs: Any) -> Any:
        return mapped(lambda _, tensor: tensor.clone(), (args, kwargs), into_objects=False)

    with module.register_forward_pre_hook(copy, with_kwargs=True):
        yield
