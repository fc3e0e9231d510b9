"""From one example call to a spec, by asking the reference which other calls it accepts."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from opcheck.engine import Settings
from opcheck.infer.choices import infer_broadcasts, infer_dtypes, infer_options, infer_scalars
from opcheck.infer.draft import Draft
from opcheck.infer.example import Example
from opcheck.infer.overrides import Overrides
from opcheck.infer.prober import Prober
from opcheck.infer.sizes import infer_batch, infer_sizes
from opcheck.infer.values import infer_values
from opcheck.spec import Spec
from opcheck.tensors import cpu_by_default


@dataclass(frozen=True)
class Inference:
    spec: Spec
    notes: list[str]  # what could not be varied


def infer(example: Example, overrides: Overrides, settings: Settings) -> Inference:
    overrides.validate(example)
    with contextlib.closing(Prober(example, overrides.mutated, settings)) as prober, cpu_by_default():
        draft = Draft(example, prober)
        infer_values(draft)
        infer_sizes(draft)
        infer_batch(draft)
        infer_dtypes(draft, overrides.dtypes)
        infer_scalars(draft, overrides.fixed)
        infer_broadcasts(draft)
        infer_options(draft)
        if prober.trusts_torch:
            draft.keep_to_ordinary_input()
    notes = draft.all_notes()
    if prober.out_of_time:
        notes.append("The time budget ended the inference early, so less is varied than could be.")
    return Inference(overrides.applied(draft.spec()), notes)
