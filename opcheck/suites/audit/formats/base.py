"""What the audit needs to know of a format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.without_gpu import CpuForCuda

PIECE = 2**24  # elements that are compared at a time
Tensors = dict[str, torch.Tensor]
# Each benchmark needs only one of the two, so they are made on demand.
Results = Callable[[], Tensors]
Inputs = Callable[[], list[Any]]


class Problem(ABC):
    """A problem with one of its solutions. Nothing of the solution's runs before `solution` is called."""

    benchmark: str
    may_write_inputs = False
    states_dtypes = True  # of its results

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    @property
    def workloads(self) -> list[str]:
        """The sizes of each, in words."""
        return [""]

    @property
    def needs_a_kernel(self) -> bool:
        """Whether a solution that leaves all the work to torch is wrong."""
        return True

    @abstractmethod
    def reference(self, device: str) -> torch.nn.Module: ...

    @abstractmethod
    def solution(self, device: str) -> torch.nn.Module: ...

    @abstractmethod
    def variables(self, workload: int) -> dict[str, Any]:
        """The sizes that `inputs` may be given other values for."""

    @abstractmethod
    def inputs(self, workload: int, sizes: dict[str, Any], device: str) -> list[Any]: ...

    def other_sizes(self, workload: int, number: int) -> dict[str, Any]:
        """Awkward values for the variables, or nothing if the usual search is the way to vary them."""
        return {}

    @abstractmethod
    def objection(self, workload: int, device: str, got: Any, expected: Results, inputs: Inputs) -> str:
        """Why the benchmark's own check would reject a result. It is empty if that would accept it."""


class Function(torch.nn.Module):
    """A plain function in a model's place. On the CPU, its tensors claim to be on a GPU."""

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__()
        self.function, self.device = function, device

    def forward(self, *inputs: Any) -> Any:
        if self.device.startswith("cuda"):
            return self.function(*inputs)
        with CpuForCuda(self.device):
            return self.function(*inputs)


def awkward_sizes(steps: dict[str, int], number: int) -> dict[str, int]:
    """Each a multiple of its step. In turn they are 1, a prime, and just past the end of a tile."""
    counts = (1, 7, 33, 131, 3, 257)
    return {
        name: step * counts[(number - 1 + 2 * index) % len(counts)] for index, (name, step) in enumerate(steps.items())
    }


def pieces_of(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Of tensors of one shape, which may be too large for another copy."""
    return [*zip(*(each.reshape(-1).split(PIECE) for each in tensors))]


def first_piece_with(is_so: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> int | None:
    """The number of the first in which that holds for any element. It waits for the device only once."""
    found = torch.stack([is_so(*piece).any() for piece in pieces_of(*tensors)]).tolist()
    return found.index(True) if any(found) else None


def count_outside(got: torch.Tensor, expected: torch.Tensor, is_off: Callable[[Any, Any], torch.Tensor]) -> int:
    """`is_off` gets the errors and the sizes of the elements. An error that is NaN counts too."""
    counts = []  # they stay on the device, since each wait for a GPU that is shared costs milliseconds
    for ours, theirs in pieces_of(got, expected):
        ours, theirs = (
            each.to(
                theirs.device, torch.promote_types(each.dtype, torch.float32) if each.itemsize > 1 else torch.float32
            )
            for each in (ours, theirs)
        )
        errors = (ours - theirs).abs().masked_fill(ours == theirs, 0)
        counts.append((is_off(errors, theirs.abs()) | errors.isnan()).sum())
    return int(sum(counts))


def outside_its_tolerance(count: int, expected: torch.Tensor, tolerance: float) -> str:
    return f"its tolerance of {tolerance:g} is exceeded in {count:,} of {expected.numel():,} elements"


def other_outline(got: Tensors, expected: Tensors) -> str:
    ours, theirs = (
        [f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for t in each.values()] for each in (got, expected)
    )
    return f"it gives {', '.join(ours) or 'no tensor'} for {', '.join(theirs)}" if ours != theirs else ""
