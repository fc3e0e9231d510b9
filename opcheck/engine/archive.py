"""The folder of saved failures: for each finding a case, a repro script and, for an inferred spec, that spec."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from opcheck.case import Case, store
from opcheck.case.store import Address, SavedCase
from opcheck.checks import CHECKS
from opcheck.errors import UsageError
from opcheck.files import write_atomically
from opcheck.report import Finding
from opcheck.source.script import repro_script
from opcheck.source.spec_file import spec_source
from opcheck.spec import Spec
from opcheck.strategies.edits import admits


class Archive:
    def __init__(self, folder: Path, spec: Spec, device: str) -> None:
        self.folder, self.spec, self.device = folder, spec, device
        self.prefix = re.sub(r"[^A-Za-z0-9_]+", "_", spec.title).strip("_")[:80] or "op"

    def cases(self, names: Collection[str] | None = None) -> Iterator[Case]:
        """Earlier failures of this op that its spec still admits."""
        for path in sorted(self.folder.glob(f"{self.prefix}-*.json")):
            if names is not None and path.name not in names:
                continue
            try:
                saved = store.load(path)
            except UsageError:
                continue  # `replay` says what is wrong with it
            if saved.op == self.spec.title and saved.case.check in CHECKS and not self.spec.misfit(saved.case):
                if all(admits(self.spec, call) for call in saved.case.calls):
                    yield saved.case

    def save(self, finding: Finding) -> list[str]:
        """Write a finding's files, and note their paths in it. Returns what could not be done."""
        spec = self.spec
        source = "" if spec.address else spec_source(spec, placeholders=True)
        saved = SavedCase(spec.title, spec.address or Address("spec"), self.device, finding.minimal)
        digest = hashlib.sha256((store.dumps(saved) + source).encode(errors="replace")).hexdigest()[:8]
        path = self.folder / f"{self.prefix}-{finding.check}-{digest}.json"
        try:
            if source:
                spec_file = path.with_name(f"{path.stem}-spec.py")
                write_atomically(spec_file, source)
                saved = replace(saved, spec=Address("spec", file=str(spec_file), project_file=spec_file.name))
            write_atomically(path, store.dumps(replace(saved, message=finding.message)))
            finding.case = path
            write_atomically(path.with_suffix(".py"), repro_script(finding))
            finding.script = path.with_suffix(".py")
        except OSError as error:
            return [f"The finding could not be saved in {self.folder}: {error.strerror}."]
        return []
