"""Which kernel is behind a failure. Many entries share one, and are shown together."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from opcheck.checks.base import Fault
from opcheck.checks.fake import call_beside_fake
from opcheck.checks.trial import Trial
from opcheck.compat import TorchDispatchMode, fake_mode, op_name
from opcheck.outcome import Failed

LABEL = "Cause: "  # begins the last line of a finding's message


def cause(trial: Trial, check: str, failed: Failed) -> str:
    entry = trial.spec.name
    if check == "fake":
        mode = fake_mode()
        kernel = _first_to_raise(trial, lambda op, a, k: call_beside_fake(op, a, k, mode, False, []), Fault)
        what = "raises" if failed.kind == "raises" else f"has the wrong {failed.kind}"
        return f"the fake of {kernel or entry} {what}"
    if failed.raised and not failed.fatal:
        kernel = _first_to_raise(trial, lambda op, args, kwargs: op(*args, **kwargs), Exception)
        return f"{kernel or entry} raises {re.sub(r'[0-9]+', 'N', failed.raised.text.splitlines()[0])[:100]}"
    return f"{entry}: {failed.kind if failed.fatal else f'wrong {failed.kind}'}"


def _first_to_raise(trial: Trial, visit: Callable[..., Any], error: type[Exception]) -> str | None:
    culprits = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return visit(func, args, kwargs or {})
            except error:
                culprits.append(op_name(func).partition(".")[0])
                raise

    inputs = trial.inputs()
    with contextlib.suppress(Exception), Watcher():
        trial.invoke(inputs)
    return culprits[0] if culprits else None
