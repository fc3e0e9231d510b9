"""`[tool.opcheck]`, and the options that are laid over it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.errors import UsageError, require_known
from opcheck.project import known, pyproject
from opcheck.project.efforts import EFFORTS
from opcheck.support.files import default_folder

if TYPE_CHECKING:
    from opcheck.engine import Settings

# An option also overrides these, where a lower layer set them.
_OVERRIDES = {"effort": ("max_examples", "max_graphs"), "max_examples": ("effort",), "checks": ("skip",)}


@dataclass(frozen=True)
class Config:
    path: Path  # of pyproject.toml, which need not exist
    options: Mapping[str, Any] = field(default_factory=dict)  # only those that are set
    known_failures: tuple[known.KnownFailure, ...] = ()
    regressions: tuple[Path, ...] = ()
    gpu_gib_per_worker: float = 4.0  # for the CUDA contexts of a pytest worker, the op's processes and their spares
    references: Mapping[str, str] = field(default_factory=dict)  # for recorded ops, each as MODULE:FUNCTION

    @classmethod
    def load(cls, folder: Path) -> Config:
        """The configuration that holds in a folder."""
        path = pyproject.locate(folder)
        table = pyproject.table(path)
        if table is None:
            return cls(path)
        from opcheck.project import schema  # pydantic takes a tenth of a second, which other projects need not pay

        try:
            options = schema.read(schema.ProjectTable, table)
        except UsageError as error:
            raise UsageError(f"{path}, [tool.opcheck]: {error}") from None
        known_failures = tuple(known.KnownFailure(**entry) for entry in options.pop("known_failures", ()))
        gpu_gib_per_worker = options.pop("gpu_gib_per_worker", cls.gpu_gib_per_worker)
        regressions = tuple(_beside(path, name) for name in options.pop("regressions", ()))
        if (saved := options.pop("folder", None)) and not os.environ.get("OPCHECK_DIR"):
            options["folder"] = _beside(path, saved)
        references = options.pop("references", {})
        return cls(path, options, known_failures, regressions, gpu_gib_per_worker, references)

    def but(self, **options: Any) -> Config:
        """With these options on top. None means not given."""
        given = {name: value for name, value in options.items() if value is not None}
        if "effort" in given:
            require_known("effort", [given["effort"]], EFFORTS)
        overridden = {lower for name in given for lower in _OVERRIDES.get(name, ())}
        kept = {name: value for name, value in self.options.items() if name not in overridden}
        return replace(self, options=kept | given)

    @property
    def sets_effort(self) -> bool:
        return "effort" in self.options or "max_examples" in self.options

    @property
    def folder(self) -> Path:
        """Where findings are saved."""
        return Path(self.options.get("folder") or default_folder()).absolute()

    def settings(self, **defaults: Any) -> Settings:
        from opcheck.checks.registry import with_their_parts
        from opcheck.engine import Settings
        from opcheck.engine.pace import AIM
        from opcheck.workers.jobs import default_jobs

        given = {name: value for name, value in self.options.items() if name not in ("effort", "devices", "skip")}
        if "effort" in self.options:
            given.setdefault("max_examples", EFFORTS[self.options["effort"]])
        given["quick"] = self.options.get("effort") == "quick" and "checks" not in self.options
        if not (self.sets_effort or given.get("time_budget") or given.get("compile")):
            given["aim"] = AIM
        if isinstance(given.get("checks"), list | tuple):
            given["checks"] = with_their_parts(given["checks"])
        given = defaults | given
        if "jobs" not in given:
            given["jobs"] = default_jobs(given.get("device"))
        settings = Settings(**given)
        return replace(settings, checks=[name for name in settings.checks if name not in self.options.get("skip", ())])


def _beside(path: Path, name: str) -> Path:
    return Path(os.path.normpath(path.parent / name))


def batch_axes(texts: Sequence[str] | None) -> dict[str, int] | None:
    """From options such as `x=0`."""
    axes = {}
    for text in (part for each in texts or () for part in each.split(",")):
        if not (match := re.fullmatch(r"\s*(\S+?)\s*=\s*(-?\d+)\s*", text)):
            raise UsageError(f"a batch-invariant axis is written as ARGUMENT=AXIS, such as x=0, not as {text!r}")
        axes[match[1]] = int(match[2])
    return axes or None
