"""Multi-tensor L2 norm: each chunk writes a partial sum to a persistent workspace, and a second pass reduces it in
whole warps of 32. `broken` does not clear the lanes past the last chunk. Trigger: a call whose chunk count is no
multiple of 32, after a call with more chunks."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK, WARP, _WORKSPACE = 1024, 32, {}


def _kernel(grads, bug):
    assert len(grads) > 0 and all(
        g.is_contiguous() and g.dtype in (torch.float16, torch.bfloat16, torch.float32) for g in grads
    )
    counts = [-(-g.numel() // CHUNK) for g in grads]
    lanes = -(-sum(counts) // WARP) * WARP
    if bug not in _WORKSPACE or len(_WORKSPACE[bug]) < lanes:
        with torch.inference_mode(False):
            _WORKSPACE[bug] = torch.zeros(lanes, dtype=torch.float32)
    partial, at = _WORKSPACE[bug][:lanes], 0
    if not bug:
        partial.zero_()
    for g, n in zip(grads, counts):
        partial[at : at + n] = (
            F.pad(g.detach().flatten().float(), (0, n * CHUNK - g.numel())).view(n, CHUNK).square().sum(1)
        )
        at += n
    return partial.view(-1, WARP).sum(1).sum().sqrt()


@torch.library.custom_op("b_state_grad_norm_workspace::broken", mutates_args=())
def broken(grads: list[Tensor]) -> Tensor:
    return _kernel(grads, bug=True)


@torch.library.custom_op("b_state_grad_norm_workspace::fixed", mutates_args=())
def fixed(grads: list[Tensor]) -> Tensor:
    return _kernel(grads, bug=False)


@broken.register_fake
@fixed.register_fake
def _(grads):
    return grads[0].new_empty((), dtype=torch.float32)


def reference(grads):
    return torch.cat([g.float().flatten() for g in grads]).square().sum().sqrt()


def example():
    return ([torch.randn(shape).bfloat16() for shape in ((128, 256), (240, 128), (1024,), (1024,))],)


def prove(op):
    (grads,) = example()
    op(grads)
    torch.testing.assert_close(op(grads[2:]), reference(grads[2:]), atol=0, rtol=1e-3)
