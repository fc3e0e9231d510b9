"""The user's example call, taken apart."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.case import FORMATS, Call, Dense, Input, Sparse
from opcheck.compat import is_custom, overloads, schema
from opcheck.domain import OneOf, SparseTensor, Tensor
from opcheck.errors import UsageError
from opcheck.model.spec import Spec, Tolerance, map_arguments
from opcheck.support.functions import class_of_apply, takes_a_context
from opcheck.support.tensors import inexact, is_plain, parts, widen

LONGEST_LIST = 8  # whose sizes are inferred; that takes time in the square of their number
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class Example:
    op: Callable[..., Any]
    reference: Callable[..., Any] | None
    args: dict[str, Any]
    kwargs: dict[str, Any]
    leaves: dict[str, Any]  # by path
    implied: tuple[str, ...] = ()  # those of `kwargs` that the user did not give
    packed: tuple[str, ...] = ()  # tensors of packed float4, which `leaves` holds as bytes
    autocast: torch.dtype | None = None  # the caller's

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
        implied = _implied(op, reference, len(args), kwargs)
        kwargs |= implied
        leaves: dict[str, Any] = {}
        map_arguments(leaves.__setitem__, named | kwargs)
        if meta := [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and leaf.is_meta]:
            raise UsageError(f"{meta[0]} is on the meta device; the example needs real values")
        packed = [name for name, leaf in leaves.items() if getattr(leaf, "dtype", None) is torch.float4_e2m1fn_x2]
        leaves |= {name: leaves[name].view(torch.uint8) for name in packed}
        example = cls(op, reference, named, kwargs, leaves, tuple(implied), tuple(packed))
        if torch.is_autocast_enabled(kind := torch.device(example.device).type):
            example.autocast = torch.get_autocast_dtype(kind)
        return example

    def shortened(self) -> Example | None:
        """With three entries in place of each long list of tensors, and of the lists that run in parallel to one."""
        lists = [each for each in (*self.args.values(), *self.kwargs.values()) if type(each) in (list, tuple)]
        lengths = {len(each) for each in lists if len(each) > LONGEST_LIST and all(map(torch.is_tensor, each))}

        def cut(value: Any) -> Any:
            is_long = type(value) in (list, tuple) and len(value) in lengths
            return type(value)([value[0], value[1], value[-1]]) if is_long else value

        if not lengths:
            return None
        kwargs = {name: cut(value) for name, value in self.kwargs.items() if name not in self.implied}
        shorter = Example.of(self.op, [*map(cut, self.args.values())], kwargs, self.reference)
        return replace(shorter, autocast=self.autocast)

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
    def sizes(self) -> set[int]:
        """Every number that could be one."""
        dimensions = {size for tensor in self.tensors.values() for size in tensor.shape}
        return dimensions | {value for value in self.scalars.values() if type(value) is int}

    @property
    def left_out(self) -> dict[str, Any]:
        """The op's defaults that the reference does not share."""
        return _defaults(self.op, len(self.args), self.kwargs)

    @property
    def given(self) -> list[str]:
        """The arguments to which the user has given a value."""
        return [name for name, leaf in self.leaves.items() if leaf is not None and name not in self.implied]

    def default_of(self, name: str) -> list[Any]:
        """The default of a given argument, if the op has a plain one."""
        defaults = _defaults(self.op, 0, {})
        return [defaults[name]] if name in defaults and type(defaults[name]) in _PLAIN else []

    @property
    def device(self) -> str:
        devices = [leaf.device for leaf in self.leaves.values() if isinstance(leaf, torch.Tensor)]
        return str(next((device for device in devices if device.type != "cpu"), "cpu"))

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        """A formula's way with NaN is a side effect, unless the example shows that the op is meant to be given it."""
        floats = [tensor for tensor in self.call.tensors.values() if inexact(tensor.dtype)]
        # A buffer from torch.empty may hold one by chance, but not beside ordinary numbers alone.
        shows_nan = any(widen(t.tensor()).isnan().any() and _is_ordinary(t.tensor()) for t in floats if t.numel < 2**22)
        return Tolerance(nan_may_spread=not shows_nan)

    def param(self, name: str, shape: Sequence[int], **options: Any) -> Tensor:
        """The parameter that draws tensors just like one of the example's."""
        tensor = self.tensors[name]
        options |= {"device": str(tensor.device)} if str(tensor.device) != self.device else {}
        options |= {"view": torch.float4_e2m1fn_x2} if name in self.packed else {}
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
        return Spec(self.op, self.reference, args=args, kwargs=kwargs, autocast=self.autocast, **options)

    def open_spec(self, mutated: Sequence[str]) -> Spec:
        """A spec for probing, whose calls may set any tensor, any scalar and any argument that is None."""
        params: dict[str, Any] = {name: OneOf(value) for name, value in self.scalars.items()}
        params |= {name: Tensor(absent=True) for name, leaf in self.leaves.items() if leaf is None}
        for name, tensor in self.call.tensors.items():
            order = {"order": tensor.layout.order} if isinstance(tensor, Dense) and not self.reference else {}
            params[name] = self.param(name, tensor.shape, mutated=name in mutated, **order)
        return self.spec(params, inferred=True, tolerance=self.tolerance)

    @functools.cached_property
    def call(self) -> Call:
        """The example as data."""
        inputs: dict[str, Input] = {name: leaf for name, leaf in self.leaves.items() if type(leaf) in _PLAIN}
        for name, tensor in self.tensors.items():
            inputs[name] = Dense.of(tensor) if tensor.layout == torch.strided else Sparse.of(tensor)
        return Call({}, inputs)


def _is_ordinary(values: torch.Tensor) -> bool:
    magnitudes = widen(values).abs()
    magnitudes = magnitudes[magnitudes.isfinite()]
    return bool(magnitudes.any()) and bool(((magnitudes == 0) | ((magnitudes > 1e-8) & (magnitudes < 1e8))).all())


def _signature(function: Any) -> inspect.Signature | None:
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    return None


def _defaults(function: Any, positional: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a call leaves out, with their defaults."""
    parameters = []  # the name, whether it is for keywords only, and the default
    if len(found := overloads(function)) == 1:
        for argument in schema(found[0]).arguments:
            default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
            parameters.append((argument.name, argument.kwarg_only, default))
    elif function is not None and (signature := _signature(function)):
        for name, each in signature.parameters.items():
            by_keyword = each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
            parameters.append((name, each.kind == each.KEYWORD_ONLY, each.default if by_keyword else each.empty))
    return {
        name: default
        for index, (name, keyword_only, default) in enumerate(parameters)
        if (keyword_only or index >= positional) and default is not inspect.Parameter.empty and name not in kwargs
    }


def _implied(op: Any, reference: Any, positional: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that can be varied: those that the reference shares, or without one those of a schema."""
    own = {name: value for name, value in _defaults(op, positional, kwargs).items() if type(value) in _PLAIN}
    if reference is None:
        return own if any(map(is_custom, overloads(op))) else {}
    theirs = _defaults(reference, positional, kwargs)
    return {name: value for name, value in own.items() if name in theirs and repr(theirs[name]) == repr(value)}


def _names(op: Any, reference: Any, count: int, kwargs: Mapping[str, Any]) -> list[str]:
    """The names that the user knows the positional arguments by."""
    candidates = [[argument.name for argument in schema(each).arguments] for each in overloads(op)]
    for signature in filter(None, map(_signature, filter(None, (op, reference)))):
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        candidates.append([name for name, p in signature.parameters.items() if p.kind in positional])
    candidates.append(_names_in_forward(op))
    usable = (names[:count] for names in candidates if len(names) >= count and not kwargs.keys() & names[:count])
    return next(usable, [f"arg{index}" for index in range(count)])


def _names_in_forward(op: Any) -> list[str]:
    if not (owner := class_of_apply(op)):
        return []
    parameters = inspect.signature(owner.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names[takes_a_context(owner) :]
