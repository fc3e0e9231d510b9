"""Which coarser precisions may explain a wrong result. One counts only if the op shows it on ordinary values too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from opcheck.case import Call
from opcheck.case.dense import dtype_name
from opcheck.checks.tolerance.formats import TF32, Coarser
from opcheck.spec import Spec, Tolerance
from opcheck.tensors import inexact
from opcheck.text import percent


@dataclass(frozen=True)
class Precision:
    tolerance: Tolerance
    message: str
    is_limit: bool = False


def precisions(
    spec: Spec, call: Call, device: str, gradients: bool, measure: Callable[[bool], Coarser | None]
) -> Iterator[Precision]:
    """`measure` tries the op on ordinary values: at the call's own sizes if given true, or else at plain ones."""
    tolerance, dtypes = spec.tolerance, [tensor.dtype for tensor in call.tensors.values() if inexact(tensor.dtype)]
    if tolerance.operands or spec.stock:
        return
    if any(dtype.itemsize == 1 for dtype in dtypes) and tolerance.accumulator == torch.float32:
        message = "adds up float8 products in fewer bits than float32 has, as tensor cores do"
        yield Precision(replace(tolerance, accumulator=torch.float16), message)
    # Triton and cuDNN multiply float32 in TF32 by default, and only the author of a written spec has promised more.
    may_have_limit = spec.inferred and all(dtype.itemsize >= 4 for dtype in dtypes)
    on_gpu = device.startswith("cuda")
    tf32 = Precision(replace(tolerance, operands=TF32), "float32 is right only to about the precision of TF32", True)
    # A backward may use it where the forward does not, and a library may do so at some sizes only.
    if may_have_limit and on_gpu and (gradients or not spec.reference):
        yield tf32
    if coarser := measure(False) or (measure(True) if may_have_limit and on_gpu else None):
        if coarser.operands == TF32 and may_have_limit and (coarser.in_a_product or on_gpu):
            yield tf32
        name = "TF32 or float16" if coarser.operands == TF32 else dtype_name(coarser.operands)
        message = f"is off by {percent(coarser.error)} on ordinary values, as if it computed in {name}"
        yield Precision(replace(tolerance, operands=coarser.operands), message)
