"""How hard to search, and where."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from opcheck.checks import CHECKS
from opcheck.checks.base import Check, Effort
from opcheck.errors import UsageError, require_known, require_type
from opcheck.isolation.choice import ISOLATIONS
from opcheck.spec import Spec


def default_folder() -> Path:
    return Path(os.environ.get("OPCHECK_DIR") or ".opcheck").absolute()


@dataclass(frozen=True, kw_only=True)
class Settings:
    compile: bool = False
    device: str = "cpu"
    seed: int = 0
    max_examples: int = 300
    max_graphs: int | None = None  # calls to compile; by default one for each 25 examples
    checks: Sequence[str] = tuple(CHECKS)
    timeout: float = 20.0  # seconds for one check of one call, after which the op counts as hung
    isolation: str = "auto"
    folder: Path = field(default_factory=default_folder)  # for saved cases and repro scripts
    earlier: frozenset[str] | None = None  # the names of the saved cases that run first; by default all

    def __post_init__(self) -> None:
        for name, least in (("max_examples", 1), ("max_graphs", 1), ("seed", 0)):
            value = getattr(self, name)
            if (value is not None or name != "max_graphs") and (type(value) is not int or value < least):
                raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if not isinstance(self.compile, bool):
            raise UsageError(f"compile must be True or False, not {self.compile!r}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 10**5:
            raise UsageError(f"timeout must be a positive number of seconds, at most 100000, not {self.timeout!r}")
        require_type("folder", self.folder, str | os.PathLike, "a path")
        if Path(self.folder).exists() and not Path(self.folder).is_dir():
            raise UsageError(f"cannot save findings in {self.folder}: it is a file")
        require_known("isolation", self.isolation, ISOLATIONS)
        object.__setattr__(self, "checks", require_known("check", self.checks, CHECKS))
        object.__setattr__(self, "device", present_device(self.device))
        object.__setattr__(self, "folder", Path(self.folder).absolute())

    @property
    def effort(self) -> Effort:
        graphs = self.max_graphs or -(-self.max_examples // 25)
        return Effort(self.max_examples, graphs if self.compile else 0)

    def checks_of(self, spec: Spec) -> list[Check]:
        left_out = {*require_known("check", spec.skip, CHECKS), *(() if self.compile else ("compile",))}
        return [check for name, check in CHECKS.items() if name in self.checks and name not in left_out]


def present_device(name: str | torch.device) -> str:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise UsageError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return "cpu"
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    if (device.index or 0) >= count:
        raise UsageError(f"the device {device} is not available: torch {torch.__version__} sees {count} of that type")
    return str(device)
