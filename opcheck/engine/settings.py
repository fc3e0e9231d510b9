"""How hard to search, and where."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from opcheck.checks.base import Check, Effort
from opcheck.checks.registry import COMPILE, all_checks, check_names
from opcheck.errors import UsageError, require_known, require_type
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.support.cores import usable_cores
from opcheck.support.files import default_folder
from opcheck.workers.limits import Deadline, Limits, memory_for_each
from opcheck.workers.subject import Host, Subject
from opcheck.workers.worker import Isolation, Workers

EXAMPLES_FOR_EACH_GRAPH = 25  # compiling one call takes about as long as a hundred eager ones
LONGEST_TIMEOUT = 10**5


@dataclass(frozen=True, kw_only=True)
class Settings:
    compile: bool = False
    strict: bool = False  # limits and assumptions are findings
    scope: Scope = Scope.EXTREME  # how far from the examples to search
    device: str = "cpu"
    seed: int = 0
    max_examples: int = 300
    max_graphs: int | None = None  # calls to compile; by default in proportion to the examples
    max_elements: int | None = None  # of one tensor; by default the spec and the device decide
    quick: bool = False  # the checks that add most to a short run are skipped
    checks: Sequence[str] = field(default_factory=lambda: tuple(all_checks()))
    own_checks: Sequence[Check] = ()  # for this run alone
    deterministic: bool = False  # these two are added to every spec
    batch_invariant: Mapping[str, int] | None = None
    timeout: float = 20.0  # seconds for one check of one call, after which the op counts as hung
    isolation: str = Isolation.AUTO
    jobs: int = 1  # cases that run side by side
    lanes: int = 1  # runs like this one that share the machine, as in a sweep
    time_budget: float | None = None  # seconds
    aim: float | None = None  # seconds within which the search should end; it interrupts nothing
    folder: Path = field(default_factory=default_folder)  # for saved cases and repro scripts
    earlier: frozenset[str] | None = None  # the names of the saved cases that run first; by default all
    deadline: Deadline | None = field(default=None, repr=False)  # set once the time budget has begun to run
    began: float = field(default=math.inf, repr=False)  # and when that was, by `time.monotonic`

    def __post_init__(self) -> None:
        _require_whole("max_examples", self.max_examples, least=1)
        _require_whole("seed", self.seed, least=0)
        _require_whole("jobs", self.jobs, least=1)
        if self.max_graphs is not None:
            _require_whole("max_graphs", self.max_graphs, least=1)
        if self.max_elements is not None:
            _require_whole("max_elements", self.max_elements, least=1)
        require_type("compile", self.compile, bool, "True or False")
        require_type("deterministic", self.deterministic, bool, "True or False")
        require_type("strict", self.strict, bool, "True or False")
        if not _is_positive(self.timeout) or self.timeout > LONGEST_TIMEOUT:
            wanted = f"a positive number of seconds, at most {LONGEST_TIMEOUT}"
            raise UsageError(f"timeout must be {wanted}, not {self.timeout!r}")
        if self.time_budget is not None and not _is_positive(self.time_budget):
            raise UsageError(f"time_budget must be a positive number of seconds, not {self.time_budget!r}")
        require_type("folder", self.folder, str | os.PathLike, "a path")
        if Path(self.folder).exists() and not Path(self.folder).is_dir():
            raise UsageError(f"cannot save findings in {self.folder}: it is a file")
        require_known("isolation", self.isolation, map(str, Isolation))
        object.__setattr__(self, "scope", Scope(require_known("scope", [self.scope], map(str, Scope))[0]))
        object.__setattr__(self, "checks", require_known("check", self.checks, check_names()))
        object.__setattr__(self, "device", present_device(self.device))
        object.__setattr__(self, "folder", Path(self.folder).absolute())

    def started(self) -> Settings:
        """With the time budget running from now, unless it is running already."""
        return self if self.deadline else replace(self, deadline=self.ends, began=time.monotonic())

    @property
    def ends(self) -> Deadline:
        return self.deadline or Deadline.after(self.time_budget)

    @property
    def effort(self) -> Effort:
        graphs = self.max_graphs or math.ceil(self.max_examples / EXAMPLES_FOR_EACH_GRAPH)
        return Effort(self.max_examples, graphs if self.compile else 0, self.device, self.quick)

    @property
    def limits(self) -> Limits:
        return Limits(self.timeout, memory_for_each(self.jobs * self.lanes))

    def applied(self, spec: Spec) -> Spec:
        """The spec with those settings that the checks need, so that a saved case keeps them too."""
        if self.strict and spec.inferred:
            spec = replace(spec, inferred=False, strict=True)
        if self.deterministic:
            spec = replace(spec, deterministic=self.deterministic)
        if self.batch_invariant is not None:
            spec = replace(spec, batch_invariant=self.batch_invariant)
        if self.max_elements is not None:
            drawn = min(spec.max_elements, self.max_elements)
            spec = replace(spec, max_elements=drawn, max_elements_at_scale=self.max_elements)
        return spec

    def selected_checks(self, spec: Spec) -> list[Check]:
        known = all_checks()
        left_out = require_known("check", spec.skip, known)
        selected = {name: check for name, check in known.items() if name in self.checks and name not in left_out}
        selected |= {check.name: check for check in self.own_checks}
        return [each for each in selected.values() if each.suits(spec) and (self.compile or each is not COMPILE)]

    def workers(self, spec: Spec, checks: Sequence[Check] = ()) -> Workers:
        return self.workers_holding(Subject(self.device, spec, tuple(checks)))

    def workers_holding(self, subject: Host) -> Workers:
        cores = usable_cores() // self.lanes
        return Workers(subject, Isolation(self.isolation), self.ends, self.jobs, cores, self.compile)


def _require_whole(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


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
