"""What a worker is asked about a problem, before it runs any solution."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from opcheck.case import Dense
from opcheck.compat import tree_map_only
from opcheck.model.endings import Skip
from opcheck.model.raised import Raised
from opcheck.suites.audit.base import load, pair_of, room_for_the_problem
from opcheck.suites.audit.draws import (
    Draw,
    drawn_inputs,
    draws_floats,
    largest_tensor,
    operations,
    parameter_count,
    sizes_of,
    small_sizes,
)
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats import problem_of
from opcheck.suites.audit.formats.definitions import Defined
from opcheck.suites.audit.judge import GROSS, worst_element
from opcheck.suites.audit.models import AS_BUILT, forward, problem_model
from opcheck.support.tensors import tensors_in
from opcheck.trial.randomness import generator_states
from opcheck.workers.subject import Subject

OTHER_SIZES = 6
MOST_ON_CPU = 2**22  # elements of one tensor, unless `max_elements` says otherwise
MOST_TO_SEARCH_AROUND = 2**22
MOST_OPERATIONS_ON_CPU = 2**30  # of one of several workloads; a product in half precision is slow there
QUICK_WORKLOAD = 2**18  # elements


@dataclass(frozen=True)
class Facts:
    obstacle: str = ""  # why no solution of this problem can be checked
    elements: int = 0  # of its largest tensor
    parameters: int = 0
    fitting: tuple[int, ...] = (0,)  # the workloads that run at their own size
    main: Draw = field(default_factory=Draw)  # the one that the other draws start from; it is small if no workload fits
    workloads: int = 1
    other_sizes: tuple[int, ...] = ()  # the numbers of those that fit
    can_be_smaller: bool = False
    is_random: bool = False
    loads: bool = True
    draws_floats: bool = True
    example: dict[str, Any] | None = None  # by name, at the smaller size if there is one, with tensors as `Dense`


def facts_of_the_problem(max_elements: int | None, seed: int, subject: Subject) -> Iterator[Facts]:
    loads = False
    try:
        load(problem_model, pair_of(subject.spec), subject.device)
        loads = True
        yield _facts(max_elements, seed, subject)
    except Skip as skip:
        yield Facts(str(skip))
    except (Exception, SystemExit) as error:
        yield Facts(f"the problem fails: {Raised.of(error).text}", loads=loads)


def _facts(max_elements: int | None, seed: int, subject: Subject) -> Facts:
    pair, device = pair_of(subject.spec), subject.device
    problem = problem_of(pair)
    sizes = [largest_tensor(pair, Draw(workload=index)) for index in range(len(problem.workloads))]
    ceiling = max_elements or (MOST_ON_CPU if device == "cpu" else max(*sizes, MOST_ON_CPU))
    fitting = [index for index, size in enumerate(sizes) if size <= ceiling]
    if device == "cpu" and not max_elements:
        fitting = [index for index in fitting if operations(pair, index) <= MOST_OPERATIONS_ON_CPU] or fitting[:1]
    # The largest of those that are quick, or else the smallest.
    index = min(
        range(len(sizes)), key=lambda index: (sizes[index] > QUICK_WORKLOAD, abs(sizes[index] - QUICK_WORKLOAD))
    )
    index = index if index in fitting else min(range(len(sizes)), key=sizes.__getitem__)
    others = [Draw(seed, workload=index, other=number) for number in range(1, OTHER_SIZES + 1)]
    others = [each for each in others if sizes_of(pair, each) and largest_tensor(pair, each) <= ceiling]
    small = Draw(seed, small=True, workload=index)
    if not fitting and others:
        small = others[-1]
    if largest_tensor(pair, small) > ceiling:
        raise Skip(f"the problem has a tensor of {sizes[index]:,} elements, and max_elements allows {ceiling:,}")
    with room_for_the_problem(pair, device, small):
        example, has_floats = _example(pair, device, small), draws_floats(pair, device, small)
        is_random = _is_random(pair, subject, small)
    if is_random and example is None:
        raise Skip("the problem is random, and its inputs are too large to draw its results many times")
    return Facts(
        elements=sizes[index],
        parameters=parameter_count(pair),
        fitting=tuple(fitting),
        main=(Draw(seed, workload=index) if fitting else small)._replace(random=is_random),
        workloads=len(sizes),
        other_sizes=tuple(each.other for each in others),
        can_be_smaller=bool(small_sizes(pair, index)),
        is_random=is_random,
        draws_floats=has_floats,
        example=example,
    )


def _example(pair: Pair, device: str, draw: Draw) -> dict[str, Any] | None:
    model, given = problem_model(pair, device, AS_BUILT), drawn_inputs(pair, device, draw)
    if any(tensor.numel() > MOST_TO_SEARCH_AROUND for tensor in tensors_in(given).values()):
        return None
    problem = problem_of(pair)
    names = [
        *(problem.definition["inputs"] if isinstance(problem, Defined) else inspect.signature(model.forward).parameters)
    ]
    names = names if len(names) >= len(given) else [f"input{index}" for index in range(len(given))]
    return dict(zip(names, tree_map_only(torch.Tensor, Dense.of, given)))


def _is_random(pair: Pair, subject: Subject, draw: Draw) -> bool:
    def results() -> list[torch.Tensor]:
        copies = tree_map_only(torch.Tensor, torch.clone, given)  # the model may write to them
        return [*tensors_in(forward(model, copies)).values()]

    model, given = problem_model(pair, subject.device, AS_BUILT), drawn_inputs(pair, subject.device, draw)
    before = generator_states(subject.spec, subject.device)
    both = [*zip(results(), results())]
    if generator_states(subject.spec, subject.device) != before and not all(torch.equal(*each) for each in both):
        return True
    # Less than that may be the order of a GPU's atomic sums.
    if any(first.shape != second.shape or worst_element(first, second)[1] > GROSS for first, second in both):
        raise Skip("the problem's model keeps state between calls, so there is no one result to hold a solution to")
    return False
