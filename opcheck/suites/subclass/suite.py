"""The specs for one subclass, and the order in which they run. Later ones build only on calls that proved sound."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Call
from opcheck.checks.modes import Mode
from opcheck.domain import OneOf, Size, Tensor, batch
from opcheck.engine import Settings, run_spec
from opcheck.model.spec import Spec, Tolerance
from opcheck.suites.subclass import calls, probes
from opcheck.suites.subclass.inputs import Inputs
from opcheck.suites.subclass.report import SubclassReport
from opcheck.suites.subclass.survey import Survey, like_example, unlike_example
from opcheck.suites.subclass.twin import is_arithmetic, largest

VIEWS, COPIES, WRITES, PRODUCTS = calls.view_calls(), calls.copy_calls(), calls.write_calls(), calls.product_calls()
OPS = tuple(dict.fromkeys(["make", *VIEWS, *COPIES, *WRITES, *PRODUCTS, "sequence"]))
LEAKY = ("make", "t", "detach", "clone", "to", "copy_", "linear", "mm")  # checked for leaks; others share their code

# Torch builds each of these calls from the others, so where one of those is faulty or missing, it would only repeat it.
NEEDS = {
    "copy.deepcopy(w)": ["w.clone()"],
    "nn.Parameter(w)": ["w.detach()"],
    "module.to(another dtype)": ["nn.Parameter(w)", "w.to(another dtype)"],
    "module.state_dict()": ["nn.Parameter(w)"],
    "module.load_state_dict(state)": ["module.state_dict()", "w.copy_(source)"],
    "torch.load(weights_only=True)": ["torch.save, then torch.load"],
    "a fake tensor of w": ["__tensor_flatten__, then __tensor_unflatten__"],
    "w, after w.clone().copy_(source),": ["w.clone()", "w.copy_(source)"],
} | {call: ["w.t()"] for family in PRODUCTS.values() for call in family if "w.t()" in call or "w.mT" in call}
# The steps that are tried before each call: those that leave a flag, an offset or a copy behind.
FIRST_STEPS = (
    "w.t()",
    "w[half:]",
    "w[..., half:]",
    "w.transpose(-1, -2)",
    "w.clone()",
    "w.detach()",
    "w.to(another dtype)",
)


class Suite:
    def __init__(self, recipe: probes.Recipe, example: torch.Tensor, survey: Survey, settings: Settings) -> None:
        self.recipe, self.survey, self.settings = recipe, survey, settings
        self.example = example[tuple(map(slice, survey.shape))].clone()
        self.report = SubclassReport(subclass=survey.name, loss=survey.loss)
        self.inputs = Inputs(survey, settings.seed)
        self.w = self.weight(*self.inputs.sizes)

    def run(self, ops: Sequence[str]) -> SubclassReport:
        for op, call, spec, checks, given in self.plan(ops):
            if self.report.is_faulty(op):
                self.report.block(op, call, f"the fault in {op} mended")
                continue
            leaks = op in LEAKY and not self.report.leaks  # one in the constructor would show in every op
            settings = replace(
                self.settings,
                checks=[*checks, *["leak"] * (leaks and "traced" not in call)],
                compile=self.settings.compile and "compile" in checks,
            )
            run = run_spec(spec, settings, calls=given)
            self.report.add(op, call, run)
            if run.interrupted or self.settings.ends.passed or self.report.is_faulty("make"):
                break
        self.report.conclude(out_of_time=self.settings.ends.passed)
        return self.report

    def plan(self, ops: Sequence[str]) -> Iterator[tuple[str, str, Spec, list[str], Iterable[Call]]]:
        """Each op and call, with its spec, checks and inputs. It is lazy, so that it sees the results so far."""
        spec = self.spec("make", functools.partial(probes.probe_make, self.recipe), {"w": self.w})
        spec = replace(spec, reference=functools.partial(probes.made_shape, self.recipe))
        yield "make", "make(w)", spec, ["dense"], self.inputs.for_make(spec)
        for table, build in ((VIEWS | COPIES, self.step), (WRITES, self.write), (PRODUCTS, self.product)):
            for op, call in [(name, call) for name in table for call in table[name] if name in ops]:
                if need := next(filter(self.report.rules_out, NEEDS.get(call, ())), None):
                    self.report.block(op, call, need)
                    continue
                spec = build(op, call)
                given = self.inputs.for_product(spec) if table is PRODUCTS else self.inputs.for_step(spec)
                yield op, call, spec, ["dense"], given
        steps = [call for family in (VIEWS | COPIES).values() for call in family if self.report.is_sound(call)]
        if steps and "sequence" in ops:
            spec = self.sequence(steps)
            yield "sequence", "up to three of the calls above", spec, ["dense"], self.inputs.for_sequence(spec)
        sound = [(op, call) for op in PRODUCTS for call in PRODUCTS[op] if self.report.is_sound(call)]
        traceable = [] if self.report.is_faulty("flatten", "fake") else sound[:2]
        if self.settings.compile and not traceable:
            self.report.block("compile", "torch.compile", "a product that works, and no fault in flatten or fake")
        for op, call in traceable:
            spec = self.traced(op, call)
            checks = ["fake"] * self.report.is_sound("a fake tensor of w") + ["compile"] * self.settings.compile
            if checks:
                yield op, f"{call}, traced", spec, checks, self.inputs.for_tracing(spec)

    def weight(self, *dims: Size | int) -> Tensor:
        pattern = functools.partial(like_example, self.example, self.survey.style)
        return Tensor(*dims, dtype=self.example.dtype, values=["normal"], pattern=pattern, grad=False)

    def spec(self, op: str, probe: Callable[..., Any], args: dict[str, Any], **options: Any) -> Spec:
        if op != "make":  # the layout of its argument is `make`'s business alone
            args = args | {name: args[name].but(layouts=["contiguous"]) for name in ("w", "source") if name in args}
        dtype = self.survey.dtype if is_arithmetic(self.survey.dtype) else torch.float32
        return Spec(
            probe,
            functools.partial(probes.dense_form, self.recipe),
            args=args,
            dtypes=[dtype],
            name=f"{self.survey.name}.{op}",
            max_elements=max(2**15, 2 * self.example.numel()),
            **options,
        )

    def leads(self, call: str) -> OneOf:
        return OneOf(None, *(lead for lead in FIRST_STEPS if lead == call or self.report.is_sound(lead)))

    def step(self, op: str, call: str) -> Spec:
        probe = functools.partial(probes.probe_steps, self.recipe, call)
        return self.spec(op, probe, {"w": self.w}, kwargs={"after": self.leads(call)})

    def write(self, op: str, call: str) -> Spec:
        probe = functools.partial(probes.probe_write, self.recipe, call)
        source = self.w.but(pattern=functools.partial(unlike_example, self.example, self.survey.style))
        return self.spec(op, probe, {"w": self.w, "source": source, "after": self.leads(call)})

    def sequence(self, steps: Sequence[str]) -> Spec:
        # A parameter turns autograd on, under which some later steps fail for dense tensors too.
        earlier = OneOf(None, *(step for step in steps if "Parameter" not in step and "fake" not in step))
        probe = functools.partial(probes.probe_sequence, self.recipe)
        return self.spec("sequence", probe, {"w": self.w, "first": earlier, "then": earlier, "last": OneOf(*steps)})

    def product(self, op: str, call: str) -> Spec:
        probe = functools.partial(probes.probe_product, self.recipe, call)
        return self.spec(
            op, probe, self.operands(op, call, self.w) | {"mode": OneOf(*map(str, Mode)), "after": self.leads(call)}
        )

    def operands(self, op: str, call: str, w: Tensor) -> dict[str, Any]:
        summed, kept = (w.dims[max(dim, -len(w.dims))] for dim in calls.product_dims(call))
        any_rank = op in ("linear", "matmul")
        rows = [*batch(2 * any_rank, max=5), Size("m", example=6, max=140, optional=any_rank)]
        # Every quantizer stores -1, 0 and 1 almost exactly, so one that rounds its activations is not blamed for it.
        values: dict[str, Any] = {"pattern": signs} if self.survey.loss else {}
        x = Tensor(*rows, summed, values=["normal", "counting"], grad=False, **values)
        b = Tensor(kept, values=["normal"], optional=op == "linear", grad=False) if op in ("linear", "addmm") else None
        return {"w": w, "x": x, "b": b}

    def traced(self, op: str, call: str) -> Spec:
        """The product alone, on a weight of one shape as in a model, for the engine's own checks of tracing."""
        make, _, loss = self.recipe
        convert = functools.partial(frozen, make) if self.report.is_sound("nn.Parameter(w)") else make
        w = self.weight(*self.survey.shape).but(convert=convert)
        noise = 0.1 * largest(self.example) * math.sqrt(max(self.survey.shape)) if loss else 0.0
        spec = self.spec(op, calls.named_call(call), self.operands(op, call, w), tolerance=Tolerance(atol=noise))
        return replace(spec, reference=None, trace_whole=True)


def signs(drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    return drawn.round().clamp(-1, 1)


def frozen(make: Callable[..., Any], dense: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(make(dense), requires_grad=False)
