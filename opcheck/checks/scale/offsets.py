"""A small call whose data lie past 2^31 elements, in a buffer that is otherwise never touched."""

from __future__ import annotations

import math
import mmap
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case, Dense, Layout
from opcheck.checks.base import Effort
from opcheck.checks.scale.enlargement import (
    INT32_LIMIT,
    Enlargement,
    Unit,
    described_at,
    dims_of,
    plain_call,
    scalars_at,
    size_of,
    unit_of_size,
)
from opcheck.checks.scale.room import require_quick_enough, require_within_ceiling, room_for
from opcheck.compare import Results
from opcheck.compat import tree_map_only
from opcheck.domain import Formula, Size
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import inexact, tensors_in
from opcheck.trial.comparison import require_same
from opcheck.trial.trial import Trial

ALIGNMENT = 128  # of an amount, so that the op takes the same path as on the small call
FILLING = 64  # far from ordinary values, and exact in every dtype
MOST_STRIDED = 3  # tensors


class _Far(Enlargement):
    """The op must give what it gives on the small call. That is first tried nearby, to see that it is a fair demand."""

    @abstractmethod
    def mover(self, spec: Spec, case: Case, amount: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A function that takes the inputs and these arguments, and gives inputs that lie far out."""

    @abstractmethod
    def nearby(self, spec: Spec, case: Case) -> int: ...

    def fill_unused(self, spec: Spec, case: Case, given: dict[str, Any], amount: int) -> None:
        """A few zeros may change a result too little to see, as in a softmax, where millions of them would."""

    def run(self, trial: Trial, case: Case) -> None:
        spec, amount, nearby = trial.spec, self.amount(case), self.nearby(trial.spec, case)
        what = self.unit(spec, case).of(amount)
        elements = amount * max(self.elements_for_each(spec, case))
        require_within_ceiling(trial, elements, what)

        def run(amount: int, is_filled: bool = False) -> Results:
            move, arguments = self.mover(spec, case, amount)
            given = move(trial.inputs(), *arguments)
            if is_filled:
                self.fill_unused(spec, case, given, amount)
            output = trial.invoke(given)
            return trial.results(*ends_like(output, given, trial.output, trial.inputs()))

        try:
            for is_filled in (False, True):
                require_same(trial, run(nearby, is_filled), trial.eager, "")
        except Skip:
            raise
        except Exception as error:
            raise Skip("the op goes wrong at a small offset too, so a large one would show nothing") from error
        amounts = [each for each in (_aligned(amount // part) for part in (256, 16)) if nearby < each < amount]
        with room_for(elements, what, trial.device):
            require_quick_enough(run, [nearby, *amounts, amount], what, trial.device)
            got = run(amount)
        require_same(trial, got, trial.eager, " as at small offsets")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        move, arguments = self.mover(script.spec, case, self.amount(case))
        return f"""\
usual = inputs()
output, given = invoke(op, usual), {script.use(move)}(inputs(), *{arguments!r})
expected = outcome(output, usual)
got = outcome(*{script.use(ends_like)}(invoke(op, given), given, output, usual))
{script.assertion(failed, "expected")}"""


class Pool(_Far):
    """The rows that some indices point to come at the end of a large pool, as in a full cache of keys."""

    option = "pool"

    def cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        call = plain_call(spec)
        for size in spec.sizes.values():
            if size.plain and not size.choices and not size.bounds and dims_of(spec, call, size):
                case = Case("scale", (call,), {"along": size.name})
                amount = _aligned(INT32_LIMIT // max(self.elements_for_each(spec, case)))
                shifts = _shifts(spec, call, size, amount)
                highs = {name: int(call.tensors[name].tensor().max()) + shift for name, shift in shifts.items()}
                fit = all(high <= torch.iinfo(call.tensors[name].dtype).max for name, high in highs.items())
                if shifts and fit and size.allows(amount + size.plain):
                    yield from filter(None, [self.with_amount(spec, case, amount)])

    def mover(self, spec: Spec, case: Case, amount: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        call, size = case.call, size_of(spec, case)
        scalars = scalars_at(spec, {**call.sizes, size.name: (call.sizes[size.name] or 0) + amount})
        return at_the_end_of_pools, (dims_of(spec, call, size), amount, _shifts(spec, call, size, amount), scalars)

    def nearby(self, spec: Spec, case: Case) -> int:
        return ALIGNMENT

    def described(self, spec: Spec, case: Case) -> dict[str, str]:
        return described_at(spec, case, (case.call.sizes[size_of(spec, case).name] or 0) + self.amount(case))

    def fill_unused(self, spec: Spec, case: Case, given: dict[str, Any], amount: int) -> None:
        for name, dim in (dims_of(spec, case.call, size_of(spec, case)) or {}).items():
            # Integers may be indices, so they get a value that the call has.
            value = FILLING if inexact(given[name]) else int(case.call.tensors[name].tensor().max())
            given[name].narrow(dim, 0, amount).fill_(value)

    def unit(self, spec: Spec, case: Case) -> Unit:
        return Unit(f"{{}} unused rows in {unit_of_size(spec, case).words.removesuffix(' = {}')}")


def _shifts(spec: Spec, call: Call, size: Size, rows: int) -> dict[str, int]:
    """For each tensor of indices into a size, what to add to them when so many rows are put first."""
    shifts = {}
    for name, tensor in call.tensors.items():
        high, is_integer = spec.tensors[name].high, tensor.dtype in (torch.int32, torch.int64) and tensor.numel
        if isinstance(high, Formula) and size in high.sizes and high.constant == -1 and is_integer:
            larger = {**call.sizes, size.name: (call.sizes[size.name] or 0) + rows}
            shifts[name] = (high.value(larger) or 0) - (high.value(call.sizes) or 0)
    return shifts


class Stride(_Far):
    """One tensor's rows lie far apart, as those of a slice of a large tensor do."""

    option = "stride"

    def cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        call = plain_call(spec)
        names = [name for name in spec.plain_tensors if name in call.tensors and len(call.tensors[name].shape) > 1]
        names = [name for name in names if "padded" in spec.tensors[name].usable_layouts and call.tensors[name].numel]
        for name in sorted(names, key=lambda name: -call.tensors[name].numel)[:MOST_STRIDED]:
            if gaps := _gaps(call, name):
                stride = _aligned(-(-INT32_LIMIT // gaps))
                yield Case("scale", (call,), {"along": name, self.option: stride})

    def mover(self, spec: Spec, case: Case, amount: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        name = str(case.options["along"])
        return with_rows_apart, (name, _outermost(case.call, name), amount)

    def nearby(self, spec: Spec, case: Case) -> int:
        name = str(case.options["along"])
        return _aligned(max(_dense(case.call, name).strides) + 1)

    def with_amount(self, spec: Spec, case: Case, amount: int) -> Case | None:
        return super().with_amount(spec, case, amount) if amount >= self.nearby(spec, case) else None

    def described(self, spec: Spec, case: Case) -> dict[str, str]:
        name = str(case.options["along"])
        tensor, outermost = _dense(case.call, name), _outermost(case.call, name)
        strides = tuple(self.amount(case) if dim == outermost else usual for dim, usual in enumerate(tensor.strides))
        return case.call.with_inputs({name: tensor.with_layout(Layout(exact=strides))}).describe()

    def elements_for_each(self, spec: Spec, case: Case) -> set[int]:
        return {_gaps(case.call, str(case.options["along"]))}

    def unit(self, spec: Spec, case: Case) -> Unit:
        name = str(case.options["along"])
        return Unit(f"{name}.stride({_outermost(case.call, name)}) = {{}}")


def _dense(call: Call, name: str) -> Dense:
    if not isinstance(tensor := call.inputs.get(name), Dense):
        raise Skip(f"the call has no strided tensor named {name}")
    return tensor


def _outermost(call: Call, name: str) -> int:
    tensor = _dense(call, name)
    return max(range(len(tensor.shape)), key=lambda dim: (tensor.shape[dim] > 1, tensor.strides[dim]))


def _gaps(call: Call, name: str) -> int:
    """Between the rows. There are none in a tensor that is one row."""
    tensor, dim = _dense(call, name), _outermost(call, name)
    return tensor.shape[dim] - 1 if tensor.strides[dim] > 1 else 0


def _aligned(amount: int) -> int:
    return -(-amount // ALIGNMENT) * ALIGNMENT


def untouched_zeros(count: int, like: torch.Tensor) -> torch.Tensor:
    """On the CPU they take no memory until they are written to."""
    if not like.is_cpu:
        return like.new_zeros(count)
    try:
        pages = mmap.mmap(-1, count * like.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype)


def at_the_end_of_pools(
    inputs: dict[str, Any], dims: Mapping[str, int], rows: int, shifts: Mapping[str, int], scalars: Mapping[str, Any]
) -> dict[str, Any]:
    moved = inputs | dict(scalars)
    for name, dim in dims.items():
        tensor = inputs[name]
        shape = [size + rows * (index == dim) for index, size in enumerate(tensor.shape)]
        strides = torch.empty_permuted(shape, tensor.dim_order(), device="meta").stride()
        moved[name] = untouched_zeros(math.prod(shape), tensor).as_strided(shape, strides).detach()
        moved[name].narrow(dim, rows, tensor.shape[dim]).copy_(tensor)
    for name, shift in shifts.items():
        moved[name] = moved[name].add_((moved[name] >= 0) * shift)  # a negative index is padding
    return moved


def with_rows_apart(inputs: dict[str, Any], name: str, dim: int, stride: int) -> dict[str, Any]:
    tensor = inputs[name]
    strides = [stride if index == dim else usual for index, usual in enumerate(tensor.stride())]
    buffer = untouched_zeros((tensor.shape[dim] - 1) * stride + tensor.stride(dim), tensor)
    return inputs | {name: buffer.as_strided(tensor.shape, strides).detach().copy_(tensor)}


def ends_like(output: Any, inputs: dict[str, Any], small_output: Any, small_inputs: dict[str, Any]) -> tuple[Any, Any]:
    """An output and its inputs, with each tensor that is as large as a pool cut to its end."""

    def end(tensor: Any, like: Any) -> Any:
        if not (isinstance(tensor, torch.Tensor) and isinstance(like, torch.Tensor)) or tensor.shape == like.shape:
            return tensor
        return tensor[tuple(slice(max(size - wanted, 0), None) for size, wanted in zip(tensor.shape, like.shape))]

    small = iter(tensors_in(small_output).values())
    output = tree_map_only(torch.Tensor, lambda tensor: end(tensor, next(small, None)), output)
    return output, {name: end(value, small_inputs[name]) for name, value in inputs.items()}
