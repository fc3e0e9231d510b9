"""The problem's own inputs, with other values or at other sizes. Repro scripts embed this."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats import problem_of
from opcheck.support.tensors import tensors_in

# Each turns normal values into its kind, in place. The words say what a finding needs.
OTHER_VALUES = {
    "normal": ("have both signs", lambda x: x),
    "negative": ("are all negative", lambda x: x.abs_().add_(0.5).neg_()),
    "large": ("are about 100 in size", lambda x: x.mul_(100)),
    "shifted": ("have a mean of 1,000", lambda x: x.add_(1000)),
    "tiny": ("are about 0.001 in size", lambda x: x.mul_(0.001)),
    "integers": ("are whole numbers, with ties", lambda x: x.round_()),
    "zeros": ("are all 0", lambda x: x.zero_()),
    "nan": ("hold a few NaNs", lambda x: _with_a_few(x, math.nan)),
    "infinite": ("hold a few infinities", lambda x: _with_a_few(x, math.inf)),
}
EXTREME_VALUES = ("nan", "infinite")
RANDOM_FLOATS = ("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_")
SMALL_ENOUGH = 2**16  # elements of an input or a result, up to which the engine can search around the problem
SMALL_SIZES = (4, 8, 12, 16, 24, 32, 48, 64, 128)


class Draw(NamedTuple):
    seed: int = 0
    values: str = ""  # one of OTHER_VALUES, in place of the problem's own
    parameters: bool = False  # the constant ones are drawn
    small: bool = False
    workload: int = 0
    other: int = 0  # from 1 up, the number of some awkward sizes in place of the workload's
    random: bool = False  # the problem is, so that no value is compared
    repeats: int = 0  # for a fault that does not show on every call

    @property
    def sizes_only(self) -> Draw:
        return Draw(small=self.small, workload=self.workload, other=self.other)


def _with_a_few(values: torch.Tensor, special: float) -> torch.Tensor:
    flat = values.view(-1) if values.is_contiguous() and values.numel() > 1 else values.new_empty(0)
    flat[:: len(flat) // 3 + 1] = special
    return values


def sizes_of(pair: Pair, draw: Draw) -> dict[str, Any]:
    """Those that differ from the workload's."""
    if draw.other:
        return problem_of(pair).other_sizes(draw.workload, draw.other)
    return small_sizes(pair, draw.workload) if draw.small else {}


def drawn_inputs(pair: Pair, device: str, draw: Draw) -> list[Any]:
    """They are made on the device, since a CPU takes many seconds over a billion random numbers."""
    sizes = sizes_of(pair, draw)
    torch.manual_seed(draw.seed)
    with OtherValues(draw.values) if draw.values else contextlib.nullcontext():
        return problem_of(pair).inputs(draw.workload, sizes, device)


def draws_floats(pair: Pair, device: str, draw: Draw) -> bool:
    """Whether `OtherValues` has anything to change."""
    sizes = sizes_of(pair, draw)
    with OtherValues("normal") as mode:
        problem_of(pair).inputs(draw.workload, sizes, device)
    return mode.has_changed


class OtherValues(torch.overrides.TorchFunctionMode):
    """It changes the random numbers only, so a matrix that the problem makes triangular stays so."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.change, self.has_changed = OTHER_VALUES[kind][1], False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in RANDOM_FLOATS or not result.dim():
            return result
        self.has_changed = True
        return self.change(result.normal_())


class LargestTensor(torch.overrides.TorchFunctionMode):
    """It watches a run on the meta device."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:  # it would be 0, and the problem's own kernel would ruin the process
            raise NotImplementedError("a meta tensor has no memory for a kernel")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def largest_tensor(pair: Pair, draw: Draw) -> int:
    """Of those that the problem makes, as far as it runs on the meta device."""
    return _largest_tensor(pair, draw.sizes_only)


@functools.cache
def _largest_tensor(pair: Pair, draw: Draw) -> int:
    largest = LargestTensor()
    with contextlib.suppress(Exception):
        run_on_meta(pair, draw.workload, sizes_of(pair, draw), largest)
    return largest.elements


def operations(pair: Pair, workload: int) -> int:
    """In the problem's matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter, contextlib.suppress(Exception):
        run_on_meta(pair, workload, {}, LargestTensor())
    return counter.get_total_flops()


def run_on_meta(pair: Pair, workload: int, sizes: dict[str, Any], largest: LargestTensor) -> Any:
    """`largest` sees the inputs and what the forward makes, but not the parameters being built."""
    with largest:
        given = problem_of(pair).inputs(workload, sizes, "meta")
    model = model_on_meta(pair)
    with largest, torch.device("meta"):
        return model(*given)


def parameter_count(pair: Pair) -> int:
    """It is 0 where the problem cannot be built on the meta device."""
    with contextlib.suppress(Exception):
        return sum(parameter.numel() for parameter in model_on_meta(pair).parameters())
    return 0


@functools.cache
def model_on_meta(pair: Pair) -> torch.nn.Module:
    with torch.random.fork_rng([]):
        return problem_of(pair).reference("meta")


@functools.cache
def small_sizes(pair: Pair, workload: int = 0) -> dict[str, Any]:
    """Smaller values for a workload's variables, as far as the model takes them as it was built."""
    problem, sizes = problem_of(pair), dict[str, Any]()
    if len(problem.workloads) > 1 or problem.other_sizes(workload, 1):  # it says itself which sizes there may be
        return sizes
    original = {name: value for name, value in problem.variables(workload).items() if numbers_in(value)}

    def elements_at(changed: dict[str, Any]) -> int | None:
        """Results count too: a product of two thin inputs, or a transposed convolution, is far larger than they are."""
        with contextlib.suppress(Exception):
            output = run_on_meta(pair, workload, changed, largest := LargestTensor())
            # On the meta device, a convolution may give an empty result where a real one refuses its input.
            return largest.elements if all(each.numel() for each in tensors_in(output).values()) else None
        return None

    for number in sorted({n for value in original.values() for n in numbers_in(value)}, reverse=True):
        if (elements_at(sizes) or 0) <= SMALL_ENOUGH:
            break
        # Equal sizes may have to stay equal, and those that differ should not become so.
        names = [name for name, value in original.items() if number in numbers_in(value)]
        taken = {n for value in (original | sizes).values() for n in numbers_in(value)}
        smaller = [size for size in SMALL_SIZES if size < number and size not in taken]
        for group, size in itertools.product([names, *([name] for name in names)], smaller):
            changed = {name: with_number(sizes.get(name, original[name]), number, size) for name in group}
            if elements_at(sizes | changed):
                sizes |= changed
                break
    return sizes


def numbers_in(value: Any) -> list[int]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if type(item) is int]


def with_number(value: Any, old: int, new: int) -> Any:
    if isinstance(value, tuple | list):
        return tuple(with_number(item, old, new) for item in value)
    return new if value == old else value
