"""`[tool.opcheck]`, and the options that are laid over it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.errors import UsageError
from opcheck.project import fields, known, pyproject

if TYPE_CHECKING:
    from opcheck.engine import Settings

EFFORTS = {"quick": 100, "ci": 300, "nightly": 3000}  # calls to draw for each op

# What a marker or an option can set too.
OPTIONS: dict[str, fields.Reader] = {
    "seed": fields.whole(0),
    "effort": fields.one_of(*EFFORTS),
    "max-examples": fields.whole(1),
    "max-graphs": fields.whole(1),
    "compile": fields.flag,
    "devices": fields.several(fields.device, least=1),
    "checks": fields.several(fields.check, least=1),
    "skip": fields.several(fields.check),
    "timeout": fields.positive,
    "isolation": fields.isolation,
}
_KEYS = OPTIONS | {
    "folder": fields.text,
    "regressions": fields.several(fields.text),
    "gpu-gib-per-worker": fields.positive,
    known.KEY: known.read,
}
# An option also overrides these, where a lower layer set them.
_OVERRIDES = {"effort": ("max_examples", "max_graphs"), "max_examples": ("effort",), "checks": ("skip",)}


@dataclass(frozen=True)
class Config:
    path: Path  # of pyproject.toml, which need not exist
    options: Mapping[str, Any] = field(default_factory=dict)  # only those that are set
    known_failures: tuple[known.KnownFailure, ...] = ()
    regressions: tuple[Path, ...] = ()
    gpu_gib_per_worker: float = 4.0  # a worker and the two processes that run its op each hold a CUDA context

    @classmethod
    def load(cls, folder: Path) -> Config:
        """The configuration that holds in a folder."""
        path = pyproject.locate(folder)
        table = pyproject.table(path)
        try:
            options = fields.read({} if table is None else table, _KEYS)
        except UsageError as error:
            raise UsageError(f"{path}, [tool.opcheck]: {error}") from None
        own = {name: options.pop(name) for name in ("known_failures", "gpu_gib_per_worker") if name in options}
        regressions = tuple(_beside(path, name) for name in options.pop("regressions", ()))
        if (saved := options.pop("folder", None)) and not os.environ.get("OPCHECK_DIR"):
            options["folder"] = _beside(path, saved)
        return cls(path, options, regressions=regressions, **own)

    def but(self, **options: Any) -> Config:
        """With these options on top. None means not given."""
        given = {name: value for name, value in options.items() if value is not None}
        if "effort" in given:
            OPTIONS["effort"]("effort", given["effort"])
        overridden = {lower for name in given for lower in _OVERRIDES.get(name, ())}
        kept = {name: value for name, value in self.options.items() if name not in overridden}
        return replace(self, options=kept | given)

    @property
    def sets_effort(self) -> bool:
        return "effort" in self.options or "max_examples" in self.options

    @property
    def folder(self) -> Path:
        """Where findings are saved."""
        return Path(self.options.get("folder") or os.environ.get("OPCHECK_DIR") or ".opcheck").absolute()

    def settings(self, **defaults: Any) -> Settings:
        from opcheck.engine import Settings

        given = {name: value for name, value in self.options.items() if name not in ("effort", "devices", "skip")}
        if "effort" in self.options:
            given.setdefault("max_examples", EFFORTS[self.options["effort"]])
        settings = Settings(**defaults | given)
        return replace(settings, checks=[name for name in settings.checks if name not in self.options.get("skip", ())])


def _beside(path: Path, name: str) -> Path:
    return Path(os.path.normpath(path.parent / name))
