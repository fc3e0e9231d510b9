"""Which values each tensor may hold. What the example shows is kept, unless the op is right without it too."""

from __future__ import annotations

import functools

import torch

from opcheck.case import Call, Dense, Layout
from opcheck.case.values import UNIQUE_PATTERNS
from opcheck.domain import Tensor, fixed_values
from opcheck.infer import structure
from opcheck.infer.draft import Draft
from opcheck.infer.probes import Handling
from opcheck.infer.related import infer_related
from opcheck.infer.structure import NO_REPEATS, Options, Pattern
from opcheck.support.tensors import inexact

SEEDS = (0, 12)


def infer_values(draft: Draft) -> None:
    values = _Values(draft)
    for name, tensor in draft.example.call.tensors.items():
        if isinstance(tensor, Dense):
            values.infer_layout(name, tensor)
    infer_related(draft, values.does_as_well)
    for name, tensor in draft.example.call.tensors.items():
        if isinstance(tensor, Dense) and tensor.numel and tensor.dtype != torch.bool and name not in draft.computed:
            if inexact(tensor.dtype):
                values.infer_floats(name, tensor.tensor())
            else:
                values.infer_integers(name, tensor.tensor())


class _Values:
    """Each probe is the example with one tensor changed, so the op has no kernel to build for it."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.prober, self.call = draft, draft.prober, draft.example.call

    @functools.cached_property
    def is_finite(self) -> bool:
        return self.prober.ask(self.call).finite

    @functools.cached_property
    def on_the_example(self) -> Handling:
        return self.prober.essential_handling(self.call, gradients=True)

    def is_valid(self, name: str, param: Tensor, kind: str = "normal") -> bool:
        answers = (self.prober.ask(self.draft.drawn(name, param, kind, seed)) for seed in SEEDS)
        return all(answer.accepted and (answer.finite or not self.is_finite) for answer in answers)

    def is_handled(self, name: str, param: Tensor) -> bool:
        """A backward may rely on what the forward does not, such as rows that add up to 1."""
        if not (self.prober.has_reference and self.is_valid(name, param)):
            return False
        calls = (self.draft.drawn(name, param, seed=seed) for seed in SEEDS)
        return all(self.does_as_well(call) for call in calls)

    def does_as_well(self, call: Call) -> bool:
        wanted = max(self.on_the_example, Handling.RIGHT_FORWARD)
        return self.prober.handling(call, gradients=wanted is Handling.RIGHT) >= wanted

    def infer_layout(self, name: str, tensor: Dense) -> None:
        """An op for column-major or channels-last input has that as its simplest layout."""
        if not tensor.layout.order:
            return
        param = self.draft.tensors[name]
        contiguous = self.call.with_inputs({name: tensor.with_layout(Layout())})
        if self.prober.handling(contiguous) < min(self.on_the_example, Handling.RIGHT_FORWARD):
            layouts = dict.fromkeys([tensor.traits[0], *param.layouts])
            self.draft.tensors[name] = param.but(layouts=list(layouts), order=tensor.layout.order)

    def infer_floats(self, name: str, values: torch.Tensor) -> None:
        sample = structure.some_rows(values)
        free, hull = self.draft.tensors[name], structure.float_range(sample)
        ranged = free.but(**hull)
        for pattern in structure.float_patterns(sample):
            shaped = self._with_range(name, free.but(**pattern.options), hull, pattern)
            if shaped and not self.is_handled(name, ranged):
                self._settle(name, shaped, f"{name} {pattern.phrase}")
                return
        if param := self._with_range(name, free, hull):
            self._settle(name, param, "" if param == free else f"the range of {name}")
        else:
            self._freeze(name, values)

    def _with_range(self, name: str, param: Tensor, hull: Options, pattern: Pattern | None = None) -> Tensor | None:
        """The widest range that there is evidence for. None if the reference takes not even the example's."""
        sets_own_range = pattern and pattern.name not in ("repeated_halves", "repeated_pairs", "whole")
        if not hull or (sets_own_range and param.pattern not in ("sorted", "two_four")):
            return param if self.is_valid(name, param) else None
        low, high = hull["low"], hull["high"]
        if not self.is_valid(name, param):  # so the reference itself says where the range ends
            for least, most in ((0, None), (None, 0), (-1, 1), (0, 1), (1, None), (low, high)):
                holds = (least is None or least <= low) and (most is None or high <= most)
                if holds and self.is_valid(name, narrower := param.but(low=least, high=most)):
                    return narrower
            return None
        # Tensors of ones or of zeros are how people write weights. Only a buffer's zeros are likely to be needed.
        values = structure.some_rows(self.call.tensors[name].tensor())
        is_plain = bool((values.double() == float(values.flatten()[0].double())).all()) and values.numel() > 1
        if (low < 0 < high) or (is_plain and (low or not param.mutated)):
            return param
        if self.prober.has_reference:
            # A gate that is negative in the example may be right when positive too, until it grows without bound.
            may_change = self.is_handled(name, param) and (param.mutated or self.is_valid(name, param, "large"))
        else:
            may_change = self.is_valid(name, param, "large") and not (is_plain and param.mutated)
        return param if may_change else param.but(low=low, high=high)

    def infer_integers(self, name: str, values: torch.Tensor) -> None:
        plain = self.draft.tensors[name].but(**structure.integer_range(values))
        patterns = list(structure.integer_patterns(values, self.draft.example.sizes))
        overwrites = self._last_write_wins(name)  # then even an example that repeats a place is no leave to do so
        if overwrites:
            patterns = [each for each in patterns if each.name not in UNIQUE_PATTERNS] + [NO_REPEATS]
        needed = None  # the loosest pattern so far that the op needs
        for pattern in patterns:
            shaped = plain.but(**pattern.options)
            if shaped.pattern in UNIQUE_PATTERNS:
                shaped = shaped.but(low=min(0, int(values.min())) * (plain.sentinel is None))
            # A call with other offsets may be invalid for what follows from them, such as a length past a cache's.
            is_source = any(name in each.of for each in self.draft.computed.values()) and shaped.pattern == "offsets"
            if (is_source or self.is_valid(name, shaped)) and (overwrites or self._needs(name, plain, pattern)):
                if needed is None or (
                    needed[0].pattern not in ("offsets", "lengths") and self.is_handled(name, shaped)
                ):
                    needed = shaped, f"{name} {pattern.phrase}"
        if needed:
            self._settle(name, *needed)
        elif self.is_valid(name, plain):
            self._settle(name, plain, "")
        else:
            self._freeze(name, values)

    def _needs(self, name: str, plain: Tensor, pattern: Pattern) -> bool:
        if pattern.name == "offsets" or not self.is_valid(name, plain):
            return True
        if pattern.by_chance:
            return not self.prober.has_reference
        return not self.is_handled(name, plain)

    def _last_write_wins(self, name: str) -> bool:
        """Whether the order of the rows matters only where they share an index. A GPU keeps no such order."""
        values = self.call.tensors[name].tensor()
        top = int(values.max())
        if not 1 < values.numel() <= top + 1 or values.dtype.itemsize < 4 or name in self.prober.mutated:
            return False

        def minds_order(indices: torch.Tensor) -> bool:
            call = self.call.with_inputs({name: Dense.of(indices.to(values.dtype))})
            return self.prober.minds_order(call, _flipped(call, values.shape, self.prober.mutated))

        distinct = top - torch.arange(values.numel()).view(values.shape)
        return minds_order(torch.full_like(distinct, top)) and not minds_order(distinct)

    def _settle(self, name: str, param: Tensor, kept: str) -> None:
        self.draft.tensors[name] = param
        if kept:
            self.draft.keep(kept)

    def _freeze(self, name: str, values: torch.Tensor) -> None:
        self.draft.tensors[name] = self.draft.tensors[name].but(pattern=functools.partial(fixed_values, values.clone()))
        self.draft.frozen.add(name)


def _flipped(call: Call, shape: torch.Size, mutated: list[str]) -> Call:
    """With the rows in reverse, of each tensor that has one for each index. What is written to has places, not rows."""
    return call.with_inputs(
        {
            name: Dense.of(tensor.tensor().flip(*range(len(shape))))
            for name, tensor in call.tensors.items()
            if isinstance(tensor, Dense) and tensor.shape[: len(shape)] == shape and name not in mutated
        }
    )
