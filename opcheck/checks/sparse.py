"""sparse: a sparse result must keep its layout's invariants, and be coalesced if it says so."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Case
from opcheck.checks.base import Check, Fault, Skip, always
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed
from opcheck.tensors import parts, tensors_in

if TYPE_CHECKING:
    from opcheck.source.script import Script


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
            raise Fault("invariant", f"{name} is not a valid {tensor.layout} tensor: {error}") from None
        if tensor.layout == torch.sparse_coo and tensor.is_coalesced():
            entries = [tuple(entry) for entry in indices[0].t().tolist()]
            if entries != sorted(set(entries)):
                flaw = "repeat" if len(set(entries)) < len(entries) else "are not sorted"
                raise Fault("coalesced", f"{name} claims to be coalesced, but its entries {flaw}: {entries[:8]}")
    return len(sparse)


def run(trial: Trial, case: Case) -> None:
    if not require_invariants(trial.output):
        raise Skip("no result is sparse")


def repro(script: Script, case: Case, failed: Failed) -> str:
    return f"{script.use(require_invariants)}(invoke(op, inputs()))"


CHECK = Check("sparse", run, repro, needs=("dense", "layout"), on_each=always, group="result")
