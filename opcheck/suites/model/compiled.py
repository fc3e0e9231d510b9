"""The smallest part of a model that is wrong when compiled. Each part is compiled on its own, from the outside in."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Case
from opcheck.compat import compiler_settings_kept, lacks_compiler, without_graph_caches
from opcheck.errors import UsageError
from opcheck.model.outcome import Failed, Passed
from opcheck.model.scope import Scope
from opcheck.suites.model.blame import FAR_OFF, Verdicts
from opcheck.suites.model.call import mapped
from opcheck.suites.model.capture import Visit, run_the_model
from opcheck.suites.model.judge import Pair

LARGEST_COPY = 2**28  # parameters of a model that is also compiled in float32
# In float32 a right compiler stays below this share, also through a deep model and with TF32.
LEAST_ERROR = 2e-3


def judge_compiled(
    model: torch.nn.Module, arguments: dict[str, Any], backend: Any, verdicts: Verdicts, kept: torch.Tensor | None
) -> None:
    with compiler_settings_kept():
        without_graph_caches()
        for variant, given in _precisions(model, arguments):
            try:
                *_, whole = run_the_model(variant, given, with_gradients=False)
            except Exception:
                if variant is model:
                    raise
                verdicts.run.left_out.append("compiling in float32, which the model does not take")
                continue
            if _Bisection(backend, verdicts, kept).blames(whole):
                return


def _precisions(model: torch.nn.Module, arguments: dict[str, Any]) -> Iterator[tuple[torch.nn.Module, dict[str, Any]]]:
    """In half precision, the drift of a whole model hides a fault of some percent in one of its layers."""
    yield model, arguments
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    if any(each.itemsize == 2 for each in parameters) and sum(each.numel() for each in parameters) <= LARGEST_COPY:
        yield copy.deepcopy(model).float(), mapped(lambda _, t: t.float() if t.is_floating_point() else t, arguments)


class _Bisection:
    def __init__(self, backend: Any, verdicts: Verdicts, kept: torch.Tensor | None) -> None:
        self.backend, self.verdicts, self.kept = backend, verdicts, kept
        self.with_gradients = True

    def blames(self, visit: Visit) -> bool:
        """Whether this call is wrong when compiled. Then it, or a part of it, has a finding."""
        pair = self._against_itself(visit)
        if not (visit.is_paired and self._is_off(pair)):
            return False
        # A part that holds others is likelier to be at fault than one of torch's own layers.
        for child in sorted(visit.children, key=lambda each: type(each.own.module).__module__.startswith("torch.")):
            if self.blames(child):
                return True
        torch.compiler.reset()
        failures = (each for each in pair.outcomes(self.with_gradients) if isinstance(each[1], Failed))
        for case, failed in itertools.islice(failures, 1):
            self._blame(pair, case, failed)
            return True
        return False

    def _against_itself(self, visit: Visit) -> Pair:
        visit.twin = visit.own
        visit.input_pairs, visit.output_pairs = (
            {path: path for path in each} for each in (visit.own.inputs, visit.own.outputs)
        )
        return Pair(visit, self.kept, self.backend)

    def _is_off(self, pair: Pair) -> bool:
        torch.compiler.reset()
        error = pair.error(self.with_gradients)
        if error.raised and lacks_compiler(error.raised):
            raise UsageError("nothing can be compiled: Inductor found no working C++ compiler or Triton")
        self.verdicts.errors.setdefault(pair.visit.name, error)
        if error.ratio <= FAR_OFF or error.own <= LEAST_ERROR:
            self.verdicts.count("compile", Passed())
            return False
        self.verdicts.errors[pair.visit.name] = error
        self.with_gradients &= error.is_of_a_gradient  # a backward is half the time to compile
        return True

    def _blame(self, pair: Pair, case: Case, failed: Any) -> None:
        self.verdicts.blame(pair, case, replace(failed, message=f"when compiled, {failed.message}"), Scope.EXAMPLE)
