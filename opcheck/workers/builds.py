"""Kernels that the op compiles as it runs, with Triton or torch.compile.

A new size, dtype or alignment can cost such an op seconds, where a check costs milliseconds. So a worker runs one
autotune config, keeps compiling from counting as a hang, and builds only while the run can afford it. Builds are
priced by their code and not by the clock, so that a seed gives the same run with a cold cache and a warm one.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from opcheck.compat import around_dynamo_compiles
from opcheck.compat.triton import before_interpreted_bfloat16
from opcheck.compat.triton.autotuners import pin_triton_autotuners
from opcheck.compat.triton.compiles import TritonBuild, around_triton_compiles
from opcheck.compat.triton.launches import around_interpreted_grids, around_triton_launches
from opcheck.model.coverage import Paths
from opcheck.model.endings import GivenUp
from opcheck.model.kinds import SkipKind
from opcheck.trial import usage
from opcheck.workers import child
from opcheck.workers.limits import BUILD_SECONDS
from opcheck.workers.messages import Building, Judging, MoreTime
from opcheck.workers.patience import patience_with_the_reference
from opcheck.workers.subject import Subject, Task

GRAPH_PRICE = 8.0  # in about seconds, as the prices of kernels are
# Elements for each thread. A kernel whose tile grows with a size takes minutes to build far past this.
WIDEST_TILE = 256
SLOW_BUILD = 8.0  # seconds; a loop that is unrolled over a long size has no wide tile, and takes as long
CALLS_FOR_A_CHECK = 6  # a large case is run at five lengths, and a kernel may be compiled for each
LARGEST_GRID = 320  # under Triton's interpreter, where each program takes a millisecond or more
MORE_KERNELS, LARGE_GRID = "kernels past the budget for compiling", "a grid too large for Triton's interpreter"
NO_BFLOAT16 = "arithmetic in bfloat16, which Triton's interpreter lacks"


class Build(NamedTuple):
    key: str
    price: float
    tile: int = 0  # the largest, in elements for each thread


class NotBuilt(GivenUp):
    """The call needs another build, or more than Triton's interpreter can do."""

    kind = SkipKind.NOT_BUILT


@dataclass(frozen=True)
class Allowance:
    """What one task may build and interpret."""

    keys: frozenset[str] | None = None  # by default any; what has been built once is on disk, and stays allowed
    widest_tile: float = math.inf
    largest_grid: float = math.inf
    seconds: float = BUILD_SECONDS  # for one build

    def with_programs(self, multiple: float) -> Allowance:
        return replace(self, largest_grid=self.largest_grid * multiple)

    def allows(self, key: str) -> bool:
        return self.keys is None or key in self.keys

    def covers(self, bill: Bill) -> bool:
        """Whether a task that had another allowance would have gone the same way with this one."""
        return bill.is_complete and bill.grid <= self.largest_grid and all(self.allows(each.key) for each in bill.built)


@dataclass
class Ledger:
    """The parent's account of what the workers of one run have built and run."""

    budget: float = math.inf
    spent: float = 0.0
    reserve: float = 0.0  # what one more call is likely to cost, if it needs any build
    keys: frozenset[str] = frozenset()
    widest_built: int = WIDEST_TILE
    largest_grid: int = LARGEST_GRID
    paths: Paths = field(default_factory=Paths)
    seconds: float = 0.0  # of one call of the op and one of the reference, in the last task
    pace: float = 0.0  # the same on a plain call, if that is so slow that the work must be planned by it
    has_graphs: bool = False
    spent_by: dict[str, float] = field(default_factory=dict)  # checks that have a budget of their own, in this round

    @property
    def allowance(self) -> Allowance:
        return Allowance() if self.budget == math.inf else self._allowance_with(self.left)

    def allowance_of(self, check: str, budget: float) -> Allowance:
        """For a check that has a budget of its own. That grows with the price of a call, short of a graph's."""
        for_its_calls = CALLS_FOR_A_CHECK * self.reserve if self.reserve < GRAPH_PRICE else 0
        return self._allowance_with(max(budget, for_its_calls) - self.spent_by.get(check, 0))

    def _allowance_with(self, left: float) -> Allowance:
        """No call may have a wider tile or a larger grid than is usual, or than the examples have."""
        keys = None if self.reserve < left else self.keys
        return Allowance(keys, self.widest_built, self.largest_grid, max(SLOW_BUILD, 4 * self.reserve))

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def add(self, bill: Bill, check: str | None = None) -> None:
        """`check` pays for the builds from a budget of its own."""
        price = bill.wasted + sum(build.price for build in bill.built if build.key not in self.keys)
        if check:
            self.spent_by[check] = self.spent_by.get(check, 0) + price
        else:
            self.spent += price
        self.keys |= {build.key for build in bill.built}
        self.widest_built = max([self.widest_built, *(build.tile for build in bill.built)])
        if self.budget == math.inf:
            self.largest_grid = max(self.largest_grid, bill.grid)
        self.has_graphs |= bill.has_graphs
        self.paths.merge(bill.paths)
        self.seconds = bill.seconds

    @contextlib.contextmanager
    def extra(self, amount: float) -> Iterator[None]:
        """An allowance of its own, which takes nothing from the budget."""
        budget, spent = self.budget, self.spent
        self.budget = spent + amount  # an op whose every build costs more than that gets none
        try:
            yield
        finally:
            self.budget = budget + self.spent - spent


@dataclass(frozen=True)
class Bill:
    """The last answer of a metered task."""

    built: tuple[Build, ...] = ()  # all that it has used, whichever task of its worker built them
    paths: Paths = field(default_factory=Paths)
    seconds: float = 0.0
    grid: int = 0  # the largest that was interpreted
    has_graphs: bool = False
    is_complete: bool = False  # it ran to its end, and was refused nothing
    wasted: float = 0.0  # the seconds of a build that was given up


@dataclass
class Metered:
    """A task, whose costs are reported. Outside a worker it may build anything, as the caller may."""

    task: Task
    allowance: Allowance
    label: str = ""  # of the call, as the key of a graph; Dynamo has no key before it has compiled
    built: dict[str, Build] = field(default_factory=dict)
    grid: int = 0
    was_refused: bool = False

    def __call__(self, subject: Subject) -> Iterator[object]:
        used = usage.begin((lambda is_on: child.tell(Judging(0, is_on))) if child.serving else None)
        with contextlib.ExitStack() as watchers:
            if child.serving:
                pin_triton_autotuners()
                watchers.enter_context(around_triton_compiles(self._kernel))
                watchers.enter_context(around_triton_launches(self._launch))
                watchers.enter_context(around_dynamo_compiles(self._graph))
                watchers.enter_context(around_interpreted_grids(self._require_a_small_grid))
                watchers.enter_context(before_interpreted_bfloat16(lambda: self._refuse(NO_BFLOAT16)))
                watchers.enter_context(patience_with_the_reference())
            yield from self.task(subject)
        has_graphs = self.label in self.built
        yield Bill((*self.built.values(),), used.paths, used.seconds, self.grid, has_graphs, not self.was_refused)

    @contextlib.contextmanager
    def _kernel(self, key: str) -> Iterator[TritonBuild]:
        build = TritonBuild(self._require_narrow_enough)
        with self._building(key):
            try:
                yield build
            finally:
                self.built[key] = Build(key, build.price, build.tile)
            if build.kernel:
                _kernels[build.kernel] = self.built[key]

    def _launch(self, name: str, constants: dict[str, Any], launch: Callable[[], Any]) -> Any:
        """A kernel that this worker has from a step that was dropped has not been paid for."""
        kernel = launch()
        if build := _kernels.get(kernel):
            if not self.allowance.allows(build.key):
                self._refuse(MORE_KERNELS)
            self.built[build.key] = build
        return kernel

    def _require_narrow_enough(self, tile: int) -> None:
        if tile > self.allowance.widest_tile:
            self._refuse(MORE_KERNELS)

    def _require_a_small_grid(self, programs: int) -> None:
        if programs > self.allowance.largest_grid:
            self._refuse(LARGE_GRID)
        self.grid = max(self.grid, programs)

    @contextlib.contextmanager
    def _graph(self) -> Iterator[None]:
        with self._building(self.label):
            self.built[self.label] = Build(self.label, GRAPH_PRICE)
            yield

    @contextlib.contextmanager
    def _building(self, key: str) -> Iterator[None]:
        if not _outermost.acquire(blocking=False):  # a kernel of a graph that is being compiled
            yield
            return
        try:
            if not self.allowance.allows(key):
                self._refuse(MORE_KERNELS)
            child.tell(Building(self.allowance.seconds))
            yield
        finally:
            child.tell(MoreTime(0))
            _outermost.release()

    def _refuse(self, reason: str) -> NoReturn:
        self.was_refused = True
        raise NotBuilt(reason)


_kernels: dict[Any, Build] = {}  # those that this process has built
_outermost = threading.Lock()
