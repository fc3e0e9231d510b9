"""stream: the op's work must be ordered on the caller's CUDA stream, whichever that is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Cost, CostlyCheck, Effort, Needs, Option
from opcheck.checks.other_values import NEEDS_A_GPU, to_restore, with_other_values
from opcheck.checks.selection import typical_calls
from opcheck.checks.with_gradients import WITH_GRADIENTS
from opcheck.compat import keep_stream_busy
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import tensors_in
from opcheck.trial.backward import gradients_of
from opcheck.trial.comparison import require_same
from opcheck.trial.gradient_oracle import gradient_comparer
from opcheck.trial.trial import Trial, differentiable

EXAMPLES_FOR_EACH_CALL = 40
# In milliseconds. Most ops launch within the first, unless the machine is busy. One that waits for the GPU takes all.
DELAYS = (50, 100, 200)
_AS_USUAL = " as on the default stream, so some work is out of order"


class StreamCheck(CostlyCheck):
    name = "stream"
    rule = "all work must be ordered on the caller's CUDA stream"
    options = {"helpers": Option("the streams that the op switches to are busy"), "grad": WITH_GRADIENTS}

    def run(self, trial: Trial, case: Case) -> None:
        if not trial.device.startswith("cuda"):
            raise Skip(NEEDS_A_GPU)
        spec, call, slow_helpers = trial.spec, trial.simplest_layouts, "helpers" in case.options
        if "grad" in case.options:
            require_as_usual = gradient_comparer(trial, _AS_USUAL)
            require_as_usual(late_gradients(trial.invoke, trial.inputs, trial.differentiable, slow_helpers))
            return
        earlier = Trial(spec, with_other_values(spec, call, trial.device, seed=3), trial.device)
        earlier.require_domain()
        expected, given = trial.eager_on_simplest_layouts, earlier.inputs()
        values = {
            name: tensor for name, tensor in trial.inputs(call).items() if name in to_restore(spec, call, trial.device)
        }
        got = with_late_inputs(trial.bound(given), trial.results, given, values, slow_helpers)
        require_same(trial, got, expected, _AS_USUAL)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        spec, slow_helpers = script.spec, "helpers" in case.options
        if "grad" in case.options:
            arguments = f"lambda given: invoke(op, given), inputs, {differentiable(spec, case.call)!r}, {slow_helpers}"
            return f"got = {script.use(late_gradients)}({arguments})\n{script.assertion(failed)}"
        call = with_simplest_layouts(spec, case.call)
        earlier = script.inputs("earlier_inputs", with_other_values(spec, call, script.device, seed=3))
        return f"""\
expected, given = run(op, inputs()), {earlier}()
values = {{name: inputs()[name] for name in {to_restore(spec, call, script.device)!r}}}
args, kwargs = arguments(given)
got = {script.use(with_late_inputs)}(lambda: op(*args, **kwargs), outcome, given, values, {slow_helpers})
{script.assertion(failed, "expected")}"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if not effort.on_gpu:
            raise Skip(NEEDS_A_GPU)
        for index, call in enumerate(typical_calls(spec, calls, effort.examples // EXAMPLES_FOR_EACH_CALL)):
            yield Case(self.name, (call,))
            yield Case(self.name, (call,), {"helpers": True})
            if index == 0 and differentiable(spec, call):
                yield Case(self.name, (call,), {"grad": True})
                yield Case(self.name, (call,), {"grad": True, "helpers": True})

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(shrinking=Cost(each=30))  # each attempt waits for a busy stream


class Delay:
    """Keeps streams busy for a while."""

    def __init__(self, milliseconds: int) -> None:
        self.milliseconds = milliseconds
        self.ends: list[torch.cuda.Event] = []
        self.was_too_short = False

    def hold_up_current_stream(self) -> None:
        keep_stream_busy(self.milliseconds)
        self.ends.append(torch.cuda.current_stream().record_event())

    def note_that_the_op_has_launched(self) -> None:
        self.was_too_short = any(end.query() for end in self.ends)


def with_enough_delay(attempt: Callable[[Delay], Any]) -> Any:
    """Work that is launched after the delay has run out is in order by luck, so it is tried again."""
    with _on_a_new_stream():
        for milliseconds in DELAYS:
            got = attempt(delay := Delay(milliseconds))
            if not delay.was_too_short:
                break
    return got


def with_late_inputs(
    launch: Callable[[], Any],
    read: Callable[..., Any],
    given: dict[str, Any],
    values: dict[str, Any],
    slow_helpers: bool,
) -> Any:
    """On a stream that first waits, and only then writes `values` into `given`. A launch elsewhere reads old ones.

    `read` takes the results on that stream too, and so too early for a slow helper stream that was not joined.
    """
    old_values = {name: given[name].clone() for name in values}

    def write(tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            given[name].copy_(tensor)

    def attempt(delay: Delay) -> Any:
        write(old_values)
        torch.cuda.synchronize()
        read(launch(), given)  # the first allocation on a stream waits for the whole device
        torch.cuda.synchronize()
        if not slow_helpers:
            delay.hold_up_current_stream()
        write(values)
        with _other_streams_busy(delay) if slow_helpers else _other_streams_joined():
            output = launch()
            delay.note_that_the_op_has_launched()
            return read(output, given)

    return with_enough_delay(attempt)


def late_gradients(
    forward: Callable[[dict[str, Any]], Any], inputs: Callable[[], Any], leaves: Sequence[str], slow_helpers: bool
) -> dict[str, torch.Tensor]:
    """The same for the backward, whose incoming gradients are what comes late."""

    def gradients_through(hook: Callable[[torch.Tensor], torch.Tensor], delay: Delay) -> dict[str, torch.Tensor]:
        def hooked(given: dict[str, Any]) -> Any:
            for name in leaves:
                given[name].register_hook(lambda _: delay.note_that_the_op_has_launched())
            for result in tensors_in(output := forward(given)).values():
                if result.requires_grad:
                    result.register_hook(hook)
            return output

        return gradients_of(hooked, inputs(), leaves)

    def attempt(delay: Delay) -> dict[str, torch.Tensor]:
        def late(gradient: torch.Tensor) -> torch.Tensor:
            arriving = -gradient  # what a launch on another stream will read
            if not slow_helpers:
                delay.hold_up_current_stream()
            return arriving.copy_(gradient)

        # Other values stay in the memory that the next run gets.
        gradients_through(lambda gradient: (-gradient).clone(), delay)
        torch.cuda.synchronize()
        with _other_streams_busy(delay) if slow_helpers else _other_streams_joined():
            return gradients_through(late, delay)

    return with_enough_delay(attempt)


@contextlib.contextmanager
def _on_a_new_stream() -> Iterator[None]:
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.synchronize()


def _other_streams_busy(delay: Delay) -> contextlib.AbstractContextManager[Any]:
    """`torch.cuda.stream` switches through this function. A switch in C++ is not seen."""
    own, set_stream = torch.cuda.current_stream(), torch.cuda.set_stream
    delayed = {own}

    def switch(stream: torch.cuda.Stream) -> None:
        set_stream(stream)
        if stream not in delayed:
            delayed.add(stream)
            delay.hold_up_current_stream()

    return mock.patch.object(torch.cuda, "set_stream", switch)


def _other_streams_joined() -> contextlib.AbstractContextManager[Any]:
    """Or a missing join would show by chance, in a case that may not replay. Busy helpers always show it."""
    own, set_stream = torch.cuda.current_stream(), torch.cuda.set_stream

    def switch(stream: torch.cuda.Stream) -> None:
        if stream == own:
            own.wait_stream(torch.cuda.current_stream())
        set_stream(stream)

    return mock.patch.object(torch.cuda, "set_stream", switch)
