"""What a check is. The engine knows checks only through this class, and never by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

from opcheck.case import Call, Case
from opcheck.checks.advice import Advice
from opcheck.errors import UsageError, unknown
from opcheck.inputs.edits import elements
from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Condition, Finding
from opcheck.model.kinds import Family, Wrong
from opcheck.model.outcome import Drift, Failed, Imprecise, Mismatch, Outcome
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.trial import Trial

Options = Mapping[str, str | int | bool]
RunCase = Callable[[Case], Outcome]
Failure = tuple[Case, Failed]
SURE_EXCESS = 1.5  # times the bound
SMALL_EXCESS = 70  # below this, it takes many simulated runs to confirm an error
SMALL_ERROR_COST = 15


@dataclass(frozen=True)
class Option:
    """Something that a check varies from case to case. A case without the option is the simpler one."""

    condition: str = ""  # what a finding says if it needs the option; "{}" stands for the value
    values: type | tuple[str, ...] = bool
    essential: bool = False  # without it the case is another test, so shrinking keeps it


@dataclass(frozen=True)
class Needs:
    """What a case asks of the process that runs it."""

    fresh_worker: bool = False  # nothing has run there before
    fresh_worker_to_shrink: bool = False  # the same for each attempt at a smaller case
    baseline: bool = False  # `trial.baseline` holds the op's results in another, fresh process
    compiler: bool = False  # it runs only with `compile`, and may take minutes
    patience: float = 1  # the multiple of the timeout that it may take


@dataclass(frozen=True)
class Cost:
    """What one attempt at a smaller case takes from the budget for shrinking. An ordinary case costs 1."""

    each: int = 1
    if_it_fails: int = 0


@dataclass(frozen=True)
class Effort:
    examples: int  # drawn calls
    graphs: int  # calls to compile; 0 without `compile`
    device: str = "cpu"
    quick: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True)
class Cause:
    """A finding, with what is needed to tell it from others."""

    check: Check
    finding: Finding
    conditions: Sequence[Condition] = ()

    @property
    def failure(self) -> Failed:
        return self.finding.failure

    @property
    def is_slight(self) -> bool:
        """An error of scale or of precision. It shows on nearly every call, and yet explains no other failure."""
        return isinstance(self.failure.evidence, Drift | Imprecise)

    @property
    def is_on_every_call(self) -> bool:
        return not (self.conditions or self.is_slight)

    @property
    def families(self) -> set[str]:
        return {condition.family for condition in self.conditions}

    @property
    def telling(self) -> list[Condition]:
        """Most faults need some size, so sizes say what a cause is only where nothing else does."""
        return [each for each in self.conditions if each.family != Family.SIZE] or [*self.conditions]

    def avoided(self, call: Call) -> Call:
        """The call without one of the conditions, if it has them all. Another fault may need the rest."""
        changed = [condition.avoid(call) for condition in self.telling if condition.avoid]
        if self.families == {Family.SIZE}:  # a size that is already the simplest may still be large enough
            changed = [each for each in changed if each != call]
        return changed[0] if changed and call not in changed else call

    @property
    def is_recognisable(self) -> bool:
        """Whether one can tell from a call alone that it may show this cause. Any other size is not enough."""
        return not any(each.is_vague or each.family == Family.SIZE for each in self.telling)

    def may_show_on(self, call: Call) -> bool:
        return self.avoided(call) != call

    def needs_all_that(self, other: Cause) -> bool:
        """Whether each telling condition of another cause is like one of this cause's."""
        return bool(other.telling) and all(any(map(theirs.overlaps, self.conditions)) for theirs in other.telling)

    def is_like(self, other: Cause) -> bool:
        if self.families == other.families == {Family.SIZE}:
            # A fault that goes by the number of elements shows in any of the sizes.
            same_count = elements(self.finding.minimal.call) == elements(other.finding.minimal.call)
            same_size = any(own.overlaps(theirs) for own in self.conditions for theirs in other.conditions)
            return self.failure.kind == other.failure.kind and (same_size or same_count)
        return self.needs_all_that(other) or other.needs_all_that(self)


class Check(ABC):
    """A subclass gives `name`, `run` and `repro`. The defaults suit a cheap check that needs no other."""

    name: str
    options: Mapping[str, Option] = MappingProxyType({})

    @abstractmethod
    def run(self, trial: Trial, case: Case) -> None:
        """Pass by returning, or raise `Fault` or `Skip`. Any other exception is taken to be the op's."""

    @abstractmethod
    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        """The body of a standalone script that fails for as long as the case does."""

    # When it runs, and on which calls.

    on_every_call = True  # as the calls are drawn; a costly check has only `later_cases`
    blocked_by: tuple[str, ...] = ()  # where one of these checks fails on a call, this one would only repeat it
    screens_calls = False  # it runs even where it is not selected, to keep faulty calls from the later cases
    disqualifies_call = True  # a call on which it fails is not used for later cases
    uses_the_call = True  # if not, it makes its own inputs, and the reference is not asked about the call
    only_with_compile = False
    may_compile = False  # some of its cases need the compiler
    for_builds = 0.0  # what each round of its later cases may spend on kernels, in the prices of `workers/builds.py`
    may_outgrow_limits = False  # its calls are so large that a right op may run out of time or memory

    def why_not(self, spec: Spec, effort: Effort) -> str:
        """The reason, if a check that has only later cases does not apply to this run."""
        return ""

    def options_for(self, index: int) -> Options:
        """The options of its case on the nth drawn call."""
        return {}

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterable[Case]:
        """Cases to run after the drawn calls, made from those of them that passed. Each may add `trial.leads`."""
        return ()

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs()

    def would_repeat(self, case: Case, causes: Sequence[Cause]) -> bool:
        """Whether a later case is sure to fail from a known cause, and so not worth its time."""
        return False

    # What it takes for a pass.

    if_never_run = ""  # if given, a run in which the check applies but never passes is no pass, and says this

    def compares_results(self, spec: Spec) -> bool:
        """Whether a pass rests on this check having compared some results."""
        return False

    def counts_as_pass(self, case: Case) -> bool:
        return True

    # From a failure to a finding. `run` skips the cases of checks that are not selected.

    def diagnose(self, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        """Before shrinking: the same fault under another check that says more about it."""
        return None

    def refine(self, spec: Spec, case: Case, run: RunCase) -> Failure | None:
        """The same, after shrinking."""
        return None

    def after_history(self, history: Sequence[Call], call: Call) -> Case | None:
        """A case for a failure, of any check, that does not happen without the calls that came before."""
        return None

    def depends_on_history(self, case: Case) -> bool:
        return False

    def shrink_cost(self, case: Case, failed: Failed) -> Cost | None:
        """None leaves the case to `refine` alone."""
        is_small = isinstance(failed.evidence, Mismatch) and failed.evidence.excess < SMALL_EXCESS
        return Cost(if_it_fails=SMALL_ERROR_COST if is_small else 0)

    def shows_as_much(self, smaller: Failed, failed: Failed) -> bool:
        """Whether the failure of a smaller case may take the place of the first."""
        new, old = smaller.evidence, failed.evidence
        if smaller.kind != failed.kind or (isinstance(new, Drift) and not isinstance(old, Drift)):
            return False
        # An error at the very edge of its bound looks like noise, and another machine might not repeat it.
        return not (isinstance(new, Mismatch) and isinstance(old, Mismatch)) or new.excess >= min(
            old.excess, SURE_EXCESS
        )

    def allowance(self, spec: Spec, failed: Failed) -> Overrides | None:
        """For a finding that nearly every call would repeat, a change that lets the search look past it."""
        if isinstance(failed.evidence, Imprecise):
            return Overrides(tolerance=failed.evidence.tolerance)
        if isinstance(failed.evidence, Drift):
            return Overrides(
                tolerance=replace(spec.tolerance, rtol=spec.tolerance.rtol + 2 * failed.evidence.relative_error)
            )
        return None

    def proven(self, conditions: Sequence[Condition], failed: Failed) -> Sequence[Condition]:
        """The conditions to report. A small error needs many elements to show, so a pass on fewer proves nothing."""
        if isinstance(failed.evidence, Drift | Imprecise):
            return [each for each in conditions if each.family != Family.SIZE and not each.is_vague]
        return conditions

    def advice(self, spec: Spec, case: Case, failed: Failed, conditions: Sequence[Condition]) -> Iterable[Advice]:
        """For a failure that may be by design, ways to declare it. The first that removes the failure is given."""
        return ()

    def source(self) -> str:
        """A Python file that defines the check again, for `replay`. Built-in checks need none."""
        return ""

    # Telling failures apart.

    @property
    def group(self) -> str:
        """Checks of one group can see the same cause."""
        return self.name

    def follows_from(self, case: Case, failed: Failed, known: Cause) -> bool:
        """Whether a known cause explains a failure so surely that it needs no investigation."""
        if _is_the_same_small_error(failed, known.failure) or _is_a_known_write(failed, known.failure):
            return True
        return bool(failed.raised and known.failure.raised and failed.raised.is_like(known.failure.raised))

    def is_explained_by(self, cause: Cause, known: Cause) -> bool:
        """Whether an investigated failure of this check is likely to have a known cause."""
        raised, known_raised = cause.failure.raised, known.failure.raised
        if _is_a_known_write(cause.failure, known.failure):
            return True
        if known.is_slight:
            return _is_the_same_small_error(cause.failure, known.failure)
        if known.check.group != self.group:
            return False
        if raised and known_raised and raised.is_like(known_raised):
            return True
        if not cause.conditions or not known.conditions:  # a fault on every call leaves no way to tell another from it
            return cause.failure.kind == known.failure.kind
        return cause.is_like(known)

    def validate(self, options: Options) -> None:
        """Refuse the options of a saved case unless this check could have written them."""
        for name, value in options.items():
            if name not in self.options:
                raise unknown(f"option of the {self.name} check", name, self.options)
            allowed = self.options[name].values
            if isinstance(allowed, tuple):
                if value not in allowed:
                    raise unknown(name, value, allowed)
            elif type(value) is not allowed:
                raise UsageError(f"the option {name} must be of type {allowed.__name__}, not {value!r}")


def _is_a_known_write(failed: Failed, known: Failed) -> bool:
    return bool(known.kind == Wrong.MUTATION and failed.raised and failed.raised.is_refused_write)


def _is_the_same_small_error(failed: Failed, known: Failed) -> bool:
    """An error of scale or of precision shows at some sizes and dtypes only, which says nothing about its cause."""
    if failed.kind == known.kind == Wrong.PRECISION:
        return True
    one, other = failed.evidence, known.evidence
    if not (isinstance(one, Mismatch) and isinstance(other, Mismatch)):
        return False
    return (isinstance(one, Drift) or isinstance(other, Drift)) and one.relative_error < 4 * other.relative_error


class ResultCheck(Check):
    """One of the checks that can see a wrong result. One fault often fails several of them."""

    group = "result"

    def is_explained_by(self, cause: Cause, known: Cause) -> bool:
        fails_on_any_call = isinstance(known.check, ResultCheck) and known.is_on_every_call
        if fails_on_any_call and not cause.failure.fatal and (known.failure.raised or not cause.failure.raised):
            return True
        return super().is_explained_by(cause, known)
