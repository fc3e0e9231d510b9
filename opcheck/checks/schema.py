"""schema: the op may change an input or return a view of one only where it says so, and no global setting at all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks import aliases, versions
from opcheck.checks.base import Check, Effort, Option
from opcheck.checks.selection import largest_call, typical_calls
from opcheck.compat import CustomOpWatcher, schema
from opcheck.inputs.edits import refilled
from opcheck.model.endings import Advice, Fault, Skip
from opcheck.model.kinds import Kind, Wrong
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import changes_noted, parts, tensors_in
from opcheck.trial.settings import settings_restored
from opcheck.trial.trial import Trial, differentiable

MOST_PAIRS = 6  # of arguments that are made to share memory


class SchemaFault(Kind):
    ALIAS = "alias"
    SETTING = "global setting"


class SchemaCheck(Check):
    name = "schema"
    rule = "the op may write to an input, or return a view of one, only if it says so"
    options = {
        "first": Option(values=str, essential=True, counts=False),  # two arguments that share memory
        "second": Option(values=str, essential=True),
        "overlap": Option(essential=True),
        "versions": Option(essential=True, counts=False),  # look only for writes that autograd is not told of
        "grad": Option("inputs require grad"),
    }

    def run(self, trial: Trial, case: Case) -> None:
        if "first" in case.options:
            aliases.require_right_when_shared(trial, *_sharing(case))
        elif "versions" in case.options:
            versions.require_writes_told(trial, "grad" in case.options)
        else:
            self._require_declared_writes(trial)

    def _require_declared_writes(self, trial: Trial) -> None:
        spec, inputs = trial.spec, trial.inputs()
        try:
            changed = undeclared_changes(lambda: trial.invoke(inputs), inputs, spec.mutated)
        except Fault:
            raise
        except Exception as error:
            raise Skip("the op raises, or does not run under a dispatch mode") from error
        if spec.reference:
            changed = [name for name in changed if name not in trial.reference_mutated]
        if changed:
            why = "the reference does not" if spec.reference else "is not declared as mutated"
            names = " and ".join(changed)
            advice = Advice("If that is meant", "mutated", [*spec.mutated, *changed], f"{names} mutated=True")
            raise Fault(Wrong.MUTATION, f"changes {names}, which {why}", advice=advice)
        if trial.changed_settings:
            raise Fault(SchemaFault.SETTING, f"leaves torch's {trial.changed_settings[0]} changed for its caller")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if "first" in case.options:
            inputs = script.inputs("separate_inputs", aliases.with_shared_values(case.call, *_sharing(case)))
            shared = f"{script.use(aliases.sharing_memory)}({inputs}(), *{_sharing(case)!r})"
            return f"expected = run(op, {inputs}())\ngot = run(op, {shared})\n{script.assertion(failed, 'expected')}"
        if failed.kind == SchemaFault.SETTING:
            run = f"with {script.use(settings_restored)}(changed):\n    invoke(op, inputs())"
            return f"changed = []\n{run}\nassert not changed, changed"
        if "versions" in case.options:
            leaves = differentiable(script.spec, case.call) if "grad" in case.options else []
            silent = f"{script.use(versions.writes)}(lambda given: invoke(op, given), inputs(), {leaves!r})[0]"
            return f"silent = {silent}\nassert not silent, f'autograd is not told of the writes to {{silent}}'"
        return f"""\
given = inputs()
changed = {script.use(undeclared_changes)}(lambda: invoke(op, given), given, {script.spec.mutated!r})
assert not changed, f"the op changes {{changed}}\""""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        # A write shows only where it changes a value, which a clamp does not on the narrow range of some draws.
        large = [refilled(spec, call) for call in largest_call(spec, calls)]
        for call in [*typical_calls(spec, calls, 0), *large]:
            if differentiable(spec, call):
                yield Case(self.name, (call,), {"versions": True, "grad": True})
            elif spec.mutated:
                yield Case(self.name, (call,), {"versions": True})
        for call in typical_calls(spec, calls, 0)[-1:]:
            for first, second in itertools.islice(aliases.pairs(spec, call), MOST_PAIRS):
                yield Case(self.name, (call,), {"first": first, "second": second})
                # No parallel kernel can write to one of two overlapping views.
                if second not in spec.mutated and spec.tensors[second].pattern is None:
                    yield Case(self.name, (call,), {"first": first, "second": second, "overlap": True})


def _sharing(case: Case) -> tuple[str, str, bool]:
    return str(case.options["first"]), str(case.options.get("second")), "overlap" in case.options


def buffers(tensor: torch.Tensor) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in parts(tensor) if part.numel()}


def call_by_schema(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: set[int]) -> Any:
    """Call a dispatcher op and hold it to its schema. Adds the buffers that it may write to `written`."""
    declared = {argument.name: argument.alias_info for argument in schema(op).arguments}
    given = dict(zip(declared, args)) | kwargs
    inputs = [(path, t, declared[name]) for name in given for path, t in tensors_in(given[name], name).items()]
    writable = {buffer for _, t, info in inputs if info and info.is_write for buffer in buffers(t)}
    written |= writable
    with changes_noted({path: t for path, t, _ in inputs if not buffers(t) & writable and t.numel()}) as changed:
        output = op(*args, **kwargs)
    if changed:
        raise Fault(Wrong.MUTATION, f"{op.name()} changes {changed[0]}, which its schema says is only read")
    returns = schema(op).returns
    outputs = [
        (path, tensor)
        for index, (value, promise) in enumerate(zip([output] if len(returns) == 1 else output or (), returns))
        for path, tensor in tensors_in(value, f"output[{index}]" if len(returns) > 1 else "output").items()
        if not promise.alias_info and tensor.layout == torch.strided
    ]
    pairs = itertools.product(outputs, ((path, tensor) for path, tensor, _ in inputs))
    for (name, result), (other_name, other) in itertools.chain(pairs, itertools.combinations(outputs, 2)):
        if buffers(result) & buffers(other):
            raise Fault(SchemaFault.ALIAS, f"{op.name()}: {name} shares memory with {other_name}, against its schema")
    return output


def undeclared_changes(invoke: Callable[[], Any], inputs: dict[str, Any], allowed: Collection[str]) -> list[str]:
    """The inputs that a call changes without leave. Each custom op that it reaches is held to its own schema."""
    watched = {name: t for name, t in inputs.items() if isinstance(t, torch.Tensor) and name not in allowed}
    written: set[int] = set()
    watcher = CustomOpWatcher(lambda op, args, kwargs: call_by_schema(op, args, kwargs, written))
    with changes_noted(watched) as changed, watcher.watching():
        invoke()
    return [name for name in changed if not buffers(inputs[name]) & written]
