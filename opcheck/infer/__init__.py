"""From one example call to a spec. It starts from the example, and lets go of what that shows only on evidence."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from opcheck.engine import Settings
from opcheck.infer.bounds import find_bounds
from opcheck.infer.cut import cut_for_probing
from opcheck.infer.draft import Draft
from opcheck.infer.dtypes import infer_dtypes
from opcheck.infer.example import Example
from opcheck.infer.moves import find_moves
from opcheck.infer.optional import infer_broadcasts, infer_optional, infer_sparse_formats
from opcheck.infer.options import text_of_lambda, validate
from opcheck.infer.prober import Prober
from opcheck.infer.ranks import infer_ranks
from opcheck.infer.scalars import infer_scalars
from opcheck.infer.sizes import infer_sizes
from opcheck.infer.values import infer_values
from opcheck.inputs.overrides import Overrides
from opcheck.model.spec import Spec
from opcheck.support.tensors import cpu_by_default


@dataclass(frozen=True)
class Inference:
    spec: Spec
    notes: list[str]  # what was kept as the example has it


def infer(example: Example, overrides: Overrides, settings: Settings) -> Inference:
    validate(overrides, example)
    with contextlib.closing(Prober(example, overrides, settings)) as prober, cpu_by_default():
        prober.study()
        draft = Draft(example, prober)
        infer_values(draft)
        slots = cut_for_probing(draft)
        find_bounds(draft, slots)
        infer_sizes(draft, slots, find_moves(draft, slots))
        infer_ranks(draft)
        infer_dtypes(draft, overrides.dtypes)
        infer_scalars(draft, overrides.fixed)
        infer_broadcasts(draft)
        infer_optional(draft, overrides.fixed)
        infer_sparse_formats(draft)
    notes = draft.all_notes()
    if prober.out_of_time:
        notes.append("The time budget ended the inference early, so less is varied than could be.")
    spec = replace(draft.spec(), name=text_of_lambda(example.op))
    return Inference(overrides.applied(spec), notes)
