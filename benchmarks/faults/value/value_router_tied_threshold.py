"""Marks the k best experts of each token, lower index first among equals. `broken` keeps everything that reaches
the k-th best logit, so a tie at the threshold routes a token to too many experts."""

import torch


def _broken(logits, k):
    ranked = logits.sort(dim=-1, descending=True, stable=True)
    out = logits.new_zeros(logits.shape, dtype=torch.bool)
    return out.copy_(logits >= ranked.values[..., k - 1 : k])


def _fixed(logits, k):
    ranked = logits.sort(dim=-1, descending=True, stable=True)
    out = logits.new_zeros(logits.shape, dtype=torch.bool)
    return out.scatter_(-1, ranked.indices[..., :k], True)


_library = torch.library.Library("h_value_router_tied_threshold", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor logits, int k) -> Tensor")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(
        f"h_value_router_tied_threshold::{_name}",
        lambda logits, k: logits.new_empty(logits.shape, dtype=torch.bool),
        lib=_library,
    )
broken = torch.ops.h_value_router_tied_threshold.broken.default
fixed = torch.ops.h_value_router_tied_threshold.fixed.default


def reference(logits, k):
    if not (logits.dim() >= 1 and logits.is_floating_point() and not logits.isnan().any()):
        raise ValueError("expected float rows without NaN")
    if not (0 < k <= logits.shape[-1]):
        raise ValueError("expected k within the number of experts")
    return (-logits).argsort(dim=-1, stable=True).argsort(-1) < k


def example():
    return torch.randn(16, 8), 2


def prove(op):
    args = torch.tensor([[3.0, 1.0, 1.0, 0.0]]), 2
    torch.testing.assert_close(op(*args), reference(*args))
