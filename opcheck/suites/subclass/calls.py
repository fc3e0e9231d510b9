"""What is done to a subclass, by op and then by source text. Each call works on a dense tensor too.

The tables are functions so that repro scripts can embed them.
"""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.compat import fake_mode, hint
from opcheck.model.endings import Fault, Outside, Skip
from opcheck.model.kinds import SkipKind, Unportable, Wrong
from opcheck.support.tensors import tensors_in

Table = dict[str, dict[str, Callable[..., Any]]]


def view_calls() -> Table:
    return {
        "t": {"w.t()": lambda w: w.t()},
        "transpose": {
            "w.transpose(-1, -2)": lambda w: w.transpose(-1, -2),
            "w.transpose(0, 1)": lambda w: w.transpose(0, 1),
            "w.transpose(0, 0)": lambda w: w.transpose(0, 0),
        },
        "permute": {
            "w.permute(reversed dims)": lambda w: w.permute(*reversed(range(w.dim()))),
            "w.permute(same dims)": lambda w: w.permute(*range(w.dim())),
        },
        "slice": {
            "w[half:]": lambda w: w[w.shape[0] // 2 :],
            "w[:half]": lambda w: w[: (w.shape[0] + 1) // 2],
            "w[..., half:]": lambda w: w[..., w.shape[-1] // 2 :],
            "w[::2]": lambda w: w[::2],
            "w[-1:]": lambda w: w[-1:],
        },
        "select": {"w[-1]": lambda w: w[-1], "w[..., 0]": lambda w: w[..., 0]},
        "view": {
            "w.view(w.shape)": lambda w: viewable(w).view(w.shape),
            "w.view(-1)": lambda w: viewable(w).view(-1),
        },
        "reshape": {"w.reshape(reversed shape)": lambda w: w.reshape(w.shape[::-1])},
        "unsqueeze": {"w.unsqueeze(0)": lambda w: w.unsqueeze(0)},
        "expand": {"w.expand(2, *w.shape)": lambda w: w.expand(2, *w.shape)},
    }


def copy_calls() -> Table:
    return {
        "detach": {"w.detach()": lambda w: w.detach()},
        "clone": {"w.clone()": lambda w: w.clone()},
        "contiguous": {"w.contiguous()": lambda w: w.contiguous()},
        "deepcopy": {"copy.deepcopy(w)": deep_copy},
        "to": {
            "w.to(another dtype)": lambda w: w.to(another_dtype(w)),
            "w.to('cpu', copy=True)": lambda w: w.to("cpu", copy=True),
        },
        "Parameter": {
            "nn.Parameter(w)": lambda w: module_with(w, w.is_floating_point()).weight,
            "module.to(another dtype)": lambda w: module_with(w).to(another_dtype(w)).weight,
        },
        "state_dict": {"module.state_dict()": lambda w: module_with(w).state_dict()["weight"]},
        "save": {"torch.save, then torch.load": lambda w: reloaded(w, weights_only=False)},
        "safe load": {"torch.load(weights_only=True)": lambda w: reloaded(w, weights_only=True)},
        "flatten": {"__tensor_flatten__, then __tensor_unflatten__": unflattened},
        "fake": {"a fake tensor of w": beside_its_fake},
    }


def write_calls() -> Table:
    """Each takes another instance and its dense form, and returns the tensor to look at afterwards."""
    return {
        "copy_": {
            "w.copy_(source)": lambda w, source, dense: (w.copy_(source), w)[1],
            "w.copy_(dense)": lambda w, source, dense: (w.copy_(dense), w)[1],
        },
        "clone": {"w, after w.clone().copy_(source),": lambda w, source, dense: (w.clone().copy_(source), w)[1]},
        "load_state_dict": {"module.load_state_dict(state)": lambda w, source, dense: with_state_of(w, source)},
    }


def product_calls() -> Table:
    return {
        "linear": {"F.linear(x, w, b)": lambda w, x, b: torch.nn.functional.linear(x, w, b)},
        "mm": {
            "torch.mm(x, w.t())": lambda w, x, b: torch.mm(x, w.t()),
            "torch.mm(x, w)": lambda w, x, b: torch.mm(x, w),
            "torch.mm(w, x.t())": lambda w, x, b: torch.mm(w, x.t()),
        },
        "addmm": {
            "torch.addmm(b, x, w.t())": lambda w, x, b: torch.addmm(b, x, w.t()),
            "torch.addmm(b, x, w, beta=2, alpha=3)": lambda w, x, b: torch.addmm(b, x, w, beta=2, alpha=3),
        },
        "matmul": {
            "torch.matmul(x, w.mT)": lambda w, x, b: torch.matmul(x, w.t() if w.dim() == 2 else w.mT),
            "torch.matmul(x, w)": lambda w, x, b: torch.matmul(x, w),
            "torch.matmul(w, x.mT)": lambda w, x, b: torch.matmul(w, x.mT if x.dim() > 1 else x),
        },
    }


def named_call(text: str) -> Callable[..., Any]:
    tables = view_calls(), copy_calls(), write_calls(), product_calls()
    return next(calls[text] for table in tables for calls in table.values() if text in calls)


def product_dims(text: str) -> tuple[int, int]:
    """The dimension of w that a product sums over, and the one that its bias runs along."""
    return (-2, -1) if "x, w)" in text or "x, w, beta" in text else (-1, -2)


def viewable(w: torch.Tensor) -> torch.Tensor:
    if not w.is_contiguous():
        raise Outside("only a contiguous tensor must take every view")
    return w


def another_dtype(w: torch.Tensor) -> torch.dtype:
    if not w.is_floating_point():
        raise Outside("the subclass has no floating-point dtype")
    return torch.float16 if w.dtype == torch.float32 else torch.float32


def module_with(w: torch.Tensor, requires_grad: bool = False) -> Any:
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(w, requires_grad)
    return module


def with_state_of(w: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    module = module_with(w)
    try:
        module.load_state_dict(module_with(source).state_dict())
    except RuntimeError:
        module.weight.copy_(source)  # torch has reduced any error of this copy to text
        raise
    return module.weight


@contextlib.contextmanager
def offset_excused(w: torch.Tensor) -> Iterator[None]:
    """Torch recognises a wrapper by a null data pointer, and so takes one with an offset for real memory."""
    try:
        yield
    except RuntimeError as error:
        if w.storage_offset() and "invalid python storage" in str(error):
            raise Skip("torch cannot copy or save a wrapper that has a storage offset", SkipKind.UNSUPPORTED) from error
        raise


def deep_copy(w: torch.Tensor) -> torch.Tensor:
    with offset_excused(w):
        return copy.deepcopy(w)


def reloaded(w: torch.Tensor, weights_only: bool) -> torch.Tensor:
    try:
        pickle.dumps(type(w))
    except Exception as error:
        raise Skip("the class is not a global of a module, so no pickle can name it", SkipKind.UNSUPPORTED) from error
    file = io.BytesIO()
    with offset_excused(w):
        torch.save(w, file)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue())):
            message = f"torch.load refuses {', '.join(sorted(unsafe))}: call torch.serialization.add_safe_globals"
            raise Fault(Unportable.UNSAFE, message) from error
        raise


def flattened(w: Any) -> tuple[dict[str, torch.Tensor], Any]:
    if not hasattr(w, "__tensor_flatten__"):
        raise Skip("the class has no __tensor_flatten__", SkipKind.UNSUPPORTED)
    names, context = w.__tensor_flatten__()
    return {name: getattr(w, name) for name in names}, context


def unflattened(w: Any) -> torch.Tensor:
    if type(w) is torch.Tensor:
        return w
    inner, context = flattened(w)
    if hidden := tensors_in(context, "context"):
        raise Fault(
            Unportable.CONTEXT, f"__tensor_flatten__ leaves a tensor at {min(hidden)}, where tracing cannot replace it"
        )
    rebuilt = type(w).__tensor_unflatten__(inner, context, w.shape, w.stride())
    require_alike("__tensor_unflatten__", rebuilt, w)
    return rebuilt


def beside_its_fake(w: torch.Tensor) -> torch.Tensor:
    if type(w) is not torch.Tensor:
        inner, _ = flattened(w)
        fake = fake_mode().from_tensor(w, static_shapes=True)
        require_alike("the fake tensor", fake, w)
        for name, part in flattened(fake)[0].items():
            if isinstance(part, torch.Tensor):
                require_alike(f"the fake tensor's {name}", part, inner[name])
    return w


def require_alike(what: str, got: torch.Tensor, original: torch.Tensor) -> None:
    def metadata(t: torch.Tensor) -> dict[Wrong, Any]:
        shape = [hint(size) for size in t.shape]
        strides = [hint(stride) for size, stride in zip(shape, t.stride()) if size != 1]
        return {Wrong.SHAPE: shape, Wrong.DTYPE: t.dtype, Wrong.STRIDES: strides}

    for name, right in metadata(original).items():
        if (own := metadata(got)[name]) != right:
            raise Fault(name, f"{what} has the {name} {own}, and the original has {right}")
