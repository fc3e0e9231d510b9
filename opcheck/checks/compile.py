"""compile: the op through Inductor as one full graph, with static and dynamic sizes, against eager."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, Cost, CostlyCheck, Effort, Failure, Needs, Option, RunCase
from opcheck.checks.selection import example_apart, has_moderate_values, most_varied
from opcheck.compat import (
    compile_fully,
    compiler_message,
    is_graph_break,
    lacks_compiler,
    lacks_fake,
    op_name,
    overloads,
    tree_map_only,
)
from opcheck.domain import Formula
from opcheck.inputs.edits import refilled, resized
from opcheck.inputs.sizes import odd_sizes
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind, Raises, SkipKind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import inexact, tensors_in
from opcheck.trial.comparison import require_same
from opcheck.trial.trial import Trial

SMALL_CALL = 2**14  # elements of a tensor; a case runs several calls, some of them larger
SIZES_TO_COUNT = 5  # a guard or two on a size is ordinary; a graph for each of this many is not
COMPILING = Needs(compiler=True, shrinking=Cost(each=70))  # Inductor takes seconds
# The options of one compiled case after another.
STYLES = ((), ("dynamic", "surround"), ("surround",), (), ("dynamic",), ())


class CompileFault(Kind):
    """Failures of tracing, which come before Inductor has done any work."""

    NO_FAKE = "no fake"
    GRAPH_BREAK = "graph break"
    RECOMPILES = "recompiles"

    @property
    def is_silent(self) -> bool:
        return False


class CompileCheck(CostlyCheck):
    name = "compile"
    rule = "the op must give the same result under torch.compile"
    blocked_by = (*FORWARD, "schema", "fake")  # the compiler plans by the schema and the fake
    options = {
        "dynamic": Option("sizes are dynamic"),
        "surround": Option("the op is compiled between other ops"),
        "count": Option(essential=True, counts=False),  # only trace, and count the graphs
    }

    def run(self, trial: Trial, case: Case) -> None:
        spec = trial.spec
        args, kwargs = spec.arguments(trial.inputs())
        if any(tensor.layout != torch.strided for tensor in tensors_in((args, kwargs, trial.output)).values()):
            raise Skip("native sparse tensors cannot enter a graph")
        trials = [*_valid(trial, case.calls[:-1]), trial]
        surround, counting = "surround" in case.options, "count" in case.options
        graphs: list[Any] = []
        compiled = compiled_op(
            spec.op, graphs, "eager" if counting else "inductor", counting or "dynamic" in case.options, surround
        )
        for each in trials:
            with explain_compiler_errors():
                got = each.run(each.inputs(), compiled)
            _require_op_in(graphs, spec)
            expected = each.run(each.inputs(), between_ops(spec.op)) if surround else each.eager
            with contextlib.suppress(Skip):  # a random op has still been compiled, and its shapes compared
                require_same(each, got, expected, " as in eager mode")
        if counting and len(graphs) >= SIZES_TO_COUNT:
            message = f"needs a new graph for each of {len(graphs)} sizes: something turns a size into a plain int"
            raise Fault(CompileFault.RECOMPILES, f"{message}, as len() and int() do")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        counting, surround = "count" in case.options, "surround" in case.options
        backend = "eager" if counting else "inductor"
        dynamic = counting or "dynamic" in case.options
        eager = f"{script.use(between_ops)}(op)" if surround else "op"
        body = f"""\
graphs = []
compiled = {script.use(compiled_op)}(op, graphs, {backend!r}, dynamic={dynamic}, surround={surround})
for make in [{", ".join(script.every_input(case))}]:
    expected = run({eager}, make())
    got = run(compiled, make())
    {script.assertion(failed, "expected", any_shape=len(case.calls) > 1)}"""
        if counting:
            body += f"\nassert len(graphs) < {SIZES_TO_COUNT}, f'{{len(graphs)}} graphs, one for each size'"
        return body

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if not effort.graphs or not calls:
            return
        for call, style in zip(itertools.islice(compilable(spec, calls), effort.graphs), itertools.cycle(STYLES)):
            others = _at_other_sizes(spec, call, 2) if "dynamic" in style else [_with_other_values(spec, call)]
            options = dict.fromkeys(style, True)
            if spec.mutated:  # the ops around it would hand it copies to write to
                options.pop("surround", None)
            yield Case(self.name, (*others, call), options)
        if not spec.stock:  # torch's own ops specialise on sizes by design
            first = (example_apart(spec, calls)[1] or calls)[0]
            for start in (resized(spec, first, odd_sizes(spec)), first):
                if others := _at_other_sizes(spec, start, SIZES_TO_COUNT - 1):
                    yield Case(self.name, (*others, start), {"count": True})

    def needs(self, spec: Spec, case: Case) -> Needs:
        return COMPILING

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        # The sizes are small already, and it is their number that matters.
        return (case, failed) if failed.kind == CompileFault.RECOMPILES else None


def between_ops(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op` with exact arithmetic on each side, so that the compiler lays out its inputs and reads its results."""

    def touch(t: torch.Tensor) -> torch.Tensor:
        plain = type(t) is torch.Tensor and t.is_floating_point() and t.dtype.itemsize > 1
        return t * 2 * 0.5 if plain else t

    def surrounded(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, touch, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda t: touch(t.contiguous()), op(*args, **kwargs))

    return surrounded


def compiled_op(op: Callable[..., Any], graphs: list[Any], backend: str, dynamic: bool, surround: bool) -> Any:
    function = between_ops(op) if surround else lambda *args, **kwargs: op(*args, **kwargs)
    return compile_fully(function, graphs, backend, dynamic)


@contextlib.contextmanager
def explain_compiler_errors() -> Iterator[None]:
    try:
        yield
    except (Fault, Skip):
        raise
    except Exception as error:
        detail = compiler_message(error)
        if lacks_compiler(error):
            raise Skip("Inductor found no working C++ compiler or Triton", SkipKind.COULD_NOT_RUN) from error
        if lacks_fake(error):
            raise Fault(
                CompileFault.NO_FAKE, f"cannot be compiled, since a custom op has no fake (meta) function:\n{detail}"
            ) from error
        if is_graph_break(error):
            raise Fault(CompileFault.GRAPH_BREAK, f"does not compile as one graph:\n{detail}") from error
        raise Fault(Raises.of(error), f"raises {type(error).__name__} when compiled:\n{detail}") from error


def _valid(trial: Trial, calls: Sequence[Call]) -> Iterator[Trial]:
    """Those of the other calls on which the op is right in eager mode."""
    for call in calls:
        other = Trial(trial.spec, call, trial.device)
        try:
            other.require_domain()
            other.eager  # noqa: B018
        except Exception:
            continue
        yield other


def _require_op_in(graphs: list[Any], spec: Spec) -> None:
    targets = [node.target for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]
    names = {op_name(target).partition(".")[0] for target in targets}
    if not targets or (overloads(spec.op) and op_name(spec.op).partition(".")[0] not in names):
        raise Skip("the op did not reach the graph", SkipKind.COULD_NOT_RUN)


def compilable(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """Varied calls on which a difference is the op's doing, and not the compiler's way with NaN or overflow."""
    example, calls = example_apart(spec, calls)
    suitable = [call for call in calls if has_moderate_values(call, 16) and max(_numels(call)) <= SMALL_CALL]
    return itertools.chain(example, most_varied(spec, suitable or calls[:1]))


def _numels(call: Call) -> list[int]:
    return [0, *(tensor.numel for tensor in call.tensors.values())]


def _at_other_sizes(spec: Spec, call: Call, count: int) -> list[Call]:
    """Sizes that differ by multiples of 8, so that they share most guards. Scalars are constants in a graph."""
    scalars = {size.name for param in spec.params.values() if isinstance(param, Formula) for size in param.sizes}
    free = [name for name, value in call.sizes.items() if value and value > 1 and name not in scalars]

    def grown(names: list[str], step: int) -> dict[str, int | None]:
        return {
            n: spec.sizes[n].nearest((call.sizes[n] or 0) + step * math.lcm(8, spec.sizes[n].multiple_of))
            for n in names
        }

    while free and any(
        math.prod(t.shape({**call.sizes, **grown(free, count)})) > 8 * spec.max_elements for t in spec.tensors.values()
    ):
        free.pop()
    return [resized(spec, call, grown(free, step)) for step in range(count, 0, -1)] if free else []


def _with_other_values(spec: Spec, call: Call) -> Call:
    """To trace a static graph on, in case it keeps any. Integers are small, so that a kept length is too short."""
    small = refilled(spec, call, "integers").tensors
    return refilled(spec, call, seed=7).with_inputs({name: t for name, t in small.items() if not inexact(t.dtype)})
