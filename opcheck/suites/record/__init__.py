"""`opcheck.record`: check a library on the calls that a program or its tests make."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.api import conclude, project_config, runs_around
from opcheck.compat import registered_ops
from opcheck.errors import UsageError, WrongExample
from opcheck.model.findings import Run
from opcheck.model.kinds import Gap
from opcheck.report.report import Report
from opcheck.suites.record.calls import Call, Calls
from opcheck.suites.record.recorder import Recorder
from opcheck.suites.record.targets import Targets
from opcheck.workers.spares import sharing_spares


@contextlib.contextmanager
def record(*targets: Any) -> Iterator[Recording]:
    """Note the calls that the block makes into these packages, modules, callables or namespaces of `torch.ops`.

    Examples:
        >>> def halve(x):
        ...     return x / 2
        >>> with opcheck.record(halve) as recording:
        ...     y = halve(torch.randn(4, 8))
        >>> recording.check(effort="quick").ok
        True
    """
    recording = Recording(Recorder(Targets(targets)))
    with recording.recorder.listening():
        yield recording


class Recording:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @property
    def calls(self) -> dict[str, Calls]:
        """By op. Where a name is both a namespace and a package, only the namespace's ops count."""
        targets = self.recorder.targets
        namespaces = tuple(f"{name}." for name in targets.names if name not in targets.packages)
        return {name: calls for name, calls in self.recorder.calls.items() if not name.startswith(namespaces)}

    @functools.cached_property
    def public_ops(self) -> dict[str, bool]:
        """For each, whether anything has called it."""
        found = self.recorder.targets.public_ops().items()
        return {name: name in self.calls or code in self.recorder.entered for name, code in sorted(found)}

    def check(self, *, raise_exception: bool = True, **options: Any) -> Report:
        """Search around each op's calls. It takes the options of `opcheck.check`, and gives one run for each op.

        References come from `[tool.opcheck.references]`. Without one, the checks that need none are run.
        """
        __tracebackhide__ = True
        if not self.calls:
            raise UsageError(f"nothing was recorded: no call with a tensor went into {self._what}")
        report = Report(uncalled=[name for name, was_called in self.public_ops.items() if not was_called])
        with sharing_spares():
            for name in self.calls:
                report.runs.append(self.run_of(name, options))
                if report.runs[-1].interrupted:
                    break
        return conclude(report, raise_exception)

    @property
    def _what(self) -> str:
        return ", ".join(self.recorder.targets.names) or "what was given"

    def run_of(self, name: str, options: dict[str, Any]) -> Run:
        """Each device, and each instance of a module, has a search of its own."""
        calls, runs = self.calls[name], []
        problem = calls.problem if "::" not in name or name in registered_ops() else "its test unregistered it"
        groups: dict[tuple[int, bool], list[Call]] = {}
        for call in calls.examples() if problem is calls.problem else ():
            is_on_a_gpu = any(trait[1:] == ("cuda",) for trait in call.traits if isinstance(trait, tuple))
            groups.setdefault((id(call.op) * isinstance(call.op, torch.nn.Module), is_on_a_gpu), []).append(call)
        for group in groups.values():
            op, examples = group[0].op, [call.arguments() for call in group]
            given = {"reference": self._reference(name, calls, op), "name": name} | options
            while examples:
                try:
                    runs += runs_around(op, examples, given)
                    break
                except WrongExample as error:  # a call may have needed what its test has since undone
                    problem, examples = str(error), examples[1:]
        return Run.merged(runs) if runs else Run(None, "cpu", 0, name=name, gap=Gap.NOTHING_RAN, unchecked=problem)

    def _reference(self, name: str, calls: Calls, op: Any) -> Any:
        """For a module, a function whose first parameter is `module` or `self` gets the module there."""
        config = project_config()
        if not (key := reference_key(name, calls.target)):
            return None
        if (root := str(config.path.parent)) not in sys.path:
            sys.path.append(root)
        try:
            reference = pkgutil.resolve_name(config.references[key])
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"its reference {config.references[key]} cannot be loaded: {cause}") from None
        if isinstance(op, torch.nn.Module) and next(iter(inspect.signature(reference).parameters), "") in (
            "module",
            "self",
        ):
            return functools.partial(reference, op)
        return reference


def reference_key(name: str, target: Any) -> str | None:
    """An op goes by its name, by the end of that, or by any name that imports it. A key serves all overloads too."""
    keys = project_config().references
    if "::" in name:
        return next((key for key in (name, name.partition(".")[0]) if key in keys), None)
    for key in sorted(keys, key=len, reverse=True):
        with contextlib.suppress(Exception):
            if f".{name}".endswith(f".{key}") or (
                key.partition(".")[0] in sys.modules and pkgutil.resolve_name(key) is target
            ):
                return key
    return None
