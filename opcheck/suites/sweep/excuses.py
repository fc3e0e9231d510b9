"""Failures that are by design. Nobody can declare these for torch's ops, so rules recognise them."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Case, Dense, Layout
from opcheck.checks.compile import CompileFault
from opcheck.checks.registry import BUILT_IN
from opcheck.compat import TorchDispatchMode, overloads, schema
from opcheck.model.kinds import Wrong
from opcheck.model.outcome import Failed
from opcheck.suites.sweep.back_end import Setup, captured_back_end, on_the_back_end
from opcheck.support.tensors import is_plain, tensors_in
from opcheck.trial.trial import Trial
from opcheck.workers.steps import outcome_of

# Entries that no rule covers, each with the reason why its values may depend on the layout.
EXCEPTIONS = {
    "resize_": "it reinterprets the storage, and leaves new elements unwritten",
    "resize_as_": "it reinterprets the storage, and leaves new elements unwritten",
}
# Two devices may both be right and yet differ.
NOT_UNIQUE = """svd linalg.svd svd_lowrank pca_lowrank linalg.eig linalg.eigvals linalg.eigh qr linalg.qr geqrf
    lu linalg.lu linalg.lu_factor linalg.lu_factor_ex linalg.ldl_factor linalg.ldl_factor_ex linalg.lstsq"""
_PRECONDITION = re.compile(r"contiguous|strides?\b|storage_offset|memory format|align", re.IGNORECASE)
_NEEDS_DATA = ("GuardOnDataDependentSymNode", "DataDependentOutput", "DynamicOutputShape", "data is not allocated")


def never_run(entry: str, check: str) -> str | None:
    """Why a check must not even be tried, if it must not."""
    if check != "layout" and entry.startswith("jiterator_"):  # the kernel would follow a fake's null pointer
        return "the op launches its kernel without the dispatcher, so it cannot take fake tensors"
    return None


def excuse(trial: Trial, check: str, failed: Failed) -> str | None:
    """Why a failure is no fault, if it is none."""
    if failed.fatal:
        return None
    if check == "fake":
        return "the op depends on its data" if any(sign in failed.message for sign in _NEEDS_DATA) else None
    if failed.kind in (CompileFault.GRAPH_BREAK, CompileFault.NO_FAKE):
        return "Dynamo does not trace this call, and torch does not promise that it will"
    entry = trial.spec.name
    if entry in EXCEPTIONS:
        return EXCEPTIONS[entry]
    if check == "dense" and entry in NOT_UNIQUE.split() and not failed.raised:
        return "the factors are not unique"
    if _addresses_storage(entry):
        return "the op addresses the storage, and not the elements"
    if _fails_without_the_back_end(trial, check):
        return "torch's own kernel for the device fails too"
    if failed.raised and trial.spec.stock:
        return "the op states that it needs another layout" if _states_precondition(trial, failed.raised.text) else None
    return "the op is random" if failed.kind == Wrong.VALUES and _draws_random_numbers(trial) else None


def _fails_without_the_back_end(trial: Trial, check: str) -> bool:
    op = trial.spec.op
    if not (isinstance(op, functools.partial) and op.func is on_the_back_end):
        return False
    setup, stock_op = op.args
    if not captured_back_end(Setup(*setup)).can_be_turned_off:
        return False
    stock = Trial(replace(trial.spec, op=stock_op), trial.call, trial.device)
    # A new device has no kernel but the back end's, and raises.
    outcome = outcome_of(lambda: BUILT_IN[check].run(stock, Case(check, (trial.call,))), trial.device)
    return isinstance(outcome, Failed) and not outcome.raised


def _addresses_storage(entry: str) -> bool:
    ops = overloads(getattr(torch.ops.aten, entry.partition(".")[0], None))
    return any(argument.name == "storage_offset" for op in ops for argument in schema(op).arguments)


def _states_precondition(trial: Trial, error: str) -> bool:
    if "view size is not compatible" in error:
        return _returns_a_view(trial)  # any other op has called view() where it meant reshape()
    return bool(_PRECONDITION.search(error)) and "INTERNAL ASSERT" not in error and _refuses_steps(trial)


def _refuses_steps(trial: Trial) -> bool:
    """An op that takes even these strides has no precondition: it has mistaken one layout for another."""
    dense = {name: tensor for name, tensor in trial.call.tensors.items() if isinstance(tensor, Dense)}
    stepped = {name: t.with_layout(Layout.named("stepped", len(t.shape))) for name, t in dense.items()}
    try:
        trial.invoke(trial.inputs(trial.call.with_inputs(stepped)))
    except Exception:
        return True
    return False


def _returns_a_view(trial: Trial) -> bool:
    def storages(tree: Any) -> set[int]:
        return {t.untyped_storage().data_ptr() for t in tensors_in(tree).values() if is_plain(t)}

    inputs = trial.inputs(trial.simplest_layouts)
    return bool(storages(trial.invoke(inputs)) & storages(inputs))


class _GeneratorWatcher(TorchDispatchMode):
    """The engine looks at the generator around the whole op, but an OpInfo may seed it and put it back."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.drew = device, False

    def state(self) -> list[int]:
        module = torch.get_device_module(self.device) if self.device != "cpu" else None
        return (module.get_rng_state(self.device) if module else torch.get_rng_state()).tolist()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.state() if torch.Tag.nondeterministic_seeded in func.tags else None
        output = func(*args, **kwargs or {})
        self.drew |= before is not None and before != self.state()
        return output


def _draws_random_numbers(trial: Trial) -> bool:
    inputs = trial.inputs()
    with contextlib.suppress(Exception), (watcher := _GeneratorWatcher(trial.device)):
        trial.invoke(inputs)
    return watcher.drew
