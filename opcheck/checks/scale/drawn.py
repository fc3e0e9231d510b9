"""One size at a time is as large as in a model, and the op is held against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from opcheck.case import Call, Case
from opcheck.case.call import Sizes
from opcheck.checks.base import Effort
from opcheck.checks.dense import DenseCheck, leave_out_what_torch_refuses
from opcheck.checks.grad import GradCheck
from opcheck.checks.scale.enlargement import Enlargement, Unit, plain_call, size_of, unit_of_size
from opcheck.checks.scale.room import seconds_of
from opcheck.compare import Results
from opcheck.compare.noise import eps
from opcheck.domain import Size
from opcheck.inputs.sizes import bounded, simplest_sizes
from opcheck.model.kinds import SkipKind
from opcheck.model.outcome import Failed, Skipped
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.clock import busy_seconds
from opcheck.support.tensors import differs, inexact, widen
from opcheck.trial.backward import gradients
from opcheck.trial.gradient_oracle import gradient_oracle, has_backward
from opcheck.trial.trial import Trial

# Hidden sizes and contexts, and then a vocabulary. Each is tried only if the one before was quick.
LENGTHS = (4096, 8192, 16_384, 151_936)
FIRST_ON_CPU = 512  # there an op may be slow even at the first of those, and a new size needs no build
SHORTEST = 1024  # a size that may be no longer than this is left to the other checks
# Of one tensor. The tolerance rule works on the CPU, on some thirty copies in float64.
MOST_ELEMENTS, MOST_ELEMENTS_FOR_GRADIENTS = 2**21, 2**19
CHEAP_ELEMENTS = 2**21
SECONDS_ON_CPU, SECONDS_ON_GPU = 0.5, 2.0  # for one case
LONG_SUM_ERROR = 2**-18  # the share by which the order of a long sum may move it in float32
# Rows and columns. In tiles of 16 to 256, each has several, and the rows never fill whole groups of 4 or 8 tiles.
RAGGED_TILES = (1168, 336)
ENOUGH_SUMS = 16
INCOMING = "positive"  # gradients of both signs would cancel, and keep a sum over the long size small


class Drawn(Enlargement):
    def cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if spec.reference is None:
            return
        for size in spec.sizes.values():
            if (lengths := lengths_of(size)) and (sizes := smallest_beside(spec, calls, size, lengths[-1])):
                case = Case("scale", (plain_call(spec, sizes),), {"along": size.name})
                first = _first_length(size, effort.on_gpu)
                if elements_at(spec, sizes, size, first) <= ceiling(spec):
                    yield from filter(None, [self.with_amount(spec, case, first)])

    def run(self, trial: Trial, case: Case) -> None:
        if "grad" in case.options:
            if not _has_close_gradients(trial):
                GradCheck().run(trial, _as_grad(case))
            return
        if trial.spec.stock:
            leave_out_what_torch_refuses(trial)
        _ = trial.eager  # before the clock starts, since the op may build a kernel
        start = busy_seconds()
        if not _are_close(trial.eager, trial.expected):
            DenseCheck().run(trial, Case(DenseCheck.name, case.calls))
        if "along" in case.options:
            trial.leads += self._leads(trial, case, seconds_to_judge=busy_seconds() - start)

    def _leads(self, trial: Trial, case: Case, seconds_to_judge: float) -> Iterator[Case | Skipped]:
        spec, size, length = trial.spec, size_of(trial.spec, case), self.amount(case)

        def largest_tensor(at: int) -> float:
            results = (t.numel() * (at / length) ** t.shape.count(length) for t in trial.eager.values())
            return max([elements_at(spec, case.call.sizes, size, at), *results])

        following = next((each for each in lengths_of(size) if each > length), None)
        is_small = largest_tensor(length) <= MOST_ELEMENTS_FOR_GRADIENTS
        if length >= SHORTEST and is_small and has_backward(trial):
            call = _widened(spec, case.call, size) if length == LENGTHS[0] else case.call
            yield Case(case.check, (call,), {**case.options, "grad": True})
        if length == _first_length(size, trial.device != "cpu"):
            yield from _tiled_both_ways(trial, size)
        if following is None:
            return
        what = self.unit(spec, case).of(following)
        seconds = seconds_to_judge + seconds_of(lambda: trial.invoke_if_valid(trial.inputs()), trial.device)
        if largest_tensor(following) > ceiling(spec):
            yield Skipped(f"{what} would be too large to compare", SkipKind.TOO_LARGE)
        elif seconds * following / length > (SECONDS_ON_CPU if trial.device == "cpu" else SECONDS_ON_GPU):
            yield Skipped(f"{what} would take too long", SkipKind.TOO_LARGE)
        else:
            yield from filter(None, [self.with_amount(spec, case, following)])

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if "grad" in case.options:
            return GradCheck().repro(script, _as_grad(case), failed)
        return DenseCheck().repro(script, Case(DenseCheck.name, case.calls), failed)

    def unit(self, spec: Spec, case: Case) -> Unit:
        return unit_of_size(spec, case)

    def amount(self, case: Case) -> int:
        return case.call.sizes[str(case.options["along"])] or 0

    def with_amount(self, spec: Spec, case: Case, amount: int) -> Case | None:
        size = size_of(spec, case)
        sizes = bounded(spec, {**case.call.sizes, size.name: amount})
        is_allowed = size.at_scale.allows(amount) and sizes[size.name] == amount
        return case.with_calls(plain_call(spec, sizes)) if is_allowed else None


def _as_grad(case: Case) -> Case:
    return Case(GradCheck.name, case.calls, {"incoming": INCOMING})


def _are_close(got: Results, expected: Results) -> bool:
    """Close results are spared the tolerance rule, which takes many times as long as the op."""
    return bool(got) and got.keys() == expected.keys() and all(_is_close(got[name], expected[name]) for name in got)


def _is_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Within one rounding overall, and within a few in each element."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not inexact(got) or got.itemsize == 1:
        return not differs(got, expected).any()
    if torch.equal(got, expected):
        return True
    wide = widen(expected)
    errors, sizes = (widen(got) - wide).abs(), wide.abs()
    unit, typical = max(eps(got.dtype), LONG_SUM_ERROR), sizes.norm() / math.sqrt(sizes.numel())
    is_close_overall = errors.norm() <= unit * sizes.norm() < math.inf
    return bool(is_close_overall and (errors <= sizes.add_(typical).mul_(4 * unit)).all())


def _has_close_gradients(trial: Trial) -> bool:
    got, used = gradients(trial.invoke, trial.inputs(), trial.differentiable, incoming=INCOMING, remarks=[])
    if not used:
        return False
    trusted = gradient_oracle(trial, trial.differentiable, used, {"incoming": INCOMING}).trusted
    return trusted.is_reference and _are_close(got, trusted.native)


def _widened(spec: Spec, call: Call, long: Size) -> Call:
    """A weight's gradient sums over the long size. Of only two such sums, both may be right by luck."""
    sizes = dict(call.sizes)
    for name, size in reversed(spec.sizes.items()):
        if size != long and 0 < (sizes[name] or 0) < ENOUGH_SUMS <= (size.plain or 0) and size.allows(ENOUGH_SUMS):
            sizes = bounded(spec, {**sizes, name: ENOUGH_SUMS})
            largest = elements_at(spec, sizes, long, sizes[long.name] or 0)
            return plain_call(spec, sizes) if largest <= min(ceiling(spec), MOST_ELEMENTS_FOR_GRADIENTS) else call
    return call


def _first_length(size: Size, on_gpu: bool) -> int:
    return lengths_of(size)[0] if on_gpu else size.at_scale.nearest(FIRST_ON_CPU)


def _tiled_both_ways(trial: Trial, size: Size) -> Iterator[Case]:
    """A kernel orders its tiles where a result has two sizes that no input has together, as a product's has.

    So it does over the last two of the first input, if a result has another shape, as a quantiser's scales have.
    """
    spec, sizes = trial.spec, trial.call.sizes
    inputs = [{each.name for dim in param.dims for each in dim.sizes} for param in spec.tensors.values()]
    shapes = [result.shape for result in trial.eager.values() if sizes[size.name] in result.shape]
    later = [*spec.sizes.values()][[*spec.sizes].index(size.name) + 1 :]  # so that a pair is tried once
    for other in later:
        in_one_input = any({size.name, other.name} <= names for names in inputs)
        with_both = [shape.numel() for shape in shapes if sizes[other.name] and sizes[other.name] in shape]
        if not in_one_input and with_both and size.allows(RAGGED_TILES[0]) and other.allows(RAGGED_TILES[1]):
            yield from _with_sizes(trial, dict(zip((size.name, other.name), RAGGED_TILES)), max(with_both))
    dims = next(iter(spec.tensors.values())).dims[-2:]
    given = {tensor.shape for tensor in trial.call.tensors.values()}
    is_rearranged = any(tuple(each.shape) not in given and each.numel() > 1 for each in trial.eager.values())
    if is_rearranged and [len(dim.sizes) for dim in dims] == [1, 1] and dims[0].sizes[0] == size != dims[1].sizes[0]:
        wanted = {dim.sizes[0].name: dim.sizes[0].nearest(-(-n // dim.scale)) for dim, n in zip(dims, RAGGED_TILES)}
        yield from _with_sizes(trial, wanted, max(each.numel() for each in trial.eager.values()))


def _with_sizes(trial: Trial, changes: dict[str, int], elements_of_a_result: int) -> Iterator[Case]:
    spec, sizes = trial.spec, trial.call.sizes
    wanted = {**sizes, **changes}
    result = elements_of_a_result * math.prod(value / (sizes[name] or 1) for name, value in changes.items())
    largest_input = max(math.prod(param.shape(wanted)) for param in spec.tensors.values())
    if bounded(spec, wanted) == wanted and max(result, largest_input) <= ceiling(spec):
        yield Case("scale", (plain_call(spec, wanted),))


def lengths_of(size: Size) -> list[int]:
    lengths = {size.at_scale.nearest(length) for length in LENGTHS if size.plain is not None}
    return sorted(length for length in lengths if length >= SHORTEST)


def ceiling(spec: Spec) -> int:
    return min(spec.max_elements_at_scale or MOST_ELEMENTS, MOST_ELEMENTS)


def elements_at(spec: Spec, sizes: Sizes, size: Size, length: int) -> int:
    """Of the largest tensor."""
    return max((math.prod(param.shape({**sizes, size.name: length})) for param in spec.tensors.values()), default=0)


def smallest_beside(spec: Spec, calls: Sequence[Call], size: Size, length: int) -> Sizes | None:
    """The other sizes, from a call that the op has taken. They are above 1 where that is cheap, since 1 hides much."""

    def rank(sizes: Sizes) -> tuple[bool, int]:
        others = {name: value for name, value in sizes.items() if value and name != size.name}
        has_ones = any(value == 1 != spec.sizes[name].plain for name, value in others.items())
        work = math.prod(others.values())  # an op may loop over every combination of its sizes
        return has_ones or max(work * length, elements_at(spec, sizes, size, length)) > CHEAP_ELEMENTS, work

    usual = simplest_sizes(spec)
    # The large call will have the usual scalars, and a size may suit only others, as a multiple of a tile does.
    alike = (c for c in calls if all(c.inputs[name] == each.choices[0] for name, each in spec.scalars.items()))
    same_rank = (c.sizes for c in alike if all(bool(c.sizes[name]) == bool(usual[name]) for name in usual))
    return min(same_rank, key=rank, default=None)
