"""fallback: the result must depend on something that a kernel of the solution's own has written.

There are many ways to launch a kernel, and none is looked for. A kernel shows as memory that has changed between
two of torch's own ops.
"""

from __future__ import annotations

import gc
from typing import Any

import torch

from opcheck.case import Case
from opcheck.compat import CustomOpWatcher, call_kernel, is_custom, storage_id, tree_map_only
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import SkipKind, SolutionFault
from opcheck.model.outcome import Failed
from opcheck.model.raised import Raised
from opcheck.source.script import Script
from opcheck.suites.audit.base import AuditCheck, draw_of, load, pair_of, room_for_the_problem
from opcheck.suites.audit.draws import Draw, drawn_inputs
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.models import forward, solution_model
from opcheck.support.tensors import is_plain, tensors_in, unlike
from opcheck.trial.trial import Trial

UNWRITTEN_BYTE = 0xA5  # or a kernel might write just what an earlier call has left there
MESSAGE = "its result comes from torch's ops alone: it launches no kernel of its own, or does not use what that writes"


class FallbackCheck(AuditCheck):
    name = "fallback"

    def run(self, trial: Trial, case: Case) -> None:
        pair, draw = pair_of(trial.spec), draw_of(case)
        try:
            load(solution_model, pair, trial.device)
            with room_for_the_problem(pair, trial.device, draw):
                is_own = uses_a_kernel(pair, trial.device, draw)
        except Skip:
            raise
        except Exception as error:
            reason = f"while its ops are watched, it raises {Raised.of(error).text}"
            raise Skip(reason, SkipKind.COULD_NOT_RUN) from error
        if not is_own:
            raise Fault(SolutionFault.FALLBACK, MESSAGE)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        pair, draw = tuple(pair_of(script.spec)), tuple(draw_of(case))
        arguments = f"{script.use(Pair)}{pair}, {script.device!r}, {script.use(Draw)}{draw}"
        return f"assert {script.use(uses_a_kernel)}({arguments}), {MESSAGE!r}"


def uses_a_kernel(pair: Pair, device: str, draw: Draw) -> bool:
    """A kernel that works in place may change nothing on some values, as a ReLU does on positive ones."""
    has_a_part, results = False, []
    for each in (draw, draw._replace(values="large"), draw._replace(values="normal", parameters=True)):
        watcher, output = _watched(pair, device, each, spoils=False)
        results.append(output)
        if watcher.has_escaped or any(map(watcher.is_from_a_kernel, output.values())):
            has_a_part = True
            if any(map(watcher.is_untouched, output.values())) or _changes_when_spoilt(pair, device, each, output):
                return True
    # A result that is the same for any input cannot show what it depends on.
    return has_a_part and not any(_are_far_apart(results[0], other) for other in results[1:])


def _watched(pair: Pair, device: str, draw: Draw, spoils: bool) -> tuple[KernelWatcher, dict[str, torch.Tensor]]:
    model, given = solution_model(pair, device, draw.parameters), drawn_inputs(pair, device, draw)
    watcher = KernelWatcher(existing_tensors(), spoils)
    with watcher.watching():
        output = forward(model, given)
    return watcher, tensors_in(output)


def _changes_when_spoilt(pair: Pair, device: str, draw: Draw, usual: dict[str, torch.Tensor]) -> bool:
    """What a kernel has written may reach the result only times zero."""
    try:
        return _are_far_apart(usual, _watched(pair, device, draw, spoils=True)[1])
    except Exception:
        return True


def _are_far_apart(some: dict[str, torch.Tensor], others: dict[str, torch.Tensor]) -> bool:
    pairs = [(one.flatten(), other.flatten()) for one, other in zip(some.values(), others.values())]
    sampled = [[each[:: len(each) // 2**22 + 1] for each in pair] for pair in pairs]
    return any(len(one) != len(other) or bool(unlike(one, other).any()) for one, other in sampled)


def existing_tensors() -> list[torch.Tensor]:
    """Inputs and parameters, but also constants that a module or a closure holds."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and not each.is_meta]


class KernelWatcher(CustomOpWatcher):
    """Follows what kernels write through torch's ops, also inside custom ops and their C++."""

    def __init__(self, given: list[torch.Tensor], spoils: bool) -> None:
        """With `spoils`, what a kernel has written is changed before one of torch's ops reads it."""
        super().__init__(lambda op, args, kwargs: op(*args, **kwargs))
        # By storage: what it held after torch's last write. None stands for something that a kernel has a part in.
        self.contents: dict[int, Any] = {storage_id(each): checksum(each) for each in given if is_plain(each)}
        self.spoils = spoils
        self.has_escaped = False  # into a Python number, which cannot be followed

    def is_from_a_kernel(self, tensor: torch.Tensor) -> bool:
        if is_plain(tensor) and storage_id(tensor) not in self.contents:
            return tensor.numel() > 1  # another library has made it, unless it is a mere number
        return not is_plain(tensor) or self.contents[storage_id(tensor)] != checksum(tensor)

    def is_untouched(self, tensor: torch.Tensor) -> bool:
        """Whether it is as a kernel has left it."""
        return self.is_from_a_kernel(tensor) and self.contents.get(storage_id(tensor), ()) is not None

    def _spoil(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since the kernel may have written to a weight. Integers become zeros, which are valid indices."""
        if not (is_plain(tensor) and self.is_untouched(tensor)):
            return tensor
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor)
        spoilt = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for start in range(3):  # by unequal amounts, or a softmax would take them out again
            third = spoilt.view(-1)[start::3]
            third.add_(third.abs().add_(1), alpha=(start + 1) / 2)
        return spoilt.to(tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        operands = [*tensors_in((args, kwargs)).values()]
        if is_custom(func) and operands:
            with self:
                return call_kernel(func, operands[0].device, args, kwargs)
        if func.is_view or name == "set_":
            return func(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_"):  # they read only a shape
            operands = []
        elif name == "copy_" and args[0].nbytes == args[0].untyped_storage().nbytes():
            operands = operands[1:]
        has_a_part = any(map(self.is_from_a_kernel, operands))
        if has_a_part and self.spoils:
            spoilt = tree_map_only(torch.Tensor, self._spoil, (args, kwargs))
            args, kwargs = (
                (spoilt[0] if not name.endswith("_") else (args[0].copy_(spoilt[0][0]), *spoilt[0][1:])),
                spoilt[1],
            )
        output = func(*args, **kwargs)
        self.has_escaped |= has_a_part and isinstance(output, int | float)
        # Batch norm writes its running statistics, though its schema does not say so.
        written = [*tensors_in(output).values(), *(operands if "batch_norm" in name and not has_a_part else ())]
        for tensor in filter(is_plain, written):
            if "empty" in name:
                bytes_of(tensor).fill_(UNWRITTEN_BYTE)
            self.contents[storage_id(tensor)] = None if has_a_part else checksum(tensor)
        return output


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def checksum(tensor: torch.Tensor) -> list[Any]:
    """Of its whole storage. The second sum changes where a kernel only moves values about."""
    if tensor.device.type == "cuda":
        torch.cuda.synchronize(tensor.device)  # the kernel may be on any stream
    data = bytes_of(tensor)
    whole = len(data) // 8 * 8
    words = data[:whole].view(torch.int64)
    return torch.cat([words.sum()[None], words[::7].sum()[None], words[:16], data[whole:].long()]).tolist()
