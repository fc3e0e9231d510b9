"""What a run found, and what it covered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.domain import is_scalar
from opcheck.model.coverage import Coverage
from opcheck.model.kinds import Family, Gap, SkipKind, Wrong
from opcheck.model.outcome import Failed, Mismatch, Outcome, Passed
from opcheck.model.raised import Raised
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, widen
from opcheck.support.text import commands, labelled, printable

MOST_CONDITIONS = 3  # of a limit, after its first


@dataclass
class Limit:
    """Something that the op cleanly does not do. Only an inferred domain has limits, and they fail nothing."""

    op: str
    check: str
    text: str
    raised: Raised | None = None
    family: str = ""
    seen: dict[str, str] = field(default_factory=dict)  # for each argument, the first condition that met it

    @classmethod
    def of_refusal(
        cls, op: str, check: str, raised: Raised, family: str = "", seen: dict[str, str] | None = None
    ) -> Limit:
        text = raised.text.partition("\n")[0][:200] + (f" (at {raised.where})" if raised.where else "")
        return cls(op, check, text if seen else f"refuses some calls: {text}", raised, family, seen or {})

    @property
    def cause(self) -> tuple[str, ...]:
        """One `assert` may stand for several causes, and an empty tensor is one wherever the op trips on it."""
        if self.raised is None or not self.family:
            return (self.text,)
        return self.family, "" if self.family == Family.EMPTY else self.raised.where

    @property
    def conditions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.seen.values()))

    @property
    def message(self) -> str:
        return self.with_others([])

    def with_others(self, others: Sequence[Limit]) -> str:
        """One line for limits of one kind. Of refusals, it has the conditions of all and the error of the first."""
        if not self.seen:
            return "; ".join([f"{self.op}: {self.text}", *(each.text for each in others)])
        first, *more = dict.fromkeys(condition for each in (self, *others) for condition in each.conditions)
        also = f". It also refuses some when {', or '.join(more[:MOST_CONDITIONS])}" * bool(more)
        return f"{self.op}: refuses some calls, as when {first}: {self.text}{also}"


@dataclass(frozen=True)
class Assumption:
    """Something that the examples show, and without which the op goes wrong. It fails nothing."""

    op: str
    phrase: str  # such as "ends being sorted"
    consequence: str  # what went wrong without it
    tried: str = ""  # the argument that broke it, if a few words show that

    @property
    def message(self) -> str:
        relies = f"relies on {self.phrase}, as in your example, and does not check it"
        return f"{self.op}: {relies}. {f'With {self.tried}' if self.tried else 'Otherwise'}: {self.consequence}"


@dataclass
class Finding:
    """One distinct cause of failure, at its smallest.

    Attributes:
        check (str): The check that failed.
        message (str): What went wrong, and when.
        conditions: What it takes to fail, such as "x is transposed".
        scope: The nearest in which it shows.
        cause: The key that tells it from other findings, such as "layout"; empty if it was not worked out.
        args (tuple): The smallest failing arguments, with their real strides and offsets.
        kwargs (dict): The same for keywords.
        case: The saved case.
        script: The standalone repro.
        module: From `check_model`, the guilty module's name in `named_modules()`.
    """

    spec: Spec = field(repr=False)
    device: str
    minimal: Case = field(repr=False)
    failure: Failed = field(repr=False)
    conditions: tuple[str, ...] = ()
    advice: str = ""
    case: Path | None = None
    script: Path | None = None
    families: frozenset[str] | None = None  # of the conditions, such as "layout"; None if they were not worked out
    known: str = ""  # the reason of the known failure that it matches
    scope: Scope = Scope.BEYOND
    cause: str = ""
    module: str | None = None
    likely_cause: str = ""  # in a sweep, what many entries may share
    rule: str = ""  # that its check demands
    passes_when: tuple[str, ...] = ()  # what was tried in place of a condition, such as "x.shape[0] is 8"

    @property
    def op(self) -> str:
        return self.spec.title

    @property
    def check(self) -> str:
        return self.minimal.check

    @property
    def kind(self) -> str:
        return str(self.failure.kind)

    @property
    def order(self) -> tuple[int, int]:
        """By harm, and then the nearest first."""
        return self.failure.harm, self.scope.distance

    @property
    def when(self) -> str:
        """It claims only what was tried. Other sizes or layouts than those named may fail as well."""
        if not self.conditions:
            return ""
        opening = "Your example fails too. The call below fails" if self.scope is Scope.EXAMPLE else "Fails"
        instead = ", or ".join(f"when {each}" for each in self.passes_when)
        if len(self.conditions) == 1:
            return f"{opening} when {self.conditions[0]}, and passes {instead or 'without that'}."
        listed = "".join(f"\n- {each}" for each in self.conditions)
        passing = "It passes without any one of them" + (instead and f", as {instead}")
        return f"{opening} when all of these hold:{listed}\n{passing}."

    @property
    def message(self) -> str:
        what = self.failure.message.removeprefix(f"{self.op}: ").removeprefix(f"{self.op} ")
        cause = self.likely_cause and f"Cause: {self.likely_cause}"
        return "\n".join(filter(None, [f"{self.op}: {what}", self.when, self.advice, cause]))

    @cached_property
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.spec.arguments(self.spec.inputs(self.minimal.call, self.device), convert=False)

    @property
    def args(self) -> tuple[Any, ...]:
        """The smallest failing arguments, with their real strides and offsets, before any `convert`."""
        return self._arguments[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._arguments[1]

    @property
    def details(self) -> dict[str, list[str]]:
        """The lines that follow the message, by label."""
        *earlier, last = map(self.spec.settled, self.minimal.calls)
        given = {**self.spec.args, **self.spec.kwargs}
        # A case holds only the arguments that vary, but the reader needs the whole call.
        constants = [f"{name}: {value!r}" for name, value in given.items() if value is not None and is_scalar(value)]
        made = self.failure.call
        speaks_for_itself = self.failure.fatal or self.failure.raised or self.failure.kind == Wrong.MUTATION
        details = {
            "rule": [] if speaks_for_itself else [self.rule and f"{self.check}: {self.rule}"],
            "scope": [f"{self.scope.value} ({self.scope.meaning})"],
            "earlier": [line for call in earlier[-4:] for line in call.lines()],
            "call": [*([f"{name}: {text}" for name, text in made.items()] if made else last.lines()), *constants],
        }
        details["values"] = [] if made else [*self._ranges(last, *earlier[-1:])]
        if isinstance(evidence := self.failure.evidence, Mismatch):
            details |= {"got": [evidence.got.shown_values()], "expected": [evidence.expected.shown_values()]}
        details |= {label: [command] for label, command in commands(self.case, self.script).items()}
        return {label: lines for label, lines in details.items() if any(lines)}

    def _ranges(self, call: Call, earlier: Call | None = None) -> Iterator[str]:
        """Of the tensors that have too many values to show, where those may matter. Integers often do."""
        for name, tensor in call.tensors.items():
            if not tensor.numel or tensor.shown_values():
                continue
            before = earlier.tensors.get(name) if earlier else None
            is_named = any(each.startswith(f"{name} holds") for each in self.conditions)
            if before and before.shape == tensor.shape and before.values != tensor.values:
                yield f"{name} has changed: {_range_of(before.tensor())} earlier, and now {_range_of(tensor.tensor())}"
            elif is_named or tensor.dtype in (torch.int32, torch.int64):
                yield f"{name} {_range_of(tensor.tensor())}"

    def __str__(self) -> str:
        first, *rest = self.message.split("\n")
        details = [line for label, lines in self.details.items() for line in labelled(label, lines)]
        return printable("\n".join([f"[{self.check}] {first}", *(f"  {line}" for line in rest), *details]))


@dataclass
class Tally:
    """How the cases of one check went."""

    passed: int = 0
    failed: int = 0
    skips: Counter[str] = field(default_factory=Counter)  # by reason
    skip_kinds: dict[str, SkipKind] = field(default_factory=dict, repr=False)  # of each of those reasons

    @property
    def skipped(self) -> int:
        return self.skips.total()

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Passed):
            self.passed += 1
        elif isinstance(outcome, Failed):
            self.failed += 1
        else:
            self.skips[outcome.reason] += 1
            self.skip_kinds[outcome.reason] = outcome.kind

    def skips_of(self, *kinds: SkipKind) -> Counter[str]:
        return Counter({reason: count for reason, count in self.skips.items() if self.skip_kinds.get(reason) in kinds})

    def merge(self, other: Tally) -> None:
        self.passed += other.passed
        self.failed += other.failed
        self.skips += other.skips
        self.skip_kinds |= other.skip_kinds


@dataclass
class Run:
    """One op on one device."""

    spec: Spec | None = field(repr=False)  # an entry of a sweep has one for each sample, and none of its own
    device: str
    seed: int
    tallies: dict[str, Tally] = field(default_factory=dict)  # by check
    coverage: Coverage = field(default_factory=Coverage, repr=False)
    findings: list[Finding] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    sharpness: dict[str, float] = field(default_factory=dict)  # by dtype, about the smallest relative error seen
    domain: list[str] = field(default_factory=list)  # as inferred from an example
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what was not checked, each in a few words
    gap: Gap | None = None  # why a run without findings is still no pass
    unchecked: str = ""  # that gap in words
    interrupted: bool = False
    cut_short: bool = False  # by the time budget, and so no evidence that a known failure is gone
    known: list[Finding] = field(default_factory=list)  # taken out of `findings`, since known failures match them
    replayed: bool = False  # of one saved case, and so no evidence that a known failure is gone
    name: str = ""  # of an op that has no one spec
    extras: dict[str, Any] = field(default_factory=dict)  # what a suite adds to the run in the JSON report

    @property
    def op(self) -> str:
        return self.spec.title if self.spec else self.name

    @classmethod
    def merged(cls, runs: Sequence[Run]) -> Run:
        """Several searches of one op as one."""
        first, *others = runs
        for other in others:
            causes = {(finding.check, finding.cause) for finding in first.findings}
            first.findings += [each for each in other.findings if (each.check, each.cause) not in causes]
            for check, tally in other.tallies.items():
                first.tallies.setdefault(check, Tally()).merge(tally)
            for limit in other.limits:
                first.add_limit(limit)
            first.assumptions += [each for each in other.assumptions if each not in first.assumptions]
            first.left_out += [each for each in other.left_out if each not in first.left_out]
            first.unchecked, first.gap = (first.unchecked, first.gap) if other.unchecked else ("", None)
            first.interrupted |= other.interrupted
        first.coverage = Runs(list(runs)).coverage
        return first

    def add_limit(self, limit: Limit) -> None:
        known = next((each for each in self.limits if each.cause == limit.cause), None)
        if known is None:
            self.limits.append(limit)
        else:
            known.seen |= {name: phrase for name, phrase in limit.seen.items() if name not in known.seen}

    def add_remarks(self, check: str, passed: Passed) -> None:
        self.notes += [note for note in passed.notes if note not in self.notes]
        self.left_out += [what for what in passed.left_out if what not in self.left_out]
        for dtype, share in passed.sharpness:
            self.sharpness[dtype] = max(share, self.sharpness.get(dtype, share))
        for text in passed.limits:
            self.add_limit(Limit(self.op, check, text))

    @property
    def ok(self) -> bool:
        mended = self.replayed and self.limits  # the op now refuses the saved case
        ran = bool(self.known or mended) or any(tally.passed for tally in self.tallies.values())
        return ran and not (self.findings or self.unchecked or self.interrupted)


@dataclass
class Runs:
    """Several runs, judged together. `opcheck.Report` adds the ways to show them."""

    runs: list[Run] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)  # known failures that no longer happen
    uncalled: list[str] = field(default_factory=list)  # of a recording: the public ops that nothing called

    @property
    def findings(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings]

    @property
    def limits(self) -> list[Limit]:
        return [limit for run in self.runs for limit in run.limits]

    @property
    def assumptions(self) -> list[Assumption]:
        return [assumption for run in self.runs for assumption in run.assumptions]

    @property
    def coverage(self) -> Coverage:
        """Of all the runs together."""
        total = Coverage()
        for run in self.runs:
            total.merge(run.coverage)
            total.layouts += run.coverage.layouts
            total.dtypes += run.coverage.dtypes
            total.sizes |= {name: seen | total.sizes.get(name, set()) for name, seen in run.coverage.sizes.items()}
        return total

    @property
    def known(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.known]

    @property
    def ok(self) -> bool:
        """No findings, and something really ran for every op."""
        return bool(self.runs) and all(run.ok for run in self.runs)

    @property
    def exit_status(self) -> int:
        if self.findings:
            return 1
        if self.ok:
            return 0
        return 130 if any(run.interrupted for run in self.runs) else 2


def _range_of(tensor: torch.Tensor) -> str:
    values = widen(tensor).abs() if tensor.is_complex() else widen(tensor).double()
    numbers = values[~values.isnan()]
    nans = ", and NaN" * (numbers.numel() < values.numel())
    if not numbers.numel():
        return "all NaN"
    least, most = (f"{each:.4g}" if inexact(tensor) else str(int(each)) for each in numbers.aminmax())
    return f"all {least}" if least == most and not nans else f"from {least} to {most}{nans}"
