"""problem: the solution against the problem's model, at the problem's own size."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from opcheck.case import Case
from opcheck.compare import Results
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Raises, SkipKind, SolutionFault, Wrong
from opcheck.model.outcome import Failed
from opcheck.model.raised import Origin, Raised
from opcheck.model.scope import Scope
from opcheck.source.script import Script
from opcheck.suites.audit import judge
from opcheck.suites.audit.base import (
    AuditCheck,
    draw_of,
    load,
    pair_of,
    restart_the_timeout,
    room_for_the_problem,
    scope_of,
)
from opcheck.suites.audit.draws import EXTREME_VALUES, OTHER_VALUES, Draw, drawn_inputs, sizes_of
from opcheck.suites.audit.files import Pair, require_finished, require_torch_unpatched
from opcheck.suites.audit.formats import problem_of
from opcheck.suites.audit.formats.base import first_piece_with
from opcheck.suites.audit.models import AS_BUILT, constant_parameters, forward, problem_model, solution_model
from opcheck.suites.audit.references import Expected, computed, kept_or_computed
from opcheck.support.tensors import as_bytes, differs, tensors_in, widen
from opcheck.trial.comparison import outline_of, require_outline
from opcheck.trial.precision import TF32_LIMIT
from opcheck.trial.trial import Trial


class ProblemCheck(AuditCheck):
    name = "problem"

    def run(self, trial: Trial, case: Case) -> None:
        pair, draw = pair_of(trial.spec), draw_of(case)
        _require_loading(pair, trial.device, drawn=False)
        if draw.parameters:
            if not constant_parameters(load(problem_model, pair, trial.device)):
                raise Skip("no parameter starts as all 0 or all 1", SkipKind.NOTHING_TO_VARY)
            _require_loading(pair, trial.device, drawn=True)
        load(problem_model, pair, trial.device, draw.parameters)
        if draw.other:
            _require_that_the_problem_takes(pair, trial.device, draw)
        with _saying_when(trial, pair, draw), room_for_the_problem(pair, trial.device, draw):
            for each in calls_of(draw):
                _compare(trial, pair, each)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        pair, draw = pair_of(script.spec), draw_of(case)
        body = f"""\
for draw in {script.use(calls_of)}({script.use(Draw)}{tuple(draw)}):
    both = {script.use(run_both)}({script.use(Pair)}{tuple(pair)}, {script.device!r}, draw)"""
        if draw.values in EXTREME_VALUES:
            body += f"\n    {script.use(require_no_swallowing)}(both)"
        if isinstance(wrong := failed.evidence, judge.WrongElement):
            body += f"""
    got, expected = (each[{wrong.name!r}].flatten()[{wrong.position}] for each in (both.got, both.expected))
    assert not {script.use(differs)}(got, expected, {wrong.bound!r}), f"got {{got}}, expected {{expected}}\""""
        return body


def calls_of(draw: Draw) -> list[Draw]:
    """A solution may keep its first result and return it for ever. The first case has two draws to show that."""
    if draw.repeats or draw.values or draw.parameters or draw.other or draw.workload > 1:
        return [draw._replace(repeats=0)] * max(draw.repeats, 1)
    return [draw._replace(seed=draw.seed + 1), draw]


class Both(NamedTuple):
    inputs: list[Any]
    got: Results
    expected: Results


def run_both(pair: Pair, device: str, draw: Draw, reference: Callable[..., Expected] = computed) -> Both:
    """The solution goes first, so that it cannot find the problem's result in memory that it allocates."""
    given, threads = drawn_inputs(pair, device, draw), {*threading.enumerate()}
    got = tensors_in(forward(solution_model(pair, device, draw.parameters), given), "output")
    require_finished(got, threads, pair)
    require_torch_unpatched()
    fresh = drawn_inputs(pair, device, draw)
    expected, written = reference(pair, device, draw, fresh)
    if not problem_of(pair).states_dtypes:
        expected = {
            name: t.to(got[name].dtype) if t.dtype == torch.float64 and name in got else t
            for name, t in expected.items()
        }
    require_outline(got, outline_of(expected))
    may_write = problem_of(pair).may_write_inputs
    for (name, ours), theirs in zip(tensors_in(given, "input").items(), tensors_in(fresh).values()):
        if not (may_write or name in written) and has_other_bytes(ours, theirs):
            raise Fault(Wrong.MUTATION, f"changes {name}, which the problem does not")
    return Both(drawn_inputs(pair, device, draw) if may_write or written else fresh, got, expected)


def has_other_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.nbytes != other.nbytes:
        return True
    return first_piece_with(lambda ours, theirs: as_bytes(ours) != as_bytes(theirs), one, other) is not None


def require_no_swallowing(both: Both) -> None:
    """Where a NaN or an infinity shows, and as which of the two, is not judged."""

    def shows_one(results: Results) -> bool:
        floats = [each for each in results.values() if each.is_floating_point()]
        return any(first_piece_with(lambda piece: ~piece.float().isfinite(), each) is not None for each in floats)

    if shows_one(both.expected) and not shows_one(both.got):
        raise Fault(Wrong.VALUES, "swallows what is not finite: the problem's result shows it, and this one does not")


def _require_that_the_problem_takes(pair: Pair, device: str, draw: Draw) -> None:
    """On other values, since a GPU's allocator would hand the solution this result's memory as it is."""
    try:
        forward(problem_model(pair, device, AS_BUILT), drawn_inputs(pair, device, draw._replace(seed=draw.seed + 1)))
    except Exception as error:
        raise Skip("the problem does not take those sizes", SkipKind.NOTHING_TO_VARY) from error


def _require_loading(pair: Pair, device: str, drawn: bool) -> None:
    try:
        load(solution_model, pair, device, drawn)
    except Skip:
        raise
    except (Exception, SystemExit) as error:
        raised = Raised.of(error)
        if raised.out_of_memory or raised.is_device_error:
            raise
        where = f"\nat {raised.where}" if raised.where else ""
        raise Fault(SolutionFault.LOAD, f"does not load: {raised.text}{where}") from None
    require_torch_unpatched()


def _compare(trial: Trial, pair: Pair, draw: Draw) -> None:
    device, model = trial.device, problem_model(pair, trial.device, draw.parameters)

    def reference(inputs: list[Any]) -> Results:
        restart_the_timeout()
        return tensors_in(forward(model, inputs), "output")

    restart_the_timeout()
    both = run_both(pair, device, draw, kept_or_computed)
    if draw.values in EXTREME_VALUES:
        require_no_swallowing(both)
    if draw.random or draw.values in EXTREME_VALUES:
        return
    if not any(
        widen(tensor.flatten()[:: tensor.numel() // 2**20 + 1]).isfinite().any() for tensor in both.expected.values()
    ):
        raise Skip("the problem has no finite result", SkipKind.NOTHING_TO_COMPARE)
    run, is_ordinary = judge.ReferenceRun(reference, both.inputs), draw.values in ("", "normal")
    for name, expected in both.expected.items():
        if judge.require_right(name, both.got[name].to(expected.device), expected, run, is_ordinary):
            if trial.spec.strict:
                raise Fault(Wrong.PRECISION, TF32_LIMIT)
            trial.limits.append(TF32_LIMIT)


@contextlib.contextmanager
def _saying_when(trial: Trial, pair: Pair, draw: Draw) -> Iterator[None]:
    """Away from the problem's own inputs, a fault says what it needs, and a clean refusal is a limit."""
    try:
        yield
    except Skip:
        raise
    except Fault as fault:
        if not (when := _when(pair, trial.device, draw)):
            raise
        kind = SolutionFault.PARAMETERS if draw.parameters else fault.kind
        opening = "It was tried where" if scope_of(draw) is Scope.EXAMPLE else "Fails when"
        raise Fault(kind, f"{fault}\n{opening} {when}.", fault.evidence) from None
    except Exception as error:
        raised = Raised.of(error)
        if scope_of(draw) is not Scope.EXAMPLE and raised.origin in (Origin.STATEMENT, Origin.COMPILER):
            refusal = f"refuses some calls, as when {_when(pair, trial.device, draw)}: {raised.text.splitlines()[0]}"
            raise trial.limit(Raises.of(error), refusal) from None
        if when := _when(pair, trial.device, draw):
            error.add_note(f"when {when}")
        raise


def _when(pair: Pair, device: str, draw: Draw) -> str:
    conditions = [f"{name} is {value}" for name, value in sizes_of(pair, draw).items()]
    conditions = conditions or [*filter(None, [problem_of(pair).workloads[draw.workload]])]
    if draw.values:
        conditions.append(f"the inputs {OTHER_VALUES[draw.values][0]}")
    if draw.parameters:
        names = [*constant_parameters(problem_model(pair, device, AS_BUILT))]
        conditions.append(f"the parameters that start as all 0 or all 1 are drawn ({', '.join(names[:6])})")
    return " and ".join(conditions)
