"""One decode step of a Mamba selective state update, with an optional skip D and an optional gate z. `broken` adds
the skip after the gate and not before. Trigger: D and z both given; either alone is right."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _kernel(state, x, dt, A, B, C, D, z, dt_softplus, bug):
    assert state.dim() == 3 and state.dtype == A.dtype == torch.float32 and x.is_floating_point()
    batch, dim, N = state.shape
    assert x.shape == dt.shape == (batch, dim) and A.shape == (dim, N) and B.shape == C.shape == (batch, N)
    assert (D is None or D.shape == (dim,)) and (z is None or z.shape == x.shape)
    out, new = x.new_empty(x.shape), state.new_empty(state.shape)
    for d in range(0, dim, 64):
        s = slice(d, d + 64)
        u, step = x[:, s].float(), dt[:, s].float()
        if dt_softplus:
            step = torch.where(step <= 20, step.exp().log1p(), step)
        new[:, s] = state[:, s] * (step[..., None] * A[s]).exp() + step[..., None] * B[:, None].float() * u[..., None]
        y = (new[:, s] * C[:, None].float()).sum(2)
        skip, gate = 0 if D is None else u * D[s].float(), 1 if z is None else F.silu(z[:, s].float())
        out[:, s] = y * gate + skip if bug else (y + skip) * gate
    return out, new


@torch.library.custom_op("b_scalar_scan_skip_after_gate::broken", mutates_args=())
def broken(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
) -> tuple[Tensor, Tensor]:
    return _kernel(state, x, dt, A, B, C, D, z, dt_softplus, bug=True)


@torch.library.custom_op("b_scalar_scan_skip_after_gate::fixed", mutates_args=())
def fixed(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
) -> tuple[Tensor, Tensor]:
    return _kernel(state, x, dt, A, B, C, D, z, dt_softplus, bug=False)


@broken.register_fake
@fixed.register_fake
def _(state, x, dt, A, B, C, D=None, z=None, dt_softplus=False):
    return x.new_empty(x.shape), state.new_empty(state.shape)


def reference(state, x, dt, A, B, C, D=None, z=None, dt_softplus=False):
    dt = F.softplus(dt.float()) if dt_softplus else dt.float()
    state = state * torch.exp(dt[..., None] * A) + dt[..., None] * B.float()[:, None] * x.float()[..., None]
    y = (state * C.float()[:, None]).sum(-1)
    if D is not None:
        y = y + x.float() * D.float()
    if z is not None:
        y = y * F.silu(z.float())
    return y.to(x.dtype), state


def example():
    return (
        torch.randn(4, 256, 16),
        torch.randn(4, 256).bfloat16(),
        (torch.randn(4, 256) - 3).bfloat16(),
        -torch.rand(256, 16) - 1,
        torch.randn(4, 16).bfloat16(),
        torch.randn(4, 16).bfloat16(),
        torch.randn(256),
        None,
        True,
    )


def prove(op):
    args = *example()[:7], torch.randn(4, 256).bfloat16(), True
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
