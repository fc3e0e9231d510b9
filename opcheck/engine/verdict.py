"""Whether a run without findings has checked enough to be a pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opcheck.case import Call
from opcheck.engine.investigate import UNCONFIRMED
from opcheck.outcome import Outcome, Passed, Skipped
from opcheck.report import Run, Tally
from opcheck.spec import Spec


@dataclass
class Evidence:
    """What the drawn calls came to. Empty ones are kept apart, since any op is right on no elements."""

    spec: Spec
    accepted: int = 0
    refused: int = 0
    refusal: Skipped | None = None  # the first
    accepted_non_empty: bool = False
    compared_non_empty: bool = False

    @property
    def comparing_check(self) -> str:
        return "dense" if self.spec.reference else "modes"

    def add(self, call: Call, outcomes: Mapping[str, Outcome]) -> bool:
        """Returns whether the call is in the domain."""
        if isinstance(last := [*outcomes.values()][-1], Skipped) and last.outside:
            self.refused, self.refusal = self.refused + 1, self.refusal or last
            return False
        self.accepted += 1
        if all(size != 0 or self.spec.sizes[name].plain == 0 for name, size in call.sizes.items()):
            self.accepted_non_empty = True
            self.compared_non_empty |= isinstance(outcomes.get(self.comparing_check), Passed)
        return True

    def notes(self, run: Run) -> list[str]:
        notes = []
        if flaky := [name for name, tally in run.tallies.items() if tally.skips[UNCONFIRMED.reason]]:
            notes.append(f"A failure in {', '.join(flaky)} could not be reproduced. The op may have a race.")
        if self.accepted_non_empty and self.refused > self.accepted:
            notes.append(f"On {self.refused} of {self.refused + self.accepted} calls {self._refusal_text()}")
        return notes

    def why_no_pass(self, run: Run) -> str:
        tallies = run.tallies
        if self.refusal and not self.accepted_non_empty:
            return f"on every input{' but empty ones' * bool(self.accepted)} {self._refusal_text()}"
        if not any(tally.passed for tally in tallies.values()):
            return "; ".join({reason: None for t in tallies.values() for reason in t.skips}) or "no check was selected"
        if any(tally.failed or tally.skips[UNCONFIRMED.reason] > 2 for tally in tallies.values()):
            return "several cases failed, but none did so again in a fresh process"
        # Checks such as `leak` pass an op that returns nothing, which says little.
        reasons = [reason for reason in tallies.get(self.comparing_check, Tally()).skips if "to compare" in reason]
        if reasons and not self.compared_non_empty:
            return f"no results were compared: {reasons[0]}"
        if "compile" in tallies and not tallies["compile"].passed:
            if reasons := [reason for reason in tallies["compile"].skips if "sparse" not in reason]:
                return f"nothing was compiled: {'; '.join(reasons)}"
        return ""

    def _refusal_text(self) -> str:
        assert self.refusal is not None
        return self.refusal.reason + (f": {self.refusal.raised.text}" if self.refusal.raised else "")
