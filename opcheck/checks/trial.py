"""One call under test: its inputs, and the runs of the op and the reference that several checks share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from opcheck.case import Call, Case, Dense
from opcheck.case.dense import Transform, dtype_name
from opcheck.case.values import MATRIX_PATTERNS
from opcheck.checks.endings import Fault, Outside, Skip
from opcheck.checks.precision import Precision, precisions
from opcheck.checks.randomness import generator_states, uses_its_draws
from opcheck.checks.slices import SLICE_ELEMENTS, roughly_equal, slices
from opcheck.checks.ties import Retied
from opcheck.checks.tolerance import Oracle, Results, Steps, Trusted
from opcheck.checks.tolerance.formats import Coarser, coarser_formats
from opcheck.checks.tolerance.oracle import Comparison
from opcheck.checks.tolerance.trusted import Evaluate
from opcheck.compat import tree_map_only
from opcheck.kinds import Kind, Raises, SkipKind, Wrong
from opcheck.outcome import Drift, Imprecise, Outline, Skipped
from opcheck.raised import is_own_error
from opcheck.spec import Spec
from opcheck.strategies.edits import elements, jittered, refilled, with_simplest_layouts
from opcheck.strategies.inputs import simplest_call
from opcheck.tensors import changes_noted, inexact, not_compared, results

reference_listeners: list[Callable[[], None]] = []  # each is called before a run of a reference


class Trial:
    def __init__(self, spec: Spec, call: Call, device: str, baseline: Results | None = None) -> None:
        self.spec, self.call, self.device = spec, call, device
        self.baseline = baseline  # what the op gave for this call in a process that had run nothing else
        # A check that passes may add to these what the reader of the report should know.
        self.notes: list[str] = []
        self.limits: list[str] = []
        self.sharpness: dict[str, float] = {}
        self.leads: list[Case | Skipped] = []  # to run next, for a later case

    def limit(self, kind: Kind | Raises, text: str) -> Fault | Skip:
        """The exception for something that the op does not do, and that no spec promises."""
        return Fault(kind, text) if self.spec.strict else Skip(text, SkipKind.LIMIT)

    def inputs(self, call: Call | None = None, **options: Any) -> dict[str, Any]:
        """New tensors each time: a copy would lose the layout, and an earlier run may have written to them."""
        return self.spec.inputs(call or self.call, self.device, **options)

    def invoke(self, inputs: dict[str, Any], function: Callable[..., Any] | None = None) -> Any:
        """Call the op, or a function that takes the op's arguments."""
        args, kwargs = self.spec.arguments(inputs)
        return (function or self.spec.op)(*args, **kwargs)

    def invoke_reference(self, inputs: dict[str, Any]) -> Any:
        assert self.spec.reference is not None
        for listener in reference_listeners:
            listener()
        args, kwargs = self.spec.arguments(inputs, convert=False)
        return self.spec.reference(*args, **kwargs)

    def invoke_if_valid(self, inputs: dict[str, Any]) -> Any:
        """For inputs that a check has made up. The reference goes first, since outside its domain the op may crash."""
        if self.spec.reference:
            self.invoke_reference(tree_map_only(torch.Tensor, lambda t: t.detach().clone(), inputs))
        return self.invoke(inputs)

    def results(self, output: Any, inputs: dict[str, Any]) -> Results:
        return results(output, {name: inputs[name] for name in self.spec.mutated})

    def run(self, inputs: dict[str, Any], function: Callable[..., Any] | None = None) -> Results:
        return self.results(self.invoke(inputs, function), inputs)

    @cached_property
    def simplest_layouts(self) -> Call:
        return with_simplest_layouts(self.spec, self.call)

    @cached_property
    def _first_run(self) -> tuple[Any, dict[str, Any], bool]:
        inputs, before = self.inputs(), generator_states(self.spec, self.device)
        return self.invoke(inputs), inputs, generator_states(self.spec, self.device) != before

    @property
    def output(self) -> Any:
        return self._first_run[0]

    @cached_property
    def random(self) -> bool:
        if self.spec.random or not self._first_run[2]:
            return self.spec.random

        def run(call: Call) -> Results:
            return self.results(self.invoke_if_valid(inputs := self.inputs(call)), inputs)

        return uses_its_draws(self.spec, self.call, self.device, run)

    @cached_property
    def eager(self) -> Results:
        return self.results(*self._first_run[:2])

    def compare(self, oracle: Oracle, name: str, got: torch.Tensor, *more: Any, **options: Any) -> bool:
        """As `Oracle.compare`, but an error that a coarser precision explains is named for what it is."""
        try:
            return oracle.compare(name, got, *more, **options)
        except Fault as error:
            fault = error
        for precision in self.precisions(oracle.trusted.gradients):
            try:
                decided = oracle.with_tolerance(precision.tolerance).compare(name, got, *more, **options)
            except Fault:
                continue
            if precision.is_limit:
                self.limits.append(precision.message)
                return decided
            mismatch = fault.evidence
            evidence = Imprecise(mismatch.name, mismatch.got, mismatch.expected, mismatch.bound, precision.tolerance)
            if not isinstance(mismatch, Drift):
                raise Fault(Wrong.PRECISION, f"{precision.message}\n{fault}", evidence)
        raise fault

    def precisions(self, gradients: bool = False) -> Iterator[Precision]:
        return precisions(self.spec, self.call, self.device, gradients, self._coarser_format)

    def _coarser_format(self, at_own_sizes: bool) -> Coarser | None:
        if at_own_sizes:
            return _coarser_format(Trial(self.spec, refilled(self.spec, self.simplest_layouts), self.device))
        dtypes = tuple((name, tensor.dtype) for name, tensor in self.call.tensors.items())
        return _coarser_format_on_plain_calls(self.spec, self.device, dtypes)

    @cached_property
    def eager_on_simplest_layouts(self) -> Results:
        return self.eager if self.simplest_layouts == self.call else self.run(self.inputs(self.simplest_layouts))

    def require_domain(self) -> None:
        """The reference decides what is valid. Without one, the op on its simplest layout does."""
        for name, tensor in self.call.tensors.items():
            if tensor.numel and self.spec.tensors[name].has_too_few_values(self.call.sizes):
                raise Outside(f"the bounds of {name} leave too few values")
        for name, size in self.spec.sizes.items():
            if size.bounds and not size.is_within_bounds(self.call.sizes):
                raise Outside(f"the other sizes leave no value for {name}")
        for name, tensor in self.spec.settled(self.call).tensors.items():
            high = self.spec.tensors[name].fill(self.call.sizes, "normal", 0).high
            if tensor is not self.call.inputs[name] and high is not None and tensor.tensor().max() > high:
                raise Outside(f"the bounds of {name} leave too few values")
        try:
            _ = self.expected if self.spec.reference else self.eager_on_simplest_layouts
        except Exception as error:
            if is_own_error(error):
                raise Outside("opcheck cannot build the inputs or read the results") from error
            raise Outside(f"the {'reference' if self.spec.reference else 'op'} raises") from error

    @cached_property
    def expected(self) -> Results:
        inputs = self.inputs()
        with changes_noted(self.tensors(inputs)) as self.reference_mutated:
            output = self.invoke_reference(inputs)
        return self._reference_results(output, inputs)

    def _reference_draws(self) -> bool:
        before = generator_states(self.spec, self.device)
        self.invoke_reference(self.inputs())
        return generator_states(self.spec, self.device) != before

    def _reference_results(self, output: Any, inputs: dict[str, Any]) -> Results:
        # A reference that returns what the op writes in place says nothing through its own, unchanged inputs.
        updated = [name for name in self.spec.mutated if name in self.reference_mutated or output is None]
        return results(output, {name: inputs[name] for name in updated})

    def tensors(self, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: inputs[name] for name in self.call.tensors}

    def following(self, steps: Steps | None, inputs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """The context for a run on widened inputs, which `steps` is to follow."""
        if steps is None:
            return contextlib.nullcontext()
        for name, tensor in self.call.tensors.items():
            steps.admit(inputs[name], tensor.dtype)
        return steps.following()

    @cached_property
    def oracle(self) -> Oracle:
        def reference(transform: Transform, steps: Steps | None) -> Results:
            inputs = self.inputs(self.simplest_layouts, transform=transform)
            with self.following(steps, inputs):
                output = self.invoke_reference(inputs)
            return self._reference_results(output, inputs)

        def op(transform: Transform, steps: Steps | None) -> Results:
            return self.run(self.inputs(self.simplest_layouts, transform=transform))

        if self.spec.reference:
            return Oracle(self.trusted(reference, self.expected), self.spec.multilinear)
        return Oracle(self.trusted(op, self.eager_on_simplest_layouts, is_reference=False))

    def trusted(self, evaluate: Evaluate, native: Results, **options: Any) -> Trusted:
        inputs = [tensor.tensor() for tensor in self.call.tensors.values()]
        return Trusted(evaluate, native, inputs, self.spec.tolerance, **options)

    def require_right(self, got: Results) -> None:
        """Hold the op's results against the reference's: which there are, then their shapes, dtypes and values."""
        if not self.expected:
            raise Skip("the reference returns nothing to compare", SkipKind.NOTHING_TO_COMPARE)
        names = self.own_names(got)
        outline = {}
        smallest = min((t.dtype.itemsize for t in self.call.tensors.values() if inexact(t.dtype)), default=0)
        for name, expected in self.expected.items():
            dtype = got[names[name]].dtype if names[name] in got else expected.dtype
            narrower = inexact(dtype) and inexact(expected) and smallest <= dtype.itemsize < expected.dtype.itemsize
            excused = narrower and self.spec.tolerance.wider_reference
            outline[names[name]] = tuple(expected.shape), dtype if excused else expected.dtype
        # An op that works in place may return its input too, where the reference returns nothing.
        prefix = "output" if any(name.startswith("output") for name in outline) else "output["
        try:
            require_outline({name: t for name, t in got.items() if name in outline or name.startswith(prefix)}, outline)
            decided = self._require_values(got, names)
        except Fault as fault:
            if fault.kind != Wrong.DTYPE:
                self._skip_if_open()
            raise
        if not decided:
            reason = "there is nothing to compare, since the reference overflows or jumps at every element"
            raise Skip(reason, SkipKind.NOTHING_TO_COMPARE)
        unchecked = [name for name in got if name.startswith("updated") and name not in outline]
        self._note_not_compared(unchecked)

    def _skip_if_open(self) -> None:
        """For a result that differs from the reference's, where that is not the only right one."""
        for name, tensor in self.call.tensors.items():
            # No draw repeats these, but the example may.
            if (
                self.call == self.spec.example
                and self.spec.tensors[name].pattern == "all_unique"
                and tensor.tensor().unique().numel() < tensor.numel
            ):
                raise Skip(f"{name} names a place twice, so either of its values is right")
        has_selection = any(not inexact(t) or t.dim() == 1 for t in self.expected.values())
        if has_selection and self.oracle.trusted.has_unsteady_shapes():
            raise Skip("a rounding error changes what the reference selects", SkipKind.NOTHING_TO_COMPARE)

    def _note_not_compared(self, more: Sequence[str] = ()) -> None:
        if names := [*not_compared(self.output), *more]:
            self.notes.append(f"Not compared: {', '.join(names)}.")

    def require_same(self, got: Results, other: Results, source: str) -> None:
        """Hold two runs of the op against each other. `source` says, for the message, where `other` came from."""
        if not other:
            raise Skip("the op returns nothing to compare", SkipKind.NOTHING_TO_COMPARE)
        require_outline(got, {name: (tuple(t.shape), t.dtype) for name, t in other.items()}, source)
        names = {name: own for name, own in self.own_names(got).items() if own in got} if self.spec.reference else {}
        self._require_values(got, names | {own: own for own in got if own not in names.values()}, other, source)
        self._note_not_compared()

    def own_names(self, got: Results) -> dict[str, str]:
        """The op's name for each of the reference's results. They pair by position where the names differ."""
        own = [name for name in got if name.startswith("output")] or [*got]
        wanted = [name for name in self.expected if name.startswith("output")]
        paired = dict(zip(wanted, own)) if len(own) == len(wanted) and {*own} != {*wanted} else {}
        return {name: paired.get(name, name) for name in self.expected}

    def _require_values(
        self, got: Results, names: dict[str, str], other: Results | None = None, source: str = ""
    ) -> bool:
        """Returns whether any element was decided."""
        # A reference that draws no numbers has one right result, however random the op is.
        if self.random and (other is not None or self.spec.random or self._reference_draws()):
            raise Skip("the op is random, so only shapes and dtypes were compared", SkipKind.RANDOM)
        if (decided_in_slices := self._require_slices(got, names, other, source)) is not None:
            return decided_in_slices
        try:
            compare = functools.partial(self.compare, self.oracle)
            decided = [
                compare(name, got[own], other[own] if other else None, own, source) for name, own in names.items()
            ]
        except Fault:
            if self._right_with_other_ties(got):
                return True
            raise
        return any(decided)

    def _require_slices(self, got: Results, names: dict[str, str], other: Results | None, source: str) -> bool | None:
        """For a huge call, on whose slices the reference gives the slices of its result. Otherwise it returns None."""
        if not self.spec.reference or names.keys() != self.expected.keys():
            return None
        decided = None
        for piece in slices(self.spec, self.call):
            part = Trial(self.spec, piece.call, self.device)
            part.random, part.limits = False, self.limits
            try:
                part.require_domain()
            except Outside:
                return None
            expected = piece.of_results(self.expected, part.expected)
            if expected is None or not roughly_equal(expected, part.expected):
                return None
            shapes = {own: part.expected[name] for name, own in names.items()}
            ours, theirs = (
                piece.of_results({own: each[own] for own in shapes}, shapes) for each in (got, other or got)
            )
            assert ours is not None
            try:
                decided = part._require_values(ours, names, theirs if other else None, source) or bool(decided)
            except Fault as fault:
                where = f", in the slice of {piece.length} from {piece.start}"
                # The values of a slice are no evidence for a script that makes the whole call.
                raise Fault(fault.kind, f"{fault}{where}") from None
        return decided

    def _right_with_other_ties(self, got: Results) -> bool:
        if self.spec.reference is None or isinstance(self.spec.reference, Retied):
            return False
        for last_first in (False, True):
            reference = Retied(self.spec.reference, got.values(), last_first)
            other = Trial(replace(self.spec, reference=reference), self.call, self.device)
            other.random, other._first_run = False, self._first_run
            with contextlib.suppress(Exception):
                other.require_domain()
                if reference.changed:
                    other.require_right(got)
                    return True
        return False

    @cached_property
    def differentiable(self) -> list[str]:
        return differentiable(self.spec, self.call)


@functools.lru_cache(maxsize=16)
def _coarser_format_on_plain_calls(
    spec: Spec, device: str, dtypes: tuple[tuple[str, torch.dtype], ...]
) -> Coarser | None:
    """The simplest call may be too small to show a format. The example then has the sizes that the op is made for."""
    calls = [simplest_call(spec)]
    if spec.example and elements(spec.example) <= SLICE_ELEMENTS:
        calls.append(refilled(spec, spec.example))
    for call in calls:
        for name, dtype in dtypes:
            if tensor := call.tensors.get(name):
                call = call.with_inputs({name: tensor.with_values(tensor.tensor().to(dtype))})
        if coarser := _coarser_format(Trial(spec, call, device)):
            return coarser
    return None


def _coarser_format(trial: Trial) -> Coarser | None:
    def comparison(trial: Trial, name: str) -> Comparison:
        trial.require_domain()
        return Comparison(trial.oracle, name, trial.eager[trial.own_names(trial.eager)[name]])

    spec, call = trial.spec, trial.call
    floats = [name for name, tensor in call.tensors.items() if tensor.dtype.is_floating_point]
    with contextlib.suppress(Exception):  # then the call shows nothing, and the failure at hand stands
        nearby = Trial(spec, jittered(spec, call, floats, seed=0), trial.device)
        for name in trial.expected if spec.reference else ():
            if formats := [*coarser_formats(comparison(trial, name), functools.partial(comparison, nearby, name))]:
                # On ordinary values, int8 errs much as bfloat16 does. Beside an outlier it loses all the others.
                harder = Trial(spec, refilled(spec, call, "outlier"), trial.device)
                return next((each for each in formats if _is_right_in(each.operands, harder, name)), formats[0])
    return None


def _is_right_in(operands: torch.dtype, trial: Trial, name: str) -> bool:
    try:
        trial.require_domain()
        oracle = trial.oracle.with_tolerance(replace(trial.spec.tolerance, operands=operands))
        oracle.compare(name, trial.eager[trial.own_names(trial.eager)[name]])
    except Exception:
        return False
    return True


def differentiable(spec: Spec, call: Call) -> list[str]:
    """The inputs that a gradient may be asked for."""
    names = []
    for name, tensor in call.tensors.items():
        param = spec.tensors[name]
        has_autograd = isinstance(tensor, Dense) and inexact(tensor.dtype) and tensor.dtype.itemsize > 1
        # Off a matrix pattern, a gradient is a matter of convention.
        is_free = param.pattern not in MATRIX_PATTERNS and not param.convert and name not in spec.mutated
        if param.grad and has_autograd and is_free:
            names.append(name)
    return names


def require_outline(got: Results, outline: Outline, source: str = "") -> None:
    if got.keys() != outline.keys():
        raise Fault(Wrong.SHAPE, f"the results are {list(got)}, expected {list(outline)}{source}", outline)
    for name, (shape, dtype) in outline.items():
        if got[name].shape != shape:
            raise Fault(
                Wrong.SHAPE, f"{name} has shape {list(got[name].shape)}, expected {list(shape)}{source}", outline
            )
        if got[name].dtype != dtype:
            found, wanted = dtype_name(got[name].dtype), dtype_name(dtype)
            raise Fault(Wrong.DTYPE, f"{name} has dtype {found}, expected {wanted}{source}", outline)
