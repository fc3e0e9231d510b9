"""graph: once captured in a CUDA graph, the op must be right on the values that its inputs have at each replay."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, Cost, CostlyCheck, Effort, Failure, Needs, RunCase
from opcheck.checks.other_values import NEEDS_A_GPU, to_restore, with_other_values
from opcheck.checks.selection import typical_calls
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.endings import Fault, Outside, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import bits
from opcheck.trial.comparison import require_same
from opcheck.trial.trial import Trial

REPLAYS = 3  # a buffer that is never cleared, or two that take turns, show only after the first
DRAWS = 12
EXAMPLES_FOR_EACH_CALL = 50


class GraphFault(Kind):
    CAPTURE = "capture"
    SAME_DRAWS = "same draws"


class GraphCheck(CostlyCheck):
    name = "graph"
    rule = "a replay of a CUDA graph must give what a plain call gives"
    blocked_by = (*FORWARD, "stream")  # a launch on another stream is left out of the graph

    def run(self, trial: Trial, case: Case) -> None:
        if not trial.device.startswith("cuda"):
            raise Skip(NEEDS_A_GPU)
        spec, given = trial.spec, trial.inputs(trial.simplest_layouts)
        if any(spec.tensors[name].device == "cpu" for name in spec.mutated):
            raise Skip("the op writes to a tensor on the CPU, which no CUDA graph does")
        others = _valid([Trial(spec, call, trial.device) for call in _replayed_calls(spec, case.call, trial.device)])
        expected = [other.eager for other in others]  # first, since an eager call may reset what a replay leaves
        call = trial.bound(given)
        try:
            graph, output = captured(call)
        except Exception as error:
            where = f" (at {Raised.of(error).where})" if Raised.of(error).where else ""
            raise trial.limit(GraphFault.CAPTURE, f"cannot be captured in a CUDA graph{where}") from error
        if trial.op_is_random and not spec.mutated:
            require_new_draws(graph, lambda: trial.results(output, given), lambda: trial.run(given))
            return
        for number, (other, eager) in enumerate(zip(others, expected), 1):
            replay(graph, given, other.inputs(), to_restore(spec, case.call, trial.device))
            require_same(other, trial.results(output, given), eager, f" as without a CUDA graph, in replay {number}")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        spec, device = script.spec, script.device
        if failed.kind == GraphFault.SAME_DRAWS:
            return f"""\
given = inputs()
graph, output = {script.use(captured)}(lambda: invoke(op, given))
{script.use(require_new_draws)}(graph, lambda: outcome(output, given), lambda: run(op, given))"""
        first = script.inputs("captured_inputs", with_simplest_layouts(spec, case.call))
        calls = enumerate(_replayed_calls(spec, case.call, device), 1)
        makers = ", ".join(script.inputs(f"replayed_inputs_{number}", call) for number, call in calls)
        return f"""\
makers, given = [{makers}], {first}()
eager = [run(op, make()) for make in makers]
args, kwargs = arguments(given)
graph, output = {script.use(captured)}(lambda: op(*args, **kwargs))
for make, expected in zip(makers, eager):
    {script.use(replay)}(graph, given, make(), {to_restore(spec, case.call, device)!r})
    got = outcome(output, given)
    {script.assertion(failed, "expected", any_shape=True)}"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if not effort.on_gpu:
            raise Skip(NEEDS_A_GPU)
        for call in typical_calls(spec, calls, effort.examples // EXAMPLES_FOR_EACH_CALL):
            yield Case(self.name, (call,))

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(shrinking=Cost(each=15))

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        return (case, failed) if isinstance(failed.kind, GraphFault) else None  # these hold for any call


def _replayed_calls(spec: Spec, call: Call, device: str) -> list[Call]:
    call = with_simplest_layouts(spec, call)
    return [*(with_other_values(spec, call, device, seed) for seed in range(1, REPLAYS)), call]


def _valid(trials: Sequence[Trial]) -> list[Trial]:
    valid = []
    for trial in trials:
        with contextlib.suppress(Outside):
            trial.require_domain()
            valid.append(trial)
    return valid


def captured(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph and its output, after the warm-up that torch asks for."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
        call()
        # A wait for the device is the usual obstacle. It would spoil a capture, and with it the process.
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            # An op may wait only while it is not being captured.
            with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
                call()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
        with torch.cuda.graph(graph, stream=stream):
            return graph, call()


def require_new_draws(graph: torch.cuda.CUDAGraph, replayed: Callable[[], Any], eager: Callable[[], Any]) -> None:
    """A seed that is read on the host stays in the graph. Results that never repeat cannot all agree by chance."""

    def distinct(draw: Callable[[], Any]) -> int:
        return len({repr([bits(result) for result in draw().values()]) for _ in range(DRAWS)})

    def replay() -> Any:
        graph.replay()
        return replayed()

    if distinct(replay) == 1 and distinct(eager) == DRAWS:
        raise Fault(GraphFault.SAME_DRAWS, "draws the same random numbers in every replay of a CUDA graph")


def replay(graph: torch.cuda.CUDAGraph, given: dict[str, Any], values: dict[str, Any], names: Sequence[str]) -> None:
    for name in names:
        given[name].copy_(values[name])
    graph.replay()
