"""Torch's OpInfo samples as specs and calls. Only workers import the database, which changes torch's global state."""

from __future__ import annotations

import functools
import inspect
import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from opcheck.case import CONTIGUOUS, Call, Dense, Layout, Sparse
from opcheck.domain import Size, Tensor, fixed_values
from opcheck.errors import UsageError
from opcheck.infer.example import Example
from opcheck.inputs.edits import elements
from opcheck.inputs.simplest import simplest_call
from opcheck.model.spec import Spec, Tolerance
from opcheck.suites.sweep.back_end import Setup, on_another_device, on_the_back_end

DTYPES = (torch.float32, torch.complex64, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.bool)
LAYOUTS = ("transposed", "reversed", "channels_last", "stepped", "offset")
SINGLY = 4  # tensors of a sample that are also laid out anew one at a time
# Where a trusted device says what is valid, a few samples also get other sizes and values.
VARIED_SAMPLES = 3
OTHER_SIZES = (1, 33, 131, 1025, 8203)
OTHER_VALUES = ("normal", "negative", "large", "tiny", "integers", "zeros", "nan", "infinite")
MOST_VARIED_ELEMENTS = 2**17


@dataclass(frozen=True)
class Target:
    """What a sweep tests in place of torch's own kernels, and against what."""

    setup: Setup | None = None
    against: str | None = None  # the trusted device

    @property
    def is_stock(self) -> bool:
        return not (self.setup or self.against)

    def applied(self, example: Example, op: Any) -> Example:
        tested = functools.partial(on_the_back_end, tuple(self.setup), op) if self.setup else op
        reference = functools.partial(on_another_device, self.against, op) if self.against else None
        return replace(example, op=tested, reference=reference)


@functools.cache
def database() -> dict[str, Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise UsageError(f"torch's OpInfo database needs {package}: pip install {package}") from None
    return {info.name + f".{info.variant_test_name}" * bool(info.variant_test_name): info for info in op_db}


@dataclass
class Sample:
    entry: str
    example: Example
    device: str
    target: Target
    is_free: bool = False  # its sizes and values may vary

    @functools.cached_property
    def call(self) -> Call:
        tensors = self.example.tensors.items()
        return Call({}, {name: (Dense if t.layout == torch.strided else Sparse).of(t) for name, t in tensors})

    @functools.cached_property
    def spec(self) -> Spec:
        """Sizes and values are the sample's, since only its author knows which others are valid."""
        return self._spec({name: self._param(name, resizable=self.is_free) for name in self.example.tensors})

    def resizable(self, call: Call) -> tuple[Spec, Call]:
        """For shrinking a failure that no value has a part in. Equal sizes move together."""
        spec = self._spec({name: self._param(name, resizable=True) for name in self.example.tensors})
        return spec, Call({name: size.example for name, size in spec.sizes.items()}, call.inputs)

    def _param(self, name: str, resizable: bool) -> Tensor:
        tensor = self.example.tensors[name]
        if tensor.layout != torch.strided:
            return self.example.param(name, tensor.shape, dtype=tensor.dtype)
        options = {"dtype": tensor.dtype, "device": "cpu" if tensor.is_cpu and self.device != "cpu" else None}
        if resizable:
            return Tensor(*(Size(f"n{n}", example=n, min=1) if n > 1 else n for n in tensor.shape), **options)
        values = self.call.tensors[name].tensor().contiguous()
        return Tensor(*tensor.shape, pattern=functools.partial(fixed_values, values), **options)

    def _spec(self, params: dict[str, Tensor]) -> Spec:
        # Torch 2.11 lacks the flag. These are the entries that 2.13 gives it.
        by_name = re.search(r"empty|aten\._\w+_attention_forward", self.entry) is not None
        unwritten = getattr(database()[self.entry], "has_nondeterministic_output", by_name)
        if self.target.is_stock:
            return self.example.spec(params, name=self.entry, stock=True, trace_whole=True, random=unwritten)
        # A back end has made no promise, so what it cleanly refuses is a limit.
        tolerance = Tolerance(nan_may_spread=True, either_rounding=True)
        return self.example.spec(params, name=self.entry, inferred=True, tolerance=tolerance, random=unwritten)

    @property
    def may_vary(self) -> bool:
        """Integers may be indices, which no other size or value would suit."""
        tensors = self.example.tensors.values()
        return bool(tensors) and all(t.is_floating_point() and t.layout == torch.strided and t.numel() for t in tensors)

    def varied_calls(self) -> Iterator[Call]:
        """For a free sample. The reference refuses those that are not valid."""
        sizes = {name: size.example for name, size in self.spec.sizes.items()}
        yield from (simplest_call(self.spec, sizes, kind=kind) for kind in OTHER_VALUES)
        for name, value in itertools.product(sizes, OTHER_SIZES):
            if elements(call := simplest_call(self.spec, sizes | {name: value})) <= MOST_VARIED_ELEMENTS:
                yield call

    def calls(self) -> Iterator[Call]:
        """The sample, and its copies with every tensor in each layout, then with each tensor alone."""
        dense = {name: tensor for name, tensor in self.call.tensors.items() if isinstance(tensor, Dense)}
        groups = [[*dense], *([name] for name in [*dense][:SINGLY])]
        seen = {tuple((t.strides, t.layout.offset) for t in dense.values())}
        yield self.call
        for group in groups:
            for layout in LAYOUTS:
                laid_out = dense | {name: _laid_out(dense[name], layout) for name in group}
                if (key := tuple((t.strides, t.layout.offset) for t in laid_out.values())) not in seen:
                    seen.add(key)
                    yield self.call.with_inputs(laid_out)


def _laid_out(tensor: Dense, name: str) -> Dense:
    rank = len(tensor.shape)
    if name == "reversed":
        return tensor.with_layout(Layout(order=tuple(range(-1, -rank - 1, -1))).fitted(rank) if rank else CONTIGUOUS)
    return tensor.with_layout(Layout.named(name, rank))


def dtype_for(entry: str, device: str) -> torch.dtype | None:
    supported = database()[entry].supported_dtypes(torch.device(device).type)
    return next((dtype for dtype in (*DTYPES, *sorted(supported, key=str)) if dtype in supported), None)


def samples(entry: str, device: str, seed: int, target: Target) -> list[Sample]:
    info, dtype = database()[entry], dtype_for(entry, device)
    if dtype is None:
        return []
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    # Not `sample_inputs`, which resets the seed before each sample.
    given = info.sample_inputs_func(info, device, dtype, False)
    # A function written in C++ has no signature, but its schema has the names of its arguments.
    named = getattr(torch.ops.aten, info.op.__name__, info.op) if inspect.isbuiltin(info.op) else info.op
    examples = (Example.of(named, (sample.input, *sample.args), sample.kwargs, None) for sample in given)
    return [Sample(entry, target.applied(example, info.op), device, target) for example in examples]


def free_samples(given: list[Sample]) -> list[Sample]:
    """A few that may vary: the last of each rank, since the first ones are often trivial."""
    by_rank = {max(t.dim() for t in each.example.tensors.values()): each for each in given if each.may_vary}
    return [replace(by_rank[rank], is_free=True) for rank in sorted(by_rank, reverse=True)[:VARIED_SAMPLES]]
