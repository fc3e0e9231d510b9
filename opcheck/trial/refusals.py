"""Whether an exception is a limit or a fault. It goes by where it was raised; docs/guides/kernel.md has the table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opcheck.case import Call, Case
from opcheck.compat import overloads, python_kernel, storage_id
from opcheck.inputs.edits import is_empty
from opcheck.inputs.simplest import simplest_call
from opcheck.inputs.sizes import simplest_sizes
from opcheck.model.endings import Fault, Skip
from opcheck.model.raised import Origin, Raised
from opcheck.model.spec import Spec
from opcheck.support.tensors import is_plain, tensors_in
from opcheck.trial.trial import Trial

_NEVER_MEANT = (Origin.DEVICE, Origin.LAUNCH, Origin.TYPO)


def is_refusal(raised: Raised, trial: Trial, case: Case, run_check: Callable[[Trial], None]) -> bool:
    """`run_check` runs the plainest case of the check that met the exception."""
    spec = trial.spec
    if not spec.inferred or raised.origin in _NEVER_MEANT:
        return False
    if raised.origin is Origin.COMPILER or any(is_empty(spec, call) for call in case.calls):
        return True
    plain = [each for call in case.calls for each in _with_the_dtypes_of(spec, call)]
    if raised.in_backward:  # the forward has taken the call, and the user has relied on that
        return any(_raises(Trial(spec, call, trial.device), run_check) for call in plain)
    if raised.origin is Origin.STATEMENT:
        return True
    plain += [each for call in case.calls for each in _with_the_ranks_of(spec, call)]

    def raises_on(call: Call) -> bool:
        """Also with this call's scalars, which may choose the code that refuses, unless they alone make it raise."""
        scalars = {name: trial.call.inputs[name] for name in spec.scalars}
        calls = call, call.with_inputs(scalars), simplest_call(spec).with_inputs(scalars)
        raises = (_raises(Trial(spec, each, trial.device), lambda other: other.output) for each in calls)
        return next(raises) or (next(raises) and not next(raises))

    if any(map(raises_on, plain)):
        return True
    return raised.origin is Origin.CALL and _is_handed_on(trial)


def _with_the_dtypes_of(spec: Spec, call: Call) -> Iterator[Call]:
    """The simplest call in this one's dtypes, if those are others."""
    simplest = simplest_call(spec)
    converted = {
        name: tensor.with_values(tensor.tensor().to(call.tensors[name].dtype))
        for name, tensor in simplest.tensors.items()
        if name in call.tensors and call.tensors[name].dtype != tensor.dtype
    }
    if converted:
        yield simplest.with_inputs(converted)


def _with_the_ranks_of(spec: Spec, call: Call) -> Iterator[Call]:
    sizes = simplest_sizes(spec)
    if other := {name: size for name, size in call.sizes.items() if (size is None) != (sizes[name] is None)}:
        yield simplest_call(spec, sizes | {name: None if size is None else 2 for name, size in other.items()})


def _raises(trial: Trial, run: Callable[[Trial], object]) -> bool:
    try:
        trial.require_domain()
        run(trial)
    except (Fault, Skip):
        return False
    except Exception as error:
        return Raised.of(error).origin not in _NEVER_MEANT
    return False


@dataclass(frozen=True)
class _TorchCall:
    function: Any
    tensors: list[torch.Tensor]

    @property
    def signature(self) -> tuple[Any, ...]:
        return self.function, *(tensor.dim() for tensor in self.tensors)

    @property
    def only_lines_up_shapes(self) -> bool:
        """A view, an index or a broadcast that fails is the op's own mistake about a shape."""
        name = getattr(self.function, "__name__", "")
        ops = [] if name.startswith("__") else overloads(getattr(torch.ops.aten, name, None))
        return (
            name.startswith("__") or name == "copy_" or any(op.is_view or torch.Tag.pointwise in op.tags for op in ops)
        )


class _TorchCalls(TorchFunctionMode):
    """Notes the functions of torch that the op calls, and the one that raises."""

    def __init__(self) -> None:
        super().__init__()
        self.signatures: set[tuple[Any, ...]] = set()
        self.failed: _TorchCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel := next(filter(None, map(python_kernel, overloads(func))), None):
            with self:
                return kernel(*args, **kwargs)
        call = _TorchCall(func, [tensor for tensor in tensors_in((args, kwargs)).values() if is_plain(tensor)])
        self.signatures.add(call.signature)
        self.failed = call
        output = func(*args, **kwargs)
        self.failed = None
        return output


def _is_handed_on(trial: Trial) -> bool:
    """Whether an extension refused the call, or a kernel of torch did that got the op's inputs whole."""
    inputs = trial.inputs()
    try:
        with _TorchCalls() as calls:
            trial.invoke(inputs)
        return False  # so it took more than the call
    except Exception as error:
        if calls.failed is None:
            return isinstance(
                error, RuntimeError
            )  # which is what TORCH_CHECK raises, and Python's own functions do not
    counts = {storage_id(tensor): tensor.numel() for tensor in trial.tensors(inputs).values() if is_plain(tensor)}
    whole = [
        tensor.numel() == counts[storage_id(tensor)] for tensor in calls.failed.tensors if storage_id(tensor) in counts
    ]
    if calls.failed.only_lines_up_shapes or not whole or not all(whole):
        return False
    # It may have reshaped them, if it does so on every call. A `squeeze` gives another rank on some.
    with _TorchCalls() as usual, contextlib.suppress(Exception):
        trial.invoke(trial.inputs(next(_with_the_ranks_of(trial.spec, trial.call), simplest_call(trial.spec))))
    return calls.failed.signature in usual.signatures
