"""The folder of saved failures. A finding has a case and a repro script, and the spec and the check if need be."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.case import Case, store
from opcheck.case.store import Address, SavedCase
from opcheck.checks.base import Check, validate_options
from opcheck.checks.defined import DefinedCheck
from opcheck.errors import UsageError
from opcheck.inputs.edits import admits
from opcheck.model.findings import Finding
from opcheck.source.script import repro_script
from opcheck.source.spec_file import spec_source
from opcheck.support.files import write_atomically
from opcheck.support.text import shown_path
from opcheck.workers.subject import Subject


def file_prefix(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:80] or "op"


class Archive:
    def __init__(self, folder: Path, subject: Subject, notes: list[str]) -> None:
        """What cannot be read or written does not stop a run. It is added to `notes`."""
        self.folder, self.subject, self.notes = folder, subject, notes
        self.spec, self.device = subject.spec, subject.device
        self.prefix = file_prefix(self.spec.title)

    def cases(self, checks: Sequence[Check], names: Collection[str] | None = None) -> Iterator[Case]:
        """Earlier failures of this op under these checks, if its spec still admits them."""
        for path in sorted(self.folder.glob(f"{self.prefix}-*.json")):
            if names is None or path.name in names:
                try:
                    yield from self._read(path, checks)
                except UsageError as error:
                    self.notes.append(f"A saved case was left out: {error}")

    def _read(self, path: Path, checks: Sequence[Check]) -> Iterator[Case]:
        saved = store.load(path)
        case = saved.case
        check = next((check for check in checks if check.name == case.check), None)
        if check is None or saved.op != self.spec.title or self.spec.misfit(case):
            return
        try:
            validate_options(check, case.options)
        except UsageError as error:
            raise UsageError(f"{shown_path(path)}: {error}") from None
        if all(admits(self.spec, call) for call in case.calls):
            yield case

    def save(self, finding: Finding) -> None:
        """Write a finding's files, and note their paths in it."""
        spec, check = finding.spec, self.subject.check(finding.check)
        # The spec at its address may lack what the run's settings have added.
        source = (
            ""
            if spec.address and not (spec.strict or spec.deterministic or spec.batch_invariant)
            else spec_source(spec, placeholders=True)
        )
        saved = SavedCase(spec.title, spec.address or Address("spec"), self.device, finding.minimal)
        digest = hashlib.sha256((store.dumps(saved) + source).encode(errors="replace")).hexdigest()[:8]
        path = self.folder / f"{self.prefix}-{finding.check}-{digest}.json"
        try:
            if source:
                file = store.spec_file(path)
                write_atomically(file, source)
                saved = replace(saved, spec=Address("spec", file=str(file), project_file=file.name))
            if isinstance(check, DefinedCheck):
                write_atomically(store.check_file(path), check.source())
            write_atomically(path, store.dumps(replace(saved, message=finding.message)))
            finding.case = path
            write_atomically(path.with_suffix(".py"), repro_script(finding, check.repro))
            finding.script = path.with_suffix(".py")
        except OSError as error:
            self.notes.append(f"The finding could not be saved in {self.folder}: {error.strerror}.")
