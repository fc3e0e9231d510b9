"""A subclass instance beside its dense form. Repro scripts embed this code, so it uses torch alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.model.endings import Fault, Outside, Skip
from opcheck.model.kinds import Raises, SkipKind, Wrong
from opcheck.support.tensors import differs, is_plain, widen


class Maker:
    """Goes between dense tensors and the subclass. `loss` is the error of `make`, relative to the largest value."""

    def __init__(self, make: Callable[..., Any], to_dense: Callable[..., Any] | None, loss: float = 0.0) -> None:
        self._make, self._to_dense, self.loss = make, to_dense, loss

    def make(self, dense: torch.Tensor) -> torch.Tensor:
        # A `make` that rounds at random must give the same tensor each time.
        torch.default_generator.manual_seed(0)
        if dense.is_cuda:
            torch.cuda.manual_seed(0)
        made = self._make(dense)
        self.kind = type(made)
        return made

    def dense(self, tensor: torch.Tensor) -> torch.Tensor:
        """A plain copy of a tensor's values."""
        with torch.no_grad():
            if self._to_dense and isinstance(tensor, self.kind):
                tensor = self._to_dense(tensor)
            values = plain_values(tensor)
            return values.detach().clone(memory_format=torch.contiguous_format)

    def twins(self, dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """An instance, and a plain tensor that it must behave like."""
        made = self.make(dense)
        twin = self.dense(made)
        return made, twin.to(made.dtype) if is_arithmetic(made.dtype) else twin


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """By the subclass's own method if it has one, and otherwise by the first op that gives a plain tensor."""
    for method in ("to_dense", "dequantize"):
        if getattr(type(tensor), method) is not getattr(torch.Tensor, method):
            tensor = getattr(tensor, method)()
    ways: list[Callable[[torch.Tensor], torch.Tensor]] = [
        lambda t: t if is_plain(t) else t.to_dense(),
        lambda t: t.dequantize().to(t.dtype),
        lambda t: torch.zeros(t.shape, dtype=t.dtype, device=t.device).copy_(t),
        lambda t: torch.zeros((), dtype=t.dtype, device=t.device) + t,
    ]
    for way in ways:
        with contextlib.suppress(Exception):
            if is_plain(values := way(tensor)):
                with torch._C.DisableTorchFunctionSubclass():
                    return values if type(values) is torch.Tensor else values.as_subclass(torch.Tensor)
    raise TypeError(f"a {type(tensor).__name__} gives no plain tensor by to_dense(), dequantize(), copy_ or +")


def is_arithmetic(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def rounding(*tensors: torch.Tensor) -> float:
    return max((torch.finfo(t.dtype).eps for t in tensors if is_arithmetic(t.dtype)), default=0.0)


def largest(tensor: torch.Tensor) -> float:
    return float(widen(tensor.detach()).abs().max()) if tensor.numel() else 0.0


def refusal(error: BaseException | None) -> str | None:
    """The words with which a subclass declined an op, however torch has wrapped them since."""
    while error is not None:
        text = (str(error).strip().splitlines() or [type(error).__name__])[0][:160]
        if isinstance(error, NotImplementedError) or text.startswith("Multiple dispatch failed"):
            return text
        if "Cannot set version_counter for inference tensor" in text:
            return "under inference_mode, torch takes no view of a wrapper that was made outside it"
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def blaming(what: str, optional: bool = True) -> Iterator[None]:
    """An error inside is a fault of `what`, unless that is optional and the subclass declines it."""
    try:
        yield
    except (Fault, Skip):
        raise
    except Exception as error:
        if optional and (words := refusal(error)):
            raise Skip(words, SkipKind.UNSUPPORTED) from error
        text = "\n".join(line for line in str(error).strip().splitlines()[:6] if line.strip())[:700]
        if optional and isinstance(error, (AssertionError, ValueError)):
            text += "\nIf this call is not meant to work, raise NotImplementedError for it."
        raise Fault(Raises.of(error), f"{what} raises {type(error).__name__}: {text}") from error


def on_twin(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise Outside("a dense tensor does not take this call either") from error


def require_metadata(what: str, got: Any, expected: torch.Tensor, dtype: torch.dtype | None) -> None:
    if not isinstance(got, torch.Tensor):
        raise Fault(Wrong.TYPE, f"{what} gives a {type(got).__name__}, not a tensor")
    for name, own, right in (
        (Wrong.SHAPE, list(got.shape), list(expected.shape)),
        (Wrong.DTYPE, got.dtype, dtype or got.dtype),
        (Wrong.DEVICE, got.device, expected.device),
    ):
        if own != right:
            raise Fault(name, f"{what} has the {name} {own}, and the dense form gives {right}")


def require_values(what: str, got: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor | float) -> None:
    if got.shape != expected.shape:
        raise Fault(Wrong.SHAPE, f"{what} holds values of shape {list(got.shape)}, expected {list(expected.shape)}")
    wrong = differs(got, expected.detach().to(got.device), bound)
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        own, right = (f"{tensor[index].item():.6g}" for tensor in (got, expected))
        count = f"{int(wrong.sum())} of {wrong.numel()} elements differ"
        raise Fault(Wrong.VALUES, f"{what} has {own} at {list(index)}, and the dense form gives {right} ({count})")
