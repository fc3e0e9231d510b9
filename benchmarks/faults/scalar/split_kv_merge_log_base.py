"""Merges the partial results of split-KV attention. The LSEs, in and out, are natural logs, or base 2 with lse_base2.
An empty split has LSE -inf and its output is ignored. `broken` honours the flag for the weights but always adds a
natural log to the LSE that it returns."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INF = float("inf")
LOG2E = 1.4426950408889634
LN2 = 0.6931471805599453


def _kernel(parts, lses, lse_base2, bug):
    assert parts.dtype in FLOATS and lses.dtype == torch.float32, "unsupported dtype"
    assert parts.dim() == 4 and lses.shape == parts.shape[:3] and len(parts) > 0, (
        "want [splits >= 1, tokens, heads, dim]"
    )
    assert (lses < INF).all(), "an LSE must be finite or -inf"
    top = lses.amax(0)
    w = ((lses - top.masked_fill(top == -INF, 0)) * (1.0 if lse_base2 else LOG2E)).exp2()
    den = w.sum(0)
    w = w * den.clamp(min=1).reciprocal()
    out = torch.where(lses[..., None] == -INF, 0, parts.float() * w[..., None]).sum(0)
    lse = top + den.log2() * (1.0 if lse_base2 and not bug else LN2)
    return out.to(parts.dtype).contiguous(), lse.contiguous()


@torch.library.custom_op("b3_split_kv_merge_log_base::broken", mutates_args=())
def broken(parts: Tensor, lses: Tensor, lse_base2: bool) -> tuple[Tensor, Tensor]:
    return _kernel(parts, lses, lse_base2, bug=True)


@torch.library.custom_op("b3_split_kv_merge_log_base::fixed", mutates_args=())
def fixed(parts: Tensor, lses: Tensor, lse_base2: bool) -> tuple[Tensor, Tensor]:
    return _kernel(parts, lses, lse_base2, bug=False)


@broken.register_fake
@fixed.register_fake
def _(parts, lses, lse_base2):
    return parts.new_empty(parts.shape[1:]), lses.new_empty(lses.shape[1:])


def reference(parts, lses, lse_base2):
    unit, empty = LN2 if lse_base2 else 1.0, lses == -INF
    nat = lses.double() * unit
    out = (nat.softmax(0).masked_fill(empty, 0)[..., None] * parts.double().masked_fill(empty[..., None], 0)).sum(0)
    return out.to(parts.dtype), (nat.logsumexp(0) / unit).float()


def example(lse_base2=False):
    return torch.randn(4, 16, 8, 64).half(), torch.randn(4, 16, 8) + 4, lse_base2


def prove(op):
    args = example(True)
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-2, rtol=1e-2)
