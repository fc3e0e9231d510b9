"""What is behind a failure. Many entries share one kernel or one mistake, and are shown together."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from opcheck.checks.fake import FakeFault, call_beside_fake
from opcheck.compat import TorchDispatchMode, fake_mode, op_name
from opcheck.model.endings import Fault
from opcheck.model.outcome import Failed
from opcheck.trial.trial import Trial


def cause(trial: Trial, check: str, failed: Failed) -> str:
    entry = trial.spec.name
    if check == "fake":
        what = "raises" if failed.kind == FakeFault.RAISES else f"has the wrong {failed.kind}"
        return f"the fake of {_first_wrong_fake(trial) or entry} {what}"
    if failed.raised and not failed.fatal:
        first_sentence = re.split(r"\n|\. | \(", failed.raised.text)[0]
        return re.sub(r"\b\d+\b", "N", first_sentence)[:120]
    return f"{entry}: {failed.kind if failed.fatal else f'wrong {failed.kind}'}"


class _FakeWatcher(TorchDispatchMode):
    """Compares each kernel that an op calls with its own fake."""

    culprit: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return call_beside_fake(func, args, kwargs or {}, fake_mode(), False, [])
        except Fault:
            self.culprit = op_name(func).partition(".")[0]
            raise


def _first_wrong_fake(trial: Trial) -> str | None:
    inputs = trial.inputs()
    with contextlib.suppress(Exception), _FakeWatcher() as watcher:
        trial.invoke(inputs)
    return watcher.culprit
