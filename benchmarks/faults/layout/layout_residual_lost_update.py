"""Adds a branch into the residual stream in place. `broken` flattens the stream to rows with reshape(), which
copies when the leading dimensions cannot be merged, and the update is lost."""

import torch


def _broken(residual, branch):
    rows = residual.shape[:-1].numel(), residual.shape[-1]
    residual.reshape(rows).add_(branch.reshape(rows))


def _fixed(residual, branch):
    residual.copy_(residual + branch)


_library = torch.library.Library("h_layout_residual_lost_update", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor(a!) residual, Tensor branch) -> ()")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"h_layout_residual_lost_update::{_name}", lambda residual, branch: None, lib=_library)
broken = torch.ops.h_layout_residual_lost_update.broken.default
fixed = torch.ops.h_layout_residual_lost_update.fixed.default


def reference(residual, branch):
    if not (residual.dim() >= 1 and residual.shape == branch.shape):
        raise ValueError("expected rows of one shape")
    if not (residual.is_floating_point() and residual.dtype == branch.dtype):
        raise ValueError("expected one float dtype")
    residual.add_(branch)


def example():
    return torch.randn(2, 4, 16), torch.randn(2, 4, 16)


def prove(op):
    residual = torch.zeros(3, 2, 4).transpose(0, 1)
    op(residual, torch.ones(2, 3, 4))
    torch.testing.assert_close(residual, torch.ones(2, 3, 4))
