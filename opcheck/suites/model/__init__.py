"""`opcheck.check_model`: which module of a model is at fault. docs/guides/model.md has the method."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.api import conclude, settings_for
from opcheck.engine import Settings
from opcheck.engine.archive import Archive
from opcheck.errors import UsageError, require_known
from opcheck.model.findings import Run, Tally
from opcheck.model.raised import Raised
from opcheck.model.scope import Scope
from opcheck.report.report import Report
from opcheck.suites.model.blame import Step, Verdicts
from opcheck.suites.model.call import mapped, tensors_of
from opcheck.suites.model.capture import Visit, follow_with_the_reference, run_the_model
from opcheck.suites.model.compiled import judge_compiled
from opcheck.suites.model.pairing import code_of, require_pairable, unwrapped
from opcheck.suites.model.search import other_inputs_of, search_around
from opcheck.suites.model.steps import other_steps, padding_of
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.trial.randomness import with_fixed_draws
from opcheck.workers.in_process import caller_undisturbed
from opcheck.workers.limits import Deadline
from opcheck.workers.spares import sharing_spares
from opcheck.workers.subject import Subject

_SETTINGS = ("scope", "max_examples", "timeout", "isolation", "jobs", "time_budget", "folder")
CHECKS = ("dense", "layout", "grad")  # of the search around each module
EXAMPLES = 30
LARGEST_SEARCHED = 2**28  # parameters of a module, which is sent to each worker
# Unless there is a time budget: the seconds after which no other step begins, and then no search.
SECONDS_FOR_STEPS, SECONDS_FOR_SEARCHES = 30, 45


def check_model(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: torch.nn.Module | None = None,
    compile: Any = False,
    seed: int | None = None,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Name the modules of `model` that are wrong on `model(*args, **kwargs)`, or on inputs near those.

    `reference` is the trusted model, with the same weights. Each module is held against its namesake there, on the
    inputs and the incoming gradients that it really got. With `compile`, which is True or a back end, the model is held
    against itself in eager mode. `finding.module` is the guilty module's name in `named_modules()`.

    Findings raise `ConformanceError`, unless `raise_exception` is false. Both models are left as they were.
    Options: `scope`, `max_examples`, `timeout`, `isolation`, `jobs`, `time_budget`, `folder`.

    Examples:
        >>> trusted = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> model = torch.nn.Sequential(trusted[0], torch.nn.SiLU())
        >>> report = opcheck.check_model(model, (torch.randn(4, 8),), reference=trusted, raise_exception=False)
        >>> report.findings[0].module
        '1'
    """
    __tracebackhide__ = True
    require_known("option", options, _SETTINGS)
    model, reference = unwrapped(model, "model"), None if reference is None else unwrapped(reference, "reference")
    if reference is None and not compile:
        raise UsageError("there is nothing to hold the model against; give a reference, or compile=True")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple of arguments, not {type(args).__name__}; for one, write (x,)")
    arguments = {"args": tuple(args), "kwargs": dict(kwargs or {})}
    places = [tensor.device for tensor in (*model.parameters(), *tensors_of(arguments).values())]
    device = str(next((each for each in places if each.type != "cpu"), "cpu"))
    given = {"max_examples": EXAMPLES} | {name: value for name, value in options.items() if value is not None}
    settings = settings_for(device, seed=seed, checks=CHECKS, **given).started()

    verdicts = Verdicts(Run(None, device, settings.seed, name=type(model).__name__))
    try:
        with sigterm_as_interrupt():
            with caller_undisturbed(device):
                if reference is not None:
                    require_pairable(model, reference)
                    _judge_steps(model, reference, arguments, verdicts, settings)
                if compile:
                    backend = "inductor" if compile is True else compile
                    judge_compiled(model, arguments, backend, verdicts, padding_of(arguments))
            _search(verdicts, settings)
    except KeyboardInterrupt:
        verdicts.run.interrupted = True
    return conclude(Report([_concluded(verdicts, model, settings)]), raise_exception)


def _judge_steps(
    model: torch.nn.Module,
    reference: torch.nn.Module,
    arguments: dict[str, Any],
    verdicts: Verdicts,
    settings: Settings,
) -> None:
    start = time.monotonic()
    visits = _visits(model, reference, arguments, with_gradients=True)
    if not visits[-1].is_paired:
        shapes = ", ".join(f"{path} {list(each.shape)}" for path, each in visits[-1].own.outputs.items()) or "no tensor"
        raise UsageError(f"the models cannot be paired: the reference returns nothing like the model's {shapes}")
    Step(visits, verdicts, padding_of(arguments), Scope.EXAMPLE, with_gradients=True).judge()
    seconds = (time.monotonic() - start) / 3  # of a step without gradients
    ends = settings.ends.share(1 / 2) if settings.time_budget else Deadline.after(SECONDS_FOR_STEPS)
    for other, size in other_steps(arguments) if settings.scope.includes(Scope.BEYOND) else ():
        if ends.later(-seconds * size).passed:
            verdicts.run.left_out.append(f"a step {size:.1f} times as large, for lack of time")
            continue
        try:
            visits = _visits(model, reference, other, with_gradients=False)
        except UsageError:  # the search around each module finds what only the model refuses
            continue
        Step(visits, verdicts, padding_of(other), Scope.BEYOND, with_gradients=False).judge()


def _visits(
    model: torch.nn.Module, reference: torch.nn.Module, arguments: dict[str, Any], with_gradients: bool
) -> list[Visit]:
    own, theirs = (
        next((p.dtype for p in each.parameters() if p.is_floating_point()), None) for each in (model, reference)
    )
    widened = mapped(lambda _, tensor: tensor.to(theirs) if tensor.dtype == own else tensor, arguments)
    role = "model"
    try:
        visits = with_fixed_draws(lambda: run_the_model(model, arguments, with_gradients))()
        role = "reference"
        with_fixed_draws(lambda: follow_with_the_reference(reference, widened, visits))()
    except Exception as error:
        raised = Raised.of(error)
        raise UsageError(f"the {role} raises on the example: {raised.text} (at {raised.where})") from error
    return visits


def _search(verdicts: Verdicts, settings: Settings) -> None:
    waiting = [pair for pair in verdicts.to_search.values() if code_of(pair.own.module) not in verdicts.guilty]
    ends = settings.ends if settings.time_budget else Deadline.after(SECONDS_FOR_SEARCHES)
    torch.cuda.empty_cache()  # the workers need room
    with sharing_spares():
        for position, pair in enumerate(waiting if settings.scope.includes(Scope.VALUES) else ()):
            blamed = [finding.module for finding in verdicts.guilty.values()]
            code, has_a_guilty_part = code_of(pair.own.module), any(v.name in blamed for v in pair.visit.descendants())
            if code in verdicts.guilty or has_a_guilty_part or verdicts.run.interrupted:
                continue
            if ends.passed or pair.parameter_count > LARGEST_SEARCHED:
                verdicts.run.left_out.append(other_inputs_of(pair))
                continue
            share = replace(settings, deadline=ends.share(min(2 / (len(waiting) - position), 1)))
            if finding := search_around(pair, share, verdicts.run):
                verdicts.guilty[code] = finding


def _concluded(verdicts: Verdicts, model: torch.nn.Module, settings: Settings) -> Run:
    run, order = verdicts.run, [name for name, _ in model.named_modules()]
    run.findings = sorted(verdicts.guilty.values(), key=lambda each: (each.order, order.index(each.module or "")))
    for finding in run.findings:
        run.tallies.setdefault(finding.check, Tally()).failed += 1
        if finding.case is None:
            Archive(settings.folder, Subject(finding.device, finding.spec), run.notes).save(finding)
    blamed = [finding.module for finding in run.findings]
    run.extras["modules"] = [
        {"name": name, "error": min(error.own, 1e6), "explained": error.explained, "guilty": name in blamed}
        for name, error in verdicts.errors.items()
    ]
    return run
