"""Holding one call of a module against its twin, by the same checks and the same rule as any op."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.case import Call, Case, Dense
from opcheck.checks.module import require_the_same_writes
from opcheck.checks.registry import BUILT_IN
from opcheck.compare import Results
from opcheck.compat import is_write_to_a_leaf, lacks_backward
from opcheck.domain import Tensor
from opcheck.model.kinds import Wrong
from opcheck.model.outcome import Failed, Outcome, Passed
from opcheck.model.spec import Spec, Tolerance
from opcheck.suites.model.call import Input, ModuleCall, mapped, state_of
from opcheck.suites.model.capture import Side, Visit
from opcheck.support.tensors import inexact, widen
from opcheck.trial.backward import gradients
from opcheck.trial.gradient_oracle import gradient_oracle
from opcheck.trial.modules import paired_parameters, parameters_of
from opcheck.trial.randomness import with_fixed_draws
from opcheck.trial.trial import Trial
from opcheck.workers.steps import outcome_of

# The rule keeps some thirty copies of a gradient in float64, on the CPU.
LARGEST_PARAMETERS = 2**25  # elements, of a module whose parameters' gradients are compared
QUICK_PARAMETER = 2**20  # of one whose gradient is measured in every call
TOLERANCE = Tolerance(nan_may_spread=True, either_rounding=True)


@dataclass(frozen=True)
class Error:
    """Relative to the result, against the twin in float64."""

    own: float = 0.0
    explained: float = 1.0  # the twin's own, or one rounding
    is_of_a_gradient: bool = False
    raised: Exception | None = None

    @property
    def ratio(self) -> float:
        return self.own / self.explained


class Pair:
    """A call of a module and of its twin, as an op and its reference."""

    def __init__(self, visit: Visit, kept: torch.Tensor | None, backend: Any = None) -> None:
        assert visit.twin is not None
        self.visit, self.own, self.twin, self.kept, self.backend = visit, visit.own, visit.twin, kept, backend
        self.names = _names_for(visit.own, [*visit.input_pairs])
        self.tensors = {name: visit.own.inputs[path] for path, name in self.names.items()}
        devices = [tensor.device for tensor in (*self.tensors.values(), *visit.own.outputs.values())]
        self.device = str(next((each for each in devices if each.type != "cpu"), "cpu"))

    @property
    def title(self) -> str:
        kind = type(self.own.module).__name__
        return f"{self.visit.name} ({kind})" if self.visit.name else kind

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether a side has tensors of its own, such as a mask or a cache, which other sizes would not fit."""
        own = len(self.own.inputs), len(self.twin.inputs)
        return own != (len(self.names),) * 2 or bool(state_of(self.own.arguments) or self.kept is not None)

    def functions(self, incoming: bool) -> tuple[ModuleCall, ModuleCall]:
        """With `incoming`, the results get the gradients that they got in the model."""
        labels = {path: re.sub(r"^(output|kwargs)\.?", "", path) or "output" for path in self.visit.output_pairs}
        real = {labels[path]: each for path, each in self.visit.incoming.items() if incoming and path in labels}

        def function(side: Side, inputs: dict[str, str], outputs: dict[str, str], backend: Any = None) -> ModuleCall:
            names = {inputs[path]: name for path, name in self.names.items()}

            def marked(path: str, tensor: torch.Tensor) -> Any:
                return Input(names[path], self.tensors[names[path]].dtype, tensor.dtype) if path in names else tensor

            results = {label: outputs[path] for path, label in labels.items()}
            return ModuleCall(side.module, mapped(marked, side.arguments), results, self.kept, real, backend)

        same = {path: path for path in (*self.names, *labels)}
        return function(self.own, same, same, self.backend), function(
            self.twin, self.visit.input_pairs, self.visit.output_pairs
        )

    @functools.cached_property
    def spec(self) -> Spec:
        params = {name: self._param(tensor) for name, tensor in self.tensors.items()}
        call = Call({}, {name: Dense.of(tensor) for name, tensor in self.tensors.items()})
        op, reference = self.functions(incoming=True)
        return Spec(op, reference, kwargs=params, name=self.title, tolerance=TOLERANCE, example=call)

    def _param(self, tensor: torch.Tensor) -> Tensor:
        # A mask gets no gradient in the model, and a kernel need not give it one.
        is_activation = inexact(tensor) and bool(tensor.numel()) and float(widen(tensor).abs().max()) < 6e4
        place = {"device": str(tensor.device)} if str(tensor.device) != self.device else {}
        return Tensor(*tensor.shape, dtype=tensor.dtype, grad=is_activation and tensor is self._first_float, **place)

    @property
    def _first_float(self) -> torch.Tensor | None:
        return next(filter(inexact, self.tensors.values()), None)

    def trial(self) -> Trial:
        assert self.spec.example is not None
        return Trial(self.spec, self.spec.example, self.device)

    @property
    def parameter_count(self) -> int:
        return sum(each.numel() for each in self.own.module.parameters())

    @property
    def has_large_parameters(self) -> bool:
        """Among those that are trained."""
        return sum(each.numel() for each in parameters_of(self.own.module).values()) > LARGEST_PARAMETERS

    def in_float32(self) -> Pair:
        """With copies of both modules."""

        def widened(side: Side) -> Side:
            arguments = mapped(lambda _, each: each.float() if each.is_floating_point() else each, side.arguments)
            return replace(side, module=copy.deepcopy(side.module).float(), arguments=arguments)

        return Pair(replace(self.visit, own=widened(self.own), twin=widened(self.twin)), self.kept)

    def error(self, with_gradients: bool) -> Error:
        """The worst among the results and the gradients. It only says which calls are worth judging."""
        trial = self.trial()
        try:
            got = with_fixed_draws(lambda: trial.eager)()
            native = with_fixed_draws(lambda: trial.expected)()
            errors = _errors(got, native, with_fixed_draws(lambda: trial.oracle.trusted.exact)())
        except Exception as error:
            return Error(math.inf, raised=error.with_traceback(None))
        if self.own.module.training and _writes_other_buffers(trial):
            return Error(math.inf)
        parameters = {name: t for name, t in parameters_of(trial.spec.op).items() if t.numel() <= QUICK_PARAMETER}
        leaves = [*trial.differentiable, *(name for name in paired_parameters(trial.spec) if name in parameters)]
        worst = max(errors, key=lambda error: error.ratio, default=Error())
        if not (with_gradients and leaves) or trial.random or (worst.own > 0.01 and worst.ratio > 10):
            return worst
        try:
            got, used = gradients(trial.invoke, trial.inputs() | parameters, leaves, remarks=[])
            if used:
                trusted = gradient_oracle(trial, leaves, used, {}).trusted
                errors += [replace(each, is_of_a_gradient=True) for each in _errors(got, trusted.native, trusted.exact)]
        except Exception as error:  # it may have no backward, which `grad` will know
            errors += [] if lacks_backward(error) or is_write_to_a_leaf(error) else [Error(math.inf, 1, True)]
        return max(errors, key=lambda error: error.ratio, default=Error())

    def outcomes(self, with_gradients: bool) -> list[tuple[Case, Outcome]]:
        """Up to the first failure."""
        trial = self.trial()
        plans: list[tuple[str, dict[str, bool]]] = [("dense", {}), ("module", {}), ("distribution", {})]
        plans += [("grad", {})] * with_gradients
        plans += [("grad", {"parameters": True})] * (with_gradients and not self.has_large_parameters)
        found = []
        for name, options in plans:
            case = Case(name, (trial.call,), options)
            outcome = outcome_of(functools.partial(BUILT_IN[name].run, trial, case), self.device)
            if isinstance(outcome, Failed) and outcome.kind == Wrong.PRECISION:  # TF32 is a limit here too
                lenient = Trial(replace(self.spec, inferred=True), trial.call, self.device)
                again = outcome_of(functools.partial(BUILT_IN[name].run, lenient, case), self.device)
                if isinstance(again, Passed) and lenient.limits:
                    outcome = replace(again, limits=tuple(lenient.limits))
            # Whether anything else needs a gradient that it overwrites shows in the module around it.
            if not (isinstance(outcome, Failed) and outcome.kind == Wrong.MUTATION):
                found.append((case, outcome))
                if isinstance(outcome, Failed):
                    break
        return found


def _writes_other_buffers(trial: Trial) -> bool:
    return isinstance(outcome_of(functools.partial(require_the_same_writes, trial), trial.device), Failed)


def _names_for(side: Side, paths: list[str]) -> dict[str, str]:
    """As the module's `forward` calls them."""
    parameters: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.signature(side.module.forward).parameters.values()
        parameters = [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]

    def name(path: str) -> str:
        if (position := re.match(r"args\[(\d+)\]", path)) and int(position[1]) < len(parameters):
            path = parameters[int(position[1])] + path[position.end() :]
        return re.sub(r"\W+", "_", path.removeprefix("kwargs.")).strip("_")

    return {path: name(path) for path in paths}


def _errors(got: Results, native: Results, exact: Results) -> list[Error]:
    """A gradient that is zero in theory is only noise, so each is taken to be at least a share of the largest."""
    peaks = {name: float(widen(each).abs().nan_to_num(0, 0, 0).max()) for name, each in exact.items() if each.numel()}
    least = max((peak for name, peak in peaks.items() if inexact(exact[name])), default=0) / 1000
    errors = []
    for name, peak in peaks.items():
        if not inexact(exact[name]):
            shares = [float((each[name] != exact[name]).float().mean()) for each in (got, native)]
            errors.append(Error(shares[0], max(shares[1], 0.01)))
            continue
        is_open = ~widen(exact[name]).isfinite()
        own, theirs = ((widen(each[name]) - widen(exact[name])).abs().masked_fill(is_open, 0) for each in (got, native))
        sizes = widen(exact[name]).abs().masked_fill(is_open, 0)
        rounding = max(torch.finfo(got[name].dtype).eps, 2**-20) / 4
        for measure in (lambda values: float(values.square().mean().sqrt()), lambda values: float(values.max())):
            size = max(measure(sizes), least if peak < least else 0) or 1
            error = measure(own.nan_to_num(math.inf)) / size
            errors.append(Error(error, max(measure(theirs.nan_to_num(0)) / size, rounding)))
    return errors
