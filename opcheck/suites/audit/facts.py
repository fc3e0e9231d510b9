"""What a worker is asked before a solution's checks: about its problem, and for KernelBench's own verdict."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.case import Dense
from opcheck.compat import tree_map_only
from opcheck.model.endings import Skip
from opcheck.model.raised import Raised
from opcheck.suites.audit.base import load, pair_of, restart_the_timeout, room_for_the_problem
from opcheck.suites.audit.draws import Draw, drawn_inputs, draws_floats, largest_tensor, parameter_count, small_sizes
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.judge import GROSS, PIECE, worst_element
from opcheck.suites.audit.models import AS_BUILT, differently_made, forward, problem_model, solution_model
from opcheck.support.tensors import tensors_in
from opcheck.trial.randomness import generator_states
from opcheck.workers.subject import Subject

ACCEPTED, REJECTED = "accepted", "rejected"
KERNELBENCH_DRAWS = 5
MOST_ON_CPU = 2**22  # elements of one tensor, unless `max_elements` says otherwise
MOST_TO_SEARCH_AROUND = 2**22


@dataclass(frozen=True)
class Facts:
    obstacle: str = ""  # why no solution of this problem can be checked
    elements: int = 0  # of its largest tensor
    parameters: int = 0
    fits: bool = True  # at its own size
    can_be_smaller: bool = False
    loads: bool = True
    draws_floats: bool = True
    example: dict[str, Any] | None = None  # by name, at the smaller size if there is one, with tensors as `Dense`


def facts_of_the_problem(max_elements: int | None, seed: int, subject: Subject) -> Iterator[Facts]:
    pair, device = pair_of(subject.spec), subject.device
    loads = False
    try:
        load(problem_model, pair, device)
        loads = True
        elements, can_be_smaller = largest_tensor(pair, small=False), bool(small_sizes(pair))
        ceiling = max_elements or (MOST_ON_CPU if device == "cpu" else elements)
        if largest_tensor(pair, small=True) > ceiling:
            raise Skip(f"the problem has a tensor of {elements:,} elements, and max_elements allows {ceiling:,}")
        with room_for_the_problem(pair, device, small=True):
            example, has_floats = _example(pair, device, Draw(seed, small=True)), draws_floats(pair, device)
            _require_one_result(pair, subject, Draw(seed, small=True))
    except Skip as skip:
        yield Facts(str(skip))
    except (Exception, SystemExit) as error:
        yield Facts(f"the problem fails: {Raised.of(error).text}", loads=loads)
    else:
        yield Facts(
            elements=elements,
            parameters=parameter_count(pair),
            fits=elements <= ceiling,
            can_be_smaller=can_be_smaller,
            draws_floats=has_floats,
            example=example,
        )


def _example(pair: Pair, device: str, draw: Draw) -> dict[str, Any] | None:
    model, given = problem_model(pair, device, AS_BUILT), drawn_inputs(pair, device, draw)
    if any(tensor.numel() > MOST_TO_SEARCH_AROUND for tensor in tensors_in(given).values()):
        return None
    names = [*inspect.signature(model.forward).parameters]
    names = names if len(names) >= len(given) else [f"input{index}" for index in range(len(given))]
    return {name: Dense.of(each) if torch.is_tensor(each) else each for name, each in zip(names, given)}


def _require_one_result(pair: Pair, subject: Subject, draw: Draw) -> None:
    def results() -> list[torch.Tensor]:
        copies = tree_map_only(torch.Tensor, torch.clone, given)  # the model may write to them
        return [*tensors_in(forward(model, copies)).values()]

    model, given = problem_model(pair, subject.device, AS_BUILT), drawn_inputs(pair, subject.device, draw)
    before = generator_states(subject.spec, subject.device)
    both = [*zip(results(), results())]
    if generator_states(subject.spec, subject.device) != before and not all(torch.equal(*each) for each in both):
        raise Skip("the problem's model is random, as with dropout, so there is no result to hold a solution to")
    # Less than that may be the order of a GPU's atomic sums.
    if any(first.shape != second.shape or worst_element(first, second)[1] > GROSS for first, second in both):
        raise Skip("the problem's model keeps state between calls, so there is no one result to hold a solution to")


def kernelbench_verdict(small: bool, subject: Subject) -> Iterator[str | list[str]]:
    """Its verdict, which is empty if it cannot run here. After a rejection, the parameters that are made otherwise."""
    pair, device = pair_of(subject.spec), subject.device
    try:
        load(solution_model, pair, device)
        with room_for_the_problem(pair, device, small), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            is_accepted = all(_agree(pair, device, Draw(seed, small=small)) for seed in range(KERNELBENCH_DRAWS))
    except Skip:
        yield ""
    except (Exception, SystemExit) as error:
        yield "" if Raised.of(error).out_of_memory else REJECTED
    else:
        yield ACCEPTED if is_accepted else REJECTED
        if not is_accepted:
            yield [*differently_made(solution_model(pair, device, AS_BUILT), problem_model(pair, device, AS_BUILT))]


def _agree(pair: Pair, device: str, draw: Draw) -> bool:
    restart_the_timeout()
    solution, given = solution_model(pair, device, AS_BUILT), drawn_inputs(pair, device, draw)
    expected = forward(problem_model(pair, device, AS_BUILT), given)
    return _are_close(expected, forward(solution, given))


def _are_close(expected: Any, got: Any) -> bool:
    ours, theirs = tensors_in(got), tensors_in(expected)
    if {name: each.shape for name, each in ours.items()} != {name: each.shape for name, each in theirs.items()}:
        return False
    for name, tensor in theirs.items():
        tolerance = 1e-2 if tensor.dtype in (torch.float16, torch.bfloat16) else 1e-4
        pieces = zip(tensor.reshape(-1).split(PIECE), ours[name].reshape(-1).split(PIECE))
        if not all(torch.allclose(one, other, tolerance, tolerance) for one, other in pieces):
            return False
    return True
