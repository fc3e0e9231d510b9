"""The user's example call, taken apart."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.case import FORMATS, Call, Dense, Input, Layout, Sparse
from opcheck.compat import op_name, overloads, python_kernel, schema
from opcheck.domain import OneOf, SparseTensor, Tensor
from opcheck.errors import UsageError
from opcheck.spec import Spec, map_arguments
from opcheck.strategies.inputs import tensor_input
from opcheck.tensors import inexact, is_plain, parts

LARGE = 2**14  # elements in one tensor, past which a smaller example is looked for


@dataclass
class Example:
    op: Callable[..., Any]
    reference: Callable[..., Any] | None
    args: dict[str, Any]
    kwargs: dict[str, Any]
    leaves: dict[str, Any]  # by path
    implied: tuple[str, ...] = ()  # those of `kwargs` that the user did not give

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: Any, reference: Any) -> Example:
        if not callable(op):
            raise UsageError(f"the op must be callable, not {op!r}")
        if reference is not None and not callable(reference):
            raise UsageError(f"the reference must be callable, not {reference!r}")
        if not isinstance(args, tuple | list):
            raise UsageError(f"args must be a tuple of arguments, not {type(args).__name__}; for one, write (x,)")
        if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
            raise UsageError(f"kwargs must be a dict of names to arguments, not {type(kwargs).__name__}")
        kwargs = dict(kwargs or {})
        if reference is not None and (signature := _signature(reference)):
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise UsageError(
                    f"the reference's signature {signature} does not take the op's arguments: {error}"
                ) from None
        named = dict(zip(_names(op, reference, len(args), kwargs), args))
        own, theirs = (_defaults(function, len(args), kwargs) for function in (op, reference))
        # Integers are left out, since they are as often sizes or launch parameters as choices.
        implied = {n: v for n, v in own.items() if type(v) in (bool, float, str) and repr(theirs.get(n)) == repr(v)}
        kwargs |= implied
        leaves: dict[str, Any] = {}
        map_arguments(leaves.__setitem__, named | kwargs)
        if meta := [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and leaf.is_meta]:
            raise UsageError(f"{meta[0]} is on the meta device; the example needs real values")
        return cls(op, reference, named, kwargs, leaves, tuple(implied))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that can be rebuilt in other shapes, which a subclass cannot."""
        return {
            name: leaf
            for name, leaf in self.leaves.items()
            if type(leaf) in (torch.Tensor, torch.nn.Parameter) and (is_plain(leaf) or leaf.layout in FORMATS.values())
        }

    @property
    def scalars(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self.leaves.items() if type(leaf) in (bool, int, float, str)}

    @property
    def left_out(self) -> list[str]:
        """The op's arguments that the example leaves at their defaults, or passes as None."""
        nones = [name for name, leaf in self.leaves.items() if leaf is None]
        return [*nones, *_defaults(self.op, len(self.args), self.kwargs)]

    @property
    def device(self) -> str:
        devices = [leaf.device for leaf in self.leaves.values() if isinstance(leaf, torch.Tensor)]
        return str(next((device for device in devices if device.type != "cpu"), "cpu"))

    @property
    def reference_minds_nan(self) -> bool:
        """Whether the reference's way with NaN is chosen, and not the side effect of a comparison."""
        names = (op_name(self.reference), *getattr(getattr(self.reference, "__code__", None), "co_names", ()))
        return any(word in name for name in names for word in ("nan", "isfinite", "fmax", "fmin"))

    def param(self, name: str, shape: Sequence[int], **options: Any) -> Tensor:
        """The parameter that draws tensors just like one of the example's."""
        tensor = self.tensors[name]
        options |= {"device": str(tensor.device)} if str(tensor.device) != self.device else {}
        if tensor.layout == torch.strided:
            return Tensor(*shape, **options)
        name = next(name for name, layout in FORMATS.items() if layout == tensor.layout)
        *indices, values = parts(tensor.detach())
        if name.startswith("b"):
            own = tuple(values.shape[indices[1].dim() :][:2])
            options["blocksizes"] = list(dict.fromkeys([own, *SparseTensor.blocksizes]))
        options |= {"index_dtypes": [indices[0].dtype]} if name != "coo" else {}
        return SparseTensor(*shape, formats=[name], dense_dims=tensor.dense_dim(), **options)

    def spec(self, params: Mapping[str, Any], **options: Any) -> Spec:
        """The example with `params` in place of some leaves. The rest stay constant."""
        args, kwargs = (map_arguments(params.get, named) for named in (self.args, self.kwargs))
        return Spec(self.op, self.reference, args=args, kwargs=kwargs, **options)

    def open_spec(self, mutated: Sequence[str]) -> Spec:
        """A spec for probing, whose calls may set any tensor and any scalar."""
        tensors = {name: self.param(name, t.shape, mutated=name in mutated) for name, t in self.tensors.items()}
        return self.spec(tensors | {name: OneOf(value) for name, value in self.scalars.items()})

    def call(self, smaller: Mapping[int, int] | None = None) -> Call:
        """The example as data, with each size in `smaller` replaced wherever it appears."""
        smaller = smaller or {}
        inputs: dict[str, Input] = {
            name: smaller.get(v, v) if type(v) is int else v for name, v in self.scalars.items()
        }
        for name, tensor in self.tensors.items():
            shape = tuple(smaller.get(size, size) for size in tensor.shape)
            if tensor.layout != torch.strided:
                whole = shape == tensor.shape
                inputs[name] = Sparse.of(tensor) if whole else tensor_input(self.param(name, shape), {}, tensor.dtype)
            elif not smaller:
                inputs[name] = Dense.of(tensor)
            else:
                part = tensor.detach()[tuple(map(slice, shape))]
                if not inexact(part) and part.dtype != torch.bool and part.numel() and part.min() >= 0:
                    table = min((size for size in smaller if size > int(part.max())), default=None)
                    part = part % smaller[table] if table else part  # it may index something that has shrunk
                inputs[name] = Dense.of(part, Layout.of(tensor))
        return Call({}, inputs)

    def reductions(self) -> Iterator[dict[int, int]]:
        """Ways to make a large example small, the best first."""
        if all(tensor.numel() <= LARGE for tensor in self.tensors.values()):
            return
        sizes = {size for tensor in self.tensors.values() for size in tensor.shape}
        for floor in (8, 64):
            large = sorted(size for size in sizes if size > floor)
            free = [size for size in range(floor, 100 * floor, floor // 2) if size not in sizes]
            apart = {size: min(size, small) for size, small in zip(large, free)}
            divisor = math.gcd(*large) if large else 1
            divisor //= next((unit for unit in (16, 8, 4, 2) if divisor % unit == 0), 1)
            yield from (apart, {size: size // divisor for size in large})  # the second keeps their ratios
        for kept in sorted(sizes):
            yield {
                size: small
                for size, small in zip(sorted(s for s in sizes if s > 16 and s != kept), range(16, 999, 8))
                if small < size
            }
        yield from ({size: 16} for size in sorted(sizes, reverse=True) if size > 16)


def _signature(function: Any) -> inspect.Signature | None:
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    return None


def _defaults(function: Any, positional: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a call leaves out, with their defaults."""
    signature = function is not None and _signature(python_kernel(function) or function)
    return {
        name: p.default
        for index, (name, p) in enumerate(signature.parameters.items() if signature else ())
        if p.kind == p.KEYWORD_ONLY or (p.kind == p.POSITIONAL_OR_KEYWORD and index >= positional)
        if p.default is not p.empty and name not in kwargs
    }


def _names(op: Any, reference: Any, count: int, kwargs: Mapping[str, Any]) -> list[str]:
    """The names that the user knows the positional arguments by."""
    candidates = [[argument.name for argument in schema(each).arguments] for each in overloads(op)]
    for signature in filter(None, map(_signature, filter(None, (op, reference)))):
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        candidates.append([name for name, p in signature.parameters.items() if p.kind in positional])
    usable = (names[:count] for names in candidates if len(names) >= count and not kwargs.keys() & names[:count])
    return next(usable, [f"arg{index}" for index in range(count)])
