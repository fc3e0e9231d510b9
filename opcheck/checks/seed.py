"""seed: a random op repeats its draws from the same seed, and when torch's generators are rewound.

Activation checkpointing rewinds them to run a forward again. With other draws then, the gradients are silently wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import CostlyCheck, Effort, Option
from opcheck.checks.selection import of_other_forms, typical_calls
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import tensors_in, unlike
from opcheck.trial.backward import attached
from opcheck.trial.trial import Trial

OTHER_DRAWS = 0.01  # of a result's elements must differ grossly; another order of a sum moves fewer
REPEATS = 3  # a few draws may agree by chance


class SeedFault(Kind):
    IGNORED = "ignores its seed"
    NOT_REWOUND = "not rewound"


class SeedCheck(CostlyCheck):
    name = "seed"
    rule = "a random op must repeat its draws where its reference does"
    options = {"rewound": Option(essential=True), "zero": Option("the seed is 0")}

    def suits(self, spec: Spec) -> bool:
        return bool(spec.reference) and not spec.stock

    def run(self, trial: Trial, case: Case) -> None:
        if not trial.random:
            raise Skip("the op is not random")
        spec, is_rewound = trial.spec, "rewound" in case.options
        if is_rewound and not _has_results_with_gradients(trial):
            raise Skip("the op has no backward")

        def repeats(function: Any, convert: bool) -> bool:
            def arguments() -> Any:
                return spec.arguments(trial.inputs() | _zeroed(spec, case), convert)

            return repeats_its_draws(function, arguments, is_rewound)

        if not repeats(spec.reference, convert=False):
            raise Skip("the reference does not repeat its draws either")
        if repeats(spec.op, convert=True):
            return
        if is_rewound:
            message = "draws other numbers when torch's generator is rewound, so its gradients are wrong under "
            raise Fault(SeedFault.NOT_REWOUND, message + "activation checkpointing\nTake its seed from that generator.")
        raise Fault(
            SeedFault.IGNORED, "gives other results from the same seed or generator, and the reference does not"
        )

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        arguments = f"lambda: arguments(inputs() | {_zeroed(script.spec, case)!r})"
        return f"assert {script.use(repeats_its_draws)}(op, {arguments}, {'rewound' in case.options}), 'other draws'"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        first = typical_calls(spec, calls, 0)[-1:]
        yield from (Case(self.name, (call,), {"rewound": True}) for call in first)
        if spec.seeds or any(isinstance(leaf, torch.Generator) for leaf in spec.leaves.values()):
            yield from (Case(self.name, (call,)) for call in [*first, *of_other_forms(calls)])
            yield from (Case(self.name, (call,), {"zero": True}) for call in first if spec.seeds)


def _has_results_with_gradients(trial: Trial) -> bool:
    try:
        return any(attached(trial.invoke, trial.inputs(), trial.differentiable).values())
    except RuntimeError:
        return False


def _zeroed(spec: Spec, case: Case) -> dict[str, int]:
    """The seeds that are numbers. One that is a constant of the spec is not among the call's inputs."""
    numbers = [name for name in spec.seeds if name not in case.call.tensors]
    return dict.fromkeys(numbers, 0) if "zero" in case.options else {}


def repeats_its_draws(function: Callable[..., Any], arguments: Callable[[], Any], is_rewound: bool) -> bool:
    """Each call starts from the same state: of torch's own generators if `is_rewound`, or else of those it is given."""

    def run() -> list[torch.Tensor]:
        args, kwargs = arguments()
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        for generator in (torch.default_generator, *torch.cuda.default_generators) if is_rewound else given:
            generator.set_state(states.setdefault(generator, generator.get_state()))
        output = function(*args, **kwargs)
        return [each.detach().clone() for each in tensors_in((output, args, kwargs)).values()]

    states: dict[torch.Generator, torch.Tensor] = {}
    first = run()
    pairs = (pair for _ in range(REPEATS) for pair in zip(run(), first))
    return not any(a.shape != b.shape or unlike(a, b).float().mean() > OTHER_DRAWS for a, b in pairs)
