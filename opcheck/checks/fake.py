"""fake: what a fake (meta) function promises must be what the op returns. A compiler plans by that promise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opcheck.case import Case
from opcheck.checks.base import Check, Option, Options
from opcheck.compat import (
    CustomOpWatcher,
    as_when_tracing,
    depends_on_data,
    fake_mode,
    hint,
    lacks_fake,
    op_name,
    to_fake,
    tree_map_only,
)
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind, Wrong
from opcheck.model.outcome import Failed
from opcheck.source.script import Script
from opcheck.support.tensors import is_plain, leaves, tensors_in
from opcheck.trial.trial import Trial

# Symbolic sizes cost twenty times as much. A prime does not fall in step with the families of corner calls.
SYMBOLIC_EVERY = 41


class FakeFault(Kind):
    RAISES = "raises"
    STRUCTURE = "structure"
    LAYOUT = "layout"
    OFFSET = "offset"


class FakeCheck(Check):
    name = "fake"
    rule = "the fake (meta) function must promise the shapes, dtypes and strides that the op returns"
    options = {"symbolic": Option("sizes are symbolic")}
    blocked_by = ("dense", "layout", "schema")

    def run(self, trial: Trial, case: Case) -> None:
        spec, symbolic = trial.spec, "symbolic" in case.options
        mode = fake_mode() if symbolic else _concrete_mode()  # symbols would pile up in a shared mode
        try:
            notes = compare_fakes(spec.op, *spec.arguments(trial.inputs()), mode, symbolic, spec.traced_whole)
        except Fault:
            raise
        except Exception as error:
            raise Skip("the op does not run under a dispatch mode") from error
        if not notes:
            raise Skip("the op calls no custom op")
        if all(notes):
            raise Skip(str(notes[0]))

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        options = f"symbolic={'symbolic' in case.options}, whole={script.spec.traced_whole}"
        return f"""\
notes = {script.use(compare_fakes)}(op, *arguments(inputs()), {script.use(fake_mode)}(), {options})
assert None in notes or not notes, notes"""

    def options_for(self, index: int) -> Options:
        return {"symbolic": True} if index % SYMBOLIC_EVERY == 1 else {}


def metadata_difference(fake: torch.Tensor, real: torch.Tensor) -> tuple[Kind, Any, Any] | None:
    """The first property that differs. A size that only the data decides matches anything."""

    def agree(promised: Any, actual: Any, dims: Any) -> bool:
        return all(hint(promised[dim]) in (None, actual[dim]) for dim in dims)

    if fake.dim() != real.dim() or not agree(fake.shape, real.shape, range(real.dim())):
        return Wrong.SHAPE, [hint(size) for size in fake.shape], list(real.shape)
    if fake.dtype != real.dtype:
        return Wrong.DTYPE, fake.dtype, real.dtype
    if fake.layout != real.layout:
        return FakeFault.LAYOUT, fake.layout, real.layout
    if fake.device.type != real.device.type or (fake.device.index or 0) != (real.device.index or 0):
        return Wrong.DEVICE, fake.device, real.device
    if is_plain(real) and real.numel():
        if not agree(fake.stride(), real.stride(), (dim for dim, size in enumerate(real.shape) if size > 1)):
            return Wrong.STRIDES, tuple(hint(stride) for stride in fake.stride()), real.stride()
        if hint(fake.storage_offset()) not in (None, real.storage_offset()):
            return FakeFault.OFFSET, hint(fake.storage_offset()), real.storage_offset()
    return None


def call_beside_fake(op: Any, args: Any, kwargs: Any, mode: Any, symbolic: bool, notes: list[str | None]) -> Any:
    """Call `op` for real and on fake tensors, and compare. Notes why they could not be compared, or None."""
    name, sizes = op_name(op), " with symbolic sizes" if symbolic else ""
    try:
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, functools.partial(to_fake, mode, symbolic), (args, kwargs))
    except Exception:
        notes.append("an input cannot be made fake")
        return op(*args, **kwargs)
    output = op(*args, **kwargs)
    try:
        with mode, as_when_tracing(symbolic):
            fake_output = op(*fake_args, **fake_kwargs)
    except Exception as error:
        if lacks_fake(error):
            notes.append(f"{name} has no fake; `compile` reports that")
        elif depends_on_data(error) and "::" not in name:
            notes.append("the op depends on its data")
        elif any(tensor.layout != torch.strided for tensor in tensors_in((args, kwargs)).values()):
            notes.append("fakes of native sparse tensors have no entries")
        else:
            message = f"the fake of {name} raises{sizes}: {type(error).__name__}: {error}"
            raise Fault(FakeFault.RAISES, message[:600]) from error
        return output
    real, promised = tensors_in(output, "output"), leaves(fake_output, "output")
    if real.keys() != tensors_in(fake_output, "output").keys():
        raise Fault(FakeFault.STRUCTURE, f"the fake of {name} returns {list(promised)}, and the op {list(real)}")
    for path, tensor in real.items():
        if difference := metadata_difference(promised[path], tensor):
            what, fake_value, real_value = difference
            raise Fault(
                what, f"the fake of {name} gives {path} the {what} {fake_value}{sizes}; the op gives {real_value}"
            )
    notes.append(None)
    return output


def compare_fakes(
    op: Callable[..., Any], args: Any, kwargs: Any, mode: Any, symbolic: bool, whole: bool
) -> list[str | None]:
    """Compare the whole op with its fake, or else each custom op that it calls."""
    notes: list[str | None] = []
    visit = functools.partial(call_beside_fake, mode=mode, symbolic=symbolic, notes=notes)
    if whole:
        visit(op, args, kwargs)
    else:
        with CustomOpWatcher(visit).watching():
            op(*args, **kwargs)
    return notes


_concrete_mode = functools.cache(fake_mode)
