"""The worker's half of the inference: each function is a task that answers one question about a call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from types import FrameType
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.memory import surroundings_watched, with_new_memory_marked
from opcheck.checks.registry import BUILT_IN
from opcheck.compare import Results
from opcheck.compare.noise import largest
from opcheck.compat import TorchDispatchMode
from opcheck.inputs.overrides import Overrides
from opcheck.model.endings import Fault, GivenUp, Skip
from opcheck.model.kinds import SkipKind, Wrong
from opcheck.model.outcome import Failed
from opcheck.model.raised import Origin, Raised
from opcheck.support.tensors import changes_noted, differs, inexact, tensors_in, widen
from opcheck.trial.backward import reached
from opcheck.trial.comparison import require_right
from opcheck.trial.tracing import on_each_call
from opcheck.trial.trial import Trial
from opcheck.workers.builds import NotBuilt
from opcheck.workers.limits import Deadline
from opcheck.workers.patience import reference_limited_to
from opcheck.workers.steps import outcome_of, reraise_if_users_interrupt
from opcheck.workers.subject import Subject
from opcheck.workers.survey import MOST_CONSTANTS, dry_run

LARGEST_GUARD = 2**22  # elements
# An integer may set the size of a result, so the larger ones are tried only while that is quick.
LARGEST_ARGUMENT, SECONDS_FOR_OPENERS = 2**13, 2.0


@dataclass(frozen=True)
class Answer:
    """What the reference makes of a call. Without a reference, the op answers."""

    raised: Raised | None = None
    fatal: bool = False
    finite: bool = True
    largest: float = 0.0  # of the results' finite magnitudes
    are_integers: bool = False  # all the results
    mutates: bool = False  # an input that it leaves alone on the example
    written: tuple[str, ...] = ()  # all the inputs that it writes to
    shapes: tuple[torch.Size, ...] = ()
    peak: int = 0  # elements of the largest tensor made
    steps: int = 0  # ops run
    same: tuple[bool, ...] = ()  # for each of some other calls, whether it gives the same results

    @property
    def accepted(self) -> bool:
        return not (self.raised or self.fatal)


class Handling(IntEnum):
    """How the op does on a call, from worst to best."""

    UNKNOWN = 0  # the reference does not take it or decides nothing, or it needs a costly build
    BREAKS = 1  # it raises, crashes, gives other shapes, leaves its inputs' memory, or leaves a result unwritten
    REFUSES = 2  # with an `assert` or a `raise` of its own
    WRONG = 3  # it seems to know such calls, but its values or gradients differ
    RIGHT = 4

    @property
    def fails(self) -> bool:
        return Handling.UNKNOWN < self < Handling.RIGHT

    @property
    def gives_no_result(self) -> bool:
        return Handling.UNKNOWN < self < Handling.WRONG


class Damaged:
    """The last answer of a probe that has left the device unusable, whether or not it noticed."""


def guarded(probe: Callable[..., Iterator[Any]], reference_seconds: float, *args: Any) -> Iterator[Any]:
    """It gives no answer where the call is too costly. The subject comes last."""
    with contextlib.suppress(GivenUp), reference_limited_to(reference_seconds):
        yield from probe(*args)
    if isinstance(outcome_of(lambda: None, args[-1].device), Failed):
        yield Damaged()


def answer(call: Call, others: Sequence[Call], on_cpu: bool, measure: bool, subject: Subject) -> Iterator[Answer]:
    device, meter = "cpu" if on_cpu else subject.device, _Meter()
    try:
        trial = Trial(subject.spec, call, device)
        if measure:
            trial.inputs()  # their values are cached, so that drawing them would count on some calls only
        with meter if measure else contextlib.nullcontext():
            results, changes, mutated = _evaluate(trial)
    except BaseException as error:
        reraise_if_users_interrupt(error)
        yield Answer(Raised.of(error))
        return
    same = []
    for other in others:
        try:
            same.append(_are_alike(changes, _evaluate(Trial(subject.spec, other, device))[1]))
        except (Exception, NotBuilt) as error:
            if (raised := Raised.of(error)).is_device_error:
                yield Answer(raised)
                return
            same.append(False)
    yield Answer(
        finite=all(bool(widen(result).isfinite().all()) for result in results.values() if inexact(result)),
        largest=max((largest(each) for each in results.values() if inexact(each) and each.numel()), default=0.0),
        are_integers=not any(map(inexact, results.values())),
        mutates=bool({*mutated} - {*subject.spec.mutated}),
        written=tuple(mutated),
        shapes=tuple(result.shape for result in results.values()),
        peak=meter.peak,
        steps=meter.steps,
        same=tuple(same),
    )


def _evaluate(trial: Trial) -> tuple[Results, Results, list[str]]:
    """The results; the same with only the changed elements of each input that is written to; and those inputs."""
    _seed(trial.device)
    inputs = trial.inputs()
    with changes_noted(trial.tensors(inputs)) as mutated:
        results = trial.results((trial.invoke_reference if trial.spec.reference else trial.invoke)(inputs), inputs)
    changes = dict(results)
    for name in trial.spec.mutated:
        after = results.get(f"updated {name}")
        if after is not None and after.shape == (old := trial.call.tensors[name].tensor()).shape:
            changes[f"updated {name}"] = after[differs(after, old)]
    return results, changes, mutated


def _seed(device: str) -> None:
    """So that a random op repeats itself. `torch.manual_seed` would take longer than most probes."""
    torch.default_generator.manual_seed(0)
    if device.startswith("cuda"):
        torch.cuda.manual_seed(0)


def _are_alike(some: Results, others: Results) -> bool:
    """Up to the rounding that another order of a sum brings."""
    if [tensor.shape for tensor in some.values()] != [tensor.shape for tensor in others.values()]:
        return False
    for one, other in zip(some.values(), others.values()):
        bound = 0.0
        if inexact(one) and one.numel():
            bound = 2 * max(torch.finfo(one.dtype).eps, 1e-6) * float(widen(one).abs().nan_to_num(0, 0).mean())
        if differs(one, other, bound).float().sum() > 0.001 * one.numel() * inexact(one):
            return False
    return True


def minds_order(call: Call, flipped: Call, subject: Subject) -> Iterator[bool]:
    """Whether the reference gives other values, and not just the same ones elsewhere, for rows in another order."""

    def sorted_results(call: Call) -> Results:
        results = _evaluate(Trial(subject.spec, call, subject.device))[0]
        return {name: t.flatten().float().sort().values.bfloat16() for name, t in results.items() if not t.is_complex()}

    with contextlib.suppress(Exception):
        yield not _are_alike(sorted_results(call), sorted_results(flipped))


def begins_alike(batch: Call, first: Call, subject: Subject) -> Iterator[bool]:
    """Whether each result that grows with a batch begins with the result for its first entry."""
    with contextlib.suppress(Exception):
        whole, own = (_evaluate(Trial(subject.spec, call, subject.device))[0] for call in (batch, first))
        grown = {name: result.flatten() for name, result in own.items() if whole[name].numel() > result.numel()}
        yield _are_alike(grown, {name: whole[name].flatten()[: len(start)] for name, start in grown.items()})


def handling(call: Call, gradients: bool, subject: Subject) -> Iterator[Handling]:
    """It gives no answer where the worker is damaged."""
    trial = Trial(subject.spec, call, subject.device)
    try:
        if trial.spec.reference:
            trial.require_domain()
    except Skip as skip:
        if not (skip.__cause__ and Raised.of(skip.__cause__).is_device_error):
            yield Handling.UNKNOWN
        return
    except GivenUp:
        yield Handling.UNKNOWN
        return
    try:
        found = _handling(trial, gradients)
    except GivenUp:
        found = Handling.UNKNOWN
    except BaseException as error:
        reraise_if_users_interrupt(error)
        if (raised := Raised.of(error)).is_device_error:
            return
        found = Handling.REFUSES if raised.origin is Origin.STATEMENT else Handling.BREAKS
    yield found


def _handling(trial: Trial, gradients: bool) -> Handling:
    if not _stays_inside(trial):
        return Handling.BREAKS
    try:
        if trial.spec.reference:
            require_right(trial, trial.eager)
    except Fault as fault:
        if fault.kind == Wrong.DTYPE and _promotes(trial):
            return Handling.UNKNOWN
        if fault.kind != Wrong.PRECISION:
            return Handling.BREAKS if fault.kind == Wrong.SHAPE else Handling.WRONG
    except Skip as skip:
        return Handling.RIGHT if skip.kind is SkipKind.RANDOM else Handling.UNKNOWN
    return Handling.WRONG if gradients and _has_wrong_gradients(trial) else Handling.RIGHT


def _promotes(trial: Trial) -> bool:
    """Whether the op gives float32 for a mix of precisions, as torch does. A reference may have another convention."""
    dtypes = {tensor.dtype for tensor in trial.call.tensors.values() if inexact(tensor.dtype)}
    return len(dtypes) > 1 and all(result.dtype == torch.float32 for result in trial.eager.values())


def _stays_inside(trial: Trial) -> bool:
    """A wrong guess overruns by whole rows: far past the `memory` check's guard, into what upsets its tolerance."""
    guard = min(4 * max((tensor.numel for tensor in trial.call.tensors.values()), default=0), LARGEST_GUARD)

    def run(padding: float) -> Results:
        _seed(trial.device)
        inputs = trial.inputs(padding=padding, guard=guard)
        with surroundings_watched(inputs):
            # New memory that happens to hold zeros would hide a part of the result that the op never writes.
            return with_new_memory_marked(lambda: trial.run(inputs)) if math.isnan(padding) else trial.run(inputs)

    clean = run(0)
    if all(_are_alike(clean, run(padding)) for padding in (math.nan, 113)):
        return True
    return not _are_alike(clean, run(0))  # an op that does not repeat itself shows nothing


def _has_wrong_gradients(trial: Trial) -> bool:
    try:
        leaves = reached(trial.invoke, trial.inputs(), trial.differentiable)
        spec = Overrides(no_grad=[name for name in trial.differentiable if name not in leaves]).applied(trial.spec)
        own = Trial(replace(spec, example=trial.call), trial.call, trial.device)
        own.require_domain()
        BUILT_IN["grad"].run(own, Case("grad", (trial.call,)))
    except Fault as fault:
        return fault.kind not in (Wrong.MUTATION, Wrong.PRECISION)
    except Exception as error:
        if (raised := Raised.of(error)).is_device_error:
            raise
        return raised.in_backward
    return False


class _Meter(TorchDispatchMode):
    peak = steps = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, *(tensor.numel() for tensor in tensors_in(output).values()), 0)
        self.steps += 1
        return output


def takes(call: Call, name: str, value: Any, subject: Subject) -> Iterator[bool]:
    """Whether the op takes another keyword beside this call. It gives no answer where the worker is damaged."""
    spec = replace(subject.spec, reference=None, kwargs={**subject.spec.kwargs, name: value})
    trial = Trial(spec, call, subject.device)
    try:
        (results, _, mutated), again = _evaluate(trial), _evaluate(trial)[0]
        is_taken = {*mutated} <= {*spec.mutated} and _are_alike(results, again) and _stays_inside(trial)
    except BaseException as error:
        reraise_if_users_interrupt(error)
        if Raised.of(error).is_device_error:
            return
        is_taken = False
    yield is_taken


def path_openers(call: Call, name: str, subject: Subject) -> Iterator[int]:
    """The op's own constants with which, as this integer argument, it takes a branch that it has not taken before."""
    if not (usual := dry_run(subject.spec, call, subject.device)):
        return
    taken, ends = usual.branches, Deadline.after(SECONDS_FOR_OPENERS)
    for constant in sorted(each for each in usual.constants if each <= LARGEST_ARGUMENT)[-MOST_CONSTANTS:]:
        for value in () if ends.passed else (constant, constant + 1):
            other = call.with_inputs({name: value})
            trace = dry_run(subject.spec, other, subject.device) if _is_valid(other, subject) else None
            if trace and not trace.branches <= taken:
                taken |= trace.branches
                yield value


def _is_valid(call: Call, subject: Subject) -> bool:
    try:
        Trial(subject.spec, call, subject.device).require_domain(reads_results=False)
    except (Skip, NotBuilt):
        return False
    return True


def words(call: Call, of_the_op: bool, subject: Subject) -> Iterator[str]:
    """The strings that the reference or the op has at hand as it runs, also in its helpers and its tables."""
    trial, found = Trial(subject.spec, call, subject.device), set[str]()

    def enter(frame: FrameType) -> None:
        if not str(frame.f_globals.get("__name__")).startswith("opcheck"):
            named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            for value in (*frame.f_code.co_consts, *named, *frame.f_locals.values()):
                items: Any = value if type(value) in (tuple, list, set, frozenset, dict) else [value]
                found.update(item for item in items if type(item) is str and item.isidentifier())

    inputs = trial.inputs()
    with contextlib.suppress(Exception, NotBuilt), on_each_call(enter):
        (trial.invoke if of_the_op else trial.invoke_reference)(inputs)
    yield from sorted(found)
