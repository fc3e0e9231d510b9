"""sparse: a sparse result must keep its layout's invariants, and be coalesced if it says so."""

from __future__ import annotations

from typing import Any

import torch

from opcheck.case import Case
from opcheck.checks.base import Check
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.source.script import Script
from opcheck.support.tensors import parts, tensors_in
from opcheck.trial.trial import Trial


class SparseFault(Kind):
    INVARIANT = "invariant"
    COALESCED = "coalesced"


class SparseCheck(Check):
    name = "sparse"
    rule = "a sparse result must keep the invariants of its layout"
    blocked_by = ("dense", "layout")

    def run(self, trial: Trial, case: Case) -> None:
        if not require_invariants(trial.output):
            raise Skip("no result is sparse")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        return f"{script.use(require_invariants)}(invoke(op, inputs()))"


def require_invariants(output: Any) -> int:
    """Returns the number of sparse results. `to_dense()` would hide all of these faults."""
    sparse = {name: t for name, t in tensors_in(output, "output").items() if t.layout != torch.strided and parts(t)}
    for name, tensor in sparse.items():
        *indices, values = (part.detach().cpu() for part in parts(tensor.detach()))
        try:
            if tensor.layout == torch.sparse_coo:
                torch.sparse_coo_tensor(indices[0], values, tensor.shape, check_invariants=True)
            else:
                torch.sparse_compressed_tensor(
                    indices[0], indices[1], values, tensor.shape, layout=tensor.layout, check_invariants=True
                )
        except RuntimeError as error:
            raise Fault(SparseFault.INVARIANT, f"{name} is not a valid {tensor.layout} tensor: {error}") from None
        if tensor.layout == torch.sparse_coo and tensor.is_coalesced():
            entries = [tuple(entry) for entry in indices[0].t().tolist()]
            if entries != sorted(set(entries)):
                flaw = "repeat" if len(set(entries)) < len(entries) else "are not sorted"
                raise Fault(
                    SparseFault.COALESCED, f"{name} claims to be coalesced, but its entries {flaw}: {entries[:8]}"
                )
    return len(sparse)
